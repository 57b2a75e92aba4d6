"""One recurrent layer over one batch: ours, and each peer's."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.reporting.timing import Traced
from recurrent.layers.base import RecurrentLayer

from .contenders import Job, Outputs, normal

if TYPE_CHECKING:
    import tf_keras


@dataclasses.dataclass(frozen=True)
class Workload:
    """The sizes of a layer and of its batch, and whether it trains.

    A training step is the forward pass, and the gradients of the input and of all weights.
    """

    steps: int
    batch: int
    hidden: int
    training: bool = True
    adam: bool = False
    projection: int | None = None
    cell: str = "LSTM"
    length: int | None = None  # If given, the steps after this many are padding.

    def __str__(self) -> str:
        kind = "training step" if self.training else "inference"
        sizes = f"{self.steps} steps, batch {self.batch}, {self.hidden} units"
        projected = f" projected to {self.projection}" if self.projection else ""
        return f"{self.cell} {kind}{' with Adam' if self.adam else ''}: {sizes}{projected}"

    @property
    def features(self) -> int:
        """The size of both the input and the output."""
        return self.projection or self.hidden

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the input, and the gradient that arrives on the output."""
        sizes = (self.batch, self.steps, self.features)
        return normal(0, *sizes), normal(1, *sizes)

    def layer(self, structure: cp.Structure = cp.Dense(), **options: Any) -> RecurrentLayer:
        if self.projection:
            options["projection"] = self.projection
        return getattr(rc, self.cell)(
            self.hidden,
            structure,
            input_dim=self.features,
            return_sequences=True,
            kernel_initializer=keras.initializers.GlorotUniform(1),
            recurrent_initializer=keras.initializers.GlorotUniform(2),
            **options,
        )

    def weights(self) -> list[np.ndarray]:
        """Returns the weights that all dense contenders share."""
        return [np.asarray(weight) for weight in self.layer().to_dense()]

    def step(
        self,
        layer: "keras.layers.Layer | tf_keras.layers.Layer",
        forward: Callable[[tf.Tensor], tf.Tensor] | None = None,
        kept_only: bool = False,
    ) -> Callable[[tf.Tensor, tf.Tensor], list[tf.Tensor]]:
        optimizer = keras.optimizers.Adam(1e-4) if self.adam else None
        if optimizer:
            optimizer.build(layer.trainable_variables)
        if kept_only:
            cp.kept_only(optimizer, layer)
        options = {}
        if self.length:
            real = np.arange(self.steps) < self.length
            options["mask"] = tf.constant(np.tile(real, (self.batch, 1)))

        def step(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
            if not self.training:
                return [layer(x, **options)]
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = forward(x) if forward else layer(x, training=True, **options)
            dx, *dweights = tape.gradient(y, [x, *layer.trainable_variables], dy)
            if optimizer:
                optimizer.apply(dweights)
                cp.update(layer, optimizer.iterations, optimizer=optimizer)
            return [y, dx, *([] if optimizer else dweights)]

        return step

    def job(self, call: Callable[[], Outputs], weights: Callable[[], Outputs]) -> Job:
        """Expects the output and the input's gradient of the reference path, in float64."""

        def expected() -> list[tf.Tensor]:
            exact = self.layer(path="reference", dtype="float64")
            exact.load_dense(*weights())
            step = dataclasses.replace(self, adam=False).step(exact)
            return step(*(tf.constant(array, tf.float64) for array in self.data()))[:2]

        # A GRU's bias has two rows, and is no matrix.
        matrices = [w for w in map(np.asarray, weights()) if w.ndim > 1 and len(w) > 2]
        kept = sum(map(np.count_nonzero, matrices))
        return Job(call, expected, self.multiply_adds(int(kept)))

    def multiply_adds(self, for_a_row: int) -> float:
        rows = self.batch * (self.length or self.steps)
        return float(for_a_row * rows * (3 if self.training else 1))


def ours(
    workload: Workload,
    structure: cp.Structure = cp.Dense(),
    *,
    kept_only: bool = False,
    jit_compile: bool = False,
    **options: Any,
) -> Job:
    layer = workload.layer(structure, **options)
    step = workload.step(layer, kept_only=kept_only)
    call = Traced(step, *map(tf.constant, workload.data()), jit_compile=jit_compile)
    held = [layer.held(name) for name in layer.matrices]
    each = sum(m.structure.cost(m.theta, m.shape).multiply_adds for m in held)
    return workload.job(call, layer.to_dense)._replace(multiply_adds=workload.multiply_adds(each))


def in_keras(workload: Workload, jit_compile: bool = False) -> Job:
    layer = getattr(keras.layers, workload.cell)(
        workload.hidden, return_sequences=True, recurrent_initializer="zeros"
    )
    layer.build((None, None, workload.features))
    layer.set_weights(workload.weights())
    call = Traced(workload.step(layer), *map(tf.constant, workload.data()), jit_compile=jit_compile)
    return workload.job(call, layer.get_weights)


def in_tfmot(workload: Workload) -> Job:
    """Prunes an LSTM to 90% with tfmot, whose import changes `tf.keras` for the whole process."""
    import tensorflow_model_optimization as tfmot
    import tf_keras

    pruning = tfmot.sparsity.keras
    lstm = tf_keras.layers.LSTM(workload.hidden, return_sequences=True)
    layer = pruning.prune_low_magnitude(lstm, pruning.ConstantSparsity(0.9, 0))
    layer.build(tf.TensorShape([None, None, workload.features]))
    lstm.set_weights(workload.weights())
    layer.pruning_step.assign(0)
    layer.pruning_obj.conditional_mask_update()
    layer.pruning_obj.weight_mask_op()
    layer.pruning_step.assign(1)
    # With training=False the wrapper masks the weights, but does not rank them.
    step = workload.step(layer, lambda x: layer(x, training=False))
    return workload.job(Traced(step, *map(tf.constant, workload.data())), lstm.get_weights)


def in_torch(workload: Workload, threads: int) -> Job:
    import torch

    torch.set_num_threads(threads)
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    options = {"proj_size": workload.projection} if workload.projection else {}
    module = getattr(torch.nn, workload.cell)(workload.features, workload.hidden, **options)
    converter = workload.layer()
    state = converter.export_weights("pytorch")
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    # Time-major is PyTorch's own layout, and its faster one.
    x, dy = (torch.tensor(array).transpose(0, 1).contiguous() for array in workload.data())
    x.requires_grad_(workload.training)
    optimizer = torch.optim.Adam(module.parameters(), 1e-4, fused=True) if workload.adam else None

    def call() -> list[torch.Tensor]:
        with torch.inference_mode(not workload.training):
            y = module(x)[0]
        if workload.training:
            x.grad = None
            module.zero_grad()
            y.backward(dy)
            if optimizer:
                optimizer.step()
        results: list[Any] = [y, x.grad] if workload.training else [y]
        return [t.detach().transpose(0, 1) for t in results]

    def weights() -> Outputs:
        converter.import_weights("pytorch", module.state_dict())
        return converter.to_dense()

    return workload.job(call, weights)
