"""Renders the contents of `bench.json`, which `suite.py` gathers, as tables."""

from compressproj.reporting import machine, tables
from compressproj.reporting.rows import Row
from compressproj.reporting.tables import Table, figure

_CALLS_FOR_P99 = 500


def text(case: Row) -> str:
    lines = [f"{case['name']}: {case['title']}", _table(case).text(), *_absent(case)]
    return "\n".join(lines) + "\n"


def markdown(results: Row) -> str:
    parts = ["# Benchmarks", machine.sentence(results["machine"])]
    for case in results["cases"]:
        parts += [f"## {case['name']}", case["title"], _table(case).markdown(), *_absent(case)]
    return "\n\n".join(parts) + "\n"


def _table(case: Row) -> Table:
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


def _absent(case: Row) -> list[str]:
    return [f"{name} did not run: {reason}." for name, reason in case["absent"].items()]
