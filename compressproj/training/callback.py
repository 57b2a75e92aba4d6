"""Advances the schedules during `model.fit`."""

import os
from typing import Any

import keras
import numpy as np

from compressproj.compat import callbacks
from compressproj.core import scalars
from compressproj.models import tree
from compressproj.training import shortfalls
from compressproj.training.optimizers import Optimizers
from compressproj.training.progress import Progress

_SAVERS = (
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.BackupAndRestore,
    keras.callbacks.OrbaxCheckpoint,
)

Logs = dict[str, float] | None


class PruningCallback(keras.callbacks.Callback):
    """This callback advances a model's schedules after each batch of `fit`.

    Without it, `fit` leaves the pruning masks as they are. The callback warns if `fit` ends before
    the schedules do. Each layer counts the steps that its optimizer has taken on it since it was
    built, so a second `fit`, a new optimizer and a reloaded model all go on from where the schedule
    was.

    After each epoch, the callback logs `"sparsity/<layer>"` for each pruned layer. `History` and
    the callbacks listed after this one receive those values.

    Args:
        log_dir: A folder to which the sparsities are also written, for TensorBoard.
        optimizer: An optimizer that trains the model, or a list of them. The callback finds those
            among the model's attributes itself, so give only any others.

    Raises:
        ValueError: During `fit`, if a structure regrows or rewinds weights and the callback finds
            no optimizer whose state it could restart.

    Examples:
        >>> pruned = cp.Pruned(cp.Polynomial(0.5, end_step=4, frequency=1))
        >>> model = keras.Sequential([keras.Input((8,)), cp.ProjectionLayer(8, pruned, name="a")])
        >>> model.compile("sgd", "mse")
        >>> x, callbacks = np.ones((4, 8)), [cp.PruningCallback()]
        >>> model.fit(x, x, batch_size=1, callbacks=callbacks, verbose=0).history["sparsity/a"]
        [0.5]
    """

    def __init__(
        self, log_dir: str | os.PathLike[str] | None = None, *, optimizer: Optimizers = None
    ) -> None:
        super().__init__()
        self.log_dir, self.optimizer = log_dir, optimizer
        self._progress: Progress | None = None  # It exists only during fit.
        self._advances_early = self._ends_last = False  # See `_take_places`.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_progress": None}

    def on_train_begin(self, logs: Logs = None) -> None:
        self._progress = Progress(self.model, self.optimizer)
        self._progress.begin_batch(0)
        self._take_places()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._running.begin_epoch()

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        self._running.begin_batch(batch)

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not self._advances_early:
            self._advance(batch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        found = {}
        for path, layer in tree.walk(self.model):
            held = tree.structured_matrices(layer).values()
            kept = [matrix.unpruned() for matrix in held]
            if flags := [np.ravel(matrix) for matrix in kept if matrix is not None]:
                found[f"sparsity/{path}"] = 1 - float(np.concatenate(flags).mean())
        if logs is not None:
            logs.update(found)
        if self.log_dir is not None:
            with scalars.writing(self.log_dir) as add:
                add(self._running.iterations(), found)

    def on_train_end(self, logs: Logs = None) -> None:
        if not self._ends_last:
            self._finish()

    @property
    def _running(self) -> Progress:
        if self._progress is None:
            raise ValueError("PruningCallback needs a call of on_train_begin first, as fit makes.")
        return self._progress

    def _advance(self, batch: int, logs: Logs = None) -> None:
        steps = (self.params or {}).get("steps")  # The last of several steps a call may lie beyond.
        self._running.end_batch(min(batch, steps - 1) if steps else batch)

    def _finish(self, logs: Logs = None) -> None:
        causes, self._progress = self._running.causes(), None
        shortfalls.warn_if_unfinished(self.model, "Training ended before pruning did.", causes)

    def _take_places(self) -> None:
        """Makes the order of the callbacks irrelevant.

        The pruning masks must have moved before a batch is saved. And the model must be looked at
        after every other callback has ended, since one may put earlier weights back.
        """
        running = callbacks.running_list(self)
        self._advances_early, self._ends_last = False, running is not None
        if running is None:  # A loop of the user's is calling this callback.
            return
        listed = list(running.callbacks)
        before = listed[: listed.index(self)]
        if savers := [i for i, other in enumerate(before) if isinstance(other, _SAVERS)]:
            early = keras.callbacks.LambdaCallback(on_train_batch_end=self._advance)
            listed.insert(savers[0], early)
            self._advances_early = True
        running.callbacks = [*listed, keras.callbacks.LambdaCallback(on_train_end=self._finish)]
