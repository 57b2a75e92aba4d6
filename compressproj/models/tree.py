"""The layers of a model by path, and the matrices of each, structured or plain."""

from collections.abc import Iterator

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2, tracking
from compressproj.core.shapes import Patch
from compressproj.core.theta import part
from compressproj.layers import StructuredLayer, counterparts
from compressproj.layers.weight import Weight
from compressproj.structures.matrices import Held


def check_model(model: object, name: str = "model") -> None:
    if not isinstance(model, Layer):
        legacy = keras2.is_a(model, "Layer")
        remedy = "; convert a tf_keras model with cp.from_tfmot" if legacy else ""
        raise ValueError(f"{name} must be a Keras 3 model or layer, got {type(model)}{remedy}.")
    if not model.built and not model.weights:
        raise ValueError(f"{model.name!r} has no weights yet; build it, or call it once, first.")


def walk(model: Layer, *, parts: bool = False) -> Iterator[tuple[str, Layer]]:
    """Each layer once, with its path: the names from below `model` down to it.

    A user knows a recurrent layer's cell, a compressed weight and whatever a structured layer holds
    as parts of their layer. Keras counts them as layers, and with `parts` so does the walk.
    """
    seen, pending = {id(model)}, [("", model)]
    while pending:
        path, layer = pending.pop()
        yield path or model.name, layer
        held = tracking.sublayers(layer) if parts else _children(layer)
        children = [child for child in held if id(child) not in seen]
        seen.update(map(id, children))
        pending += [(f"{path}/{c.name}".removeprefix("/"), c) for c in reversed(children)]


def layers(model: Layer) -> list[Layer]:
    """`model` and all that Keras counts as a layer inside it."""
    return [layer for _, layer in walk(model, parts=True)]


def paths(model: Layer) -> dict[int, str]:
    """The path of each layer, by its `id`."""
    return {id(layer): path for path, layer in walk(model)}


def is_stateful(layer: Layer) -> bool:
    """Whether a layer carries a state from call to call.

    Such layers share no base class. Keras' own, ours and users' all say so by this attribute.
    """
    return bool(getattr(layer, "stateful", False))


def resources(model: Layer) -> list[object]:
    """The lookup tables, modules and plain variables that the layers keep beside Keras' own."""
    kinds = (tf.saved_model.experimental.TrackableResource, tf.Variable, tf.Module)
    held = [value for layer in layers(model) for value in vars(layer).values()]
    containers = [tracking.unwrapped(v) for v in held if isinstance(v, list | tuple | dict)]
    held += [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
    return [value for value in held if isinstance(value, kinds)]


def matrices(layer: Layer) -> dict[str, Held]:
    """The layer's own matrices, by name. Its sublayers have theirs."""
    found: dict[str, Held] = {}
    for variable in [] if isinstance(layer, StructuredLayer) else variables(layer):
        if _is_matrix(variable):
            name = variable.name
            found[f"{name}_{len(found)}" if name in found else name] = _plain(layer, variable)
    return found | structured_matrices(layer)


def structured_matrices(layer: Layer) -> dict[str, Held]:
    """Those of the layer's own matrices that have a structure."""
    weights = [child for child in _sublayers(layer) if isinstance(child, Weight)]
    return {
        name: Held(*matrix, part(owner.theta, name), owner)
        for owner in ([layer] if isinstance(layer, StructuredLayer) else weights)
        for name, matrix in owner.matrices.items()
    }


def vectors(layer: Layer) -> list[keras.Variable]:
    """The layer's own weights that are no matrices."""
    if isinstance(layer, StructuredLayer):
        theta = layer.theta if layer.matrices else {}
        return [value for key, value in theta.items() if "/" not in key]
    return [variable for variable in variables(layer) if not _is_matrix(variable)]


def variables(layer: Layer) -> list[keras.Variable]:
    """The layer's own variables, with those of its cell."""
    return [variable for piece in _pieces(layer) for variable in tracking.own_variables(piece)]


def _pieces(layer: Layer) -> list[Layer]:
    return [layer, layer.cell] if isinstance(layer, keras.layers.RNN) else [layer]


def _sublayers(layer: Layer) -> list[Layer]:
    pieces = _pieces(layer)
    return [c for piece in pieces for c in tracking.sublayers(piece) if c not in pieces]


def _children(layer: Layer) -> list[Layer]:
    if isinstance(layer, StructuredLayer):
        return []
    return [child for child in _sublayers(layer) if not isinstance(child, Weight)]


def _is_matrix(variable: keras.Variable) -> bool:
    wide_axes = sum(size > 1 for size in variable.shape)
    if variable.ndim < 2 or 0 in variable.shape or "float" not in variable.dtype:
        return False
    if variable.name.startswith(("lora_kernel_", "lora_embeddings_", "relative_keys")):
        return False
    return "kernel" in variable.name or (wide_axes > 1 and "bias" not in variable.name)


def as_stored(layer: Layer, variable: keras.Variable) -> Held:
    """A plain weight as a matrix, with its axes in the order in which the layer has them."""
    return Held.plain(variable, _gates(layer, variable), _patch(layer, variable))


def _gates(layer: Layer, variable: keras.Variable) -> int:
    """The equal runs of the weight's outputs. Keras does not oblige a cell to state its `units`."""
    units = getattr(layer.cell, "units", None) if isinstance(layer, keras.layers.RNN) else None
    return variable.shape[-1] // units if units and variable.shape[-1] % units == 0 else 1


def _patch(layer: Layer, variable: keras.Variable) -> Patch | None:
    """The positions that a convolution's kernel reads.

    Convolutions share no base class, least of all users' own. They share their options' names.
    """
    if variable.ndim <= 2 or not hasattr(layer, "kernel_size"):
        return None
    layout = "transposed" if hasattr(layer, "output_padding") else "by_position"
    return Patch(tuple(variable.shape[:-2]), layout)


def _plain(layer: Layer, variable: keras.Variable) -> Held:
    """A plain weight as a matrix, in the order of the layer's counterpart if it has one."""
    held = as_stored(layer, variable)
    if (kind := counterparts.find(layer)) is None:
        return held
    matrix = kind.matrix_of(layer, held.theta["w"].reshape(variable.shape))
    patch = held.shape.patch and held.shape.patch._replace(layout="by_channel")
    return Held.plain(matrix, held.shape.groups, patch)._replace(source=variable)
