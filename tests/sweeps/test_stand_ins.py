"""What `compress` puts in place of a Keras layer is compared with that layer itself."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from compressproj.layers import counterparts
from compressproj.models import tree
from tests.helpers import assert_close, normal
from tests.sweeps.stock_layers import EVERY_LAYER, NOT_VARIED, STOCK, make, settings

pytestmark = pytest.mark.filterwarnings("ignore:compress:", "ignore:.*loses its constraint")

FORMS = ["dense", "pruned", "frozen"]
every_form = pytest.mark.parametrize("form", FORMS)
every_kind = pytest.mark.parametrize("kind", STOCK, ids=lambda kind: kind.__name__)
MASK = np.array([[1, 1, 1, 0, 0, 0], [0, 1, 0, 1, 1, 1], [0, 0, 0, 0, 0, 0]], bool)


def reads_ids(kind):
    return issubclass(kind, layers.Embedding)


def inputs(kind, rng, masked=False):
    shape = STOCK[kind].shape
    if reads_ids(kind):
        return tf.constant(rng.integers(1, 9, shape) * MASK[:, :5], tf.int32)
    x = tf.constant(normal(rng, *shape))
    if masked:
        x._keras_mask = tf.constant(MASK[:, : shape[1]])
    return x


def pair(kind, chosen, form, rng):
    """A stock layer and its stand-in, with the same weights; and each matrix's mask."""
    stock = make(kind, chosen)
    stock(inputs(kind, rng))
    stock.set_weights([0.4 * normal(rng, *weight.shape) for weight in stock.weights])
    ours = cp.compress(stock, cp.Dense() if form == "dense" else cp.Pruned(0.5), check=False)
    ours = cp.freeze(ours, check=False) if form == "frozen" else ours
    kept = {}
    for (_, old), (_, new) in zip(tree.walk(stock), tree.walk(ours), strict=True):
        for name, matrix in tree.structured_matrices(new).items():
            variable = tree.matrices(old)[name].source
            kept[id(variable)] = np.isin(variable.numpy(), matrix.dense())
            assert form == "dense" or kept[id(variable)].sum() == variable.numpy().size // 2
            variable.assign(variable.numpy() * kept[id(variable)])
    assert kept or form == "dense"
    return stock, ours, kept


def called(layer, x, **options):
    """An embedding that can be reversed is used in both directions."""
    y = layer(x, **options)
    if isinstance(layer, layers.ReversibleEmbedding) or getattr(layer, "reversible", False):
        return [y, layer(y, reverse=True)]
    return keras.tree.flatten(y)


def masks(outputs):
    found = [getattr(y, "_keras_mask", None) for y in outputs]
    return [None if mask is None else np.asarray(mask).tolist() for mask in found]


def train(layer, x, kept):
    """One step of SGD. Returns the outputs, the penalties and the gradient of the input."""
    with tf.GradientTape() as tape:
        tape.watch([x] * x.dtype.is_floating)
        outputs = called(layer, x, training=True)
        penalty = sum(tf.cast(loss, tf.float32) for loss in layer.losses)
        loss = penalty + sum(9 * tf.reduce_mean(tf.sin(tf.cast(y, tf.float32))) for y in outputs)
    weights = layer.trainable_weights
    dx, *gradients = tape.gradient(loss, [x, *weights] if x.dtype.is_floating else [loss, *weights])
    pairs = zip(gradients, weights, strict=True)
    gradients = [tf.convert_to_tensor(g) * kept.get(id(w), 1) for g, w in pairs]
    keras.optimizers.SGD(0.05).apply(gradients, weights)
    return outputs, penalty, dx


CASES = [
    pytest.param(kind, chosen, id=f"{kind.__name__}-{index}-{'-'.join(chosen)}")
    for kind in STOCK
    for index, chosen in enumerate(settings(kind))
]


