"""Narrowing away units that nothing reads, or that others repeat, must change no output."""

import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
import recurrent as rc
from compressproj.models import tree
from tests import zoo
from tests.helpers import assert_close, normal


def chain(*hidden):
    return keras.Sequential([keras.Input((6, 5)), *hidden, layers.Dense(3, name="head")])


def residual():
    x = keras.Input((6, 5))
    a = layers.Dense(8, "tanh", name="a")(x)
    b = layers.GRU(8, return_sequences=True, name="b")(a)
    c = layers.Conv1D(8, 2, padding="causal", name="c")(x)
    return keras.Model(x, layers.Dense(3)(layers.Concatenate()([a + b, x, c])))


def encoder_and_decoder():
    x = keras.Input((6, 5))
    _, *state = layers.LSTM(8, return_state=True, name="encoder")(x)
    y = layers.LSTM(8, return_sequences=True, name="decoder")(x, initial_state=state)
    return keras.Model(x, layers.Dense(3)(y))


def nested():
    first = keras.Sequential([keras.Input((6, 5)), layers.Dense(8, "relu")], name="first")
    second = keras.Sequential([keras.Input((6, 8)), layers.GRU(8)], name="second")
    return chain(first, second)


def stacks_with_state():
    x, kinds = keras.Input((6, 5)), (layers.LSTMCell, layers.GRUCell)
    encoder = layers.RNN([kind(8) for kind in kinds], return_state=True, go_backwards=True)
    _, *state = encoder(layers.Masking()(x))
    y = layers.RNN([kind(8) for kind in kinds], return_sequences=True)(x, initial_state=state)
    return keras.Model(x, layers.Dense(3)(y))


MODELS = {
    "cells": lambda: chain(
        layers.Dense(8, "sigmoid"),
        layers.RNN(layers.LSTMCell(8), return_sequences=True),
        rc.RNN(rc.GRUCell(8, 8)),
    ),
    "stack": lambda: chain(layers.RNN([layers.GRUCell(8), layers.SimpleRNNCell(8)])),
    "stacks_with_state": stacks_with_state,
    "stack_both_ways": lambda: chain(
        layers.Dense(8), layers.Bidirectional(layers.RNN([layers.LSTMCell(8), layers.GRUCell(8)]))
    ),
    "lstm": lambda: chain(layers.LSTM(8, return_sequences=True), layers.Dropout(0.1)),
    "residual": residual,
    "encoder_and_decoder": encoder_and_decoder,
    "gru_and_elman": lambda: chain(
        layers.GRU(8, reset_after=False, return_sequences=True), layers.SimpleRNN(8)
    ),
    "convolutions": lambda: chain(
        layers.Conv1D(8, 3), layers.BatchNormalization(), layers.PReLU(), layers.Conv1D(8, 2)
    ),
    "wrappers": lambda: chain(
        layers.TimeDistributed(layers.Dense(8)), layers.Bidirectional(layers.GRU(8))
    ),
    "ours": lambda: chain(cp.ProjectionLayer(8), rc.LSTM(8, return_sequences=True)),
    "nested": nested,
    "subclassed": zoo.Tagger,
}
QUICK = ("lstm", "residual", "encoder_and_decoder", "cells", "stack")
NAMES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]


def built(name, rng):
    model, x = MODELS[name](), normal(rng, 64, 6, 5)
    model(x)
    for weight in model.trainable_weights:
        weight.assign_add(0.1 * normal(rng, *weight.shape))
    return model, x


def empty_half(model, x, share=None):
    """Steps at a rate of zero only let the callback set outgoing weights to zero."""
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    callback = cp.NarrowingCallback(share or cp.OneShot(0.5, 0), sample=x)
    model.fit(x, model(x), callbacks=[callback], batch_size=len(x), verbose=0)


