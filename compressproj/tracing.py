"""What TensorFlow is doing at the moment. Every use of its private tracing state is here."""

import contextlib
from collections.abc import Iterator

import tensorflow as tf
from tensorflow.python.saved_model import save_context


def compiling() -> bool:
    """Whether this trace is for XLA."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def exporting() -> bool:
    """Whether this trace goes into a SavedModel or a TFLite file."""
    return save_context.in_save_context()


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """Runs ops at once, also while tracing and in TensorFlow 1's graph mode."""
    with tf.__internal__.eager_context.eager_mode():
        yield
