"""What to remove: the blocks of lowest score."""

import abc
import dataclasses
import math
import numbers
import zlib
from typing import ClassVar

import numpy as np
import tensorflow as tf

from compressproj.core.checks import fraction, one_of, whole_number
from compressproj.core.parsable import Parsable
from compressproj.core.theta import Arrays, Number, Tensors, Theta, Variable
from compressproj.pruning import masks
from compressproj.pruning.grid import Grid


@dataclasses.dataclass(frozen=True, repr=False)
class Score(Parsable, abc.ABC):
    """A score ranks the blocks that `Pruned` may remove. Subclass this to add your own.

    A subclass is a frozen dataclass that defines `blocks`. A score that remembers something between
    steps declares that state in `variables`, and updates it in `observe`.

    Examples:
        >>> import dataclasses
        >>> @dataclasses.dataclass(frozen=True, repr=False)
        ... class MeanSquare(cp.Score):
        ...     def blocks(self, theta, grid):
        ...         return grid.pool(theta["w"] ** 2)
        >>> cp.Pruned(0.5, block=(1, 4), score=MeanSquare())
        Pruned(0.5, block=(1, 4), score=MeanSquare())
    """

    NEEDS_GRADIENT: ClassVar[bool] = False  # If so, theta["gradient"] is that of the last step.
    # If so, calibration chooses the blocks by the outputs' error, which it passes as theta["w"].
    STANDS_FOR_ERROR: ClassVar[bool] = False
    EARLIER: ClassVar[tuple[str, ...]] = ()  # its entries that hold earlier values of the weights

    @abc.abstractmethod
    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        """Scores each block of a matrix. The blocks of lowest score are pruned first.

        Args:
            theta: The matrix's tensors, and the score's own. `theta["w"]` holds the weights,
                `[inputs, outputs]`, with zeros where they are pruned.
            grid: The grid of blocks. `grid.pool(values)` averages one value a weight by block.

        Returns:
            One float for each block, `[grid.rows, grid.columns]`.
        """

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        """The score's entries of `theta`. Raises `ValueError` for an unfit grid or sparsity."""
        return {}

    def start(self, matrix: np.ndarray) -> Arrays:
        """The first values of those entries that do not start as zeros."""
        return {}

    def measured(self, input_norms: np.ndarray) -> Arrays:
        """The entries that follow from the root mean square of each input, on a sample."""
        return {}

    def observe(self, theta: Theta, step: tf.Tensor) -> Tensors:
        """The score's entries after a training step."""
        return {}

    def kept(self, theta: Theta, grid: Grid, sparsity: Number) -> Number:
        """The number of blocks to keep when the schedule asks for `sparsity`."""
        return grid.kept(sparsity)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Magnitude(Score):
    """This score prunes the blocks with the smallest absolute weights first, and is the default.

    Given a `sample`, `cp.compress` chooses the blocks by the error of the outputs instead.

    Args:
        pooling: Whether a block's score is the `"mean"` or the `"max"` of its `|w|`.

    Raises:
        ValueError: If `pooling` is unknown.

    Examples:
        >>> pruned = cp.Pruned(0.5, block=(1, 2), score=cp.Magnitude(pooling="max"))
        >>> print(pruned.from_dense(np.float32([[3, 3, 1, 4]]), cp.Shape(1, 4))["w"])
        [[0. 0. 1. 4.]]
    """

    STANDS_FOR_ERROR: ClassVar[bool] = True

    pooling: str = "mean"

    def __post_init__(self) -> None:
        one_of("pooling", self.pooling, ("mean", "max"))

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        return grid.pool(tf.abs(theta["w"]), self.pooling)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class InputWeighted(Magnitude):
    """This score weighs each `|w|` by the norm of the input it multiplies (Sun et al., 2024).

    `cp.compress` measures the norms on its `sample`. Without a sample, all the norms are 1.

    Args:
        pooling: Whether a block's score is the `"mean"` or the `"max"` of those products.

    Raises:
        ValueError: If `pooling` is unknown.

    Examples:
        >>> dense = keras.layers.Dense(1, kernel_initializer="ones")
        >>> model = keras.Sequential([keras.Input([2]), dense])
        >>> pruned = cp.Pruned(0.5, score=cp.InputWeighted())
        >>> small = cp.compress(model, pruned, sample=np.float32([[0.1, 9], [0.1, -9]]))
        >>> np.flatnonzero(small.layers[0].to_dense())  # The weight of the larger input stays.
        array([1])
    """

    STANDS_FOR_ERROR: ClassVar[bool] = False

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        return {"input_norms": Variable((grid.inputs,), trainable=False)}

    def start(self, matrix: np.ndarray) -> Arrays:
        return {"input_norms": np.ones(len(matrix), matrix.dtype)}

    def measured(self, input_norms: np.ndarray) -> Arrays:
        return {"input_norms": input_norms}

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        norms = tf.cast(theta["input_norms"], theta["w"].dtype)
        return grid.pool(tf.abs(theta["w"]) * norms[:, None], self.pooling)


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FirstOrder(Magnitude):
    """This score prunes first the weights that are small and that training moves little.

    The score is `|w|` times a moving average of the L2-normalised `|w − w₋₁|`, where `w₋₁` is the
    matrix one step earlier. Until the matrix has moved, the score is `|w|` alone.

    Args:
        pooling: Whether a block takes the `"mean"` or the `"max"` of each factor, on its own.
        decay: The share of the moving average that each step keeps, in `[0, 1)`.

    Raises:
        ValueError: If `pooling` is unknown, or `decay` is out of its range.

    Examples:
        >>> layer = cp.ProjectionLayer(2, cp.Pruned(cp.OneShot(0.5, 1), score=cp.FirstOrder()))
        >>> layer.load_dense(np.array([[1.0, 3.0]]))
        >>> _ = layer.theta["kernel/w"].assign([[2.0, 3.0]])  # Only the smaller weight moves.
        >>> cp.update(layer, 1)
        >>> print(layer.to_dense().numpy())
        [[2. 0.]]
    """

    EARLIER: ClassVar[tuple[str, ...]] = ("previous",)

    decay: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(decay=fraction("decay", self.decay))

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        return dict.fromkeys(("movement", *self.EARLIER), _like_w(grid))

    def start(self, matrix: np.ndarray) -> Arrays:
        return dict.fromkeys(self.EARLIER, matrix)

    def difference(self, theta: Theta) -> tf.Tensor:
        return theta["w"] - theta["previous"]

    def observe(self, theta: Theta, step: tf.Tensor) -> Tensors:
        change = tf.math.l2_normalize(tf.abs(self.difference(theta)), epsilon=1e-30)
        shifted = zip(self.EARLIER, ("w", "previous"), strict=False)
        movement = self.decay * theta["movement"] + (1 - self.decay) * change
        return {"movement": movement} | {new: theta[old] for new, old in shifted}

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        unmoved = tf.cast(tf.equal(tf.reduce_max(theta["movement"]), 0), theta["w"].dtype)
        movement = grid.pool(theta["movement"] + unmoved, self.pooling)
        return super().blocks(theta, grid) * movement


