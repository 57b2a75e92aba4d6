"""The indices of a sparse matrix: `rows` and `starts` in memory, and a smaller form in a file."""

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core.theta import Arrays
from compressproj.pruning.grid import Grid


def from_places(places: np.ndarray, grid: Grid) -> Arrays:
    """From the rising numbers `column · grid.rows + row` of the blocks kept."""
    starts = np.searchsorted(places, np.arange(grid.columns + 1) * grid.rows)
    return {"rows": (places % grid.rows).astype(np.int64), "starts": starts.astype(np.int64)}


def to_places(rows: np.ndarray, starts: np.ndarray, grid: Grid) -> np.ndarray:
    return np.repeat(np.arange(grid.columns), np.diff(starts)) * grid.rows + rows


def columns(rows: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """A block's column is the number of columns that end at or before it."""
    ends, kept = tf.cast(starts, tf.int32)[1:], rows.shape[0]
    if not tracing.exporting():
        return tf.cumsum(tf.scatter_nd(ends[:, None], tf.ones_like(ends), [kept + 1]))[:kept]
    # Empty columns end at the same place, and OpenVINO's scatter does not add what meets there.
    # So the blocks and the ends of the columns are laid out in one line, each at its own place.
    line = [kept + ends.shape[0]]
    is_end = tf.scatter_nd((ends + tf.range(ends.shape[0]))[:, None], tf.ones_like(ends), line)
    ended = tf.cumsum(is_end)
    numbers = tf.where(is_end > 0, kept + ended - 1, tf.range(line[0]) - ended)
    return tf.scatter_nd(numbers[:, None], ended, line)[:kept]


def inside(rows: np.ndarray, starts: np.ndarray, grid: Grid) -> np.ndarray:
    """Flags the entries of `values` that lie inside the matrix."""
    heights, widths = grid.heights()[rows], np.repeat(grid.widths(), np.diff(starts))
    down, across = np.indices(grid.block, sparse=True)
    return (down < heights[:, None, None]) & (across < widths[:, None, None])


def encode(rows: np.ndarray, starts: np.ndarray, grid: Grid) -> Arrays:
    """The smaller of: one bit a block; or rows and counts, in the narrowest dtype."""
    listed = {
        "rows": rows.astype(np.min_scalar_type(grid.rows - 1)),
        "counts": np.diff(starts).astype(np.min_scalar_type(grid.rows)),
    }
    if 8 * sum(array.nbytes for array in listed.values()) <= grid.rows * grid.columns:
        return listed
    return {"bits": np.packbits(grid.flags(to_places(rows, starts, grid)).T)}


def decode(stored: Arrays, grid: Grid) -> Arrays:
    """Raises for indices that `encode` cannot give."""
    blocks = grid.rows * grid.columns
    what = f"The stored indices of a grid of {grid.rows} × {grid.columns} blocks"
    if "bits" in stored:
        if (stored["bits"].dtype, stored["bits"].shape) != (np.uint8, (-(-blocks // 8),)):
            raise ValueError(f"{what} have the wrong size.")
        return from_places(np.flatnonzero(np.unpackbits(stored["bits"], count=blocks)), grid)
    rows, counts = stored["rows"], stored["counts"]
    unsigned = rows.dtype.kind == counts.dtype.kind == "u"
    if not unsigned or counts.shape != (grid.columns,) or rows.shape != (counts.sum(),):
        raise ValueError(f"{what} have the wrong size.")
    if max(rows.max(initial=0) + 1.0, counts.max()) > grid.rows:
        raise ValueError(f"{what} point outside it.")
    starts = np.cumsum([0, *counts.tolist()], dtype=np.int64)
    if not np.isin(np.flatnonzero(rows[1:] <= rows[:-1]) + 1, starts).all():
        raise ValueError(f"{what} do not rise within a column.")
    return {"rows": rows.astype(np.int64), "starts": starts}
