"""The README's training figures, measured without `compressproj bench`. It needs PyTorch.

    python -m compressproj_experiments.examples.training_speed

Each contender is timed in a new process, so no other's threads or memory can affect it.
"""

import multiprocessing
import statistics
import timeit
from collections.abc import Callable

STEPS, BATCH, UNITS = 35, 32, 1024
ROUNDS, CALLS = 3, 9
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


def seconds(contender: str) -> list[float]:
    """The time of each call after the first three, which trace and warm up."""
    step = torch_step() if contender == "PyTorch" else our_step(contender)
    return timeit.repeat(step, number=1, repeat=3 + CALLS)[3:]


def main() -> None:
    times: dict[str, list[float]] = {name: [] for name in ("PyTorch", *STRUCTURES)}
    for _ in range(ROUNDS):
        for name, own in times.items():
            with multiprocessing.get_context("spawn").Pool(1) as process:
                own += process.apply(seconds, [name])
    medians = {name: statistics.median(own) for name, own in times.items()}
    for name, median in medians.items():
        print(f"{name:28}{1000 * median:7.1f} ms{medians['PyTorch'] / median:6.2f}×")


if __name__ == "__main__":
    main()
