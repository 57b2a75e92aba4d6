import keras
import pytest
import tensorflow as tf

from compressproj.compat import logits
from tests.helpers import assert_close


@pytest.mark.parametrize("activation", [keras.activations.softmax, keras.activations.sigmoid])
def test_keras_keeps_the_logits_behind_probabilities(activation):
    z = tf.constant([[1.0, -200.0]])
    assert_close(logits.behind(activation(z)), z, 0)
    assert logits.behind(z) is None
