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
    points = [
        (arm[cost], arm["metric"][split(arm)] * (-1 if higher else 1), index)
        for index, arm in enumerate(arms)
        if (higher := (arm["metric"] or {}).get("higher_is_better")) is not None
        and None not in (arm.get(cost), quality(arm))
    ]
    kept: list[tuple[float, float, int]] = []
    for point in sorted(points):
        if not kept or point[1] < kept[-1][1] or point[:2] == kept[-1][:2]:
            kept.append(point)
    return [arms[index] for _, _, index in kept]
