"""Times and scores models as they would ship, beside the controls for their gains."""

import math
import warnings
from collections.abc import Callable, Mapping
from itertools import islice
from typing import NamedTuple

import keras
import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.converting.narrowing.narrow import narrow
from compressproj.core.nests import Nest
from compressproj.export.runtime.loaded import RuntimeFile, Shipped
from compressproj.models import batches, copying, recording, tree
from compressproj.models.batches import Batches
from compressproj.reporting import peers, timing
from compressproj.reporting.rows import Row
from compressproj.structures import Dense

Score = Callable[[Shipped], Row]  # gives a row's "metric"

DENSE, INT8, NARROW = "dense, float32", "dense, int8", "narrow dense, int8"

_MOST_MADE_DENSE = 2**24


class Entry(NamedTuple):
    """One file of the table. Its `role` is "stock", "dense", "narrow" or "model"."""

    name: str
    role: str
    interpreter: str
    precision: str
    size: int
    timed: Callable[[], object]
    scored: Shipped | None


class Comparison:
    """Gathers files, and then measures them all. What cannot be measured becomes a note."""

    def __init__(self, baseline: Layer, sample: Nest, timed: Nest = None) -> None:
        """Raises `ValueError` or `ImportError` if the runtime cannot run `baseline`.

        Controls are fitted on the `sample`. Its first batch is timed, unless another is given.
        """
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self._baseline, self._sample = baseline, sample
        given = Batches(baseline, sample)
        self._timed = given.first(cut=False) if timed is None else timed
        self._dense = RuntimeFile.of(made_dense(baseline), sample=sample, check=False)
        self.add(DENSE, "dense", self._dense)
        self._tolerance = None
        self._scoring_failed = False
        if [(batches.count(x), batches.positions(x)) for x in islice(given, 2)] == [(1, 1)]:
            self._tolerance = math.inf
            self.notes.append(
                "One example cannot show which matrices are safe in int8, so all were rounded "
                "here. An export needs a larger sample for that."
            )

    def add(self, name: str, role: str, file: RuntimeFile) -> None:
        scored = Shipped(file.model, file.loaded, self._baseline)
        timed, precision = file.timed(self._timed), "int8" if file.is_int8 else "float32"
        self.entries.append(
            Entry(name, role, "runtime", precision, len(file.content), timed, scored)
        )

    def add_model(self, name: str, role: str, model: Layer) -> None:
        try:
            self.add(name, role, self._in_int8(model))
        except ValueError as error:
            self.notes.append(f"{name} has no shipped time. {error}")

    def add_dense_int8(self) -> None:
        self._add_control(INT8, "dense", self._dense.model)

    def add_peers(self, interpreter: str) -> None:
        try:
            found = peers.of(self._dense, self._timed, interpreter)
        except Exception as error:  # Each interpreter has errors of its own.
            cause = recording.one_line(error)
            self.notes.append(f"There is no file in {interpreter} to compare with ({cause}).")
            return
        for precision, size, timed, run in reversed(found):
            scored = Shipped(self._dense.model, run, self._baseline) if run else None
            name = f"dense in {interpreter}, {precision}"
            self.entries.insert(
                0, Entry(name, "stock", interpreter, precision, size, timed, scored)
            )

    def add_narrow(self) -> None:
        """The baseline, narrowed to about the time of the fastest model, unless one is narrow."""
        others = [entry.timed for entry in self.entries if entry.role == "model"]
        dense = [entry.timed for entry in self.entries if entry.name == INT8]
        if not others or not dense or any(entry.role == "narrow" for entry in self.entries):
            return
        whole, wanted = _brief(dense[0]), min(map(_brief, others))
        if wanted > 0.9 * whole:
            self.notes.append(
                "There is no narrow control, since no model is faster than dense int8."
            )
            return
        try:
            with warnings.catch_warnings(action="ignore"):
                kept = math.sqrt(wanted / whole)  # The work falls with the square of the width.
                trial = narrow(self._dense.model, 1 - kept, sample=self._sample)
                reached = _brief(self._in_int8(_without_zeros(trial)).timed(self._timed)) / whole
                # The trial shows by what power of the width the time really falls.
                correction = math.log(wanted / whole) / math.log(min(reached, 0.95))
                kept **= min(max(correction, 0.5), 2)
                self._add_control(
                    NARROW, "narrow", narrow(self._dense.model, 1 - kept, sample=self._sample)
                )
        except ValueError as error:
            self.notes.append(f"There is no narrow control. {error}")
            return
        self.notes.append(
            "The narrow control was refitted on the sample, and not trained. Trained, it would be "
            "better: to compare with that, pass one among the models."
        )

    def measured(self, score: Score | None) -> Row:
        """What a report has under "shipped"."""
        times = timing.interleaved(dict(enumerate(entry.timed for entry in self.entries)), 7, 0.03)
        files = [
            {key: getattr(entry, key) for key in ("name", "role", "interpreter", "precision")}
            | {"shipped_bytes": entry.size, "metric": self._scored(entry, score)}
            | times[index].entries("shipped")
            for index, entry in enumerate(self.entries)
        ]
        batch = len(keras.tree.flatten(self._timed)[0])
        return {
            "batch": batch,
            "streams": self._dense.streams,
            "files": _with_gains(files),
            "notes": self.notes,
        }

    def _add_control(self, name: str, role: str, model: Layer) -> None:
        """The int8 kernels skip zeros, so a model that was made dense is timed without its own."""
        before = len(self.entries)
        self.add_model(name, role, model)
        if len(self.entries) > before and (filled := _without_zeros(model)) is not model:
            timed = self._in_int8(filled).timed(self._timed)
            self.entries[-1] = self.entries[-1]._replace(timed=timed)

    def _in_int8(self, model: Layer) -> RuntimeFile:
        return RuntimeFile.of(
            model, quantize="int8", sample=self._sample, tolerance=self._tolerance, check=False
        )

    def _scored(self, entry: Entry, score: Score | None) -> Row | None:
        if score is None or entry.scored is None:
            return None
        try:
            found, cause = score(entry.scored), "it never called the model that it was handed"
        except Exception as error:  # It is a user's function, which may be written for Keras alone.
            found, cause = None, recording.one_line(error)
        if found and entry.scored.has_run:
            return found
        if not self._scoring_failed:  # One note does for all files.
            self._scoring_failed = True
            self.notes.append(
                f"evaluate cannot score a file ({cause}). It must only call its model."
            )
        return None


