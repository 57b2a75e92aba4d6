"""Times and scores models as they would ship, beside the controls for their gains."""

import math
import statistics
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import keras
import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.converting.narrowing.narrow import narrow
from compressproj.core.nests import Nest
from compressproj.export.runtime.loaded import RuntimeFile, Shipped
from compressproj.importers.onnx.original import Original
from compressproj.models import batches, copying, recording, tree
from compressproj.models.batches import Batches
from compressproj.reporting import peers, standings, timing, widths
from compressproj.reporting.rows import Row
from compressproj.structures import Dense

Score = Callable[[Shipped], Row]  # gives a row's "metric"
Trained = Callable[[str], Iterable[Layer]]  # gives the model of each seed of an arm

DENSE, NARROW = "dense", "narrow dense"  # A file's name is such a stem, and its precision.

# The options of an export that is only timed. Its weights cannot show which are safe in int8.
ALL_IN_INT8: Row = {"quantize": "int8", "tolerance": math.inf, "check": False}

_PARTS = 128  # A narrow control keeps a whole number of so many parts of each layer.
_MOST_MADE_DENSE = 2**24
_SHOWN = {"TFLite": "LiteRT (TFLite)"}
_STORED = ("name", "arm", "role", "interpreter", "precision", "shipped_bytes", "remark")


class Entry(NamedTuple):
    """One file of the table. Its `role` is "stock", "dense", "narrow" or "model".

    It is made from the model of `arm`, if any, and `remake` makes the same file of another seed.
    """

    name: str
    arm: str | None
    role: str
    interpreter: str
    precision: str
    shipped_bytes: int
    remark: str
    timed: Callable[[], object]
    scored: Shipped
    remake: Callable[[Layer], Shipped]


