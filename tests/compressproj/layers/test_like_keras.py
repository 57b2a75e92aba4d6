import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal, op_types, python, sparsity

PRUNED = cp.Pruned(cp.Polynomial(0.75, end_step=6, frequency=2), (1, 4))


def language_model(**options):
    return keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(8, 8, mask_zero=True),
            keras.layers.Bidirectional(
                rc.LSTM(
                    8, PRUNED, return_sequences=True, dropout=0.1, recurrent_dropout=0.1, **options
                )
            ),
            cp.ProjectionLayer(8, PRUNED, name="head", **options),
        ]
    )


def fit(model, *callbacks, **options):
    ids = np.random.default_rng(0).integers(8, size=(32, 5))
    model.compile(
        keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(True), **options
    )
    return model.fit(
        ids,
        ids,
        batch_size=8,
        epochs=4,
        verbose=0,
        callbacks=list(callbacks or [cp.PruningCallback()]),
    ).history


@pytest.mark.parametrize(
    "dtype, jit_compile",
    [("float32", False), ("float32", True), ("mixed_bfloat16", False), ("mixed_float16", False)],
)
def test_fit_learns_and_reaches_an_exact_sparsity(dtype, jit_compile):
    model = language_model(dtype=dtype)
    history = fit(model, jit_compile=jit_compile)
    assert history["loss"][-1] < 0.9 * history["loss"][0]
    matrices = [model.layers[2].to_dense(), *model.layers[1].backward_layer.to_dense()[:2]]
    assert [sparsity(matrix) for matrix in matrices] == [0.75] * 3
    assert {v.dtype for v in model.weights} == {"float32", "int32"}


def test_sparsity_is_logged_for_each_layer(tmp_path):
    history = fit(language_model(), cp.PruningCallback(tmp_path))
    file = max(tmp_path.iterdir())
    tags = {
        value.tag
        for event in tf.compat.v1.train.summary_iterator(str(file))
        for value in event.summary.value
    }
    assert len(tags) == 3 and all(history[tag][-1] == 0.75 for tag in tags)


def test_bidirectional_agrees_with_keras(rng):
    ours, peer = (
        keras.layers.Bidirectional(kind(4, return_sequences=True))
        for kind in (rc.LSTM, keras.layers.LSTM)
    )
    x, mask = normal(rng, 2, 4, 3), tf.constant([[1, 1, 0, 0], [0, 1, 0, 1]]) > 0
    given = ours(x, mask=mask)
    peer.build(x.shape)
    peer.set_weights([*ours.forward_layer.to_dense(), *ours.backward_layer.to_dense()])
    assert_close(given, peer(x, mask=mask))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_state_is_carried_and_reset(wrap, rng):
    layer, whole = (
        rc.LSTM(4, return_sequences=True, stateful=s, input_dim=3) for s in (True, False)
    )
    whole.load_dense(*layer.to_dense())
    x, call = normal(rng, 2, 6, 3), wrap(layer)
    for _ in range(2):
        assert_close(np.concatenate([call(x[:, :3]), call(x[:, 3:])], 1), whole(x))
        layer.reset_state()


@pytest.mark.parametrize(
    "kind, options", [(rc.LSTM, {}), (rc.GRU, {}), (rc.GRU, {"reset_after": False})]
)
def test_dropout_is_the_same_on_the_native_loop_and_its_twin(library, kind, options, rng):
    x, results = tf.constant(normal(rng, 3, 4, 5)), []
    for path in ("native", "einsum", "reference"):
        keras.utils.set_random_seed(1)
        layer = kind(6, dropout=0.3, recurrent_dropout=0.3, seed=1, path=path, **options)
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        results.append([y, *tape.gradient(y, layer.trainable_variables)])
    assert_close(results[:2], [results[2]] * 2)
    assert not np.allclose(y, layer(x))


def test_a_regularizer_acts_on_the_matrix_and_on_no_mask():
    for structure in (cp.Pruned(0.5), cp.LowRank(2)):
        layer = cp.ProjectionLayer(
            8, structure, input_dim=4, kernel_regularizer=keras.regularizers.L2(0.1)
        )
        assert_close(layer.losses, [0.1 * np.sum(np.square(layer.to_dense()))])


def test_a_frozen_layer_keeps_its_weights_and_mask_and_costs_no_gradient(library):
    model = language_model()
    model.layers[1].trainable = False
    before = model.layers[1].get_weights()
    with pytest.warns(UserWarning, match="short of its target"):
        fit(model)
    assert_close(model.layers[1].get_weights(), before, 0)
    assert "CompressprojLoop" in op_types(model, tf.ones([2, 3], tf.int32))


@pytest.mark.slow
def test_every_replica_has_the_same_mask():
    code = """
import tensorflow as tf
(cpu,) = tf.config.list_physical_devices("CPU")
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import numpy as np
from tests.compressproj.layers.test_like_keras import fit, language_model
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    model = language_model()
    history = fit(model)
assert history["loss"][-1] < history["loss"][0] and history["sparsity/head"][-1] == 0.75
for variable in model.weights:
    first, second = variable.value.values
    np.testing.assert_array_equal(first, second)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr[-3000:]


def test_another_backend_gets_a_clear_error(monkeypatch):
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    with pytest.raises(RuntimeError, match="got 'jax'; set KERAS_BACKEND=tensorflow"):
        cp.ProjectionLayer(4)
