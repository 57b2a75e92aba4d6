"""Compares a model of tf_keras with its conversion. Importing this module imports tfmot."""

import functools
import gc
import inspect
import itertools
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras
from tensorflow_model_optimization.python.core.sparsity.keras import prune_registry
from tf_keras.src.layers.rnn import gru_lstm_utils

import compressproj as cp
from compressproj.models import tree
from tests.sweeps import tfmot_graphs, tfmot_layers
from tests.sweeps.tfmot_results import assert_same, results

pruning = tfmot.sparsity.keras
# Registering cuDNN's form of each LSTM and GRU takes most of their time, and no CPU runs it.
gru_lstm_utils.function_register = lambda *_, **__: None
gc.freeze()  # Each collection would walk all that TensorFlow has imported.


def public_classes():
    modules = [tf_keras.layers, tf_keras.layers.experimental]
    modules += [tf_keras.layers.experimental.preprocessing]
    found = [value for module in modules for value in vars(module).values()]
    classes = [c for c in found if inspect.isclass(c) and issubclass(c, tf_keras.layers.Layer)]
    return {cls.__name__: cls for cls in classes}


@functools.cache
def arguments():
    """Of each public class, by its name."""
    signatures = {n: inspect.signature(c.__init__) for n, c in public_classes().items()}
    return {name: set(s.parameters) - {"self", "kwargs"} for name, s in signatures.items()}


def prunable():
    registry = prune_registry.PruneRegistry
    known = {*registry._LAYERS_WEIGHTS_MAP, *registry._RNN_LAYERS}
    return {name for name, cls in public_classes().items() if cls in known}


def prune(layer):
    return pruning.prune_low_magnitude(layer, pruning.ConstantSparsity(0.5, 0))


def layer_case(name, change, form, path):
    model, batch = single_layer(name, change, form)
    return compare(model, batch, path, strip=form == "stripped")


def graph_case(name, strip, path):
    build = tf.autograph.experimental.do_not_convert(tfmot_graphs.GRAPHS[name])
    return compare(*build(tf_keras, prune), path, strip=strip)


def operation_case(name, path):
    def outputs(x):
        h = tf_keras.layers.Dense(4)(tf_keras.layers.Masking()(x))
        return tfmot_graphs.OPERATIONS[name](h)

    return compare(*tfmot_graphs.around(tf_keras, outputs), path)


def refusal(name, change):
    model, _ = single_layer(name, change, "plain")
    with pytest.raises(ValueError) as caught:
        cp.from_tfmot(model)
    return str(caught.value)


@tf.autograph.experimental.do_not_convert  # That would take most of the sweep's time.
def single_layer(name, change, form):
    """`change` is a dict of arguments, or the index of one in the table."""
    stock = (tfmot_layers.LAYERS | tfmot_layers.REFUSED)[name]
    options = stock.base | (stock.changes[change] if isinstance(change, int) else change)
    if options.pop("of_weights", False):
        keys = [key for key in arguments()[name] if key.endswith(tfmot_layers.OF_WEIGHTS)]
        options |= {key: of_weights(key) for key in keys}
        if form == "wrapped":  # The wrapper does not apply it. The result does, as was meant.
            del options["activity_regularizer"]
    options = {
        key: value.make(tf_keras) if isinstance(value, tfmot_layers.Made) else value
        for key, value in options.items()
    }
    batch, named = batch_for(options.pop("inputs", stock.inputs)), options.pop("call", {})
    adapt, takes_mask = options.pop("adapt", None), options.pop("masked", True)
    layer = public_classes()[name](**options, name="tried")
    if adapt is not None:
        layer.adapt(batch * 2 + 1 if adapt is True else adapt)
    if name.endswith(("Cell", "Cells")):
        layer = tf_keras.layers.RNN(layer, return_sequences=True)
    fixed = getattr(layer, "stateful", False) or getattr(options.get("layer"), "time_major", False)
    fixed = fixed or options.get("time_major")

    def declared(x):
        dtype = "string" if x.dtype == object else x.dtype.name
        return tf_keras.Input(x.shape[1:], len(x) if fixed else None, dtype=dtype)

    def applied(layer, x):
        if name == "MultiHeadAttention":
            return layer(x[0], **dict(zip(["value", "key"], x[1:], strict=False)), **named)
        return layer(x, **named)

    inputs = x = tf.nest.map_structure(declared, batch)
    if form == "masked" and takes_mask:
        x = tf.nest.map_structure(masked, inputs)
    if form in ("wrapped", "stripped"):
        if name == "MultiHeadAttention":
            applied(layer, x)  # It has no kernels for tfmot to find until it is called.
        layer = prune(layer)
    return tf_keras.Model(inputs, applied(layer, x)), tf.nest.map_structure(tf.constant, batch)


def masked(x):
    """The mask is over the first two axes, as the layers for sequences expect."""
    if not x.dtype.is_floating or x.shape.rank < 3:
        return x
    if x.shape.rank == 3:
        return tf_keras.layers.Masking()(x)
    further = list(range(2, x.shape.rank))
    return tf_keras.layers.Lambda(tf.identity, mask=lambda x, _: tf.reduce_any(x != 0, further))(x)


def of_weights(key):
    if key.endswith("_regularizer"):
        return tf_keras.regularizers.L1L2(0.1, 0.2)
    return tf_keras.constraints.NonNeg() if key.endswith("_constraint") else "he_normal"


