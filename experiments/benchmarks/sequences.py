"""One recurrent layer over one batch: ours, and each peer's."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.reporting.timing import Traced

from .contenders import Runner, normal


@dataclasses.dataclass(frozen=True)
class Task:
    """A training step is the forward pass, and the gradients of the input and of all weights."""

    steps: int
    batch: int
    hidden: int
    training: bool = True
    adam: bool = False
    projection: int | None = None
    cell: str = "LSTM"
    length: int | None = None  # of the real sequences, if the rest is padding

    def __str__(self) -> str:
        kind = "training step" if self.training else "inference"
        sizes = f"{self.steps} steps, batch {self.batch}, {self.hidden} units"
        projected = f" projected to {self.projection}" if self.projection else ""
        return f"{self.cell} {kind}{' with Adam' * self.adam}: {sizes}{projected}"

    @property
    def features(self) -> int:
        """Of both the input and the output."""
        return self.projection or self.hidden

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        """The input, and the gradient that arrives on the output."""
        sizes = (self.batch, self.steps, self.features)
        return normal(0, *sizes), normal(1, *sizes)

    def layer(self, structure: cp.Structure = cp.Dense(), **options: Any) -> Any:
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
        """What the dense contenders share."""
        return [np.asarray(weight) for weight in self.layer().to_dense()]

    def step(self, layer: Any, forward: Callable[..., Any] | None = None) -> Callable[..., Any]:
        optimizer = keras.optimizers.Adam(1e-4) if self.adam else None
        if optimizer:
            optimizer.build(layer.trainable_variables)
        mask = self.length and np.tile(np.arange(self.steps) < self.length, (self.batch, 1))
        options = {} if mask is None else {"mask": tf.constant(mask)}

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

    def runner(self, call: Callable[[], Any], weights: Callable[[], list[Any]]) -> Runner:
        """Expects the output and the input's gradient of the reference path, in float64."""

        def expected() -> list[tf.Tensor]:
            exact = self.layer(path="reference", dtype="float64")
            exact.load_dense(*weights())
            step = dataclasses.replace(self, adam=False).step(exact)
            return step(*(tf.constant(array, tf.float64) for array in self.data()))[:2]

        arrays = map(np.asarray, weights())
        kept = sum(np.count_nonzero(array) for array in arrays if array.shape[0] > 2 <= array.ndim)
        rows = self.batch * (self.length or self.steps)
        return Runner(call, expected, float(kept * rows * (3 if self.training else 1)))


def ours(task: Task, structure: cp.Structure = cp.Dense(), **options: Any) -> Runner:
    layer = task.layer(structure, **options)
    call = Traced(task.step(layer), *map(tf.constant, task.data()))
    return task.runner(call, layer.to_dense)


def in_keras(task: Task, jit_compile: bool = False) -> Runner:
    layer = getattr(keras.layers, task.cell)(
        task.hidden, return_sequences=True, recurrent_initializer="zeros"
    )
    layer.build((None, None, task.features))
    layer.set_weights(task.weights())
    call = Traced(task.step(layer), *map(tf.constant, task.data()), jit_compile=jit_compile)
    return task.runner(call, layer.get_weights)


def in_tfmot(task: Task) -> Runner:
    """Pruned to 90%. Importing tfmot changes `tf.keras` for the whole process."""
    import tensorflow_model_optimization as tfmot
    import tf_keras

    pruning = tfmot.sparsity.keras
    lstm = tf_keras.layers.LSTM(task.hidden, return_sequences=True)
    layer = pruning.prune_low_magnitude(lstm, pruning.ConstantSparsity(0.9, 0))
    layer.build(tf.TensorShape([None, None, task.features]))
    lstm.set_weights(task.weights())
    layer.pruning_step.assign(0)
    layer.pruning_obj.conditional_mask_update()
    layer.pruning_obj.weight_mask_op()
    layer.pruning_step.assign(1)
    step = task.step(layer, lambda x: layer(x, training=False))  # Masks, but ranks nothing.
    return task.runner(Traced(step, *map(tf.constant, task.data())), lstm.get_weights)


def in_torch(task: Task, threads: int) -> Runner:
    import torch

    torch.set_num_threads(threads)
    warnings.filterwarnings("ignore", "LSTM with projections is not supported with oneDNN")
    options = {"proj_size": task.projection} if task.projection else {}
    module = getattr(torch.nn, task.cell)(task.features, task.hidden, **options)
    converter = task.layer()
    state = converter.export_weights("pytorch")
    module.load_state_dict({name: torch.tensor(value) for name, value in state.items()})
    # Time-major is PyTorch's own layout, and its faster one.
    x, dy = (torch.tensor(array).transpose(0, 1).contiguous() for array in task.data())
    x.requires_grad_(task.training)
    optimizer = torch.optim.Adam(module.parameters(), 1e-4, fused=True) if task.adam else None

    def call() -> list[Any]:
        with torch.inference_mode(not task.training):
            y = module(x)[0]
        if task.training:
            x.grad = None
            module.zero_grad()
            y.backward(dy)
            if optimizer:
                optimizer.step()
        results: list[Any] = [y, x.grad] if task.training else [y]
        return [t.detach().transpose(0, 1) for t in results]

    def weights() -> list[Any]:
        converter.import_weights("pytorch", module.state_dict())
        return converter.to_dense()

    return task.runner(call, weights)
