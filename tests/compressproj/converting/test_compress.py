import copy

import keras
import numpy as np
import pytest

import compressproj as cp
import recurrent as rc
from compressproj.models import tree
from tests import zoo
from tests.helpers import assert_close, each_kind, normal, python, sparsity

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
every_model = pytest.mark.parametrize("name", zoo.MAKERS)


def matrices(model):
    return {
        f"{path}/{name}": held
        for path, layer in tree.walk(model)
        for name, held in tree.matrices(layer).items()
    }


def sparsities(model):
    return [sparsity(held.dense()) for held in matrices(model).values()]


def masked_twin(name, small):
    """The stock model, with the matrices of `small`."""
    keras.utils.set_random_seed(0)
    model, _ = zoo.build(name)
    for old, new in zip(matrices(model).values(), matrices(small).values(), strict=True):
        kept = np.isin(old.source.numpy(), new.dense())
        old.source.assign(old.source.numpy() * kept)
    return model


@every_model
def test_dense_changes_no_output_and_not_the_given_model(name):
    model, x = zoo.build(name)
    before, config, expected = model.get_weights(), model.to_json(), model(x)
    small = cp.compress(model, cp.Dense())
    assert_close(small(x), expected)
    for variable in small.weights:
        variable.assign(variable * 0)
    assert_close([model.get_weights(), model(x)], [before, expected], 0)
    assert model.to_json() == config


@every_model
def test_pruning_once_equals_the_stock_model_with_zeros(name):
    model, x = zoo.build(name)
    small = cp.compress(model, {"*": cp.Pruned(0.75)})
    assert sparsities(small) == [0.75] * len(matrices(model))
    assert_close([small(x), cp.freeze(small)(x)], [masked_twin(name, small)(x)] * 2)


@every_model
@pytest.mark.slow
def test_a_half_pruned_model_survives_saving_cloning_and_copying(name, tmp_path):
    model, x = zoo.build(name)
    small = cp.compress(model, {"*": cp.Pruned(cp.Stepwise([(1, 0.5), (3, 0.75)]))})
    cp.update(small, 2)
    small.save(tmp_path / "model.keras")
    clone = keras.models.clone_model(small)
    clone(x)
    clone.set_weights(small.get_weights())
    for other in (keras.models.load_model(tmp_path / "model.keras"), copy.deepcopy(small), clone):
        assert_close(other(x), small(x))
        assert set(sparsities(other)) == {0.5}
        other.compile("sgd", "mse")
        other.fit(x, small(x), verbose=0, callbacks=[cp.PruningCallback()])
        assert set(sparsities(other)) == {0.75}


