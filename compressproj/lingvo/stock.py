"""Makes Lingvo's stock layers honour `pruning_hparams_dict`.

A layer with the dict is built as a plain one, but its dense weights are created as a structure's
variables. On each call a `CompressedWeight` stands in `theta` for them, so the stock code runs
unchanged; `products` multiplies by it.

A function here whose first parameter is `stock` replaces one of Lingvo's methods, and is handed
that method.
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import tensorflow as tf
from lingvo.core import (
    attention_util,
    base_layer,
    base_model,
    batch_major_attention,
    hyperparams,
    inference_graph_exporter,
    layers,
    learner,
    lstm_frnn_layer,
    predictor,
    pruning_utils,
    py_utils,
    recurrent,
    rnn_cell,
    saver,
)

from compressproj.compat import checkpoint_types, patching, tracing
from compressproj.compat.patching import wrap
from compressproj.lingvo import (
    local_attention,
    native_loop,
    plans,
    products,
    reading,
    slots,
    softmax,
    supported,
    training,
)
from compressproj.lingvo.layouts import projects_heads
from compressproj.lingvo.supported import switched_on
from compressproj.structures import BlockDiagonal, Dense, Structure
from compressproj.structures.hparams import from_hparams

# These cells take Lingvo's pruning params too, but cannot be compressed.
_OTHERS = (rnn_cell.LayerNormalizedLSTMCell, rnn_cell.SRUCell)
_SWITCHES = ("apply_pruning", "apply_pruning_to_projection")


def install(fast: bool | None = None) -> None:
    """Patches Lingvo so that its stock layers honour `pruning_hparams_dict`.

    The patch covers `ProjectionLayer`, `LSTMCellSimple`, `SimpleFullSoftmax`,
    `SimpleEmbeddingLayer`, attention's `MultiHeadedProjectionLayer`, the builders' `LinearLayer`
    and their subclasses. Layers without the dict, or an `apply_pruning` switch, are untouched.
    Call `install` before any params are made; a further call does no harm.
    The patch is written for Lingvo 0.14.2, and `install` warns about any other version.

    Args:
        fast: With True, dense LSTM layers take the native loop too, as compressed ones always do.
            That holds until a call with False. None leaves the setting as it is, which at first is
            off.

    Raises:
        RuntimeError: If the installed Lingvo lacks a method that the patch replaces.

    Examples:
        >>> cpl.install()
        >>> p = layers.ProjectionLayer.Params().Set(name="wide", input_dim=8, output_dim=16)
        >>> p.batch_norm, p.pruning_hparams_dict = False, {"structure": "BlockDiagonal(4)"}
        >>> print(p.Instantiate().vars.c_matrix_tfvar.shape)
        (4, 2, 4)
    """
    _patch()
    if fast is not None:
        native_loop.settings.dense_too = bool(fast)


@functools.cache
def _patch() -> None:
    _check_version()
    # The base class comes first, since the wrappers of the subclasses keep the method that they
    # find. Each layer's constructor ends by calling `_VerifyVarsAndTheta`.
    wrap(base_layer.BaseLayer, "_VerifyVarsAndTheta", _finish)
    wrap(base_layer.BaseLayer, "AddChild", _add_child)
    wrap(base_layer.BaseLayer, "CreateVariable", _create_plain_variable)
    for cls in supported.LAYERS:
        wrap(cls, "__init__", _initialize)
        wrap(cls, "CreateVariable", _create_variable)
        wrap(cls, "AddGlobalVN", _if_compressed(_add_noise))
    for cls in supported.WITHOUT_PARAMS:
        cls.Params = classmethod(functools.partial(_pruning_params, cls.Params.__func__))
    for cls in _OTHERS:
        wrap(cls, "__init__", _initialize_other)
    replacements: list[tuple[type, str, Callable[..., Any]]] = [
        (batch_major_attention.MultiHeadedProjectionLayer, "FProp", products.project_heads),
        (rnn_cell.LSTMCellSimple, "_Mix", products.mix),
        (lstm_frnn_layer.LSTMCellExt, "ProjectInputSequence", products.project_inputs),
        (lstm_frnn_layer.LSTMCellExt, "_MixWithProjectedInput", products.mix_with_projected),
        (layers.SimpleFullSoftmax, "DenseWeights", softmax.dense_weights),
        (layers.SimpleFullSoftmax, "Logits", softmax.logits),
        (layers.SimpleFullSoftmax, "SimpleLogits", softmax.simple_logits),
        (layers.SimpleFullSoftmax, "_LogitsUsingConcatenatedWeightsHelper", softmax.limited_logits),
        (layers.SimpleFullSoftmax, "_XentLossByChunk", softmax.by_chunk),
        (layers.SimpleFullSoftmax, "_FProp2D", softmax.losses),
        (layers.SimpleEmbeddingLayer, "_FpropImpl", products.look_up),
        (
            layers.SimpleEmbeddingLayer,
            "EmbLookupDefaultThetaOnCpu",
            lambda _, self, ids: self.EmbLookupDefaultTheta(ids),
        ),
    ]
    for cls, name, replacement in replacements:
        wrap(cls, name, _if_compressed(replacement))
    wrap(py_utils, "Matmul", products.multiply)
    wrap(py_utils, "ProjectLastDim", products.project)
    wrap(base_model.BaseTask, "_GetMaskUpdateOp", lambda _, task: training.task_update(task))
    wrap(base_model.BaseTask, "_FPropResult", training.add_sparsity)
    wrap(learner.Learner, "_ComputeLossesAndGradients", training.note_gradients)
    wrap(layers.SharedSoftmaxLayer, "EmbLookup", softmax.tied_lookup)
    local = batch_major_attention.LocalSelfAttention
    wrap(local, "_DotAtten", local_attention.attend)
    wrap(local, "_AttenLogits", local_attention.logits)
    wrap(
        batch_major_attention.LocalSelfAttentionXL, "_AttenLogits", local_attention.relative_logits
    )
    wrap(local, "_AttenContext", local_attention.weighted_values)
    wrap(attention_util, "ExtractBlockContext", local_attention.block_context)
    wrap(recurrent, "Recurrent", native_loop.recurrent)
    exporter = inference_graph_exporter.InferenceGraphExporter
    patching.require(exporter, "Export")
    exporter.Export = classmethod(tracing.exporting_to("lingvo")(exporter.Export.__func__))
    checkpoint_types.accept_int32()
    wrap(saver.Saver, "Restore", checkpoint_types.restore_in_session)
    wrap(predictor.Predictor, "_LoadCheckpoint", checkpoint_types.restore_in_session)
    patching.require(pruning_utils, "PruningOp", "AddToPruningCollections")
    pruning_utils.PruningOp = _PruningOp
    pruning_utils.AddToPruningCollections = _PruningOp.ApplyPruning


def _check_version() -> None:
    """A missing method is an error, but one that has only changed would go unnoticed."""
    installed, tested = patching.version("lingvo"), patching.TESTED["lingvo"]
    if installed != tested:
        warnings.warn(
            f"compressproj replaces methods of Lingvo {tested}, but found Lingvo {installed}, "
            f"where compressed layers may compute something else; install lingvo=={tested}.",
            stacklevel=4,
        )


class _PruningOp:
    """Replaces Lingvo's `PruningOp`, which only tasks and incompressible layers still call."""

    Setup = staticmethod(lambda *_: None)
    ApplyPythonUpdate = staticmethod(lambda: False)

    @staticmethod
    def ApplyPruning(*_: object, **__: object) -> None:
        _refuse(tf.compat.v1.get_variable_scope().name)


