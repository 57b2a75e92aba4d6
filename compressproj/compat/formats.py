"""The private names behind reading a `.keras` file and reading or writing a TFLite one."""

from collections.abc import Mapping
from typing import IO, Any

import keras
import tensorflow as tf

from compressproj.compat import patching


def load_model(
    stream: IO[bytes], custom_objects: Mapping[str, Any] | None, safe_mode: bool
) -> keras.Layer:
    """Keras' public `load_model` insists on a file's suffix, and unpacks large files beside it."""
    load = patching.find("keras.src.saving.saving_lib:load_model")
    return load(stream, custom_objects, compile=False, safe_mode=safe_mode)


def use_one_scale_for_each_matrix(converter: tf.lite.TFLiteConverter) -> None:
    """By default, the converter gives each output of a matrix in int8 a scale of its own."""
    patching.require(converter, "_experimental_disable_per_channel_quantization_for_dense_layers")
    converter._experimental_disable_per_channel_quantization_for_dense_layers = True


def tflite_schema() -> Any:
    """The module of classes that read a TFLite file. An interpreter does not show its operators."""
    return patching.find("tensorflow.lite.python:schema_py_generated")
