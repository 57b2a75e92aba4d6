"""Runs the LSTM cells of `FRNN` and `LstmFRNN` in the native loop.

Both layers prepare their sequences, and then call Lingvo's `Recurrent`. `stock.install` puts
`recurrent` in its place, so the layers' variables and all of their own code stay as they are.
"""

import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from lingvo.core import lstm_frnn_layer, py_utils, rnn_cell, rnn_layers
from lingvo.core.base_layer import BaseLayer
from lingvo.core.py_utils import NestedMap

from compressproj import kernels
from compressproj.backend import paths
from compressproj.lingvo import reading, slots
from compressproj.lingvo.reading import CompressedWeight
from compressproj.structures.stages import DenseStage
from compressproj.structures.stages.base import Chain, chain_operand, native_product
from compressproj.structures.stages.cutting import cut

_LAYERS = (rnn_layers.FRNN, lstm_frnn_layer.LstmFRNN)
_CELLS = (
    rnn_cell.LSTMCellSimple,
    rnn_cell.LayerNormalizedLSTMCellSimple,
    lstm_frnn_layer.LSTMCellSimpleExt,
    lstm_frnn_layer.LayerNormalizedLSTMCellSimpleExt,
)


@dataclasses.dataclass
class _Settings:
    dense_too: bool = False  # `install(fast=True)` sets it.


settings = _Settings()


