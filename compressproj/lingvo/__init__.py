"""Compresses the layers of Lingvo models. Importing this package needs Lingvo."""

import importlib.metadata
from typing import Any

from compressproj.lingvo import values  # noqa: F401  (It registers Lingvo's layers for reports.)
from compressproj.lingvo.compressing import compress
from compressproj.lingvo.projection import ProjectionLayer
from compressproj.lingvo.stock import install
from compressproj.lingvo.training import update
from compressproj.lingvo.warm_start import warm_start

__all__ = ["ProjectionLayer", "compress", "install", "update", "warm_start"]


def __getattr__(name: str) -> Any:
    """Loads `LSTM` and `to_keras` by entry point, since this package must not import theirs."""
    for entry in importlib.metadata.entry_points(group="compressproj.lingvo", name=name):
        return entry.load()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
