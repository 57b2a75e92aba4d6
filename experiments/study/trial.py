"""Trains one seed of one arm, from wherever it had stopped, and leaves its model and result."""

import contextlib
import dataclasses
import math
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
from tqdm import tqdm

import compressproj as cp
from compressproj import scalars
from compressproj.pruning.shortfalls import shortfalls
from compressproj.reporting import machine

from ..config.arms import Arm
from ..tasks.base import Task
from . import checkpoints, folder, models
from .optimizers import LearningRate
from .replicas import Replicas
from .trainer import Trainer

_POINTS = 60  # in a curve


@dataclasses.dataclass
class _Progress:
    step: int = 0
    seconds: float = 0.0
    processor_seconds: float = 0.0
    history: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    losses: list[float] = dataclasses.field(default_factory=list)  # since the last point


@dataclasses.dataclass(frozen=True)
class Trial:
    run: Path
    arm: Arm
    seed: int
    checkpoint_seconds: float

    @property
    def place(self) -> Path:
        return folder.trial(self.run, self.arm.name, self.seed)

    @property
    def finished(self) -> bool:
        return (self.place / folder.RESULT).exists()

    @property
    def parent(self) -> "Trial | None":
        return dataclasses.replace(self, arm=self.arm.branch) if self.arm.branch else None

    def trained_model(self) -> keras.Model | None:
        """With its masks. None if it diverged."""
        files = [self.place / name for name in (folder.TRAINABLE, folder.MODEL)]
        return next((cp.load(file) for file in files if file.exists()), None)

    def train(self, task: Task, replicas: Replicas, label: str) -> None:
        """Only the chief evaluates and writes."""
        with replicas.strategy.scope():
            keras.utils.set_random_seed(self.seed)  # Loading seeds dropout.
            start = self.parent and self.parent.trained_model()
            if self.parent and start is None:
                if replicas.chief:
                    self._finish(task, None, _Progress(), "has no trained model to branch from")
                return
            model = models.build(task, self.arm, self.seed, start)
        trainer = Trainer(task, model, self.arm.training, self.seed, replicas)
        progress = _Progress()
        if (self.place / folder.CHECKPOINT).exists():
            progress = _Progress(**checkpoints.load(self.place / folder.CHECKPOINT, trainer))
        replicas.meet()
        if not replicas.chief:
            for step in range(progress.step, int(self.arm.training.steps)):
                if not math.isfinite(trainer.step(trainer.batch(step))):
                    break
                trainer.average.add(step + 1)
            trainer.average.apply()
            return
        self.place.mkdir(parents=True, exist_ok=True)
        with _board(self.place, progress.history) as show, _deferred_stop() as stop:
            whole = self._steps(trainer, progress, label, show, stop)
        self._finish(task, model if whole else None, progress, f"diverged at step {progress.step}")

    def _steps(
        self,
        trainer: Trainer,
        progress: _Progress,
        label: str,
        show: Callable[[dict[str, Any]], None],
        stop: threading.Event,
    ) -> bool:
        """Returns whether the loss stayed finite."""
        steps, every = int(self.arm.training.steps), int(self.arm.training.validate_every)
        saved, clocks = time.monotonic(), (time.monotonic(), time.process_time())
        start = (progress.seconds, progress.processor_seconds)

        def mark(validate: bool) -> None:
            progress.history.append(self._point(trainer, progress, validate))
            progress.losses = []
            show(progress.history[-1])

        if not progress.history:
            mark(validate=False)
        interval = 0.1 if sys.stderr.isatty() else 10
        with tqdm(
            None, label, steps, initial=progress.step, unit="step", mininterval=interval
        ) as bar:
            while progress.step < steps:
                progress.losses.append(trainer.step(trainer.batch(progress.step)))
                progress.step += 1
                if not math.isfinite(progress.losses[-1]):
                    return False
                trainer.average.add(progress.step)
                validate = every > 0 and progress.step % every == 0
                if validate or progress.step % -(-steps // _POINTS) == 0 or progress.step == steps:
                    mark(validate)
                    shown = {k: v for p in progress.history for k, v in p.items() if v is not None}
                    bar.set_postfix({k: shown[k] for k in ("loss", "valid") if k in shown}, False)
                bar.update()
                progress.seconds = start[0] + time.monotonic() - clocks[0]
                progress.processor_seconds = start[1] + time.process_time() - clocks[1]
                if stop.is_set() or time.monotonic() - saved >= self.checkpoint_seconds:
                    checkpoints.save(self.place / folder.CHECKPOINT, trainer, vars(progress))
                    saved = time.monotonic()
                if stop.is_set():
                    raise KeyboardInterrupt(
                        f"{self.arm.name} is saved at step {progress.step}; "
                        "the same command resumes."
                    )
        trainer.average.apply()
        return True

    def _point(self, trainer: Trainer, progress: _Progress, validate: bool) -> dict[str, Any]:
        valid = None
        if validate:
            with trainer.average.applied():
                valid = float(trainer.task.evaluate(trainer.model, "valid"))
        return {
            "step": progress.step,
            "loss": float(np.mean(progress.losses)) if progress.losses else None,
            "valid": valid,
            "learning_rate": float(LearningRate(self.arm.training)(progress.step)),
            "sparsity": models.sparsity(trainer.model),
            "target": models.target(trainer.model, progress.step),
        }

    def _finish(
        self, task: Task, model: keras.Model | None, progress: _Progress, failure: str
    ) -> None:
        """The result is written last, so that it stands for all the rest."""
        metric, notes = None, [f"{failure}."]
        if model is not None and all(np.isfinite(np.asarray(v)).all() for v in model.weights):
            frozen = cp.freeze(model, warn=False)
            found = {split: float(task.evaluate(frozen, split)) for split in ("valid", "test")}
            if math.isfinite(sum(found.values())):
                metric, notes = found, shortfalls(model)
                cp.save(frozen, self.place / folder.MODEL)
                if self.arm.structure != cp.Dense() or self.parent:
                    with warnings.catch_warnings(action="ignore"):  # The notes name the shortfalls.
                        cp.save(model, self.place / folder.TRAINABLE)
        times = {key: getattr(progress, key) for key in ("seconds", "processor_seconds")}
        result = {
            "seed": self.seed,
            "metric": metric,
            "notes": notes,
            "machine": machine.describe(),
        }
        folder.write_json(
            self.place / folder.RESULT, result | times | {"history": progress.history}
        )
        (self.place / folder.CHECKPOINT).unlink(missing_ok=True)


@contextlib.contextmanager
def _board(place: Path, history: list[dict[str, Any]]) -> Iterator[Callable[[Any], None]]:
    """Shows points in TensorBoard. It starts anew from `history`, so that no step is twice."""
    for file in place.glob("events.out.tfevents.*"):
        file.unlink()
    with scalars.writing(place) as add:

        def show(point: dict[str, Any]) -> None:
            add(point["step"], point | {"step": None})

        for point in history:
            show(point)
        yield show


@contextlib.contextmanager
def _deferred_stop() -> Iterator[threading.Event]:
    """A first Ctrl-C or SIGTERM sets the event, so that a step can end and be saved."""
    stop = threading.Event()

    def handle(*_: Any) -> None:
        if stop.is_set():
            raise KeyboardInterrupt
        stop.set()

    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.signal(n, handle) for n in (signal.SIGINT, signal.SIGTERM) if in_main}
    try:
        yield stop
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