@pytest.mark.slow
@each_kind
@pytest.mark.parametrize("name", ["sequential", "attention"])
def test_every_structure_freezes_saves_and_reports(structure, name, tmp_path):
    model, x = zoo.build(name)
    small = cp.compress(model, structure)
    cp.save(cp.freeze(small, warn=False), tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras")(x), small(x))
    assert repr(structure) in str(cp.report(small, model))


def test_sharing_is_kept():
    model, _ = zoo.build("nested_and_shared")
    assert list(matrices(cp.compress(model, cp.Pruned(0.5)))) == [
        "encoder/dense/kernel",
        "twice/kernel",
    ]
    tied = cp.compress(zoo.build("tied")[0], cp.Pruned(0.5))
    assert [v.shape for v in tied.trainable_weights] == [(16, 8), (8, 8), (8,)]


def test_an_embedding_read_by_a_subclassed_model_stays_tied(rng):
    class Tied(keras.Model):
        def __init__(self):
            super().__init__()
            self.embedding = keras.layers.Embedding(16, 8)

        def call(self, ids):
            return keras.ops.matmul(
                self.embedding(ids), keras.ops.transpose(self.embedding.embeddings)
            )

    model = Tied()
    model(np.arange(16))
    small = cp.compress(model, cp.Pruned(0.5))
    table = small.embedding(np.arange(16)).numpy()
    assert sparsity(table) == 0.5 and len(small.trainable_weights) == 1
    assert_close(small(np.arange(16)), table @ table.T)


def test_globs_choose_layers_and_matrices_and_the_first_wins():
    model, _ = zoo.build("sequential")
    small = cp.compress(
        model,
        {"lstm/recurrent_kernel": cp.Pruned(0.75), "lstm": "Pruned(0.5)", "h*": cp.Pruned(0.25)},
    )
    assert sparsities(small) == [0, 0.5, 0.75, 0, 0, 0, 0, 0.25]
    assert [type(small.get_layer(n)) for n in ("lstm", "gru")] == [rc.LSTM, keras.layers.GRU]
    with pytest.raises(ValueError, match="'lsmt' matches no layer.*did you mean 'lstm'"):
        cp.compress(model, {"lsmt": cp.Dense()})


def test_one_warning_names_what_stayed_dense_and_what_fits_badly():
    with pytest.warns(UserWarning) as caught:
        cp.compress(zoo.build("sequential")[0], cp.BlockDiagonal(8))
    (message,) = [str(w.message) for w in caught if w.filename == __file__]
    assert "head/kernel stays as it is: BlockDiagonal(8) needs sizes" in message
    assert "lstm/kernel is fitted badly" in message
    with pytest.warns(UserWarning, match="gate/mixer stays as it is: only a glob"):
        cp.compress(zoo.build("own_layers")[0], cp.Pruned(0.5))


@pytest.mark.medium
def test_compressing_again_brings_no_weight_back():
    small = cp.compress(zoo.build("sequential")[0], cp.Pruned(0.75))
    for source in (small, cp.freeze(small)):
        again = cp.compress(source, cp.Pruned(cp.Polynomial(0.9, end_step=5)))
        assert all(
            m.structure.unpruned(m.theta, m.shape).mean() == 0.25 for m in matrices(again).values()
        )


def test_block_diagonal_makes_a_grouped_convolution(rng):
    def convolution(groups):
        return keras.Sequential([keras.Input((6, 6, 8)), keras.layers.Conv2D(12, 3, groups=groups)])

    model, peer, x = convolution(1), convolution(4), normal(rng, 2, 6, 6, 8)
    kernel, bias = model.get_weights()
    peer.set_weights(
        [
            np.concatenate(
                [kernel[:, :, 2 * g : 2 * g + 2, 3 * g : 3 * g + 3] for g in range(4)], -1
            ),
            bias,
        ]
    )
    small = cp.compress(model, cp.BlockDiagonal(4))
    assert_close(small(x), peer(x))
    assert small.count_params() == peer.count_params()


def test_options_of_the_stock_layers_are_kept(rng):
    l2 = keras.regularizers.L2(0.1)
    model = keras.Sequential(
        [
            keras.Input(batch_shape=(2, 3, 8)),
            keras.layers.LSTM(8, stateful=True, recurrent_regularizer=l2, recurrent_dropout=0.25),
            keras.layers.Dense(4, trainable=False, activity_regularizer=l2),
        ]
    )
    x = normal(rng, 2, 3, 8)
    model(x)
    small = cp.compress(model, cp.Dense())
    assert_close([small(x), sum(small.losses)], [model(x), sum(model.losses)])
    assert len(small.trainable_weights) == 3 and small.layers[0].recurrent_dropout == 0.25


@pytest.mark.medium
def test_a_frozen_model_has_no_training_state_and_can_be_fine_tuned():
    model, x = zoo.build("sequential")
    frozen = cp.freeze(cp.compress(model, cp.Pruned(0.75, (1, 4))))
    assert {m.structure for m in matrices(frozen).values()} == {cp.BlockSparse(0.75, (1, 4))}
    assert not [v for v in frozen.weights if v.name.endswith(("mask", "step", "_w"))]
    frozen.compile(keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy")
    losses = frozen.fit(x, np.arange(3), epochs=10, verbose=0).history["loss"]
    assert losses[-1] < losses[0] and set(sparsities(frozen)) == {0.75}


def test_forgetting_the_callback_is_told(tmp_path):
    model, x = zoo.build("tied")
    small = cp.compress(model, cp.Pruned(cp.Polynomial(0.9, end_step=1)))
    small.compile("sgd", "mse")
    small.fit(x, model(x), verbose=0)
    for finish in (cp.freeze, lambda m: cp.save(m, tmp_path / "m.keras")):
        with pytest.warns(
            UserWarning, match="dense/kernel is 0.0% sparse at step 0, short of its target 90.0%"
        ):
            finish(small)


@pytest.mark.slow
def test_an_lstm_is_converted_without_importing_recurrent_or_tfmot():
    code = """
import sys, keras, compressproj as cp
assert not {"recurrent", "tensorflow_model_optimization", "lingvo"} & set(sys.modules)
model = keras.Sequential([keras.Input((3, 4)), keras.layers.LSTM(4)])
assert type(cp.compress(model, cp.Dense()).layers[0]).__module__ == "recurrent.layers.lstm"
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr
