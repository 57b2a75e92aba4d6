"""Low rank: Lingvo's compression option 1, and Caffe2's FC_Decomp."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from compressproj.compat.tracing import arrays
from compressproj.core.checks import whole_number
from compressproj.core.parsable import Parsable, fitted_default
from compressproj.core.shapes import Shape
from compressproj.core.theta import STEP_COUNTER, Arrays, Draw, Number, Tensors, Theta, Variable
from compressproj.pruning.misses import HAND_OVER_CUT_SHORT, HAND_OVER_STOPS, Miss
from compressproj.pruning.schedules import LAST_STEP, as_float, as_step, frequency_for, select
from compressproj.structures.base import Cost, Structure
from compressproj.structures.dense import Dense
from compressproj.structures.factored import Factored
from compressproj.structures.fitting import truncated_svd, whitened_svd
from compressproj.structures.matrices import Held
from compressproj.structures.objective import Objective
from compressproj.structures.scheduled import Scheduled
from compressproj.structures.stages import DenseStage
from compressproj.structures.stages.base import Chain
from compressproj.structures.stages.blend import BlendStage, blend


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HandOver(Parsable):
    """A hand-over moves a `LowRank` matrix gradually from dense weights to its two factors.

    The matrix is `α w + (1 − α) u v`, for a dense matrix w and the factors u and v. The share α
    starts at 1. It falls by `decrement` at `begin_step`, and again every `frequency` steps, until
    it reaches 0 or `end_step` has passed. The factors are fitted to w when α first falls.
    `cp.PruningCallback` or `cp.update` advances the hand-over. Calling it with a step gives α.

    Args:
        begin_step: The training step at which α first falls.
        end_step: The last step at which α may fall. By default there is no such limit.
        frequency: The number of steps from one fall to the next. By default it is 10, or fewer if
            α would not reach 0 by `end_step`.
        decrement: The size of each fall, in `(0, 1]`. By default it is 0.01, or more if α would
            still not reach 0 by `end_step`.
        refit: Whether the factors are fitted again at each later fall. If not, they are only
            trained from then on.

    Raises:
        ValueError: If an argument is out of its range, or `end_step` is before `begin_step`.

    Examples:
        >>> hand_over = cp.HandOver(begin_step=100, frequency=10, decrement=0.25)
        >>> [hand_over(step) for step in (0, 100, 110, 120, 130)]
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """

    begin_step: int = 0
    end_step: int = LAST_STEP
    frequency: int = fitted_default(formerly=10)
    decrement: float = fitted_default(formerly=0.01)
    refit: bool = True

    def __post_init__(self) -> None:
        begin_step = whole_number("begin_step", self.begin_step, 0)
        ramp = whole_number("end_step", self.end_step, begin_step) - begin_step
        least = self._or_default("decrement", 0.01)
        if not isinstance(least, int | float) or not 0 < least <= 1:
            raise ValueError(f"decrement must be a number in (0, 1], got {least!r}.")
        fitted = frequency_for(ramp, math.ceil(min(1 / least, LAST_STEP)), most=10)
        frequency = whole_number("frequency", self._or_default("frequency", fitted))
        decrement = self._or_default("decrement", max(least, 1 / (ramp // frequency + 1)))
        self._set(frequency=frequency, decrement=decrement)

    def __call__(self, step: Number) -> Number:
        step = as_float(step)
        step = select(step > self.end_step, float(self.end_step), step)
        alpha = 1 - self.decrement * ((step - self.begin_step) // self.frequency + 1)
        return select(step < self.begin_step, 1.0, select(alpha < 1e-9, 0.0, alpha))


@dataclasses.dataclass(frozen=True, repr=False)
class LowRank(Scheduled):
    """This structure stores a matrix as the product of two thin factors, `W = u v`.

    The factor u is `[inputs, rank]`, and v is `[rank, outputs]`, so all the gates of a cell share
    u. A dense matrix is fitted by its truncated singular value decomposition.

    Args:
        rank: A whole number, or a float in `(0, 1]` for that share of the matrix's smaller size,
            rounded up. So `1` means a rank of one, and `1.0` the full rank.
        hand_over: A `HandOver`, to start dense and move to the factors during training. The matrix
            is then `α w + (1 − α) u v`, for a dense w to which u and v are fitted. Only `cp.freeze`
            drops w, and with it its cost; while α is above 0, freezing gives a dense matrix.

    Raises:
        ValueError: If `rank` is neither of those, or `hand_over` is not a `HandOver`. Building a
            layer raises it if `rank` is above the matrix's smaller size.

    Examples:
        >>> variables = cp.LowRank(0.25).variables(cp.Shape(32, 64))
        >>> {name: variable.shape for name, variable in variables.items()}
        {'u': (32, 8), 'v': (8, 64)}
    """

    rank: int | float
    _: dataclasses.KW_ONLY
    hand_over: HandOver | None = None

    def __post_init__(self) -> None:
        if not (isinstance(self.rank, float) and 0 < self.rank <= 1):
            self._set(rank=whole_number("rank, unless it is a share in (0, 1],", self.rank))
        if not isinstance(self.hand_over, HandOver | None):
            raise ValueError(f"hand_over must be cp.HandOver(...), got {self.hand_over!r}.")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)  # 1 is not 1.0.

    def __hash__(self) -> int:
        return hash(repr(self))

    def rank_of(self, shape: Shape) -> int:
        most = min(shape.inputs, shape.outputs)
        if isinstance(self.rank, float):
            return max(math.ceil(most * self.rank - 1e-9), 1)
        if self.rank > most:
            raise ValueError(f"{self} is above the full rank of {shape}; use less than {most}.")
        return self.rank

    def variables(self, shape: Shape) -> dict[str, Variable]:
        rank = self.rank_of(shape)
        variables = {
            "u": Variable((shape.inputs, rank), scale=rank**-0.25, power=0.5),
            "v": Variable((rank, shape.outputs), scale=rank**-0.25, power=0.5),
        }
        if self.hand_over:
            variables |= Dense().variables(shape) | {"alpha": Variable((), trainable=False)}
            variables["step"] = STEP_COUNTER
        return variables

    def to_dense(self, theta: Theta, shape: Shape) -> tf.Tensor:
        matrix = tf.matmul(theta["u"], theta["v"])
        if not self.hand_over:
            return matrix
        return blend(theta["alpha"], tf.convert_to_tensor(theta["w"]), matrix)

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        return (
            self.from_dense(draw.matrix(shape), shape)
            if self.hand_over
            else super().init(shape, draw)
        )

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        theta = dict(zip("uv", truncated_svd(matrix, self.rank_of(shape)), strict=True))
        if self.hand_over:
            alpha = np.asarray(self.hand_over(step) if step else 1, matrix.dtype)
            theta |= {"w": matrix, "alpha": alpha, "step": np.asarray(step, np.int64)}
        return theta

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        factors = dict(zip("uv", whitened_svd(objective, self.rank_of(shape)), strict=True))
        return theta | factors | ({"w": objective.target} if self.hand_over else {})

    def stages(self, theta: Theta, shape: Shape) -> Chain:
        factors = DenseStage(theta["u"]), DenseStage(theta["v"])
        if not self.hand_over:
            return factors
        return (BlendStage(theta["alpha"], (DenseStage(theta["w"]),), factors),)

    def update(self, theta: Theta, step: int | tf.Tensor, shape: Shape) -> Tensors:
        if not self.hand_over:
            return {}
        step = as_step(step)
        old = {key: tf.convert_to_tensor(theta[key]) for key in ("u", "v", "alpha")}
        alpha, rank = tf.cast(self.hand_over(step), old["alpha"].dtype), self.rank_of(shape)

        def refit() -> Tensors:
            values, left, right = tf.linalg.svd(tf.convert_to_tensor(theta["w"]))
            roots = tf.sqrt(values[:rank])
            u, v = left[:, :rank] * roots, tf.transpose(right[:, :rank] * roots)
            return {"u": u, "v": v, "alpha": alpha}

        due = (alpha < old["alpha"]) & (tf.equal(old["alpha"], 1) | self.hand_over.refit)
        unfitted = old | {"alpha": tf.minimum(alpha, old["alpha"])}
        return tf.cond(due, refit, lambda: unfitted) | {"step": tf.cast(step, tf.int64)}

    def shortfalls(self, matrices: Sequence[Held]) -> list[str | None]:
        return [self._shortfall(matrix.theta) for matrix in matrices]

    def misses(self, matrices: Sequence[Held]) -> list[Miss | None]:
        if not self.hand_over:
            return [None] * len(matrices)
        wording = HAND_OVER_STOPS if self.hand_over(LAST_STEP) else HAND_OVER_CUT_SHORT
        places = [_progress(matrix.theta) for matrix in matrices]
        return [Miss(wording, 1 - alpha, 1, step) if alpha else None for alpha, step in places]

    def freeze(self, theta: Theta, shape: Shape) -> tuple[Structure, Arrays]:
        values = arrays(theta)
        if values.get("alpha", 0):
            return Dense(), arrays({"w": self.to_dense(values, shape)})
        return LowRank(self.rank), {name: values[name] for name in "uv"}

    def cost(self, theta: Theta, shape: Shape) -> Cost:
        structure, frozen = self.freeze(theta, shape)
        return Structure.cost(structure, frozen, shape)

    def compact(self, theta: Arrays, shape: Shape) -> Factored | None:
        return None if self.hand_over else Factored("ar,ru->a,u", theta["u"], theta["v"])

    def _shortfall(self, theta: Theta) -> str | None:
        alpha, step = _progress(theta) if self.hand_over else (0, 0)
        return f"still {alpha:.0%} dense at step {step}" if alpha else None


def _progress(theta: Theta) -> tuple[float, int]:
    """A hand-over's `alpha` and step. A distributed variable is a number only as an array."""
    return float(np.asarray(theta["alpha"])), int(np.asarray(theta["step"]))