def batch_for(inputs):
    """Of several inputs, each is padded in other rows."""
    rng, count = np.random.default_rng(0), itertools.count()

    def made(shape):
        if isinstance(shape, np.ndarray):
            return shape
        x = rng.normal(size=(3, *shape)).astype("float32")
        x[1, -2:] = x[2, :1] = 0
        return np.roll(x, next(count), 0)

    if isinstance(inputs, dict):
        return {key: made(shape) for key, shape in inputs.items()}
    return [made(shape) for shape in inputs] if isinstance(inputs, list) else made(inputs)


def compare(old, batch, path, strip=False):
    """Saves the conversion at `path`, and gives a batch and its results, to compare that with."""
    tf_keras.utils.set_random_seed(0)
    batch = tf.nest.map_structure(lambda x: x if tf.is_tensor(x) else tf.constant(x), batch)
    kept = give_weights(old)
    results(old, batch)  # This applies tfmot's masks, and moves a stateful layer off its zeros.
    old = pruning.strip_pruning(old) if strip else old
    with warnings.catch_warnings(action="error", category=UserWarning):
        new = cp.from_tfmot(old)
    held = [m for _, layer in tree.walk(new) for m in tree.structured_matrices(layer).values()]
    pruned = [m for m in held if isinstance(m.structure, cp.Pruned)]
    assert sorted(m.structure.unpruned(m.theta, m.shape).sum() for m in pruned) == sorted(kept)
    expected = results(old, batch)
    tolerance = 2e-2 if any("16" in str(layer.compute_dtype) for layer in old.layers) else 1e-4
    assert_same(results(new, batch), expected, tolerance)

    wrapped = any(hasattr(layer, "pruning_vars") for layer in old._flatten_layers())
    training = not wrapped and not old.stateful and not draws(old, new, batch)
    # A stripped layer of tf_keras would let its zeros grow again.
    found, wanted = (step(model, batch, training, rate=0 if strip else 0.1) for model in (new, old))
    assert_same(found, wanted, 10 * tolerance)
    assert_same(results(new, batch), results(old, batch), 10 * tolerance)

    for model in (old, new):
        for layer in model._flatten_layers():
            if getattr(layer, "stateful", False) and hasattr(layer, "cell"):
                layer.reset_states()
    with warnings.catch_warnings(action="ignore"):
        cp.save(new, path)
    return batch, results(old, batch), 10 * tolerance


def give_weights(old):
    """Weights as after training. Gives the number that each of tfmot's masks keeps."""
    rng, kept = np.random.default_rng(0), []
    for weight in (each for each in old.weights if isinstance(each, tf.Variable)):
        if any(part in weight.name for part in ("moving_variance", "stddev")):
            weight.assign(rng.uniform(0.5, 1.5, weight.shape))
        elif weight.trainable or "moving_mean" in weight.name:
            weight.assign(rng.normal(0, 0.5, weight.shape))
    for layer in old._flatten_layers():
        for _, mask, _ in getattr(layer, "pruning_vars", ()):
            flags = rng.permutation(np.prod(mask.shape)).reshape(mask.shape) % 2
            mask.assign(flags)
            kept.append(flags.sum())
    return kept


def draws(old, new, batch):
    """Whether training adds noise, which the two models must agree on."""
    names = [type(layer).__name__ for layer in old._flatten_layers()]
    if not any(
        "Random" in name or "Gaussian" in name or getattr(layer, "dropout", 0) or "Dropout" in name
        for name, layer in zip(names, old._flatten_layers(), strict=True)
    ):
        return False

    def run(model, training):
        for cell in (c for c in old._flatten_layers() if hasattr(c, "reset_dropout_mask")):
            cell.reset_dropout_mask()  # A ConvLSTM of tf_keras would keep its first one.
            cell.reset_recurrent_dropout_mask()
        return results(model, batch, training)[0]

    def noisy(model):
        calm, runs = run(model, False), (run(model, True) for _ in range(8))
        return any(y.shape != calm.shape or not np.allclose(y, calm, atol=1e-5) for y in runs)

    assert noisy(new) == (found := noisy(old))
    run(old, False)
    return found


def step(model, batch, training, rate):
    """One step of gradient descent. Gives the loss, and its gradients for the inputs."""
    batch = tf.nest.map_structure(tf.identity, batch)
    floats = [x for x in tf.nest.flatten(batch) if isinstance(x, tf.Tensor) and x.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = tf.nest.flatten(model(batch, training=training), expand_composites=True)
        terms = [tf.reduce_mean(tf.sin(y + 1)) for y in outputs if y.dtype.is_floating]
        loss = sum((tf.cast(term, tf.float32) for term in [*terms, *model.losses]), tf.zeros([]))
    weights = model.trainable_weights
    values = [w.value if isinstance(w, keras.Variable) else w for w in weights]
    of_inputs, of_weights = tape.gradient(loss, [floats, values], unconnected_gradients="zero")
    for weight, gradient in zip(weights, of_weights, strict=True):
        moved = weight - rate * tf.convert_to_tensor(gradient)
        weight.assign(weight.constraint(moved) if weight.constraint else moved)
    return [np.asarray(tf.convert_to_tensor(each)) for each in (loss, *of_inputs)]
