"""The command line, training runs and benchmarks. Installed as `compressproj_experiments`."""

from typing import Any

__all__ = ["Task"]


def __getattr__(name: str) -> Any:
    """Imports `Task` on demand, so that `compressproj --help` does not wait for TensorFlow."""
    if name != "Task":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .tasks.base import Task

    return Task
