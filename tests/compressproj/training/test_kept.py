"""`kept_only` gives the results of Keras' own optimizers, and leaves alone what is pruned."""

import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras.optimizers import SGD, Adam, AdamW, RMSprop

import compressproj as cp
import recurrent as rc
from compressproj.layers.embedding import EmbeddingLayer
from compressproj.training import optimizers
from tests.helpers import assert_close, normal, op_types

pytestmark = pytest.mark.usefixtures("library")

OPTIMIZERS = {
    "sgd": lambda: SGD(0.1),
    "sgd, decay": lambda: SGD(0.1, weight_decay=0.2, clipvalue=0.01),
    "momentum": lambda: SGD(0.1, momentum=0.9, global_clipnorm=0.05),
    "nesterov": lambda: SGD(0.1, momentum=0.8, nesterov=True, clipnorm=0.02),
    "adam": lambda: Adam(keras.optimizers.schedules.CosineDecay(0.02, 9), epsilon=1e-4),
    "amsgrad": lambda: Adam(0.02, beta_2=0.5, amsgrad=True, epsilon=1e-4, clipvalue=0.01),
    "adamw": lambda: AdamW(0.02, weight_decay=0.5, epsilon=1e-4, global_clipnorm=0.05),
    "rmsprop": lambda: RMSprop(0.01, clipnorm=0.02),
    "rmsprop, momentum": lambda: RMSprop(0.01, momentum=0.5, weight_decay=0.1),
    "centered": lambda: RMSprop(0.01, centered=True, epsilon=1e-4),
    "centered, momentum": lambda: RMSprop(0.01, centered=True, momentum=0.5, epsilon=1e-4),
    "accumulated": lambda: Adam(0.02, epsilon=1e-4, gradient_accumulation_steps=2, clipnorm=0.02),
    "averaged": lambda: SGD(0.1, momentum=0.5, use_ema=True, ema_overwrite_frequency=2),
    "loss scale": lambda: keras.optimizers.LossScaleOptimizer(Adam(0.02, epsilon=1e-4)),
}


def small_model(structure):
    """Its sizes divide by no block and no vector. Ids repeat, so the embedding's rows do too."""
    keras.utils.set_random_seed(0)
    layers = [EmbeddingLayer(7, 21, structure), keras.layers.LayerNormalization()]
    layers += [cp.ProjectionLayer(37, structure, activation="tanh"), keras.layers.Dense(3)]
    return keras.Sequential([keras.Input((4,), dtype="int32"), *layers])


def visible(model):
    """The weights as the model reads them."""
    first, norm, hidden, last = model.layers
    matrices = [first.dense_matrix("embeddings"), hidden.to_dense()]
    return [*matrices, hidden.bias, *norm.weights, *last.weights]


def trained(model, optimizer, steps=4):
    rng = np.random.default_rng(1)
    for step in range(steps):
        x, y = rng.integers(7, size=(5, 4)), normal(rng, 5, 4, 3)
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(tf.reduce_mean((model(x) - y) ** 2))
        variables = model.trainable_variables
        optimizer.apply(tape.gradient(loss, variables), variables)
        cp.update(model, step + 1, optimizer=optimizer)
    return visible(model)


@pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_the_results_are_those_of_keras(make):
    plain, model = (small_model(cp.Pruned(0.6, block=(2, 5))) for _ in range(2))
    assert_close(trained(model, cp.kept_only(make(), model)), trained(plain, make()), 1e-4)


@pytest.mark.parametrize("block", [(1, 1), (4, 16)])
def test_on_each_instruction_set(isa, block):
    make, structure = OPTIMIZERS["adamw"], cp.Pruned(0.5, block=block)
    plain, model = small_model(structure), small_model(structure)
    assert_close(trained(model, cp.kept_only(make(), model), 2), trained(plain, make(), 2), 1e-4)


METHODS = {
    "gradual": cp.Pruned(cp.Polynomial(0.8, end_step=4, frequency=1), block=(1, 4)),
    "rigl": cp.Pruned(0.7, regrow=cp.RigL(end_step=9, frequency=2)),
    "rewound": cp.Pruned(cp.Polynomial(0.8, end_step=4, frequency=1), rewind_to=1),
}


@pytest.mark.slow
@pytest.mark.parametrize("structure", METHODS.values(), ids=METHODS)
def test_fit_follows_schedules_and_regrowth(structure, rng):
    x, y = normal(rng, 24, 9), normal(rng, 24, 19)

    def fitted(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([cp.ProjectionLayer(19, structure)])  # `fit` builds it.
        model.compile(wrap(AdamW(0.02, epsilon=1e-4), model), "mse")
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0, callbacks=[cp.PruningCallback()])
        return model.layers[0].to_dense()

    assert_close(fitted(cp.kept_only), fitted(lambda optimizer, _: optimizer), 1e-4)


