"""Tests that `test_tfmot.py` runs in a process of their own: importing tfmot changes `tf.keras`."""

import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow_model_optimization as tfmot
import tf_keras
from tf_keras import layers

import compressproj as cp
from compressproj.models import tree
from compressproj.reporting import sources
from tests.helpers import assert_close, normal, op_types, python, sparsity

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


def chain(*steps, shape=(4,), **options):
    return tf_keras.Sequential([tf_keras.Input(shape, **options), *steps])


class Scale(layers.Layer):
    def __init__(self, by, **kwargs):
        super().__init__(**kwargs)
        self.by = by

    def build(self, shape):
        self.offset = self.add_weight("offset", shape[-1:], initializer="normal", trainable=False)
        self.norm, self.w = layers.BatchNormalization(), self.add_weight("w", shape[-1:])

    def call(self, x):
        return self.norm(x * self.w + self.offset) * self.by


class NewScale(keras.layers.Layer):
    def __init__(self, by, **kwargs):
        super().__init__(**kwargs)
        self.by, self.norm = by, keras.layers.BatchNormalization()

    def build(self, shape):
        self.offset, self.w = (
            self.add_weight(shape[-1:], trainable=False),
            self.add_weight(shape[-1:]),
        )
        self.norm.build(shape)

    def call(self, x):
        return self.norm(x * self.w + self.offset) * self.by


class WrongScale(NewScale):
    def call(self, x):
        return super().call(x) * 1.1


class BrokenScale(NewScale):
    def call(self, x):
        return tf.gather(super().call(x), [7])


def test_a_layer_of_ones_own_is_refused_with_advice_that_works(rng):
    old, x = chain(layers.Dense(4), Scale(2.0, name="mine")), normal(rng, 2, 4)
    with pytest.raises(ValueError, match="'mine'.*custom_objects={'Scale'"):
        cp.from_tfmot(old)
    assert_close(cp.from_tfmot(old, {"Scale": NewScale})(x), old(x))


@pytest.mark.parametrize("cls", [WrongScale, BrokenScale])
def test_the_check_names_the_first_layer_that_differs(cls):
    inner = chain(layers.Dense(4), Scale(2.0, name="mine"), layers.Dense(4))
    old = chain(layers.Dense(4), inner, Scale(2.0))
    with pytest.raises(ValueError, match="layer '[^']*mine': once converted"):
        cp.from_tfmot(old, {"Scale": cls})
    assert cp.from_tfmot(old, {"Scale": cls}, check=False).count_params() == old.count_params()


@pytest.mark.parametrize("arrange", [lambda x: x, lambda x: {"x": x}, np.ndarray.tolist])
def test_a_sample_shows_what_seeded_inputs_do_not(arrange):
    class Clipped(NewScale):
        def call(self, x):
            return super().call(tf.minimum(x, 100.0))

    old = chain(Scale(1.0, name="mine"), name="x")
    cp.from_tfmot(old, {"Scale": Clipped})
    with pytest.raises(ValueError, match="'mine'"):
        cp.from_tfmot(old, {"Scale": Clipped}, sample=arrange(np.full((9, 4), 500.0)))


def noisy():
    x = tf_keras.Input((4, 8), batch_size=2)
    h = pruning.prune_low_magnitude(layers.GRU(4, stateful=True), DECAY)(x)
    h = layers.Dropout(0.5, seed=1)(h, training=True) + tf.random.normal(tf.shape(h), seed=2)
    return tf_keras.Model(x, layers.GaussianNoise(1.0)(h, training=True))


def test_the_check_takes_a_random_model_and_leaves_it_and_all_seeds_as_they_were(rng):
    x, runs = normal(rng, 2, 4, 8), []
    for convert in (cp.from_tfmot, lambda model: None):
        tf_keras.utils.set_random_seed(3)
        old = noisy()
        old(x)
        _, mask, _ = old.layers[1].pruning_vars[0]
        mask.assign(np.arange(96).reshape(8, 12) % 2)  # A call would zero those weights.
        convert(old)
        draws = [random.random(), np.random.rand(), tf.random.uniform(())]
        runs.append([*(w.numpy() for w in old.weights), *draws, old(x), old(x)])
    assert_close(*runs, tolerance=0)


