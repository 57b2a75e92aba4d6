"""A matrix's stored arrays in 8 bits. `docs/formats.md` describes them."""

import contextlib
import contextvars
from collections.abc import Collection, Iterator

import numpy as np

from compressproj.core import int8
from compressproj.core.theta import Arrays
from compressproj.structures.matrices import Matrix

_SCALES = "{}_int8_scales"
_spared = contextvars.ContextVar[Collection[str] | None]("matrices in floats", default=None)


@contextlib.contextmanager
def stored_so(spared: Collection[str] | None) -> Iterator[None]:
    """Keras hands a layer no options when it saves, so `cp.save` says here what int8 spares.

    With None, nothing is stored in int8.
    """
    token = _spared.set(spared)
    try:
        yield
    finally:
        _spared.reset(token)


def are_wanted() -> bool:
    return _spared.get() is not None


def quantized(stored: Arrays, matrix: Matrix, name: str) -> Arrays:
    """`name` is "layer/matrix". One that is spared stays as it is."""
    if name in (_spared.get() or ()):
        return stored
    result = dict(stored)
    for key, owners in matrix.structure.scale_owners(stored, matrix.shape).items():
        weights = stored[key].astype(np.float32)
        if not np.isfinite(weights).all():
            raise ValueError(
                f"{name} holds NaN or an infinity, which int8 cannot; do not quantize."
            )
        result[key], result[_SCALES.format(key)] = int8.quantized(weights, owners, _count(owners))
    return result


def in_floats(stored: Arrays, matrix: Matrix) -> Arrays:
    """The inverse of `quantized`, but for the rounding."""
    result = dict(stored)
    for key, owners in matrix.structure.scale_owners(stored, matrix.shape).items():
        if stored[key].dtype != np.int8 and _SCALES.format(key) not in stored:  # It was spared.
            continue
        whole, scales = stored[key], result.pop(_SCALES.format(key))
        fits = whole.ndim == owners.ndim and all(
            size in (1, own) for size, own in zip(owners.shape, whole.shape, strict=True)
        )
        if not fits or whole.dtype != np.int8 or scales.shape != (_count(owners),):
            raise ValueError(f"The stored int8 weights of {matrix.structure} do not fit its sizes.")
        result[key] = whole * scales[owners]
    return result


def _count(owners: np.ndarray) -> int:
    return int(owners.max(initial=-1)) + 1
