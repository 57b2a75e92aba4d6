"""The report of a finished run, for which all its arms are timed side by side."""

import functools
from collections.abc import Callable, Iterator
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
    sample = study.task.inputs(study.batch)
    with files.replacing(out / folder.SAMPLE) as draft:
        np.savez(draft, *tf.nest.flatten(sample))
    arms, flags = {}, folder.notes(out)
    timed: dict[tuple[str, str], Callable[[], object]] = {}
    frozen: dict[str, keras.Model] = {}
    for arm in study.arms:
        results = [_result(out, arm, seed) for seed in seeds if arm.train]
        model, inference = _model(study, out, arm), None
        if model is not None:
            frozen[arm.name] = cp.freeze(model, warn=False)
            inference = timing.Traced(frozen[arm.name], sample, autograph=not study.task.built_in)
        arms[arm.name] = rows.row(
            arm.name, arm.definition(), record["metric"], results, model, inference
        )
        flags += rows.flags(arm.name, results)
        if model is not None and inference:
            training = arm.training.model_copy(update={"batch": shared.batch})
            trainer = Trainer(study.task, model, training, seeds[0], Replicas())
            trainer.skip_to_end()
            timed[arm.name, "train_step"] = functools.partial(trainer.step, study.batch)
            timed[arm.name, "inference"] = inference
    for (name, phase), measured in timing.interleaved(timed, rounds=9, turn=0.1).items():
        arms[name] |= measured.entries(phase)
    rows.link_controls(arms, record["controls"])
    summary = (
        f"{record['about']} The baseline has {shared.steps:,} steps of {shared.batch} examples; "
        f"the seeds are {seeds}. Quality is on held-out data. Sizes and times are of the first "
        "seed. A training step includes its optimizer, and is timed at the final sparsity."
    )
    notes = [
        f"{arm.name} was not trained; it is there for its size and speed."
        for arm in study.arms
        if not arm.train
    ]
    hidden = arms[study.arms[0].name]["hidden"]
    facts = shared.model_dump() | {"hidden": hidden, "seed": seeds[0], "seeds": seeds}
    more = {
        "run": facts | record["data"],
        "shipped": _shipped(study, out, frozen, record["metric"]),
    }
    return Report.of(record["title"], summary, list(arms.values()), notes, flags, **more)


def _shipped(
    study: Study, out: Path, frozen: dict[str, keras.Model], metric: dict[str, Any]
) -> dict[str, Any]:
    """Times the files of the `frozen` models, and scores the like of them for every seed."""
    task, arms = study.task, {arm.name: arm for arm in study.arms}

    def score(file: Shipped) -> dict[str, Any]:
        task.batch_of_run = study.arms[0].training.batch
        return metric | {split: float(task.evaluate(file, split)) for split in ("valid", "test")}

    def trained(name: str) -> Iterator[keras.Model]:
        for index, trial in enumerate(_whole_trials(study, out, arms[name])):
            yield folder.load_model(trial.place / folder.MODEL) if index else frozen[name]

    sample, batch = task.inputs(study.batch), study.shipping.batch
    return shipped.measure(frozen, sample, score, batch=batch, narrowed=False, trained=trained)


def _result(out: Path, arm: Arm, seed: int) -> dict[str, Any]:
    if (found := folder.result(out, arm.name, seed)) is None:
        file = folder.trial(out, arm.name, seed) / folder.RESULT
        raise ValueError(f"{file} is missing; restore it, or repeat the command to train it again.")
    return found


def _model(study: Study, out: Path, arm: Arm) -> keras.Model | None:
    """Returns the model that stands for an arm, or None if all its seeds diverged.

    The model is untrained if the arm asks for that, or if the arm is the baseline and diverged.
    """
    if trials := _whole_trials(study, out, arm):
        return models.on_our_kernels(trials[0].trained_model(), arm.globs)
    return None if arm.train and arm is not study.arms[0] else models.at_end(study.task, arm)


def _whole_trials(study: Study, out: Path, arm: Arm) -> list[Trial]:
    """The trials of an arm that trained without diverging."""
    trials = [Trial(out, arm, seed, 0) for seed in study.config.seeds if arm.train]
    return [trial for trial in trials if not trial.diverged]
