"""Gives back the memory of a finished trial. This is the one use of TensorFlow's internals here."""

import contextlib
import gc
from collections.abc import Iterator

from tensorflow.python.framework import ops


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Frees the models and traces that were made inside, and that nothing refers to any more.

    Each trace of a task's own `tf.custom_gradient` enters a registry for good, and with it its
    whole graph and the buffers of its variables. The rest lies in cycles, which Python would let
    pile up, since it counts objects and not bytes.
    """
    registry = ops._gradient_registry._registry
    before = set(registry)
    yield
    for name in registry.keys() - before:
        # The registry tells its entries apart by name alone. The others belong to ops, and were
        # made by an import.
        if name.startswith("CustomGradient-"):
            del registry[name]
    gc.collect()
