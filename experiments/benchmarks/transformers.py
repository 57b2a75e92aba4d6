"""A causal Transformer as an application runs it: from Python, in int8, on one thread.

A stream gets the same 128 steps over and over. An output depends on a limited number of the steps
before it, so Keras can compute it from a few repeats, however long the stream has run.
"""

import collections
import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import layers

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.reporting import interpreters, peers
from compressproj.reporting.shipped import ALL_IN_INT8, made_dense

from .contenders import Job, Outputs, normal

_PERIOD = 128


@dataclasses.dataclass(frozen=True)
class Transformer:
    """Each block normalises before its attention, and before its feed-forward layers with SiLU."""

    blocks: int = 6
    width: int = 256
    heads: int = 4
    window: int | None = 64

    def __str__(self) -> str:
        window = f"a window of {self.window}" if self.window else "no window"
        return f"{self.blocks} Transformer blocks of width {self.width} with {window}, in int8"

    def model(self, structure: cp.Structure = cp.Dense()) -> keras.Model:
        """All weights are random, so that an export can leave out no bias and no gain."""
        x = inputs = keras.Input((None, self.width))
        for _ in range(self.blocks):
            attention = layers.MultiHeadAttention(
                self.heads, self.width // self.heads, sliding_window=self.window
            )
            h = layers.LayerNormalization()(x)
            x = x + attention(h, h, use_causal_mask=True)
            h = layers.Dense(4 * self.width, "silu")(layers.LayerNormalization()(x))
            x = x + layers.Dense(self.width)(h)
        model = keras.Model(inputs, x)
        for seed, weight in enumerate(model.weights):
            weight.assign(normal(seed, *weight.shape) / self.width**0.5 + (weight.name == "gamma"))
        with warnings.catch_warnings(action="ignore"):  # No structure fits random weights.
            return model if structure == cp.Dense() else cp.compress(model, structure, check=False)

    def loaded(self, model: keras.Model) -> Any:
        return RuntimeFile.of(model, sample=normal(1, 4, 32, self.width), **ALL_IN_INT8).loaded

    @property
    def period(self) -> np.ndarray:
        return normal(0, 1, _PERIOD, self.width)

    @property
    def repeats(self) -> int:
        """So many periods hold all the steps that an output depends on."""
        assert self.window
        return math.ceil(self.blocks * self.window / _PERIOD)

    def multiply_adds(self, model: keras.Model, steps: int) -> float:
        """Those of the matrices alone."""
        kernels = [w for w in made_dense(model).weights if w.name.startswith("kernel")]
        return float(steps * sum(map(np.count_nonzero, kernels)))

    def job(
        self, model: keras.Model, stream: Callable[[np.ndarray], np.ndarray], steps: int
    ) -> Job:
        """A call hands the `stream` its next `steps`."""
        chunks = collections.deque(np.split(self.period, _PERIOD // steps, 1))

        def call() -> Outputs:
            chunks.rotate(-1)
            return [stream(chunks[-1])]

        def expected() -> Outputs:
            return [model(np.hstack([*chunks] * self.repeats + [chunks[0]]))[:, -steps:]]

        for _ in range(self.repeats):
            stream(self.period)
        return Job(call, expected, self.multiply_adds(model, steps))


def ours(transformer: Transformer, steps: int, structure: cp.Structure) -> Job:
    model = transformer.model(structure)
    return transformer.job(model, transformer.loaded(model).stream(), steps)


def in_onnx_runtime(transformer: Transformer, steps: int) -> Job:
    """The dense model, with a cache of keys and values: the peer that a report has."""
    model = transformer.model()
    floats = peers.onnx_content(model, streaming=True)
    session = interpreters.onnx_session(interpreters.quantized_onnx(floats))
    names, state = [port.name for port in session.get_inputs()], interpreters.onnx_state(session, 1)

    def stream(chunk: np.ndarray) -> np.ndarray:
        y, *state[:] = session.run(None, dict(zip(names, [chunk, *state], strict=True)))
        return y

    return transformer.job(model, stream, steps)


def frames_after(transformer: Transformer, earlier: int) -> Job:
    """A call is a few periods, frame by frame. With no `earlier` steps, each starts the stream."""
    model, period = transformer.model(), transformer.period
    stream = transformer.loaded(model).stream()
    frames = np.split(period, _PERIOD, 1) * transformer.repeats
    for _ in range(math.ceil(earlier / _PERIOD)):
        stream(period)

    def call() -> Outputs:
        if not earlier:
            stream.reset()
        return [[stream(frame) for frame in frames][-1]]

    def expected() -> Outputs:
        return [model(np.hstack(frames))[:, -1:]]

    return Job(call, expected, transformer.multiply_adds(model, len(frames)))


def whole(transformer: Transformer, steps: int) -> Job:
    """One sequence. Only its start is checked, since Keras' own memory grows with the steps²."""
    model, x = transformer.model(), normal(0, 1, steps, transformer.width)
    loaded, start = transformer.loaded(model), np.s_[:, : 4 * _PERIOD]
    multiply_adds = transformer.multiply_adds(model, steps)
    return Job(lambda: [loaded(x)[start]], lambda: [model(x[start])], multiply_adds)
