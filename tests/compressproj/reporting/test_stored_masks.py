import numpy as np

from compressproj.reporting import checkpoint_weights
from tests.helpers import assert_close, normal


def test_the_repeats_of_a_lingvo_layer_are_each_read_under_their_own_mask(rng):
    w, words = normal(rng, 2, 2, 3), np.int32([[[0b001], [0b110]], [[0b111], [0b000]]])
    variables = {"a/w/var": w, "a/mask/var": words, "a/mask_layout/var": np.ones((2, 4), np.int32)}
    ((matrices, _),) = checkpoint_weights.contents(variables).values()
    expected = w.reshape(4, 3) * [[1, 0, 0], [0, 1, 1], [1, 1, 1], [0, 0, 0]]
    assert_close(matrices["matrix"].dense(), expected, 0)
