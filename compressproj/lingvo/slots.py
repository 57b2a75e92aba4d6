"""The variables of a structured matrix inside a Lingvo layer."""

import contextlib
import dataclasses
import math
import secrets
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import tensorflow as tf
from lingvo.core import cluster_factory, gshard_layers, py_utils
from lingvo.core.base_layer import BaseLayer
from lingvo.core.hyperparams import Params

from compressproj.compat import checkpoints, tracing
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Tensors, Theta, Variable
from compressproj.lingvo import initial
from compressproj.lingvo.layouts import Layout
from compressproj.structures import Pruned, Structure
from compressproj.structures.base import checked_variables


@dataclasses.dataclass(frozen=True)
class Slot:
    structure: Structure
    shape: Shape
    layout: Layout  # of the dense weight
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
        """The structure's `theta`, out of the layer's theta or its vars."""
        return {key: theta[name] for key, name in self.names.items()}

    def stacked(self, copies: Sequence[Arrays]) -> Arrays:
        """The variables' values, from those of each repeat."""
        return {
            key: np.reshape([copy[key] for copy in copies], (*self.stack, *np.shape(value)))
            for key, value in copies[0].items()
        }


def slots(layer: BaseLayer) -> dict[str, Slot]:
    """The compressed weights of `layer`, by the name of the dense variable that each replaces."""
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
    """Whether `layer` is one of Lingvo's own layers, compressed by its hparams or a plan."""
    return "_compressproj_hparams" in vars(layer) or "_compressproj_planned" in vars(layer)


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
    layout = Layout.of(layer, dense.shape)
    try:
        shape = Shape(*layout.matrix_sizes, groups)
        variables = checked_variables(structure, shape)
        if not isinstance(structure, Pruned) and any(v.probe for v in variables.values()):
            raise ValueError(f"{structure} needs a Keras optimizer; use a method that does not.")
    except ValueError as error:
        raise ValueError(f"{layer.path}.{name}: {error}") from None
    names = {k: name if k == "w" else form.format(checkpoints.spelling(k)) for k in variables}
    claim(layer, name, (structure, *map(renamed, names.values())))
    stack = tuple(py_utils.GetVariableShapePrefixes())
    slot = Slot(structure, shape, layout, names, renamed(name), stack, _is_vectorized(layer))
    vars(layer).setdefault("_compressproj_slots", {})[name] = slot
    values, created = _initial(layer, name, slot, dense), dict(names)
    if isinstance(structure, Pruned):  # So that a checkpoint explains its pruning mask.
        variables["layout"] = Variable((4,), "int64", trainable=False)
        created["layout"] = f"{names['mask']}_layout"
        block = structure.grid(shape).block
        values["layout"] = np.array([checkpoints.MASK_FORMAT, *block, groups])
    for key, variable in variables.items():
        floating = np.dtype(variable.dtype).kind == "f"
        params = py_utils.WeightParams(
            shape=list(variable.shape),
            init=py_utils.WeightInit.CustomVarInit(_initializer(values[key])),
            dtype=dense.dtype if floating else tf.as_dtype(variable.dtype),
            collections=dense.collections,
        )
        with contextlib.nullcontext() if floating else _without_dtype_rules():
            BaseLayer.CreateVariable(layer, created[key], params, trainable=variable.trainable)


def _initial(layer: BaseLayer, name: str, slot: Slot, dense: Params) -> Tensors:
    """The initial values of a slot's variables. Each repeat has a draw of its own."""
    seeds = (dense.init.seed, layer.params.random_seed, tracing.global_seed())
    seed = next((s for s in seeds if s is not None), secrets.randbits(31)) % 2**31
    names = [scoped(name), *(f"{scoped(name)}/{i}" for i in range(1, math.prod(slot.stack)))]
    with tf.init_scope():
        copies = [
            initial.theta(slot.structure, slot.shape, slot.layout, dense.init, each, seed)
            for each in names
        ]
        return {
            key: tf.reshape(
                tf.stack([copy[key] for copy in copies]), [*slot.stack, *variable.shape]
            )
            for key, variable in slot.structure.variables(slot.shape).items()
        }


def _initializer(value: tf.Tensor) -> Callable[..., tf.Tensor]:
    """A closure, since Lingvo deep-copies its params and a graph's tensor cannot be copied."""
    return lambda shape, dtype, **_: tf.broadcast_to(tf.cast(value, dtype), shape)


@contextlib.contextmanager
def _without_dtype_rules() -> Iterator[None]:
    """Lingvo's `list_regex_dtypes` would apply to any variable whose name matches."""
    rules = py_utils._LIST_REGEX_DTYPE
    before, rules.stack = rules.stack, []
    try:
        yield
    finally:
        rules.stack = before
