"""Trains one seed of one arm, from wherever it had stopped, and leaves its model and result."""

import dataclasses
import math
import sys
import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

import compressproj as cp
from compressproj.reporting import flags, machine

from .. import stopping
from ..config.arms import Arm
from ..tasks.base import Task
from . import checkpoints, folder, models, stored
from .checkpoints import TrialProgress
from .loop import Loop
from .replicas import Replicas
from .trainer import Trainer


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
    def needs(self) -> list["Trial"]:
        """The trials of the same seed that this one branches or learns from."""
        return [dataclasses.replace(self, arm=arm) for arm in self.arm.needs]

    @property
    def finished(self) -> bool:
        """Whether the trial has its result.

        One that could not start counts as finished only while a trial that it needs has diverged.
        """
        if (result := self._result()) and self.needs and not result["history"]:
            return any(trial.diverged for trial in self.needs)
        return result is not None

    @property
    def diverged(self) -> bool:
        return self.finished and not (self._result() or {}).get("metric")

    def trained_model(self) -> keras.Model | None:
        """Loads the trained model with its masks, or returns None if the trial diverged."""
        return None if self.diverged else folder.load_model(self._models()[-1])

    def check(self, needed: bool) -> None:
        """Names the files that the trial has lost. `needed` says if the run needs its models."""
        if self.finished and not self.diverged:
            for file in self._models():
                folder.check_model(file, needed)
        if self.place.exists() and not folder.has_begun(self.place):
            print(
                f"{self.place} has no {folder.RESULT} and no {folder.CHECKPOINT}, "
                "so it is trained from its start.",
                file=sys.stderr,
            )

    @models.released()
    def train(self, task: Task, replicas: Replicas, label: str) -> None:
        """Trains the trial to its end. Only the chief evaluates and writes."""
        with replicas.strategy.scope():
            keras.utils.set_random_seed(self.seed)  # Dropout draws its seed as a model loads.
            start, teacher = self._model_of(self.arm.branch), self._model_of(self.arm.teacher)
            if any(trial.diverged for trial in self.needs):
                purpose = "branch" if self.arm.branch and start is None else "learn"
                if replicas.chief:
                    self._record(
                        None, [f"has no trained model to {purpose} from."], TrialProgress()
                    )
                return
            arm = self._as_begun()
            model = models.build(task, arm, self.seed, start)
        trainer = Trainer(task, model, self.arm.training, self.seed, replicas)
        if teacher is not None:
            trainer.learn_from(cp.freeze(teacher, warn=False), self.arm.distill)
        loop = Loop(trainer, replicas, self.place)
        loop.progress.globs = list(arm.globs)
        replicas.meet()
        with stopping.deferred():
            try:
                if replicas.chief:
                    whole = loop.lead(label, self.checkpoint_seconds)
                    self._finish(trainer, loop.progress, whole)
                else:
                    loop.follow()
                    trainer.average.apply()
            except KeyboardInterrupt:
                if not replicas.chief or not loop.saved_step:
                    raise KeyboardInterrupt from None
                saved = f"{self.arm.name} is saved at step {loop.saved_step}"
                raise KeyboardInterrupt(f"{saved}; the same command resumes.") from None

    def _as_begun(self) -> Arm:
        """The arm with the layers that its checkpoint has, though other arms were added since."""
        if not (file := self.place / folder.CHECKPOINT).exists():
            return self.arm
        return dataclasses.replace(self.arm, globs=tuple(checkpoints.read(file)[0].globs))

    def _model_of(self, arm: Arm | None) -> keras.Model | None:
        return dataclasses.replace(self, arm=arm).trained_model() if arm else None

    def _finish(self, trainer: Trainer, progress: TrialProgress, whole: bool) -> None:
        model, metric, notes = trainer.model, None, [f"diverged at step {progress.step}."]
        trainer.average.apply()
        if whole and all(np.isfinite(np.asarray(v)).all() for v in model.weights):
            with stopping.allowed():
                frozen = cp.freeze(model, warn=False)
                found = {split: trainer.quality(frozen, split) for split in ("valid", "test")}
            if math.isfinite(sum(found.values())):
                metric, notes = found, flags.of(model)
                with warnings.catch_warnings(action="ignore"):  # The notes name the shortfalls.
                    for file, each in zip(self._models(), (frozen, model), strict=False):
                        cp.save(each, file)
        self._record(metric, notes, progress)

    def _record(
        self, metric: dict[str, float] | None, notes: list[str], progress: TrialProgress
    ) -> None:
        """The result is written last, so that it stands for all the rest."""
        if not metric:
            for file in self._models():  # Any would be of an earlier attempt.
                file.unlink(missing_ok=True)
        result = {
            "seed": self.seed,
            "metric": metric,
            "notes": notes,
            "machine": machine.describe(),
            "seconds": progress.seconds,
            "processor_seconds": progress.processor_seconds,
            "history": progress.history,
        }
        stored.write_json(self.place / folder.RESULT, result)
        (self.place / folder.CHECKPOINT).unlink(missing_ok=True)

    def _result(self) -> dict[str, Any] | None:
        return folder.result(self.run, self.arm.name, self.seed)

    def _models(self) -> list[Path]:
        """Returns the file of the frozen model, then that with masks if the arm can have any."""
        masks = self.arm.structure != cp.Dense() or self.arm.branch
        return [self.place / folder.MODEL, *([self.place / folder.TRAINABLE] if masks else [])]
