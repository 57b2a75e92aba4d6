"""Runs the benchmarks: checks each contender's result, then lets them take turns."""

import contextlib
import fnmatch
import functools
import gc
import importlib.metadata
import importlib.util
import os
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from compressproj_timing import take_rounds

from compressproj.core.values import suggestion
from compressproj.reporting import machine, timing

from .cases import all_cases
from .contenders import Case, Contender, normal
from .results import MeasuredCase, MeasuredSuite
from .worker import Local, Remote

FORMAT = 1
_YARDSTICK, _SQUARE = "square matmul", 2048  # A product of this size gives the machine's rate.
_PAUSE = 0.02  # In these seconds between turns, the last contender's threads stop spinning.


def run(
    globs: Sequence[str],
    rounds: int,
    show: Callable[[MeasuredCase], None],
    done: Mapping[str, MeasuredCase] | None = None,
) -> MeasuredSuite:
    """`done` holds, by name, the cases that have been measured before."""
    cases = all_cases()
    for glob in globs:
        if not fnmatch.filter(cases, glob):
            raise ValueError(f"--case {glob!r} matches no case; {suggestion(glob, cases)}")
    chosen = [c for n, c in cases.items() if any(fnmatch.fnmatch(n, g) for g in globs or ["*"])]
    facts = machine.describe()
    if importlib.util.find_spec("torch"):
        facts["torch"] = importlib.metadata.version("torch")
    print(f"{machine.sentence(facts)}\n")
    results = []
    for case in chosen:
        results.append(done[case.name] if done and case.name in done else measure(case, rounds))
        show(results[-1])
    return {"format": FORMAT, "machine": facts, "rounds": rounds, "cases": results}


def measure(case: Case, rounds: int) -> MeasuredCase:
    absent = {c.name: reason for c in case.contenders if (reason := _absence(c))}
    present = [contender for contender in case.contenders if contender.name not in absent]
    rows: list[dict[str, Any]] = []
    with contextlib.ExitStack() as stack:
        players: list[Local | Remote] = []
        for contender in present:
            process = contender.process
            players.append(Remote(case, contender, process) if process else Local(contender))
            stack.callback(players[-1].close)
        for contender, player in zip(present, players, strict=True):
            rows.append({"name": contender.name, "baseline": contender.baseline} | player.prepare())
            if not rows[-1]["error"] <= contender.tolerance:
                raise ValueError(
                    f"{contender.name} is off by {rows[-1]['error']:.1e} in {case.name}, "
                    "so its time would mean nothing; please report this."
                )
        squares = (tf.constant(normal(seed, _SQUARE, _SQUARE)) for seed in (0, 1))
        matmul = timing.Traced(tf.matmul, *squares)
        turns = {_YARDSTICK: functools.partial(timing.take_turn, matmul, 0.15)}
        for contender, player in zip(present, players, strict=True):
            turns[contender.name] = functools.partial(_paused_turn, player, case.turn)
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


def _paused_turn(player: Local | Remote, turn: float) -> list[float]:
    time.sleep(_PAUSE)
    return player.take_turn(turn)


def _absence(contender: Contender) -> str | None:
    process = contender.process
    if contender.needs and importlib.util.find_spec(contender.needs) is None:
        return f"it needs the package {contender.needs}"
    if process and process.python and process.python not in os.environ:
        return f"{process.python} must name a Python that has it"
    if process and process.pinned and not hasattr(os, "sched_setaffinity"):
        return "this system cannot pin a process"
    return None
