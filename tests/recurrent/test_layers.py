import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, every_structure, normal

PEERS = {rc.LSTM: keras.layers.LSTM, rc.Elman: keras.layers.SimpleRNN, rc.GRU: keras.layers.GRU}
every_layer = pytest.mark.parametrize("make", PEERS, ids=lambda layer: layer.__name__)

# Padding on the right, on the left, in the middle, nowhere and everywhere.
MASK = np.array([[1, 1, 0, 0], [0, 0, 1, 1], [1, 0, 0, 1], [1, 1, 1, 1], [0, 0, 0, 0]], bool)


def compare_with_keras(make, structure, path, rng, mask=MASK, with_state=True, **options):
    ours, peer = make(16, structure, input_dim=8, path=path, **options), PEERS[make](16, **options)
    peer.build((None, None, 8))
    peer.set_weights(ours.to_dense())
    x = tf.constant(normal(rng, 5, 4, 8))
    state = [tf.constant(normal(rng, 5, 16)) for _ in ours.state_size] if with_state else []

    def run(layer):
        with tf.GradientTape() as tape:
            tape.watch([x, state])
            given = None if mask is None else tf.constant(mask)
            results = tf.nest.flatten(layer(x, initial_state=state or None, mask=given))
            loss = sum(tf.reduce_sum(tf.sin(result)) for result in results)
        return results, *tape.gradient(loss, [[x, state], layer.trainable_variables])

    results, dinputs, dweights = run(ours)
    *expected, dense_gradients = run(peer)
    assert_close([results, dinputs], expected, 2e-5)
    with tf.GradientTape() as tape:
        dense = ours.to_dense()
    assert_close(dweights, tape.gradient(dense, ours.trainable_variables, dense_gradients), 2e-5)


@every_layer
@every_structure
@pytest.mark.parametrize("path", ["auto", "einsum"])
def test_agrees_with_keras_under_a_mask(make, structure, path, rng):
    compare_with_keras(make, structure, path, rng, return_sequences=True, return_state=True)


@every_layer
@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("go_backwards", [False, True])
@pytest.mark.parametrize("masking", ["none", "repeat", "zero"])
def test_follows_keras_conventions(make, return_sequences, go_backwards, masking, rng):
    compare_with_keras(
        make,
        cp.Dense(),
        "auto",
        rng,
        mask=None if masking == "none" else MASK,
        with_state=masking != "none",
        return_sequences=return_sequences,
        go_backwards=go_backwards,
        zero_output_for_mask=masking == "zero",
    )


@every_layer
def test_other_activations_and_no_bias(make, rng):
    compare_with_keras(make, cp.Dense(), "auto", rng, activation="gelu", use_bias=False)


def test_starts_as_keras_does():
    _, recurrent_kernel, bias = rc.LSTM(8, input_dim=4).to_dense()
    assert_close(recurrent_kernel @ tf.transpose(recurrent_kernel), np.eye(8))
    assert_close(bias, np.repeat([0, 1, 0, 0], 8), 0)


@pytest.mark.parametrize("use_bias", [True, False])
def test_load_dense_inverts_to_dense(use_bias, rng):
    first, second = (rc.LSTM(8, cp.BlockSparse(0.5), projection=4, use_bias=use_bias) for _ in "ab")
    x = normal(rng, 2, 3, 6)
    expected = first(x)
    second.load_dense(*first.to_dense())
    assert expected.shape == (2, 4)
    assert_close(second(x), expected)


def test_a_failed_load_changes_nothing():
    layer = rc.Elman(4, input_dim=3)
    before = layer.to_dense()
    with pytest.raises(ValueError, match=r"bias of .* has the shape \(4,\), got \(5,\)"):
        layer.load_dense(np.ones((3, 4)), np.ones((4, 4)), np.ones(5))
    assert_close(layer.to_dense(), before, 0)


