"""One LSTM as an application runs it: from Python, on one thread, in our runtime and in its peers.

Every call gets the same inputs, and goes on from the last call's state. That state soon stops
changing, so the expected outputs are the same for every later call.
"""

import contextlib
import dataclasses
import functools
import io
import math
import tempfile
from collections.abc import Callable

import keras
import numpy as np
import scipy.special
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.export.runtime.loaded import RuntimeFile, content_of
from compressproj.export.traced import tflite
from compressproj.reporting import interpreters

from . import masks
from .contenders import Job, Outputs, normal

_SETTLING_STEPS = 100


@dataclasses.dataclass(frozen=True)
class Calls:
    """An LSTM whose input is as wide as its state, and the steps and rows of each call."""

    units: int
    steps: int = 1
    batch: int = 1

    def __str__(self) -> str:
        call = "a frame" if self.steps == 1 else f"{self.steps} steps"
        rows = f" of {self.batch} rows" if self.batch > 1 else ""
        return f"One LSTM of {self.units} units on one thread, {call}{rows} a call"

    @property
    def x(self) -> np.ndarray:
        return normal(0, self.batch, self.steps, self.units)

    def layer(self, structure: cp.Structure, trained: bool = False) -> rc.LSTM:
        """The weights are random. With `trained`, those kept are where training left them."""
        layer = rc.LSTM(self.units, structure, input_dim=self.units, return_sequences=True)
        kernels = normal(1, 2, self.units, 4 * self.units) / np.sqrt(2 * self.units)
        if trained and isinstance(structure, cp.Pruned):
            kernels *= masks.trained(self.units, structure.target(0))
        layer.load_dense(*kernels, normal(2, 4 * self.units) / 10)
        return layer

    def file(self, layer: rc.LSTM, quantize: str | None) -> RuntimeFile:
        model = keras.Sequential([keras.Input((None, self.units)), layer])
        sample = normal(3, 16, 32, self.units)
        return RuntimeFile.of(model, quantize=quantize, sample=sample, check=False)

    def job(self, call: Callable[[], Outputs], layer: rc.LSTM) -> Job:
        """`call` gives the outputs as `[batch, steps, units]`."""
        kernel, recurrent, bias = (np.float64(weight) for weight in layer.to_dense())
        calls = math.ceil(_SETTLING_STEPS / self.steps) + 1

        def expected() -> Outputs:
            projected, outputs = self.x @ kernel + bias, []
            h = c = np.zeros((self.batch, self.units))
            for step in range(calls * self.steps):
                i, f, g, o = np.split(projected[:, step % self.steps] + h @ recurrent, 4, 1)
                c = scipy.special.expit(f) * c + scipy.special.expit(i) * np.tanh(g)
                outputs.append(h := scipy.special.expit(o) * np.tanh(c))
            return [np.stack(outputs[-self.steps :], 1)]

        for _ in range(calls):
            call()
        weights = np.count_nonzero(kernel) + np.count_nonzero(recurrent)
        return Job(call, expected, float(weights * self.steps * self.batch))


def ours(
    calls: Calls, structure: cp.Structure, quantize: str | None = None, trained: bool = False
) -> Job:
    layer = calls.layer(structure, trained)
    stream, x = calls.file(layer, quantize).loaded.stream(calls.batch), calls.x
    return calls.job(lambda: [stream(x)], layer)


def in_onnx_runtime(calls: Calls, int8: bool) -> Job:
    """The graph is the fused operator alone, with the steps first, as that operator wants them."""
    layer = calls.layer(cp.Dense())
    run = interpreters.onnx_session(fused_lstm(layer, int8)).run
    zeros = np.zeros((1, calls.batch, calls.units), np.float32)
    given = {"x": np.ascontiguousarray(calls.x.swapaxes(0, 1)), "h0": zeros, "c0": zeros}

    def call() -> Outputs:
        y, given["h0"], given["c0"] = run(None, given)
        return [y[:, 0].swapaxes(0, 1)]

    return calls.job(call, layer)


def in_litert(calls: Calls, int8: bool) -> Job:
    """One step of Keras' own cell, without a loop."""
    from ai_edge_litert.interpreter import Interpreter

    layer, cell = calls.layer(cp.Dense()), keras.layers.LSTMCell(calls.units)
    cell.build((None, calls.units))
    cell.set_weights(layer.to_dense())
    module, rows = tf.Module(), (calls.batch, calls.units)
    module.weights = [weight.value for weight in cell.weights]
    step = tf.function(
        lambda x, h, c: dict(zip("hc", cell(x, [h, c])[1], strict=True)),
        input_signature=[tf.TensorSpec(rows, name=name) for name in "xhc"],
        autograph=False,
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        tf.saved_model.save(module, folder, step)
        interpreter = Interpreter(model_content=tflite.converted(folder, int8=int8), num_threads=1)
    signature = interpreter.get_signature_runner()
    inputs = [signature.get_input_details()[name]["index"] for name in "xhc"]
    outputs = [signature.get_output_details()[name]["index"] for name in "hc"]
    del signature  # The calls below are quicker than its own.
    interpreter.allocate_tensors()
    values = [calls.x[:, 0], *[np.zeros(rows, np.float32)] * 2]

    def call() -> Outputs:
        for index, value in zip(inputs, values, strict=True):
            interpreter.set_tensor(index, value)
        interpreter.invoke()
        values[1:] = map(interpreter.get_tensor, outputs)
        return [values[1][:, None]]

    return calls.job(call, layer)


def empty_call(in_our_runtime: bool) -> Job:
    """A model that negates one number, so that the time is that of the call itself."""
    x = keras.Input((None, 1))
    model, given = keras.Model(x, -x), np.ones((1, 1, 1), np.float32)
    if in_our_runtime:
        stream = RuntimeFile.of(model).loaded.stream()
        return Job(lambda: [stream(given)], lambda: [-given], 1)
    import onnxruntime

    run = onnxruntime.InferenceSession(content_of(model, "onnx")).run
    return Job(functools.partial(run, None, {"input": given}), lambda: [-given], 1)


def fused_lstm(layer: rc.LSTM, int8: bool) -> bytes:
    from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

    order = np.arange(4 * layer.units).reshape(4, -1)[[0, 3, 1, 2]].ravel()
    kernel, recurrent, bias = (np.asarray(weight)[..., order] for weight in layer.to_dense())
    weights = {"W": kernel.T, "R": recurrent.T, "B": np.concatenate([bias, 0 * bias])}
    node = helper.make_node(
        "LSTM", ["x", *weights, "", "h0", "c0"], ["y", "h", "c"], hidden_size=layer.units
    )

    def port(name: str, rank: int = 3) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)

    inputs, outputs = [port("x"), port("h0"), port("c0")], [port("y", 4), port("h"), port("c")]
    constants = [numpy_helper.from_array(value[None], name) for name, value in weights.items()]
    graph = helper.make_graph([node], "lstm", inputs, outputs, constants)
    opsets = [helper.make_opsetid("", 18)]
    content = helper.make_model(graph, ir_version=8, opset_imports=opsets).SerializeToString()
    return interpreters.quantized_onnx(content) if int8 else content
