"""Flags a model whose pruning did not do what was meant: a sentence for each kind of trouble."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
from keras.layers import Layer

from compressproj.layers import StructuredLayer
from compressproj.models import tree
from compressproj.pruning import misses
from compressproj.pruning.misses import Miss
from compressproj.reporting import figures
from compressproj.structures.base import Pruning
from compressproj.structures.compact import Compact
from compressproj.structures.dense import Dense
from compressproj.structures.matrices import Held
from compressproj.training import shortfalls

_EMPTY = "Pruning left no weights in {}; give each a lower sparsity of its own, or smaller blocks."
_ZEROS = "All the weights are zero in {}; prune less, or weaken the regularizer or constraint."
_GATES = (
    "A whole gate has no weights left in {}; give each gate its own sparsity (Pruned takes a "
    "tuple), or use smaller blocks."
)
_KERAS_GATES = {
    keras.layers.LSTMCell: ("input", "forget", "candidate", "output"),
    keras.layers.GRUCell: ("update", "reset", "candidate"),
}
_MOST_NAMED = 3


def of(model: Layer) -> list[str]:
    """What a reader must know before trusting the model's figures. A healthy model gives none."""
    return [*_lost_weights(model), *_missed_schedules(model)]


def _missed_schedules(model: Layer) -> Iterator[str]:
    by_wording: dict[str, list[tuple[str, Miss]]] = {}
    for structure, members in shortfalls.scheduled(model).items():
        found = structure.misses([held for _, held in members])
        for (name, held), miss in zip(members, found, strict=True):
            if miss:
                stands_still = miss.reached <= miss.asked and shortfalls.is_frozen(held)
                wording = misses.FROZEN if stands_still else miss.wording
                by_wording.setdefault(wording, []).append((name, miss))
    for wording, named in by_wording.items():
        names, alike = zip(*named, strict=True)
        yield wording.format(
            matrices=_few(names),
            step=f"{max(miss.step for miss in alike):,}",
            end=f"{max(miss.end for miss in alike):,}",
            **_percentages(alike),
        )


def _lost_weights(model: Layer) -> Iterator[str]:
    """The matrices that are zero throughout, and then those that are zero throughout a gate."""
    empty, zeros, partly = [], [], []
    for name, layer, held in _matrices(model):
        structure, shape = held.structure, held.shape
        gates = _gate_names(layer, held)
        lost = set(np.flatnonzero(_nonzeros(held, len(gates)) == 0))
        if isinstance(structure, Pruning):
            lost -= set(structure.emptied_on_purpose(shape))
        if len(lost) == len(gates):
            if not structure.cost(held.theta, shape).parameters:
                empty.append(name)
            elif _began_nonzero(layer, name.rpartition("/")[2]):
                zeros.append(name)
        elif lost:
            partly.append(f"{name} ({', '.join(gates[gate] for gate in sorted(lost))})")
    for wording, names in [(_EMPTY, empty), (_ZEROS, zeros), (_GATES, partly)]:
        if names:
            yield wording.format(_few(names))


def _matrices(model: Layer) -> Iterator[tuple[str, Layer, Held]]:
    """Each matrix that is not factored, once, with its path and the layer or cell that made it."""
    seen = set()
    for path, layer in tree.walk(model):
        maker = layer.cell if isinstance(layer, keras.layers.RNN) else layer
        for name, held in tree.matrices(layer).items():
            if isinstance(held.structure, Pruning | Dense) and (id(held.source), name) not in seen:
                seen.add((id(held.source), name))
                yield f"{path}/{name}", maker, held


def _nonzeros(held: Held, gates: int) -> np.ndarray:
    """The count in each gate, at a cost that follows the numbers that the matrix stores."""
    form = figures.form_of(held)
    inputs, outputs = form.shape
    if isinstance(form, Compact):
        return form.nonzeros(np.zeros(inputs, int), np.arange(outputs) // (outputs // gates))[0]
    by_output = sum(np.count_nonzero(form.rows(band), axis=0) for band in form.bands())
    return np.reshape(by_output, [gates, -1]).sum(1)


def _gate_names(layer: Layer, held: Held) -> list[str]:
    """A name for each equal run of the matrix's outputs, of which a plain matrix has one."""
    groups = held.shape.groups
    if isinstance(layer, StructuredLayer):
        names = layer.gate_titles()
    else:
        names = next((own for kind, own in _KERAS_GATES.items() if isinstance(layer, kind)), ())
        if names and held.shape.outputs == len(names) * layer.units:
            groups = len(names)  # Outside an `RNN`, as in a stack of cells, the shape has none.
    if len(names) == groups:
        return [f"{name} gate" for name in names]
    return [f"gate {number + 1} of {groups}" for number in range(groups)]


def _began_nonzero(layer: Layer, matrix: str) -> bool:
    """Whether the matrix is known to have had weights. An adapter or a head may start at zero.

    Layers share no base class that has their initializers. They share the attributes' names.
    """
    initializer = getattr(layer, f"{matrix.removesuffix('_kernel')}_initializer", None)
    if isinstance(initializer, keras.initializers.Constant):
        return bool(np.any(initializer.value))
    return initializer is not None and not isinstance(initializer, keras.initializers.Zeros)


def _few(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED:
        names = [*names[: _MOST_NAMED - 1], f"{len(names) - _MOST_NAMED + 1} more matrices"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _percentages(alike: Sequence[Miss]) -> dict[str, str]:
    """`reached` and `asked`, each a figure or a range, with enough digits to tell them apart."""

    def spell(shares: list[float], digits: int) -> str:
        ends = (f"{round(100 * end(shares), digits):g}%" for end in (min, max))
        return " to ".join(dict.fromkeys(ends))

    reached, asked = [miss.reached for miss in alike], [miss.asked for miss in alike]
    for digits in range(5):
        if spell(reached, digits) not in (spell(asked, digits), "100%"):
            break
    return {"reached": spell(reached, digits), "asked": spell(asked, max(digits, 2))}