@pytest.mark.medium
@pytest.mark.parametrize("name", NAMES)
def test_units_that_nothing_reads_go_at_no_loss(name, rng, tmp_path, exported):
    model, x = built(name, rng)
    whole = model(x)
    empty_half(model, x)
    assert np.abs(model(x) - whole).max() > 0.01
    small = cp.narrow(model, 0.5, sample=x)
    assert_close(small(x), model(x), 2e-3)
    hidden = [
        getattr(lr, "cell", lr) for _, lr in tree.walk(small) if "kernel" in tree.matrices(lr)
    ]
    assert {getattr(layer, "filters", None) or layer.units for layer in hidden} == {3, 4}
    pairs = zip(tree.walk(model), tree.walk(small), strict=True)
    assert all(a[0] == b[0] and type(a[1]).__name__ == type(b[1]).__name__ for a, b in pairs)
    cp.save(small, tmp_path / "small.keras")
    assert_close(cp.load(tmp_path / "small.keras")(x), small(x))
    if "stack" not in name:  # The runtime has no stacked cells.
        assert_close(exported(small, sample=x)(x), small(x), 1e-4)


def test_stock_layers_stay_stock_and_need_no_sample(rng, tmp_path):
    model, x = built("lstm", rng)
    model.layers[0].cell.recurrent_kernel[::2].assign(np.zeros((4, 32), "float32"))
    model.layers[-1].kernel[::2].assign(np.zeros((4, 3), "float32"))
    small = cp.narrow(model, 0.5)
    assert [type(layer) for layer in small.layers] == [type(layer) for layer in model.layers]
    assert (small.layers[0].units, model.layers[0].units) == (4, 8)
    assert_close(small(x), model(x))


@pytest.mark.medium
def test_a_stateful_model_goes_on_from_its_state(rng):
    stack = layers.RNN([layers.LSTMCell(8), layers.GRUCell(4)], stateful=True)
    hidden = [rc.GRU(8, stateful=True, return_sequences=True), stack, layers.Dense(3)]
    model, x = keras.Sequential([keras.Input((2, 5), batch_size=4), *hidden]), normal(rng, 4, 2, 5)
    empty_half(model, x)
    assert_close(cp.narrow(model, 0.5)(x), model(x), 1e-5)


def test_the_refit_lets_one_unit_stand_in_for_its_twin(rng):
    model, x = chain(layers.Dense(8, "tanh")), normal(rng, 200, 6, 5)
    half = normal(rng, 5, 4)
    model.layers[0].set_weights([np.hstack([half, -half]), np.zeros(8)])
    assert_close(cp.narrow(model, 0.5, sample=x)(x), model(x), 2e-3)
    assert np.abs(cp.narrow(model, 0.5)(x) - model(x)).max() > 0.1


def test_the_refit_makes_up_for_a_normalisation_over_fewer_units(rng):
    model, x = chain(layers.Dense(32), layers.LayerNormalization()), normal(rng, 200, 6, 5)
    off = [np.std(cp.narrow(model, 0.5, sample=s)(x) - model(x)) for s in (x, None)]
    assert off[0] < 0.2 * np.std(model(x)) and off[0] < off[1] / 3


@pytest.mark.parametrize(
    "units, share, multiple, left",
    [(256, 0.25, None, 192), (200, 0.3, None, 144), (50, 0.4, None, 32), (10, 0.3, None, 7)]
    + [(128, 0.01, None, 112), (200, 0.3, 1, 140), (4, 0.99, None, 1), (64, 0.0, None, 64)],
)
def test_widths_are_rounded_to_what_the_kernels_like(units, share, multiple, left):
    small = cp.narrow(chain(layers.Dense(units)), share, multiple=multiple)
    assert small.layers[0].units == left


@pytest.mark.parametrize("sampled", [True, False])
def test_constant_units_go_first_and_the_next_bias_takes_over(sampled, rng):
    model, x = chain(layers.Dense(8, "sigmoid")), normal(rng, 100, 6, 5)
    model.layers[0].set_weights([normal(rng, 5, 8) * [1, 0, 0, 1, 1, 0, 1, 0], normal(rng, 8)])
    small = cp.narrow(model, 0.5, sample=x if sampled else None)
    assert_close(small.layers[0].kernel, model.layers[0].kernel.numpy()[:, [0, 3, 4, 6]])
    assert_close(small(x), model(x), 1e-5)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_saturated_units_go_first(rng):
    model, x = chain(layers.GRU(8, return_sequences=True)), normal(rng, 500, 6, 5)
    kernel, loop, bias = model.layers[0].get_weights()
    bias[0, :4], bias[0, 16:20], loop[:4] = -14, 7, 0  # Four states stay just below 1.
    model.layers[0].set_weights([kernel, loop, bias])
    assert_close(cp.narrow(model, 0.5, sample=x)(x), model(x), 1e-4)


