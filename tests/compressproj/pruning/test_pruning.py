import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import compressproj as cp
import recurrent as rc
from compressproj.pruning import masks
from tests.helpers import assert_close, normal, sparsity

SCHEDULE = cp.Polynomial(0.9, begin_step=5, end_step=28, initial=0.2, frequency=10)


def curve(step):
    return 0.9 + (0.2 - 0.9) * (1 - np.clip((step - 5) / 23, 0, 1)) ** 3


def pruned(schedule=SCHEDULE, **options):
    return cp.ProjectionLayer(50, cp.Pruned(schedule), input_dim=20, **options)


def test_a_schedule_is_its_curve_for_numbers_and_tensors():
    steps = np.arange(40)
    assert_close([SCHEDULE(step) for step in steps], list(curve(steps)), 1e-12)
    assert_close(tf.function(SCHEDULE)(tf.constant(steps)), curve(steps), 1e-12)


def test_masks_move_on_the_grid_and_arrive_at_end_step():
    layer = pruned()
    for step in range(32):
        cp.update(layer, step)
        last = max([due for due in (5, 15, 25, 28) if due <= step], default=None)
        assert sparsity(layer.to_dense()) == (round(1000 * curve(last)) / 1000 if last else 0)


def test_an_update_that_fell_between_two_calls_happens_at_the_second():
    layer = pruned()
    cp.update(layer, 17)
    assert sparsity(layer.to_dense()) == pytest.approx(curve(15), abs=5e-4)


def test_a_schedule_of_no_length_prunes_in_one_shot():
    schedule = cp.Polynomial(0.5, begin_step=3, end_step=3)
    assert [schedule.target(step) for step in (2, 3, 4)] == [0, 0.5, 0.5]


@hypothesis.given(st.lists(st.integers(0, 3), min_size=1, max_size=80), st.data())
def test_the_count_is_exact_and_ties_go_to_the_first(scores, data):
    kept = data.draw(st.integers(0, len(scores)))
    flags = masks.keep_largest(tf.constant([scores], tf.float32), kept)
    expected = np.sort(np.argsort(-np.array(scores), kind="stable")[:kept])
    np.testing.assert_array_equal(np.flatnonzero(flags), expected)
    assert masks.count(masks.pack(flags)) == kept
    np.testing.assert_array_equal(masks.unpack(masks.pack(flags), len(scores)), flags)


@pytest.mark.parametrize("value", [0.0, 1.0])
@pytest.mark.parametrize("sparsity_or_schedule", [0.9, SCHEDULE], ids=repr)
def test_equal_weights_get_exactly_the_sparsity_asked_for(value, sparsity_or_schedule):
    layer = pruned(sparsity_or_schedule)
    layer.load_dense(np.full((20, 50), value))
    cp.update(layer, 28)
    layer.theta["kernel/w"].assign(np.ones((20, 50)))
    assert sparsity(layer.to_dense()) == 0.9


@pytest.mark.medium
@pytest.mark.parametrize("jit_compile", [False, True])
def test_one_call_a_step_inside_tf_function(jit_compile, rng):
    model = keras.Sequential([keras.Input((4, 20)), rc.LSTM(20, cp.Pruned(SCHEDULE)), pruned()])
    optimizer, x = keras.optimizers.Adam(0.01), normal(rng, 8, 4, 20)
    optimizer.build(model.trainable_variables)

    @tf.function(jit_compile=jit_compile)
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_variables))
        cp.update(model, optimizer.iterations, optimizer=optimizer)
        return loss

    losses = [step() for _ in range(40)]
    matrices = [*model.layers[0].to_dense()[:2], model.layers[1].to_dense()]
    assert [sparsity(matrix) for matrix in matrices] == [0.9] * 3
    assert losses[-1] < losses[0] and step.experimental_get_tracing_count() == 1


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.SGD(0.5, momentum=0.99),
        lambda: keras.optimizers.Adam(0.5),
        lambda: keras.optimizers.AdamW(0.5, weight_decay=0.1),
    ],
    ids=["momentum", "adam", "weight decay"],
)
def test_pruned_weights_never_come_back(optimizer, path, rng):
    layer, optimizer, x = pruned(path=path), optimizer(), normal(rng, 8, 20)
    gone = np.zeros((20, 50), bool)
    for step in range(1, 32):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((layer(x) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, layer.trainable_variables), layer.trainable_variables)
        cp.update(layer, step)
        zeros = (layer(np.eye(20)) - layer(np.zeros((20, 20)))).numpy() == 0
        assert zeros[gone].all()
        gone = zeros
    cp.update(layer, 0)
    assert gone.mean() == sparsity(layer.to_dense()) == 0.9


def test_a_bare_sparsity_keeps_its_mask(rng):
    layer = pruned(0.5)
    before = layer.to_dense() != 0
    layer.theta["kernel/w"].assign(normal(rng, 20, 50))
    cp.update(layer, 1000)
    np.testing.assert_array_equal(layer.to_dense() != 0, before)


@pytest.mark.parametrize("inputs, outputs", [(650, 650), (30, 10_001), (10_001, 30)])
@pytest.mark.parametrize("block", [(1, 16), (16, 16)])
def test_sizes_that_blocks_do_not_divide(inputs, outputs, block, rng):
    layer = cp.ProjectionLayer(outputs, cp.Pruned(SCHEDULE, block), input_dim=inputs)
    cp.update(layer, 28)
    matrix, x = np.float64(layer.to_dense()), normal(rng, 5, inputs)
    corners = matrix[:: block[0], :: block[1]]
    assert np.sum(corners == 0) == int(0.9 * corners.size + 0.5)
    assert_close(layer(x), x @ matrix)


@pytest.mark.medium
@pytest.mark.parametrize("steps_per_execution", [1, 4])
def test_the_callback_counts_the_layers_own_steps(steps_per_execution, rng):
    layer = pruned()
    model, x = keras.Sequential([keras.Input((20,)), layer]), normal(rng, 16, 20)

    def fit():
        model.compile("adam", "mse", steps_per_execution=steps_per_execution)  # A new optimizer.
        model.fit(x, np.ones((16, 50)), batch_size=1, verbose=0, callbacks=[cp.PruningCallback()])

    with pytest.warns(UserWarning, match="77.4% sparse at step 16, short of its target 90.0%"):
        fit()
    fit()
    assert sparsity(layer.to_dense()) == 0.9 and layer.theta["kernel/step"].numpy() == 32


@pytest.mark.parametrize(
    "options, message",
    [
        ({"begin_step": 20}, "end_step must be a whole number of at least 20"),
        ({"initial": 0.7}, "pruned weights do not return"),
        ({"frequency": 0}, "frequency must be"),
        ({"power": -1}, "power must be a positive number"),
    ],
)
def test_bad_schedules_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        cp.Polynomial(0.5, end_step=10, **options)
