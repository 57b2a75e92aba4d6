"""Weights from a codebook: Lingvo's compression options 4 and 8."""

import dataclasses
import math
import warnings

import numpy as np
import tensorflow as tf

from compressproj.compat.tracing import arrays
from compressproj.core.checks import whole_number
from compressproj.core.shapes import Shape, require_divisible
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.pruning.grid import Grid
from compressproj.structures import solving
from compressproj.structures.base import Cost, Pruning, Structure
from compressproj.structures.block_sparse import BlockSparse
from compressproj.structures.compact import Compact
from compressproj.structures.dense import Dense
from compressproj.structures.matrices import Held
from compressproj.structures.objective import Objective
from compressproj.structures.stages.base import Chain
from compressproj.structures.stages.codebook import CodebookStage
from compressproj.structures.stages.sparse import SparseStage

_SAMPLE = 50_000  # the vectors that k-means is run on
_ANCHORS = 4  # One of an output's so many largest values is taken to be a known entry.


@dataclasses.dataclass(frozen=True, repr=False)
class Clustered(Pruning):
    """This structure takes its weights from a small codebook, which makes a file smaller.

    Each row of the matrix is cut into runs of `width` outputs. Each run is an entry of a trainable
    `codebook`, `[num_clusters, width]`, chosen by fixed `codes` that k-means finds. A file holds
    `⌈log₂ num_clusters⌉` bits for each code. Training looks the weights up on each call, and gains
    no time. In int8, the runtime multiplies straight from the codes of up to 16 single weights, on
    the processors where that is faster.

    Args:
        num_clusters: The number of entries in the codebook, at least 2.
        sparsity: The share of the runs that are pruned, in `[0, 1)`. Only the runs kept have codes.
        width: The number of neighbouring outputs that one code stands for.
        scaled: Whether each output has a trainable scale of its own, by which the codebook is
            multiplied. That fits better, for 4 bytes an output. It needs a `sparsity` of 0.

    Raises:
        ValueError: If an argument is out of its range. Building a layer raises it if `width` does
            not divide the outputs of each group (a cell's gate).

    Examples:
        >>> layer = cp.ProjectionLayer(4, cp.Clustered(2))
        >>> layer.load_dense(np.array([[1.0, 2.0, 7.0, 8.0]]))
        >>> print(layer.to_dense().numpy())
        [[1.5 1.5 7.5 7.5]]
    """

    num_clusters: int
    sparsity: float = 0.0
    width: int = 1
    scaled: bool = False

    def __post_init__(self) -> None:
        self._set(
            num_clusters=whole_number("num_clusters", self.num_clusters, minimum=2),
            width=whole_number("width", self.width),
            sparsity=BlockSparse(self.sparsity).sparsity,
        )
        if self.scaled not in (False, True) or (self.scaled and self.sparsity):
            raise ValueError(
                "scaled must be True or False, and needs a sparsity of 0, got "
                f"scaled={self.scaled!r} and sparsity={self.sparsity}; leave one of them out."
            )

    def variables(self, shape: Shape) -> dict[str, Variable]:
        require_divisible(self, shape, [shape.units], self.width, "width")
        others = self._inner.variables(shape)
        count = math.prod(others.pop(self._key).shape) // self.width
        others |= {"scales": Variable((shape.outputs,), power=0)} if self.scaled else {}
        codes = Variable((count,), "int64", trainable=False)
        return {"codebook": Variable((self.num_clusters, self.width)), "codes": codes} | others

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        return self._inner.to_dense(self._looked_up(theta, shape), shape)

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        self.variables(shape)
        inner = self._inner.init(shape, draw)
        theta = self._clustered(inner)
        weights = self._looked_up(theta, shape)[self._key]
        if norm := np.linalg.norm(weights):  # Clustering loses variance.
            theta["codebook"] *= np.linalg.norm(inner[self._key]) / norm
        return theta

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None) -> Arrays:
        return self._clustered(Held.fitted(self._inner, matrix, shape, unpruned).theta)

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        """Prunes, finds a codebook by weighted k-means, and lets the codes offset their errors."""
        from scipy.cluster import vq

        inner = self._inner.calibrated(arrays(self._looked_up(theta, shape)), shape, objective)
        numbered = np.arange(objective.target.size).reshape(objective.target.shape)
        if self.sparsity:
            grid = Grid(shape.inputs, shape.groups, shape.units, (1, self.width))
            columns = np.repeat(np.arange(grid.columns), np.diff(inner["starts"]))
            numbered = numbered.reshape(grid.rows, grid.columns, -1)[inner["rows"], columns]
        places = numbered.reshape(-1, self.width)  # where each run lies in the matrix
        if not len(places):
            return theta
        theta = self._clustered(inner)
        scales = theta.get("scales", np.float32(1))
        runs = (inner[self._key] / scales).reshape(places.shape)
        weights = (objective.scales * scales).flat[places] ** 2
        theta["codebook"] = _weighted_means(runs, weights.mean(1), theta["codebook"])

        def nearest(matrix: np.ndarray) -> np.ndarray:
            unscaled = (matrix / scales).flat[places]
            theta["codes"] = vq.vq(unscaled, theta["codebook"])[0].astype(np.int64)
            found = np.zeros_like(matrix)
            found.flat[places] = theta["codebook"][theta["codes"]]
            return found * scales

        solving.alternating(objective, nearest)
        return Structure.calibrated(self, theta, shape, dataclasses.replace(objective, rounds=3))

    def unpruned(self, theta: Theta, shape: Shape) -> np.ndarray | None:
        return Held(self._inner, shape, self._looked_up(arrays(theta), shape)).unpruned()

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        return (self._stage(theta, shape),)

    def fan_in(self, theta: Theta, shape: Shape, key: str) -> float:
        return self._stage(theta, shape).multiply_adds / shape.outputs

    def encode(self, theta: Theta, shape: Shape) -> Arrays:
        stored = self._inner.encode(self._looked_up(theta, shape), shape)
        del stored[self._key]
        own = arrays(theta)
        bits = [(own["codes"] >> bit & 1).astype(bool) for bit in range(self._bits)]
        stored |= {key: own[key] for key in ("codebook", "scales") if key in own}
        return stored | {"codes": np.packbits(np.stack(bits, 1))}

    def decode(self, stored: Arrays, shape: Shape) -> Arrays:
        (count,), packed = self.variables(shape)["codes"].shape, stored["codes"]
        if (packed.dtype, packed.shape) != (np.uint8, (-(-count * self._bits // 8),)):
            raise ValueError(f"The stored codes are not those of a {shape} matrix in {self}.")
        bits, codes = np.unpackbits(packed, count=count * self._bits), np.zeros(count, np.int64)
        for bit in range(self._bits):
            codes |= bits[bit :: self._bits].astype(np.int64) << bit
        if codes.max(initial=0) >= self.num_clusters:
            raise ValueError(f"A stored code lies outside the codebook of {self}.")
        theta = self._inner.decode(stored | {self._key: codes}, shape) | {"codes": codes}
        return {key: (stored | theta)[key] for key in self.variables(shape)}

    def scale_owners(self, stored: Arrays, shape: Shape) -> Arrays:
        """A codebook takes next to no room as it is."""
        return {}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        work = self._stage(theta, shape).multiply_adds
        return super().cost(theta, shape)._replace(multiply_adds=work)

    def with_narrow_codes(self) -> "Clustered":
        """For a SavedModel, which stores the variables as they are."""
        return _NarrowlyCoded(self.num_clusters, self.sparsity, self.width, self.scaled)

    def compact(self, theta: Arrays, shape: Shape) -> Compact | None:
        return self._inner.compact(arrays(self._looked_up(theta, shape)), shape)

    @property
    def _inner(self) -> Structure:
        return BlockSparse(self.sparsity, (1, self.width)) if self.sparsity else Dense()

    @property
    def _key(self) -> str:
        return "values" if self.sparsity else "w"

    @property
    def _bits(self) -> int:
        return (self.num_clusters - 1).bit_length()

    def _stage(self, theta: Theta, shape: Shape) -> CodebookStage:
        grid = Grid(shape.inputs, shape.groups, shape.units, (1, self.width))
        kept = (theta["rows"], theta["starts"]) if self.sparsity else None
        return CodebookStage(grid, theta["codebook"], theta["codes"], kept, theta.get("scales"))

    def _looked_up(self, theta: Theta, shape: Shape) -> Theta:
        """The `theta` of the inner structure."""
        stage = self._stage(theta, shape).looked_up()
        return stage.theta() if isinstance(stage, SparseStage) else {"w": stage.matrix}

    def _clustered(self, inner: Theta) -> Arrays:
        from scipy.cluster import vq

        if self.scaled:
            scales = output_scales(inner["w"])
            inner = _already_scaled(inner["w"], self.num_clusters) or {
                "w": inner["w"] / scales,
                "scales": scales,
            }
        runs, k = inner[self._key].reshape(-1, self.width), self.num_clusters
        rng = np.random.default_rng(0)
        sample = runs[rng.permutation(len(runs))[: max(_SAMPLE, 2 * k)]]
        centres = np.unique(sample, axis=0)
        if len(centres) <= k:  # Rare values may have been missed.
            centres = np.unique(runs, axis=0)
        if len(centres) > k:
            spread = np.linspace(0, len(centres) - 1, k).round().astype(int)
            with warnings.catch_warnings(action="ignore"):  # An empty cluster does no harm.
                centres = vq.kmeans2(sample, centres[spread], iter=40, minit="matrix")[0]
        codes = vq.vq(runs.astype(float), centres.astype(float))[0] if len(runs) else np.zeros(0)
        codebook = np.pad(centres, [(0, k - len(centres)), (0, 0)]).astype(runs.dtype)
        others = {key: value for key, value in inner.items() if key != self._key}
        return {"codebook": codebook, "codes": codes.astype(np.int64)} | others


def output_scales(matrix: np.ndarray) -> np.ndarray:
    """The size of each output's weights, over the mean size. An output of zeros gets 1."""
    sizes = np.sqrt(np.mean(np.square(matrix), 0))
    return np.where(sizes > 0, sizes / (sizes.mean() or 1), 1).astype(sizes.dtype)


def _already_scaled(matrix: np.ndarray, count: int) -> Arrays | None:
    """If each output is a scale times some of `count` shared entries: those as `w`, and `scales`.

    From the most varied output on, each takes the scale under which most of its values are known.
    """
    if len(np.unique(matrix[:, 0])) > count:
        return None
    values = [np.unique(column) for column in matrix.T]
    order = sorted(range(len(values)), key=lambda output: -len(values[output]))
    entries, w, scales = values[order[0]], matrix.copy(), np.ones(len(values), matrix.dtype)
    for output in order:
        own = values[output]
        if len(entries) > count:
            return None
        if own.any() and entries.any():
            largest = np.sort(np.abs(own[own != 0]))[-_ANCHORS:]
            tried = np.ravel(largest[:, None] / np.abs(entries[entries != 0]))
            known = _is_among(own / tried[:, None], entries)
            scales[output] = tried[known.sum(1).argmax()]
        own = own / scales[output]
        entries = np.union1d(entries, own[~_is_among(own, entries)])
        w[:, output] = nearest_entry(matrix[:, output] / scales[output], entries)
    return {"w": w, "scales": scales} if len(entries) <= count else None


def nearest_entry(values: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """For each value, the nearest of the rising `entries`."""
    return entries[np.searchsorted((entries[1:] + entries[:-1]) / 2, values)]


def _is_among(values: np.ndarray, entries: np.ndarray) -> np.ndarray:
    """Whether only rounding parts each value from an entry."""
    return np.isclose(values, nearest_entry(values, entries), 1e-5, 0)


def _weighted_means(runs: np.ndarray, weights: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """Lloyd's iterations from `centres`, in which each run counts by its weight."""
    from scipy.cluster import vq

    taken = np.random.default_rng(0).permutation(len(runs))[:_SAMPLE]
    runs, weights, centres = runs[taken], weights[taken], centres.astype(np.float32)
    for _ in range(20):
        codes = vq.vq(runs, centres)[0]
        totals = np.bincount(codes, weights, len(centres))
        sums = np.stack([np.bincount(codes, weights * x, len(centres)) for x in runs.T], 1)
        centres[totals > 0] = sums[totals > 0] / totals[totals > 0, None]
    return centres


@dataclasses.dataclass(frozen=True, repr=False)
class _NarrowlyCoded(Clustered):
    def variables(self, shape: Shape) -> dict[str, Variable]:
        variables, narrow = super().variables(shape), np.min_scalar_type(self.num_clusters - 1)
        return variables | {"codes": variables["codes"]._replace(dtype=narrow.name)}