def test_sizes_that_do_not_fit_are_refused_at_once():
    with pytest.raises(ValueError, match="divisible by 4, got 8 → 4 × 10"):
        rc.LSTM(10, cp.BlockDiagonal(4), input_dim=8)


def test_the_gru_that_resets_first_agrees_with_keras(path, rng):
    compare_with_keras(rc.GRU, cp.Pruned(0.5), path, rng, reset_after=False, return_sequences=True)


@pytest.mark.parametrize(
    "system, order",
    [
        ("keras", "ifgo"),
        ("pytorch", "ifgo"),
        ("lingvo", "gifo"),
        ("quagga", "gifo"),
        ("caffe2", "ifog"),
    ],
)
def test_the_gate_orders_of_other_systems(system, order, rng):
    layer, other = (rc.LSTM(3, input_dim=2, bias_initializer="normal") for _ in "ab")
    theirs = layer.export_weights(system)
    bias = dict(
        zip(order, np.split(sum(v for v in theirs.values() if v.ndim == 1), 4), strict=True)
    )
    assert_close(np.concatenate([bias[gate] for gate in "ifgo"]), layer.to_dense()[2], 0)
    other.import_weights(system, theirs)
    assert_close(other.to_dense(), layer.to_dense(), 0)
    with pytest.raises(ValueError, match="weights are"):
        rc.LSTM(4, input_dim=2).import_weights(system, theirs)


