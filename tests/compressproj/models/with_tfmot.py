"""Tests that `test_tfmot.py` runs in a process of their own: importing tfmot changes `tf.keras`."""

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras
from tf_keras import layers

import compressproj as cp
from compressproj.models import tree
from compressproj.reporting import sources
from tests.helpers import assert_close, normal, op_types, sparsity

pruning = tfmot.sparsity.keras
DECAY = pruning.PolynomialDecay(0.25, 0.75, 2, 22, power=2, frequency=5)


@pytest.mark.parametrize("theirs", [DECAY, pruning.ConstantSparsity(0.6, 3, frequency=4)])
def test_schedules_have_the_same_values_at_every_step(theirs):
    ours, reached = cp.Pruned(theirs).sparsity, 0
    for step in range(40):
        due, value = theirs(tf.constant(step, tf.int64))
        reached = float(value) if due else reached
        assert [ours(step), ours.target(step)] == pytest.approx([float(value), reached], abs=1e-6)


def sequential():
    return tf_keras.Sequential(
        [
            tf_keras.Input((4, 8)),
            layers.Conv1D(8, 2, padding="causal"),
            layers.BatchNormalization(),
            layers.LSTM(8, return_sequences=True),
            layers.GRU(8),
            layers.Dropout(0.1),
            layers.Dense(8),
        ]
    )


def functional():
    x, shared = tf_keras.Input((4, 8)), layers.Dense(8, "relu")
    rnn = pruning.prune_low_magnitude(layers.SimpleRNN(8, return_sequences=True), DECAY)
    both = layers.Bidirectional(layers.SimpleRNN(4))
    shared = pruning.prune_low_magnitude(shared, DECAY, block_size=(1, 4))
    return tf_keras.Model(x, layers.Add()([shared(shared(x))[:, 0] * 2, both(rnn(x))]) + x[:, 1])


def trained(make, rng):
    model, x = make(), normal(rng, 10, 4, 8)
    model = model if make is functional else pruning.prune_low_magnitude(model, DECAY)
    model.compile("adam", "mse")
    model.fit(x, x[:, 0], batch_size=1, verbose=0, callbacks=[pruning.UpdatePruningStep()])
    return model, x


@pytest.mark.parametrize("make", [sequential, functional])
@pytest.mark.parametrize("stripped", [False, True])
def test_a_pruned_model_comes_over_with_its_masks(make, stripped, rng, library):
    old, x = trained(make, rng)
    masks = [
        mask.numpy()
        for w in old.submodules
        if hasattr(w, "pruning_vars")
        for _, mask, _ in w.pruning_vars
    ]
    old = pruning.strip_pruning(old) if stripped else old
    new = cp.from_tfmot(old)
    assert_close(new(x), old(x))
    assert "CompressprojLoop" in op_types(new, x)
    held = [m for _, layer in tree.walk(new) for m in tree.structured_matrices(layer).values()]
    assert sorted(m.structure.unpruned(m.theta, m.shape).sum() for m in held) == sorted(
        m.sum() for m in masks
    )
    assert ((1, 4) in [m.structure.block for m in held]) == (make is functional)
    if not stripped:
        new.compile("adam", "mse")
        new.fit(
            np.tile(x, (13, 1, 1)),
            np.tile(x[:, 0], (13, 1)),
            batch_size=10,
            verbose=0,
            callbacks=[cp.PruningCallback()],
        )
        assert {sparsity(m.dense()) for m in held} == {0.75}


def test_a_report_reads_a_pruned_model_its_file_and_its_checkpoint(rng, tmp_path):
    old, _ = trained(sequential, rng)
    pruning.strip_pruning(old).save(tmp_path / "pruned.h5")
    old.save_weights(tmp_path / "weights")
    zeros = sum(
        np.sum(w.numpy() == 0)
        for w in pruning.strip_pruning(old).weights
        if w.shape.rank > 1 and "bias" not in w.name
    )
    for report in (
        cp.report(old),
        sources.report_on(tmp_path / "pruned.h5"),
        sources.report_on(tmp_path / "weights"),
    ):
        assert report.to_dict()["arms"][0]["zeros"] == zeros > 0


def test_what_has_no_twin_is_named():
    model = tf_keras.Sequential([tf_keras.Input((4,)), layers.Lambda(lambda x: x, name="mine")])
    with pytest.raises(ValueError, match="'mine'.*custom_objects"):
        cp.from_tfmot(model)
