"""Runs a model on one chunk of a sequence at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from compressproj.models import signatures, tree
from compressproj.models.internals import Layer
from compressproj.models.recording import Call, record, replacing_calls

_CUTS = (0, 7, 8, 23)  # of the sequence that a model is tried on
_map = keras.tree.map_structure


class Stream:
    """`stream(chunk, state) → (output, state)`, with time on axis 1. It changes `model`.

    The state is one `[batch, state_size]` tensor that starts as zeros. It holds the states of the
    recurrent layers and the last inputs of the causal convolutions, in the order of their calls.
    """

    def __init__(self, model: Layer, specs: Any) -> None:
        self._model, self._paths = model, {id(layer): path for path, layer in tree.walk(model)}
        if any(spec.shape.rank < 2 for spec in keras.tree.flatten(specs)):
            raise ValueError(f"Streaming needs inputs of [batch, time, ...], got {specs}.")
        self.specs = _map(lambda s: tf.TensorSpec([s.shape[0], None, *s.shape[2:]], s.dtype), specs)
        for path, layer in tree.walk(model):
            if isinstance(layer, keras.layers.Bidirectional) or getattr(
                layer, "go_backwards", False
            ):
                raise ValueError(
                    f"{path} runs backwards, so it looks ahead; export without streaming."
                )
            for graph in (layer, getattr(layer, "_functional", None)):
                if isinstance(graph, keras.Function):
                    graph.input_spec = []  # It would insist on the length that it was built for.
        self._sizes: list[int] = []
        self._check(signatures.made_up(self.specs, batch=2, unknown=_CUTS[-1]))

    @property
    def state_size(self) -> int:
        return max(sum(self._sizes), 1)  # TFLite takes no empty tensors.

    def __call__(self, chunk: Any, state: tf.Tensor) -> tuple[Any, tf.Tensor]:
        output, parts = self._run(chunk, iter(tf.split(state, self._sizes or 1, 1)))
        return output, tf.concat(parts, 1) if parts else tf.identity(state)

    def _run(
        self, chunk: Any, given: Iterator[tf.Tensor] | None, calls: Any = None
    ) -> tuple[Any, list[tf.Tensor]]:
        parts: list[tf.Tensor] = []

        def take(x: tf.Tensor, size: int, dtype: str) -> tf.Tensor:
            return tf.cast(next(given) if given else tf.zeros([len(x), size]), dtype)

        def recurrent(layer: Any, _: Any, x: tf.Tensor, *more: Any, **named: Any) -> Any:
            if more or any(
                v is not None for k, v in named.items() if k not in ("mask", "training")
            ):
                raise ValueError("it is given a state or a memory")
            state = [take(x, size, layer.compute_dtype) for size in layer.state_size]
            output, state = layer.stream(x, state, named.get("mask"))
            parts.extend(state)
            return output

        def convolution(layer: Any, call: Callable[..., Any], x: tf.Tensor, **named: Any) -> Any:
            steps, channels = _reach(layer), x.shape[2]
            history = tf.reshape(take(x, steps * channels, x.dtype), [-1, steps, channels])
            x = tf.concat([history, x], 1)
            parts.append(tf.reshape(x[:, -steps:], [-1, steps * channels]))
            return call(x, **named)[:, steps:]

        wrappers: dict[int, Any] = {}
        for _, layer in tree.walk(self._model):
            if hasattr(type(layer), "stream") or _reach(layer):
                wrappers[id(layer)] = functools.partial(
                    convolution if _reach(layer) else recurrent, layer
                )
        with replacing_calls(self._model, wrappers):
            run = functools.partial(self._model, chunk, training=False)
            output = run() if calls is None else calls.extend(record(self._model, run, self._blame))
        return output, [tf.cast(part, tf.float32) for part in parts]

    def _check(self, sequence: Any) -> None:
        """Tries the model in chunks. The first layer that differs from the whole is refused."""
        whole: list[Call] = []
        self._sizes = [part.shape[1] for part in self._run(sequence, None, whole)[1]]
        state = None
        for begin, end in itertools.pairwise(_CUTS):
            calls: list[Call] = []
            chunk = _map(lambda x, piece=np.s_[:, begin:end]: x[piece], sequence)
            state = iter(self._run(chunk, state, calls)[1])
            for expected, found in zip(whole, calls, strict=False):
                pairs = zip(
                    *map(keras.tree.flatten, (expected.outputs, found.outputs)), strict=True
                )
                if not all(_agree(a, b, begin, end) for a, b in pairs if tf.is_tensor(a)):
                    self._blame(
                        found.layer,
                        "it looks ahead" if begin == 0 else "it reads steps that it does not carry",
                    )

    def _blame(self, layer: Layer, cause: Any) -> None:
        raise _Refusal(
            f"{self._paths[id(layer)]} cannot stream: {' '.join(str(cause).split())[:200]}. "
            "Use causal convolutions of stride 1 and forward recurrent layers, or export "
            "without streaming."
        )


class _Refusal(BaseException):
    """Passes through Keras, which would wrap an ordinary error once for each enclosing layer."""


def stream(model: Layer, specs: Any) -> Stream:
    try:
        return Stream(model, specs)
    except _Refusal as refusal:
        raise ValueError(str(refusal)) from None


def _reach(layer: Any) -> int:
    """The earlier steps that a causal convolution reads."""
    if getattr(layer, "padding", None) != "causal" or tuple(layer.strides) != (1,):
        return 0
    return layer.dilation_rate[0] * (layer.kernel_size[0] - 1)


def _agree(whole: tf.Tensor, part: tf.Tensor, begin: int, end: int) -> bool:
    if whole.shape == part.shape:  # It has no time axis: only the last chunk has seen it all.
        expected = whole if end == _CUTS[-1] else part
    else:
        axes = zip(whole.shape, part.shape, strict=False)
        expected = whole[
            tuple(np.s_[begin:end] if a == _CUTS[-1] != b else np.s_[:] for a, b in axes)
        ]
    tolerance = 1e-4 if whole.dtype.size > 2 else 5e-2
    a, b = (np.asarray(t, np.float64) for t in (expected, part))
    return a.shape == b.shape and np.allclose(a, b, 0, tolerance * np.abs(a).max(initial=1e-9))
