"""Finds the structures, scores and layers that other packages add."""

import functools
import importlib.metadata
import inspect
import warnings
from typing import TypeVar

GROUP = "compressproj"

T = TypeVar("T")


@functools.cache
def load() -> None:
    """Imports what the entry points of the group name. Defining a subclass is what adds it."""
    for entry in importlib.metadata.entry_points(group=GROUP):
        try:
            entry.load()
        except Exception as error:  # One broken package must not take the others with it.
            warnings.warn(
                f"The compressproj plugin {entry.value!r} does not load ({error!r}); "
                "repair or uninstall its package.",
                stacklevel=2,
            )


def subclasses(base: type[T]) -> list[type[T]]:
    """The concrete subclasses of `base`: the oldest first, and this package's after all others."""
    load()
    found, pending = [], list(base.__subclasses__())
    while pending:
        cls = pending.pop(0)
        pending += cls.__subclasses__()
        if not inspect.isabstract(cls):
            found.append(cls)
    return sorted(found, key=lambda cls: cls.__module__.startswith("compressproj."))
