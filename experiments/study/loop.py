"""The steps of one trial, with its curves and checkpoints."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from compressproj.core import scalars

from .. import stopping
from . import checkpoints, folder, models
from .checkpoints import TrialProgress
from .optimizers import LearningRate
from .replicas import Replicas
from .stored import Point
from .trainer import Trainer

_POINTS = 60  # A curve has about this many points.


class Loop:
    """Goes on from the checkpoint in `place`, if there is one. Run it in `stopping.deferred`."""

    def __init__(self, trainer: Trainer, replicas: Replicas, place: Path) -> None:
        self._trainer, self._replicas, self._file = trainer, replicas, place / folder.CHECKPOINT
        self._steps = int(trainer.training.steps)
        self.progress = TrialProgress()
        if self._file.exists():
            self.progress = checkpoints.load(self._file, trainer)
        self.saved_step = self.progress.step
        # This is true while the trainer is between two steps, and ahead of the checkpoint.
        self._unsaved = False

    def follow(self) -> None:
        """Takes the steps on a worker other than the chief. Only the chief evaluates and writes."""
        while self.progress.step < self._steps and self._step():
            pass

    def lead(self, label: str, checkpoint_seconds: float) -> bool:
        """Returns whether the loss stayed finite. The last whole step is saved, on an error too."""
        try:
            return self._lead(label, checkpoint_seconds)
        finally:  # A signal, the data, the validation or the terminal may raise.
            if self._unsaved:
                self._save()

    def _lead(self, label: str, checkpoint_seconds: float) -> bool:
        progress, interval = self.progress, 0.1 if sys.stderr.isatty() else 10
        saved = time.monotonic()
        start = saved - progress.seconds  # A resumed trial goes on counting.
        processor_start = time.process_time() - progress.processor_seconds
        with (
            _board(self._file.parent, progress.history) as show,
            tqdm(
                None, label, self._steps, initial=progress.step, unit="step", mininterval=interval
            ) as bar,
        ):
            while True:
                # A point may be lacking after a resume too, if validation was cut short.
                if self._lacks_point():
                    point = self._point()
                    progress.history, progress.losses = [*progress.history, point], []
                    show(progress.step, point | {"step": None})
                    trained = progress.history[1:]  # The quality at step 0 would soon mislead.
                    shown = {k: v for p in trained for k, v in p.items() if v is not None}
                    bar.set_postfix({k: shown[k] for k in ("loss", "valid") if k in shown}, False)
                progress.seconds = time.monotonic() - start
                progress.processor_seconds = time.process_time() - processor_start
                if self._unsaved and time.monotonic() - saved >= checkpoint_seconds:
                    self._save()
                    saved = time.monotonic()
                if progress.step == self._steps:
                    return True
                if not self._step():
                    return False
                bar.update()

    def _step(self) -> bool:
        """Returns whether the loss is finite."""
        if self._replicas.any(stopping.asked()):  # All workers stop at the same step.
            raise KeyboardInterrupt
        batch = self._trainer.batch(self.progress.step)
        self._unsaved = False
        self.progress.losses.append(self._trainer.step(batch))
        self.progress.step += 1
        if not math.isfinite(self.progress.losses[-1]):
            return False
        self._trainer.average.add(self.progress.step)
        self._unsaved = True
        return True

    def _save(self) -> None:
        self._unsaved = False  # A write that fails is not tried again.
        checkpoints.save(self._file, self._trainer, vars(self.progress))
        self.saved_step = self.progress.step

    def _validates(self) -> bool:
        step, every = self.progress.step, int(self._trainer.training.validate_every)
        return step == 0 or (every > 0 and step % every == 0)

    def _lacks_point(self) -> bool:
        step, history = self.progress.step, self.progress.history
        every = math.ceil(self._steps / _POINTS)
        due = self._validates() or step == self._steps or step % every == 0
        return due and not (history and history[-1]["step"] == step)

    def _point(self) -> Point:
        trainer, progress = self._trainer, self.progress
        return {
            "step": progress.step,
            "loss": float(np.mean(progress.losses)) if progress.losses else None,
            "valid": self._validated() if self._validates() else None,
            "learning_rate": float(LearningRate(trainer.training)(progress.step)),
            "sparsity": models.sparsity(trainer.model),
            "target": models.target(trainer.model, progress.step),
        }

    def _validated(self) -> float:
        """Validates the model. A signal cuts that short, since a scheduler's kill may follow."""
        trainer, unsaved = self._trainer, self._unsaved
        self._unsaved = False  # Only with its own weights back is the model fit to be saved.
        with contextlib.ExitStack() as stack:
            stack.enter_context(trainer.average.applied())
            try:
                with stopping.allowed():
                    return trainer.quality(trainer.model, "valid")
            finally:
                stack.close()
                self._unsaved = unsaved


@contextlib.contextmanager
def _board(place: Path, history: list[dict[str, Any]]) -> Iterator[scalars.Add]:
    """Shows points in TensorBoard. It starts anew from `history`, so that no step is twice."""
    place.mkdir(parents=True, exist_ok=True)
    for file in place.glob(folder.EVENTS):
        file.unlink()
    with scalars.writing(place) as add:
        for point in history:
            add(point["step"], point | {"step": None})
        yield add
