"""Makes Lingvo's stock layers honour `pruning_hparams_dict`.

A layer with the dict is built as a plain one, but its dense weights are created as a structure's
variables. On each call a `Product` stands in `theta` for them, so the stock code runs unchanged.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from lingvo.core import base_layer, base_model, layers, pruning_utils, py_utils, rnn_cell

from compressproj.hparams import from_hparams
from compressproj.lingvo import slots, training
from compressproj.lingvo.slots import Product

_STOCK = (
    layers.ProjectionLayer,
    rnn_cell.LSTMCellSimple,
    layers.SimpleFullSoftmax,
    layers.SimpleEmbeddingLayer,
)
_REFUSED = (
    "weight_norm",
    "use_blocked_matmul",
    "use_block_diagonal_matmul",
    "bn_fold_weights",
    "use_3d_weight_tensor",
    "enable_vn",
)


@functools.cache
def install() -> None:
    """Call it before the layers are instantiated. Layers without the dict are untouched."""
    for cls in _STOCK:
        _wrap(cls, "__init__", _initialize)
        _wrap(cls, "CreateVariable", _if_compressed(_create_variable))
        for name, method in inspect.getmembers(cls, inspect.isfunction):
            takes_theta = list(inspect.signature(method).parameters)[1:2] == ["theta"]
            if takes_theta and name not in vars(base_layer.BaseLayer) or name == "FProp":
                _wrap(cls, name, _if_compressed(_with_products))
        _wrap(cls, "AddGlobalVN", _if_compressed(_add_noise))
    replacements: list[tuple[type, str, Callable[..., Any]]] = [
        (rnn_cell.LSTMCellSimple, "_Mix", _mix),
        (layers.SimpleFullSoftmax, "DenseWeights", _dense_weights),
        (layers.SimpleFullSoftmax, "Logits", _logits),
        (layers.SimpleFullSoftmax, "SimpleLogits", _simple_logits),
        (layers.SimpleEmbeddingLayer, "_FpropImpl", _look_up),
        (
            layers.SimpleEmbeddingLayer,
            "EmbLookupDefaultThetaOnCpu",
            lambda _, self, ids: self.EmbLookupDefaultTheta(ids),
        ),
    ]
    for cls, name, replacement in replacements:
        _wrap(cls, name, _if_compressed(replacement))
    _wrap(py_utils, "Matmul", _multiply)
    _wrap(py_utils, "ProjectLastDim", _multiply)
    _wrap(base_model.BaseTask, "_GetMaskUpdateOp", lambda _, task: training.task_update(task))
    pruning_utils.PruningOp = _PruningOp
    pruning_utils.AddToPruningCollections = _PruningOp.ApplyPruning


class _PruningOp:
    """What is left for Lingvo to call: a task's hooks, and layers that cannot be compressed."""

    Setup = staticmethod(lambda *_: None)
    ApplyPythonUpdate = staticmethod(lambda: False)

    @staticmethod
    def ApplyPruning(*_: Any, **__: Any) -> None:
        names = ", ".join(cls.__name__ for cls in _STOCK)
        raise ValueError(
            f"{tf.compat.v1.get_variable_scope().name} cannot be compressed; remove its "
            f"pruning_hparams_dict and apply_pruning, or use one of {names}."
        )


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` is called with the stock function, and then the arguments."""
    stock = getattr(owner, name)
    setattr(owner, name, functools.wraps(stock)(lambda *a, **k: replacement(stock, *a, **k)))


def _if_compressed(replacement: Callable[..., Any]) -> Callable[..., Any]:
    def choose(stock: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        if "_compressproj_hparams" in vars(self):
            return replacement(stock, self, *arguments, **named)
        return stock(self, *arguments, **named)

    return choose


def _initialize(stock: Any, self: Any, params: Any, *arguments: Any, **named: Any) -> None:
    switches = [
        name
        for name in ("apply_pruning", "apply_pruning_to_projection")
        if name in params and params.Get(name)
    ]
    if not params.pruning_hparams_dict and not switches:
        empty = params.pruning_hparams_dict is not None  # Lingvo takes {} for on here, off there.
        stock(
            self,
            params.Copy().Set(pruning_hparams_dict=None) if empty else params,
            *arguments,
            **named,
        )
        return
    hparams = params.pruning_hparams_dict or _hparams_of_the_task(params.name)
    plain = params.Copy().Set(pruning_hparams_dict=None, **dict.fromkeys(switches, False))
    if "no_wm_if_compress" in plain:
        plain.no_wm_if_compress = False
    refused = [name for name in _REFUSED if name in params and params.Get(name)]
    refused += ["device_mesh"] * (params.device_mesh is not None)
    refused += slots.quantized(params)
    if refused:
        raise ValueError(f"{params.name} cannot be compressed with {refused[0]}; turn that off.")
    # By the older switches, each of the LSTM's matrices is asked for on its own.
    spared = {"wm": "apply_pruning", "w_proj": "apply_pruning_to_projection"} if switches else {}
    vars(self)["_compressproj_spared"] = [
        name for name, switch in spared.items() if switch not in switches
    ]
    vars(self)["_compressproj_hparams"] = hparams
    stock(self, plain, *arguments, **named)


def _hparams_of_the_task(name: str) -> Any:
    for parent in reversed(base_layer._LAYER_STACK.stack):
        if isinstance(parent, base_model.BaseTask) and parent.params.train.pruning_hparams_dict:
            return parent.params.train.pruning_hparams_dict
    raise ValueError(
        f"{name} has apply_pruning=True but no schedule; set pruning_hparams_dict on it, or on the "
        "train params of its task."
    )


def _create_variable(stock: Any, self: Any, name: str, dense: Any, **named: Any) -> None:
    shard = name.removeprefix("weight_")
    if not (name in ("w", "wm", "w_proj") or shard.isdigit()) or name in self._compressproj_spared:
        stock(self, name, dense, **named)
        return
    structure = from_hparams(self._compressproj_hparams, slots.scoped(name))
    form = (
        "proj_{}"
        if name == "w_proj"
        else f"{{}}_{shard}"
        if shard.isdigit() and self.params.num_shards > 1
        else "{}"
    )
    slots.create(self, name, structure, dense, form)
    if name == "wm" and isinstance(self, rnn_cell.LSTMCellSimple):
        self._params.no_wm_if_compress = True  # Or it would look for vars.wm, for its summaries.
        if structure.diagonal_count > 1:
            warnings.warn(
                f"{self.path}: {structure} on the one matrix [x, m] → gates leaves some gates "
                "blind to x and others to m; compressproj.lingvo.LSTM gives every gate both.",
                stacklevel=2,
            )


def _with_products(stock: Any, self: Any, theta: Any, *arguments: Any, **named: Any) -> Any:
    return stock(self, slots.bound(self, theta), *arguments, **named)


def _add_noise(stock: Any, self: Any, theta: Any) -> Any:
    if slots.noisy(self.params) and not self.do_eval:
        raise ValueError(f"{self.path} cannot be compressed with variational noise; turn vn off.")
    noisy = stock(self, slots.bound(self, theta))
    theta.update({key: noisy[key] for key in theta if key not in slots.slots(self)})
    return theta


def _multiply(stock: Any, *arguments: Any, **named: Any) -> tf.Tensor:
    if len(arguments) > 1 and isinstance(arguments[1], Product):
        if not named.get("transpose_b"):
            return arguments[1].times(arguments[0])
        arguments = (arguments[0], arguments[1].dense(), *arguments[2:])
    return stock(*arguments, **named)


def _mix(stock: Any, self: Any, theta: Any, state0: Any, inputs: Any) -> tf.Tensor:
    if "wm" not in slots.slots(self):
        return stock(self, theta, state0, inputs)
    return slots.bound(self, theta).wm.times(tf.concat([*inputs.act, state0.m], 1))


def _dense_weights(stock: Any, self: Any, theta: Any) -> Any:
    """Real tensors, since they go into loops and tied lookups."""
    return stock(self, theta).Transform(tf.convert_to_tensor)


def _shards(self: Any, theta: Any) -> Product:
    return Product([(slot, slot.theta(theta)) for slot in slots.slots(self).values()])


def _logits(stock: Any, self: Any, theta: Any, inputs: Any) -> tf.Tensor:
    if self.wm_transposed:
        return stock(self, theta, inputs)
    weights = py_utils.NestedMap(wm=_shards(self, theta))
    if self.params.use_bias:
        weights.bias = tf.concat([theta[f"bias_{i}"] for i in range(self.params.num_shards)], 0)
    return self._LogitsUsingConcatenatedWeights(weights, self._GetInputs(inputs))


def _simple_logits(stock: Any, self: Any, theta: Any, inputs: tf.Tensor) -> tf.Tensor:
    return stock(self, theta, inputs) if self.wm_transposed else _shards(self, theta).times(inputs)


def _look_up(stock: Any, self: Any, table: Product, ids: tf.Tensor) -> tf.Tensor:
    ((slot, theta),) = table.parts
    return slot.structure.lookup(theta, ids, slot.shape)
