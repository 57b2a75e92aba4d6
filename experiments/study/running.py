"""A whole run: trains what is not finished, and then, with nothing else going on, times it all."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Sequence
from pathlib import Path

from compressproj.core import files

from .. import stopping
from ..data import text
from . import cluster, folder, matching, models, summary
from .replicas import Replicas
from .study import Study
from .trial import Trial


def run(study: Study, out: Path, overwrite: bool, replicas: Replicas, ray: str | None) -> None:
    """Trains, and the chief then reports. The run counts as interrupted until that is printed."""
    page, out = out / "report.html", out.absolute()
    study = _on_the_same_manual(study, out)
    models.check(study.task, study.arms)
    for arm in study.arms:
        replicas.check(arm.training.batch)
    claim = (
        folder.claimed(out, study.record(), overwrite, functools.partial(_check, study.trials(out)))
        if replicas.chief
        else contextlib.nullcontext()
    )
    with claim:
        if replicas.chief and study.on_manual:
            files.write_text(out / folder.MANUAL, text.python_manual())
        if replicas.chief and matching.unmatched(study):
            folder.write_record(out, matching.matched(study).record())
        replicas.meet()
        if not (out / folder.RECORD).exists():
            raise ValueError(
                f"This worker cannot see the run in {out}; give --out a shared folder."
            )
        # All workers take the widths that the chief found.
        controls = folder.record(out)["controls"]
        study = study.with_widths({name: each["width"] for name, each in controls.items()})
        _train(study, out, study.trials(out), replicas, ray)
        if replicas.chief:
            report = summary.of_run(study, out)
            report.write(out)
            stopping.let_finish()
            print(f"{report}\n\nThe full report is {page}", flush=True)


def _on_the_same_manual(study: Study, out: Path) -> Study:
    """Lets a run that began on Python's manual go on with its copy, since each Python's differs."""
    copy = out / folder.MANUAL
    record = folder.record_if_whole(out) if study.on_manual else None
    if not record or not copy.is_file() or record["data"]["sha256"] == study.task.facts()["sha256"]:
        return study
    config = study.config.model_copy(update={"data": study.config.data | {"text": str(copy)}})
    earlier = dataclasses.replace(study, config=config)
    return earlier if record["data"]["sha256"] == earlier.task.facts()["sha256"] else study


def _check(trials: Sequence[Trial]) -> None:
    """Checks, before any training, that the finished models which the run needs are whole.

    A run needs the models that it branches or learns from, and one model of each arm.
    """
    parents = {other.place for trial in trials if not trial.finished for other in trial.needs}
    timed: dict[str, Trial] = {}
    for trial in trials:
        if not trial.diverged:
            timed.setdefault(trial.arm.name, trial)
        trial.check(needed=trial.place in parents or timed.get(trial.arm.name) is trial)


def _train(
    study: Study, out: Path, trials: Sequence[Trial], replicas: Replicas, ray: str | None
) -> None:
    pending = {number: trial for number, trial in enumerate(trials, 1) if not trial.finished}
    replicas.meet()
    if (done := len(trials) - len(pending)) and replicas.chief:
        print(f"{done} of {len(trials)} have finished before.", file=sys.stderr)
    if not pending:
        return
    if replicas.chief:
        for note in folder.notes(out):
            print(note, file=sys.stderr)
    if ray is not None:
        cluster.train(study, list(pending.values()), ray)
        return
    for number, trial in pending.items():
        seed = f", seed {trial.seed}" if len(study.config.seeds) > 1 else ""
        trial.train(study.task, replicas, f"{number}/{len(trials)} {trial.arm.name}{seed}")
        replicas.meet()