@every_layer
@pytest.mark.parametrize("form", ["{}", "{}_l0", "decoder.rnn.{}_l1_reverse"])
def test_pytorch_s_cells_and_layers_load_and_follow_its_equations(make, form, rng):
    layer, x, h = make(3, input_dim=2), normal(rng, 4, 2), normal(rng, 4, 3)
    size = layer.to_dense()[0].shape[1]
    theirs = {"weight_ih": normal(rng, size, 2), "weight_hh": normal(rng, size, 3)}
    theirs |= {"bias_ih": normal(rng, size), "bias_hh": normal(rng, size)}
    layer.import_weights("pytorch", {form.format(name): w for name, w in theirs.items()})
    a, b = (
        np.split(np.float64(v) @ theirs[f"weight_{k}"].T + theirs[f"bias_{k}"], size // 3, 1)
        for v, k in ((x, "ih"), (h, "hh"))
    )
    z = np.add(a, b)
    gates = 1 / (1 + np.exp(-z))
    if make is rc.LSTM:
        expected = gates[3] * np.tanh(gates[1] * h + gates[0] * np.tanh(z[2]))
    elif make is rc.GRU:
        expected = gates[1] * h + (1 - gates[1]) * np.tanh(a[2] + gates[0] * b[2])
    else:
        expected = np.tanh(z[0])
    assert_close(layer(x[:, None], initial_state=[h for _ in layer.state_size]), expected)


def test_the_weights_of_two_pytorch_layers_are_not_mixed():
    layer = rc.GRU(3, input_dim=2)
    theirs = layer.export_weights("pytorch")
    theirs["weight_hh_l1"] = theirs.pop("weight_hh_l0")
    with pytest.raises(ValueError, match="weight_hh_l1"):
        layer.import_weights("pytorch", theirs)


def test_the_multiplicative_rnn_gives_the_bias_options_to_its_additive_bias():
    options = {"bias_regularizer": keras.regularizers.L2(0.5), "bias_constraint": "non_neg"}
    seven = keras.initializers.Constant(7)
    layer = rc.MultiplicativeRNN(4, input_dim=3, bias_initializer=seven, **options)
    assert_close([layer.theta["a_bias"], layer.theta["m_bias"]], [np.full(4, 7), np.ones(4)])
    assert_close(sum(layer.losses), 0.5 * 4 * 49)
    assert isinstance(layer.theta["a_bias"].constraint, keras.constraints.NonNeg)


@pytest.mark.parametrize(
    "option, value",
    [("kernel_regularizer", "l2"), ("kernel_initializer", "ones"), ("go_backwards", True)],
)
def test_an_option_with_no_effect_is_refused_but_a_stored_one_loads(option, value):
    with pytest.raises(ValueError, match=option):
        rc.InputlessLSTM(4, steps=2, **{option: value})
    config = rc.InputlessLSTM(4, steps=2, name="a").get_config()
    assert rc.InputlessLSTM.from_config(config | {option: value}).steps == 2


def test_rnn_points_an_attention_cell_to_its_own_layer():
    with pytest.raises(ValueError, match=r"use rc\.AttentionLSTM\b"):
        rc.RNN(rc.AttentionLSTMCell(4, 8, memory_dim=6))


def model_around(kind):
    pruned, x = cp.Pruned(cp.Polynomial(0.5, end_step=4, frequency=1)), keras.Input((5, 8))
    options = {"return_sequences": True, "name": "ours"}
    if kind is rc.InputlessLSTM:
        return keras.Model(x, kind(8, pruned, steps=5, **options)([x[:, 0], x[:, 1]]))
    if kind is rc.AttentionLSTM:
        return keras.Model(x, kind(8, pruned, memory_dim=8, **options)(x, x[:, :3]))
    if kind is rc.RNN:
        return keras.Model(x, kind(rc.LSTMCell(8, 8, pruned, zoneout=0.1), **options)(x))
    return keras.Model(x, kind(8, pruned, **options)(x))


@pytest.mark.parametrize(
    "name", [n for n in rc.__all__ if n.endswith(("LSTM", "RNN", "GRU", "Elman"))]
)
@pytest.mark.slow
def test_every_layer_trains_saves_and_freezes(name, rng, tmp_path):
    model, x = model_around(getattr(rc, name)), normal(rng, 8, 5, 8)
    model.compile(keras.optimizers.Adam(0.02), "mse")
    losses = model.fit(
        x, np.abs(x) / 4, epochs=15, verbose=0, callbacks=[cp.PruningCallback()]
    ).history
    assert losses["loss"][-1] < losses["loss"][0] and losses["sparsity/ours"][-1] == 0.5
    cp.save(cp.freeze(model), tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras")(x), model(x))


def test_attention_reads_the_mask_of_the_memory(rng):
    layer = rc.AttentionLSTM(4, memory_dim=3, return_sequences=True, return_attention=True)
    x, memory = keras.Input((None, 2)), keras.Input((None, 3))
    model = keras.Model([x, memory], layer(x, keras.layers.Masking()(memory)))
    x, memory = normal(rng, 2, 5, 2), normal(rng, 2, 4, 3)
    *given, alignments = model([x, np.pad(memory, [(0, 0), (0, 2), (0, 0)])])
    assert_close([*given, alignments[..., :4]], model([x, memory]))
    assert_close(given[1], np.einsum("bts,bsm->btm", alignments[..., :4], memory))


def test_exported_weights_hold_the_forget_gate_bias(rng):
    layer, x = rc.LSTM(4, input_dim=3, forget_gate_bias=1.5), normal(rng, 2, 5, 3)
    weights, stock = layer.export_weights("keras"), keras.layers.LSTM(4)
    stock.build(x.shape)
    stock.set_weights([weights[name] for name in ("kernel", "recurrent_kernel", "bias")])
    assert_close(layer(x), stock(x))
    layer.import_weights("keras", weights)
    assert_close(layer(x), stock(x))
    with pytest.warns(UserWarning, match="pytorch has no cell_value_cap or zoneout"):
        rc.LSTM(4, input_dim=3, cell_value_cap=1, zoneout=0.1).export_weights("pytorch")
    with pytest.warns(UserWarning, match="GRU of pytorch has no zoneout or activation"):
        rc.GRU(4, input_dim=3, activation="relu", zoneout=0.1).export_weights("pytorch")
