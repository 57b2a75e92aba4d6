"""Pruning: a score, a budget and a schedule, brought together on a masked matrix."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from compressproj.backend import tracing
from compressproj.core.limits import check_stored
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Theta, Variable
from compressproj.core.values import fraction, one_of, whole_number
from compressproj.pruning import budgets, masks
from compressproj.pruning.budgets import Member
from compressproj.pruning.grid import block_shape
from compressproj.pruning.regrowth import Regrowth
from compressproj.pruning.schedules import LAST_STEP, Schedule, as_schedule, as_step
from compressproj.pruning.scores import Magnitude, NofM, Score, Tensors
from compressproj.structures.base import Due, arrays
from compressproj.structures.block_sparse import blocks_of
from compressproj.structures.masked import Masked


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Pruned(Masked):
    """Keeps the blocks of highest score. A pruned block returns only under `regrow`.

    Args:
      sparsity: a number, which holds from the start; a schedule, ours or tfmot's; a function of the
        step; or a tuple of those, one a gate.
      block: `(inputs, outputs)`.
      budget: "uniform"; or "global" or "erdos_renyi", under which the sparsity is that of all the
        model's matrices with this structure together, from the first `update` or `compress` on.
      keep_diagonal: never prunes the diagonal of a gate.
      regrow: `RigL(...)` or `SET(...)`.
      rewind_to: at the final sparsity, the weights go back to what they were at this step.
    """

    score: Score = Magnitude()
    budget: str = "uniform"
    keep_diagonal: bool = False
    regrow: Regrowth | None = None
    rewind_to: int | None = None

    def __post_init__(self) -> None:
        by_gate = isinstance(self.sparsity, tuple | list) and len(self.sparsity) > 0
        given = self.sparsity if by_gate else [self.sparsity]
        checked = tuple(as_schedule(each) or fraction("sparsity", each) for each in given)
        self._set(sparsity=checked if by_gate else checked[0], block=block_shape(self.block))
        one_of("budget", self.budget, budgets.BUDGETS)
        if not isinstance(self.score, Score):
            raise ValueError(f"score must be a score such as cp.Magnitude(), got {self.score!r}.")
        if not isinstance(self.regrow, Regrowth | None):
            raise ValueError(f"regrow must be cp.RigL(...) or cp.SET(...), got {self.regrow!r}.")
        if self.rewind_to is not None:
            self._set(rewind_to=whole_number("rewind_to", self.rewind_to, minimum=0))
            if self.targets(self.rewind_to) == self.targets(LAST_STEP):
                raise ValueError(f"rewind_to={self.rewind_to} needs a schedule that ends later.")
        shapes_it = isinstance(self.score, NofM) or type(self.score).kept is not Score.kept
        if shapes_it and (by_gate or self.budget != "uniform" or self.keep_diagonal or self.regrow):
            raise ValueError(
                f"{self.score} decides the pattern itself; give it one sparsity alone."
            )
        if by_gate and (self.budget != "uniform" or self.regrow):
            raise ValueError("A sparsity for each gate cannot go with a budget or with regrow.")

    def targets(self, step: Any) -> list[Any]:
        """The sparsity that the mask has at `step`: one, or one a gate."""
        given = self.sparsity if isinstance(self.sparsity, tuple) else [self.sparsity]
        return [each.target(step) if isinstance(each, Schedule) else each for each in given]

    def target(self, step: int) -> float:
        return float(np.mean(self.targets(step)))

    def variables(self, shape: Shape) -> dict[str, Variable]:
        grid, finals = self.grid(shape), self.targets(LAST_STEP)
        if isinstance(self.sparsity, tuple) and len(finals) != shape.groups:
            raise ValueError(
                f"{shape} needs {shape.groups} sparsities, one a gate, got {len(finals)}."
            )
        self._check_size(shape)
        if self.keep_diagonal and (
            shape.inputs != shape.units or grid.diagonal().sum() > grid.kept(max(finals))
        ):
            raise ValueError(
                f"keep_diagonal needs square gates with room for their diagonal, got {shape} at "
                f"{max(finals)}; give it to the recurrent_kernel alone, or lower the sparsity."
            )
        counter, like_w = (
            Variable((), "int32", trainable=False),
            Variable((shape.inputs, shape.outputs), trainable=False),
        )
        optional = {
            "gradient": self._probed and like_w._replace(probe=True),
            "regrown": self.regrow and counter,
            "early": self.rewind_to is not None and like_w,
        }
        return {
            "w": Variable(like_w.shape),
            "mask": Variable((grid.rows, masks.words(grid.columns)), "int32", trainable=False),
            "step": counter,
            **self.score.variables(grid, finals[0]),
            **{name: variable for name, variable in optional.items() if variable},
        }

    def init(self, shape: Shape, draw: Draw) -> Arrays:
        matrix = draw.matrix(shape)
        theta = self.from_dense(matrix, shape)
        if norm := np.linalg.norm(theta["w"]):
            theta |= self._starting_from(theta["w"] * (np.linalg.norm(matrix) / norm))
        return theta

    def from_dense(self, matrix: np.ndarray, shape: Shape, step: int = 0) -> Arrays:
        return self.refit(matrix, shape, None, step)

    def refit(self, matrix: np.ndarray, shape: Shape, unpruned: Any, step: int = 0) -> Arrays:
        grid = self.grid(shape)
        theta = {
            name: np.full(v.shape, step * (name in ("step", "regrown")), v.dtype)
            for name, v in self.variables(shape).items()
        } | self._starting_from(matrix)
        with tracing.eagerly():
            tensors, left = {k: tf.constant(v) for k, v in theta.items()}, blocks_of(unpruned, grid)
            tensors["mask"] = masks.pack(
                tf.ones([grid.rows, grid.columns], tf.bool) if left is None else left
            )
            if self.budget == "uniform":
                tensors["mask"] = self._shrunk([(tensors, step, shape)])[0]
            theta |= arrays({"w": self.stored_matrix(tensors, shape), "mask": tensors["mask"]})
        return theta

    def update(self, theta: Theta, step: Any, shape: Shape) -> Tensors:
        return self.update_together([(theta, step, shape)])[0]

    def update_together(self, matrices: Sequence[Due]) -> list[Tensors]:
        read = [
            ({k: tf.convert_to_tensor(v) for k, v in t.items()}, as_step(s), shape)
            for t, s, shape in matrices
        ]
        changes = [self._observed(*matrix) for matrix in read]
        due = [
            (theta | own, step, shape)
            for (theta, step, shape), own in zip(read, changes, strict=True)
        ]
        for (theta, step, shape), own, mask in zip(due, changes, self._shrunk(due), strict=True):
            own["mask"] = mask
            if self.regrow:
                own |= self._regrown(self.regrow, theta | own, step, shape)
            if self.rewind_to is not None:
                own |= self._rewound(theta | own, step)
            own["step"] = step
        return changes

    @property
    def needs_optimizer(self) -> bool:
        return self.regrow is not None or self.rewind_to is not None

    @property
    def observes_every_step(self) -> bool:
        return type(self.score).observe is not Score.observe

    def tap(self, theta: Theta, shape: Shape) -> Theta:
        """On the step before RigL regrows, and only then, the product is dense."""
        if not self._probed or tracing.exporting():
            return theta
        mask, whole = tf.convert_to_tensor(theta["mask"]), tf.constant(False)
        if self.regrow and self.regrow.NEEDS_GRADIENT:
            whole = self.regrow.due(theta, tf.cast(theta["step"], tf.int64) + 1)

        def masked(w: tf.Tensor) -> tf.Tensor:
            return tf.cond(
                whole, lambda: self.stored_matrix({"w": w, "mask": mask}, shape), lambda: w
            )

        @tracing.custom_gradient
        def tapped(w: tf.Tensor, probe: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
            def gradient(dw: Any) -> tuple[tf.Tensor, tf.Tensor]:
                dw = tf.convert_to_tensor(dw)
                return masked(dw), tf.cast(dw, probe.dtype)

            return tf.identity(masked(w)), gradient

        w = tapped(*(tf.convert_to_tensor(theta[key]) for key in ("w", "gradient")))
        return {**theta, "w": w, "mask": tf.where(whole, -1, mask)}

    def shortfall(self, theta: Theta, shape: Shape) -> str | None:
        return self.shortfalls([(theta, shape)])[0]

    def shortfalls(self, matrices: Sequence[tuple[Theta, Shape]]) -> list[str | None]:
        if self.budget == "uniform" and len(matrices) > 1:
            return [self.shortfall(*matrix) for matrix in matrices]
        grids, finals = [self.grid(shape) for _, shape in matrices], self.targets(LAST_STEP)
        theta, grid = {k: tf.convert_to_tensor(v) for k, v in matrices[0][0].items()}, grids[0]
        kept = sum(int(masks.count(tf.convert_to_tensor(t["mask"]))) for t, _ in matrices)
        if self.budget != "uniform":
            allowed = budgets.total_kept(grids, finals[0])
        elif len(finals) > 1:
            allowed = sum(map(grid.gate.kept, finals))
        else:
            allowed = int(self.score.kept(theta, grid, finals[0]))
        reached, target = 1 - kept / budgets.total_kept(grids, 0), self.target(LAST_STEP)
        words = (
            f"{reached:.1%} sparse at step {int(theta['step'])}, short of its target {target:.1%}"
        )
        return [words if kept > allowed else None] * len(matrices)

    def _check_size(self, shape: Shape) -> None:
        """Before the diagonal is flagged or a weight is drawn. Gates may be ranked apart."""
        check_stored(shape.inputs * shape.outputs, shape)
        grid = self.grid(shape).gate if isinstance(self.sparsity, tuple) else self.grid(shape)
        if any(self.targets(LAST_STEP)):
            masks.check_ranked(grid.rows * grid.columns)

    @property
    def _probed(self) -> bool:
        return self.score.NEEDS_GRADIENT or bool(self.regrow and self.regrow.NEEDS_GRADIENT)

    def _starting_from(self, w: np.ndarray) -> Arrays:
        return {"w": w} | self.score.start(w) | ({} if self.rewind_to is None else {"early": w})

    def _observed(self, theta: Tensors, step: tf.Tensor, shape: Shape) -> Tensors:
        """What the score notes, unless no step was taken since the last call."""
        if not self.observes_every_step:
            return {}
        seen = self.score.observe(theta | {"w": self.stored_matrix(theta, shape)}, step)
        return {key: tf.where(step > theta["step"], new, theta[key]) for key, new in seen.items()}

    def _member(self, theta: Tensors, shape: Shape) -> Member:
        grid = self.grid(shape)

        def scores() -> tf.Tensor:
            found = self.score.blocks(theta | {"w": self.stored_matrix(theta, shape)}, grid)
            found = tf.ensure_shape(found, [grid.rows, grid.columns])
            if self.keep_diagonal:
                found = tf.where(grid.diagonal(), tf.constant(np.inf, found.dtype), found)
            return found

        return Member(
            grid, theta["mask"], scores, int(grid.diagonal().sum()) if self.keep_diagonal else 0
        )

    def _shrunk(self, due: Sequence[tuple[Tensors, Any, Shape]]) -> list[tf.Tensor]:
        members = [self._member(theta, shape) for theta, _, shape in due]
        if self.budget != "uniform":
            share = budgets.globally if self.budget == "global" else budgets.erdos_renyi
            return share(members, self.targets(due[0][1])[0])
        return [
            budgets.by_gate(member, self.targets(step))
            if isinstance(self.sparsity, tuple)
            else budgets.shrink(member, self.score.kept(theta, member.grid, self.targets(step)[0]))
            for member, (theta, step, _) in zip(members, due, strict=True)
        ]

    def _regrown(self, regrow: Regrowth, theta: Tensors, step: tf.Tensor, shape: Shape) -> Tensors:
        member, due = self._member(theta, shape), regrow.due(theta, step)
        if regrow.NEEDS_GRADIENT:  # If steps were skipped, the next one gives the gradient.
            due &= regrow.due(theta, theta["step"] + 1)

        def move() -> Tensors:
            flags = regrow.moved(theta, member, step)
            new = member.grid.weights(flags & ~member.flags())
            zeroed = {
                k: tf.where(new, tf.zeros_like(theta[k]), theta[k])
                for k in _weights_and_slots(theta)
            }
            return zeroed | {"mask": masks.pack(flags), "regrown": step}

        keys = [*_weights_and_slots(theta), "mask", "regrown"]
        return tf.cond(due, move, lambda: {key: theta[key] for key in keys})

    def _rewound(self, theta: Tensors, step: tf.Tensor) -> Tensors:
        def finished(at: tf.Tensor) -> tf.Tensor:
            pairs = zip(self.targets(at), self.targets(LAST_STEP), strict=True)
            return tf.reduce_all([now >= final for now, final in pairs])

        early = tf.where(theta["step"] < self.rewind_to, theta["w"], theta["early"])
        now, keys = finished(step) & ~finished(theta["step"]), _weights_and_slots(theta)
        back = {key: early if key == "w" else tf.zeros_like(theta[key]) for key in keys}
        return {key: tf.where(now, back[key], theta[key]) for key in keys} | {"early": early}


def _weights_and_slots(theta: Tensors) -> list[str]:
    return [key for key in theta if key == "w" or key.startswith("w.")]
