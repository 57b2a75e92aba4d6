import numpy as np
import pytest
import tensorflow as tf
from scipy import special

from compressproj import kernels
from tests.helpers import assert_close, normal


@pytest.mark.parametrize("shape", [(3, 1), (0, 5), (2, 3, 7), (5, 16), (70, 1003)])
@pytest.mark.parametrize("scale", [1, 60])
def test_losses_and_gradients(isa, shape, scale, rng):
    logits, labels = (
        tf.constant(scale * normal(rng, *shape)),
        rng.integers(shape[-1], size=shape[:-1]),
    )
    arriving, hot = normal(rng, *shape[:-1]), np.eye(shape[-1])[labels]
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = kernels.cross_entropy(labels, logits)
    logs = special.log_softmax(np.float64(logits), -1)
    assert_close(losses, -(logs * hot).sum(-1))
    assert_close(
        tape.gradient(losses, logits, tf.constant(arriving)),
        (np.exp(logs) - hot) * arriving[..., None],
        3e-5,
    )


def both(labels, logits):
    """The losses and their gradient: natively, and from SciPy in float64."""
    tensor = tf.constant(logits)
    with tf.GradientTape() as tape:
        tape.watch(tensor)
        losses = kernels.cross_entropy(labels, tensor)
    logs, hot = (
        special.log_softmax(np.float64(logits), -1),
        np.arange(logits.shape[1]) == labels[:, None],
    )
    return (losses.numpy(), tape.gradient(losses, tensor).numpy()), (-logs[hot], np.exp(logs) - hot)


@pytest.mark.parametrize("classes", [3, 16, 37])
@pytest.mark.parametrize("mask", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_masked_logits_get_no_probability(isa, classes, mask, rng):
    logits, labels = normal(rng, 40, classes), rng.integers(classes, size=40)
    masked = rng.random(logits.shape) < 0.6
    masked[range(40), rng.integers(classes, size=40)] = False  # Some labels are masked.
    (losses, gradient), expected = both(labels, np.where(masked, np.float32(mask), logits))
    np.testing.assert_allclose(losses, expected[0], rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(gradient, expected[1], atol=1e-6)
    assert np.array_equal(gradient[masked], expected[1][masked])


@pytest.mark.parametrize("classes", [3, 16, 37])
@pytest.mark.parametrize("offset", [-3e38, -1e9, -1e4, 1e6, 3e38])
def test_a_row_that_is_masked_whole_or_far_from_zero(isa, classes, offset, rng):
    logits = normal(rng, 5, classes) + np.float32(offset)
    assert_close(*both(rng.integers(classes, size=5), logits), 1e-6)


def test_many_small_probabilities_add_up(isa):
    logits = np.full((1, 1_000_000), -17, np.float32)
    logits[0, 0] = 0
    (losses, gradient), expected = both(np.array([0]), logits)
    np.testing.assert_allclose([losses[0], gradient[0, 0]], [e.flat[0] for e in expected], 1e-3)


@pytest.mark.parametrize("column", [0, 5, 18])
def test_nan_and_infinity_are_not_hidden(isa, column):
    logits = np.zeros((3, 19), np.float32)
    logits[:, column] = np.nan, np.inf, -np.inf
    losses = kernels.cross_entropy([1, 1, 1], tf.constant(logits))
    np.testing.assert_allclose(losses, [np.nan, np.nan, np.log(18)], rtol=1e-6)


@pytest.mark.parametrize("label", [-1, 4, 2**32 + 1])
def test_a_label_outside_the_classes_is_refused(library, label):
    with pytest.raises(tf.errors.InvalidArgumentError, match="A label"):
        kernels.cross_entropy(np.array([label]), tf.zeros([1, 4]))
