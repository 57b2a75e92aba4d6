"""The zeros, pictures and error of one matrix, at a cost that follows the numbers it stores."""

import base64
import io
import math

import numpy as np

from compressproj.compat.tracing import arrays
from compressproj.core.theta import cast
from compressproj.reporting.rows import Row
from compressproj.structures import compact
from compressproj.structures.compact import Compact, Form, Full
from compressproj.structures.matrices import Held

_PICTURE = (64, 192)  # pixels
_CORNER = (24, 72)  # weights
_KEPT, _ZERO = np.uint8(40), np.uint8(255)  # shades of grey

# Up to so many weights for each number stored, it is quicker to compute every weight: at once, or
# band by band.
_WHOLE, _IN_BANDS = 4, 8


def form_of(held: Held) -> Form:
    structure, shape = held.structure, held.shape
    stored = sum(math.prod(np.shape(value)) for value in held.theta.values())
    large = shape.inputs * shape.outputs > max(_WHOLE * stored, compact.BAND)
    if large:
        return structure.compact(arrays(cast(held.theta, "float64")), shape) or Full(held.dense())
    return Full(held.dense())


def pattern(form: Form) -> Row:
    """The zeros, and pictures of the whole and of its corner: darker where weights are kept."""
    if isinstance(form, Compact):
        down, across = map(_pixels, form.shape, _PICTURE)
        counts = form.nonzeros(down, across)
        shares = counts / np.outer(np.bincount(down), np.bincount(across))
        whole = np.rint(_ZERO - (_ZERO - _KEPT) * shares).astype(np.uint8)
        cells = map(np.minimum, map(np.arange, form.shape), _CORNER)  # The last cell is the rest.
        kept, count = form.nonzeros(*cells), counts.sum()
    else:
        kept = np.concatenate([form.rows(band) != 0 for band in form.bands()])
        whole, count = np.where(kept, _KEPT, _ZERO), np.count_nonzero(kept)
    return {
        "zeros": math.prod(form.shape) - int(count),
        "pattern": _png(whole),
        "corner": _png(np.where(kept[: _CORNER[0], : _CORNER[1]], _KEPT, _ZERO)),
    }


@np.errstate(all="ignore")  # A model that has diverged has no figures, and needs no warning.
def comparison(form: Form, original: Form) -> dict[str, float | None]:
    """The relative error in the Frobenius norm, if the shapes agree, and the norm of `original`."""
    squared = max(original.squared_norm(), 0)
    norm, error = math.sqrt(squared), None
    if form.shape == original.shape:
        error = math.sqrt(_squared_distance(form, original, squared)) / (norm or 1)
    return {"error": error, "baseline_norm": norm}


def _squared_distance(a: Form, b: Form, squared_norm_of_b: float) -> float:
    few = _IN_BANDS * (a.stored + b.stored) < math.prod(a.shape)
    if few and isinstance(a, Compact) and isinstance(b, Compact):
        for first, second in [(a, b), (b, a)]:
            if (inner := first.inner(second)) is not None:
                return max(a.squared_norm() + squared_norm_of_b - 2 * inner, 0)
    return sum(compact.sum_of_squares(a.rows(band) - b.rows(band)) for band in a.bands())


def _pixels(weights: int, most: int) -> np.ndarray:
    """The pixel in which the centre of each weight lies, as in Pillow's box filter."""
    return ((2 * np.arange(weights) + 1) * min(weights, most) - 1) // (2 * weights)


def _png(shades: np.ndarray) -> str:
    """In base 64, and no larger than a picture."""
    from PIL import Image

    size, file = np.minimum(shades.shape, _PICTURE).tolist(), io.BytesIO()
    image = Image.fromarray(shades).resize(size[::-1], Image.Resampling.BOX)
    image.save(file, "png", optimize=True)
    return base64.b64encode(file.getvalue()).decode()
