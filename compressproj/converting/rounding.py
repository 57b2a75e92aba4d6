"""Puts int8's rounding into a model's forward pass, and takes it out again."""

from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.core.theta import Arrays
from compressproj.layers.embedding import EmbeddingLayer
from compressproj.models.nests import Nest
from compressproj.structures import Structure
from compressproj.structures.matrices import Held
from compressproj.structures.rounded import Rounded
from compressproj.training import updates


def with_rounding(model: Layer, *, inputs: bool = True, sample: Nest = None) -> Layer:
    """A frozen copy to fine-tune for int8: its products round as the runtime's will.

    The gradients pass through the rounding, and train weights that stay in float32. With `inputs`
    off only the weights are rounded, which keeps the native loop. Embeddings are left as they are.
    `sample` is that of `compress`.
    """

    def change(held: Held) -> tuple[Structure, Arrays]:
        structure, theta = _unrounded(held)
        if isinstance(held.source, EmbeddingLayer):
            return structure, theta
        return Rounded(structure, inputs=inputs), theta

    frozen = compressing.freeze(model, sample=sample)
    return compressing.transformed(compressing.with_stand_ins(frozen, sample=sample), change)


def has_rounding(model: Layer) -> bool:
    layers = updates.structured_layers(model)
    return any(isinstance(m.structure, Rounded) for each in layers for m in each.matrices.values())


def without_rounding(model: Layer) -> Layer:
    """A frozen copy, with the weights as they are before they are rounded."""
    return compressing.transformed(model, _unrounded)


def _unrounded(held: Held) -> tuple[Structure, Arrays]:
    structure = held.structure.structure if isinstance(held.structure, Rounded) else held.structure
    return structure.freeze(held.theta, held.shape)
