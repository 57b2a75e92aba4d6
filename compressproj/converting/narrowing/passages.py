"""Runs an operation on made-up inputs, to see how the units of its inputs reach its outputs.

The node is run twice: on whole inputs, and on the second half of their units in reverse order. Its
outputs must change in just that way.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from keras.layers import Layer

from compressproj.models import isolation
from compressproj.models.nodes import GraphTensor, Node

# Under "paired", output i comes from unit i of each input. Under "joined", the inputs' units follow
# each other, once or several times.
Passage = Literal["paired", "joined"]

_UNKNOWN_SIZE = 12  # of an axis that is not fixed, in a made-up input
_UNKNOWN_IN_ATTENTION = 3  # Attention is slow, and slides no window that would need more steps.


def can_be_probed(node: Node, axis: int = -1) -> bool:
    """Whether the outputs of one run in inference show all that the node does along that axis."""
    layer, outputs = node.operation, keras.tree.flatten(node.outputs)
    if not all(isinstance(y, GraphTensor) for y in outputs) or isinstance(layer, layers.Masking):
        return False
    if isinstance(layer, layers.Dropout | layers.AlphaDropout) and layer.noise_shape is not None:
        return axis == -1 and layer.noise_shape[-1] in (None, 1)
    return not (isinstance(layer, Layer) and layer.weights)


def of_last_axes(node: Node, inputs: Sequence[GraphTensor]) -> Passage | None:
    """How the last axes of those `inputs` reach the node's output, or None if in neither way."""
    widths = [x.spec.shape[-1] for x in inputs]
    halves = [_half(width) for width in widths]
    runs = _runs(node, {x: (-1, half) for x, half in zip(inputs, halves, strict=True)})
    if len(runs) != 1:
        return None
    ((whole, narrow),) = runs
    width = whole.shape[-1] if whole.ndim > 1 else 0
    guesses: dict[Passage, np.ndarray] = {}  # the indices in `whole` that `narrow` would hold
    if set(widths) == {width}:
        guesses["paired"] = halves[0]
    if width and width % sum(widths) == 0:
        starts = np.cumsum([0, *widths[:-1]])
        once = np.concatenate([start + half for start, half in zip(starts, halves, strict=True)])
        guesses["joined"] = (np.arange(0, width, sum(widths))[:, None] + once).ravel()
    return next((key for key, own in guesses.items() if _same(whole[..., own], narrow)), None)


def equal_parts(node: Node) -> int | None:
    """The width of the equal parts into which a node such as a split or a GLU cuts its input."""
    specs = [x.spec for x in (*node.inputs, *keras.tree.flatten(node.outputs))]
    width, *parts = [spec.shape[-1] if len(spec.shape) > 1 else None for spec in specs]
    part = parts[0]
    if len(node.inputs) > 1 or len(set(parts)) > 1 or not (width and part and 1 < part < width):
        return None
    taken = (np.arange(0, width, part)[:, None] + _half(part)).ravel()
    runs = [] if width % part else _runs(node, {node.inputs[0]: (-1, taken)})
    return part if runs and all(_same(a[..., _half(part)], b) for a, b in runs) else None


def axes_of_heads(node: Node, axes: Mapping[GraphTensor, int], count: int) -> list[int] | None:
    """The axis of each output that holds the heads, if the node treats each of them alone.

    Each input in `axes` has `count` heads on its axis, or that many runs of neighbouring heads.
    """

    def half(size: int) -> np.ndarray:
        return np.arange(size).reshape(count, -1)[_half(count)].ravel()

    taken = {x: (axis, half(x.spec.shape[axis])) for x, axis in axes.items()}
    found = []
    for whole, narrow in _runs(node, taken, _UNKNOWN_IN_ATTENTION):
        fitting = [
            axis - whole.ndim
            for axis, size in enumerate(whole.shape)
            if size % count == 0 and _same(whole.take(half(size), axis), narrow, 1e-5)
        ]
        if not fitting:
            return None
        found.append(fitting[0])
    return found or None


def _half(width: int) -> np.ndarray:
    return np.arange(width // 2, width)[::-1]


def _same(expected: np.ndarray, found: np.ndarray, tolerance: float = 1e-7) -> bool:
    return expected.shape == found.shape and np.allclose(expected, found, 1e-5, tolerance)


def _runs(
    node: Node, taken: Mapping[GraphTensor, tuple[int, np.ndarray]], unknown: int = _UNKNOWN_SIZE
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each output for whole inputs, and for the `taken` indices on an axis of some. Or nothing."""
    if not taken:
        return []
    rng = np.random.default_rng(0)
    try:
        given = {x.index: _made_up(x.spec, rng, unknown) for x in node.inputs}
        halved = given | {
            x.index: tf.gather(given[x.index], indices, axis=axis)
            for x, (axis, indices) in taken.items()
        }
        with isolation.preserved(), keras.StatelessScope():
            whole, narrow = (
                keras.tree.flatten(node.run([tensors[x.index] for x in node.inputs]))
                for tensors in (given, halved)
            )
        pairs = zip(whole, narrow, strict=True)
        return [(np.asarray(a, np.float32), np.asarray(b, np.float32)) for a, b in pairs]
    except Exception:  # The operation works at one width only.
        return []


def _made_up(spec: tf.TensorSpec, rng: np.random.Generator, unknown: int) -> tf.Tensor:
    shape = [unknown if size is None else size for size in spec.shape]
    return tf.cast(
        rng.uniform(0.1, 0.9, shape) if spec.dtype.is_floating else np.ones(shape), spec.dtype
    )