def test_a_unit_of_a_stacked_cell_stands_in_for_its_twin(rng):
    first = layers.SimpleRNNCell(8, recurrent_initializer="zeros", name="first")
    model = chain(layers.RNN([first, layers.LSTMCell(4)]))
    first.kernel.assign(np.tile(normal(rng, 5, 4), 2))
    x = normal(rng, 200, 6, 5)
    small = cp.narrow(model, {"first": 0.5}, sample=x)
    assert [cell.units for cell in small.layers[0].cell.cells] == [4, 4]
    assert_close(small(x), model(x), 1e-3)


@pytest.mark.medium
@pytest.mark.parametrize("sampled", [False, True])
def test_a_pruned_model_is_not_pruned_again(sampled, rng):
    model, x = built("lstm", rng)
    model = cp.compress(model, cp.Pruned(0.5), sample=x)
    empty_half(model, x)
    small = cp.narrow(model, 0.5, sample=x if sampled else None)
    assert_close(small(x), model(x), 1e-5)
    kept = np.flatnonzero(
        np.any(np.hstack([model.layers[0].recurrent_kernel, model.layers[-1].kernel]), 1)
    )
    assert_close(small.layers[-1].kernel, model.layers[-1].kernel.numpy()[kept], 1e-5)
    assert isinstance(small.layers[-1].structure, cp.BlockSparse)


@pytest.mark.parametrize(
    "structure, after",
    [
        (cp.Pruned(0.5, (2, 4)), r"BlockSparse.*block=\(2, 4\)"),
        (cp.LowRank(0.25), r"LowRank\(4\)"),
        (cp.Clustered(4, 0.5), "Clustered"),
        (cp.BlockDiagonal(2), "BlockSparse"),
        (cp.Monarch(4), "Dense"),
    ],
    ids=repr,
)
def test_a_compressed_layer_keeps_the_weights_of_its_units(structure, after, rng):
    hidden = cp.ProjectionLayer(16, structure)
    model = keras.Sequential([keras.Input((16,)), hidden, layers.Dense(3)])
    kept = [0, 1, 2, 4, 5, 7, 9, 15]
    model.layers[1].kernel.assign(np.isin(np.arange(16), kept)[:, None] * np.ones(3))
    with warnings.catch_warnings(record=True, action="always") as seen:
        small = cp.narrow(model, 0.5).layers[0]
    assert_close(small.to_dense(), hidden.to_dense().numpy()[:, kept], 1e-5)
    assert re.match(after, repr(small.structure))
    assert any("cannot hold" in str(w.message) for w in seen) == (after in ("BlockSparse", "Dense"))


def test_blocks_that_would_store_more_than_before_get_smaller():
    hidden = cp.ProjectionLayer(16, cp.BlockSparse.of(np.eye(4), (4, 4)))
    model = keras.Sequential([keras.Input((16,)), hidden, layers.Dense(3)])
    model.layers[1].kernel.assign((np.arange(16) % 14 > 1)[:, None] * np.ones(3))
    small = cp.narrow(model, 0.25).layers[0]
    assert_close(small.to_dense(), hidden.to_dense().numpy()[:, 2:14])
    assert small.theta["kernel/values"].shape == (12, 4, 1)


@pytest.mark.parametrize("kind", [layers.LayerNormalization, layers.RMSNormalization])
def test_units_that_a_normalisation_reads_are_not_taken_for_empty(kind, rng):
    model = chain(layers.Dense(8, name="free"), layers.Dense(8, name="mixed"), kind(name="norm"))
    x, before = normal(rng, 8, 6, 5), model.get_weights()
    with pytest.raises(ValueError, match="mixed: norm normalises"):
        empty_half(model, x)
    assert_close(model.get_weights(), before, 0)
    empty_half(model, x, {"free": cp.OneShot(0.5, 0)})
    assert_close(cp.narrow(model, {"free": 0.5})(x), model(x), 1e-5)
    model.layers[-1].kernel[:4].assign(np.zeros((4, 3), "float32"))
    with pytest.raises(ValueError, match="mixed has units without outgoing weights"):
        cp.narrow(model, 0.5)


