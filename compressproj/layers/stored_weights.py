"""A layer's weights as a Keras file holds them: compact, and perhaps in 8 bits.

`docs/formats.md` describes the format.
"""

import contextlib
import contextvars
from collections.abc import Collection, Iterator, Mapping, MutableMapping

import numpy as np

from compressproj.core.theta import Arrays, Theta, part, prefixed
from compressproj.program import int8
from compressproj.structures.matrices import Matrix

Store = MutableMapping[str, np.ndarray]  # what Keras hands to a layer that it saves or loads

_FLOAT_FORMAT, _INT8_FORMAT = 1, 2
_SCALES = "{}_int8_scales"
_spared = contextvars.ContextVar[Collection[str] | None]("matrices in floats", default=None)


@contextlib.contextmanager
def in_int8(spared: Collection[str] | None) -> Iterator[None]:
    """Layers that are saved inside store their matrices in int8, but for those `spared`.

    With None, nothing is stored in int8. Keras itself hands a layer no options when it saves.
    """
    token = _spared.set(spared)
    try:
        yield
    finally:
        _spared.reset(token)


def write(store: Store, layer: str, matrices: Mapping[str, Matrix], theta: Theta) -> None:
    """Writes each vector of `theta`, and each matrix in its compact form, by name."""
    stored = {key: np.asarray(value) for key, value in theta.items() if "/" not in key}
    rounds = _spared.get() is not None
    for name, matrix in matrices.items():
        own = matrix.structure.encode(part(theta, name), matrix.shape)
        stored |= prefixed(name, _quantized(own, matrix, f"{layer}/{name}") if rounds else own)
    store["format"] = np.asarray(_INT8_FORMAT if rounds else _FLOAT_FORMAT, np.int32)
    for key, value in stored.items():
        store[key.replace("/", ".")] = value  # HDF5 would read a slash as a folder.


def read(store: Store, layer: str, matrices: Mapping[str, Matrix], theta: Theta) -> Arrays:
    """The values for all entries of `theta`, from what `write` stored."""
    keys = store.keys()  # A store cannot be iterated.
    stored = {_key_in_theta(key, matrices, theta): np.asarray(store[key]) for key in keys}
    found = stored.pop("format", None)
    if found not in (_FLOAT_FORMAT, _INT8_FORMAT):
        cause = "of another kind of layer" if found is None else f"in the newer format {found}"
        remedy = "use load_dense" if found is None else "upgrade compressproj"
        raise ValueError(f"The weights for {layer!r} are {cause}; {remedy}.")
    values = {key: value for key, value in stored.items() if "/" not in key}
    try:
        for name, matrix in matrices.items():
            own = part(stored, name)
            own = _in_floats(own, matrix) if found == _INT8_FORMAT else own
            values |= prefixed(name, matrix.structure.decode(own, matrix.shape))
    except KeyError:  # The arrays are those of another structure.
        values = {}
    if values.keys() != theta.keys():
        raise ValueError(
            f"The file holds {sorted(stored)} for {layer!r}, which has {sorted(theta)}; "
            "load it into a layer with the same structure and options."
        )
    return values


def _key_in_theta(stored: str, matrices: Collection[str], theta: Theta) -> str:
    """A name may hold dots of its own, so only the dot after a matrix's name is a slash."""
    names = [name for name in matrices if stored.startswith(f"{name}.")]
    if stored in theta or not names:
        return stored
    name = max(names, key=len)
    return f"{name}/{stored.removeprefix(f'{name}.')}"


def _quantized(stored: Arrays, matrix: Matrix, name: str) -> Arrays:
    """The arrays of the matrix `name`, which is "layer/matrix", in int8 unless it is spared."""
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


def _in_floats(stored: Arrays, matrix: Matrix) -> Arrays:
    """The inverse of `_quantized`, but for the rounding."""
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
