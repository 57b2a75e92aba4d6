"""Runs the files that `cp.export(..., format="runtime")` writes, with NumPy alone."""

try:
    from compressproj_runtime import _native  # noqa: F401
except ImportError as error:
    raise ImportError(
        f"compressproj_runtime has no compiled part ({error}). Install a C++17 compiler (g++ or "
        "clang++), and repeat your pip install with --force-reinstall --no-deps --no-cache-dir."
    ) from None

from compressproj_runtime._model import Model, Operation, Stream, load
from compressproj_runtime._ports import Port
from compressproj_runtime._profile import profile

__all__ = ["Model", "Operation", "Port", "Stream", "load", "profile"]
