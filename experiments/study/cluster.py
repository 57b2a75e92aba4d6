"""Spreads trials over a Ray cluster, whose machines share the run folder and the data."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from .. import stopping
from ..config.schema import Config
from . import folder
from .replicas import Replicas
from .study import Study
from .trial import Trial

if TYPE_CHECKING:
    from ray import ObjectRef


def train(study: Study, trials: Sequence[Trial], address: str) -> None:
    """Each trial takes one CPU, and a GPU if there are any. One that is lost resumes elsewhere."""
    try:
        import ray
    except ImportError:
        raise ValueError("--ray needs Ray; pip install ray.") from None
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError:
        raise ValueError(
            f"No Ray cluster answers at {address!r}; start one, with ray start --head."
        ) from None
    try:
        remote = ray.remote(num_cpus=1, num_gpus=int("GPU" in ray.cluster_resources()))(_train)
        started: dict[Path, ObjectRef[str]] = {}
        for trial in trials:  # Ray starts a task when those among its arguments have ended.
            before = [started.get(other.place) for other in trial.needs]
            where = (study.config.model_dump(), study.home, study.data, trial.run)
            started[trial.place] = remote.remote(*where, trial.arm.name, trial.seed, *before)
        with stopping.handled():  # Ray has put in a handler of its own, which only exits.
            errors = _wait(ray, list(started.values()))
        if errors:
            raise ValueError(
                f"{len(errors)} of {len(trials)} failed on the cluster, the first with: "
                f"{errors[0]} The same command tries those again."
            )
    finally:
        ray.shutdown()


def _wait(ray: ModuleType, tasks: list["ObjectRef[str]"]) -> list[Exception]:
    """Returns the errors. A signal is handed on, so that each trial saves its last step."""
    waiting, errors = tasks, []
    try:
        while waiting:
            done, waiting = ray.wait(waiting)
            try:
                print(
                    f"{len(tasks) - len(waiting)}/{len(tasks)} {ray.get(done[0])}", file=sys.stderr
                )
            except ray.exceptions.RayTaskError as error:
                errors.append(error.cause)
            except ray.exceptions.RayError as error:
                errors.append(error)
    except KeyboardInterrupt:
        for task in reversed(waiting):  # A task that has not begun must not take a freed CPU.
            ray.cancel(task)
        ray.wait(waiting, num_returns=len(waiting))
        raise
    return errors


def _train(
    config: dict[str, Any], home: Path, data: Path, run: Path, name: str, seed: int, *_: Any
) -> str:
    """Trains one trial on a worker. The last arguments only make Ray wait for those it needs."""
    os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
    if not (run / folder.RECORD).exists():
        raise ValueError(f"A worker cannot see the run in {run}; give --out a shared folder.")
    study = Study(Config(**config), home, data, run)
    if study.task.facts()["sha256"] != folder.record(run)["data"]["sha256"]:
        raise ValueError(f"A worker finds other data in {data}; put them in a shared folder.")
    (trial,) = (t for t in study.trials(run) if (t.arm.name, t.seed) == (name, seed))
    if not trial.finished:
        trial.train(study.task, Replicas(), name)
    return f"{name}, seed {seed}"
