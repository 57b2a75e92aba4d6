"""Rebuilds the graph of a tf_keras model from Keras 3 layers."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2, symbolic, tracking
from compressproj.compat.keras2 import OldLayer, OldModel, OldNode, OldTensor, is_a
from compressproj.core import nests
from compressproj.importers.tf_keras import calls, maker
from compressproj.importers.tf_keras.layers import adapters, missing, operations
from compressproj.importers.tf_keras.layers.tensors import Nest, Symbolic
from compressproj.importers.tf_keras.maker import Refusal


class Migration:
    """Rebuilds one tf_keras model. `model` is the Keras 3 model, still with initial weights.

    By the `id` of each old layer, `made` has that layer with its new one, and `ends` has the names
    of the new layers that give its results. `notes` lists what the user must be warned of. `masked`
    says whether any part of the model uses masks.
    """

    def __init__(self, old: OldModel, custom_objects: Mapping[str, Any]) -> None:
        self.masked = any(map(_uses_masks, keras2.all_layers(old)))
        self.made: dict[int, tuple[OldLayer, Layer]] = {}
        self.ends: dict[int, list[str]] = {}
        self.maker = maker.Maker(custom_objects, self.masked, self._layer)
        self.notes: list[str] = []
        self._top, self._sharing = old, _graphs_that_share(old)
        self.model = self._layer(old)
        if not keras2.is_graph(old):
            with _refusing(old):
                self.model(tf.nest.map_structure(_symbolic, input_specs(old)))

    def _layer(self, given: OldLayer) -> Layer:
        old = keras2.unwrapped(given)
        if id(old) not in self.made:
            if keras2.is_graph(old):
                new = self._graph(old)
            elif is_a(old, "Sequential") and not self.maker.is_custom(old):
                raise Refusal(
                    f"Cannot convert {old.name!r}, which does not know the shape of its input; "
                    "begin it with an Input, or call its build."
                )
            else:
                with _refusing(old):
                    new = self.maker.make(given)
            self.made[id(old)] = old, new
        return self.made[id(old)][1]

    def _graph(self, old: OldModel) -> keras.Model:
        taken = {maker.valid_name(keras2.unwrapped(layer).name) for layer in old.layers}
        tensors = {id(x): _input(old, x) for x in old.inputs}

        def renewed(nest: Any) -> Any:
            return tf.nest.map_structure(
                lambda x: tensors[id(x)] if keras2.is_symbolic(x) else x, nest
            )

        losses, called = [], set[int]()
        for node in keras2.nodes(old):
            if is_a(node.layer, "AddLoss"):
                losses.append(renewed(node.call_args[0]))
            elif not is_a(node.layer, "AddMetric"):
                layer = keras2.unwrapped(node.layer)
                name = functools.partial(_unused, taken, maker.valid_name(layer.name))
                own = name("again") if id(layer) in called else maker.valid_name(layer.name)
                called.add(id(layer))
                with _refusing(layer):
                    outputs = keras.tree.flatten(self._call(old, node, renewed, name, own))
                    tensors |= zip(map(id, tf.nest.flatten(node.outputs)), outputs, strict=True)
                self.ends.setdefault(id(node.layer), []).append(_maker_of(outputs[0]).name)
        if keras2.has_loss_functions(old) or any(is_a(layer, "AddMetric") for layer in old.layers):
            self.notes.append(
                f"{old.name!r} was given a metric by add_metric or a function by add_loss, which a "
                "graph of Keras 3 cannot hold; the result lacks those."
            )
        outputs = renewed(old.outputs)
        if losses:
            adding = adapters.AddLoss(name=_unused(taken, _maker_of(outputs[0]).name, "with_loss"))
            outputs[0] = adding([outputs[0], *losses])
        title, shares = maker.valid_name(old.name), id(old) in self._sharing
        if is_a(old, "Sequential") and not shares and (chain := _chain(outputs)):
            return keras.Sequential(chain, name=title)
        outputs = tf.nest.pack_sequence_as(old.output, outputs)
        cls = missing.Functional if shares else keras.Model
        return cls(renewed(old.input), outputs, name=title)

    def _call(
        self, model: OldModel, node: OldNode, renewed: calls.Renew, name: calls.Name, own: str
    ) -> Nest[Symbolic]:
        """Repeats the call `node`. If a layer is made for this call alone, it is named `own`."""
        old = keras2.unwrapped(node.layer)
        if is_a(old, *calls.OPERATIONS):
            return calls.operation(node, renewed, own)
        if keras2.is_graph(old) or self.maker.is_custom(old):
            new = self._layer(node.layer)
            # A subclass of Keras' recurrent layer takes its state and mask as its base does.
            usual = is_a(old, "RNN") and not old.stateful and not keras2.takes_constants(old)
            if not (usual and isinstance(new, keras.layers.RNN)):
                positional, named = renewed((node.call_args, node.call_kwargs))
                return new(*positional, **named)
        elif keras2.stock_name(old) == "Lambda":
            unmasked = {"mask": None} if keras2.is_wrapper(node.layer) else {}
            new = self.maker.make(old, name=own, specs=calls.specs(node), **unmasked)
        else:
            new = self._layer(node.layer)
        # A nested model was built on inputs without the masks that it is later given.
        nested = self.masked and model is not self._top
        return calls.stock_layer(
            node, new, renewed, name, nested or keras2.has_mask(node.keras_inputs)
        )


@contextlib.contextmanager
def _refusing(old: OldLayer) -> Iterator[None]:
    """Turns any error inside into a refusal that names `old`. Keras 3 raises many kinds."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        raise maker.refusal(old, error) from error


