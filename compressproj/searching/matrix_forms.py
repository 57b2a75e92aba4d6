"""The forms that `shrink` can give a matrix, and the error that each would make."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from compressproj.core.shapes import Shape
from compressproj.pruning.scores import NofM
from compressproj.structures import Clustered, Dense, LowRank, Pruned, Structure, clustered, solving
from compressproj.structures.objective import Objective

BLOCK, RUN = (4, 16), 32  # what the runtime's int8 kernels are made for
FAST_BITS = 4  # The runtime can multiply straight from codes of so many bits, or fewer.

_DENSITIES = [round(0.75 * 0.87**step, 3) for step in range(24)]
_MOST_COLUMNS, _ROUNDS = 256, 12  # An estimate uses this many outputs, and rounds of the solver.


class Form(NamedTuple):
    """A way to store a matrix that the runtime has kernels for, whatever the matrix's size.

    `level` is the share of the weights kept, or for "rank" the rank, or else the bits of a code.
    "scaled" is "codes" with a scale for each output.
    """

    pattern: str = "dense"
    level: float = 1.0

    def structure(self, shape: Shape) -> Structure:
        sparsity = round(1 - self.level, 6)
        match self.pattern:
            case "blocks":
                return Pruned(sparsity, block=BLOCK)
            case "runs":
                return Pruned(sparsity, score=NofM(round(self.level * RUN), RUN))
            case "single":
                return Pruned(sparsity)
            case "rank":
                return LowRank(min(int(self.level), shape.inputs, shape.outputs))
            case "codes" | "scaled":
                return Clustered(2 ** int(self.level), scaled=self.pattern == "scaled")
        return Dense()

    def __str__(self) -> str:
        return {
            "blocks": f"{self.level:.0%} of its 4×16 blocks",
            "runs": f"{self.level * RUN:.0f} of {RUN}",
            "single": f"{self.level:.0%} of its weights",
            "rank": f"rank {self.level:.0f}",
            "codes": f"{self.level:.0f} bits",
            "scaled": f"{self.level:.0f} bits and scales",
        }.get(self.pattern, "dense")


def widths_below(width: int) -> list[int]:
    """The smaller widths that fill the kernels' vectors, from the largest down."""
    sizes = [*range(2, 16, 2), *range(16, 64, 8), *range(64, width, 16)]
    return [size for size in reversed(sizes) if size < width]


def by_pattern(shape: Shape) -> list[list[Form]]:
    """For each pattern that suits the shape, its forms from the mildest down."""
    levels: dict[str, Sequence[float]] = {
        "dense": [1.0],
        "blocks": _DENSITIES if shape.inputs >= 4 * BLOCK[0] and shape.units >= BLOCK[1] else [],
        "runs": [n / RUN for n in (12, 8, 4)] if shape.inputs >= RUN else [],
        "single": _DENSITIES if shape.inputs * shape.outputs >= RUN**2 else [],
        "rank": widths_below(min(shape.inputs, shape.outputs)),
        "codes": [5, 4, 3, 2] if shape.inputs * shape.outputs >= RUN**2 else [],
        "scaled": [FAST_BITS] if shape.inputs >= RUN and shape.outputs >= RUN else [],
    }
    return [[Form(pattern, level) for level in own] for pattern, own in levels.items()]


class Estimator:
    """Estimates the error of one matrix in each form after a calibrated fit, from some columns."""

    def __init__(self, objective: Objective) -> None:
        self._whole, self._spectrum = objective, np.zeros(0)
        blocks = np.arange(objective.target.shape[1]) // BLOCK[1]
        taken = np.random.default_rng(0).permutation(blocks[-1] + 1)[: _MOST_COLUMNS // BLOCK[1]]
        columns = np.isin(blocks, taken)
        self._part = dataclasses.replace(
            objective,
            target=objective.target[:, columns],
            importance=objective.importance[columns],
            rounds=_ROUNDS,
        )
        sizes = np.sum(np.square(objective.target * objective.scales), 0)
        self._factor = float(sizes.sum() / (sizes[columns].sum() or 1))

    def error(self, form: Form) -> float:
        if form.pattern == "dense":
            return 0.0
        if form.pattern == "rank":
            return float(self._squared_singular_values()[int(form.level) :].sum())
        if form.pattern in ("codes", "scaled"):
            target = self._part.target
            scales = clustered.output_scales(target) if form.pattern == "scaled" else np.float32(1)
            rounded = _rounding(target / scales, int(form.level))
            # Rounding gains much from the later rounds, so it gets as many as the real fit.
            part = dataclasses.replace(self._part, rounds=self._whole.rounds)
            fitted = solving.alternating(part, lambda w: rounded(w / scales) * scales)
        else:
            fitted = solving.pruned(self._part, lambda scores: _kept(scores, form))
        return self._factor * self._part.error(fitted)

    def _squared_singular_values(self) -> np.ndarray:
        if not self._spectrum.size:
            whole = self._whole
            w = whole.gram.through(np.sqrt, whole.target * whole.gram.norms)
            w = w * np.sqrt(whole.importance)
            smaller = w @ w.T if len(w) < w.shape[1] else w.T @ w
            self._spectrum = np.maximum(np.linalg.eigvalsh(smaller)[::-1], 0)
        return self._spectrum


def _kept(scores: np.ndarray, form: Form) -> np.ndarray:
    """The pruning mask that keeps the highest scores, in the form's pattern."""
    height, width = {"blocks": BLOCK, "runs": (RUN, 1), "single": (1, 1)}[form.pattern]
    rows, columns = scores.shape
    padded = np.pad(scores, [(0, -rows % height), (0, -columns % width)])
    tiles = padded.reshape(len(padded) // height, height, -1, width)
    if form.pattern == "runs":
        least = np.sort(tiles, 1)[:, [RUN - round(form.level * RUN)]]
    else:
        tiles = tiles.sum((1, 3), keepdims=True)
        least = np.quantile(tiles, 1 - form.level)
    flags = np.broadcast_to(tiles >= least, (len(tiles), height, tiles.shape[2], width))
    return flags.reshape(padded.shape)[:rows, :columns]


def _rounding(matrix: np.ndarray, bits: int) -> Callable[[np.ndarray], np.ndarray]:
    """A function that rounds to a codebook, which a few of Lloyd's steps fit to `matrix`."""
    values = np.sort(matrix, None)
    sums = np.concatenate([[0], np.cumsum(values, dtype=np.float64)])
    low, high = np.quantile(values, [0.002, 0.998])
    entries = np.linspace(low, high, 2**bits)
    for _ in range(20):
        cuts = np.r_[0, np.searchsorted(values, (entries[1:] + entries[:-1]) / 2), len(values)]
        counts = np.diff(cuts)
        entries = np.where(counts, np.diff(sums[cuts]) / np.maximum(counts, 1), entries)
    return lambda w: clustered.nearest_entry(w, entries.astype(np.float32))
