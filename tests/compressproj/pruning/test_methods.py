"""Each pruning method, against a statement of its definition in NumPy."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal, sparsity

LATER = cp.OneShot(0.75, 3)


def layer_of(structure, matrix, **options):
    layer = cp.ProjectionLayer(matrix.shape[1], structure, use_bias=False, **options)
    layer.load_dense(matrix)
    return layer


def kept(layer):
    structure, shape = layer.matrices["kernel"]
    return structure.unpruned({"mask": layer.theta["kernel/mask"]}, shape)


def largest(scores, count):
    return np.argsort(np.argsort(-scores.ravel(), kind="stable")).reshape(scores.shape) < count


def train(layer, optimizer, x, dy):
    """One step whose dense gradient is xᵀ dy."""
    with tf.GradientTape() as tape:
        y = layer(x)
    optimizer.apply(tape.gradient(y, layer.trainable_variables, dy), layer.trainable_variables)


@pytest.mark.parametrize(
    "structure",
    [
        cp.Pruned(cp.Stepwise([(2, 0.5), (4, 0.75)]), score=cp.Magnitude(pooling="max")),
        cp.Pruned(cp.Window(cp.Polynomial(0.5, end_step=9), end_step=5), score=cp.SecondOrder()),
        cp.Pruned(LATER, score=cp.FirstOrder(decay=0.5), budget="global", rewind_to=1),
        cp.Pruned(0.5, score=cp.AccumulatedGradient(1e-3, 10)),
        cp.Pruned(0.5, score=cp.Random(), budget="erdos_renyi"),
        cp.Pruned(0.5, score=cp.NofM(2, 4)),
        cp.Pruned(0.5, (1, 4), score=cp.Units()),
        cp.Pruned((0.5, 0.7, LATER, 0.1), keep_diagonal=True),
        cp.Pruned(0.5, regrow=cp.RigL(end_step=9, frequency=1)),
        cp.Pruned(0.5, (2, 2), regrow=cp.SET(end_step=9)),
    ],
    ids=repr,
)
def test_every_method_can_be_spelt_and_conforms(structure):
    cp.testing.check_structure(structure, [(8, 32, 4)])


def test_block_maximum(rng):
    w = normal(rng, 8, 12)
    layer = layer_of(cp.Pruned(0.5, (2, 3), score=cp.Magnitude(pooling="max")), w)
    np.testing.assert_array_equal(
        kept(layer)[::2, ::3], largest(np.abs(w).reshape(4, 2, 4, 3).max((1, 3)), 8)
    )


@pytest.mark.parametrize("score", [cp.FirstOrder(decay=0.8), cp.SecondOrder(decay=0.8)], ids=repr)
def test_scores_from_the_movement_of_the_weights(score, rng):
    history, movement = [normal(rng, 8, 10)] * 2, 0
    layer = layer_of(cp.Pruned(LATER, score=score), history[0])
    for step in (1, 2, 3):
        history.append(history[-1] + normal(rng, 8, 10))
        layer.theta["kernel/w"].assign(history[-1])
        cp.update(layer, step)
        cp.update(layer, step)  # No step was taken, so nothing is noted.
        change = np.abs(np.diff(history, 2 if isinstance(score, cp.SecondOrder) else 1, axis=0)[-1])
        movement = 0.8 * movement + 0.2 * change / np.linalg.norm(change)
    np.testing.assert_array_equal(kept(layer), largest(np.abs(history[-1]) * movement, 20))


@pytest.mark.parametrize("most", [0.95, 0.1])
def test_accumulated_gradient_with_a_threshold_and_a_floor(most, rng):
    structure = cp.Pruned(most, score=cp.AccumulatedGradient(0.5, frequency=2))
    layer, optimizer, expected = (
        layer_of(structure, normal(rng, 8, 10)),
        keras.optimizers.SGD(0.1),
        np.ones((8, 10), bool),
    )
    for period in range(2):
        gradients = normal(rng, 2, 8, 10) * (np.arange(10) > 0)  # A sum of zero prunes nothing.
        for index, gradient in enumerate(np.float32(gradients)):
            np.testing.assert_array_equal(kept(layer), expected)
            train(layer, optimizer, np.eye(8), tf.constant(gradient))
            cp.update(layer, 2 * period + index + 1)
        sums = np.abs(gradients.sum(0))
        scores = np.where(expected, np.where(sums > 0, sums, np.inf), -1)
        expected = largest(scores, max(np.sum(scores >= 0.5), round(80 * (1 - most))))
    np.testing.assert_array_equal(kept(layer), expected)
    assert 0 < np.mean(~expected) <= most


def test_random_pruning_is_blind_to_magnitude_and_differs_by_layer(rng):
    w, other = normal(rng, 2, 100, 100)
    first, second = (kept(layer_of(cp.Pruned(0.75, score=cp.Random()), m)) for m in (w, other))
    assert first.mean() == 0.25 and (first & second).mean() == pytest.approx(1 / 16, abs=0.01)
    assert np.abs(w[first]).mean() == pytest.approx(np.abs(w).mean(), rel=0.05)


@pytest.mark.parametrize("schedule", [0.5, cp.Polynomial(0.5, end_step=3, frequency=1)], ids=repr)
def test_two_of_four(schedule, rng):
    w = normal(rng, 8, 5)
    layer = layer_of(cp.Pruned(schedule, score=cp.NofM(2, 4)), w)
    for step in range(4):
        cp.update(layer, step)
    runs = np.abs(w).reshape(2, 4, 5)
    np.testing.assert_array_equal(kept(layer), (runs >= np.sort(runs, 1)[:, 2:3]).reshape(8, 5))


@pytest.mark.parametrize("inputs", [3, 66, 74])
def test_n_of_m_is_reached_gradually_and_keeps_n_of_a_partial_last_run(inputs, rng):
    w, schedule = normal(rng, inputs, 5), cp.Polynomial(0.875, end_step=4, frequency=1)
    layer, counts = layer_of(cp.Pruned(schedule, score=cp.NofM(4, 32)), w), []
    for step in range(5):
        cp.update(layer, step)
        counts.append(kept(layer).sum())
    runs = np.split(np.abs(w), range(32, inputs, 32))
    expected = np.concatenate([run >= np.sort(run, 0)[-4:][:1] for run in runs])
    np.testing.assert_array_equal(kept(layer), expected)
    assert counts == sorted(counts, reverse=True) and (inputs == 3 or len(set(counts)) > 3)
    with warnings.catch_warnings(action="error"):  # It has not fallen short of its target.
        cp.freeze(layer)


def test_whole_units_go_in_all_gates(rng):
    layer, w = rc.GRU(10, cp.Pruned(0.68, score=cp.Units())), normal(rng, 6, 30)
    layer.load_dense(w, np.ones((10, 30)))
    units = largest(np.abs(w).reshape(18, 10).mean(0), 3)
    assert_close(layer.to_dense()[0], w * np.tile(units, 3), 0)
    assert sparsity(layer.to_dense()[1]) == 0.7


def model_of(*matrices):
    model = keras.Sequential(
        [
            keras.Input(matrices[0].shape[:1]),
            *(keras.layers.Dense(m.shape[1], use_bias=False) for m in matrices),
        ]
    )
    model.set_weights(matrices)
    return model


@pytest.mark.filterwarnings("ignore:compress")
def test_a_global_budget_ranks_across_layers(rng):
    matrices = [normal(rng, 8, 10), 2 * normal(rng, 10, 4)]
    small = cp.compress(model_of(*matrices), cp.Pruned(0.7, budget="global"))
    expected = largest(np.abs(np.concatenate([m.ravel() for m in matrices])), 36)
    np.testing.assert_array_equal(
        np.concatenate([kept(layer).ravel() for layer in small.layers]), expected
    )


@pytest.mark.filterwarnings("ignore:compress")
@pytest.mark.parametrize("level", [0.9, 0.5])
def test_erdos_renyi_densities(level, rng):
    sizes = np.array([(40, 60), (60, 20), (20, 3)])
    small = cp.compress(
        model_of(*(normal(rng, *s) for s in sizes)), cp.Pruned(level, budget="erdos_renyi")
    )
    total, scales = round(sizes.prod(1).sum() * (1 - level)), np.linspace(0, 30, 300_001)[:, None]
    counts = np.minimum(sizes.prod(1), scales * sizes.sum(1))
    found = [kept(layer).sum() for layer in small.layers]
    assert sum(found) == total and found == pytest.approx(
        counts[np.argmin(np.abs(counts.sum(1) - total))], abs=1
    )


def test_a_sparsity_for_each_gate_and_a_kept_diagonal(rng):
    levels, w = (0.9, 0.5, cp.OneShot(0.8, 1)), normal(rng, 10, 30)
    layer = rc.GRU(10, {"recurrent_kernel": cp.Pruned(levels, keep_diagonal=True)})
    layer.load_dense(w, w)
    cp.update(layer, 1)
    gates = [
        g * largest(np.abs(g) + 99 * np.eye(10), n)
        for g, n in zip(np.split(w, 3, 1), (10, 50, 20), strict=True)
    ]
    assert_close(layer.to_dense()[1], np.hstack(gates), 0)


@pytest.mark.medium
@pytest.mark.parametrize(
    "schedule, expected",
    [
        (cp.OneShot(0.5, 2), [0, 0, 0.5, 0.5, 0.5]),
        (cp.Stepwise([(1, 0.25), (3, 0.75)]), [0, 0.25, 0.25, 0.75, 0.75]),
        (lambda step: min(step / 10, 0.3), [0, 0.1, 0.2, 0.3, 0.3]),
    ],
)
def test_schedules(schedule, expected, rng):
    layer, found = layer_of(cp.Pruned(schedule), normal(rng, 8, 10)), []
    update = tf.function(lambda step: cp.update(layer, step))
    for step in range(5):
        update(tf.constant(step))
        found.append(sparsity(layer.to_dense()))
    assert found == expected


@pytest.mark.medium
@pytest.mark.parametrize("kind", [cp.RigL, cp.SET])
def test_prune_and_regrow_in_a_custom_loop(kind, path, rng):
    structure = cp.Pruned(0.75, regrow=kind(end_step=6, frequency=2, fraction=0.5))
    layer, optimizer = (
        layer_of(structure, normal(rng, 8, 10), path=path),
        keras.optimizers.Adam(0.01),
    )
    optimizer.build(layer.trainable_variables)
    step_once, update = (
        tf.function(lambda x, dy: train(layer, optimizer, x, dy)),
        tf.function(lambda: cp.update(layer, optimizer.iterations, optimizer=optimizer)),
    )
    for step in range(1, 8):
        x, dy, before = normal(rng, 5, 8), normal(rng, 5, 10), kept(layer)
        assert_close(layer(x), x @ layer.to_dense().numpy())
        step_once(x, dy)
        w, moments = (
            layer.to_dense().numpy(),
            [v for v in optimizer.variables if v.shape == (8, 10)],
        )
        for moment in moments:
            moment.assign(tf.where(before, moment, 1.0))
        update()
        moved = int(0.25 * (1 + np.cos(np.pi * step / 6)) * 20) if step in (2, 4) else 0
        grown, left = kept(layer) & ~before, largest(np.abs(w), 20 - moved)
        assert (kept(layer) & ~left).sum() == moved and len(moments) == 2
        assert_close(layer.to_dense(), w * (left | kept(layer)), 0)
        assert not any(moment.numpy()[grown].any() for moment in moments)
        if kind is cp.RigL:  # As in its paper, the blocks just dropped are candidates too.
            chosen = largest(np.abs(x.T @ dy) * ~left, moved)
            np.testing.assert_array_equal(kept(layer), left | chosen)
        else:
            assert grown.sum() == moved and (kept(layer) >= left).all()


@pytest.mark.medium
@pytest.mark.parametrize(
    "options", [{}, {"steps_per_execution": 3}, {"jit_compile": True}], ids=str
)
def test_rigl_under_fit_finds_the_weights_that_matter(options, rng):
    layer = cp.ProjectionLayer(
        8, cp.Pruned(0.75, regrow=cp.RigL(end_step=300, frequency=10, fraction=0.5))
    )
    model, x = keras.Sequential([keras.Input((8,)), layer]), normal(rng, 32 * 300, 8)
    model.compile(keras.optimizers.Adam(0.03), "mse", **options)
    model.fit(x, x, verbose=0, callbacks=[cp.PruningCallback()])
    assert kept(layer).mean() == 0.25 and kept(layer).diagonal().all()


@pytest.mark.medium
def test_rigl_in_a_recurrent_layer(rng):
    layer = rc.LSTM(8, cp.Pruned(0.75, regrow=cp.RigL(end_step=100, frequency=2)), input_dim=4)
    model, before = keras.Sequential([keras.Input((3, 4)), layer]), layer.to_dense()[1] != 0
    model.compile("adam", "mse")
    model.fit(
        normal(rng, 3, 3, 4),
        np.ones((3, 8)),
        batch_size=1,
        verbose=0,
        callbacks=[cp.PruningCallback()],
    )
    assert np.sum((layer.to_dense()[1] != 0) & ~before) == int(0.15 * (1 + np.cos(np.pi / 50)) * 64)


def test_rewinding_restores_early_weights_under_the_final_mask(rng):
    layer, optimizer, seen = (
        layer_of(cp.Pruned(LATER, rewind_to=1), normal(rng, 8, 10)),
        keras.optimizers.Adam(0.5),
        [],
    )
    for step in (1, 2, 3):
        train(layer, optimizer, normal(rng, 5, 8), tf.constant(normal(rng, 5, 10)))
        seen.append(layer.to_dense().numpy())
        cp.update(layer, step, optimizer=optimizer)
    assert_close(layer.to_dense(), seen[0] * largest(np.abs(seen[2]), 20), 0)
    assert not any(v.numpy().any() for v in optimizer.variables if v.shape == (8, 10))
    with pytest.raises(ValueError, match="optimizer=optimizer"):
        cp.update(layer, 4)


@pytest.mark.parametrize(
    "text, message",
    [
        ("Pruned(0.9, score=NofM(2, 4))", "needs the final sparsity 0.5"),
        ("Pruned(0.5, score=Units(), budget='global')", "decides the pattern itself"),
        ("Pruned((0.5, 0.6))", "needs 1 sparsities"),
        ("Pruned(0.5, keep_diagonal=True)", "square gates"),
        ("Pruned(0.5, budget='erdos')", "erdos_renyi"),
        ("Pruned(0.5, rewind_to=3)", "ends later"),
        ("Pruned(0.5, score='magnitude')", "must be a score"),
        ("Pruned(Stepwise([(5, 0.9), (9, 0.5)]))", "must not fall"),
        ("LowRank(9)", "above the full rank"),
        ("BlockSparse(0.5, pattern=('10', '01'))", "but its pattern"),
    ],
)
def test_what_cannot_work_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        cp.ProjectionLayer(12, text, input_dim=8)
