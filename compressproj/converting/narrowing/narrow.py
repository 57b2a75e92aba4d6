"""`narrow`: a copy of a model with fewer units."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
from keras.layers import Layer

from compressproj.converting import plans
from compressproj.converting.calibration.moments import Moments
from compressproj.converting.calibration.survey import Survey
from compressproj.converting.calibration.twin import Twin
from compressproj.converting.narrowing import resized_layers, structure_slices
from compressproj.converting.narrowing.groups import Group
from compressproj.converting.narrowing.narrow_copy import Narrower
from compressproj.converting.narrowing.unit_dependencies import Units
from compressproj.core.checks import fraction, whole_number
from compressproj.models import equivalence, tree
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
    """Returns a copy of a model with fewer units in its hidden layers.

    Units are removed from LSTM, GRU, SimpleRNN, Dense, EinsumDense and Conv layers, and from the
    cells of an `RNN`, together with all the weights that read them. The units of attention are its
    heads. The model's inputs and outputs, and the layers' names and classes, stay as they are. A
    warning names the hidden layers that must keep their width. A compressed matrix is frozen, and
    keeps all the weights of the units that stay.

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
            16 for widths from 64 up, 8 for widths from 16 up, and 1 below that. It does not
            apply to heads.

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
    shares = shares_by_group(model, units, share)
    widths = {g: remaining_width(g, own, multiple) for g, own in shares.items() if own}
    widths = {group: width for group, width in widths.items() if width < group.width}
    survey: Survey | None
    if batches and widths:
        survey = Survey.of(Twin(model), batches)
    else:
        survey = _survey_of_constant_units(units, widths)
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
    return structure_slices.compressed_as_before(narrowed, narrower, widths, batches)


def _survey_of_constant_units(units: Units, groups: Iterable[Group]) -> Survey | None:
    """Without a sample, finds the units that read nothing, as pruning leaves them, or gives None.

    Their values do not depend on the model's inputs, so any made-up batch shows them. The survey
    takes all other inputs of a matrix to vary alike.
    """
    constant = {g: _reads_nothing(units, g) for g in groups if g not in units.normalised}
    if not any(flags.any() for flags in constant.values()):
        return None
    if (answer := equivalence.Answer.of(units.graph.model)) is None:
        return None
    twin, readers = Twin(units.graph.model), units.readers
    moments = twin.moments([answer.inputs], [name for name in readers if name in twin.places])
    for name, seen in moments.items():
        varies = np.ones(seen.inputs, bool)
        for group, flags in constant.items():
            varies[readers[name].rows_of(group)[flags]] = False
        moments[name] = Moments.assumed(seen.mean * ~varies, varies)
    return Survey(twin, moments, {n: np.ones(twin.places[n].dense().shape[1]) for n in moments})


def _reads_nothing(units: Units, group: Group) -> np.ndarray:
    """For each unit of the group, whether all its incoming weights are zero."""
    reading = [
        held.dense().reshape(-1, makes.width)[:, makes.members].any((0, 2))
        for _, layer, _, _, makes in units.dependents.values()
        if makes and makes.root is group
        for held in tree.matrices(layer).values()
    ]
    return ~np.logical_or.reduce(reading)


def remaining_width(group: Group, share: float, multiple: int | None = None) -> int:
    """The rounded width once `share` of the units is removed. Rounding never keeps them all."""
    width, wanted = group.width, group.width * (1 - share)
    step = 1 if group.is_heads else multiple or (16 if wanted >= 64 else 8 if wanted >= 16 else 1)
    steps = min(int(wanted / step + 0.5), (width - 1) // step)
    return min(max(steps, 1) * step, width)


def shares_by_group(
    model: Layer, units: Units, share: Share | Mapping[str, Share]
) -> dict[Group, Share]:
    """The share of each group that can lose units. Warns of those that cannot, or raises."""
    embeddings = {path for path, layer in tree.walk(model) if resized_layers.is_embedding(layer)}
    hidden = units.hidden
    if isinstance(share, Mapping):
        asked = _by_layer(model, share, units.parts)
    else:
        paths = [path for group in units.groups for path in group.owners] + hidden
        asked = {path: share for path in paths if path not in embeddings | units.parts.keys()}
    owned = {path: group for group in units.groups for path in group.owners}
    shares: dict[Group, Share] = {}
    refused = {}
    for path, own in asked.items():
        group = owned.get(path)
        if group is None or group.obstacle:
            unknown = units.untraced.get(path, "narrow cannot resize such a layer")
            refused[path] = group.obstacle if group else unknown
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


def _by_layer(
    model: Layer, shares: Mapping[str, Share], parts: Mapping[str, str]
) -> dict[str, Share]:
    """The share of each layer that a glob matches. One of the `parts` stands for its layer."""
    asked: dict[str, Share] = {}
    for glob, share in shares.items():
        for name in plans.resolve(model, {glob: Dense()}):
            path = name.rpartition("/")[0]
            asked.setdefault(parts.get(path, path), share)
    return asked
