"""Says in a table and in sentences how fast the exported files are, and why."""

import math
from collections.abc import Sequence

from compressproj.reporting import tables
from compressproj.reporting.rows import Arm, Row
from compressproj.reporting.tables import Table, figure

_SOURCES = {"kernels": "our dense kernels", "int8": "int8", "compression": "compression"}


def table(shipped: Row) -> Table:
    files = shipped["files"]
    columns = {
        "shipped file": figure("name", "{}"),
        **tables.qualities(files),
        "size": lambda file: tables.size({"stored_bytes": file["shipped_bytes"]}),
        "µs a call": tables.timed("shipped", 1000),
        "gain": figure("shipped_speedup", "{:.2f}×"),
    }
    return Table.of(files, columns)


def about(shipped: Row) -> str:
    """What was timed."""
    if not shipped["files"]:
        return ""
    call = "one frame of a stream" if shipped["streams"] else "whole inputs"
    against = next(f["name"] for f in shipped["files"] if math.isclose(f["shipped_speedup"], 1))
    return (
        f"A call is {call}, at a batch of {shipped['batch']:,}, on one thread. A file runs in "
        f"compressproj's runtime unless it names another. Gains are against {against}."
    )


def sentences(shipped: Row) -> list[str]:
    files = shipped["files"]
    stock = [f for f in files if (f["role"], f["precision"]) == ("stock", "float32")] or files[:1]
    fastest: Row = min(stock, key=lambda file: file["shipped_ms"], default={})
    split = [_split(f["name"], fastest["name"], f["gains"]) for f in files if "gains" in f]
    return [*split, *shipped["notes"]]


def in_tensorflow(arms: Sequence[Arm]) -> list[str]:
    return [
        "In TensorFlow, " + _split(arm["name"], arms[0]["name"], arm["inference_gains"])
        for arm in arms
        if arm.get("inference_gains")
    ]


def _split(name: str, against: str, gains: Row) -> str:
    factors = {source: gains[key] for key, source in _SOURCES.items() if gains.get(key)}
    parts = ", ".join(f"{factor:.2f}× from {source}" for source, factor in factors.items())
    return f"{name} is {math.prod(factors.values()):.2f}× as fast as {against}: {parts}."