def measure(
    models: Mapping[str, Layer],
    baseline: Layer,
    sample: Nest,
    score: Score | None,
    *,
    narrowed: bool = True,
) -> Row:
    """Each of `models` in int8, and the controls. With `narrowed`, a narrow model is one."""
    try:
        _check_size(baseline)
        comparison = Comparison(baseline, sample)
    except (ValueError, ImportError) as error:
        return {"files": [], "notes": [f"Nothing was timed as it would ship. {error}"]}
    comparison.add_peers(peers.installed()[0])
    comparison.add_dense_int8()
    for name, model in models.items():
        comparison.add_model(f"{name}, int8", role_of(model, baseline), model)
    if narrowed:
        comparison.add_narrow()
    elif not any(entry.role == "narrow" for entry in comparison.entries):
        comparison.notes.append(
            "No arm is a narrower dense model, which may be as good and as fast."
        )
    return comparison.measured(score)


def _check_size(baseline: Layer) -> None:
    """Refuses a baseline whose dense form would take far more memory than the model does."""
    held = [m for _, lr in tree.walk(baseline) for m in tree.structured_matrices(lr).values()]
    dense = sum(matrix.shape.inputs * matrix.shape.outputs for matrix in held)
    if dense > max(_MOST_MADE_DENSE, 4 * _weights(baseline)):
        raise ValueError(
            f"Its dense controls would have {dense:,} weights; give a dense model as the baseline."
        )


def role_of(model: Layer, baseline: Layer) -> str:
    is_narrow = not compressed_matrices(model) and _weights(model) < _weights(baseline)
    return "narrow" if is_narrow else "model"


def _with_gains(files: list[Row]) -> list[Row]:
    """Splits each model's gain over the fastest stock file in float32 into three factors."""
    times = {file["name"]: file["shipped_ms"] for file in files}
    stock = [file for file in files if file["role"] == "stock"]
    floats = [file["shipped_ms"] for file in stock if file["precision"] == "float32"]
    for file in files:
        own = file["shipped_ms"]
        file["shipped_speedup"] = min((f["shipped_ms"] for f in stock), default=times[DENSE]) / own
        if file["role"] in ("model", "narrow") and INT8 in times:
            dense = times[INT8 if file["precision"] == "int8" else DENSE]
            file["gains"] = {
                "kernels": min(floats) / times[DENSE] if floats else None,
                "int8": times[DENSE] / dense,
                "compression": dense / own,
            }
    return files


def _brief(call: Callable[[], object]) -> float:
    return timing.median_ms(call, 3, 0.01)


def compressed_matrices(model: Layer) -> dict[str, Dense]:
    return {
        f"{path}/{name}": Dense()
        for path, layer in tree.walk(model)
        for name, held in tree.structured_matrices(layer).items()
        if held.structure != Dense()
    }


def made_dense(model: Layer) -> Layer:
    if not (plan := compressed_matrices(model)):
        return model
    with warnings.catch_warnings(action="ignore"):
        return compressing.compress(model, plan, check=False)


def _without_zeros(model: Layer) -> Layer:
    """A copy of a dense model whose zero weights are just large enough to outlast int8.

    A model without zeros is returned itself.
    """
    if all(np.all(np.asarray(variable)) for variable in _matrix_variables(model)):
        return model
    copy, rng = copying.replaced(model, {}), np.random.default_rng(0)
    for variable in _matrix_variables(copy):
        weights = np.array(np.asarray(variable))
        zeros, least = weights == 0, float(np.abs(weights).max(initial=0)) / 100
        weights[zeros] = rng.choice([-least, least], np.count_nonzero(zeros))
        variable.assign(weights)
    return copy


def _matrix_variables(model: Layer) -> list[keras.Variable]:
    return [w for w in model.weights if len(w.shape) > 1 and "float" in str(w.dtype)]


def _weights(model: Layer) -> int:
    return sum(math.prod(weight.shape) for weight in model.weights)
