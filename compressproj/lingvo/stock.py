"""Makes Lingvo's stock layers honour `pruning_hparams_dict`.

A layer with the dict is built as a plain one, but its dense weights are created as a structure's
variables. On each call a `Product` stands in `theta` for them, so the stock code runs unchanged.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from lingvo.core import (
    base_layer,
    base_model,
    builder_layers,
    gshard_layers,
    layers,
    lstm_frnn_layer,
    pruning_utils,
    py_utils,
    rnn_cell,
)

from compressproj.lingvo import reading, slots, training
from compressproj.lingvo.reading import Product
from compressproj.structures import BlockDiagonal
from compressproj.structures.hparams import from_hparams

_STOCK = (
    layers.ProjectionLayer,
    rnn_cell.LSTMCellSimple,
    layers.SimpleFullSoftmax,
    layers.SimpleEmbeddingLayer,
)
# These take Lingvo's pruning params too, but cannot be compressed.
_OTHERS = (rnn_cell.LayerNormalizedLSTMCell, rnn_cell.SRUCell)
_SWITCHES = ("apply_pruning", "apply_pruning_to_projection")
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
    # These come first, since the wrappers of the subclasses keep the method that they find.
    _wrap(base_layer.BaseLayer, "_VerifyVarsAndTheta", _finish)  # Each constructor ends with it.
    _wrap(base_layer.BaseLayer, "AddChild", _add_child)
    _wrap(base_layer.BaseLayer, "CreateVariable", _create_plain_variable)
    for cls in _STOCK:
        _wrap(cls, "__init__", _initialize)
        _wrap(cls, "CreateVariable", _if_compressed(_create_variable))
        _wrap(cls, "AddGlobalVN", _if_compressed(_add_noise))
    for cls in _OTHERS:
        _wrap(cls, "__init__", _initialize_other)
    replacements: list[tuple[type, str, Callable[..., Any]]] = [
        (rnn_cell.LSTMCellSimple, "_Mix", _mix),
        (lstm_frnn_layer.LSTMCellExt, "ProjectInputSequence", _project_inputs),
        (lstm_frnn_layer.LSTMCellExt, "_MixWithProjectedInput", _mix_with_projected),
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
    _wrap(py_utils, "ProjectLastDim", _project)
    _wrap(base_model.BaseTask, "_GetMaskUpdateOp", lambda _, task: training.task_update(task))
    pruning_utils.PruningOp = _PruningOp
    pruning_utils.AddToPruningCollections = _PruningOp.ApplyPruning


class _PruningOp:
    """What is left for Lingvo to call: a task's hooks, and layers that cannot be compressed."""

    Setup = staticmethod(lambda *_: None)
    ApplyPythonUpdate = staticmethod(lambda: False)

    @staticmethod
    def ApplyPruning(*_: Any, **__: Any) -> None:
        _refuse(tf.compat.v1.get_variable_scope().name)


def _refuse(name: str) -> NoReturn:
    names = ", ".join(cls.__name__ for cls in _STOCK)
    raise ValueError(
        f"{name} cannot be compressed; remove its pruning_hparams_dict and apply_pruning "
        f"switches, or use one of {names}."
    )