@pytest.mark.sweep
@every_form
@pytest.mark.parametrize("kind, chosen", CASES)
def test_outputs_masks_and_a_training_step_are_those_of_keras(kind, chosen, form, rng):
    stock, ours, kept = pair(kind, chosen, form, rng)
    tolerance = 0.1 if chosen.get("dtype") == "mixed_bfloat16" else 1e-4
    x = inputs(kind, rng, masked=True)
    assert_close(train(ours, x, {}), train(stock, x, kept), tolerance)
    if form == "frozen" and any(name.endswith("_constraint") for name in chosen):
        return  # Freezing drops a matrix's constraint, and warns of that.
    for x in (inputs(kind, rng, masked=True), inputs(kind, rng)):
        found, expected = called(ours, x), called(stock, x)
        assert_close(found, expected, tolerance)
        assert masks(found) == masks(expected)
        assert [y.dtype for y in found] == [y.dtype for y in expected]
    symbolic = keras.KerasTensor(x.shape, x.dtype.name)
    for found, expected in zip(called(ours, symbolic), called(stock, symbolic), strict=True):
        assert tf.TensorShape(found.shape).is_subtype_of(tf.TensorShape(expected.shape))
        assert found.dtype == expected.dtype
        assert hasattr(found, "_keras_mask") == hasattr(expected, "_keras_mask")
    assert ours.name == stock.name


def odd_inputs(kind, rng):
    """By name, the arguments of a call. Keras takes some, and refuses the others."""
    x = inputs(kind, rng).numpy()
    found = {
        "no rows": x[:0],
        "one more axis": x[None],
        "one axis less": x[0],
        "a narrower last axis": x[..., :-1],
        "swapped last axes": x.swapaxes(-1, -2),
        "float64": x.astype(np.float64),
        "int64": x.astype(np.int64),
        "sparse": tf.sparse.from_dense(x * (x > 0.5)),
        "sparse, with one axis less": tf.sparse.from_dense((x * (x > 0.5))[0]),
        "ragged": tf.RaggedTensor.from_tensor(x, [1, 0, 3]),
        "strings": tf.strings.as_string(x),
    }
    if reads_ids(kind):
        found |= {"negative": x - 9, "too low": x - 10, "just too high": x + 9 * (x == 0)}
        found |= {"far too high": x.astype(np.int64) + 2**32, "uint8": x.astype(np.uint8)}
    found = {name: ((value,), {}) for name, value in found.items()}
    if issubclass(kind, layers.RNN):
        state = [normal(rng, 3, 6) for _ in range(1 + (kind in (layers.LSTM, layers.RNN)))]
        named = {
            "a state": {"initial_state": state},
            "a bare state": {"initial_state": state[0]},
            "a narrow state": {"initial_state": [part[:, :5] for part in state]},
            "a mask of numbers": {"mask": MASK[:, :5].astype(np.float32)},
            "a mask of three axes": {"mask": MASK[:, :5, None]},
            "a short mask": {"mask": MASK[:2, :5]},
        }
        found |= {name: ((x,), options) for name, options in named.items()}
    return found


# Keras refuses these, and here they give what the equation says.
ALSO_TAKEN = {kind: {"int64"} for kind in STOCK if not issubclass(kind, layers.RNN)}
ALSO_TAKEN[layers.Dense] |= {"ragged", "sparse"}
ALSO_TAKEN[layers.EinsumDense] |= {"ragged", "sparse"}


def outcome(layer, arguments, named):
    try:
        y = layer(*arguments, **named)
    except Exception as error:
        return error
    return tf.nest.flatten(y, expand_composites=True)


@pytest.mark.sweep
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@every_form
@every_kind
def test_it_takes_the_inputs_that_keras_takes_and_refuses_bad_ones(kind, form, wrap, rng):
    stock, ours, _ = pair(kind, {}, form, rng)
    if form == "frozen" and reads_ids(kind):  # The last row of blocks reaches past the table.
        ours = cp.freeze(cp.compress(stock, cp.Pruned(0, (4, 1))))
    faults = []
    for name, call in odd_inputs(kind, rng).items():
        expected, found = outcome(wrap(stock), *call), outcome(wrap(ours), *call)
        if name == "no rows":  # With oneDNN, Keras' convolutions give these the wrong shape.
            expected = [y[:0] for y in outcome(stock, (inputs(kind, rng),), {})]
        if isinstance(expected, Exception):
            if not isinstance(found, Exception) and name not in ALSO_TAKEN.get(kind, ()):
                faults.append(f"{name} is taken")
        elif isinstance(found, Exception):
            faults.append(f"{name} is refused: {found}")
        else:
            assert_close(found, expected, 1e-4)
    assert not faults


