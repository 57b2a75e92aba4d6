"""Runs the benchmarks: checks each contender's result, then lets them take turns."""

import contextlib
import fnmatch
import functools
import gc
import importlib.metadata
import importlib.util
import json
import os
import time
from collections.abc import Sequence
from pathlib import Path

import tensorflow as tf
from compressproj_timing import take_rounds

from compressproj.core import files
from compressproj.core.checks import suggestion
from compressproj.reporting import machine, timing
from compressproj.reporting.rows import Row

from .. import outputs, stopping
from ..study import stored
from . import results
from .cases import all_cases
from .contenders import Case, Contender, Job, normal
from .worker import Remote

FORMAT = 1
_YARDSTICK, _SQUARE = "square matmul", 2048  # A product of this size gives the machine's rate.
_PAUSE = 0.02  # In these seconds between turns, the last contender's threads stop spinning.


def run(globs: Sequence[str], rounds: int, out: Path | None) -> None:
    """Measures and prints the cases. With a folder `out`, an interrupted command goes on."""
    cases = all_cases()
    for glob in globs:
        if not fnmatch.filter(cases, glob):
            raise ValueError(f"--case {glob!r} matches no case; {suggestion(glob, cases)}")
    chosen = [c for n, c in cases.items() if any(fnmatch.fnmatch(n, g) for g in globs or ["*"])]
    facts = machine.describe()
    if importlib.util.find_spec("torch"):
        facts["torch"] = importlib.metadata.version("torch")
    print(f"{machine.sentence(facts)}\n")
    mark = outputs.unfinished(out, "bench") if out else None
    setting = {"machine": machine.describe(), "rounds": rounds}
    done = _measured_before(mark, setting) if mark and mark.exists() else {}
    for case in chosen:
        if case.name not in done:
            done[case.name] = measure(case, rounds)
        if mark:
            files.write_text(mark, json.dumps({"setting": setting, "cases": done}))
        print(results.text(done[case.name]), flush=True)
    if out and mark:
        measured = [done[case.name] for case in chosen]
        whole = {"format": FORMAT, "machine": facts, "rounds": rounds, "cases": measured}
        files.write_text(out / "bench.json", json.dumps(whole, indent=1) + "\n")
        files.write_text(out / "bench.md", results.markdown(whole))
        stopping.let_finish()
        mark.unlink(missing_ok=True)


def _measured_before(mark: Path, setting: Row) -> dict[str, Row]:
    """Returns the cases of an interrupted command, if it had the same machine and rounds."""
    with stored.reading(mark, "remove it to measure all cases again"):
        earlier = json.loads(mark.read_bytes())
        return dict(earlier["cases"]) if earlier["setting"] == setting else {}


def measure(case: Case, rounds: int) -> Row:
    """Returns the case as `bench.json` holds it. Ratios are `against` the fastest baseline."""
    absent = {c.name: reason for c in case.contenders if (reason := _absence(c))}
    present = [contender for contender in case.contenders if contender.name not in absent]
    matmul = timing.Traced(tf.matmul, *(tf.constant(normal(n, _SQUARE, _SQUARE)) for n in (0, 1)))
    turns = {_YARDSTICK: functools.partial(timing.take_turn, matmul, 0.15)}
    rows: list[Row] = []
    with contextlib.ExitStack() as stack:
        jobs: list[Job | Remote] = []
        for contender in present:
            if contender.process:
                remote = Remote(case.name, contender.name, contender.process)
                jobs.append(stack.enter_context(contextlib.closing(remote)))
            else:
                jobs.append(contender.make())
        for contender, job in zip(present, jobs, strict=True):
            rows.append({"name": contender.name, "baseline": contender.baseline} | job.prepare())
            if not rows[-1]["error"] <= contender.tolerance:
                raise ValueError(
                    f"{contender.name} is off by {rows[-1]['error']:.1e} in {case.name}, "
                    "so its time would mean nothing; please report this."
                )
            turns[contender.name] = functools.partial(_paused_turn, job, case.turn)
        gc.collect()
        seconds = take_rounds(turns, rounds)
    gflops = 2 * _SQUARE**3 / timing.Timing.of(seconds[_YARDSTICK]).median / 1e6
    for row in rows:
        measured = timing.Timing.of(seconds[row["name"]])
        row |= measured.entries("call") | {"p99_ms": measured.p99, "calls": measured.calls}
        row["matmul_share"] = 2 * row["multiply_adds"] / measured.median / 1e6 / gflops
    best = min((row for row in rows if row["baseline"]), key=lambda r: r["call_ms"], default=None)
    for row in rows:
        row["speedup"] = best["call_ms"] / row["call_ms"] if best else None
    return {
        "name": case.name,
        "title": case.title,
        "against": best["name"] if best else None,
        "matmul_gflops": gflops,
        "contenders": rows,
        "absent": absent,
    }


def _paused_turn(job: Job | Remote, turn: float) -> list[float]:
    time.sleep(_PAUSE)
    return job.take_turn(turn)


def _absence(contender: Contender) -> str | None:
    process = contender.process
    if contender.needs and importlib.util.find_spec(contender.needs) is None:
        return f"it needs the package {contender.needs}"
    if process and process.python and process.python not in os.environ:
        return f"{process.python} must name a Python that has it"
    if contender.npm_project and contender.npm_project not in os.environ:
        return f"{contender.npm_project} must name a folder where npm has installed it"
    if process and process.pinned and not hasattr(os, "sched_setaffinity"):
        return "this system cannot pin a process"
    return None
