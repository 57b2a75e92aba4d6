"""The rule that lowers a recurrent layer to a program. Only an export imports this file."""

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
from compressproj.program.builder import Builder, Tensor, Unsupported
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
    projected = multiplied(x.as_sequence(), [stages_of(layer.held("kernel"))])
    masks = [flags.as_sequence() for flags in keras.tree.flatten(mask)[:1] if flags is not None]
    given = [] if initial_state is None else keras.tree.flatten(initial_state)
    state = [_initial_field(x.builder, field) for field in given]
    fields = [op.Value(size, False) for size in layer.state_size]
    sequence = op.Value(layer.state_size[0], True)
    x.builder.add(_operation(layer, bool(masks)), [projected, *masks, *state], [sequence, *fields])
    output = Tensor(x.builder, sequence, (sequence.width,), True, projected.steps)
    final = [Tensor(x.builder, field, (field.width,), False) for field in fields]
    if not layer.return_sequences:
        may_be_zeroed = masks and (state or layer.zero_output_for_mask)
        output = output.summarised(op.Pick(-1)) if may_be_zeroed else final[0]
    return [output, *final] if layer.return_state else [output]


def _initial_field(builder: Builder, field: Tensor | np.ndarray) -> Tensor:
    """In a model that declares its batch size, a learned state is an array of that many rows."""
    if isinstance(field, Tensor):
        return field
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
