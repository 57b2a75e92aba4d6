"""A model's file for the runtime, held in memory, and called as the Keras model would be."""

import contextlib
import functools
import logging
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import symbolic, tracking
from compressproj.core.nests import Nest
from compressproj.export import stored_matrices
from compressproj.export.export import export
from compressproj.importers.onnx.original import Original
from compressproj.models import samples

_map = keras.tree.map_structure


class Runs(Protocol):
    """An opened file."""

    def __call__(self, inputs: Nest) -> Nest: ...

    def stream(self, batch: int) -> Callable[[Nest], Nest]: ...


def content_of(model: Layer, format: str, **options: Any) -> bytes:
    """The file that `export` writes with those options. Its warnings are left to the user's own."""
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        export(model, Path(folder, "model"), format, **options)
        return Path(folder, "model").read_bytes()


class RuntimeFile:
    """The bytes that were exported from `model`, and the same `loaded` in the runtime.

    `is_int8` says that int8 was asked for, and `precision` what came of that.
    """

    def __init__(self, model: Layer, content: bytes, is_int8: bool) -> None:
        import compressproj_runtime

        self.model, self.content, self.is_int8 = model, content, is_int8
        self.loaded = compressproj_runtime.load(content)

    @classmethod
    def of(cls, model: Layer, **options: Any) -> "RuntimeFile":
        return cls(model, content_of(model, "runtime", **options), "quantize" in options)

    @functools.cached_property
    def precision(self) -> str:
        return stored_matrices.precision(stored_matrices.of_runtime(self.content))

    @functools.cached_property
    def streams(self) -> bool:
        """An ONNX file of a fixed length is called whole, and so is the model made from it."""
        if Original.of(self.model) and any(port.declared_steps for port in self.loaded.inputs):
            return False
        try:
            self.loaded.stream()
        except ValueError:
            return False
        return any(port.is_sequence for port in self.loaded.inputs)

    def one_call(self, sample: Nest) -> Nest:
        """What an application passes at a time: all of `sample`, or one step if the model streams.

        That is the step with the least padding. With strides in time, it is repeated as needed.
        """
        ports = self.loaded.inputs
        arrays = [
            np.asarray(x, p.dtype) for x, p in zip(keras.tree.flatten(sample), ports, strict=True)
        ]
        if self.streams:
            first, port = next(
                pair for pair in zip(arrays, ports, strict=True) if pair[1].is_sequence
            )
            step = np.argmax(list(map(np.count_nonzero, first.swapaxes(0, port.steps_axis))))
            steps = [step] * self.loaded.stream().step_multiple
            arrays = [
                x.take(steps, p.steps_axis) if p.is_sequence else x
                for x, p in zip(arrays, ports, strict=True)
            ]
        return keras.tree.pack_sequence_as(sample, list(map(np.ascontiguousarray, arrays)))

    def timed(self, sample: Nest) -> Callable[[], object]:
        """One call of an application, on one thread."""
        inputs = self.one_call(sample)
        batch = len(keras.tree.flatten(inputs)[0])
        if not self.streams:
            return functools.partial(self.loaded, inputs)
        stream = self.loaded.stream(batch)

        def step(frame: Nest) -> object:
            try:
                return stream(frame)
            except ValueError:  # The stream has reached its max_steps, or its last position.
                stream.reset()
                return stream(frame)

        return functools.partial(step, inputs)


class Shipped(keras.Model):
    """Computes by an exported file, so that a user's `evaluate` scores what ships.

    It can be called, eagerly or in a `tf.function`, and it has `predict`. If `compiled` has a loss,
    it has `evaluate` too. `twin` is the Keras model that the file was exported from.
    """

    def __init__(self, twin: Layer, run: Runs, compiled: Layer | None = None) -> None:
        super().__init__(name=twin.name)
        self.__dict__.update(twin=twin, run=run)  # Keras must not track them.
        self.has_run, self.was_interrupted, self._offset = False, False, 0.0
        self.built, self.supports_jit, self.supports_masking = True, False, True
        if isinstance(compiled, keras.Model) and compiled.compiled:
            # Keras matches losses to outputs by this attribute, which any model may have or lack.
            self.output_names = getattr(compiled, "output_names", None)
            tracking.compile_like(self, compiled, metrics=True)
            # Keras' loss includes the penalties on weights. All files get those of `compiled`.
            self._offset = float(_penalty(compiled) - _penalty(twin))

    def evaluate(self, *positional: Any, **named: Any) -> Any:
        with _retracing_unmentioned():
            return super().evaluate(*positional, **named)

    def predict(self, *positional: Any, **named: Any) -> Any:
        with _retracing_unmentioned():
            return super().predict(*positional, **named)

    def stream(self, batch: int) -> Callable[[Nest], Nest]:
        """A function of NumPy chunks, each of which goes on from the last."""
        self.has_run = True
        return self.run.stream(batch)

    def call(self, inputs: Nest, training: bool = False) -> Nest:
        inputs = _map(samples.as_tensor, inputs)

        def run(*arrays: np.ndarray) -> Nest:
            self.has_run = True
            return self.run(keras.tree.pack_sequence_as(inputs, arrays))

        if tf.executing_eagerly():
            return _map(tf.constant, run(*map(np.asarray, keras.tree.flatten(inputs))))
        tracking.forget_losses(self.twin)
        like = self.twin(inputs, training=False)  # It is computed only for masks and penalties.
        self.add_loss(tf.add_n([self._offset, *(tf.cast(x, tf.float32) for x in self.twin.losses)]))
        flat = keras.tree.flatten(like)

        def flat_run(*arrays: np.ndarray) -> list[np.ndarray]:
            try:
                pairs = zip(keras.tree.flatten(run(*arrays)), flat, strict=True)
                return [y.astype(own.dtype.as_numpy_dtype) for y, own in pairs]
            except KeyboardInterrupt:  # TensorFlow will turn it into an OpError.
                self.was_interrupted = True
                raise

        found = tf.numpy_function(flat_run, keras.tree.flatten(inputs), [y.dtype for y in flat])
        found = keras.tree.flatten(found)
        for y, own in zip(found, flat, strict=True):
            y.set_shape(own.shape)
            symbolic.with_mask(y, symbolic.mask_of(own))
        return keras.tree.pack_sequence_as(like, found)


def _penalty(model: Layer) -> tf.Tensor:
    weights = [weight for weight in model.trainable_weights if weight.regularizer]
    return sum((tf.cast(w.regularizer(w), tf.float32) for w in weights), tf.zeros([]))


@contextlib.contextmanager
def _retracing_unmentioned() -> Iterator[None]:
    """TensorFlow takes the first traces of several models for the retracing of one."""

    def is_other(record: logging.LogRecord) -> bool:
        return "tf.function retracing" not in record.getMessage()

    tf.get_logger().addFilter(is_other)
    try:
        yield
    finally:
        tf.get_logger().removeFilter(is_other)
