"""A whole run: trains what is not finished, and then, with nothing else going on, times it all."""

import contextlib
import sys
from pathlib import Path

from compressproj.reporting.report import Report

from . import folder, models, summary
from .plan import Plan
from .replicas import Replicas


def run(
    plan: Plan, out: Path, overwrite: bool, replicas: Replicas, ray: str | None
) -> Report | None:
    """Only the chief writes, and has a report."""
    models.check(plan.task, plan.arms)
    for arm in plan.arms:
        replicas.check(arm.training.batch)
    claim = (
        folder.claimed(out, plan.record(), overwrite)
        if replicas.chief
        else contextlib.nullcontext()
    )
    with claim:
        replicas.meet()
        if not (out / folder.RECORD).exists():
            raise ValueError(
                f"This worker cannot see the run in {out}; give --out a shared folder."
            )
        trials = plan.trials(out)
        pending = [trial for trial in trials if not trial.finished]
        replicas.meet()
        if len(pending) < len(trials) and replicas.chief:
            print(
                f"{len(trials) - len(pending)} of {len(trials)} have finished before.",
                file=sys.stderr,
            )
        for note in folder.notes(out) if pending and replicas.chief else ():
            print(note, file=sys.stderr)
        if ray is not None and pending:
            from . import cluster

            cluster.train(plan, pending, ray)
        for trial in pending if ray is None else ():
            seed = f", seed {trial.seed}" * (len(plan.config.seeds) > 1)
            label = f"{trials.index(trial) + 1}/{len(trials)} {trial.arm.name}{seed}"
            trial.train(plan.task, replicas, label)
            replicas.meet()
        if not replicas.chief:
            return None
        report = summary.of_run(plan, out)
        report.write(out)
        return report
