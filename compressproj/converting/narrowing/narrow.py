"""`narrow`: a copy of a model with fewer units."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from keras.layers import Layer

from compressproj.converting import compressing, plans
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin
from compressproj.converting.narrowing import resizing
from compressproj.converting.narrowing.following import Units
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.narrower import Narrower
from compressproj.core.values import fraction, whole_number
from compressproj.models import checking, tree
from compressproj.models.batches import Batches
from compressproj.structures import Dense

Share = TypeVar("Share")


def narrow(
    model: Layer,
    share: float | Mapping[str, float],
    *,
    sample: Any = None,
    multiple: int | None = None,
) -> Layer:
    """An uncompiled copy with that `share` of the units removed, and all that read them.

    The units are those of LSTM, GRU, SimpleRNN, Dense and Conv1D layers. A dict maps globs of
    layers to shares; the first match wins, and only a glob narrows an embedding. The inputs, the
    outputs, the layers' names and their classes stay as they are.

    With a `sample` of inputs, the units go that the others can best stand in for, and what is left
    is refitted. Without one, those with the smallest outgoing weights go.

    A width is rounded to the nearest `multiple`. By default that is 16 from 64 units up, 8 from 16
    up, and else 1. A warning names the hidden layers that must keep their width.
    """
    tree.check_model(model)
    for each in share.values() if isinstance(share, Mapping) else [share]:
        fraction("share", each)
    multiple = None if multiple is None else whole_number("multiple", multiple)
    batches = None if sample is None else Batches(model, sample)
    first = batches and batches.first()
    units = Units(model, first)
    shares = by_group(model, units, share)
    widths = {g: rounded(g.width, own, multiple) for g, own in shares.items() if own}
    survey = Survey.of(Twin(model), batches) if batches and widths else None
    narrower = Narrower(units, survey, batches or ())
    narrowed = narrower.narrowed(widths)
    checking.check_runs(model, narrowed, first, "narrow")
    structures = {
        f"{use.path}/{name}": held.frozen().structure
        for use in narrower.touched(g for g, width in widths.items() if width < g.width)
        for name, held in tree.matrices(use.layer).items()
        if held.structure != Dense()
    }
    return compressing.compress(narrowed, structures, sample=sample) if structures else narrowed


def rounded(width: int, share: float, multiple: int | None = None) -> int:
    """The width that is left. Rounding never gives back all the units that were to go."""
    wanted = width * (1 - share)
    step = multiple or (16 if wanted >= 64 else 8 if wanted >= 16 else 1)
    steps = min(int(wanted / step + 0.5), (width - 1) // step)
    return min(max(steps, 1) * step, width)


def by_group(model: Layer, units: Units, share: Share | Mapping[str, Share]) -> dict[Group, Share]:
    """The share of each group that can lose units. Warns of those that cannot, or raises."""
    tables = {use.path for use in units.uses.values() if resizing.is_table(use.layer)}
    if isinstance(share, Mapping):
        asked = _by_layer(model, share)
    else:
        asked = {p: share for group in units.groups for p in group.owners if p not in tables}
    owned = {path: group for group in units.groups for path in group.owners}
    shares: dict[Group, Share] = {}
    refused = {}
    for path, own in asked.items():
        group = owned.get(path)
        if group is None or group.obstacle:
            refused[path] = group.obstacle if group else "it has no units that can be removed"
        elif shares.setdefault(group, own) != own:
            raise ValueError(
                f"{' and '.join(group.owners)} share their units, but are given {shares[group]} "
                f"and {own}; give them one share."
            )
    named = [path for path in refused if isinstance(share, Mapping) and path in share]
    if named or not shares:
        causes = [f"{path}: {refused[path]}" for path in named or refused]
        raise ValueError(
            f"Cannot narrow {'; '.join(causes) or f'{model.name}: it has no hidden units'}. "
            "Choose other layers, or use cp.compress."
        )
    notes = [
        f"- {p} keeps its width: {why}."
        for p, why in refused.items()
        if "outputs of" not in str(why)
    ]
    if notes:
        warnings.warn("\n".join(["narrow:", *notes]), stacklevel=3)
    return shares


def _by_layer(model: Layer, shares: Mapping[str, Share]) -> dict[str, Share]:
    asked: dict[str, Share] = {}
    for glob, share in shares.items():
        for name in plans.resolve(model, {glob: Dense()}):
            asked.setdefault(name.rpartition("/")[0], share)
    return asked
