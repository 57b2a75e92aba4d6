"""Attention takes as few products, and positions as few sines, as the model allows."""

import keras
import numpy as np
import pytest
from keras import layers

import compressproj as cp
from compressproj.layers.attention import Attend
from tests.compressproj.export.program import models
from tests.helpers import assert_close, normal

BLOCKS = cp.Pruned(0.75, (4, 16))


@pytest.mark.parametrize(
    ("structures", "key_heads", "products"),
    [
        ([cp.Dense()] * 3, 1, 1),
        ([cp.BlockDiagonal(4)] * 3, 2, 1),
        ([cp.BlockDiagonal(4)] * 3, 1, 2),
        ([BLOCKS] * 3, 1, 1),
        ([cp.Pruned(0.75, (4, 12))] * 3, 2, 3),  # The last blocks reach past each matrix.
        ([BLOCKS, cp.Dense(), BLOCKS], 2, 2),
    ],
    ids=str,
)
def test_products_of_one_layout_merge(rt, rng, tmp_path, structures, key_heads, products):
    x = keras.Input((None, 32))
    q, k, v = (
        layers.Reshape((-1, heads, 16))(cp.ProjectionLayer(16 * heads, structure)(x))
        for heads, structure in zip((2, key_heads, key_heads), structures, strict=True)
    )
    y = Attend(after=0)(q, k, v)
    model, sample = models.shaken(keras.Model(x, y)), normal(rng, 2, 9, 32)
    cp.export(model, tmp_path / "m.cprt", check=False)
    loaded = rt.load(tmp_path / "m.cprt")
    assert [each.kind for each in loaded.operations] == ["product"] * products + ["attention"]
    assert_close(loaded(sample), np.asarray(model(sample)))


def test_rotary_layers_share_their_sines_where_the_steps_and_the_rates_agree(rt, rng, tmp_path):
    x = keras.Input((None, 2, 8))
    y = cp.Rotary()(layers.Dense(8)(cp.Rotary()(x)))
    model = keras.Model(x, [y, cp.Rotary()(y[:, 2:]), cp.Rotary([1, 2, 3, 4])(y)])
    cp.export(model, tmp_path / "m.cprt", check=False)
    loaded, sample = rt.load(tmp_path / "m.cprt"), normal(rng, 2, 9, 2, 8)
    assert [each.kind for each in loaded.operations].count("positions") == 3
    assert_close(loaded(sample), model(sample))
