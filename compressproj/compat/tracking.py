"""Every use of Keras' private record of what a layer holds."""

import collections
import contextlib
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import patching
from compressproj.core.nests import Nest

_KERAS_CLASSES = [
    cls
    for cls in (keras.Model, keras.Sequential, *vars(keras.layers).values())
    if isinstance(cls, type) and issubclass(cls, Layer)
]
_COMPILED_METRICS = ("_compile_loss", "_compile_metrics", "_loss_tracker")
# These attributes tie a layer to its variables, its calls and its optimizer. A copy makes its own.
_BOOKKEEPING = {
    *("build", "_lock", "_tracker", "_tracked", "_inbound_nodes", "_outbound_nodes"),
    *("_trainable_variables", "_non_trainable_variables", "_layers", "_metrics"),
    *("_seed_generators", "_losses", "_loss_ids", "_losses_override"),
    *("_saved_model_inputs_spec", "_saved_model_arg_spec", "_distribute_strategy"),
    *("compiled", "optimizer", "loss", "_compile_config", "_compiled_trainable_state"),
    *("train_function", "test_function", "predict_function", "history", *_COMPILED_METRICS),
    # TensorFlow keeps these for checkpoints. A user's attribute may begin with "_self_" too.
    *("_self_setattr_tracking", "_self_update_uid", "_self_name_based_restores"),
    *("_self_unconditional_checkpoint_dependencies", "_self_unconditional_dependency_names"),
    *("_self_unconditional_deferred_dependencies", "_self_saveable_object_factories"),
}


def sublayers(layer: Layer) -> list[Layer]:
    """The layers that `layer` holds directly, in the order in which it was given them."""
    held = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in held if not isinstance(child, keras.layers.InputLayer)]


def functional_models(layers: Iterable[Layer]) -> list[keras.Function]:
    """Those among `layers`, and the one that each built Sequential model runs."""
    models = [lr._functional if isinstance(lr, keras.Sequential) else lr for lr in layers]
    return [model for model in models if isinstance(model, keras.Function)]


def is_plain_model(cls: type[Layer]) -> bool:
    """Whether such a model is no more than the layers that it was given, and their links."""
    functional = patching.find("keras.src.models.functional:Functional")
    if not issubclass(cls, functional):
        return cls is keras.Sequential
    return cls.__init__ is functional.__init__ and cls.call is functional.call


def is_from_keras(cls: type[Layer], method: str) -> bool:
    """Whether `cls` has that method from one of Keras' public classes."""
    return any(getattr(cls, method) is getattr(stock, method) for stock in _KERAS_CLASSES)


def seed_generators(layer: Layer) -> list[keras.random.SeedGenerator]:
    return list(layer._seed_generators)


def is_unknown_name(error: BaseException) -> bool:
    """Whether Keras raised `error` for a class or function in a file that it cannot find."""
    frames = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    lookup = patching.find("keras.src.saving.serialization_lib:_retrieve_class_or_fn").__code__
    return isinstance(error, TypeError) and frames[-1:] == [lookup]


def built_shapes(layer: Layer) -> dict[str, Nest]:
    """The shapes that `layer` was built for, by the names of the arguments of its `call`."""
    shapes = (layer._build_shapes_dict or {}).items()
    return {name.removesuffix("_shape"): shape for name, shape in shapes if shape is not None}


@contextlib.contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Replaces an attribute for a while. It avoids `setattr`, where Keras would track the value."""
    patching.require(owner, name)
    attributes = vars(owner)
    before = {name: attributes[name]} if name in attributes else {}
    attributes[name] = value
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(before)


@contextlib.contextmanager
def as_built_for_any_length(layers: Sequence[Layer]) -> Iterator[None]:
    """Inside, the models among `layers` take inputs of any size, and no layer can be built."""

    def refuse(_: object) -> None:
        raise ValueError("The layer is not built.")

    with contextlib.ExitStack() as stack:
        for layer in layers:
            if not layer.built:
                stack.enter_context(patched(layer, "_maybe_build", refuse))
        for model in functional_models(layers):
            stack.enter_context(patched(model, "_assert_input_compatibility", lambda _: None))
        yield


def own_variables(layer: Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def attributes(layer: Layer, new: Layer) -> dict[str, object]:
    """The attributes of `layer` that its copy `new`, as `initialize` left it, still needs."""
    own = _BOOKKEEPING
    if isinstance(layer, keras.Sequential | keras.Function):  # Its `__init__` has run in full.
        own = own | (set(vars(new)) - {"_auto_config", "_trainable"})
    return {k: v for k, v in vars(layer).items() if k not in own}


def initialize(new: Layer, old: Layer, copied: Callable[[Any], Any]) -> None:
    """Runs Keras' part of `new.__init__`, and gives it copies of what `old` tracks, in order."""
    if isinstance(old, keras.Sequential):
        inputs = [_input_like(copied(x)) for x in _inputs(old)]
        keras.Sequential.__init__(new, [*inputs, *map(copied, old.layers)], name=old.name)
        new.built = new.built or old.built
    elif isinstance(old, keras.Function):
        inputs = keras.tree.map_structure(lambda x: _input_like(copied(x)), old.input)
        outputs = old._run_through_graph(inputs, operation_fn=copied)
        functional = patching.find("keras.src.models.functional:Functional")
        functional.__init__(new, inputs, outputs, name=old.name)
    else:
        base = keras.Model if isinstance(old, keras.Model) else Layer
        base.__init__(new, name=old.name)
        compiled = [getattr(old, name) for name in _COMPILED_METRICS if base is keras.Model]
        for store in ("trainable_variables", "non_trainable_variables", "layers", "metrics"):
            for held in getattr(old, f"_{store}"):
                if not any(held is metric for metric in compiled):
                    item = copied(held)
                    new._tracker.add_to_store("layers" if isinstance(item, Layer) else store, item)


