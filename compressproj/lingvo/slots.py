"""The variables of a structured matrix inside a Lingvo layer."""

import dataclasses
import functools
import math
import secrets
from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from lingvo.core import cluster_factory, gshard_layers, py_utils
from lingvo.core.base_layer import BaseLayer
from lingvo.core.hyperparams import Params

from compressproj.backend import tracing
from compressproj.core import checkpoints
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, Tensors, Theta, Variable
from compressproj.structures import Pruned, Structure
from compressproj.structures.base import checked_variables


@dataclasses.dataclass(frozen=True)
class Slot:
    structure: Structure
    shape: Shape
    names: dict[str, str]  # the layer's name for each entry of the structure's theta
    dense_name: str  # of the variable that a dense layer would have, in a checkpoint
    stack: tuple[int, ...]  # the axes that a repeating layer puts in front of each variable
    vectorized: bool  # under `tf.vectorized_map`, which has no rule for the native ops

    @property
    def is_probed(self) -> bool:
        return any(variable.probe for variable in self.structure.variables(self.shape).values())

    def path(self, wanted: str = "auto") -> str:
        return _path(self.vectorized, wanted)

    def tapped(self, theta: Theta) -> Theta:
        """The structure's `theta` for one call.

        Lingvo takes gradients of trainable variables alone. So the weight stands in the probe's
        place, and gets the probe's gradient.
        """
        if not self.is_probed or tracing.exporting() or cluster_factory.Current().do_eval:
            return theta
        w = tf.convert_to_tensor(theta["w"])
        assert isinstance(self.structure, Pruned)
        return self.structure.tap({**theta, "w": tf.stop_gradient(w), "gradient": w}, self.shape)

    def theta(self, theta: py_utils.NestedMap) -> Tensors:
        """From the layer's theta, or from its vars."""
        return {key: theta[name] for key, name in self.names.items()}

    def stacked(self, copies: Sequence[Arrays]) -> Arrays:
        """The variables' values, from those of each repeat."""
        return {
            key: np.reshape([copy[key] for copy in copies], (*self.stack, *np.shape(value)))
            for key, value in copies[0].items()
        }


def slots(layer: BaseLayer) -> dict[str, Slot]:
    """By the name of the dense variable that each stands for."""
    return vars(layer).get("_compressproj_slots", {})


def path_of(layer: BaseLayer) -> str:
    """The path that the layer's products ask for, whether or not it is compressed."""
    return _path(_is_vectorized(layer), "auto")


def _path(vectorized: bool, wanted: str) -> str:
    return "einsum" if wanted == "auto" and (vectorized or py_utils.use_tpu()) else wanted


def _is_vectorized(layer: BaseLayer) -> bool:
    pipeline = gshard_layers.LayerwiseShardablePipelinedLayer
    return any(isinstance(parent, pipeline) for parent in ancestors(layer))


def is_stock(layer: BaseLayer) -> bool:
    """Whether it is one of Lingvo's own layers, compressed by its hparams."""
    return "_compressproj_hparams" in vars(layer)


def descendants(layer: BaseLayer) -> Iterator[BaseLayer]:
    yield layer
    for child in py_utils.Flatten(layer.children):
        yield from descendants(child)


def ancestors(layer: BaseLayer) -> Iterator[BaseLayer]:
    while (layer := layer.parent) is not None:
        yield layer


def quantized(params: Params) -> list[str]:
    """The names of the quantization domains that are set."""
    return [f"qdomain.{name}" for name, value in params.qdomain.IterParams() if value is not None]


def noisy(params: Params) -> bool:
    """Whether variational noise is on."""
    return bool(params.vn.scale is not None and (params.vn.global_vn or params.vn.per_step_vn))


def scoped(name: str) -> str:
    """The name that a variable made here would have in a checkpoint."""
    return f"{tf.compat.v1.get_variable_scope().name}/{name}/var".removeprefix("/")


def renamed(name: str) -> str:
    """`scoped`, after the rules by which a model renames its variables to share them."""
    return f"{py_utils.GetVariableName(scoped(name).removesuffix('/var'))}/var"


