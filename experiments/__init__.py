"""The command line, training runs and benchmarks. Installed as `compressproj_experiments`."""

from typing import Any

__all__ = ["Task"]


def __getattr__(name: str) -> Any:
    """`Task` needs TensorFlow, which `compressproj --help` must not wait for."""
    if name != "Task":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .tasks.base import Task

    return Task
