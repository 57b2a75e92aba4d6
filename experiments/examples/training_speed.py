"""The README's training figures, measured without `compressproj bench`. It needs PyTorch.

    python -m compressproj_experiments.examples.training_speed

Each contender has a process of its own, so that no other's memory can affect it. They take short
turns, so that all meet the same changes in the machine's speed.
"""

import contextlib
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from multiprocessing.pool import Pool

from compressproj_timing import take_rounds, take_turn

STEPS, BATCH, UNITS = 35, 32, 1024
ROUNDS, CALLS = 15, 3
PAUSE = 0.05  # In these seconds, the last contender's threads stop spinning.
STRUCTURES = ("Dense()", "Pruned(0.9, block=(4, 16))", "Pruned(0.9)", "BlockDiagonal(8)")


def torch_step() -> Callable[[], object]:
    import torch

    lstm = torch.nn.LSTM(UNITS, UNITS)
    x, dy = torch.randn(STEPS, BATCH, UNITS, requires_grad=True), torch.randn(STEPS, BATCH, UNITS)
    return lambda: torch.autograd.grad(lstm(x)[0], [x, *lstm.parameters()], dy)


def our_step(structure: str) -> Callable[[], object]:
    import tensorflow as tf

    import compressproj as cp
    import recurrent as rc

    lstm = rc.LSTM(UNITS, cp.parse(structure), input_dim=UNITS, return_sequences=True)

    @tf.function
    def gradients(x: tf.Tensor, dy: tf.Tensor) -> object:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = lstm(x, training=True)
        return tape.gradient(y, [x, *lstm.trainable_variables], dy)

    x, dy = tf.unstack(tf.random.normal([2, BATCH, STEPS, UNITS]))
    return lambda: gradients(x, dy)


@functools.cache
def warm_step(contender: str) -> Callable[[], object]:
    step = torch_step() if contender == "PyTorch" else our_step(contender)
    take_turn(step, 0, fewest=3)  # These calls trace the step, and take its memory.
    return step


def timed_calls(contender: str) -> list[float]:
    return take_turn(warm_step(contender), 0, fewest=1 + CALLS)  # The first call does not count.


def turn_in(process: Pool, contender: str) -> list[float]:
    time.sleep(PAUSE)
    return process.apply(timed_calls, [contender])


def main() -> None:
    spawning = multiprocessing.get_context("spawn")
    with contextlib.ExitStack() as stack:
        turns = {
            name: functools.partial(turn_in, stack.enter_context(spawning.Pool(1)), name)
            for name in ("PyTorch", *STRUCTURES)
        }
        times = take_rounds(turns, ROUNDS)
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        print(f"{name:28}{1000 * median:7.1f} ms{medians['PyTorch'] / median:6.2f}×")


if __name__ == "__main__":
    main()