def claim(layer: BaseLayer, name: str, form: tuple[Structure | str, ...] | None) -> None:
    """Refuses to share a weight by its name with a layer that stores it in another form.

    A dense layer, whose `form` is None, would read the unmasked weight, or not be tied at all.
    """
    store, variable = py_utils._GetVariableStore(), renamed(name)
    if store is None:
        return
    claims = store.setdefault("compressproj claims", {})
    shares = tf.compat.v1.get_variable_scope().reuse or py_utils.GetOpportunisticVariableReuse()
    if shares and variable in claims and claims[variable][1] != form:
        raise ValueError(
            f"{layer.path} shares {variable} with {claims[variable][0]}, but not its compression; "
            "give both the same pruning_hparams_dict, and share all of their variables."
        )
    claims[variable] = layer.path, form


def create(
    layer: BaseLayer,
    name: str,
    structure: Structure,
    dense: Params,
    form: str = "{}",
    groups: int = 1,
) -> None:
    """Creates the structure's variables in place of one with the `WeightParams` `dense`.

    An entry "w" takes `name`. The names of the others are put into `form`.
    """
    sizes = [int(size) for size in py_utils.ToStaticShape(dense.shape)]
    try:
        shape = Shape(sizes[0], sizes[1], groups)
        variables = checked_variables(structure, shape)
        if not isinstance(structure, Pruned) and any(v.probe for v in variables.values()):
            raise ValueError(f"{structure} needs a Keras optimizer; use a method that does not.")
    except ValueError as error:
        raise ValueError(f"{layer.path}.{name}: {error}") from None
    names = {key: name if key == "w" else form.format(_spelling(key)) for key in variables}
    claim(layer, name, (structure, *map(renamed, names.values())))
    stack = tuple(py_utils.GetVariableShapePrefixes())
    slot = Slot(structure, shape, names, renamed(name), stack, _is_vectorized(layer))
    vars(layer).setdefault("_compressproj_slots", {})[name] = slot
    repeats = range(math.prod(slot.stack))
    values = slot.stacked([_initial(layer, name, slot, dense, repeat) for repeat in repeats])
    created = dict(names)
    if isinstance(structure, Pruned):  # So that a checkpoint explains it.
        variables["layout"], created["layout"] = (
            Variable((4,), "int32", False),
            f"{names['mask']}_layout",
        )
        block = structure.grid(shape).block
        values["layout"] = np.array([checkpoints.MASK_FORMAT, *block, groups], np.int32)
    for key, variable in variables.items():
        floating = np.dtype(variable.dtype).kind == "f"
        params = py_utils.WeightParams(
            shape=list(variable.shape),
            init=py_utils.WeightInit.CustomVarInit(functools.partial(_constant, values[key])),
            dtype=dense.dtype if floating else tf.as_dtype(variable.dtype),
            collections=dense.collections,
        )
        BaseLayer.CreateVariable(layer, created[key], params, trainable=variable.trainable)


def _spelling(key: str) -> str:
    if key in ("b_matrix", "c_matrix", "d_matrix", "c_mask"):
        return f"{key}_tfvar"
    return {"step": "pruning_step", "values": "kept_values"}.get(key, key)


def _initial(layer: BaseLayer, name: str, slot: Slot, dense: Params, repeat: int) -> Arrays:
    """A random `params_init` sets the output variance; any other gives the matrix to fit."""
    structure, shape = slot.structure, slot.shape
    init, sizes = dense.init, [shape.inputs, shape.outputs]
    seeds = (init.seed, layer.params.random_seed, tracing.global_seed())
    seed = next((s for s in seeds if s is not None), secrets.randbits(31))
    variable = f"{scoped(name)}/{repeat}" if repeat else scoped(name)  # It seeds the draw.
    with tracing.eagerly():
        pair = py_utils._GenerateStatelessRngSeed(variable, seed % 2**31)
        draw = py_utils._CreateVarInitStateless(
            variable, init.method, sizes, sizes[0], pair, init.scale, tf.float32, init.custom_v_init
        )
        matrix = np.asarray(draw(sizes, tf.float32) if callable(draw) else draw, np.float32)
        if init.method.startswith(("constant", "custom", "category", "uniform_positive")):
            return structure.from_dense(matrix, shape)
        rng = np.random.default_rng(np.abs(pair.numpy()))
        return structure.init(shape, Draw(rng, float(np.sqrt(np.mean(matrix**2))), lambda: matrix))


def _constant(value: np.ndarray, shape: Sequence[int], dtype: tf.DType, **_: object) -> tf.Tensor:
    return tf.broadcast_to(tf.cast(value, dtype), shape)