@dataclasses.dataclass(frozen=True, repr=False)
class SecondOrder(FirstOrder):
    """This score prunes first the weights that are small and whose movement changes little.

    The score is that of `FirstOrder`, with `|w − 2w₋₁ + w₋₂|` in place of `|w − w₋₁|`. Here `w₋₁`
    and `w₋₂` are the matrix one and two steps earlier.

    Args:
        pooling: Whether a block takes the `"mean"` or the `"max"` of each factor, on its own.
        decay: The share of the moving average that each step keeps, in `[0, 1)`.

    Raises:
        ValueError: If `pooling` is unknown, or `decay` is out of its range.

    Examples:
        >>> cp.Pruned(cp.OneShot(0.9, 1000), score=cp.SecondOrder(decay=0.9))
        Pruned(OneShot(0.9, 1000), score=SecondOrder(decay=0.9))
    """

    EARLIER: ClassVar[tuple[str, ...]] = ("previous", "earlier")

    def difference(self, theta: Theta) -> tf.Tensor:
        return theta["w"] - 2 * theta["previous"] + theta["earlier"]


@dataclasses.dataclass(frozen=True, repr=False)
class AccumulatedGradient(Score):
    """This score prunes the blocks whose summed gradient is tiny, as Caffe2's `FC_Prune` does.

    The matrix starts dense, and the sparsity given to `Pruned` is the most that it may reach.

    Args:
        threshold: A block goes if its summed gradient's mean magnitude is below this, but not zero.
        frequency: The number of steps over which gradients are summed before each pruning.

    Raises:
        ValueError: If `threshold` is not positive, or `frequency` is not a positive whole number.

    Examples:
        >>> pruned = cp.Pruned(0.5, score=cp.AccumulatedGradient(threshold=1e-4))
        >>> print(pruned.from_dense(np.float32([[1, 2, 3, 4]]), cp.Shape(1, 4))["w"])
        [[1. 2. 3. 4.]]
    """

    NEEDS_GRADIENT: ClassVar[bool] = True

    threshold: float = 1e-5
    frequency: int = 100

    def __post_init__(self) -> None:
        if not isinstance(self.threshold, numbers.Real) or not 0 < self.threshold < np.inf:
            raise ValueError(f"threshold must be a positive number, got {self.threshold!r}.")
        self._set(frequency=whole_number("frequency", self.frequency))

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        return {"sum": _like_w(grid), "summed": Variable((), "int64", trainable=False)}

    def observe(self, theta: Theta, step: tf.Tensor) -> Tensors:
        going_on = theta["summed"] < self.frequency
        earlier = tf.where(going_on, theta["sum"], tf.zeros_like(theta["sum"]))
        summed = tf.where(going_on, theta["summed"], 0) + tf.cast(step - theta["step"], tf.int64)
        return {"sum": earlier + theta["gradient"], "summed": summed}

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        sums = grid.magnitudes(theta["sum"])
        return tf.where(sums > 0, sums, tf.constant(np.inf, sums.dtype))

    def kept(self, theta: Theta, grid: Grid, sparsity: Number) -> Number:
        doomed = (self.blocks(theta, grid) < self.threshold) & (theta["summed"] >= self.frequency)
        left = tf.math.count_nonzero(masks.unpack(theta["mask"], grid.columns) & ~doomed)
        return tf.maximum(left, grid.kept(sparsity))