class Comparison:
    """Gathers files, and then measures them all. What cannot be measured becomes a note."""

    def __init__(self, name: str, baseline: Layer, sample: Nest, timed: Nest = None) -> None:
        """Raises `ValueError` or `ImportError` if the runtime cannot run the arm `baseline`.

        Controls are fitted on the `sample`. Its first batch is timed, unless another is given.
        """
        self.entries: list[Entry] = []
        self.notes: list[str] = []
        self._baseline, self._sample = baseline, sample
        given = Batches(baseline, sample)
        self._timed = given.first(cut=False) if timed is None else timed
        self._dense = self._in_floats(made_dense(baseline))
        self._dense_arm = name if self._dense.model is baseline else None
        self.add(DENSE, self._dense_arm, "dense", self._dense)
        self._tolerance = None
        self._scoring_failed = False
        if [(batches.count(x), batches.positions(x)) for x in islice(given, 2)] == [(1, 1)]:
            self._tolerance = math.inf
            self.notes.append(
                "One example cannot show which matrices are safe in int8, so all were rounded "
                "here. An export needs a larger sample for that."
            )

    def add(self, stem: str, arm: str | None, role: str, file: RuntimeFile) -> None:
        def remake(model: Layer) -> Shipped:
            other = self._in_int8(model) if file.is_int8 else self._in_floats(model)
            return Shipped(model, other.loaded, self._baseline)

        facts = role, "runtime", file.precision, len(file.content), ""
        timed, scored = file.timed(self._timed), Shipped(file.model, file.loaded, self._baseline)
        self.entries.append(Entry(f"{stem}, {file.precision}", arm, *facts, timed, scored, remake))

    def add_model(self, name: str, model: Layer) -> None:
        try:
            self.add(name, name, role_of(model, self._baseline), self._in_int8(model))
        except ValueError as error:
            self.notes.append(f"{name} has no shipped file. {error}")

    def add_dense_int8(self) -> None:
        """There is no such file if int8 would round none of the baseline's matrices."""
        try:
            if (file := self._in_int8(self._dense.model)).precision != "float32":
                self._add_control(DENSE, self._dense_arm, "dense", file)
        except ValueError as error:
            self.notes.append(f"There is no dense file in int8. {error}")

    def add_peers(self) -> None:
        """The dense model in each installed interpreter, before our own files."""
        found = []
        for interpreter in peers.installed(self._dense.model):
            try:
                made = peers.of(self._dense, self._timed, interpreter)
            except Exception as error:  # Each interpreter has errors of its own.
                cause = recording.one_line(error)
                self.notes.append(f"There is no file in {interpreter} to compare with ({cause}).")
            else:
                found += [self._of_peer(peer, interpreter) for peer in made]
        self.entries[:0] = found

    def add_narrow(self) -> None:
        """The baseline, narrowed to about the time of the fastest model, unless one is narrow."""
        others = [entry.timed for entry in self.entries if entry.role == "model"]
        dense = [entry.timed for entry in self.entries if entry.role == "dense"]
        if not others or any(entry.role == "narrow" for entry in self.entries):
            return
        fastest = min(others, key=lambda call: timing.median_ms(call, 3, 0.01))
        if (whole := timing.ratio(dense[-1], fastest)) < 1.1:
            self.notes.append(
                "There is no narrow control, since no model is faster than dense int8."
            )
            return

        def ratio_of(kept: int) -> float:
            if kept == _PARTS:
                return whole
            trial = _without_zeros(narrow(self._dense.model, 1 - kept / _PARTS))
            file = RuntimeFile.of(trial, sample=self._sample, **ALL_IN_INT8)
            return timing.ratio(file.timed(self._timed), fastest)

        try:
            with warnings.catch_warnings(action="ignore"):
                kept = min(widths.closest(ratio_of, _PARTS, _PARTS)[0], _PARTS - 1)
                control = narrow(self._dense.model, 1 - kept / _PARTS, sample=self._sample)
                self._add_control(NARROW, None, "narrow", self._in_int8(control))
        except ValueError as error:
            self.notes.append(f"There is no narrow control. {error}")
            return
        self.notes.append(
            "The narrow control was refitted on the sample, and not trained. Trained, it would be "
            "better: to compare with that, pass one among the models."
        )

    def measured(self, score: Score | None, trained: Trained | None = None) -> Row:
        """What a report has under "shipped". With `trained`, quality is the mean over the seeds."""
        times = timing.steady(dict(enumerate(entry.timed for entry in self.entries)), 11, 0.02)
        files = [
            {key: getattr(entry, key) for key in _STORED} | times[index].entries("shipped")
            for index, entry in enumerate(self.entries)
        ]
        peer = standings.peer(files)
        scored = {  # TFLite's files are slow to make and to score.
            index: self.entries[index]
            for index, file in enumerate(files)
            if file is peer or file["interpreter"] != "TFLite"
        }
        scores = self._scores(scored, score, trained) if score else {}
        for index, file in enumerate(files):
            file |= {"metric": over_seeds(scores.get(index, []))} | _gains(file, files)
        batch = len(keras.tree.flatten(self._timed)[0])
        return {"batch": batch, "streams": self._dense.streams, "files": files, "notes": self.notes}

    def _of_peer(self, peer: peers.Peer, interpreter: str) -> Entry:
        def remake(model: Layer) -> Shipped:
            dense = self._in_floats(model)
            (other,) = peers.of(dense, self._timed, interpreter, precision=peer.precision)
            return Shipped(model, other.opened, self._baseline)

        stem = original.name if (original := Original.of(self._dense.model)) else DENSE
        name = f"{stem} in {_SHOWN.get(interpreter, interpreter)}, {peer.precision}"
        facts = "stock", interpreter, peer.precision, peer.size, peer.remark
        scored = Shipped(self._dense.model, peer.opened, self._baseline)
        return Entry(name, self._dense_arm, *facts, peer.timed, scored, remake)

    def _add_control(self, stem: str, arm: str | None, role: str, file: RuntimeFile) -> None:
        """The int8 kernels skip zeros, so a model that was made dense is timed without its own."""
        self.add(stem, arm, role, file)
        if (filled := _without_zeros(file.model)) is not file.model:
            timed = self._in_int8(filled).timed(self._timed)
            self.entries[-1] = self.entries[-1]._replace(timed=timed)

    def _in_floats(self, model: Layer) -> RuntimeFile:
        return RuntimeFile.of(model, sample=self._sample, check=False)

    def _in_int8(self, model: Layer) -> RuntimeFile:
        return RuntimeFile.of(
            model, quantize="int8", sample=self._sample, tolerance=self._tolerance, check=False
        )

    def _scores(
        self, entries: Mapping[int, Entry], score: Score, trained: Trained | None
    ) -> dict[int, list[Row | None]]:
        """Each entry's score for each seed. One seed's model is held at a time."""
        found: dict[int, list[Row | None]] = {index: [] for index in entries}
        for arm in dict.fromkeys(entry.arm for entry in entries.values()):
            own = {index: entry for index, entry in entries.items() if entry.arm == arm}
            for model in trained(arm) if trained and arm is not None else [None]:
                for index, entry in own.items():
                    found[index].append(self._scored(entry, model, score))
        return found

    def _scored(self, entry: Entry, model: Layer | None, score: Score) -> Row | None:
        """Scores the file of `entry`, or the like of it from another seed's `model`."""
        try:
            file = entry.scored if model in (None, entry.scored.twin) else entry.remake(model)
            found, cause = score(file), "it never called the model that it was handed"
        except Exception as error:  # It is a user's function, which may be written for Keras alone.
            found, cause = None, recording.one_line(error)
        if found and file.has_run:
            return found
        if not self._scoring_failed:  # One note does for all files.
            self._scoring_failed = True
            self.notes.append(
                f"evaluate cannot score a file ({cause}). It must only call its model."
            )
        return None