def untrack_extras(new: Layer, old: Layer, copied: Callable[[object], object]) -> None:
    """Untracks the variables that `old` kept out of its weights, and that `setattr` has added."""
    wanted = {id(copied(variable)) for variable in own_variables(old)}
    for variable in own_variables(new):
        if id(variable) not in wanted:
            new._tracker.untrack(variable)


def checkpoint_sublayers(layer: Layer) -> None:
    """Shows the sublayers to `tf.train.Checkpoint`, which would miss those kept in a dict."""
    for index, child in enumerate(sublayers(layer)):
        layer._track_trackable(child, f"_sublayer_{index}")


def unwrapped(container: Any) -> Any:
    """A list, dict or set without the class in which Keras or TensorFlow tracks it."""
    container = getattr(container, "__wrapped__", container)
    of_keras = type(container).__module__ == patching.find("keras.src.utils.tracking").__name__
    if of_keras or isinstance(container, tf.__internal__.tracking.Trackable):
        for kind in (collections.OrderedDict, dict, list, set):
            if isinstance(container, kind):
                return kind(container)
    return container


def unpickler() -> Callable[..., Layer]:
    """The function with which pickle reads a layer of any class."""
    return Layer._unpickle_model


def copy_variable(old: keras.Variable) -> keras.Variable:
    options = {"autocast": old._autocast, "aggregation": old.aggregation}
    new = keras.Variable(old.numpy(), dtype=old.dtype, name=old.name, **options)
    patching.require(new, "_path")
    new.trainable, new._path = old.trainable, old.path
    new.regularizer, new.constraint = old.regularizer, old.constraint
    new.overwrite_with_gradient = old.overwrite_with_gradient
    return new


def build_like(new: Layer, old: Layer) -> None:
    """Builds `new` for the shapes that `old` was built for."""
    if not new.built and old._build_shapes_dict:
        new.build(next(iter(old._build_shapes_dict.values())))


def narrower_inputs(
    model: Layer, widths: Sequence[tuple[int, int]]
) -> dict[int, keras.KerasTensor]:
    """Replacements for the inputs that a model declares. `widths` has the old and new of each."""
    pairs = zip(_inputs(model), widths, strict=False)
    return {id(x): _input_like(x, (*x.shape[:-1], new)) for x, (old, new) in pairs if old != new}


def change_built_widths(layer: Layer, widths: Sequence[tuple[int, int]]) -> None:
    """Changes the shapes for which a file will build `layer`. `widths` has old and new sizes."""
    pending = list(widths)

    def changed(shape: Sequence[int | None] | None) -> Sequence[int | None] | None:
        pair = next((pair for pair in pending if shape and pair[0] == shape[-1]), None)
        if shape is None or pair is None:
            return shape
        pending.remove(pair)
        return (*shape[:-1], pair[1])

    shapes = (layer._build_shapes_dict or {}).items()
    if shapes and any(old != new for old, new in widths):
        new = {name: keras.tree.map_shape_structure(changed, shape) for name, shape in shapes}
        vars(layer)["_build_shapes_dict"] = new


def forget_losses(model: Layer) -> None:
    """Clears the losses of the last call. Keras does that only for the outermost model."""
    model._clear_losses()


def compile_like(model: keras.Model, compiled: keras.Model, *, metrics: bool) -> None:
    """Gives `model` the loss of `compiled`, and perhaps its metrics, but no optimizer."""
    options = {"loss": compiled.loss}
    if compiled._compile_loss is not None:
        options["loss_weights"] = compiled._compile_loss._user_loss_weights
    own = compiled._compile_metrics  # Not `:=` in the condition, which AutoGraph misreads.
    if metrics and own is not None:
        options |= {"metrics": own._user_metrics, "weighted_metrics": own._user_weighted_metrics}
    model.compile(optimizer=None, jit_compile=False, **options)


def _inputs(model: Layer) -> list[keras.KerasTensor]:
    """The inputs that a model declares. A Sequential hides its input layer from its `layers`."""
    if isinstance(model, keras.Sequential):
        return [layer.output for layer in model._layers[:1] if layer not in model.layers]
    return keras.tree.flatten(model.input) if isinstance(model, keras.Function) else []


def _input_like(x: keras.KerasTensor, shape: Sequence[int | None] = ()) -> keras.KerasTensor:
    layer = x._keras_history.operation
    is_optional = isinstance(layer, keras.layers.InputLayer) and layer.optional
    options = {"optional": True} if is_optional else {}
    options |= {"ragged": True} if x.ragged else {}
    return keras.Input(
        batch_shape=shape or x.shape, dtype=x.dtype, sparse=x.sparse, name=x.name, **options
    )