@dataclasses.dataclass(frozen=True, repr=False)
class Random(Score):
    """This score prunes in a random order, as a control against which to judge other scores.

    The order is drawn once, with a seed taken from the first weights. Blocks of zeros go first.

    Examples:
        >>> layer = cp.ProjectionLayer(10, cp.Pruned(0.9, score=cp.Random()), input_dim=10)
        >>> print(np.count_nonzero(layer.to_dense()))
        10
    """

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        return {"seed": Variable((), "int64", trainable=False)}

    def start(self, matrix: np.ndarray) -> Arrays:
        return {"seed": np.asarray(zlib.crc32(matrix.tobytes()) // 2, np.int64)}

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        order = tf.random.stateless_uniform([grid.rows, grid.columns], [theta["seed"], 0], 1, 2)
        return tf.where(grid.magnitudes(theta["w"]) > 0, order, 0.0)


@dataclasses.dataclass(frozen=True, repr=False)
class NofM(Score):
    """This score keeps the n largest weights of every m neighbouring inputs, as in 2:4 sparsity.

    A last run of fewer than m inputs keeps n too. On the way to the final sparsity, a schedule
    takes the smallest of the other weights first. In a convolution the neighbours are the input
    channels at one position of the patch.

    Args:
        n: The number of weights that each run keeps, from 1 to `m`.
        m: The number of inputs in a run.

    Raises:
        ValueError: If `n` or `m` is out of its range. Building a layer raises it if the final
            sparsity of `Pruned` is not `1 − n / m`.

    Examples:
        >>> pruned, column = cp.Pruned(0.5, score=cp.NofM(2, 4)), np.arange(1.0, 9.0)[:, None]
        >>> print(pruned.from_dense(column, cp.Shape(8, 1))["w"].T)
        [[0. 0. 3. 4. 0. 0. 7. 8.]]
    """

    STANDS_FOR_ERROR: ClassVar[bool] = True

    n: int
    m: int

    def __post_init__(self) -> None:
        n = whole_number("n", self.n)
        self._set(n=n, m=whole_number("m", self.m, minimum=n))

    def variables(self, grid: Grid, final: float) -> dict[str, Variable]:
        if grid.kept(final) != grid.kept(1 - self.n / self.m):
            raise ValueError(f"{self} needs the final sparsity {1 - self.n / self.m}, got {final}.")
        return {}

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        magnitudes = grid.magnitudes(theta["w"])
        present = tf.where(masks.unpack(theta["mask"], grid.columns), magnitudes, -1)
        sizes, order = self._neighbours_last(grid)
        ordered = tf.transpose(tf.reshape(present, sizes), order)
        lines, length = self._lines(grid)
        padding = [(0, 0), (0, -length % self.m)]
        padded = tf.pad(tf.reshape(ordered, [lines, length]), padding, constant_values=-2)
        runs = tf.reshape(padded, [-1, self.m])
        ranks = tf.argsort(tf.argsort(runs, direction="DESCENDING", stable=True))
        ranks = tf.reshape(ranks, [lines, -1])[:, :length]
        safe = tf.transpose(tf.reshape(ranks < self.n, ordered.shape), np.argsort(order))
        safe = tf.reshape(safe, magnitudes.shape)
        return tf.where(safe, tf.constant(np.inf, magnitudes.dtype), magnitudes)

    def kept(self, theta: Theta, grid: Grid, sparsity: Number) -> Number:
        lines, length = self._lines(grid)
        fewest = lines * (length // self.m * self.n + min(length % self.m, self.n))
        asked = grid.kept(sparsity)
        return tf.maximum(asked, fewest) if tf.is_tensor(asked) else max(asked, fewest)

    def _along_columns(self, grid: Grid) -> bool:
        """Whether the runs lie along the columns, as a transposed convolution's inputs do."""
        return _transposed(grid) and grid.columns % self.m == 0

    def _lines(self, grid: Grid) -> tuple[int, int]:
        """How many lines of the grid are cut into runs, and how long each is."""
        return (grid.rows, grid.columns) if self._along_columns(grid) else (grid.columns, grid.rows)

    def _neighbours_last(self, grid: Grid) -> tuple[list[int], list[int]]:
        """A shape for the grid, and the order of its axes in which neighbouring inputs touch."""
        if self._along_columns(grid):
            return [grid.rows, grid.columns], [0, 1]
        if grid.patch and grid.patch.layout == "by_channel" and grid.block[0] == 1:
            return [-1, math.prod(grid.patch.size), grid.columns], [2, 1, 0]
        return [grid.rows, grid.columns], [1, 0]


@dataclasses.dataclass(frozen=True, repr=False)
class Units(Score):
    """This score prunes whole outputs, in all of a cell's gates together, by their mean `|w|`.

    The layer keeps its size and its bias. To make a layer narrower, use `cp.narrow`.

    Examples:
        >>> pruned = cp.Pruned(0.5, score=cp.Units())
        >>> print(pruned.from_dense(np.float32([[1, 4], [5, 3]]), cp.Shape(2, 2))["w"])
        [[0. 4.]
         [0. 3.]]
    """

    def blocks(self, theta: Theta, grid: Grid) -> tf.Tensor:
        by_unit = tf.reshape(grid.magnitudes(theta["w"]), [grid.rows * grid.groups, -1])
        ranks = tf.argsort(tf.argsort(tf.reduce_mean(by_unit, 0), stable=True))  # No two tie.
        return tf.tile(tf.cast(ranks, tf.float32)[None], [grid.rows, grid.groups])

    def kept(self, theta: Theta, grid: Grid, sparsity: Number) -> Number:
        return Grid(1, 1, grid.units, grid.block).kept(sparsity) * grid.rows * grid.groups


def _transposed(grid: Grid) -> bool:
    return grid.patch is not None and grid.patch.layout == "transposed"


def _like_w(grid: Grid) -> Variable:
    return Variable((grid.inputs, grid.groups * grid.units), trainable=False)
