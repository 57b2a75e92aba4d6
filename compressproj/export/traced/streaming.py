"""Runs a model's graph on one chunk of a sequence at a time."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator

import keras
import numpy as np
import tensorflow as tf

from compressproj.core import nests
from compressproj.core.nests import Nest
from compressproj.export.formats import cannot_stream
from compressproj.layers.attention import Attend
from compressproj.layers.positions import Positions, Rotary, Sinusoids
from compressproj.models import comparing, signatures
from compressproj.models.comparing import Comparison
from compressproj.models.graph import Graph
from compressproj.models.nodes import GraphTensor, LayerNode, Node
from compressproj.models.recording import Call, CallError, replacing_calls

# A model is tried on 23 steps, in the chunks between these. The last is short, since a maximum over
# time would often lie in a long one.
_CUTS = (0, 7, 8, 22, 23)
_COUNTING = Positions, Rotary, Sinusoids
_ATTENDING = Attend, keras.layers.MultiHeadAttention, keras.layers.GroupQueryAttention


class Stream:
    """`stream(chunk, state) → (output, state)`, with time on axis 1. It changes the graph's model.

    The state is one `[batch, state_size]` tensor that starts as zeros. It holds what the nodes
    carry, in their order: the recurrent states, and the last inputs of causal convolutions.
    """

    def __init__(self, graph: Graph) -> None:
        self._graph, self._paths = graph, graph.paths
        layer_calls = [node for node in graph.calls if isinstance(node, LayerNode)]
        if backwards := [node.path for node in layer_calls if node.runs_backwards]:
            outermost = min(backwards, key=lambda path: path.count("/"))
            raise ValueError(
                f"{outermost} runs backwards, so it looks ahead; export without streaming."
            )
        if counting := [node.path for node in graph.calls if _needs_earlier_steps(node)]:
            cause = "this format carries no keys, values or positions from chunk to chunk"
            raise cannot_stream(counting[0], cause, "Export a causal model to .cprt or .onnx")
        self._carriers = [node for node in layer_calls if node.own_state_sizes]
        self.state_size = max(sum(graph.state_sizes), 1)  # TFLite takes no empty tensors.
        signatures.accept_any_length(graph.model)
        self._check(signatures.made_up(graph.specs, batch=2, unknown=_CUTS[-1]))

    def __call__(self, chunk: Nest, state: tf.Tensor) -> tuple[Nest, tf.Tensor]:
        parts = tf.split(state, self._graph.state_sizes or 1, 1)
        with self._carrying(parts):
            output = self._graph.run(chunk)
        return output, tf.concat(parts, 1) if self._carriers else tf.identity(state)

    @contextlib.contextmanager
    def _carrying(self, parts: list[tf.Tensor]) -> Iterator[None]:
        """Inside, each call that carries state starts from its `parts`, and replaces them."""
        turns: dict[int, list[tuple[LayerNode, slice]]] = {}  # A layer may be called again.
        end = 0
        for node in self._carriers:
            begin, end = end, end + len(node.own_state_sizes)
            turns.setdefault(id(node.operation), []).append((node, slice(begin, end)))

        def carry(layer: int, call: Callable[..., Nest], /, *args: Nest, **named: Nest) -> Nest:
            if not turns[layer]:
                raise ValueError("it is called in a loop")
            node, own = turns[layer].pop(0)
            outputs, state = node.stream(call, parts[own], *args, **named)
            parts[own] = [tf.cast(part, tf.float32) for part in state]
            return outputs

        wrappers = {layer: functools.partial(carry, layer) for layer in turns}
        with replacing_calls(self._graph.model, wrappers):
            yield

    def _check(self, sequence: Nest) -> None:
        """Tries the graph in chunks, and refuses the first node that differs from the whole."""
        batch = len(keras.tree.flatten(sequence)[0])
        parts = [tf.zeros([batch, size]) for size in self._graph.state_sizes]
        whole = self._record(sequence, list(parts))
        for begin, end in itertools.pairwise(_CUTS):
            chunk = keras.tree.map_structure(
                lambda x, steps=np.s_[:, begin:end]: x[steps], sequence
            )
            recorded = self._record(chunk, parts)
            origins: dict[int, str] = {}
            comparisons = self._comparisons(whole, recorded, slice(begin, end), origins)
            path = comparing.first_difference(comparisons) or _origin(self._graph.outputs, origins)
            if path:
                cause = "it reads steps that it does not carry" if begin else "it looks ahead"
                raise cannot_stream(path, cause)

    def _record(self, chunk: Nest, parts: list[tf.Tensor]) -> dict[Node, list[Call]]:
        try:
            with self._carrying(parts):
                return self._graph.record(chunk)
        except CallError as error:
            raise cannot_stream(self._paths[id(error.layer)], error.cause) from None

    def _comparisons(
        self,
        whole: dict[Node, list[Call]],
        chunk: dict[Node, list[Call]],
        steps: slice,
        origins: dict[int, str],
    ) -> Iterator[Comparison[str]]:
        """Compares the layers' outputs, each under the path at which its difference would begin.

        A function alone may differ, as one does that merges time into the batch for the next. So
        its difference is only noted in `origins`, by the index of each of its outputs.
        """
        for node in self._graph.nodes:
            *inner, _ = zip(whole[node], chunk[node], strict=False)
            for expected, found in [*inner, (whole[node][-1], chunk[node][-1])]:
                path = _origin(node.inputs, origins) or self._paths[id(found.layer)]
                own = _compared(path, expected.outputs, found.outputs, steps)
                if isinstance(node, LayerNode):
                    yield from own
                elif comparing.first_difference(own):
                    origins |= {y.index: path for y in nests.leaves(node.outputs, GraphTensor)}


def _needs_earlier_steps(node: Node) -> bool:
    """Whether it attends over the steps or counts them. A trial could miss a weak effect."""
    operation = node.operation
    if isinstance(operation, _COUNTING):
        return True
    if isinstance(operation, keras.layers.MultiHeadAttention) and 1 not in operation.attention_axes:
        return False
    attends = isinstance(operation, _ATTENDING) or type(operation).__name__ == "DotProductAttention"
    return attends and all(x.spec.shape[1] is None for x in node.inputs[:2])


def _origin(values: Nest, origins: dict[int, str]) -> str | None:
    indices = [value.index for value in nests.leaves(values, GraphTensor)]
    return next((origins[index] for index in indices if index in origins), None)


def _compared(path: str, whole: Nest, chunk: Nest, steps: slice) -> Iterator[Comparison[str]]:
    """Compares each tensor of a chunk with its `steps` in the same tensor of the whole sequence."""
    for y, part in zip(nests.leaves(whole, tf.Tensor), nests.leaves(chunk, tf.Tensor), strict=True):
        if y.shape == part.shape:  # Without a time axis, only the last chunk has seen it all.
            expected = y if steps.stop == _CUTS[-1] else part
        else:
            axes = zip(y.shape, part.shape, strict=False)
            expected = y[tuple(steps if a == _CUTS[-1] != b else slice(None) for a, b in axes)]
        has_nan = y.dtype.is_floating and tf.reduce_any(tf.math.is_nan(expected))
        found = ValueError("A NaN would hide a difference.") if has_nan else part
        yield Comparison(path, found, expected, 1e-4 if y.dtype.size > 2 else 5e-2)
