"""The rules for `LSTM`, `GRU` and `RNN`, and the call that any recurrent layer becomes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers, ops

from compressproj.importers.onnx import steps
from compressproj.importers.onnx.arithmetic import floats
from compressproj.importers.onnx.interpreter import Node, rule_for
from compressproj.importers.onnx.trace import NeedsLength, Refusal, Varying, View
from compressproj.layers.frames import Framewise

ACTIVATIONS = ("sigmoid", "tanh", "relu", "softsign", "softplus", "hard_sigmoid")
# For each operator: Keras' layer, the places of Keras' gates among its own, and its activations.
_OPERATORS = {
    "LSTM": (layers.LSTM, [0, 2, 3, 1], ["Sigmoid", "Tanh", "Tanh"]),
    "GRU": (layers.GRU, [0, 1, 2], ["Sigmoid", "Tanh"]),
    "RNN": (layers.SimpleRNN, [0], ["Tanh"]),
}


class Cell(NamedTuple):
    """A Keras layer's class and options, and its weights, for one direction after the other."""

    kind: type
    options: dict[str, Any]
    weights: list[np.ndarray]

    @property
    def units(self) -> int:
        return len(self.weights[1])


@rule_for(*_OPERATORS)
def _recurrent(node: Node) -> list[View]:
    is_time_first = not node.options.get("layout")
    x, trace = floats(node).aligned("snf" if is_time_first else "nsf", "nsf"), node.trace
    if x.time == 2:
        raise NeedsLength("its features are on the free axis")
    lengths = node.given(4)
    trials = lengths.trials.T if isinstance(lengths, Varying) else lengths
    if lengths is not None and (isinstance(lengths, View) or (trials != x.shape[1]).any()):
        raise Refusal("it has sequences of different lengths", "Export it without packing them")
    cell, backwards = _cell(node), node.options["direction"] == "reverse"
    directions, over_time = len(cell.weights) // 3, x.time == 1
    x = steps.stepwise(x) if over_time else x
    x = _reversed(x) if backwards else x
    runs, count, _ = x.ids.shape
    leading, inner = (runs,) * (runs > 1), () if over_time else (count,)

    fields = 1 + (node.kind == "LSTM")
    given = [trace.view(0.0 if (y := node.given(5 + i)) is None else y) for i in range(fields)]
    given = [y.aligned("dnu" if is_time_first else "ndu", "dnu") if y.ndim else y for y in given]
    if odd := [y.shape for y in given if y.ndim and y.ids.shape[1] not in (1, runs)]:
        raise Refusal(
            f"its initial state is for a batch of {odd[0][1]}, and one example gives it {runs}",
            "Export the model with a batch of 1",
        )
    state = [
        np.broadcast_to(y.ids, (directions, runs, cell.units))[d].reshape(*leading, -1)
        for d in range(directions)
        for y in given
    ]
    inputs = [
        x.ids.reshape(*leading, *inner, -1),
        *(state if any(ids.any() for ids in state) else ()),
    ]
    if over_time and trace.clock_of(inputs[1:]):
        raise Refusal("its initial state changes from step to step")
    shape, clock = (*leading, *inner, directions * cell.units), trace.clock_of(inputs, x.clock)
    own: Any = "their own" if over_time else clock
    result = trace.add(
        recurrent, inputs, shape, x.dtype, own, clock, cell=cell, over_time=over_time
    )
    y = x.with_ids(result.ids.reshape(runs, count, directions, -1))

    ends = [_step(y.with_ids(y.ids[:, :, d]), d - 1) for d in range(directions)]
    final = [ends[0].with_ids(np.stack([end.ids for end in ends], 1))]
    if any(node.proto.output[2:]):
        assert result.call
        result.call.options["gives_c"] = True
        cells = trace.source(
            (*leading, directions * cell.units), x.dtype, None if over_time else clock
        )
        cells.call = result.call
        result.call.results.append(cells)
        final.append(ends[0].with_ids(cells.ids.reshape(runs, directions, -1)))
    y = (_reversed(y) if backwards else y).aligned("nsdu", "sdnu" if is_time_first else "nsdu")
    return [y, *(each.aligned("ndu", "dnu" if is_time_first else "ndu") for each in final)]


