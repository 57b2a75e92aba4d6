"""`narrow`: a copy of a model with fewer units."""

import warnings
from collections.abc import Mapping
from typing import Any, TypeVar

from keras.layers import Layer

from compressproj.converting import plans
from compressproj.converting.calibration.survey import Survey, calibrate
from compressproj.converting.calibration.twin import Twin, places
from compressproj.converting.narrowing import constants, resizing, slicing
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.narrower import Narrower
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core.theta import Arrays
from compressproj.core.values import fraction, whole_number
from compressproj.models import copying, equivalence, tree
from compressproj.models.batches import Batches
from compressproj.structures import Dense, Structure

Share = TypeVar("Share")


def narrow(
    model: Layer,
    share: float | Mapping[str, float],
    *,
    sample: Any = None,
    multiple: int | None = None,
) -> Layer:
    """Returns a copy of a model with fewer units in its hidden layers.

    Units are removed from LSTM, GRU, SimpleRNN, Dense and Conv1D layers, and from the cells of an
    `RNN`, together with all the weights that read them. The model's inputs and outputs, and the
    layers' names and classes, stay as they are. A warning names the hidden layers that must keep
    their width. A compressed matrix is frozen, and keeps all the weights of the units that stay.

    Args:
        model: A built Keras 3 model or layer, which does not change.
        share: The share of each layer's units to remove, in `[0, 1)`. It may also be a dict from
            globs of layers to shares, in which the first match wins. An embedding is narrowed only
            if a glob matches it.
        sample: Typical inputs, as arrays or as a dataset that ends. With a sample, the units
            removed are those that the others can best stand in for, and the remaining weights are
            refitted. Without one, they are those that read nothing, and then those with the
            smallest outgoing weights. A model that does not declare its inputs needs a sample.
        multiple: Each new width is rounded to the nearest multiple of this number. The default is
            16 for widths from 64 up, 8 for widths from 16 up, and 1 below that.

    Returns:
        The narrower copy, uncompiled.

    Raises:
        ValueError: If a share is outside `[0, 1)`, a glob matches nothing, or layers that must have
            the same units are given different shares. Also if the model cannot be traced, none of
            its layers can be narrowed, or the dict names a layer that cannot. Without a sample,
            also if units were emptied that a normalisation still reads.

    Examples:
        >>> hidden = keras.layers.Dense(32, "relu", name="hidden")
        >>> model = keras.Sequential([keras.Input((8,)), hidden, keras.layers.Dense(4)])
        >>> narrower = cp.narrow(model, 0.25)
        >>> narrower.get_layer("hidden").units, narrower.output_shape
        (24, (None, 4))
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
    widths = {group: width for group, width in widths.items() if width < group.width}
    survey = (
        Survey.of(Twin(model), batches) if batches and widths else constants.survey(units, widths)
    )
    narrower = Narrower(units, survey, batches or ())
    for group, path in units.normalised.items():
        if not batches and group in widths and not narrower.ranking(group).errors[1]:
            raise ValueError(
                f"{group.owners[0]} has units without outgoing weights, but {path} normalises the "
                "others by them, so removing them changes the outputs. Give a sample, on which the "
                "next layers are then refitted, or a dict of shares without that layer."
            )
    narrowed = narrower.narrowed(widths)
    equivalence.check_runs(model, narrowed, first, "narrow")
    return _compressed_as_before(narrowed, narrower, widths, batches)


def _compressed_as_before(
    narrowed: Layer, narrower: Narrower, widths: Mapping[Group, int], batches: Batches | None
) -> Layer:
    """Narrowing leaves dense the matrices that it changes. This gives back their structures."""
    dense, unpruned, notes = places(narrowed), {}, []
    changes: dict[Layer, dict[str, tuple[Structure, Arrays]]] = {}
    for name, held, (rows, columns) in narrower.slices(widths):
        if held.structure == Dense():
            continue
        (layer, matrix), old = dense[name], held.frozen()
        new = slicing.sliced(old, rows, columns, layer.matrices[matrix].shape)
        changes.setdefault(layer, {})[matrix] = new.structure, dict(new.theta)
        unpruned[name] = new.dense() != 0
        if type(new.structure) is not type(old.structure):
            notes.append(
                f"- {name} becomes {new.structure}, since {old.structure} cannot hold what is left "
                "of it; narrow first, and compress afterwards."
            )
    if not changes:
        return narrowed
    if notes:
        warnings.warn("\n".join(["narrow:", *notes]), stacklevel=3)
    small = copying.replaced(
        narrowed, {id(lr): lr.restructured(own) for lr, own in changes.items()}
    )
    if batches:
        calibrate(small, Survey.of(Twin(narrowed), batches, unpruned), batches, unpruned, unpruned)
    return small


def rounded(width: int, share: float, multiple: int | None = None) -> int:
    """The width that is left. Rounding never gives back all the units that were to go."""
    wanted = width * (1 - share)
    step = multiple or (16 if wanted >= 64 else 8 if wanted >= 16 else 1)
    steps = min(int(wanted / step + 0.5), (width - 1) // step)
    return min(max(steps, 1) * step, width)


def by_group(model: Layer, units: Units, share: Share | Mapping[str, Share]) -> dict[Group, Share]:
    """The share of each group that can lose units. Warns of those that cannot, or raises."""
    tables = {path for path, layer in tree.walk(model) if resizing.is_table(layer)}
    hidden = units.hidden
    if isinstance(share, Mapping):
        asked = _by_layer(model, share)
    else:
        asked = {p: share for group in units.groups for p in group.owners if p not in tables}
        asked |= {p: share for p in hidden if p not in tables}
    owned = {path: group for group in units.groups for path in group.owners}
    shares: dict[Group, Share] = {}
    refused = {}
    for path, own in asked.items():
        group = owned.get(path)
        if group is None or group.obstacle:
            refused[path] = group.obstacle if group else "narrow cannot resize such a layer"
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
    if notes := [f"- {p} keeps its width: {why}." for p, why in refused.items() if p in hidden]:
        warnings.warn("\n".join(["narrow:", *notes]), stacklevel=3)
    return shares


def _by_layer(model: Layer, shares: Mapping[str, Share]) -> dict[str, Share]:
    asked: dict[str, Share] = {}
    for glob, share in shares.items():
        for name in plans.resolve(model, {glob: Dense()}):
            asked.setdefault(name.rpartition("/")[0], share)
    return asked
