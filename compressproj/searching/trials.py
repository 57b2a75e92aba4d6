"""One working copy of a model, in which a layer at a time is exchanged for a compressed one.

Keras can only build a model whole, so a copy for each trial would cost layers × layers. Instead
the layer's object takes on the class and attributes of its replacement for a while, and whatever
refers to it, be that a graph, a list or a closure, meets the replacement.
"""

import collections
import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from compressproj.compat import tracking
from compressproj.compat.tracking import Layer
from compressproj.converting.compressing import compress, freeze
from compressproj.models import converted, copying, tree
from compressproj.reporting import inventory, state
from compressproj.structures import Structure

Exchanges = list[tuple[Layer, Layer]]  # a layer of the working copy, and its replacement


class Trials:
    """Holds a frozen working copy of a model. `contents` are what the copy's layers store."""

    def __init__(self, model: Layer) -> None:
        self._model = freeze(model, warn=False, check=False)
        self._handed: Callable[[], Layer | None] = lambda: None
        self._layers: dict[str, Layer] = {}
        self.contents = inventory.contents(self._model)
        self._holders, self._parents = collections.defaultdict(list), collections.defaultdict(list)
        for path, layer in tree.walk(self._model):
            for held in tree.matrices(layer).values():
                if self._layers.setdefault(path, layer) is not layer:
                    raise ValueError(f"A plan cannot tell two layers {path!r} apart; rename one.")
                self._holders[id(held.source)].append(layer)
        for layer in tracking.all_layers(self._model):
            for child in tracking.sublayers(layer):
                self._parents[id(child)].append(layer)
        self._restore = _restoring([*self._model.trainable_variables, *state.of(self._model)])

    def compressed(self, path: str, names: Sequence[str], structure: Structure) -> Exchanges:
        """The exchange of the layer at `path`, and then of those that share one of its `names`."""
        layer = self._layers[path]
        matrices = {name: self.contents[path][0][name] for name in names}
        holders = [h for held in matrices.values() for h in self._holders[id(held.source)]]
        tied = list({id(holder): holder for holder in holders if holder is not layer}.values())
        group = _Group([_Group([layer], name="tried"), _Group(tied, name="tied")], name="group")
        plan = {f"tried/{layer.name}/{name}": structure for name in matrices}
        with warnings.catch_warnings(action="ignore"):  # The table shows a poor fit.
            small = freeze(compress(group, plan, check=False), warn=False, check=False)
        replacements = [new for part in small.members for new in part.members]
        return list(zip([layer, *tied], replacements, strict=True))

    @contextlib.contextmanager
    def trying(self, exchanges: Exchanges) -> Iterator[Layer]:
        """Yields the model with the exchanges made. Afterwards its variables are as they were."""
        above = self._above([old for old, _ in exchanges])
        becomes = [(layer, converted.subclass(layer.__class__), vars(layer)) for layer in above]
        for old, new in exchanges:
            becomes += [(old, type(new), vars(new) | tracking.place_in_graph(old))]
        before = [(layer, type(layer), vars(layer)) for layer, _, _ in becomes]
        try:
            for each in becomes:
                tracking.become(*each)
            self._handed = weakref.ref(front := tracking.front(self._model))
            yield front
        finally:
            for each in before:
                tracking.become(*each)
            self._restore()

    def copied(self, exchanges: Exchanges) -> Layer:
        """A whole new model, with the exchanges made."""
        return copying.replaced(self._model, {id(old): new for old, new in exchanges})

    def is_remembered(self) -> bool:
        """Whether the last model yielded is still held, or a trace that reads its variables.

        Either would take a later trial for the same model, which then has to be `copied`.
        """
        if self._is_held():
            gc.collect()  # Keras' own traces hang on the model, in a cycle.
            return self._is_held()
        return False

    def _is_held(self) -> bool:
        own = {id(read) for read in self._restore.graph.external_captures}
        graphs = (g for g in gc.get_objects() if issubclass(type(g), tf.__internal__.FuncGraph))
        readers = [g for g in graphs if any(id(read) in own for read in g.external_captures)]
        return self._handed() is not None or any(g is not self._restore.graph for g in readers)

    def _above(self, layers: Sequence[Layer]) -> list[Layer]:
        """All that holds `layers`, and so must tell a file that they are no longer stock ones."""
        found: dict[int, Layer] = {}
        pending = list(layers)
        while pending:
            parents = {id(p): p for p in self._parents[id(pending.pop())] if id(p) not in found}
            found |= parents
            pending += parents.values()
        return list(found.values())


class _Group(Layer):
    """Lets a few layers be compressed together, apart from their model."""

    def __init__(self, members: Sequence[Layer], **options: Any) -> None:
        super().__init__(**options)
        self.members, self.built = list(members), True


def _restoring(variables: Sequence[keras.Variable]) -> tf.types.experimental.ConcreteFunction:
    """A function that gives `variables` their present values again, in one call with no copy."""
    values = [variable.value.read_value() for variable in variables]

    @tf.function(autograph=False)
    def restore() -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.value.assign(value, read_value=False)

    return restore.get_concrete_function()
