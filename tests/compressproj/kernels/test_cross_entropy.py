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


@pytest.mark.parametrize("column", [0, 5, 18])
def test_nan_and_infinity_are_not_hidden(isa, column):
    logits = np.zeros((3, 19), np.float32)
    logits[:, column] = np.nan, np.inf, -np.inf
    losses = kernels.cross_entropy([1, 1, 1], tf.constant(logits))
    np.testing.assert_allclose(losses, [np.nan, np.nan, np.log(18)], rtol=1e-6)


@pytest.mark.parametrize("label", [-1, 4])
def test_a_label_outside_the_classes_is_refused(library, label):
    with pytest.raises(tf.errors.InvalidArgumentError, match="A label"):
        kernels.cross_entropy([label], tf.zeros([1, 4]))
