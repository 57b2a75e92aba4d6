"""One exported projection in TFLite: as `cp.export` writes it, and as a gather for comparison."""

import tempfile

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.export.runtime.loaded import content_of
from compressproj.export.traced.tflite import converted
from compressproj.reporting.interpreters import tflite_interpreter

from .contenders import Job
from .projections import SIZE, Chain, layer_of


def exported(batch: int, structure: cp.Structure, quantize: str | None = None) -> Job:
    layer = layer_of(structure)
    model = keras.Sequential([keras.Input((SIZE,)), layer])
    return _job(batch, layer, content_of(model, "tflite", quantize=quantize))


def gathered(batch: int, structure: cp.BlockSparse) -> Job:
    """Each column of blocks gathers its inputs, and one batched product does the rest."""
    layer, (height, width) = layer_of(structure), structure.block
    values = layer.theta["kernel/values"].numpy()
    rows, starts = (np.asarray(layer.theta[f"kernel/{k}"], np.int32) for k in ("rows", "starts"))
    places = starts[:-1, None] + np.arange(np.diff(starts).max())
    real, places = places < starts[1:, None], np.minimum(places, len(rows) - 1)
    weights = (
        (values[places] * real[:, :, None, None]).reshape(len(places), -1, width).swapaxes(1, 2)
    )

    @tf.function(input_signature=[tf.TensorSpec([None, SIZE], name="input")], autograph=False)
    def serve(input: tf.Tensor) -> dict[str, tf.Tensor]:
        taken = tf.gather(
            tf.reshape(tf.transpose(input), [SIZE // height, height, -1]), rows[places]
        )
        y = tf.matmul(weights, tf.reshape(taken, [len(places), weights.shape[2], -1]))
        return {"output": tf.transpose(tf.reshape(y, [SIZE, -1]))}

    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder, serve)
        return _job(batch, layer, converted(folder))


def _job(batch: int, layer: cp.ProjectionLayer, content: bytes) -> Job:
    chain = Chain(batch, 1)
    interpreter = tflite_interpreter(model_content=content, num_threads=cp.kernels.load().threads)
    serve, x = interpreter.get_signature_runner(), chain.x
    return chain.job(lambda: [serve(input=x)["output"]], layer)
