"""Finds out, by running it, what an operation without weights does with its inputs' units."""

from collections.abc import Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from compressproj.models import isolation
from compressproj.models.nodes import GraphTensor, Node

# "paired": output i comes from feature i of each input. "joined": the inputs' features follow each
# other, as often as fills the output.
Passage = Literal["paired", "joined"]

_UNKNOWN_SIZE = 12


def passage(node: Node, carriers: Sequence[GraphTensor]) -> Passage | None:
    """How the last axes of `carriers` reach the node's one output, or None if in neither way.

    The test takes half the features out of each carrier, and turns the others round. The output
    must then change in just that way.
    """
    if not isinstance(node.outputs, GraphTensor) or not carriers:
        return None
    rng = np.random.default_rng(0)
    widths = [value.spec.shape[-1] for value in carriers]
    taken = [np.arange(width // 2, width)[::-1] for width in widths]
    by_index = {value.index: own for value, own in zip(carriers, taken, strict=True)}
    try:
        made = {value.index: _made_up(value.spec, rng) for value in node.inputs}
        cut = made | {
            index: tf.gather(made[index], own, axis=-1) for index, own in by_index.items()
        }
        with isolation.preserved(), keras.StatelessScope():
            whole, narrow = (
                np.asarray(node.run([given[value.index] for value in node.inputs]), np.float32)
                for given in (made, cut)
            )
    except Exception:  # It has its width written into it.
        return None
    joined = np.concatenate(
        [s + own for s, own in zip(np.cumsum([0, *widths]), taken, strict=False)]
    )
    width = whole.shape[-1] if whole.ndim > 1 else 0
    guesses: dict[Passage, np.ndarray] = {}
    if set(widths) == {width}:
        guesses["paired"] = taken[0]
    if width and width % sum(widths) == 0:
        guesses["joined"] = (np.arange(0, width, sum(widths))[:, None] + joined).ravel()
    for name, places in guesses.items():
        expected = whole[..., places]
        if expected.shape == narrow.shape and np.allclose(expected, narrow, 1e-5, 1e-7):
            return name
    return None


def _made_up(spec: tf.TensorSpec, rng: np.random.Generator) -> tf.Tensor:
    shape = [_UNKNOWN_SIZE if size is None else size for size in spec.shape]
    return tf.cast(
        rng.uniform(0.1, 0.9, shape) if spec.dtype.is_floating else np.ones(shape), spec.dtype
    )
