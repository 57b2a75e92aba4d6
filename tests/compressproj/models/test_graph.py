"""A model's graph, run node by node, computes what Keras does."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
import recurrent as rc
from compressproj.models import nodes, signatures
from compressproj.models.graph import Graph
from recurrent.layers.node import RecurrentNode
from tests import zoo
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
IDS = np.int32([[1, 2, 3, 0, 0], [0, 4, 0, 5, 6], [7, 7, 1, 2, 1]])
flatten = keras.tree.flatten


def mask_of(x):
    return getattr(x, "_keras_mask", None)


def run_by_hand(graph, inputs):
    """A tensor or a mask reaches a node only through the value that stands for it."""
    arrays = {}

    def store(values, tensors):
        for value, x in zip(flatten(values), flatten(tensors), strict=True):
            assert value.index not in arrays and value.spec.is_compatible_with(x)
            arrays[value.index] = np.asarray(x)
            if value.mask and value.mask.index not in arrays:
                arrays[value.mask.index] = np.asarray(mask_of(x))

    def load(value):
        x = tf.constant(arrays[value.index])
        x._keras_mask = value.mask and tf.constant(arrays[value.mask.index])
        return x

    store(graph.inputs, keras.tree.map_structure(tf.constant, inputs))
    for node in graph.nodes:
        store(node.outputs, node.run([load(value) for value in node.inputs]))
    return keras.tree.map_structure(load, graph.outputs)


def checked_graph(model, x, specs=None):
    graph = Graph.of(model, specs or signatures.input_specs(model, x))
    x = keras.tree.map_structure(tf.constant, x)
    expected = model(x, training=False)
    for found in (run_by_hand(graph, x), graph.run(x)):
        keras.tree.assert_same_structure(found, expected)
        assert_close(found, expected)
        for a, b in zip(flatten(found), flatten(expected), strict=True):
            np.testing.assert_array_equal(mask_of(a), mask_of(b))
    return graph


def opaque(graph):
    return [node for node in graph.nodes if isinstance(node, nodes.Opaque)]


class Own(layers.Layer):
    """Its `call` is `function(self, x)`."""

    def __init__(self, function, **options):
        super().__init__(**options)
        self.function, self.dense = function, layers.Dense(4, name="dense")
        self.scale = self.add_weight((4,), "uniform", name="scale")

    def build(self, shape):
        self.dense.build((None, 4))

    def call(self, x):
        return self.function(self, x)

    def compute_output_shape(self, shape):
        return shape


def around(layer):
    return keras.Sequential([keras.Input((None, 4)), layer, layers.Dense(2, name="last")])


@pytest.mark.parametrize("name", zoo.MAKERS)
def test_each_make_of_model_is_traced_in_full(name):
    assert not opaque(checked_graph(*zoo.build(name)))


@pytest.mark.slow
@pytest.mark.parametrize("name", zoo.MAKERS)
def test_each_compressed_model_is_traced_in_full(name):
    model, x = zoo.build(name)
    assert not opaque(checked_graph(cp.compress(model, {"*": cp.Pruned(0.5)}, check=False), x))


def test_nested_models_are_inlined_and_a_shared_layer_has_a_node_for_each_call():
    model, x = zoo.build("nested_and_shared")
    graph = checked_graph(model, x)
    first, norm, once, again, add = graph.nodes
    assert [n.path for n in (first, once, again)] == ["encoder/dense", "twice", "twice"]
    assert once.operation is again.operation is model.get_layer("twice")
    assert [once.inputs, again.inputs] == [[norm.outputs], [once.outputs]]
    assert type(add) is nodes.Node and add.inputs == [again.outputs, graph.inputs]


def test_functions_and_several_inputs_and_outputs(rng):
    inputs = {
        "sound": keras.Input((None, 8), name="sound"),
        "state": keras.Input((5,), name="state"),
    }
    real, imaginary = ops.rfft(inputs["sound"])
    gru = rc.GRU(5, return_sequences=True, return_state=True)
    gain, state = gru(ops.sqrt(real * real + imaginary * imaginary), inputs["state"])
    model = keras.Model(inputs, [ops.irfft((real * gain, imaginary * gain)), {"state": state}])
    graph = checked_graph(model, {"sound": normal(rng, 2, 3, 8), "state": normal(rng, 2, 5)})
    assert [type(node) for node in graph.nodes if type(node) is not nodes.Node] == [RecurrentNode]
    assert len(graph.nodes) == 9


def test_a_long_chain_of_functions_is_inlined(rng):
    x = y = keras.Input((2,))
    for _ in range(300):
        y = y + 1.0
    assert len(checked_graph(keras.Model(x, y), normal(rng, 2, 2)).nodes) == 300


def test_a_mask_is_a_value_that_goes_from_where_it_is_made_to_where_it_is_read():
    class MaskedSum(layers.Layer):
        def call(self, x, mask=None):
            return ops.sum(x * ops.cast(mask, x.dtype)[:, :, None], 1)

    ids = keras.Input((None,), dtype="int32")
    hidden = layers.Dense(3)(layers.Embedding(8, 4, mask_zero=True)(ids))
    graph = checked_graph(keras.Model(ids, [MaskedSum()(hidden), hidden]), IDS)
    embedding, dense, *functions = graph.nodes
    mask = embedding.outputs.mask
    assert mask.spec == tf.TensorSpec([None, None], tf.bool) and dense.outputs.mask == mask
    assert not opaque(graph) and any(mask in node.inputs for node in functions)


def test_a_mask_that_a_traced_layer_computes_reaches_the_next(rng):
    class Positive(layers.Layer):
        def call(self, x):
            return 2 * x

        def compute_mask(self, x, mask=None):
            return x[:, :, 0] > 0

    model = keras.Sequential([keras.Input((None, 4)), Positive(), layers.GlobalAveragePooling1D()])
    x = normal(rng, 2, 6, 4)
    x[:, :2, 0] = [1, -1]
    assert not opaque(checked_graph(model, x))


def test_a_mask_that_only_an_opaque_layer_knows_of_reaches_the_next():
    class Words(layers.Layer):
        def __init__(self):
            super().__init__(name="words")
            self.table = layers.Embedding(8, 4, mask_zero=True)

        def call(self, ids):
            return self.table(tf.identity(ids))

    ids = keras.Input((None,), dtype="int32")
    graph = checked_graph(keras.Model(ids, layers.GlobalAveragePooling1D()(Words()(ids))), IDS)
    assert [node.path for node in opaque(graph)] == ["words"] and graph.nodes[1].inputs[0].mask


def test_each_node_says_what_it_carries(rng):
    both = layers.Bidirectional(rc.GRU(2, return_sequences=True))
    causal = layers.Conv1D(5, 3, padding="causal", dilation_rate=2)
    stack = [causal, rc.LSTM(3, return_sequences=True), layers.Conv1D(2, 3, padding="same"), both]
    graph = checked_graph(keras.Sequential([keras.Input((6, 7)), *stack]), normal(rng, 2, 6, 7))
    assert [node.state_sizes for node in graph.nodes] == [(2 * 2 * 7,), (3, 3), (), (2, 2)]
    assert [node.runs_backwards for node in graph.nodes] == [False, False, False, True]


def test_a_compressed_weight_of_a_traced_layer_stays_compressed(rng):
    model = keras.Sequential([keras.Input((8,)), zoo.Gate(name="gate")])
    graph = checked_graph(cp.compress(model, {"*": cp.LowRank(2)}), normal(rng, 2, 8))
    weight, product, *_ = graph.nodes
    assert isinstance(weight, nodes.WeightNode) and weight.outputs in product.inputs
    assert {node.path for node in graph.nodes} == {"gate"}


def test_an_opaque_node_knows_its_name_its_line_and_the_layers_inside(rng):
    class Raw(Own):
        def call(self, x):
            x = self.dense(x)
            return tf.math.erf(x)

    inner = keras.Sequential([Raw(None, name="raw")], name="inner")
    node, last = checked_graph(around(inner), normal(rng, 2, 3, 4)).nodes
    assert node.source == f"{__file__}:{inspect.getsourcelines(Raw.call)[1] + 2}"
    assert [call.path for call in node.calls] == ["inner/raw/dense", "inner/raw"]
    assert "KerasTensor" in node.reason and last.inputs == [node.outputs]


UNTRACEABLE = {
    "a size that is not fixed": lambda _, x: ops.pad(x, [(0, 0), (1, 0), (0, 0)])[
        :, : ops.shape(x)[1]
    ],
    "computes with a size": lambda _, x: ops.reshape(x, (1 * ops.shape(x)[0], -1, 4)),
    "AssignVariableOp": lambda own, x: (own.scale.assign(own.scale), 2 * x)[1],
    "no test batch": lambda own, x: own.dense(x) if tf.is_tensor(x) else 2 * x,
}


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_a_layer_whose_trace_would_be_wrong_is_opaque(reason, rng):
    model = around(Own(UNTRACEABLE[reason], name="own"))
    node, _ = checked_graph(model, normal(rng, 2, 3, 4)).nodes
    assert node.path == "own" and reason in node.reason


def test_what_comes_from_the_weights_and_the_batch_size_follows_both(rng):
    def shifted(own, x):
        return x * ops.exp(own.scale) + ops.tile(own.scale[None, None], (ops.shape(x)[0], 1, 1))

    model, x = around(own := Own(shifted)), normal(rng, 5, 3, 4)
    graph = checked_graph(model, x[:2])
    own.scale.assign([1, 2, 3, 4])
    assert not opaque(graph)
    assert_close(graph.run(tf.constant(x)), model(x))


def test_a_model_that_cannot_be_traced_is_one_node(rng):
    class Counting(keras.Model):
        def call(self, x):
            return {"sum": tf.reduce_sum(x), "more": [tf.shape(x)]}

    model = Counting()
    (node,) = checked_graph(model, normal(rng, 2, 4)).nodes
    assert isinstance(node, nodes.Opaque) and node.operation is model


def test_mixed_precision_keeps_its_casts(rng):
    own = Own(lambda own, x: own.dense(x) * own.scale, dtype="mixed_float16")
    own.dense.dtype_policy = "mixed_float16"
    graph = checked_graph(around(own), normal(rng, 2, 3, 4))
    dtypes = [node.outputs.spec.dtype for node in graph.nodes]
    assert dtypes == [tf.float16, tf.float16, tf.float32, tf.float32]


def test_tracing_leaves_the_model_as_it_was():
    model, x = zoo.build("nested_and_shared")
    config, output, shape = model.get_config(), model.get_layer("encoder").output, ops.shape
    Graph.of(model, signatures.input_specs(model))
    assert model.get_config() == config and model.get_layer("encoder").output is output
    assert ops.shape is shape and model(keras.Input(x.shape[1:])).shape == (None, 5, 8)
