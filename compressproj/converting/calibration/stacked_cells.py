"""Runs Keras' `RNN` of stacked cells as one layer of ours after another, which can be watched."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.layers import StructuredLayer, counterparts, initial
from compressproj.models import tree
from compressproj.structures import Dense

CELLS = (layers.LSTMCell, layers.GRUCell, layers.SimpleRNNCell)


def cells(layer: Layer) -> list[Layer]:
    """The cells of a stack, if they are all Keras' own. Any other layer has none."""
    if type(layer) is not layers.RNN or type(layer.cell) is not layers.StackedRNNCells:
        return []
    own = list(layer.cell.cells)
    return own if all(type(cell) in CELLS and cell.built for cell in own) else []


def stand_in(stack: layers.RNN, cell: Layer) -> StructuredLayer:
    """A layer with the weights of one cell, which returns its state too."""
    alone = layers.RNN(
        cell,
        return_sequences=stack.return_sequences or cell is not stack.cell.cells[-1],
        return_state=True,
        zero_output_for_mask=stack.zero_output_for_mask,
        dtype=cell.dtype_policy,
    )
    kind = counterparts.find(alone)
    assert kind
    with initial.skipped():
        new = kind.like(alone, Dense())
    new.load_arrays({variable.name: variable for variable in tree.variables(cell)})
    return new


def in_turn(
    stack: layers.RNN,
    stand_ins: Sequence[StructuredLayer],
    call: Callable[..., Nest],
    sequences: tf.Tensor,
    initial_state: Nest = None,
    mask: tf.Tensor | None = None,
    training: bool = False,
) -> Nest:
    """Takes the place of the stack's `call`."""
    if initial_state is None:
        initial_state = stack.states or stack.get_initial_state(len(sequences))
    x, finals = sequences, []
    if stack.go_backwards:
        x, mask = x[:, ::-1], None if mask is None else mask[:, ::-1]
    for layer, state in zip(stand_ins, initial_state, strict=True):
        x, *final = layer(x, initial_state=keras.tree.flatten(state), mask=mask)
        finals.append(keras.tree.pack_sequence_as(state, final))
    return (x, *finals) if stack.return_state else x
