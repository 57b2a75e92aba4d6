"""A benchmark's results as tables."""

from typing import Any, TypedDict

from compressproj.reporting import machine, tables
from compressproj.reporting.tables import Table, figure

_CALLS_FOR_P99 = 500


class MeasuredCase(TypedDict):
    """One case, as `bench.json` holds it."""

    name: str
    title: str
    against: str | None  # This is the name of the fastest baseline.
    matmul_gflops: float
    contenders: list[dict[str, Any]]
    absent: dict[str, str]  # This gives the reason for each contender that did not run.


class MeasuredSuite(TypedDict):
    """The contents of `bench.json`."""

    format: int
    machine: dict[str, Any]
    rounds: int
    cases: list[MeasuredCase]


def text(case: MeasuredCase) -> str:
    lines = [f"{case['name']}: {case['title']}", _table(case).text(), *_absent(case)]
    return "\n".join(lines) + "\n"


def markdown(results: MeasuredSuite) -> str:
    parts = ["# Benchmarks", machine.sentence(results["machine"])]
    for case in results["cases"]:
        parts += [f"## {case['name']}", case["title"], _table(case).markdown(), *_absent(case)]
    return "\n\n".join(parts) + "\n"


def _table(case: MeasuredCase) -> Table:
    enough = all(row["calls"] >= _CALLS_FOR_P99 for row in case["contenders"])
    columns = {
        "contender": figure("name", "{}"),
        "median ms": tables.timed("call"),
        "99th percentile": lambda row: tables.digits(row["p99_ms"]) if enough else "",
        f"against {case['against']}": figure("speedup", "{:.2f}×"),
        f"of {case['matmul_gflops']:.0f} GFLOP/s": figure("matmul_share", "{:.0%}"),
        "peak MB": figure("peak_megabytes", "{:,.0f}"),
    }
    return Table.of(case["contenders"], columns)


def _absent(case: MeasuredCase) -> list[str]:
    return [f"{name} did not run: {reason}." for name, reason in case["absent"].items()]
