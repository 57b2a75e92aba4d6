"""A Lingvo layer on the native loop. Users find it as `compressproj.lingvo.LSTM`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from lingvo.core import hyperparams, py_utils, rnn_cell, rnn_layers

from compressproj.core.theta import prefixed
from compressproj.lingvo import slots, stock
from compressproj.lingvo.warm_start import StandIn
from compressproj.structures import Dense
from compressproj.structures.hparams import from_hparams
from recurrent.cells.lstm import LSTMCell
from recurrent.drivers.unroll import unroll
from recurrent.layers import foreign


def cell_options(p: hyperparams.Params) -> dict[str, Any]:
    """The options of our cell, for the params of an `LSTMCellSimple`."""
    outputs, hidden = map(int, py_utils.ToStaticShape([p.num_output_nodes, p.num_hidden_nodes]))
    return {
        "projection": outputs if hidden else None,
        "use_bias": p.enable_lstm_bias,
        "forget_gate_bias": p.forget_gate_bias,
        "cell_value_cap": p.cell_value_cap,
        "output_nonlinearity": p.output_nonlinearity,
        "coupled_gates": p.couple_input_forget_gates,
        "zoneout": p.zo_prob,
    }


class LSTM(StandIn):
    """`LSTM` is a Lingvo layer that stands in for `FRNN` around `LSTMCellSimple`, in any structure.

    The layer has the same params and `FProp` as that `FRNN`, and maps `[time, batch, features]` to
    `[time, batch, num_output_nodes]`. It keeps separate input and recurrent matrices, with the
    gates in Keras' order. `warm_start` loads it from the checkpoint of the `FRNN`.

    The layer calls `install` itself. Make it from `LSTM.Params()`, which adds these params to those
    of every Lingvo layer:

    - `cell`: The params of an `LSTMCellSimple`.
    - `reverse`: Whether to run from the last step to the first.
    - `packed_input`: Whether to reset the state where `segment_id` changes.
    - `structure`: The structure of all matrices, or a dict with that of `kernel`,
        `recurrent_kernel` or `projection`. By default the cell's `pruning_hparams_dict` decides,
        and without that dict the matrices are dense.
    - `path`: How the products are computed: `"auto"`, `"native"`, `"einsum"` or `"reference"`.

    Args:
        params: The params above, which `Instantiate()` passes in.

    Raises:
        ValueError: If a structure does not fit its matrix, or both `structure` and the cell's
            `pruning_hparams_dict` are set. Also if the cell is of another class, is `deterministic`
            or quantised, or has variational noise or an `apply_pruning` switch.

    Examples:
        >>> cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=4, num_output_nodes=8)
        >>> p = cpl.LSTM.Params().Set(name="lstm", cell=cell, structure=cp.Pruned(0.5))
        >>> lstm = p.Instantiate()
        >>> outputs, final = lstm.FProp(lstm.theta, tf.ones([5, 2, 4]), tf.zeros([5, 2, 1]))
        >>> print(outputs.shape, final.c.shape)
        (5, 2, 8) (2, 8)
    """

    @classmethod
    def Params(cls) -> hyperparams.InstantiableParams:
        p = super().Params()
        p.Define("cell", rnn_cell.LSTMCellSimple.Params(), "The params of an LSTMCellSimple.")
        p.Define("reverse", False, "Whether to run from the last step to the first.")
        p.Define("packed_input", False, "Whether to reset the state where segment_id changes.")
        p.Define(
            "structure", None, "A structure, or a dict by matrix; else that of the cell's hparams."
        )
        p.Define("path", "auto", "'auto', 'native', 'einsum' or 'reference'.")
        return p

    def __init__(self, params: hyperparams.InstantiableParams) -> None:
        stock.install()  # Without the adapter, a task's train op would never advance a schedule.
        super().__init__(params)
        p = self.params
        c = self.CopyBaseParams(p, p.cell)
        switches = ("deterministic", "apply_pruning", "apply_pruning_to_projection")
        refused = stock.switched_on(c, switches) + slots.quantized(c)
        if c.cls is not rnn_cell.LSTMCellSimple:
            refused.append(c.cls.__name__)
        if slots.noisy(c):
            refused.append("variational noise")
        if p.structure and c.pruning_hparams_dict:
            refused.append("both a structure and a pruning_hparams_dict")
        if refused:
            raise ValueError(f"{self.path} cannot run with {refused[0]}; remove it, or use FRNN.")
        parent = tf.compat.v1.get_variable_scope().name
        self._cell_name = c.name or "cell"
        hparams, name = c.pruning_hparams_dict, f"{parent}/{p.name}/{self._cell_name}/wm/var"
        inputs, outputs, hidden = map(
            int, py_utils.ToStaticShape([c.num_input_nodes, c.num_output_nodes, c.num_hidden_nodes])
        )
        self._lstm = LSTMCell(
            inputs,
            hidden or outputs,
            from_hparams(hparams, name) if hparams else p.structure or Dense(),
            **cell_options(c),
        )

    def _CreateLayerVariables(self) -> None:
        super()._CreateLayerVariables()
        c = self.params.cell
        for name, (structure, shape) in self._lstm.matrices.items():
            dense = py_utils.WeightParams([shape.inputs, shape.outputs], c.params_init, c.dtype)
            slots.create(self, name, structure, dense, f"{name}_{{}}", shape.groups)
        for name, vector in self._lstm.vectors.items():
            self.CreateVariable(
                name, py_utils.WeightParams(list(vector.shape), c.bias_init, c.dtype)
            )
        # FRNN puts its cell's variables beside its own scope, not inside it.
        parent = self._parent_variable_scope.name
        self._stock_scope = f"{parent}/{self._cell_name}".removeprefix("/")

    def zero_state(
        self, theta: py_utils.NestedMap, batch_size: tf.Tensor | int
    ) -> py_utils.NestedMap:
        c, sizes = self.params.cell, self._lstm.state_sizes
        options = {
            "init": c.zero_state_init_params,
            "dtype": py_utils.FPropDtype(c),
            "is_eval": self.do_eval,
        }
        m, c = (py_utils.InitRNNCellState((batch_size, size), **options) for size in sizes)
        return py_utils.NestedMap(m=m, c=c)

    def FProp(
        self,
        theta: py_utils.NestedMap,
        inputs: tf.Tensor | list[tf.Tensor],
        paddings: tf.Tensor,
        state0: py_utils.NestedMap | None = None,
        segment_id: tf.Tensor | None = None,
    ) -> tuple[tf.Tensor, py_utils.NestedMap]:
        """Runs the LSTM over a batch of sequences.

        Args:
            theta: The layer's weights.
            inputs: The inputs, `[time, batch, features]`, or a list of such tensors to join on
                their last axis.
            paddings: `[time, batch, 1]`, 1 on padded steps. There the state is carried over and
                emitted.
            state0: The initial state, a `NestedMap` of `m` and `c`. The default is `zero_state`.
            segment_id: With `packed_input`, the sequence of each step, `[time, batch, 1]`.

        Returns:
            The outputs `[time, batch, num_output_nodes]`, and the final state, a `NestedMap` of `m`
                and `c`.

        Raises:
            ValueError: If the layer has `packed_input`, and `segment_id` is missing.
        """
        p, cell = self.params, self._lstm
        x = (
            tf.concat(inputs, -1)
            if isinstance(inputs, list | tuple)
            else tf.convert_to_tensor(inputs)
        )
        x, leading = tf.cast(x, py_utils.FPropDtype(p.cell)), tf.shape(x)[:2]
        x.set_shape([None, None, cell.input_dim])
        reset = None
        if p.packed_input:
            if segment_id is None:
                raise ValueError(f"{self.path} has packed_input=True, so FProp needs segment_id.")
            goes_on = rnn_layers.GeneratePackedInputResetMask(segment_id, p.reverse)
            reset = tf.equal(tf.reshape(goes_on, leading), 0)
        own = {name: theta[name] for name in cell.vectors}
        for name, slot in slots.slots(self).items():
            own |= prefixed(name, slot.tapped(slot.theta(theta)))
        state0 = state0 or self.zero_state(theta, leading[1])
        outputs, final = unroll(
            cell,
            own,
            x,
            padding=tf.reshape(paddings, leading),
            state0=(state0.m, state0.c),
            reverse=p.reverse,
            reset=reset,
            path=slots.slots(self)["kernel"].path(p.path),
            training=not self.do_eval,
        )
        return outputs, py_utils.NestedMap(m=final.h, c=final.c)

    def DenseWeightsFrom(self, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        cell = self._lstm
        like = {name: np.empty((s.inputs, s.outputs), bool) for name, s in cell.shapes.items()}
        like |= {name: np.empty(vector.shape, bool) for name, vector in cell.vectors.items()}
        kind = "coupled LSTM" if cell.coupled_gates else "LSTM"
        names = foreign.export(kind, "lingvo", like)
        return foreign.read(
            kind, "lingvo", {n: read(f"{self._stock_scope}/{n}/var") for n in names}, like
        )
