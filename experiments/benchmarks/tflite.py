"""One exported projection in TFLite: as `cp.export` writes it, and as a gather for comparison."""

import contextlib
import io
import tempfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import compressproj as cp
from compressproj.reporting.interpreters import Export

from .contenders import Job
from .projections import SIZE, Chain, layer_of


def exported(batch: int, structure: cp.Structure, quantize: str | None = None) -> Job:
    layer = layer_of(structure)
    model = keras.Sequential([keras.Input((SIZE,)), layer])
    return _job(batch, layer, lambda path: cp.export(model, path, "tflite", quantize=quantize))


def gathered(batch: int, structure: cp.BlockSparse) -> Job:
    """Each column of blocks gathers its inputs, and one batched product does the rest."""
    layer, (height, width) = layer_of(structure), structure.block
    values, rows, starts = (
        layer.theta[f"kernel/{k}"].numpy() for k in ("values", "rows", "starts")
    )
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

    def write(path: Path) -> None:
        tf.saved_model.save(tf.Module(), str(path.with_suffix("")), serve)
        path.write_bytes(
            tf.lite.TFLiteConverter.from_saved_model(str(path.with_suffix(""))).convert()
        )

    return _job(batch, layer, write)


def _job(batch: int, layer: cp.ProjectionLayer, write: Callable[[Path], None]) -> Job:
    chain = Chain(batch, 1)
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        write(Path(folder, "model.tflite"))
        export = Export(Path(folder, "model.tflite"))
    serve = export.bound({"input": tf.constant(chain.x)})
    return chain.job(lambda: [serve()["output"]], layer)
