"""One frame a call, with the state handed in and out, as a live stream is served."""

from typing import Any

import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting.timing import Traced

from .contenders import Runner, normal
from .sequences import Task


def ours(task: Task, structure: cp.Structure = cp.Dense()) -> Runner:
    layer = task.layer(structure, return_state=True)
    call = Traced(lambda x, *state: layer(x, initial_state=state), *map(tf.constant, _data(task)))
    return _runner(task, call, layer.to_dense())


def in_torch(task: Task, threads: int) -> Runner:
    """`LSTMCell`, which is faster than `LSTM` on one step."""
    import torch

    torch.set_num_threads(threads)
    layer, cell = task.layer(), torch.nn.LSTMCell(task.hidden, task.hidden)
    state = layer.export_weights("pytorch")
    cell.load_state_dict({name.removesuffix("_l0"): torch.tensor(v) for name, v in state.items()})
    x, h, c = map(torch.tensor, _data(task))
    x = x[:, 0]

    def call() -> list[Any]:
        with torch.inference_mode():
            state = cell(x, (h, c))
        return [state[0][:, None], *state]

    return _runner(task, call, layer.to_dense())


def _data(task: Task) -> list[np.ndarray]:
    return [normal(0, 1, 1, task.hidden), normal(1, 1, task.hidden), normal(2, 1, task.hidden)]


def _runner(task: Task, call: Any, weights: list[Any]) -> Runner:
    def expected() -> list[Any]:
        exact = task.layer(path="reference", dtype="float64", return_state=True)
        exact.load_dense(*weights)
        x, *state = map(tf.constant, _data(task))
        return exact(x, initial_state=state)

    return task.runner(call, lambda: weights)._replace(expected=expected)