# Public names of Keras' layers that a stand-in lacks, and why.
NOT_OFFERED = {
    "inner_loop": "the hook of Keras' own loop",
    "single_state": "a detail of that loop",
    "equation": "a stand-in knows its sizes and the order of its axes",
    "einsum_axes": "likewise",
    "partial_output_shape": "likewise",
    "bias_axes": "likewise",
    "kernel_shape": "likewise",
}


@every_kind
def test_it_has_the_public_attributes_of_the_stock_layer(kind, rng):
    stock, ours, _ = pair(kind, {}, "pruned", rng)
    names = set(dir(stock)) - set(dir(layers.Layer())) - set(NOT_OFFERED)
    names = sorted(name for name in names if not name.startswith("_"))
    assert [name for name in names if not hasattr(ours, name)] == []
    for name in names:
        found, expected = getattr(ours, name), getattr(stock, name)
        if isinstance(expected, keras.Variable):
            assert_close(found, expected)
        elif isinstance(expected, int | float | str | tuple | list | None):
            assert found == expected, name
    shape = STOCK[kind].shape
    assert tuple(ours.compute_output_shape(shape)) == tuple(stock.compute_output_shape(shape))


@pytest.mark.sweep
@every_form
@pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_a_decoder_can_step_through_its_cell(kind, form, rng):
    stock, ours, _ = pair(kind, {}, form, rng)
    x = normal(rng, 2, 3, 4)

    def decode(layer):
        first, state = layer.cell(x[0], layer.get_initial_state(3))
        return first, *layer.cell(x[1], state), layer.cell.state_size, layer.cell.recurrent_kernel

    assert_close(decode(ours), decode(stock))


@pytest.mark.sweep
@every_form
@pytest.mark.parametrize("kind", [k for k in STOCK if hasattr(k, "enable_lora")])
def test_lora_can_be_enabled_afterwards(kind, form, rng):
    stock, ours, _ = pair(kind, {}, form, rng)
    for layer in (stock, ours):
        layer.enable_lora(2, 5, keras.initializers.HeNormal(1), keras.initializers.HeNormal(2))
    x = inputs(kind, rng)
    for _ in range(2):
        assert_close(train(ours, x, {}), train(stock, x, {}), 1e-4)


def second_derivatives(layer, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            score = tf.reduce_sum(tf.sin(layer(x)))
        dx, dbias = inner.gradient(score, [x, layer.trainable_weights[-1]])
        penalty = tf.reduce_sum(dx**2) + tf.reduce_sum(dbias**2)
    return outer.gradient(penalty, [x, layer.trainable_weights[-1]])


@pytest.mark.sweep
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
@pytest.mark.parametrize("path", ["auto", "einsum"])
@every_form
@pytest.mark.parametrize("kind", [layers.Dense, layers.LSTM, layers.GRU, layers.SimpleRNN])
def test_second_derivatives_are_those_of_keras(kind, form, path, wrap, rng):
    stock, ours, _ = pair(kind, {}, form, rng)
    ours.compute_path, x = path, inputs(kind, rng, masked=True)
    assert_close(wrap(lambda: second_derivatives(ours, x))(), second_derivatives(stock, x), 1e-4)


@every_kind
def test_every_argument_of_keras_is_covered(kind):
    named = {
        name
        for cls in (kind, layers.Layer)
        for name, parameter in inspect.signature(cls.__init__).parameters.items()
        if name != "self" and parameter.kind is not parameter.VAR_KEYWORD
    }
    assert named <= {*STOCK[kind].varied, *EVERY_LAYER, *NOT_VARIED}


def test_every_class_that_is_replaced_is_covered():
    def is_replaced(kind):
        try:
            return counterparts.find(kind.__new__(kind)) is not None
        except AttributeError:  # The class fits, and its arguments would decide.
            return True

    kinds = [
        k for _, k in inspect.getmembers(layers, inspect.isclass) if issubclass(k, layers.Layer)
    ]
    assert set(filter(is_replaced, kinds)) == set(STOCK)
