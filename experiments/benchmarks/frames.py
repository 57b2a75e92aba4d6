"""One frame a call, with the state handed in and out, as a live stream is served."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting.timing import Traced

from .contenders import Job, Outputs, normal
from .sequences import Workload


def ours(workload: Workload, structure: cp.Structure = cp.Dense()) -> Job:
    layer = workload.layer(structure, return_state=True)
    call = Traced(
        lambda x, *state: layer(x, initial_state=state), *map(tf.constant, _data(workload))
    )
    return _job(workload, call, layer.to_dense())


def in_torch(workload: Workload, threads: int) -> Job:
    """Uses PyTorch's `LSTMCell`, which is faster than its `LSTM` on one step."""
    import torch

    torch.set_num_threads(threads)
    layer, cell = workload.layer(), torch.nn.LSTMCell(workload.hidden, workload.hidden)
    state = layer.export_weights("pytorch")
    cell.load_state_dict({name.removesuffix("_l0"): torch.tensor(v) for name, v in state.items()})
    x, h, c = map(torch.tensor, _data(workload))
    x = x[:, 0]

    def call() -> list[torch.Tensor]:
        with torch.inference_mode():
            state = cell(x, (h, c))
        return [state[0][:, None], *state]

    return _job(workload, call, layer.to_dense())


def _data(workload: Workload) -> list[np.ndarray]:
    return [
        normal(0, 1, 1, workload.hidden),
        normal(1, 1, workload.hidden),
        normal(2, 1, workload.hidden),
    ]


def _job(workload: Workload, call: Callable[[], Outputs], weights: Outputs) -> Job:
    def expected() -> list[tf.Tensor]:
        exact = workload.layer(path="reference", dtype="float64", return_state=True)
        exact.load_dense(*weights)
        x, *state = map(tf.constant, _data(workload))
        return exact(x, initial_state=state)

    return workload.job(call, lambda: weights)._replace(expected=expected)