def test_the_check_leaves_a_model_open_to_other_batches(rng):
    old = tf_keras.Sequential([layers.ConvLSTM1D(2, 2, dropout=0.5)])
    old.build((None, 3, 4, 2))
    cp.from_tfmot(old, sample=normal(rng, 3, 2, 4, 2))
    assert old.input_shape == (None, 3, 4, 2) and old(normal(rng, 5, 3, 4, 2)).shape == (5, 3, 2)


def test_a_model_that_takes_no_seeded_input_is_converted():
    old = chain(layers.Lambda(lambda x: tf.math.log(x - 1000)))
    assert_close(cp.from_tfmot(old)(np.full((1, 4), 1002.0)), np.log(np.full((1, 4), 2)))


def test_a_subclass_that_only_chooses_what_is_pruned_is_its_stock_layer(rng):
    class AllOfIt(layers.Dense, pruning.PrunableLayer):
        def get_prunable_weights(self):
            return [self.kernel, self.bias]

    old, x = chain(pruning.prune_low_magnitude(AllOfIt(4, name="all"), DECAY)), normal(rng, 2, 4)
    with pytest.warns(UserWarning, match="no mask: .*all/bias"):
        new = cp.from_tfmot(old)
    assert_close(new(x), old(x))
    assert isinstance(new.get_layer("all").structure, cp.Pruned)


def test_a_subclass_of_keras_own_layer_gives_what_that_lacks(rng):
    class Virtual(keras.layers.BatchNormalization):
        def __init__(self, axis, virtual_batch_size, **kwargs):
            super().__init__(axis[0] - 1, **kwargs)

        def build(self, shape):
            self.held = [self.add_weight((1, 1, 4), trainable=index < 2) for index in range(4)]

        def call(self, x):
            gamma, beta, mean, variance = (weight[0] for weight in self.held)
            return (x - mean) / tf.sqrt(variance + self.epsilon) * gamma + beta

    old, x = chain(layers.BatchNormalization(virtual_batch_size=2)), normal(rng, 2, 4)
    old.set_weights([rng.uniform(1, 2, weight.shape) for weight in old.weights])
    assert_close(cp.from_tfmot(old, {"BatchNormalization": Virtual})(x), old(x))


def test_a_subclassed_model_comes_over_with_its_keras_3_class(rng):
    def model_of(package):
        class Net(package.Model):
            def __init__(self, units, **kwargs):
                super().__init__(**kwargs)
                self.first, self.second = package.layers.Dense(units), package.layers.Dense(2)

            def call(self, x):
                return self.second(self.first(x))

        return Net

    old, x = model_of(tf_keras)(8), normal(rng, 2, 4)
    old.first = pruning.prune_low_magnitude(old.first, DECAY)
    old(x)
    with pytest.raises(ValueError, match="custom_objects={'Net'"):
        cp.from_tfmot(old)
    new = cp.from_tfmot(old, {"Net": model_of(keras)})
    assert_close(new(x), old(x))
    assert isinstance(new.first.structure, cp.Pruned)


def test_zeros_that_pruning_did_not_make_get_no_mask():
    old = chain(layers.PReLU(), layers.Dense(4, kernel_initializer="zeros"), shape=(3, 4))
    old.layers[0].alpha.assign(np.eye(3, 4))
    assert not any(tree.structured_matrices(layer) for _, layer in tree.walk(cp.from_tfmot(old)))


def test_what_a_graph_cannot_hold_is_named():
    x = tf_keras.Input((4,))
    old = tf_keras.Model(x, layers.Dense(2)(x), name="measured")
    old.add_metric(tf.reduce_mean(old.output), name="mean")
    with pytest.warns(UserWarning, match="'measured'.*add_metric"):
        cp.from_tfmot(old)


def test_the_other_wrappers_of_tfmot_are_refused_with_their_remedy(rng):
    clustering, x = tfmot.clustering.keras, normal(rng, 2, 4)
    old = clustering.cluster_weights(chain(layers.Dense(4)), 3)
    with pytest.raises(ValueError, match="'cluster_dense.*strip_clustering"):
        cp.from_tfmot(old)
    assert_close(cp.from_tfmot(clustering.strip_clustering(old))(x), old(x))
    with pytest.raises(ValueError, match="before it is quantized"):
        cp.from_tfmot(tfmot.quantization.keras.quantize_model(chain(layers.Dense(4))))


