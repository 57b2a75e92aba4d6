"""Builds the model of an arm, measures its sparsity, and frees it."""

import contextlib
import gc
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence

import keras
import numpy as np

import compressproj as cp
from compressproj.compat import tracing, tracking
from compressproj.converting import compressing, plans
from compressproj.converting.conversion import FitWarning
from compressproj.layers import counterparts, initial
from compressproj.models import copying, tree
from compressproj.structures.base import checked_variables
from compressproj.structures.matrices import Held
from compressproj.structures.scheduled import Scheduled

from ..config.arms import Arm, by_glob
from ..tasks.base import Task
from .replicas import Replicas
from .trainer import Trainer


def build(task: Task, arm: Arm, seed: int, trained: keras.Model | None = None) -> keras.Model:
    """`trained` is the model that the arm branches from."""
    keras.utils.set_random_seed(seed)
    model = task.model(**arm.model) if trained is None else trained
    tree.check_model(model)
    plan = _plan(task, arm, model)
    if trained is None and task.REDRAW:
        return _redrawn(model, plan, seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FitWarning)  # The model trains on.
        return on_our_kernels(cp.compress(model, plan) if plan else model, arm.globs)


def on_our_kernels(model: keras.Model, globs: Sequence[str]) -> keras.Model:
    """Replaces the layers of Keras that `globs` match by dense ones of ours.

    Otherwise an arm that compresses those layers would be credited with the speed of our kernels.
    """
    matrices: set[str] = set()
    for glob in globs:
        with contextlib.suppress(ValueError):  # This arm's model may lack another's layer.
            matrices |= plans.resolve(model, {glob: cp.Dense()}).keys()
    return compressing.with_stand_ins(model, only=matrices)


def untrained(task: Task, arm: Arm) -> keras.Model:
    """An arm's model at its first step. The arms from which it branches are at their last."""
    return build(task, arm, 0, at_end(task, arm.branch) if arm.branch else None)


def at_end(task: Task, arm: Arm) -> keras.Model:
    """An arm's model at its final sparsity, without any training."""
    model = untrained(task, arm)
    Trainer(task, model, arm.training, 0, Replicas()).skip_to_end()
    return model


@contextlib.contextmanager
def released() -> Iterator[None]:
    """Frees the models and traces that were made inside, and that nothing refers to any more.

    TensorFlow would keep each trace of a task's own `tf.custom_gradient` for good. The rest lies in
    cycles, which Python would let pile up, since it counts objects and not bytes.
    """
    with tracing.forgetting_custom_gradients():
        yield
    gc.collect()


def check(task: Task, arms: Sequence[Arm]) -> None:
    """Raises if an arm does not fit its model."""
    dense: dict[str, keras.Model] = {}
    for arm in arms:
        if repr(arm.model) not in dense:
            with initial.skipped():
                dense[repr(arm.model)] = task.model(**arm.model)
            if not task.built_in:  # A model that cannot be kept must not be trained first.
                with tempfile.TemporaryDirectory() as scratch:
                    cp.save(cp.freeze(dense[repr(arm.model)], warn=False), f"{scratch}/model.keras")
                    cp.load(f"{scratch}/model.keras")
        model = dense[repr(arm.model)]
        try:
            plan = _plan(task, arm, model)
            for path, layer in tree.walk(model):
                for name, held in tree.matrices(layer).items():
                    checked_variables(plan.get(f"{path}/{name}", held.structure), held.shape)
        except ValueError as error:
            options = ", ".join(f"{key} {value}" for key, value in arm.model.items() if value)
            raise ValueError(
                f"The arm {arm.name} does not fit the model ({options}): {error}"
            ) from None


def sparsity(model: keras.Model) -> float:
    """The share of zeros in the compressed matrices."""
    counts = [(np.count_nonzero(m), m.size) for m in map(Held.dense, _compressed(model))]
    return 1 - sum(kept for kept, _ in counts) / sum(size for _, size in counts) if counts else 0.0


def target(model: keras.Model, step: int) -> float | None:
    """The sparsity that the pruned matrices should have."""
    pairs = [
        (asked, held.shape.inputs * held.shape.outputs)
        for held in _compressed(model)
        if isinstance(held.structure, Scheduled)
        and (asked := held.structure.target(step)) is not None
    ]
    return sum(a * size for a, size in pairs) / sum(size for _, size in pairs) if pairs else None


def _compressed(model: keras.Model) -> list[Held]:
    matrices = (
        h for _, layer in tree.walk(model) for h in tree.structured_matrices(layer).values()
    )
    return [held for held in matrices if held.structure != cp.Dense()]


def _plan(task: Task, arm: Arm, model: keras.Model) -> dict[str, cp.Structure]:
    return plans.resolve(model, by_glob(arm, task))


def _redrawn(model: keras.Model, plan: Mapping[str, cp.Structure], seed: int) -> keras.Model:
    """Draws each matrix anew, from a seed that does not depend on other layers' structures."""
    replacements: dict[int, keras.layers.Layer] = {}
    for path, layer in tree.walk(model):
        if own := {n: plan.get(f"{path}/{n}", cp.Dense()) for n in tree.matrices(layer)}:
            keras.utils.set_random_seed((seed + 1_000_003 * (1 + len(replacements))) % 2**32)
            if kind := counterparts.find(layer):
                new = kind.like(layer, own)
            else:
                new = type(layer).from_config(layer.get_config() | {"structure": own})
            tracking.build_like(new, layer)
            new.assign({vector.name: vector for vector in tree.vectors(layer)})
            replacements[id(layer)] = new
    return copying.replaced(model, replacements)
