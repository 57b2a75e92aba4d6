"""The arms that no other beats in both quality and cost."""

from collections.abc import Sequence

from compressproj.reporting import timing
from compressproj.reporting.rows import Arm


def split(arm: Arm) -> str:
    """The split of the data that ranks an arm. Version 0.2 scored a run's files by test alone."""
    return "test" if (arm["metric"] or {}).get("valid") is None else "valid"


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
            while (
                kept
                and kept[-1][1] > point[1]
                and _as_fast(arms[kept[-1][2]], arms[point[2]], cost)
            ):
                kept.pop()
            kept.append(point)
    return [arms[index] for _, _, index in kept]


def _as_fast(one: Arm, other: Arm, cost: str) -> bool:
    """Whether `cost` is a time, in which the two arms differ by noise alone."""
    return cost.endswith("_ms") and timing.gain(one, other, cost.removesuffix("_ms")) == 1
