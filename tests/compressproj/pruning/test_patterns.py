"""What a method promises about the places of the weights that it keeps."""

import importlib.util

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from compressproj.structures.matrices import Held
from tests.helpers import assert_close, normal, python

pytestmark = pytest.mark.filterwarnings("ignore:compress:")


@pytest.mark.parametrize(
    "make, inputs",
    [
        (lambda: layers.Conv2D(8, 3), 2),
        (lambda: layers.Conv2D(8, 3, groups=2), 2),
        (lambda: layers.Conv2DTranspose(3, 3), 3),
    ],
    ids=["plain", "grouped", "transposed"],
)
def test_n_of_m_runs_along_the_input_channels(make, inputs):
    model = keras.Sequential([keras.Input((5, 5, 8)), make()])
    small = cp.compress(model, cp.Pruned(0.5, score=cp.NofM(2, 4)))
    before, after = (
        np.moveaxis(np.asarray(each.layers[0].kernel), inputs, -1).reshape(-1, 4)
        for each in (model, small)
    )
    assert_close(after, before * (abs(before) >= np.sort(abs(before))[:, 2:3]), 0)


def test_erdos_renyi_counts_the_axes_of_a_patch():
    stack = [layers.Conv2D(16, 3), layers.Conv2D(16, 1), layers.Conv2D(8, 2, groups=2)]
    model = keras.Sequential([keras.Input((5, 5, 16)), *stack])
    small = cp.compress(model, cp.Pruned(0.9, budget="erdos_renyi"))
    kernels = [np.asarray(layer.kernel) for layer in small.layers]
    sums = np.array([sum(kernel.shape) for kernel in kernels])
    expected = 0.1 * sum(kernel.size for kernel in kernels) * sums / sums.sum()
    np.testing.assert_allclose([np.count_nonzero(k) for k in kernels], expected, atol=1)


@pytest.mark.parametrize("regrow", [cp.RigL, cp.SET])
def test_regrowth_spares_the_diagonal(regrow, rng):
    method = regrow(end_step=99, frequency=1, fraction=0.9)
    layer = cp.ProjectionLayer(8, cp.Pruned(0.8, keep_diagonal=True, regrow=method), input_dim=8)
    optimizer, first = keras.optimizers.SGD(0.1), layer.to_dense().numpy() != 0
    for step in (1, 2, 3):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(layer(normal(rng, 4, 8)) ** 2)
        optimizer.apply(tape.gradient(loss, layer.trainable_weights), layer.trainable_weights)
        cp.update(layer, step, optimizer=optimizer)
        kept = layer.structure.unpruned({"mask": layer.theta["kernel/mask"]}, cp.Shape(8, 8))
        assert kept.sum() == 13 and np.diagonal(layer.to_dense()).all()
    assert (kept != first).any()


def test_a_budget_leaves_room_for_each_diagonal():
    structure = cp.Pruned(0.92, budget="erdos_renyi", keep_diagonal=True)
    shapes = [cp.Shape(16, 16), cp.Shape(16, 256, 16)]
    thetas = [structure.from_dense(np.ones((16, s.outputs), np.float32), s) for s in shapes]
    held = [Held(structure, s, t) for t, s in zip(thetas, shapes, strict=True)]
    changes = [update.values for update in structure.update_together(held, [0] * len(held))]
    kept = [structure.unpruned(c, s) for c, s in zip(changes, shapes, strict=True)]
    assert kept[1].reshape(16, 16, 16).diagonal(0, 0, 2).all()
    assert sum(flags.sum() for flags in kept) == round(0.08 * 16 * 272)


def test_a_constraint_does_not_count_pruned_weights(rng):
    structure = cp.Pruned(cp.OneShot(0.5, 1))
    layer = cp.ProjectionLayer(4, structure, input_dim=16, kernel_constraint="unit_norm")
    cp.update(layer, 1)
    weights = layer.trainable_weights
    keras.optimizers.SGD().apply([tf.zeros(w.shape) for w in weights], weights)
    assert_close(np.linalg.norm(layer.to_dense(), axis=0), np.ones(4))


@pytest.mark.slow
@pytest.mark.skipif(
    not importlib.util.find_spec("tensorflow_model_optimization"), reason="it needs tfmot"
)
def test_a_subclass_of_the_schedule_of_tfmot_is_followed_at_its_updates():
    code = """
import numpy as np, tensorflow as tf, tensorflow_model_optimization as tfmot
import compressproj as cp

class Linear(tfmot.sparsity.keras.PruningSchedule):
    def __call__(self, step):
        due = self._should_prune_in_step(step, 2, -1, 3)
        return due, tf.minimum(tf.cast(step, "float32") / 16, 0.5)

    def get_config(self):
        return {}

layer, found = cp.ProjectionLayer(4, cp.Pruned(Linear()), input_dim=4), []
update = tf.function(lambda step: cp.update(layer, step), autograph=False)
for step in (1, 2, 4, 6, 7, 12):
    update(tf.constant(step))
    found.append(int(np.sum(layer.to_dense() == 0)))
assert found == [0, 2, 2, 5, 5, 8], found
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr[-3000:]
