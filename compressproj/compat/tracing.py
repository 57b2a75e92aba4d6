"""What TensorFlow is doing at the moment. Every use of its private tracing state is here."""

import contextlib
import contextvars
import inspect
import random
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from compressproj.compat import patching
from compressproj.core.theta import Arrays, Tensors, Theta, cast

PolymorphicFunction: TypeAlias = tf.types.experimental.PolymorphicFunction  # a `tf.function`

_export = contextvars.ContextVar("export", default="")


def traced_like(old: PolymorphicFunction, function: Callable[..., object]) -> PolymorphicFunction:
    """A `tf.function` of `function`, with the options of the `tf.function` `old`."""
    patching.require(old, "_autograph", "_jit_compile", "_reduce_retracing")
    return tf.function(
        function,
        input_signature=old.input_signature,
        autograph=old._autograph,
        jit_compile=old._jit_compile,
        reduce_retracing=old._reduce_retracing,
    )


def compiling() -> bool:
    """Whether this trace is for XLA."""
    return patching.find("tensorflow:__internal__.get_enclosing_xla_context")() is not None


def exporting() -> bool:
    """Whether this trace goes into a file that must run where our ops are not."""
    saving = patching.find("tensorflow.python.saved_model.save_context:in_save_context")
    return bool(_export.get()) or saving() or _in_keras_export()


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
    with patching.find("tensorflow:__internal__.eager_context.eager_mode")():
        yield


def arrays(theta: Theta) -> Arrays:
    """Reads `theta` into NumPy at once, also while tracing."""
    with eagerly():
        return {name: np.asarray(value) for name, value in theta.items()}


def in_float32(theta: Theta) -> Tensors:
    """Reads `theta` without the rounding to 16 bits that Keras applies under mixed precision."""
    with patching.find("keras.src.backend.common:AutocastScope")(None):
        return cast(theta, tf.float32)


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
            entry = _gradient_registry()[name]
            while graph is not None and graph.building_function:
                graph.kept_gradients = [*getattr(graph, "kept_gradients", []), entry["type"]]
                graph = getattr(graph, "outer_graph", None)
            entry["type"] = weakref.proxy(entry["type"])
        return results

    return call


@contextlib.contextmanager
def forgetting_custom_gradients() -> Iterator[None]:
    """At the end, the registry drops each `tf.custom_gradient` that was traced inside."""
    registry = _gradient_registry()
    before = set(registry)
    yield
    for name in registry.keys() - before:
        # The registry tells its entries apart by name alone. The others belong to ops, and were
        # made by an import.
        if name.startswith("CustomGradient-"):
            del registry[name]


def unrecorded() -> contextlib.AbstractContextManager[None]:
    """No tape sees the ops inside, so a loop there keeps nothing of its steps."""
    return patching.find("tensorflow.python.eager.record:stop_recording")()


def may_need_gradient(tensor: tf.Tensor) -> bool:
    """An eager tape knows what it watches. A graph drops the gradients that nothing asks for."""
    is_recorded = patching.find("tensorflow.python.eager.record:should_record_backprop")
    return not tf.executing_eagerly() or is_recorded([tensor])


def may_need_second_gradient(tensors: Sequence[tf.Tensor]) -> bool:
    """In eager mode, a second gradient takes two tapes, or a persistent one."""
    if not tf.executing_eagerly():
        return True
    kinds = patching.find("tensorflow.python.ops.gradients_util:PossibleTapeGradientTypes")
    higher_order = patching.find(
        "tensorflow.python.ops.gradients_util:POSSIBLE_GRADIENT_TYPES_HIGHER_ORDER"
    )
    return kinds(list(tensors)) == higher_order


def skipped_inputs(op: tf.Operation) -> Collection[int]:
    """In a gradient function, the places of the op's inputs that need no gradient.

    Only a tape knows them. It passes a stand-in for the op, which is no `tf.Operation`.
    """
    return () if isinstance(op, tf.Operation) else op.skip_input_indices or ()


def dynamic_update_slice(whole: tf.Tensor, part: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """XLA's op, which TFLite has built in, and TensorFlow does not make public."""
    update = patching.find("tensorflow.compiler.tf2xla.python.xla:dynamic_update_slice")
    return update(whole, part, start)


def needs_session(variable: tf.Variable) -> bool:
    """Whether `variable` was made in TensorFlow 1's graph mode."""
    return variable._in_graph_mode


def global_seed() -> int | None:
    """What `tf.random.set_seed` was given."""
    if tf.executing_eagerly():
        return patching.find("tensorflow.python.eager.context:global_seed")()
    return tf.compat.v1.get_default_graph().seed


@contextlib.contextmanager
def own_operation_seeds() -> Iterator[None]:
    """Random ops inside do not use up the seeds that follow from `tf.random.set_seed`."""
    before = vars(_eager_context()).get("_rng")  # There is none until a seed is set.
    reseed_operations(0)
    try:
        yield
    finally:
        _eager_context()._rng = before


def reseed_operations(seed: float) -> None:
    if tf.executing_eagerly() and global_seed() is not None:
        patching.require(_eager_context(), "_rng")
    _eager_context()._rng = random.Random(seed)


def _eager_context() -> Any:
    return patching.find("tensorflow.python.eager.context:context")()


def _gradient_registry() -> dict[str, dict[str, Any]]:
    return patching.find("tensorflow.python.framework.ops:_gradient_registry._registry")
