"""`--dry-run`: the size that each arm will have, and its time from a few measured steps."""

import collections
import functools
from pathlib import Path
from typing import Any

import numpy as np

from compressproj.reporting import inventory, tables, timing

from ..config.arms import Arm
from . import matching, models
from .replicas import Replicas
from .study import Study
from .trainer import Trainer


def listing(study: Study, out: Path | None) -> str:
    models.check(study.task, study.arms)
    study = matching.matched(study)
    pending = [t for t in study.trials(out or Path()) if out is None or not t.finished]
    seeds, rows = collections.Counter(trial.arm.name for trial in pending), []
    for arm in study.arms:
        with models.released():
            rows.append(_row(study, arm, seeds[arm.name]))
    columns = {
        "arm": tables.figure("name", "{}"),
        "weights": tables.figure("parameters", "{:,}"),
        "size": tables.size,
        "steps": tables.figure("steps", "{:,}"),
        "seeds to train": tables.figure("seeds", "{}"),
        "time": lambda row: _duration(row["seconds"]),
    }
    structures = "\n".join(f"{arm.name}: {_described(arm)}" for arm in study.arms)
    total = _duration(sum(row["seconds"] for row in rows))
    return (
        f"{structures}\n\n{tables.Table.of(rows, columns).text()}\n\n"
        f"Training takes about {total} here, without evaluation. Nothing was written."
    )


def _described(arm: Arm) -> str:
    return f"{arm.match.key} = {arm.model[arm.match.key]}" if arm.match else str(arm.structure)


def _row(study: Study, arm: Arm, seeds: int) -> dict[str, Any]:
    """Estimates an arm. A step's time moves from its first to its last value with the sparsity."""
    model, steps = models.untrained(study.task, arm), int(arm.training.steps)
    trainer = Trainer(study.task, model, arm.training, 0, Replicas())
    step = functools.partial(trainer.step, trainer.batch(0))
    start = timing.median_ms(step, 1, 0.1)
    trainer.skip_to_end()
    end = timing.median_ms(step, 1, 0.1)
    targets = np.array([models.target(model, round(t)) or 0 for t in np.linspace(0, steps, 50)])
    done = targets.mean() / targets[-1] if targets[-1] else 0.5
    seconds = seeds * steps * (start + (end - start) * done) / 1000
    sizes = inventory.totals(inventory.rows(inventory.contents(model)))
    return sizes | {"name": arm.name, "steps": steps, "seeds": seeds, "seconds": seconds}


def _duration(seconds: float) -> str:
    if seconds > 7200:
        return f"{seconds / 3600:.0f} h"
    return f"{seconds / 60:.0f} min" if seconds > 120 else f"{seconds:.0f} s"
