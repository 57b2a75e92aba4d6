"""What TensorFlow is doing at the moment. Every use of its private tracing state is here."""

import contextlib
import contextvars
import inspect
import random
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.backend.common import AutocastScope, global_state
from tensorflow.python.eager import context, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import gradients_util
from tensorflow.python.saved_model import save_context
from tensorflow.python.types.core import PolymorphicFunction

from compressproj.core.theta import Arrays, Tensors, Theta, cast

_export = contextvars.ContextVar("export", default="")


def traced_like(old: PolymorphicFunction, function: Callable[..., object]) -> PolymorphicFunction:
    """A `tf.function` of `function`, with the options of the `tf.function` `old`."""
    return tf.function(
        function,
        input_signature=old.input_signature,
        autograph=old._autograph,
        jit_compile=old._jit_compile,
        reduce_retracing=old._reduce_retracing,
    )


def compiling() -> bool:
    """Whether this trace is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def exporting() -> bool:
    """Whether this trace goes into a file that must run where our ops are not."""
    return bool(_export.get()) or save_context.in_save_context() or _in_keras_export()


def _in_keras_export() -> bool:
    """For ONNX and OpenVINO, `model.export` traces the model and leaves no other sign of that."""
    if tf.executing_eagerly():
        return False
    frame, export = inspect.currentframe(), inspect.unwrap(keras.Model.export).__code__
    while frame is not None and frame.f_code is not export:
        frame = frame.f_back
    return frame is not None


def for_tflite() -> bool:
    return _export.get() == "tflite"


@contextlib.contextmanager
def exporting_to(format: str) -> Iterator[None]:
    token = _export.set(format)
    try:
        yield
    finally:
        _export.reset(token)


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs ops at once, also while tracing and in TensorFlow 1's graph mode."""
    with tf.__internal__.eager_context.eager_mode():
        yield


def arrays(theta: Theta) -> Arrays:
    """Reads `theta` into NumPy at once, also while tracing."""
    with eagerly():
        return {name: np.asarray(value) for name, value in theta.items()}


def in_float32(theta: Theta) -> Tensors:
    """Reads `theta` without the rounding to 16 bits that Keras applies under mixed precision."""
    with AutocastScope(None):
        return cast(theta, tf.float32)


@contextlib.contextmanager
def creating_variables() -> Iterator[None]:
    """Variables get their values at once, also while Keras only pretends to run a model.

    A checkpoint that was restored before the model was built can then fill them.
    """
    scope = global_state.get_global_attribute("stateless_scope")
    global_state.set_global_attribute("stateless_scope", None)
    try:
        with contextlib.nullcontext() if scope is None else tf.init_scope():
            yield
    finally:
        global_state.set_global_attribute("stateless_scope", scope)


def custom_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.custom_gradient`, whose traces can be freed.

    TensorFlow enters each one in a registry for good, and with it the graph and its weights.
    Here the registry gets a weak reference, and the graphs that hold the op get the strong one.
    """
    with_gradient = tf.custom_gradient(function)

    def call(*arguments: Any) -> Any:
        results = with_gradient(*arguments)
        tensors = tf.nest.flatten(results)
        in_function = tf.inside_function() and not tf.executing_eagerly()
        if tensors and in_function and tf.compat.v1.executing_eagerly_outside_functions():
            graph, name = tensors[0].graph, tensors[0].op.get_attr("_gradient_op_type").decode()
            entry = ops._gradient_registry._registry[name]
            while graph is not None and graph.building_function:
                graph.kept_gradients = [*getattr(graph, "kept_gradients", []), entry["type"]]
                graph = getattr(graph, "outer_graph", None)
            entry["type"] = weakref.proxy(entry["type"])
        return results

    return call


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """No tape sees the ops inside, so a loop there keeps nothing of its steps."""
    return record.stop_recording()


def may_need_gradient(tensor: tf.Tensor) -> bool:
    """An eager tape knows what it watches. A graph drops the gradients that nothing asks for."""
    return not tf.executing_eagerly() or record.should_record_backprop([tensor])


def may_need_second_gradient(tensors: Sequence[tf.Tensor]) -> bool:
    """Eagerly that takes two tapes, or a persistent one."""
    higher_order = gradients_util.POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER
    return (
        not tf.executing_eagerly()
        or gradients_util.PossibleTapeGradientTypes(list(tensors)) == higher_order
    )


def global_seed() -> int | None:
    """What `tf.random.set_seed` was given."""
    return (
        context.global_seed() if tf.executing_eagerly() else tf.compat.v1.get_default_graph().seed
    )


@contextlib.contextmanager
def own_operation_seeds() -> Iterator[None]:
    """Random ops inside do not use up the seeds that follow from `tf.random.set_seed`."""
    eager = context.context()
    before = vars(eager).get("_rng")
    reseed_operations(0)
    try:
        yield
    finally:
        eager._rng = before


def reseed_operations(seed: float) -> None:
    context.context()._rng = random.Random(seed)
