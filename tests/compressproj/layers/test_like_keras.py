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
@pytest.mark.slow
def test_fit_learns_and_reaches_an_exact_sparsity(dtype, jit_compile):
    model = language_model(dtype=dtype)
    history = fit(model, jit_compile=jit_compile)
    assert history["loss"][-1] < 0.9 * history["loss"][0]
    matrices = [model.layers[2].to_dense(), *model.layers[1].backward_layer.to_dense()[:2]]
    assert [sparsity(matrix) for matrix in matrices] == [0.75] * 3
    assert {v.dtype for v in model.weights} == {"float32", "int64"}


@pytest.mark.medium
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


@pytest.mark.medium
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


def test_weights_move_between_stateful_models_of_other_batch_sizes(rng, tmp_path):
    def stateful(batch):
        return keras.Sequential([keras.Input(batch_shape=(batch, 3, 4)), rc.GRU(4, stateful=True)])

    trained, by_arrays, by_file, x = stateful(2), stateful(1), stateful(1), normal(rng, 2, 3, 4)
    expected = trained(x)[:1]
    trained.save_weights(tmp_path / "model.weights.h5")
    by_arrays.set_weights(trained.get_weights())
    by_file.load_weights(tmp_path / "model.weights.h5")
    assert_close([by_arrays(x[:1]), by_file(x[:1])], [expected] * 2)


def test_sparse_inputs_multiply_as_dense_ones(rng):
    layer, x = cp.ProjectionLayer(4, cp.Pruned(0.5), input_dim=9), normal(rng, 3, 9)
    x *= x > 0.5
    assert_close(layer(tf.sparse.from_dense(x)), np.float64(x) @ np.float64(layer.to_dense()))


def test_lora_trains_beside_a_pruned_matrix_and_survives_a_file(rng, tmp_path):
    model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(8, use_bias=False)])
    small, x = cp.compress(model, cp.Pruned(0.5)), normal(rng, 4, 8)
    (layer,), matrix = small.layers, small.layers[0].to_dense()
    layer.enable_lora(2, 6, b_initializer="uniform")
    a, b = small.trainable_weights
    cp.save(cp.freeze(small), tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras")(x), x @ (matrix + 3 * a.numpy() @ b.numpy()))


def test_code_for_a_stock_layer_finds_its_initial_state_and_cell(rng):
    stock, x = keras.layers.LSTM(4), normal(rng, 2, 3, 4)
    expected, ours = stock(x), cp.compress(stock, cp.Dense())
    state = ours.get_initial_state(tf.shape(x)[0])
    for t in range(3):
        output, state = ours.cell(x[:, t], state)
    assert_close(output, expected)


@pytest.mark.parametrize(
    "structure",
    [cp.Dense(), cp.BlockDiagonal(2), cp.Pruned(0.9), cp.BlockSparse(0.6, (3, 16)), cp.LowRank(3)],
    ids=repr,
)
@pytest.mark.parametrize(
    "kind, options", [("LSTM", {}), ("GRU", {}), ("GRU", {"reset_after": False})]
)
def test_each_gate_has_the_dropout_masks_of_keras(library, kind, options, structure, rng):
    options = options | {"dropout": 0.3, "recurrent_dropout": 0.3, "seed": 1}
    ours = getattr(rc, kind)(42, structure, input_dim=6, **options)
    stock, x = getattr(keras.layers, kind)(42, **options), tf.constant(normal(rng, 5, 3, 6))
    stock.build(x.shape)
    stock.set_weights(ours.to_dense())
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(x)
        found, expected, matrices = ours(x, training=True), stock(x, training=True), ours.to_dense()
    dmatrices = tape.gradient(expected, stock.weights)
    assert_close(
        [found, tape.gradient(found, x), tape.gradient(found, ours.trainable_weights)],
        [
            expected,
            tape.gradient(expected, x),
            tape.gradient(matrices[:2], ours.trainable_weights[:-1], dmatrices[:2]) + dmatrices[2:],
        ],
        1e-4,
    )


def test_recurrent_dropout_stays_on_the_native_loop(library):
    layer = rc.LSTM(4, input_dim=4, dropout=0.5, recurrent_dropout=0.5)
    assert "CompressprojLoop" in op_types(lambda x: layer(x, training=True), tf.ones([2, 3, 4]))
