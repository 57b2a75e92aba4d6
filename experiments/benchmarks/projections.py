"""One square projection, chained so that the cost of a call drops out."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import TypeVar

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting.timing import Traced

from .contenders import Job, Outputs, normal

SIZE = 2048
_Array = TypeVar("_Array")


@dataclasses.dataclass(frozen=True)
class Chain:
    batch: int
    length: int

    def __str__(self) -> str:
        return f"{self.length} chained {SIZE} → {SIZE} projections, batch {self.batch}"

    @property
    def x(self) -> np.ndarray:
        return normal(0, self.batch, SIZE)

    def apply(self, product: Callable[[_Array], _Array], x: _Array) -> list[_Array]:
        for _ in range(self.length):
            x = product(x)
        return [x]

    def job(self, call: Callable[[], Outputs], layer: cp.ProjectionLayer) -> Job:
        def expected() -> list[np.ndarray]:
            matrix = np.float64(layer.to_dense())
            return self.apply(lambda x: x @ matrix, self.x)

        cost = cp.report(layer).to_dict()["arms"][0]["multiply_adds"]
        return Job(call, expected, float(cost * self.batch * self.length))


def layer_of(structure: cp.Structure) -> cp.ProjectionLayer:
    initializer = keras.initializers.GlorotUniform(1)
    return cp.ProjectionLayer(
        SIZE, structure, input_dim=SIZE, use_bias=False, kernel_initializer=initializer
    )


def ours(chain: Chain, structure: cp.Structure) -> Job:
    layer = layer_of(structure)
    return chain.job(Traced(lambda x: chain.apply(layer, x), tf.constant(chain.x)), layer)


def matmul(chain: Chain) -> Job:
    layer = layer_of(cp.Dense())
    w = tf.Variable(layer.to_dense())
    product = functools.partial(chain.apply, functools.partial(tf.matmul, b=w))
    return chain.job(Traced(product, tf.constant(chain.x)), layer)


def torch_csr(chain: Chain, threads: int) -> Job:
    """Puts the weights on the left and the batch last, which is PyTorch's fast way."""
    import torch

    torch.set_num_threads(threads)
    layer = layer_of(cp.BlockSparse(0.9))
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns that CSR is in beta.
        csr = torch.tensor(layer.to_dense().numpy().T.copy()).to_sparse_csr()
        indices = (csr.crow_indices().int(), csr.col_indices().int())
        w = torch.sparse_csr_tensor(*indices, csr.values(), csr.shape)
    x = torch.tensor(chain.x.T.copy()).squeeze(1)

    def call() -> list[torch.Tensor]:
        return [chain.apply(lambda x: w @ x, x)[0].reshape(SIZE, -1).T]

    return chain.job(call, layer)
