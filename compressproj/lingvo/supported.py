"""Which of Lingvo's weights can take a structure, and what rules that out."""

from collections.abc import Sequence

from lingvo.core import batch_major_attention, builder_layers, gshard_layers, layers, rnn_cell
from lingvo.core.base_layer import BaseLayer
from lingvo.core.hyperparams import Params

from compressproj.core.shapes import Shape
from compressproj.lingvo import slots
from compressproj.structures import Structure

# Lingvo gives these two no pruning params, so `install` defines them.
WITHOUT_PARAMS = (batch_major_attention.MultiHeadedProjectionLayer, builder_layers.LinearLayer)
LAYERS = (
    layers.ProjectionLayer,
    rnn_cell.LSTMCellSimple,
    layers.SimpleFullSoftmax,
    layers.SimpleEmbeddingLayer,
    *WITHOUT_PARAMS,
)
_REFUSED = (
    "weight_norm",
    "use_blocked_matmul",
    "use_block_diagonal_matmul",
    "bn_fold_weights",
    "use_3d_weight_tensor",
    "enable_vn",
)


def takes_structure(layer: BaseLayer, weight: str) -> bool:
    is_shard = weight.removeprefix("weight_").isdigit()
    return isinstance(layer, LAYERS) and (weight in ("w", "wm", "w_proj") or is_shard)


def switched_on(params: Params, names: Sequence[str]) -> list[str]:
    return [name for name in names if name in params and params.Get(name)]


def refused(params: Params) -> list[str]:
    """The params that are set, and cannot go with compression."""
    mesh = [] if params.device_mesh is None else ["device_mesh"]
    return [*switched_on(params, _REFUSED), *mesh, *slots.quantized(params)]


def obstacle(layer: BaseLayer, structure: Structure, shape: Shape) -> str | None:
    """Says what a layer above does to the variables under it, if the structure cannot bear that."""
    variables = structure.variables(shape).values()
    for parent in slots.ancestors(layer):
        p = parent.params
        if isinstance(parent, builder_layers.SoftCondLayer) and len(variables) > 1:
            return (
                f"{parent.path} averages each variable over its experts, which does not average "
                "their matrices"
            )
        if (
            isinstance(parent, gshard_layers.LayerwiseShardablePipelinedLayer)
            and not all(variable.trainable for variable in variables)
            and p.single_stage_body is not None
            and (not p.shard_stages_1d or p.per_stage_vars or p.circular_repeat > 1)
        ):
            return f"{parent.path} takes trainable variables only"
    return None
