"""What a report says in words: where each gain comes from, and which loop each layer takes."""

import math
from collections.abc import Sequence

from compressproj.reporting import pareto
from compressproj.reporting.rows import Arm, Row

SLOWER = 0.995  # A speed-up below this would be shown as 0.99× or less.

_SOURCES = {"kernels": "our dense kernels", "int8": "int8", "compression": "compression"}


def findings(arms: Sequence[Arm], fronts: dict[str, list[str]]) -> list[str]:
    """Says how each arm compares with the first, and which arms are on the Pareto `fronts`."""
    first = arms[0]["name"]
    gains = [
        f"In TensorFlow, {_gain(arm['name'], first, arm['inference_gains'])}"
        for arm in arms
        if arm.get("inference_gains")
    ]
    slower = [
        f"{arm['name']} is slower than {first} in {phase}: {arm[ratio]:.2f}×."
        for arm in arms
        for phase, ratio in [("training", "train_speedup"), ("inference", "inference_speedup")]
        if (arm[ratio] or 1) < SLOWER
    ]
    best = [
        f"The Pareto front of quality against {pareto.COSTS[cost]}: {'; '.join(map(str, names))}."
        for cost, names in fronts.items()
        if len(names) > 1
    ]
    return [*gains, *slower, *best]


def dense_and_slower_layers(arm: Arm) -> list[str]:
    layers = [row for row in arm["layers"] if row["matrices"]]
    dense = [
        row["name"] if row["structure"] == "Dense()" else f"{row['name']}/{matrix['name']}"
        for row in layers
        for matrix in row["matrices"]
        if matrix["structure"] == "Dense()"
    ]
    slower = [
        f"{row['name']} ({row['inference_speedup']:.2f}×)"
        for row in layers
        if row["structure"] != "Dense()" and (row.get("inference_speedup") or 1) < SLOWER
    ]
    groups = {"Left dense": dict.fromkeys(dense), "Slower than in the baseline": slower}
    return [f"{title}: {', '.join(names)}." for title, names in groups.items() if names]


def shipped_call(shipped: Row) -> str:
    """Says what a timed call of the shipped files is."""
    if not shipped["files"]:
        return ""
    call = "one frame of a stream" if shipped["streams"] else "whole inputs"
    against = next(f["name"] for f in shipped["files"] if math.isclose(f["shipped_speedup"], 1))
    return (
        f"A call is {call}, at a batch of {shipped['batch']:,}, on one thread. A file runs in "
        f"compressproj's runtime unless it names another. Gains are against {against}."
    )


def shipped_gains(shipped: Row) -> list[str]:
    files = shipped["files"]
    stock = [f for f in files if (f["role"], f["precision"]) == ("stock", "float32")] or files[:1]
    fastest: Row = min(stock, key=lambda file: file["shipped_ms"], default={})
    gains = [_gain(f["name"], fastest["name"], f["gains"]) for f in files if "gains" in f]
    return [*gains, *shipped["notes"]]


def _gain(name: str, against: str, gains: Row) -> str:
    factors = {source: gains[key] for key, source in _SOURCES.items() if gains.get(key)}
    parts = ", ".join(f"{factor:.2f}× from {source}" for source, factor in factors.items())
    return f"{name} is {math.prod(factors.values()):.2f}× as fast as {against}: {parts}."


def loops(arm: Arm) -> list[str]:
    """Names each recurrent layer once, together with those that have the same answer."""
    layers: dict[str | None, list[str]] = {}
    for row in arm["layers"]:
        if row.get("native_loop") is not None:  # An older report lacks the key.
            layers.setdefault(row["native_loop_reason"], []).append(str(row["name"]))
    return [
        f"Not in the native loop: {', '.join(names)}. {reason}"
        if reason
        else f"In the native loop: {', '.join(names)}."
        for reason, names in layers.items()
    ]


def loops_of_all(arms: Sequence[Arm]) -> list[str]:
    """With several arms, each sentence begins with the arms for which it holds."""
    holders: dict[str, list[str]] = {}
    for arm in arms:
        for sentence in loops(arm):
            holders.setdefault(sentence, []).append(str(arm["name"]))
    return [
        f"{'; '.join(names)}: {sentence}" if len(arms) > 1 else sentence
        for sentence, names in holders.items()
    ]