def _wrap(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """`replacement` is called with the stock function, and then the arguments."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def replaced(*arguments: Any, **named: Any) -> Any:
        return replacement(stock, *arguments, **named)

    setattr(owner, name, replaced)


def _if_compressed(replacement: Callable[..., Any]) -> Callable[..., Any]:
    def choose(stock: Any, self: Any, *arguments: Any, **named: Any) -> Any:
        if slots.is_stock(self):
            return replacement(stock, self, *arguments, **named)
        return stock(self, *arguments, **named)

    return choose


def _switched_on(params: Any, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in params and params.Get(name)]


def _initialize_other(stock: Any, self: Any, params: Any) -> None:
    if _switched_on(params, ("pruning_hparams_dict", *_SWITCHES)):
        _refuse(params.name)
    stock(self, params)


def _initialize(stock: Any, self: Any, params: Any, *arguments: Any, **named: Any) -> None:
    switches = _switched_on(params, _SWITCHES)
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
    refused = _switched_on(params, _REFUSED)
    refused += ["device_mesh"] * (params.device_mesh is not None)
    refused += slots.quantized(params)
    if refused:
        raise ValueError(f"{params.name} cannot be compressed with {refused[0]}; turn that off.")
    if switches == ["apply_pruning_to_projection"] and not params.num_hidden_nodes:
        raise ValueError(
            f"{params.name} has apply_pruning_to_projection=True but no projection; set "
            "num_hidden_nodes, or use apply_pruning."
        )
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


def _finish(stock: Any, self: Any) -> None:
    for slot in slots.slots(self).values():
        for parent in slots.ancestors(self):
            if obstacle := _obstacle(parent, slot):
                raise ValueError(
                    f"{self.path} cannot be compressed with {slot.structure}, since {parent.path} "
                    f"{obstacle}; use compression_option=10 with block_method='loop', or leave it "
                    "dense."
                )
    reading.watch(self)
    stock(self)


def _obstacle(parent: Any, slot: slots.Slot) -> str | None:
    """What `parent` does with the variables under it that this structure cannot bear."""
    p, variables = parent.params, slot.structure.variables(slot.shape).values()
    if isinstance(parent, builder_layers.SoftCondLayer) and len(variables) > 1:
        return "averages each variable over its experts, which does not average their matrices"
    if (
        isinstance(parent, gshard_layers.LayerwiseShardablePipelinedLayer)
        and not all(variable.trainable for variable in variables)
        and p.single_stage_body is not None
        and (not p.shard_stages_1d or p.per_stage_vars or p.circular_repeat > 1)
    ):
        return "takes trainable variables only"
    return None


def _add_child(stock: Any, self: Any, name: str, children: Any) -> None:
    """A model may give one task the layers of another, after both are built."""
    stock(self, name, children)
    for layer in (self, *slots.ancestors(self)):
        reading.watch(layer)


def _create_plain_variable(stock: Any, self: Any, name: str, *arguments: Any, **named: Any) -> None:
    if name not in slots.slots(self):
        slots.claim(self, name, None)
    stock(self, name, *arguments, **named)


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
        if isinstance(structure, BlockDiagonal) and structure.num_blocks > 1:
            warnings.warn(
                f"{self.path}: {structure} on the one matrix [x, m] → gates leaves some gates "
                "blind to x and others to m; compressproj.lingvo.LSTM gives every gate both.",
                stacklevel=2,
            )


def _add_noise(stock: Any, self: Any, theta: Any) -> Any:
    if slots.noisy(self.params) and not self.do_eval:
        raise ValueError(f"{self.path} cannot be compressed with variational noise; turn vn off.")
    noisy = stock(self, reading.bound(self, theta))
    theta.update({key: noisy[key] for key in noisy if key not in slots.slots(self)})
    return theta


def _multiply(stock: Any, x: Any, y: Any, *arguments: Any, **named: Any) -> tf.Tensor:
    if not isinstance(y, Product):
        return stock(x, y, *arguments, **named)
    if any(arguments) or any(value for key, value in named.items() if key != "name"):
        return stock(x, y.dense(), *arguments, **named)
    return y.times(x)


def _project(stock: Any, inputs: Any, weight: Any, *arguments: Any, **named: Any) -> tf.Tensor:
    if isinstance(weight, Product):
        return weight.times(inputs)
    return stock(inputs, weight, *arguments, **named)


def _mix(stock: Any, self: Any, theta: Any, state0: Any, inputs: Any) -> tf.Tensor:
    if not isinstance(theta.wm, Product):
        return stock(self, theta, state0, inputs)
    return theta.wm.times(tf.concat([*inputs.act, state0.m], 1))


def _project_inputs(stock: Any, self: Any, theta: Any, inputs: Any) -> tf.Tensor:
    """The caller cuts `wm_i` and `wm_h` from `wm`, and may have cut them from the unmasked one."""
    if not isinstance(theta.get("wm"), Product):
        return stock(self, theta, inputs)
    x = tf.concat(inputs.act, -1)
    return theta.wm.times(tf.pad(x, [[0, 0], [0, 0], [0, self.output_size]]))


def _mix_with_projected(stock: Any, self: Any, theta: Any, state0: Any, inputs: Any) -> tf.Tensor:
    if not isinstance(theta.get("wm"), Product):
        return stock(self, theta, state0, inputs)
    return inputs + theta.wm.times(tf.pad(state0.m, [[0, 0], [self.params.num_input_nodes, 0]]))


def _dense_weights(stock: Any, self: Any, theta: Any) -> Any:
    """Real tensors, since they go into loops and tied lookups."""
    return stock(self, theta).Transform(tf.convert_to_tensor)


def _shards(self: Any, theta: Any) -> Product | None:
    """The softmax's `[inputs, classes]` matrix, or None if it must be formed to compute."""
    shards = [theta[name] for name in slots.slots(self)]
    if self.wm_transposed or not all(isinstance(shard, Product) for shard in shards):
        return None
    return Product([part for shard in shards for part in shard.parts])


def _logits(stock: Any, self: Any, theta: Any, inputs: Any) -> tf.Tensor:
    if (matrix := _shards(self, theta)) is None:
        return stock(self, theta, inputs)
    weights = py_utils.NestedMap(wm=matrix)
    if self.params.use_bias:
        weights.bias = tf.concat([theta[f"bias_{i}"] for i in range(self.params.num_shards)], 0)
    return self._LogitsUsingConcatenatedWeights(weights, self._GetInputs(inputs))


def _simple_logits(stock: Any, self: Any, theta: Any, inputs: tf.Tensor) -> tf.Tensor:
    matrix = _shards(self, theta)
    return stock(self, theta, inputs) if matrix is None else matrix.times(inputs)


def _look_up(stock: Any, self: Any, table: Any, ids: tf.Tensor) -> tf.Tensor:
    if not isinstance(table, Product):
        return stock(self, table, ids)
    ((slot, theta),) = table.parts
    return slot.structure.lookup(theta, ids, slot.shape)