def _reversed(x: View) -> View:
    return steps.sliced(x, np.s_[::-1]) if x.time == 1 else x.with_ids(x.ids[:, ::-1])


def _step(x: View, index: int) -> View:
    if x.time == 1:
        x, index = steps.sliced(x, np.s_[index : index + 1 or None]), 0
    return x.with_ids(x.ids[:, index])


def _cell(node: Node) -> Cell:
    (kind, order, usual), options = _OPERATORS[node.kind], node.options
    kernels, recurrents = node.constant(1), node.constant(2)
    if options.get("clip") or options.get("input_forget") or np.any(node.constant(7, default=0)):
        raise Refusal("it has peepholes, coupled gates or a clip, which Keras' layer lacks")
    names = options.get("activations", usual * len(kernels))[: len(usual) * len(kernels)]
    gate, update, *squash = [
        name.lower().replace("hard", "hard_") for name in names[: len(usual)]
    ] * (1 if node.kind != "RNN" else 2)
    is_alike = names == names[: len(usual)] * len(kernels) and squash in ([], [update])
    if not is_alike or gate not in ACTIVATIONS or update not in ACTIVATIONS[:-1]:
        raise Refusal(f"Keras' layer cannot have its activations {names}")
    units = recurrents.shape[-1]
    columns = np.arange(len(order) * units).reshape(-1, units)[order].ravel()
    biases = node.constant(3, default=np.zeros((len(kernels), 2 * len(columns))))
    # Keras' hard sigmoid has the slope 1/6, so the gates' weights make up for any other.
    is_hard = (gate == "hard_sigmoid") & (np.arange(len(columns)) // units != 2)
    scale = np.where(is_hard, 6 * options.get("activation_alpha", [0.2])[0], 1)
    shift = np.where(is_hard, 6 * options.get("activation_beta", [0.5])[0] - 3, 0)
    resets_after, weights = bool(options.get("linear_before_reset")), []
    for kernel, recurrent_kernel, bias in zip(kernels, recurrents, biases, strict=True):
        rows = bias.reshape(2, -1)[:, columns] * scale + shift / 2
        weights += [kernel[columns].T * scale, recurrent_kernel[columns].T * scale]
        weights.append(rows if resets_after else rows.sum(0))
    return Cell(kind, cell_options(kind, gate, update, resets_after), weights)


def cell_options(kind: type, gate: str, update: str, resets_after: bool) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": update}
    options |= {} if kind is layers.SimpleRNN else {"recurrent_activation": gate}
    return options | ({"reset_after": resets_after} if kind is layers.GRU else {})


def recurrent(
    new: Any,
    x: Any,
    *state: Any,
    cell: Cell,
    over_time: bool,
    gives_c: bool = False,
    masked: bool = False,
    count: int = 1,
) -> Sequence[Any]:
    """The outputs of all steps, and if it `gives_c` the last c. A mask takes the place of `state`.

    `x` has its steps on axis 1 if `over_time`, and else before its features. Each other axis holds
    sequences of their own. With a `count`, each step has so many before the features.
    """
    if count > 1:
        x = ops.swapaxes(x, 2, 3) if x.ndim == 5 else x
        x = new(layers.Reshape, (-1, *x.shape[3:]))(x)
    swaps = over_time and x.ndim == 4
    x = new(layers.Permute, (2, 1, 3))(x) if swaps else x

    kind, inner = cell.kind, cell.units
    options = cell.options | {"return_sequences": True, "return_state": gives_c}
    for wrapper in [layers.Bidirectional] * (len(cell.weights) > 3) + [Framewise] * (x.ndim - 3):
        kind, inner, options = wrapper, kind(inner, **options, name=kind.__name__.lower()), {}
    given = {"mask": state[0]} if masked else {"initial_state": list(state)} if state else {}
    y, *final = keras.tree.flatten(new(kind, inner, **options, weights=cell.weights)(x, **given))

    y = y * 1.0 if masked else y  # The file's later nodes do not get the mask.
    y = new(layers.Permute, (2, 1, 3))(y) if swaps else y
    if count > 1:
        y = new(layers.Reshape, (-1, count, *y.shape[2:]))(y)
        y = ops.swapaxes(y, 2, 3) if y.ndim == 5 else y
    return [y, ops.concatenate(final[1::2], -1)] if gives_c else [y]
