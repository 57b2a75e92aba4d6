"""Each private name by which models are walked, copied, traced and imported still exists.

The names are read from the source, so a new use is tested without a new line here, if one of the
objects below has it.
"""

import ast
import importlib
import inspect
import os
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

from compressproj.compat import attention, keras2, patching, symbolic, tracking


def private_names(module):
    """The attributes and the strings that begin with one underscore."""
    nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    names |= {str(node.value) for node in nodes if isinstance(node, ast.Constant)}
    return {name for name in names if re.fullmatch(r"_[a-z]\w*[a-z]", name)}


def missing(names, objects):
    return sorted(name for name in names if not any(hasattr(each, name) for each in objects))


@pytest.fixture(scope="module")
def objects_of_keras():
    ids = keras.Input((3,), dtype="int32")
    embedded = keras.layers.Embedding(4, 2, mask_zero=True)(ids)
    heads = keras.layers.MultiHeadAttention(1, 2)
    model = keras.Model(ids, heads(embedded, embedded))
    model.compile("sgd", "mse", metrics=["mae"])
    model.fit(np.ones((1, 3)), np.ones((1, 3, 2)), verbose=0)
    tf.train.Checkpoint(model=model)  # TensorFlow adds some attributes only now.
    with tf.Graph().as_default():
        operation = tf.constant(0).op
    parts = [model.weights[0], model._compile_loss, model._compile_metrics]
    return [model, *parts, embedded, heads, keras.layers.Attention(), keras.Sequential(), operation]


@pytest.fixture
def k():
    return (importlib.import_module if os.environ.get("CI") else pytest.importorskip)("tf_keras")


@pytest.mark.parametrize("module", [attention, symbolic, tracking], ids=lambda m: m.__name__)
def test_keras_has_each_private_name(module, objects_of_keras):
    names = private_names(module) - {"_shape"}  # That one is the suffix of a key.
    assert names and not missing(names, objects_of_keras)


def test_tf_keras_has_each_private_name(k):
    dropout, lstm = k.layers.Dropout(0.5), k.layers.LSTM(2)
    model = k.Sequential([k.Input((3, 2)), dropout, lstm])
    model(np.ones((1, 3, 2)), training=True)
    context = patching.find("tensorflow.python.eager.context:context")()
    objects = [model, dropout, dropout._random_generator, lstm, lstm.cell, context]
    objects += [k.layers.TextVectorization(), model.input.type_spec]
    assert not missing(private_names(keras2), objects)


def test_tf_keras_has_each_class_in_its_module(k):
    """The tests that import tfmot, in a process of their own, meet its classes."""
    for name in keras2._MODULES:
        assert not keras2.is_a(None, name)


def test_tf_keras_keeps_the_arguments_that_its_configs_describe(k):
    regularizer = k.regularizers.L2()
    heads = k.layers.MultiHeadAttention(1, 2, kernel_regularizer=regularizer)
    assert keras2.argument(heads, "kernel_regularizer") is regularizer
    text = k.layers.TextVectorization(standardize=tf.strings.lower)
    assert keras2.argument(text, "standardize") is tf.strings.lower


def test_a_mask_is_read_and_written_where_keras_keeps_it():
    masked = keras.layers.Masking()(np.float32([[[1], [0]]]))
    assert np.array_equal(symbolic.mask_of(masked), [[True, False]])
    x = symbolic.with_mask(tf.constant([[[1.0], [3.0]]]), symbolic.mask_of(masked))
    assert np.array_equal(keras.layers.GlobalAveragePooling1D()(x), [[1]])


@pytest.mark.parametrize("plain", [[1], {"a": 1}, {1}])
def test_a_tracked_container_is_unwrapped(plain):
    for holder in (keras.layers.Identity(), tf.Module()):
        holder.held = plain
        assert type(tracking.unwrapped(holder.held)) is type(plain)


def test_a_name_that_is_gone_is_not_patched():
    layer = keras.layers.Identity()
    gone = tracking.patched(layer, "_gone", None)
    with pytest.raises(RuntimeError, match="needs Identity._gone"), gone:
        pass
    with tracking.patched(layer, "_maybe_build", None):
        assert layer._maybe_build is None
    assert "_maybe_build" not in vars(layer)