def recurrent(stock: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Replaces `recurrent.Recurrent`. Of the stacked states it returns m alone."""
    layer: BaseLayer = named.get("accumulator_layer")
    if arguments or not takes_native_loop(layer) or named["inputs"].padding.shape[:1] == [1]:
        return stock(*arguments, **named)
    cell = layer.cell
    results = _run(cell, reading.bound(cell, named["theta"]), named["state0"], named["inputs"])
    if results is None:
        return stock(*arguments, **named)
    py_utils.MaybeResetStepSeedFromScope()  # Later layers draw the seeds that they would have.
    return results


def takes_native_loop(layer: object) -> bool:
    """A subclass that has a method of its own might compute something else, or read more."""
    if not isinstance(layer, _LAYERS) or not is_plain(layer, _LAYERS):
        return False
    cell, p = layer.cell, layer.cell.params
    if not is_plain(cell, _CELLS) or not (settings.dense_too or slots.slots(cell)):
        return False
    unusual = p.deterministic or slots.quantized(p) or p.device_mesh is not None
    if unusual or (p.cell_value_cap is not None and p.cell_value_cap <= 0):
        return False
    dtype = py_utils.FPropDtype(p)
    return dtype == tf.float32 and paths.resolve(slots.path_of(cell), dtype) == "native"


def is_plain(layer: BaseLayer, stock: tuple[type, ...]) -> bool:
    """Whether it is of a `stock` class, or of a subclass that only sets params."""
    added = set(type(layer).__mro__) - {base for cls in stock for base in cls.__mro__}
    methods = [value for cls in added for value in vars(cls).values() if inspect.isfunction(value)]
    return isinstance(layer, stock) and {m.__name__ for m in methods} <= {"__init__"}


def halves(cell: BaseLayer, weight: tf.Tensor | CompressedWeight) -> tuple[Chain, Chain]:
    """The cell's one matrix on `[x, m]`, as that on x and that on m."""
    return cut(_chain(weight), weight.shape[0] - int(py_utils.ToStaticShape([cell.output_size])[0]))


def _chain(weight: tf.Tensor | CompressedWeight) -> Chain:
    stages = weight.held().stages() if isinstance(weight, CompressedWeight) else ()
    return stages or (DenseStage(tf.convert_to_tensor(weight)),)


def _operand(chain: Chain) -> kernels.Operand | None:
    if not all(stage.LINEAR for stage in chain):
        return None
    if operand := chain_operand(chain):
        return operand
    return kernels.dense(native_product(chain)(tf.eye(chain[0].sizes[0])))


def _run(
    cell: BaseLayer, theta: NestedMap, state0: NestedMap, inputs: NestedMap
) -> tuple[NestedMap, NestedMap] | None:
    """Returns None for a matrix that the native loop cannot read."""
    p, (on_x, on_m) = cell.params, halves(cell, theta.wm)
    inner = [on_m, _chain(theta.w_proj)] if p.num_hidden_nodes else [on_m]
    operands = [operand for chain in inner if (operand := _operand(chain))]
    if len(operands) < len(inner):
        return None
    steps = _Steps(inputs, p.reset_cell_state)
    if "proj_inputs" in inputs:
        projected = steps.cut(inputs.proj_inputs)
    else:
        x = steps.cut(tf.concat(list(inputs.act), -1))
        projected = native_product(on_x)(x)
    normalized = isinstance(cell, rnn_cell.LayerNormalizedLSTMCellSimple)
    gates = kernels.Gates(
        "coupled lstm" if p.couple_input_forget_gates else "lstm",
        "tanh" if p.output_nonlinearity else "linear",
        cap=float(p.cell_value_cap or 0),
    )
    state = tuple(tf.convert_to_tensor(field) for field in (state0.m, state0.c))
    outputs, final = kernels.loop(
        gates,
        projected,
        tf.convert_to_tensor(cell._GetBias(theta)),
        state,
        *operands,
        padding=steps.padding,
        reset=steps.reset,
        norm=kernels.Norm(theta.ln_scale, p.layer_norm_epsilon, True) if normalized else None,
        zoneout=p.zo_prob,
        held=[] if cell.do_eval or not p.zo_prob else _held(cell, state, projected),
        update_first=True,
    )
    m, c = map(steps.finished, final)
    return NestedMap(m=steps.restored(outputs)), NestedMap(m=m, c=c)


def _held(cell: BaseLayer, state: tuple[tf.Tensor, ...], like: tf.Tensor) -> list[tf.Tensor]:
    """The masks of zoneout."""
    p, steps = cell.params, tf.shape(like)[:1]
    drawn = [
        tf.random.uniform(tf.concat([steps, tf.shape(field)], 0), seed=p.random_seed)
        for field in state
    ]
    return [tf.cast(numbers < p.zo_prob, tf.float32) for numbers in drawn]


class _Steps:
    """Lingvo's rules for padding, in terms of those of the native loop.

    Lingvo skips the first and the last steps that are padded in all rows, and outputs zeros there.
    And it resets the state also on a padded step, which the native loop leaves alone. From such a
    step to the next real one, the state is *cleared*.
    """

    def __init__(self, inputs: NestedMap, resets: bool) -> None:
        sizes = tf.shape(inputs.padding)[:2]
        padding = tf.cast(tf.reshape(inputs.padding, sizes), tf.float32) > 0
        self._shape, self._total = inputs.padding.shape[:2], sizes[0]
        real, times = ~tf.reduce_all(padding, 1), tf.range(self._total)
        self._end = tf.maximum(tf.reduce_max(tf.where(real, times + 1, 0)), 0)
        self._begin = tf.minimum(tf.reduce_min(tf.where(real, times, self._end)), self._end)
        self.padding, self.reset, self._cleared = self.cut(padding), None, None
        if resets:
            reset = self.cut(tf.equal(tf.reshape(inputs.reset_mask, sizes), 0))
            self._cleared = tf.pad(_since_real(reset, self.padding), [(1, 0), (0, 0)])
            self.reset = reset | self._cleared[:-1]

    def cut(self, sequence: tf.Tensor) -> tf.Tensor:
        return sequence[self._begin : self._end]

    def restored(self, outputs: tf.Tensor) -> tf.Tensor:
        """The outputs of all steps, from those of the loop."""
        if self._cleared is not None:
            outputs = tf.where(self._cleared[1:, :, None], 0.0, outputs)
        whole = tf.pad(outputs, [(self._begin, self._total - self._end), (0, 0), (0, 0)])
        whole.set_shape(self._shape.concatenate(outputs.shape[2:]))
        return whole

    def finished(self, field: tf.Tensor) -> tf.Tensor:
        return field if self._cleared is None else tf.where(self._cleared[-1, :, None], 0.0, field)


def _since_real(flags: tf.Tensor, padding: tf.Tensor) -> tf.Tensor:
    """For each padded step, whether a flag has been set since its row's last real step."""
    steps, batch = tf.unstack(tf.shape(flags), 2)
    times = tf.range(steps)[:, None]
    runs = tf.cumsum(tf.cast(~padding, tf.int32)) * batch + tf.range(batch)
    flagged = tf.where(flags & padding, times, steps)
    return times >= tf.gather(
        tf.math.unsorted_segment_min(flagged, runs, (steps + 1) * batch), runs
    )
