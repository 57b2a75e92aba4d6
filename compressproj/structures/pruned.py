"""Pruning: a score, a budget and a schedule, brought together on a masked matrix."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.compat.tracing import arrays
from compressproj.core.checks import check_blocks, check_stored, fraction, one_of, whole_number
from compressproj.core.shapes import Shape
from compressproj.core.theta import STEP_COUNTER, Arrays, Draw, Number, Tensors, Theta, Variable
from compressproj.pruning import budgets, masks, misses
from compressproj.pruning.budgets import Member
from compressproj.pruning.grid import block_shape
from compressproj.pruning.misses import Miss
from compressproj.pruning.regrowth import Regrowth
from compressproj.pruning.schedules import LAST_STEP, Schedule, as_schedule, as_step
from compressproj.pruning.scores import AccumulatedGradient, Magnitude, Score
from compressproj.structures import solving
from compressproj.structures.block_sparse import blocks_of, sparsity_of
from compressproj.structures.masked import Masked
from compressproj.structures.matrices import Held
from compressproj.structures.objective import Objective
from compressproj.structures.scheduled import Restart, Scheduled, Update

Gradients = tuple[tf.Tensor, tf.Tensor]  # of the weight, and of its probe

_COUNTERS = ("step", "regrown")


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Pruned(Masked, Scheduled):
    """This structure prunes a full matrix under a mask, keeping the blocks of highest score.

    `cp.PruningCallback` or `cp.update` moves the mask during training, and `cp.freeze` turns the
    result into a `BlockSparse`. A pruned block returns only under `regrow`.

    Args:
        sparsity: The share of the blocks to prune, in `[0, 1)`. A number holds from the start. A
            `Schedule`, one of tfmot's or a function of the step varies it during training. A tuple
            of those gives one to each gate of a cell.
        block: The size of the blocks that are pruned whole, as `(inputs, outputs)`. A side of -1
            stands for all the inputs, or all the outputs of a gate.
        score: The `Score` that ranks the blocks. The lowest are pruned first.
        budget: How matrices share the sparsity. Under `"uniform"`, each has it. Otherwise it is
            that of all the model's matrices with this structure together, from the first
            `cp.update` or `cp.compress` on. `"global"` ranks all their blocks together, and
            `"erdos_renyi"` makes densities proportional to
            `(inputs + outputs) / (inputs · outputs)`.
        keep_diagonal: Whether the blocks on the diagonal of each gate are never pruned.
        regrow: `cp.RigL(...)` or `cp.SET(...)`, to swap blocks during training.
        rewind_to: A training step. When the schedule reaches its final sparsity, the weights go
            back to what they were at this step.

    Raises:
        ValueError: If an argument is out of its range, or the schedule has ended by `rewind_to`.
            Also if a tuple of sparsities is given with a shared `budget` or `regrow`, or if `NofM`,
            `Units` or `AccumulatedGradient` is given with any of those three or `keep_diagonal`.
            Building a layer raises it if a tuple does not have one sparsity for each gate, or if
            `keep_diagonal` meets gates that are not square or keep too few blocks.

    Examples:
        >>> layer = cp.ProjectionLayer(4, cp.Pruned(cp.OneShot(0.5, step=10)))
        >>> layer.load_dense(np.array([[1.0, -4.0, 3.0, 2.0]]))
        >>> cp.update(layer, 10)
        >>> print(layer.to_dense().numpy())
        [[ 0. -4.  3.  0.]]
    """

    score: Score = Magnitude()
    budget: str = "uniform"
    keep_diagonal: bool = False
    regrow: Regrowth | None = None
    rewind_to: int | None = None

    def __post_init__(self) -> None:
        by_gate = self.sparsity if isinstance(self.sparsity, tuple | list) else ()
        given = by_gate or [self.sparsity]
        checked = tuple(as_schedule(each) or fraction("sparsity", each) for each in given)
        self._set(
            sparsity=checked if by_gate else checked[0], block=block_shape(self.block, whole=True)
        )
        one_of("budget", self.budget, budgets.BUDGETS)
        if not isinstance(self.score, Score):
            raise ValueError(f"score must be a score such as cp.Magnitude(), got {self.score!r}.")
        if not isinstance(self.regrow, Regrowth | None):
            raise ValueError(f"regrow must be cp.RigL(...) or cp.SET(...), got {self.regrow!r}.")
        if self.rewind_to is not None:
            self._set(rewind_to=whole_number("rewind_to", self.rewind_to, minimum=0))
            if self.targets(self.rewind_to) == self.targets(LAST_STEP):
                raise ValueError(f"rewind_to={self.rewind_to} needs a schedule that ends later.")
        shapes_it = type(self.score).kept is not Score.kept
        if shapes_it and (by_gate or self.budget != "uniform" or self.keep_diagonal or self.regrow):
            raise ValueError(
                f"{self.score} decides the pattern itself; give it one sparsity alone."
            )
        if by_gate and (self.budget != "uniform" or self.regrow):
            raise ValueError("A sparsity for each gate cannot go with a budget or with regrow.")

    def targets(self, step: Number) -> list[Number]:
        """The sparsity that the mask has at `step`: one, or one a gate."""
        return [s.target(step) if isinstance(s, Schedule) else s for s in self.sparsities]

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
        like_w = Variable((shape.inputs, shape.outputs), trainable=False)
        mask_shape = (grid.rows, masks.words(grid.columns))
        optional = {
            "gradient": self._probed and like_w._replace(probe=True),
            "regrown": self.regrow and STEP_COUNTER,
            "early": self.rewind_to is not None and like_w,
        }
        return {
            "w": Variable(like_w.shape),
            "mask": Variable(mask_shape, "int64", trainable=False, role="mask"),
            "step": STEP_COUNTER,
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

    def refit(
        self, matrix: np.ndarray, shape: Shape, unpruned: np.ndarray | None, step: int = 0
    ) -> Arrays:
        theta = {
            name: np.full(v.shape, step if v.role == "step" else 0, v.dtype)
            for name, v in self.variables(shape).items()
        } | self._starting_from(matrix)
        theta["mask"] = self._first_mask(theta, shape, unpruned)
        with tracing.eagerly():
            return theta | arrays({"w": self.visible(theta, shape)})

    def calibrated(self, theta: Arrays, shape: Shape, objective: Objective) -> Arrays:
        """Prunes by the error of the outputs, unless the score measures something else."""
        if objective.input_norms is not None:
            theta = theta | self.score.measured(objective.input_norms)
        rule, grid = self, self.grid(shape)
        if self.budget != "uniform":  # The matrix keeps its share of the budget.
            with tracing.eagerly():
                own = sparsity_of(int(masks.count(theta["mask"])), grid.rows * grid.columns)
            rule = dataclasses.replace(self, sparsity=own, budget="uniform", rewind_to=None)

        def choose(scores: np.ndarray) -> np.ndarray:
            theta["mask"] = rule._first_mask(theta | {"w": scores}, shape, objective.allowed)
            return self.unpruned(theta, shape)

        kept = choose(objective.target)
        if self.score.STANDS_FOR_ERROR and not kept.all():
            w = solving.pruned(objective, choose)
        else:
            w = solving.on_mask(objective, kept)
        moved = {key: w for key in ("w", "early", *self.score.EARLIER) if key in theta}
        return theta | moved

    @property
    def needs_sample(self) -> bool:
        return type(self.score).measured is not Score.measured

    def update(self, theta: Theta, step: int | tf.Tensor, shape: Shape) -> Tensors:
        return self.update_together([Held(self, shape, theta)], [step])[0].values

    def update_together(self, matrices: Sequence[Held], steps: Sequence[tf.Tensor]) -> list[Update]:
        steps = [as_step(step) for step in steps]
        read = [_read(matrix) for matrix in matrices]
        noted = [self._observed(*pair) for pair in zip(read, steps, strict=True)]
        read = [_after(*pair) for pair in zip(read, noted, strict=True)]
        shrunk = self._shrunk(read, steps)
        return [
            self._restarted(matrix, own | {"mask": mask}, step)
            for matrix, own, mask, step in zip(read, noted, shrunk, steps, strict=True)
        ]

    @property
    def restarts_weights(self) -> bool:
        return self.regrow is not None or self.rewind_to is not None

    @property
    def observes_every_step(self) -> bool:
        return type(self.score).observe is not Score.observe

    def probes_all(self, theta: Theta) -> tf.Tensor:
        """Whether the coming step needs the gradient of the weights under the mask too."""
        if self.regrow and self.regrow.NEEDS_GRADIENT:
            return self.regrow.due(theta, tf.cast(theta["step"], tf.int64) + 1)
        return tf.constant(False)

    def tap(self, theta: Theta, shape: Shape) -> Theta:
        """Sends the gradient of `w` to the probe too. Just before RigL regrows, that is dense."""
        if not self._probed or tracing.exporting():
            return theta
        mask, whole = tf.convert_to_tensor(theta["mask"]), self.probes_all(theta)

        def masked(w: tf.Tensor) -> tf.Tensor:
            return tf.cond(whole, lambda: self.visible({"w": w, "mask": mask}, shape), lambda: w)

        @tracing.custom_gradient
        def tapped(
            w: tf.Tensor, probe: tf.Tensor
        ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Gradients]]:
            def gradient(dw: tf.Tensor) -> Gradients:
                dw = tf.convert_to_tensor(dw)
                return masked(dw), tf.cast(dw, probe.dtype)

            return tf.identity(masked(w)), gradient

        w = tapped(*(tf.convert_to_tensor(theta[key]) for key in ("w", "gradient")))
        return {**theta, "w": w, "mask": tf.where(whole, tf.constant(-1, mask.dtype), mask)}

    def shortfalls(self, matrices: Sequence[Held]) -> list[str | None]:
        if self.budget == "uniform" and len(matrices) > 1:
            return [self.shortfalls([matrix])[0] for matrix in matrices]
        kept, allowed, blocks = self._counts(matrices, self.targets(LAST_STEP))
        step, target = int(np.asarray(matrices[0].theta["step"])), self.target(LAST_STEP)
        words = f"{1 - kept / blocks:.1%} sparse at step {step}, short of its target {target:.1%}"
        return [words if kept > allowed else None] * len(matrices)

    def misses(self, matrices: Sequence[Held]) -> list[Miss | None]:
        if self.budget == "uniform" and len(matrices) > 1:
            return [self.misses([matrix])[0] for matrix in matrices]
        kept, allowed, blocks = self._counts(matrices, list(map(misses.aim, self.sparsities)))
        if 0 < allowed - kept < len(matrices):  # Each matrix's share of a budget is rounded.
            allowed = kept
        step = max(int(np.asarray(matrix.theta["step"])) for matrix in matrices)
        miss = misses.of_mask(self.sparsities, step, kept, allowed, blocks)
        if step and not miss:
            if isinstance(self.score, AccumulatedGradient) and kept == blocks:
                miss = Miss(misses.NOTHING_PRUNED, 0, 0, step)
            elif self.regrow and not any(
                int(np.asarray(matrix.theta["regrown"])) for matrix in matrices
            ):
                miss = Miss(misses.NOTHING_REGROWN, 0, 0, step)
            elif self.rewind_to is not None and self.target(step - 1) < self.target(LAST_STEP):
                miss = Miss(misses.REWOUND_LAST, 0, 0, step)
        return [miss] * len(matrices)

    def _counts(self, matrices: Sequence[Held], finals: list[float]) -> tuple[int, int, int]:
        """The blocks that matrices of one budget keep, that `finals` allow, and that there are."""
        grids = [self.grid(matrix.shape) for matrix in matrices]
        kept = sum(int(masks.count(tf.convert_to_tensor(m.theta["mask"]))) for m in matrices)
        if self.budget != "uniform":
            allowed = budgets.total_kept(grids, finals[0])
        elif len(finals) > 1:
            allowed = sum(map(grids[0].gate.kept, finals))
        else:
            allowed = int(self.score.kept(_read(matrices[0]).theta, grids[0], finals[0]))
        return kept, int(allowed), int(budgets.total_kept(grids, 0))

    def _check_size(self, shape: Shape) -> None:
        """Checks the limits before memory is taken. Gates that are ranked apart count apart."""
        check_stored(shape.inputs * shape.outputs, shape)
        grid = self.grid(shape).gate if isinstance(self.sparsity, tuple) else self.grid(shape)
        if any(self.targets(LAST_STEP)):
            check_blocks("that are ranked together", grid.rows * grid.columns)

    @property
    def _probed(self) -> bool:
        return self.score.NEEDS_GRADIENT or bool(self.regrow and self.regrow.NEEDS_GRADIENT)

    def _first_mask(self, theta: Arrays, shape: Shape, unpruned: np.ndarray | None) -> np.ndarray:
        """The mask at the step of `theta`, among the weights `unpruned`."""
        grid = self.grid(shape)
        with tracing.eagerly():
            tensors, left = {k: tf.constant(v) for k, v in theta.items()}, blocks_of(unpruned, grid)
            tensors["mask"] = masks.pack(
                tf.ones([grid.rows, grid.columns], tf.bool) if left is None else left
            )
            if self.budget != "uniform":
                return tensors["mask"].numpy()
            return self._shrunk([Held(self, shape, tensors)], [int(np.asarray(theta["step"]))])[
                0
            ].numpy()

    def _starting_from(self, w: np.ndarray) -> Arrays:
        return {"w": w} | self.score.start(w) | ({} if self.rewind_to is None else {"early": w})

    def _observed(self, matrix: Held, step: tf.Tensor) -> Tensors:
        """What the score notes, unless no step was taken since the last call."""
        if not self.observes_every_step:
            return {}
        theta = matrix.theta
        seen = self.score.observe({**theta, "w": self.visible(theta, matrix.shape)}, step)
        return {key: tf.where(step > theta["step"], new, theta[key]) for key, new in seen.items()}

    def _member(self, matrix: Held) -> Member:
        theta, shape = matrix.theta, matrix.shape
        grid = self.grid(shape)

        def scores() -> tf.Tensor:
            found = self.score.blocks({**theta, "w": self.visible(theta, shape)}, grid)
            found = tf.ensure_shape(found, [grid.rows, grid.columns])
            if self.keep_diagonal:
                places = np.argwhere(grid.diagonal())  # A graph need not hold a flag a block.
                highest = tf.fill([len(places)], tf.constant(np.inf, found.dtype))
                found = tf.tensor_scatter_nd_update(found, places, highest)
            return found

        return Member(
            grid, theta["mask"], scores, int(grid.diagonal().sum()) if self.keep_diagonal else 0
        )

    def _shrunk(self, matrices: Sequence[Held], steps: Sequence[Number]) -> list[tf.Tensor]:
        """The masks, with no more blocks than the schedule leaves at each step."""
        members = [self._member(matrix) for matrix in matrices]
        if self.budget != "uniform":
            share = budgets.globally if self.budget == "global" else budgets.erdos_renyi
            return share(members, self.targets(steps[0])[0])
        shrunk = []
        for member, matrix, step in zip(members, matrices, steps, strict=True):
            targets = self.targets(step)
            if isinstance(self.sparsity, tuple):
                shrunk.append(budgets.by_gate(member, targets))
            else:
                kept = self.score.kept(matrix.theta, member.grid, targets[0])
                shrunk.append(budgets.shrink(member, kept))
        return shrunk

    def _restarted(self, matrix: Held, changes: Tensors, step: tf.Tensor) -> Update:
        """`changes`, followed by those of regrowth and of rewinding."""
        restarts: tuple[Restart, ...] = ()
        if self.regrow:
            update = self._regrown(self.regrow, _after(matrix, changes), step)
            changes, restarts = changes | update.values, restarts + update.restarts
        if self.rewind_to is not None:
            update = self._rewound(_after(matrix, changes).theta, step)
            changes, restarts = changes | update.values, restarts + update.restarts
        changes = changes | {"step": step}
        counters = {key: tf.cast(changes[key], tf.int64) for key in _COUNTERS if key in changes}
        return Update(changes | counters, restarts)

    def _regrown(self, regrow: Regrowth, matrix: Held, step: tf.Tensor) -> Update:
        theta, member = matrix.theta, self._member(matrix)
        due = regrow.due(theta, step)
        if regrow.NEEDS_GRADIENT:  # If steps were skipped, the next one gives the gradient.
            due &= regrow.due(theta, theta["step"] + 1)

        def new_weights(flags: tf.Tensor) -> tf.Tensor:
            return member.grid.weights(flags & ~member.flags())

        def move() -> Tensors:
            flags = regrow.moved(theta, member, step)
            w = tf.where(new_weights(flags), tf.zeros_like(theta["w"]), theta["w"])
            return {"w": w, "mask": masks.pack(flags), "regrown": step}

        values = tf.cond(due, move, lambda: {key: theta[key] for key in ("w", "mask", "regrown")})

        def grown() -> tf.Tensor:
            return new_weights(masks.unpack(values["mask"], member.grid.columns))

        return Update(values, (Restart("w", due, grown),))

    def _rewound(self, theta: Theta, step: tf.Tensor) -> Update:
        def finished(at: tf.Tensor) -> tf.Tensor:
            pairs = zip(self.targets(at), self.targets(LAST_STEP), strict=True)
            return tf.reduce_all([now >= final for now, final in pairs])

        early = tf.where(theta["step"] < self.rewind_to, theta["w"], theta["early"])
        due = finished(step) & ~finished(theta["step"])
        values = {"w": tf.where(due, early, theta["w"]), "early": early}
        return Update(values, (Restart("w", due, lambda: tf.constant(True)),))


def _read(matrix: Held) -> Held:
    """The matrix with tensors for its variables, and counters in the dtype of a step."""
    read = {key: tf.convert_to_tensor(value) for key, value in matrix.theta.items()}
    return _after(matrix, read | {key: as_step(read[key]) for key in _COUNTERS if key in read})


def _after(matrix: Held, changes: Tensors) -> Held:
    return matrix._replace(theta={**matrix.theta, **changes})
