"""A whole run: trains what is not finished, and then, with nothing else going on, times it all."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from compressproj.core import files
from compressproj.reporting.report import Report

from .. import stopping
from ..data import text
from . import folder, models, summary
from .plan import Plan
from .replicas import Replicas
from .trial import Trial


def run(
    plan: Plan,
    out: Path,
    overwrite: bool,
    replicas: Replicas,
    ray: str | None,
    show: Callable[[Report], None] | None = None,
) -> Report | None:
    """Only the chief writes, and has a report. To `show` it is the last part of the run."""
    plan = _on_the_same_manual(plan, out)
    models.check(plan.task, plan.arms)
    for arm in plan.arms:
        replicas.check(arm.training.batch)
    trials = plan.trials(out)
    claim = (
        folder.claimed(out, plan.record(), overwrite, lambda: _check(trials))
        if replicas.chief
        else contextlib.nullcontext()
    )
    with claim:
        if replicas.chief and plan.on_manual:
            files.write_text(out / folder.MANUAL, text.python_manual())
        replicas.meet()
        if not (out / folder.RECORD).exists():
            raise ValueError(
                f"This worker cannot see the run in {out}; give --out a shared folder."
            )
        _train(plan, out, trials, replicas, ray)
        if not replicas.chief:
            return None
        report = summary.of_run(plan, out)
        report.write(out)
        stopping.let_finish()
        if show:
            show(report)
        return report


def _on_the_same_manual(plan: Plan, out: Path) -> Plan:
    """Each Python has another manual. A run that began on it goes on with the copy that it made."""
    copy, record = out / folder.MANUAL, plan.on_manual and folder.record_if_whole(out)
    if not record or not copy.is_file() or record["data"]["sha256"] == plan.task.facts()["sha256"]:
        return plan
    config = plan.config.model_copy(update={"data": plan.config.data | {"text": str(copy)}})
    earlier = dataclasses.replace(plan, config=config)
    return earlier if record["data"]["sha256"] == earlier.task.facts()["sha256"] else plan


def _check(trials: Sequence[Trial]) -> None:
    """Before any training. A run needs the models that it branches from, and one of each arm."""
    parents = {trial.parent.place for trial in trials if trial.parent and not trial.finished}
    timed: dict[str, Trial] = {}
    for trial in trials:
        if not trial.diverged:
            timed.setdefault(trial.arm.name, trial)
        trial.check(needed=trial.place in parents or timed.get(trial.arm.name) is trial)


def _train(
    plan: Plan, out: Path, trials: Sequence[Trial], replicas: Replicas, ray: str | None
) -> None:
    pending = {number: trial for number, trial in enumerate(trials, 1) if not trial.finished}
    replicas.meet()
    if (done := len(trials) - len(pending)) and replicas.chief:
        print(f"{done} of {len(trials)} have finished before.", file=sys.stderr)
    for note in folder.notes(out) if pending and replicas.chief else ():
        print(note, file=sys.stderr)
    if ray is not None and pending:
        from . import cluster

        cluster.train(plan, list(pending.values()), ray)
    for number, trial in pending.items() if ray is None else ():
        seed = f", seed {trial.seed}" * (len(plan.config.seeds) > 1)
        trial.train(plan.task, replicas, f"{number}/{len(trials)} {trial.arm.name}{seed}")
        replicas.meet()
