"""One report of several runs on the same data. Arms of equal definition pool their seeds."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting import timing
from compressproj.reporting.report import Report

from . import folder, rows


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
        if (record["data"]["sha256"], record["metric"]) != (
            first["data"]["sha256"],
            first["metric"],
        ):
            raise ValueError(f"{run} is on other data than {runs[0]}; merge runs on the same data.")
    pools, notes = _pools(runs, records)
    with np.load(runs[0] / folder.SAMPLE) as stored:
        sample = [tf.constant(array) for array in stored.values()]
    arms, timed = [], {}
    for index, pool in enumerate(pools):
        model, results = cp.load(pool.models[0]) if pool.models else None, [*pool.results.values()]
        if model is not None:
            like = (
                keras.tree.pack_sequence_as(model.input, sample) if len(sample) > 1 else sample[0]
            )
            timed[index] = timing.Traced(model, like)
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
    if not (run / folder.RECORD).is_file() or not (run / folder.SAMPLE).is_file():
        raise ValueError(f"{run} holds no finished run with its models; run or resume it first.")
    return folder.record(run)


def _pools(runs: Sequence[Path], records: Sequence[Any]) -> tuple[list[_Pooled], list[str]]:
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
                    raise ValueError(f"{name} has not finished in {run}; resume that run first.")
                if pool.results.setdefault(seed, result) is not result:
                    notes.append(
                        f"{pool.name}: seed {seed} is in run {number} again, and counts once."
                    )
                elif result["metric"]:
                    pool.models.append(folder.trial(run, name, seed) / folder.MODEL)
    if not pools:
        raise ValueError("These runs have no trained arm; let one train.")
    return list(pools.values()), notes
