"""Which recurrent layers take the native loop, and why the others do not."""

from collections.abc import Mapping, Sequence

from compressproj.layers import StructuredLayer
from compressproj.reporting.rows import Arm, Row
from compressproj.structures.matrices import Held


def entries(matrices: Mapping[str, Held]) -> Row:
    """The keys of a layer's row. The layer that holds `matrices` answers for itself."""
    layer = next((held.source for held in matrices.values()), None)
    choice = layer.loop_choice() if isinstance(layer, StructuredLayer) else None
    native, reason = choice or (None, None)
    return {"native_loop": native, "native_loop_reason": reason}


def sentences(arm: Arm) -> list[str]:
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


def of_all(arms: Sequence[Arm]) -> list[str]:
    """The sentences of all arms. Where there are several, each begins with those it holds for."""
    holders: dict[str, list[str]] = {}
    for arm in arms:
        for sentence in sentences(arm):
            holders.setdefault(sentence, []).append(str(arm["name"]))
    return [
        f"{'; '.join(names)}: {sentence}" if len(arms) > 1 else sentence
        for sentence, names in holders.items()
    ]