@pytest.mark.parametrize("optimizer", ["Adam", "ScheduleFreeAdamW"])
def test_units_stay_empty_under_a_moving_average(optimizer, rng):
    model, x = chain(layers.Dense(8, "sigmoid")), normal(rng, 8, 6, 5)
    model.compile(getattr(keras.optimizers, optimizer)(0.05, use_ema=True), "mse", run_eagerly=True)
    callbacks = [keras.callbacks.SwapEMAWeights(True), cp.NarrowingCallback(cp.OneShot(0.5, 2))]
    model.fit(x, normal(rng, 8, 6, 3), epochs=4, callbacks=callbacks, verbose=0)
    assert_close(cp.narrow(model, 0.5)(x), model(x), 1e-5)


@pytest.mark.parametrize("end_step, restores", [(6, False), (3, True)])
def test_a_fit_that_ends_with_too_few_units_emptied_says_so(end_step, restores, rng):
    model, x = chain(layers.Dense(8, name="hidden")), normal(rng, 8, 6, 5)
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    callbacks = [
        cp.NarrowingCallback(cp.Polynomial(0.5, end_step=end_step, frequency=1, power=1)),
        keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=restores),
    ]
    with pytest.warns(UserWarning, match=f"hidden has {1 if restores else 2} of 4 units emptied"):
        model.fit(x, model(x), epochs=3, callbacks=callbacks, verbose=0)


def test_the_warning_names_each_hidden_layer_that_stays_and_no_output_layer():
    hidden = [
        layers.Dense(8, "sparsemax", name="a"),
        rc.LSTM(8, layer_norm=True, return_sequences=True, name="b"),
        layers.Dense(8, name="c"),
        layers.GroupNormalization(2),
        layers.Dense(8, name="free"),
    ]
    model = keras.Sequential([keras.Input((6, 5)), *hidden, layers.Dense(3), layers.Softmax()])
    with pytest.warns(UserWarning, match="narrow") as seen:
        assert cp.narrow(model, 0.5).get_layer("free").units == 4
    assert re.findall(r"- (\S+) keeps", str(seen[0].message)) == ["a", "c", "b"]


def test_what_must_keep_its_width_is_named():
    model = chain(layers.Dense(8, name="free"), layers.Dense(8, name="ranked"), layers.Softmax())
    with pytest.warns(UserWarning, match="ranked keeps its width: Softmax"):
        assert [layer.units for layer in cp.narrow(model, 0.5).layers[:2]] == [4, 8]
    for share, message in [
        ({"head": 0.5}, "outputs of the model"),
        ({"fre": 0.5}, "free"),
        (25, "write 0.25"),
    ]:
        with pytest.raises(ValueError, match=message):
            cp.narrow(model, share)
    with pytest.raises(ValueError, match="share their units"):
        cp.narrow(encoder_and_decoder(), {"encoder": 0.5, "decoder": 0.25})


def test_the_group_lasso_sums_the_norms_of_each_unit_s_outgoing_weights(rng):
    model, _ = built("lstm", rng)
    outgoing = np.hstack([model.layers[0].cell.recurrent_kernel, model.layers[-1].kernel])
    with tf.GradientTape() as tape:
        penalty = cp.group_lasso(model)()
    norms = np.linalg.norm(np.float64(outgoing), axis=1, keepdims=True)
    assert_close(penalty, norms.sum())
    assert_close(tape.gradient(penalty, model.layers[-1].kernel), (outgoing / norms)[:, -3:])


def test_the_callback_follows_its_schedule_and_its_penalty(rng):
    model, x = chain(layers.Dense(8)), normal(rng, 8, 6, 5)
    before, emptied = np.linalg.norm(model.layers[1].kernel, axis=1), []
    norms = lambda: np.linalg.norm(model.layers[1].kernel, axis=1)  # noqa: E731
    schedule = cp.Polynomial(0.5, end_step=4, frequency=1, power=1)
    note = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: emptied.append(np.sum(norms() == 0))
    )
    model.compile(keras.optimizers.SGD(0.1), lambda y, found: 0 * found, run_eagerly=True)
    callbacks = [cp.NarrowingCallback(schedule, penalty=0.1), note]
    model.fit(x, model(x), epochs=5, callbacks=callbacks, verbose=0)
    assert emptied == [1, 2, 3, 4, 4]
    assert_close(norms(), (before - 5 * 0.01) * (before > np.median(before)))
