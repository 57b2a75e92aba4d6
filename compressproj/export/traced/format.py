"""What SavedModel and TFLite share: the function that they serve, and how that is checked."""

import abc
import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import tracing
from compressproj.core.nests import Nest
from compressproj.export.formats import Format, by_name, chunk_specs, require_stateless
from compressproj.export.traced.streaming import Stream
from compressproj.models import comparing, equivalence, isolation, recording, tree
from compressproj.models.comparing import Comparison
from compressproj.models.graph import Graph
from compressproj.models.nodes import LayerNode, Node
from compressproj.models.recording import Call

# An export's signature takes its inputs by name, and gives its outputs by name.
Signature = Callable[..., Mapping[str, tf.Tensor | np.ndarray]]


class Served:
    """`serve(input)`, which calls `function`. `model` owns all that this reads."""

    def __init__(self, model: Layer, function: Callable[..., Nest], specs: Nest) -> None:
        self.function, self.specs = function, specs
        self._arguments, self._module = [_named_specs(specs, "input")], tf.Module()
        self._module.weights = [variable.value for variable in model.variables]
        self._module.resources = tree.resources(model)

    def save(self, folder: str, format: str) -> None:
        traced = functools.partial(tf.function, input_signature=self._arguments, autograph=False)
        serve = self._module.serve = self._module.__call__ = traced(self.function)

        def with_names(*arguments: Nest) -> dict[str, tf.Tensor]:
            return self._named_results(serve(*arguments))

        with tracing.exporting_to(format):
            tf.saved_model.save(self._module, folder, traced(with_names))

    def call(self, signature: Signature, inputs: Nest, like: Nest) -> list[tf.Tensor | np.ndarray]:
        """The outputs of a saved copy, in the order of the leaves of `like`."""
        named = zip(by_name(self.specs, "input"), keras.tree.flatten(inputs), strict=True)
        results = signature(**dict(named))
        return [results[name] for name in by_name(like, "output")]

    def _named_results(self, result: Nest) -> dict[str, tf.Tensor]:
        return by_name(result, "output")


