"""The private names behind the file formats are still there, and a missing one is an error."""

import keras
import pytest
import tensorflow as tf

from compressproj.compat import formats


def test_keras_loads_a_model_from_an_open_file(tmp_path):
    keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)]).save(tmp_path / "model.keras")
    with (tmp_path / "model.keras").open("rb") as stream:
        assert formats.load_model(stream, None, safe_mode=True).output_shape == (None, 3)


def test_the_converter_has_the_option_of_one_scale():
    formats.use_one_scale_for_each_matrix(tf.lite.TFLiteConverter([]))
    with pytest.raises(RuntimeError, match="_experimental_disable_per_channel"):
        formats.use_one_scale_for_each_matrix(tf.Module())
