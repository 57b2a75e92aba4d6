"""One report of several runs on the same data. Arms of equal definition pool their seeds."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.reporting import timing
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
    """Inference is timed anew, here, since the runs may be from different machines."""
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
    for pool in pools:
        for file in pool.models:
            folder.check_model(file, needed=file is pool.models[0])
    arms, timed = [], {}
    for index, pool in enumerate(pools):
        model = folder.load_model(pool.models[0]) if pool.models else None
        results = [*pool.results.values()]
        if model is not None:
            timed[index] = _inference(model, list(sample.values()), runs[0] / folder.SAMPLE)
        arms.append(
            rows.row(pool.name, pool.definition, first["metric"], results, model, timed.get(index))
        )
        notes += rows.notes(pool.name, results)
    for index, measured in timing.interleaved(timed, rounds=9, turn=0.1).items():
        arms[index] |= measured.entries("inference")
    summary = (
        f"A merge of {', '.join(run.resolve().name for run in runs)}. {first['about']} "
        f"{rows.about_quality(first['metric'], any(len(pool.results) > 1 for pool in pools))} "
        "Times are of the frozen models on one batch, and were measured anew for this report."
    )
    return Report.of(first["title"], summary, arms, notes, run=first["data"])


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
) -> tuple[list[_Pooled], list[str]]:
    pools: dict[str, _Pooled] = {}
    notes = [note for run in runs for note in folder.notes(run)]
    for number, (run, record) in enumerate(zip(runs, records, strict=True), 1):
        for name, definition in record["arms"].items():
            if not definition["train"]:
                notes.append(f"{name} of run {number} is left out, since it has no model.")
                continue
            shown = f"{name} (run {number})" if name in (p.name for p in pools.values()) else name
            pool = pools.setdefault(
                json.dumps(definition, sort_keys=True), _Pooled(shown, definition)
            )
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
    return list(pools.values()), notes