def _refuse(name: str) -> NoReturn:
    names = ", ".join(cls.__name__ for cls in supported.LAYERS)
    raise ValueError(
        f"{name} cannot be compressed; remove its pruning_hparams_dict and apply_pruning "
        f"switches, or use one of {names}."
    )


def _if_compressed(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Limits `replacement` to compressed layers. Any other layer keeps the stock method."""

    def choose(
        stock: Callable[..., Any], self: base_layer.BaseLayer, *arguments: Any, **named: Any
    ) -> Any:
        if slots.is_stock(self):
            return replacement(stock, self, *arguments, **named)
        return stock(self, *arguments, **named)

    return choose


def _pruning_params(stock: Callable[..., hyperparams.Params], cls: type) -> hyperparams.Params:
    p = stock(cls)
    p.Define("pruning_hparams_dict", None, "How the weight is compressed.")
    p.Define("apply_pruning", False, "Whether to use the pruning_hparams_dict of the task.")
    return p


def _initialize_other(
    stock: Callable[..., None], self: base_layer.BaseLayer, params: hyperparams.Params
) -> None:
    if switched_on(params, ("pruning_hparams_dict", *_SWITCHES)):
        _refuse(params.name)
    stock(self, params)


def _initialize(
    stock: Callable[..., None],
    self: base_layer.BaseLayer,
    params: hyperparams.Params,
    *arguments: Any,
    **named: Any,
) -> None:
    params = _with_template(self, params)
    switches = switched_on(params, _SWITCHES)
    if not switched_on(params, ["pruning_hparams_dict"]) and not switches:
        # Lingvo takes an empty dict for on in some places, and for off in others.
        if "pruning_hparams_dict" in params and params.pruning_hparams_dict is not None:
            params = params.Copy().Set(pruning_hparams_dict=None)
        stock(self, params, *arguments, **named)
        return
    hparams = params.pruning_hparams_dict or _hparams_of_the_task(params.name)
    plain = params.Copy().Set(pruning_hparams_dict=None, **dict.fromkeys(switches, False))
    if "no_wm_if_compress" in plain:
        plain.no_wm_if_compress = False
    if refused := supported.refused(params):
        raise ValueError(f"{params.name} cannot be compressed with {refused[0]}; turn that off.")
    if switches == ["apply_pruning_to_projection"] and not params.num_hidden_nodes:
        raise ValueError(
            f"{params.name} has apply_pruning_to_projection=True but no projection; set "
            "num_hidden_nodes, or use apply_pruning."
        )
    # The older switches ask for each of the LSTM's matrices on its own.
    spared = {"wm": "apply_pruning", "w_proj": "apply_pruning_to_projection"} if switches else {}
    vars(self)["_compressproj_spared"] = [
        name for name, switch in spared.items() if switch not in switches
    ]
    vars(self)["_compressproj_hparams"] = hparams
    stock(self, plain, *arguments, **named)


def _with_template(layer: base_layer.BaseLayer, params: hyperparams.Params) -> hyperparams.Params:
    """`SingleHeadedAttention` has a `proj_tpl` like any attention, but builds linear layers."""
    above = [each for each in base_layer._LAYER_STACK.stack if each is not layer]
    if not above or not isinstance(above[-1], batch_major_attention.SingleHeadedAttention):
        return params
    template = above[-1].params.proj_tpl
    settings = switched_on(template, ("pruning_hparams_dict", "apply_pruning"))
    return params.Copy().Set(**{name: template.Get(name) for name in settings})


def _hparams_of_the_task(name: str) -> Mapping[str, Any] | str:
    for parent in reversed(base_layer._LAYER_STACK.stack):
        if isinstance(parent, base_model.BaseTask) and parent.params.train.pruning_hparams_dict:
            return parent.params.train.pruning_hparams_dict
    raise ValueError(
        f"{name} has apply_pruning=True but no schedule; set pruning_hparams_dict on it, or on the "
        "train params of its task."
    )


def _finish(stock: Callable[..., None], self: base_layer.BaseLayer) -> None:
    """Checks that the layers above can bear this one's structures, and has `theta` translated."""
    for slot in slots.slots(self).values():
        if obstacle := supported.obstacle(self, slot.structure, slot.shape):
            raise ValueError(
                f"{self.path} cannot be compressed with {slot.structure}, since {obstacle}; use "
                "compression_option=10 with block_method='loop', or leave it dense."
            )
    plans.announce(self)
    if self.parent is None:  # Only now, since a model may give one task the layers of another.
        training.check_reach(self)
    reading.watch(self)
    stock(self)


def _add_child(
    stock: Callable[..., None],
    self: base_layer.BaseLayer,
    name: str,
    children: object,
) -> None:
    """Watches the parents anew, since a model may give one built task the layers of another."""
    stock(self, name, children)
    for layer in (self, *slots.ancestors(self)):
        reading.watch(layer)


def _create_plain_variable(
    stock: Callable[..., None], self: base_layer.BaseLayer, name: str, *arguments: Any, **named: Any
) -> None:
    if name not in slots.slots(self):
        slots.claim(self, name, None)
    stock(self, name, *arguments, **named)


def _create_variable(
    stock: Callable[..., None],
    self: base_layer.BaseLayer,
    name: str,
    var_params: hyperparams.Params,
    **named: Any,
) -> None:
    structure, shard = _structure_for(self, name, var_params), name.removeprefix("weight_")
    if structure is None or (structure == Dense() and projects_heads(self)):
        stock(self, name, var_params, **named)
        return
    if name == "w_proj":
        form = "proj_{}"
    elif shard.isdigit() and self.params.num_shards > 1:
        form = "{}_" + shard
    else:
        form = "{}"
    slots.create(self, name, structure, var_params, form)
    if name == "wm" and isinstance(self, rnn_cell.LSTMCellSimple):
        # Without this, the cell would look for `vars.wm` to write its summaries.
        self._params.no_wm_if_compress = True
        if isinstance(structure, BlockDiagonal) and structure.num_blocks > 1:
            warnings.warn(
                f"{self.path}: {structure} on the one matrix [x, m] → gates leaves some gates "
                "blind to x and others to m; compressproj.lingvo.LSTM gives every gate both.",
                stacklevel=2,
            )


def _structure_for(
    layer: base_layer.BaseLayer, name: str, dense: hyperparams.Params
) -> Structure | None:
    """A layer's own hparams come before the plan of `compress`."""
    if not supported.takes_structure(layer, name):
        return None
    if "_compressproj_hparams" not in vars(layer):
        return plans.structure_for(layer, name, dense.shape)
    if name in layer._compressproj_spared:
        return None
    return from_hparams(layer._compressproj_hparams, slots.scoped(name))


def _add_noise(
    stock: Callable[..., py_utils.NestedMap], self: base_layer.BaseLayer, theta: py_utils.NestedMap
) -> py_utils.NestedMap:
    if slots.noisy(self.params) and not self.do_eval:
        raise ValueError(f"{self.path} cannot be compressed with variational noise; turn vn off.")
    noisy = stock(self, reading.bound(self, theta))
    theta.update({key: noisy[key] for key in noisy if key not in slots.slots(self)})
    return theta