def test_an_op_that_is_refused_works_in_a_lambda(rng):
    x, digest = tf_keras.Input((4,)), tf.fingerprint
    with pytest.raises(ValueError, match="'tf.fingerprint.*Lambda"):
        cp.from_tfmot(tf_keras.Model(x, digest(x)))
    old, batch = chain(layers.Lambda(digest)), normal(rng, 2, 4)
    assert_close(cp.from_tfmot(old)(batch), old(batch))


def gelu(x):
    """It has the name of another function of Keras."""
    return x * 3


def test_a_file_never_gives_another_function_for_one_of_the_users(rng, tmp_path):
    path, x, by = tmp_path / "model.keras", normal(rng, 2, 4), (1, 2)
    dense = pruning.prune_low_magnitude(layers.Dense(4, gelu), pruning.ConstantSparsity(0.0, 0))
    old = chain(dense, layers.Lambda(lambda h: tf.pad(gelu(h), ((0, 0), by)), name="padding"))
    cp.save(cp.freeze(cp.from_tfmot(old), warn=False), path)
    with pytest.raises(ValueError, match="custom_objects={'gelu'"):
        cp.load(path, safe_mode=False)
    with pytest.raises(ValueError, match="safe_mode=False"):
        cp.load(path, {"gelu": gelu})
    assert_close(cp.load(path, {"gelu": gelu}, safe_mode=False)(x), old(x))
    assert_close(cp.load(path, {"gelu": gelu, "padding": old.layers[1].function})(x), old(x))


def test_an_activation_without_a_name_is_kept(rng):
    activation, x = functools.partial(tf.nn.leaky_relu, alpha=0.5), normal(rng, 2, 3, 4)
    old = chain(layers.Dense(4, activation), layers.SimpleRNN(2, activation), shape=(3, 4))
    assert_close(cp.from_tfmot(old)(x), old(x))


def test_a_constraint_that_keras_3_lacks_is_kept():
    radial = tf_keras.constraints.RadialConstraint()
    old = chain(layers.Conv2D(1, 3, kernel_constraint=radial), shape=(4, 4, 1))
    kernel = cp.from_tfmot(old).layers[0].kernel
    assert_close(kernel.constraint(kernel.value), radial(old.layers[0].kernel))


def test_a_vocabulary_outlives_its_file(tmp_path):
    (tmp_path / "words.txt").write_text("b\na\n")
    old = chain(layers.StringLookup(vocabulary=str(tmp_path / "words.txt")), dtype="string")
    cp.save(cp.from_tfmot(old), tmp_path / "model.keras")
    (tmp_path / "words.txt").unlink()
    assert_close(
        cp.load(tmp_path / "model.keras")(tf.constant([list("abca")]))[0], np.array([2, 1, 0, 2])
    )


def masked():
    ids = tf_keras.Input((6,))
    h = layers.LSTM(4, return_sequences=True)(layers.Embedding(9, 4, mask_zero=True)(ids))
    both = layers.Bidirectional(layers.GRU(2, "hard_sigmoid", return_sequences=True))(h)
    h = layers.Add()([layers.MultiHeadAttention(2, 2)(both, both), 1 - h])
    return tf_keras.Model(ids, layers.GlobalAveragePooling1D()(h))


IDS = np.array([[3, 4, 5, 0, 0, 0], [0, 2, 3, 4, 5, 6]], "float32")


def test_the_result_is_compressed_trained_and_loaded_without_tf_keras(tmp_path):
    old = masked()
    new = cp.compress(cp.from_tfmot(old), cp.Pruned(0.0))
    assert_close(new.predict(IDS, verbose=0), old(IDS))
    new.compile("sgd", "mse")
    losses = new.fit(IDS, np.ones((2, 4)), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0] == pytest.approx(np.mean((old(IDS) - 1) ** 2), rel=1e-4)
    cp.save(new, tmp_path / "model.keras")
    script = f"""
import sys; sys.modules["tf_keras"] = None
import numpy as np, compressproj as cp
np.save(r"{tmp_path / "y.npy"}", cp.load(r"{tmp_path / "model.keras"}")(np.array({IDS.tolist()})))
"""
    result = python("-c", script, TF_USE_LEGACY_KERAS="0")
    assert result.returncode == 0, result.stderr
    assert_close(np.load(tmp_path / "y.npy"), new(IDS))


def test_the_result_is_exported(tmp_path):
    old = masked()
    cp.export(cp.from_tfmot(old), tmp_path / "saved")
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert_close(loaded.serve(IDS), old(IDS))