def _graphs_that_share(model: OldModel) -> set[int]:
    """Returns the `id` of each graph that shares a layer with another.

    If there is any such graph, the `id` of `model` is among them too.
    """
    parts = {id(g): set(map(id, _parts(g))) for g in keras2.all_layers(model) if keras2.is_graph(g)}
    users = collections.Counter(part for own in parts.values() for part in own)
    sharing = {graph for graph, own in parts.items() if any(users[part] > 1 for part in own)}
    return sharing | {id(model)} if sharing else sharing


def _parts(graph: OldModel) -> Iterator[OldLayer]:
    """Yields the layers that `graph` calls and those inside them, but enters no nested graph."""
    pending = [node.layer for node in keras2.nodes(graph)]
    while pending:
        layer = pending.pop()
        yield layer
        if not keras2.is_graph(layer):
            pending += tracking.sublayers(layer)


def _uses_masks(layer: OldLayer) -> bool:
    if not keras2.is_graph(layer):
        return bool(getattr(layer, "mask_zero", False))
    return any(
        keras2.has_mask(node.outputs)
        or any(map(keras2.is_ragged, node.keras_inputs))
        or any("mask" in key for key, v in calls.arguments(node).items() if not isinstance(v, bool))
        for node in keras2.nodes(layer)
    )


def input_specs(model: OldModel) -> Nest[tf.TypeSpec]:
    """Returns the inputs that a graph declares, or those of a subclassed model's first call."""
    if keras2.is_graph(model):
        return tf.nest.map_structure(functools.partial(keras2.input_spec, model), model.input)
    if (specs := model.save_spec(dynamic_batch=not model.stateful)) is None:
        raise Refusal(f"Cannot convert {model.name!r}, which was never called; call it once first.")
    return specs[0][0]


def _input(model: OldModel, x: OldTensor) -> Symbolic:
    source = x.node.layer
    if x.shape.rank is None:
        raise Refusal(f"Cannot convert the input {source.name!r} of unknown rank; give it a shape.")
    spec = operations.spec_of(keras2.input_spec(model, x))
    spec |= {"optional": True} if getattr(source, "optional", False) else {}
    return keras.Input(batch_shape=spec.pop("shape"), name=maker.valid_name(source.name), **spec)


def _symbolic(spec: tf.TypeSpec) -> Symbolic:
    return keras.KerasTensor(**operations.spec_of(spec))


def _unused(taken: set[str], owner: str, role: str) -> str:
    numbered = (f"{owner}_{role}_{count}" for count in itertools.count(1))
    name = next(n for n in itertools.chain([f"{owner}_{role}"], numbered) if n not in taken)
    taken.add(name)
    return name


def _maker_of(x: Symbolic) -> Layer:
    return symbolic.origin(x).operation


def _chain(outputs: list[Symbolic]) -> list[Layer] | None:
    """Returns the layers from the input to the one output, if they can form a Sequential.

    They can if each is called once, on nothing but the result of the layer before it.
    """
    chain: list[Layer] = []
    while len(outputs) == 1 and all(_maker_of(outputs[0]) is not layer for layer in chain):
        layer, (positional, named), _ = symbolic.origin(outputs[0])
        chain.insert(0, layer)
        if isinstance(layer, keras.layers.InputLayer):
            return chain
        outputs = [] if named else nests.leaves(positional, keras.KerasTensor)
    return None
