"""An attention's queries, keys and values come from as few products as their structures allow."""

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
