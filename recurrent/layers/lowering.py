"""The rule that lowers a recurrent layer to a program. Only an export imports this file."""

import math

import keras
import numpy as np
import tensorflow as tf

from compressproj.core.nests import Nest
from compressproj.core.theta import cast
from compressproj.export.lowering.activations import as_function
from compressproj.export.lowering.projections import multiplied
from compressproj.export.lowering.rules import rule_for
from compressproj.export.lowering.stages import stages_of
from compressproj.program import operations as op
from compressproj.program.builder import Builder, Tensor, Unsupported, zero_beside
from recurrent.cells.elman import ElmanCell
from recurrent.cells.gru import GRUCell
from recurrent.cells.lstm import LSTMCell
from recurrent.cells.normalization import EPSILON
from recurrent.layers.base import RecurrentLayer


@rule_for(RecurrentLayer)
def _recurrent(
    layer: RecurrentLayer, x: Tensor, initial_state: Nest = None, mask: Nest = None, **others: Nest
) -> list[Tensor]:
    cell = layer.make_cell()
    if type(cell) not in (ElmanCell, GRUCell, LSTMCell):
        raise Unsupported(
            f"this format has Elman, GRU and LSTM cells, and no {type(cell).__name__}"
        )
    if type(layer).call is not RecurrentLayer.call:
        raise Unsupported("it has a call of its own")
    in_frame = x.value.sequence and not x.timed  # Its first axis of features stands for time.
    x = x if in_frame else x.as_sequence()
    projected = multiplied(x, [stages_of(layer.held("kernel"))])
    masks = [flags for flags in keras.tree.flatten(mask)[:1] if flags is not None]
    masks = masks if in_frame else [flags.as_sequence() for flags in masks]
    given = [] if initial_state is None else keras.tree.flatten(initial_state)
    state = [_initial_field(x.builder, field) for field in given]
    operation, features = _operation(layer, bool(masks)), (*x.features[:-1], layer.state_size[0])
    if in_frame:
        operation = op.NestedRecurrent(**vars(operation), positions=x.features[0])
        state = [field if field.value.sequence else field + zero_beside(x) for field in state]
    fields = [op.Value(size, in_frame) for size in layer.state_size]
    sequence = op.Value(math.prod(features), True)
    x.builder.add(operation, [projected, *masks, *state], [sequence, *fields])
    output = Tensor(x.builder, sequence, features, x.timed, x.steps)
    final = [Tensor(x.builder, field, (field.width,), False) for field in fields]
    if not layer.return_sequences:
        if not (masks and (state or layer.zero_output_for_mask)):  # Else it may be zeroed.
            output = final[0]
        elif in_frame:
            output = output.gathered(output.numbered()[-1])
        else:
            output = output.summarised(op.Pick(-1))
    return [output, *final] if layer.return_state else [output]


def _initial_field(builder: Builder, field: Tensor | np.ndarray) -> Tensor:
    """In a model that declares its batch size, a learned state is an array of that many rows."""
    if isinstance(field, Tensor):
        return field.as_row()
    if not np.allclose(field, field[:1], atol=1e-6):
        raise Unsupported("its initial state differs from row to row, and so needs a fixed batch")
    return builder.constant(field[0])


def _operation(layer: RecurrentLayer, masked: bool) -> op.Recurrent:
    cell, theta = layer.make_cell(), cast(layer.theta, tf.float32)
    units, recurrent = cell.hidden_dim, stages_of(layer.held("recurrent_kernel"))
    operation = op.Recurrent(
        cell="elman",
        units=units,
        recurrent=recurrent,
        second=None,
        bias=np.asarray(theta.get("bias", np.zeros(units))),
        gate=as_function(layer.recurrent_activation) if type(cell) is not ElmanCell else op.LINEAR,
        update=as_function(layer.activation),
        squash=op.LINEAR,
        cap=0,
        zoneout=cell.zoneout,
        epsilon=EPSILON,
        gain=np.asarray(theta.get("recurrent_gain", op.NO_FLOATS)),
        shift=np.asarray(theta.get("recurrent_bias", op.NO_FLOATS)),
        reverse=layer.go_backwards,
        masked=masked,
        zero_masked=layer.zero_output_for_mask,
    )
    if isinstance(cell, LSTMCell):
        operation.cell = "coupled_lstm" if cell.coupled_gates else "lstm"
        operation.bias = np.asarray(cell.bias(theta, tf.float32))
        operation.squash = operation.update if cell.output_nonlinearity else op.LINEAR
        operation.epsilon = cell.layer_norm_epsilon
        operation.gain = np.asarray(theta.get("gate_gain", operation.gain))
        operation.cap = cell.cell_value_cap or 0
        operation.second = stages_of(layer.held("projection")) if cell.projection else None
    elif isinstance(cell, GRUCell):
        operation.cell = "gru" if cell.reset_after else "reset_first_gru"
        operation.bias = np.asarray(cell.joined_bias(theta))
        if not cell.reset_after:
            operation.recurrent = recurrent.outputs_between(0, 2 * units)
            operation.second = recurrent.outputs_between(2 * units, 3 * units)
    return operation