def test_weights_and_state_under_the_mask_are_not_written(rng):
    layer = rc.LSTM(21, cp.Pruned(0.8, block=(2, 5)), input_dim=9)
    optimizer = cp.kept_only(AdamW(weight_decay=0.5), layer)
    optimizer.build(layer.trainable_variables)
    w, kept = layer.theta["kernel/w"], layer.held("kernel").unpruned()
    written = [w, *(slot.variable for slot in optimizers.slots(optimizer, w))]
    for variable in written:
        variable.assign(np.where(kept, variable, 7.0))
    read_before = tf.convert_to_tensor(w)
    before = read_before.numpy().copy()
    optimizer.apply([tf.ones(variable.shape) for variable in layer.trainable_variables])
    assert len(written) == 3 and all((np.asarray(v)[~kept] == 7).all() for v in written)
    assert (np.asarray(w)[kept] != before[kept]).all()
    np.testing.assert_array_equal(read_before, before)  # A tensor never changes.


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class Leaking(cp.Pruned):
    def to_dense(self, theta, shape):
        return self.visible(theta, shape) + 0.1 * theta["w"]


def test_a_structure_that_reads_under_its_mask_is_updated_in_full():
    plain, model = small_model(Leaking(0.6)), small_model(Leaking(0.6))
    assert_close(
        trained(model, cp.kept_only(SGD(1.0), model), 2), trained(plain, SGD(1.0), 2), 1e-4
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_graph_holds_the_op_unless_it_is_for_xla(compiled):
    layer = cp.ProjectionLayer(4, cp.Pruned(0.5), input_dim=4, use_bias=False)
    optimizer = cp.kept_only(cp.kept_only(SGD(1.0, clipvalue=0.5), layer), layer)
    optimizer.build(layer.trainable_variables)
    step = tf.function(lambda g: optimizer.apply([g]), jit_compile=compiled)
    before = layer.to_dense().numpy()
    step(tf.ones([4, 4]))
    assert_close(layer.to_dense(), np.where(before, before - 0.5, 0))
    assert op_types(step, tf.ones([4, 4])).count("CompressprojUpdate") == (not compiled)


def test_a_saved_model_holds_the_plain_optimizer(tmp_path):
    model = small_model(cp.Pruned(0.6))
    model.compile(cp.kept_only(Adam(0.02), model), "mse")
    trained(model, model.optimizer, 1)
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (
        type(loaded.optimizer) is Adam
        and loaded.optimizer.get_config() == model.optimizer.get_config()
    )
    assert_close(loaded.optimizer.variables, model.optimizer.variables, 0)


class Halved(Adam):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient, variable, learning_rate / 2)


@pytest.mark.parametrize("kind", [keras.optimizers.Adagrad, Halved])
def test_other_optimizers_pass_through_with_a_warning(kind):
    plain, model = small_model(cp.Pruned(0.6)), small_model(cp.Pruned(0.6))
    with pytest.warns(UserWarning, match=f"{kind.__name__}, which goes on updating every weight"):
        optimizer = cp.kept_only(kind(), model)
    assert_close(trained(model, optimizer, 1), trained(plain, kind(), 1), 0)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="optimizer must be a Keras optimizer .* got 'adam'"):
        cp.kept_only("adam", keras.layers.Dense(1))
    with pytest.raises(ValueError, match="Expected a Keras 3 model or layer, got list"):
        cp.kept_only(Adam(), [])


@pytest.mark.medium
@pytest.mark.parametrize("block", [(1, 1), (4, 16)])
@pytest.mark.parametrize("is_read", [False, True])
def test_a_gradient_that_only_the_update_reads_is_not_cleared(block, is_read, library, rng):
    """New memory holds NaN here, and the masks change between the steps of one trace."""
    x, structure = normal(rng, 16, 12, 96), cp.Pruned(cp.Stepwise([(0, 0.9), (2, 0.95)]), block)
    found = []
    for wrap in (lambda optimizer, _: optimizer, cp.kept_only):
        keras.utils.set_random_seed(0)
        layer = rc.LSTM(96, structure, input_dim=96)
        optimizer = wrap(Adam(0.02, epsilon=1e-4, global_clipnorm=0.05), layer)
        optimizer.build(layer.trainable_variables)

        def step(layer=layer, optimizer=optimizer):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(layer(x) ** 2)
            gradients = tape.gradient(loss, layer.trainable_variables)
            norm = tf.linalg.global_norm(gradients) if is_read else 0.0
            optimizer.apply(gradients)
            cp.update(layer, optimizer.iterations)
            return norm

        traced = tf.function(step).get_concrete_function()
        library._functions.compressproj_poison(255)
        try:
            norms = [traced() for _ in range(4)]
        finally:
            library._functions.compressproj_poison(-1)
        found.append([np.array(norms), *layer.to_dense()])
    for ours, plain in zip(found[1], found[0], strict=True):
        assert_close(ours, plain, 1e-3)
    sums = [op for op in traced.graph.get_operations() if op.type == "CompressprojWeightGradient"]
    assert sum(op.get_attr("kept_only") for op in sums) == (0 if is_read else 2)
