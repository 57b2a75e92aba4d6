"""The arms that no other beats in both quality and cost."""

from collections.abc import Sequence

from compressproj.reporting.rows import Arm

COSTS = {"stored_bytes": "size", "inference_ms": "latency"}


def split(arm: Arm) -> str:
    """The split of the data whose quality is shown."""
    return "valid" if (arm["metric"] or {}).get("test") is None else "test"


def quality(arm: Arm) -> float | None:
    return (arm["metric"] or {}).get(split(arm))


def front(arms: Sequence[Arm], cost: str) -> list[Arm]:
    """The front, by rising cost. It is empty unless the metric says which way is better."""
    points = []  # each as its cost, how bad its quality is, and its index
    for index, arm in enumerate(arms):
        higher, value = (arm["metric"] or {}).get("higher_is_better"), quality(arm)
        if higher is not None and value is not None and arm.get(cost) is not None:
            points.append((arm[cost], -value if higher else value, index))
    kept: list[tuple[float, float, int]] = []
    for point in sorted(points):
        if not kept or point[1] < kept[-1][1] or point[:2] == kept[-1][:2]:  # A tie stays too.
            kept.append(point)
    return [arms[index] for _, _, index in kept]
