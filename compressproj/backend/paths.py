"""The choice among the native, einsum and reference paths."""

import functools
import warnings

import tensorflow as tf

from compressproj import kernels
from compressproj.compat import tracing
from compressproj.core.checks import one_of

PATHS = ("auto", "native", "einsum", "reference")
NATIVE_DTYPES = (tf.float32, tf.bfloat16, tf.float16)  # The last two are widened for the ops.


def check(path: str) -> str:
    return one_of("path", path, PATHS)


def resolve(path: str, dtype: tf.DType) -> str:
    """The path that runs here and now; never "auto".

    Call it in the trace that uses the answer. A `tf.function` around it would carry an answer
    given outside XLA into a later compilation.
    """
    if check(path) in ("einsum", "reference"):
        return path
    obstacle = _obstacle(tf.as_dtype(dtype))
    if path == "native":
        obstacle = obstacle or kernels.load().problem
        if obstacle:
            raise ValueError(f"path='native' cannot run: {obstacle} path='auto' runs anywhere.")
        return "native"
    if obstacle or accelerators():
        return "einsum"
    if problem := kernels.load().problem:
        _warn_once(problem)
        return "einsum"
    return "native"


def accelerators() -> list[str]:
    return [d.name for d in tf.config.get_visible_devices() if d.device_type != "CPU"]


def _obstacle(dtype: tf.DType) -> str | None:
    if dtype not in NATIVE_DTYPES:
        return f"it computes in float32, got {dtype.name}."
    if tracing.compiling():
        return "XLA (jit_compile=True) cannot compile its ops."
    if tracing.exporting():
        return "an exported model holds built-in ops only."
    return None


@functools.cache
def _warn_once(problem: str) -> None:
    warnings.warn(
        f"compressproj is using its slower einsum path: {problem}", RuntimeWarning, stacklevel=3
    )
