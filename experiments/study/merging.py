"""One report of several runs on the same data. Arms of equal definition pool their seeds."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.converting import compressing
from compressproj.reporting import shipped, timing
from compressproj.reporting.report import Report

from . import folder, rows, stored

_NO_SAMPLE = "repeat that run without --overwrite, which writes it again"


@dataclasses.dataclass
class _Pooled:
    name: str
    definition: dict[str, Any]
    results: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)
    models: list[Path] = dataclasses.field(default_factory=list)


def merged(runs: Sequence[Path]) -> Report:
    """Times are measured anew, here, since the runs may be from different machines."""
    records = [_record(run) for run in runs]
    first = records[0]
    for run, record in zip(runs, records, strict=True):
        if not folder.same_data(record, first):
            raise ValueError(
                f"By its {folder.RECORD}, {run} is on other data than {runs[0]}; "
                "merge runs on the same data."
            )
    pools, notes = _pools(runs, records)
    sample = stored.read_arrays(runs[0] / folder.SAMPLE, _NO_SAMPLE)
    for pool in pools.values():
        for file in pool.models:
            folder.check_model(file, needed=file is pool.models[0])
    arms, timed, models = {}, {}, {}
    flags = [note for run in runs for note in folder.notes(run)]
    for key, pool in pools.items():
        results, model = [*pool.results.values()], None
        if pool.models:
            model = compressing.with_stand_ins(folder.load_model(pool.models[0]), check=False)
            models[pool.name] = model
            timed[key] = _inference(model, list(sample.values()), runs[0] / folder.SAMPLE)
        arms[key] = rows.row(
            pool.name, pool.definition, first["metric"], results, model, timed.get(key)
        )
        flags += rows.flags(pool.name, results)
    for key, measured in timing.interleaved(timed, rounds=9, turn=0.1).items():
        arms[key] |= measured.entries("inference")
    for record in records:
        own = {name: arms[_key(each)] for name, each in record["arms"].items() if each["train"]}
        rows.link_controls(own, record["controls"])
    more = {"run": first["data"]}
    if timed:
        (inputs,), batch = next(iter(timed.values())).arguments, first["shipping"].get("batch", 1)
        more["shipped"] = shipped.measure(models, inputs, None, batch=batch, narrowed=False)
    summary = (
        f"A merge of {', '.join(run.resolve().name for run in runs)}. {first['about']} Quality is "
        "on held-out data. Times were measured anew for this report, on each arm's first seed."
    )
    return Report.of(first["title"], summary, list(arms.values()), notes, flags, **more)


def _key(definition: dict[str, Any]) -> str:
    return json.dumps(definition, sort_keys=True)


def _record(run: Path) -> dict[str, Any]:
    if not (run / folder.RECORD).exists():
        raise ValueError(f"{run} has no {folder.RECORD}; give the folder of a run, or restore it.")
    return folder.record(run)


def _inference(model: keras.Model, sample: list[np.ndarray], file: Path) -> timing.Traced:
    with stored.reading(file, _NO_SAMPLE):
        try:
            inputs = [tf.constant(array) for array in sample]
            like = keras.tree.pack_sequence_as(model.input, inputs) if inputs[1:] else inputs[0]
            traced = timing.Traced(model, like)
            traced()
        except (ValueError, LookupError, TypeError, tf.errors.InvalidArgumentError):
            arrays = [f"{array.dtype}{list(array.shape)}" for array in sample]
            raise ValueError(f"the model does not run on its arrays {arrays}") from None
    return traced


def _pools(
    runs: Sequence[Path], records: Sequence[dict[str, Any]]
) -> tuple[dict[str, _Pooled], list[str]]:
    pools: dict[str, _Pooled] = {}
    notes = []
    for number, (run, record) in enumerate(zip(runs, records, strict=True), 1):
        for name, definition in record["arms"].items():
            if not definition["train"]:
                notes.append(f"{name} of run {number} is left out, since it has no model.")
                continue
            shown = f"{name} (run {number})" if name in (p.name for p in pools.values()) else name
            pool = pools.setdefault(_key(definition), _Pooled(shown, definition))
            for seed in record["seeds"]:
                if (result := folder.result(run, name, seed)) is None:
                    file = folder.trial(run, name, seed) / folder.RESULT
                    raise ValueError(
                        f"{name} has not finished, since {file} is missing; resume that run first."
                    )
                if pool.results.setdefault(seed, result) is not result:
                    notes.append(
                        f"{pool.name}: seed {seed} is in run {number} again, and counts once."
                    )
                elif result["metric"]:
                    pool.models.append(folder.trial(run, name, seed) / folder.MODEL)
    if not pools:
        raise ValueError("These runs have no trained arm; let one train.")
    return pools, notes