class ServedStream(Served):
    """`serve(chunk, state)`, which gives `(output, state)`. `steps` fixes a chunk's length."""

    def __init__(self, graph: Graph, steps: int | None = None) -> None:
        stream = Stream(graph)
        super().__init__(graph.model, stream.__call__, chunk_specs(graph.specs, steps))
        self._state_size, self._steps = stream.state_size, steps
        state = tf.TensorSpec([None, stream.state_size], name="state")
        self._arguments = [_named_specs(self.specs, "chunk"), state]
        self._module.state_size = tf.Variable(stream.state_size, trainable=False)

    def call(self, signature: Signature, inputs: Nest, like: Nest) -> list[tf.Tensor | np.ndarray]:
        """Feeds a sequence in two chunks or more, so that the state is tested too."""
        leaves, names = keras.tree.flatten(inputs), by_name(self.specs, "chunk")
        state, pieces = tf.zeros([len(leaves[0]), self._state_size]), []
        length = leaves[0].shape[1]
        size = self._steps or -(-length // 2)
        for first in range(0, length, size):
            chunk = [x[:, first : first + size] for x in leaves]
            pieces.append(signature(**dict(zip(names, chunk, strict=True)), state=state))
            state = pieces[-1]["state"]
        return [
            pieces[-1][name]
            if np.shape(pieces[-1][name]) == tuple(whole.shape)
            else np.concatenate([piece[name] for piece in pieces], 1)
            for name, whole in by_name(like, "output").items()
        ]

    def _named_results(self, result: Nest) -> dict[str, tf.Tensor]:
        return by_name(result[0], "output") | {"state": result[1]}


def _named_specs(specs: Nest, name: str) -> Nest:
    named = [tf.TensorSpec(s.shape, s.dtype, key) for key, s in by_name(specs, name).items()]
    return keras.tree.pack_sequence_as(specs, named)


class ServedFormat(Format):
    """An export of `graph`, through the function `served`. It must give the model's answers."""

    def __post_init__(self) -> None:
        specs = chunk_specs(self.specs) if self.streaming else self.specs
        self.graph = self.traced(specs, self.streaming)
        self.served: Served
        if self.streaming:
            self.served = ServedStream(self.graph, self.steps)
        else:
            require_stateless(self.graph)
            self.served = Served(self.frozen, self.graph.run, specs)
        self._expected = self._answers_in_chunks(self.steps) if self.steps else self.answers(specs)
        self._tried = next(iter(self._expected), None)  # After a fault, the one that failed.
        for node in self.graph.calls if self.steps else ():
            if isinstance(node, LayerNode):
                node.unroll()  # From here on, only chunks of that length are traced.

    @staticmethod
    @abc.abstractmethod
    def signatures(folder: str) -> Sequence[Signature]:
        """The SavedModel in `folder` in this format, once for each interpreter that runs it."""

    def save(self, folder: str) -> None:
        """Writes the SavedModel from which the export is made."""
        try:
            self.served.save(folder, self.name)
        except (OSError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:
            self.refuse(f"it cannot be traced ({recording.one_line(error)})")

    def fault(self, opened: Callable[[], Sequence[Signature]], allowed: float = 0) -> str | None:
        """What is wrong with the signatures that `opened` gives, beyond an `allowed` deviation."""
        opened = functools.cache(opened)
        for answer in self._expected:
            self._tried = answer
            try:
                with isolation.preserved():
                    results = [self.served.call(s, answer.inputs, answer.outputs) for s in opened()]
            except (ValueError, RuntimeError, LookupError, tf.errors.OpError) as error:
                return f"it does not run ({recording.one_line(error)})"
            for found in results:
                if comparing.deviation(found, answer.outputs) <= allowed:
                    continue
                if (off := answer.deviation(found, masks=False)) is not None:
                    return comparing.describe(off)
        return None

    def remedy(self, operation: keras.Operation) -> str:
        """What a user can do about an `operation` that this format cannot hold."""
        return self.REMEDY

    def refuse(self, fault: str) -> NoReturn:
        """Raises the error for a `fault` of the export, and names the first node that has one."""
        node = comparing.first_difference(self._comparisons())
        path, operation = (node.path, node.operation) if node else (self.frozen.name, self.frozen)
        raise self.refusal(path, fault, self.remedy(operation)) from None

    def _answers_in_chunks(self, steps: int) -> list[equivalence.Answer]:
        """On three chunks, and on the length that the model declares if chunks can fill that."""
        declared = keras.tree.flatten(self.specs)[0].shape[1] or 0
        lengths = [3 * steps, declared] if declared and declared % steps == 0 else [3 * steps]
        shapes = [chunk_specs(self.specs, length) for length in dict.fromkeys(lengths)]
        return [answer for specs in shapes for answer in self.answers(specs)]

    def _examples(self) -> dict[Node, Call]:
        """What each node is given and gives on the answer's batch, where that is known."""
        examples: dict[Node, Call] = {}
        if self._tried is None:
            return examples
        with contextlib.suppress(Exception), isolation.isolated(self.frozen):
            for node, calls in self.graph.record(self._tried.inputs).items():
                same_calls = len(calls) == len(node.calls)  # A loop is traced only once.
                examples |= zip(node.calls, calls, strict=True) if same_calls else {node: calls[-1]}
        return examples

    def _comparisons(self) -> Iterator[Comparison[Node]]:
        """Exports one node after another alone, and runs it in each interpreter."""
        examples = self._examples()
        for node in (node for node in self.graph.calls if node.inputs):
            example = examples.get(node)
            layer = node.operation if isinstance(node, LayerNode) else self.frozen
            expected, tolerance = example and example.outputs, comparing.tolerance([layer])
            try:
                results = self._results_alone(node, example)
            except Exception as error:
                results = [error]
            yield from (Comparison(node, found, expected, tolerance) for found in results)

    def _results_alone(self, node: Node, example: Call | None) -> list[Nest]:
        """Without an `example` there are none, and the export only has to open."""
        alone = Served(self.frozen, node.run, [value.spec for value in node.inputs])
        with tempfile.TemporaryDirectory() as folder:
            alone.save(folder, self.name)
            opened = self.signatures(folder)
            if example is None:
                return []
            return [alone.call(one, example.tensors(), example.outputs) for one in opened]