def measure(
    models: Mapping[str, Layer],
    sample: Nest,
    score: Score | None,
    *,
    batch: int | None = None,
    narrowed: bool = True,
    trained: Trained | None = None,
) -> Row:
    """Each of `models` in int8, and the controls, which are made from the first of them.

    With `narrowed`, a narrow model is one of the controls. A timed call takes `batch` examples, or
    else the first batch of `sample`.
    """
    name, baseline = next(iter(models.items()))
    try:
        _check_size(baseline)
        timed = resized(baseline, sample, batch) if batch else None
        comparison = Comparison(name, baseline, sample, timed)
    except (ValueError, ImportError) as error:
        return {"files": [], "notes": [f"Nothing was timed as it would ship. {error}"]}
    comparison.add_peers()
    comparison.add_dense_int8()
    for arm, model in models.items():
        if arm != name or compressed_matrices(model):
            comparison.add_model(arm, model)
    if narrowed:
        comparison.add_narrow()
    return comparison.measured(score, trained)


def resized(model: Layer, sample: Nest, batch: int) -> Nest:
    """The first batch of `sample`, cut or repeated to `batch` examples."""
    first = Batches(model, sample).first(cut=False)
    return keras.tree.map_structure(lambda x: np.asarray(x)[np.arange(batch) % len(x)], first)


def over_seeds(metrics: Sequence[Row | None]) -> Row | None:
    """The mean of each split over the seeds, and its `*_spread`. A failed score spoils the mean."""
    known = [metric for metric in metrics if metric]
    if not known or len(known) < len(metrics):
        return None
    found = dict(known[0])
    for split in ("valid", "test"):
        if len(known) > 1 and found[split] is not None:
            values = [metric[split] for metric in known]
            spread = statistics.stdev(values) if all(map(math.isfinite, values)) else None
            found |= {split: statistics.fmean(values), f"{split}_spread": spread}
    return found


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


def _gains(file: Row, files: Sequence[Row]) -> Row:
    """A file's speed-up over the peer, and the factors of that over the fastest one in float32."""
    found = {
        "shipped_speedup": (standings.peer(files) or files[0])["shipped_ms"] / file["shipped_ms"]
    }
    floats = standings.peer([each for each in files if each["precision"] == "float32"])
    if steps := standings.gain_steps(file, floats or files[0], files):
        gains = {key: old["shipped_ms"] / new["shipped_ms"] for key, (new, old) in steps.items()}
        found["gains"] = gains if floats else gains | {"kernels": None}
    return found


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
