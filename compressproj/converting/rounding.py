"""Puts int8's rounding into a model's forward pass, and takes it out again."""

from keras.layers import Bidirectional, Layer, TimeDistributed

from compressproj.converting import compressing
from compressproj.core.nests import Nest
from compressproj.core.theta import Arrays
from compressproj.layers import Convolution, EmbeddingLayer, StructuredLayer
from compressproj.models import tree
from compressproj.structures import Structure
from compressproj.structures.matrices import Held
from compressproj.structures.rounded import Rounded

_WRAPPERS = Bidirectional, TimeDistributed


def with_rounding(model: Layer, *, inputs: bool = True, sample: Nest = None) -> Layer:
    """Returns a frozen copy of a model that rounds as int8 does, to fine-tune before export.

    The copy's matrix products round as the runtime's will in a file exported with
    `quantize="int8"`. Gradients pass through the rounding, and train weights that stay in float32.
    Embeddings are not rounded.

    Args:
        model: A built Keras 3 model or layer, which does not change.
        inputs: Whether the inputs of each product are rounded too. If false, only the weights are
            rounded, and recurrent layers keep their fast native loop.
        sample: Inputs on which the conversion is checked, in any form that `cp.compress` takes.

    Returns:
        The rounding copy, uncompiled.

    Raises:
        ValueError: If `model` is not a built Keras 3 model, or one of its layers computes something
            else once it is converted.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, name="head")])
        >>> cp.with_rounding(model).get_layer("head").structure
        Rounded(Dense())
    """

    def change(held: Held) -> tuple[Structure, Arrays]:
        structure, theta = _unrounded(held)
        if isinstance(held.source, EmbeddingLayer):
            return structure, theta
        return Rounded(structure, inputs=inputs), theta

    frozen = compressing.freeze(model, sample=sample)
    return compressing.transformed(compressing.with_stand_ins(frozen, sample=sample), change)


def rounded_layers(model: Layer) -> dict[str, bool]:
    """The paths of the layers that round their weights, with whether each rounds its inputs.

    A wrapper is one of them if what it wraps is, since an export knows only the wrapper's path.
    """
    found = {}
    for path, outer in tree.walk(model):
        for _, layer in tree.walk(outer) if isinstance(outer, _WRAPPERS) else [(path, outer)]:
            can_round = isinstance(layer, StructuredLayer) and not isinstance(layer, Convolution)
            for held in tree.structured_matrices(layer).values():
                if isinstance(held.structure, Rounded):
                    found[path] = held.structure.inputs and can_round
    return found


def without_rounding(model: Layer) -> Layer:
    """A frozen copy, with the weights as they are before they are rounded."""
    return compressing.transformed(model, _unrounded)


def _unrounded(held: Held) -> tuple[Structure, Arrays]:
    structure = held.structure.structure if isinstance(held.structure, Rounded) else held.structure
    return structure.freeze(held.theta, held.shape)
