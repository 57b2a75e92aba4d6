"""The report of a finished run, for which all its arms are timed side by side."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.core import files
from compressproj.export.runtime.loaded import Shipped
from compressproj.reporting import shipped, timing
from compressproj.reporting.report import Report

from ..config.arms import Arm
from . import folder, models, rows
from .replicas import Replicas
from .study import Study
from .trainer import Trainer
from .trial import Trial


def of_run(study: Study, out: Path) -> Report:
    """Sizes and times are those of an arm's first seed that did not diverge."""
    record, seeds, shared = folder.record(out), study.config.seeds, study.arms[0].training
    batch = [tf.constant(x) for x in study.task.batch(0, shared.batch, seeds[0])]
    sample = study.task.inputs(batch)
    with files.replacing(out / folder.SAMPLE) as draft:
        np.savez(draft, *tf.nest.flatten(sample))
    arms, notes = [], folder.notes(out)
    timed: dict[tuple[int, str], Callable[[], object]] = {}
    frozen: dict[str, keras.Model] = {}
    for index, arm in enumerate(study.arms):
        results = [_result(out, arm, seed) for seed in seeds if arm.train]
        model, inference = _model(study, out, arm), None
        if model is not None:
            frozen[arm.name] = cp.freeze(model, warn=False)
            inference = timing.Traced(frozen[arm.name], sample, autograph=not study.task.built_in)
        arms.append(
            rows.row(arm.name, arm.definition(), record["metric"], results, model, inference)
        )
        notes += rows.notes(arm.name, results)
        if model is not None and inference:
            training = arm.training.model_copy(update={"batch": shared.batch})
            trainer = Trainer(study.task, model, training, seeds[0], Replicas())
            trainer.skip_to_end()
            timed[index, "train_step"] = functools.partial(trainer.step, batch)
            timed[index, "inference"] = inference
    for (index, name), measured in timing.interleaved(timed, rounds=9, turn=0.1).items():
        arms[index] |= measured.entries(name)
    summary = (
        f"{record['about']} The baseline has {shared.steps:,} steps of {shared.batch} examples; "
        f"the seeds are {seeds}. {rows.about_quality(record['metric'], len(seeds) > 1)} Times are "
        "for one batch: a training step with its optimizer, at the final sparsity, and the frozen "
        "model's inference."
    )
    facts = shared.model_dump() | {"hidden": arms[0]["hidden"], "seed": seeds[0], "seeds": seeds}
    more = {
        "run": facts | record["data"],
        "shipped": _shipped(study, frozen, sample, record["metric"]),
    }
    return Report.of(record["title"], summary, arms, notes, **more)


def _shipped(
    study: Study, frozen: dict[str, keras.Model], sample: Any, metric: dict[str, Any]
) -> dict[str, Any]:
    """The files of the models that were timed, with their quality on the test split."""

    def score(file: Shipped) -> dict[str, Any]:
        study.task.batch_of_run = study.arms[0].training.batch
        return metric | {"valid": None, "test": float(study.task.evaluate(file, "test"))}

    (_, baseline), *others = frozen.items()
    return shipped.measure(dict(others), baseline, sample, score, narrowed=False)


def _result(out: Path, arm: Arm, seed: int) -> dict[str, Any]:
    if (found := folder.result(out, arm.name, seed)) is None:
        file = folder.trial(out, arm.name, seed) / folder.RESULT
        raise ValueError(f"{file} is missing; restore it, or repeat the command to train it again.")
    return found


def _model(study: Study, out: Path, arm: Arm) -> keras.Model | None:
    """Returns the model that stands for an arm, or None if all its seeds diverged.

    The model is untrained if the arm asks for that, or if the arm is the baseline and diverged.
    """
    if arm.train:
        for seed in study.config.seeds:
            if (model := Trial(out, arm, seed, 0).trained_model()) is not None:
                return model
        if arm is not study.arms[0]:
            return None
    model = models.untrained(study.task, arm)
    Trainer(study.task, model, arm.training, 0, Replicas()).skip_to_end()
    return model
