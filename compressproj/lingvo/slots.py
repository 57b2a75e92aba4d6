"""The variables of a structured matrix inside a Lingvo layer."""

import dataclasses
import functools
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from lingvo.core import base_layer, py_utils

from compressproj import checkpoints, tracing
from compressproj.structures import Draw, Pruned, Shape, Structure, Variable
from compressproj.structures.base import Arrays, checked_variables


@dataclasses.dataclass(frozen=True)
class Slot:
    structure: Structure
    shape: Shape
    names: dict[str, str]  # the layer's name for each entry of the structure's theta
    dense_name: str  # of the variable that a dense layer would have, in a checkpoint

    def theta(self, theta: Any) -> dict[str, Any]:
        """From the layer's theta, or from its vars."""
        own = {key: theta[name] for key, name in self.names.items()}
        return own["w"].parts[0][1] if isinstance(own.get("w"), Product) else own


def slots(layer: Any) -> dict[str, Slot]:
    """By the name of the dense variable that each stands for."""
    return vars(layer).get("_compressproj_slots", {})


def descendants(layer: Any) -> Iterator[Any]:
    yield layer
    for child in layer.children.Flatten():
        yield from descendants(child)


def path(wanted: str = "auto") -> str:
    return "einsum" if py_utils.use_tpu() and wanted == "auto" else wanted


def quantized(params: Any) -> list[str]:
    """The names of the quantization domains that are set."""
    return [f"qdomain.{name}" for name, value in params.qdomain.IterParams() if value is not None]


def noisy(params: Any) -> bool:
    """Whether variational noise is on."""
    return bool(params.vn.scale is not None and (params.vn.global_vn or params.vn.per_step_vn))


def scoped(name: str) -> str:
    """The name that a variable made here would have in a checkpoint."""
    return f"{tf.compat.v1.get_variable_scope().name}/{name}/var".removeprefix("/")


def create(
    layer: Any, name: str, structure: Structure, dense: Any, form: str = "{}", groups: int = 1
) -> None:
    """Creates the structure's variables in place of one with the `WeightParams` `dense`.

    An entry "w" takes `name`. The names of the others are put into `form`.
    """
    sizes = [int(size) for size in py_utils.ToStaticShape(dense.shape)]
    try:
        shape = Shape(sizes[0], sizes[1], groups)
        variables = checked_variables(structure, shape)
        if structure.needs_optimizer or any(variable.probe for variable in variables.values()):
            raise ValueError(f"{structure} needs a Keras optimizer; use a method that does not.")
    except ValueError as error:
        raise ValueError(f"{layer.path}.{name}: {error}") from None
    names = {key: name if key == "w" else form.format(_spelling(key)) for key in variables}
    values = _initial(layer, name, structure, shape, dense)
    created = dict(names)
    if "mask" in variables and isinstance(structure, Pruned):  # So that a checkpoint explains it.
        variables["layout"], created["layout"] = (
            Variable((4,), "int32", False),
            f"{names['mask']}_layout",
        )
        values["layout"] = np.array([checkpoints.MASK_FORMAT, *structure.block, groups], np.int32)
    for key, variable in variables.items():
        floating = np.dtype(variable.dtype).kind == "f"
        params = py_utils.WeightParams(
            shape=list(variable.shape),
            init=py_utils.WeightInit.CustomVarInit(functools.partial(_constant, values[key])),
            dtype=dense.dtype if floating else tf.as_dtype(variable.dtype),
            collections=dense.collections,
        )
        base_layer.BaseLayer.CreateVariable(
            layer, created[key], params, trainable=variable.trainable
        )
    vars(layer).setdefault("_compressproj_slots", {})[name] = Slot(
        structure, shape, names, scoped(name)
    )


class Product:
    """Stands in `theta` for a dense weight: one matrix, or the shards of one.

    The stock layers' products go through `times`. Any other op reads it as the dense matrix.
    """

    name = "compressed"  # Lingvo logs it.

    def __init__(self, parts: Sequence[tuple[Slot, dict[str, Any]]]) -> None:
        self.parts = parts
        self.dtype = next(v.dtype.base_dtype for v in parts[0][1].values() if v.dtype.is_floating)

    def times(self, x: tf.Tensor) -> tf.Tensor:
        results = [s.structure.apply(theta, x, s.shape, path()) for s, theta in self.parts]
        return tf.concat(results, -1) if len(results) > 1 else results[0]

    def dense(self, *_: Any, **__: Any) -> tf.Tensor:
        return tf.concat([s.structure.to_dense(theta, s.shape) for s, theta in self.parts], 1)


tf.register_tensor_conversion_function(Product, Product.dense)


def bound(layer: Any, theta: Any) -> Any:
    """`theta`, with a `Product` under the name of each dense weight."""
    theta = theta.copy()
    for name, slot in slots(layer).items():
        if all(n in theta for n in slot.names.values()) and not isinstance(
            theta.get(name), Product
        ):
            theta[name] = Product([(slot, slot.theta(theta))])
    return theta


def _spelling(key: str) -> str:
    if key in ("b_matrix", "c_matrix", "d_matrix", "c_mask"):
        return f"{key}_tfvar"
    return {"step": "pruning_step", "values": "kept_values"}.get(key, key)


def _initial(layer: Any, name: str, structure: Structure, shape: Shape, dense: Any) -> Arrays:
    """A random `params_init` sets the output variance; any other gives the matrix to fit."""
    init, sizes = dense.init, [shape.inputs, shape.outputs]
    seeds = (init.seed, layer.params.random_seed, tracing.global_seed())
    seed = next((s for s in seeds if s is not None), secrets.randbits(31))
    variable = scoped(name)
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


def _constant(value: np.ndarray, shape: Any, dtype: tf.DType, **_: Any) -> tf.Tensor:
    return tf.broadcast_to(tf.cast(value, dtype), shape)
