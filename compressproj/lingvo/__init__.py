"""Compression inside Lingvo. Only those who have Lingvo import this."""

import importlib.metadata
from typing import Any

from compressproj.lingvo.projection import ProjectionLayer
from compressproj.lingvo.stock import install
from compressproj.lingvo.training import update, warm_start

__all__ = ["ProjectionLayer", "install", "update", "warm_start"]


def __getattr__(name: str) -> Any:
    """`LSTM` comes from the package `recurrent`, which this one does not import."""
    for entry in importlib.metadata.entry_points(group="compressproj.lingvo", name=name):
        return entry.load()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
