"""A loaded model, and its streams."""

import os
from typing import NamedTuple

import numpy as np

from compressproj_runtime import _native
from compressproj_runtime._ports import Nest, Port, Signature

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class Operation(NamedTuple):
    """One step of a model's work: the layer that it comes from, its kind, and its bytes on disk."""

    name: str
    kind: str
    bytes: int


def load(source: Source) -> "Model":
    """Loads a path, or the bytes of a file. A damaged or newer file raises `ValueError`."""
    return Model(source)


class Model:
    """A model never changes, so any number of threads may call it and make streams of it."""

    def __init__(self, source: Source) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self._loaded = _native.Model(bytes(source), False)
        else:
            os.stat(source)  # This refuses a path with a zero byte, where C would cut it short.
            try:
                self._loaded = _native.Model(os.fsencode(source), True)
            except ValueError as error:
                raise ValueError(f"{os.fspath(source)}: {error}") from None
        self.inputs = tuple(Port(*fields) for fields in self._loaded.inputs())
        self.outputs = tuple(Port(*fields) for fields in self._loaded.outputs())
        self.operations = tuple(Operation(*fields) for fields in self._loaded.operations())
        self.instruction_set = self._loaded.instruction_set()
        self.int8_instruction_set = self._loaded.int8_instruction_set()
        self._signature = Signature(self.inputs, self.outputs, self._loaded.nesting())

    def __call__(self, inputs: Nest, *, threads: int = 1) -> Nest:
        """Runs whole sequences. The inputs and outputs are nested as the Keras model has them."""
        arrays = self._signature.arrays(inputs)
        outputs, _ = self._loaded.run(arrays, _count("threads", threads), False)
        return self._signature.nested(outputs)

    def stream(self, batch: int = 1, threads: int = 1) -> "Stream":
        """A new stream. Raises `ValueError`, naming the layer, if the model looks ahead in time."""
        return Stream(self, batch, threads)

    def seconds(self, inputs: Nest, *, threads: int = 1) -> np.ndarray:
        """Runs the model once, and returns the time of each of its `operations`."""
        return self._loaded.run(self._signature.arrays(inputs), _count("threads", threads), True)[1]


class Stream(_native.Stream):
    """`stream(x)` runs any number of steps, going on from the last call.

    One thread at a time may use a stream. A call that raises leaves the state as it was.
    """

    def __init__(self, model: Model, batch: int = 1, threads: int = 1) -> None:
        self._signature = model._signature
        self._state_shape = (_count("batch", batch), model._loaded.state_size())
        super().__init__(model._loaded, batch, _count("threads", threads), self._signature.is_plain)

    @property
    def state(self) -> np.ndarray:
        """A copy of all that the stream carries, as float32 `[batch, size]`. It can be assigned."""
        return self._read_state()

    @state.setter
    def state(self, state: Nest) -> None:
        array = np.array(state, np.float32, order="C")
        if array.shape != self._state_shape:
            raise ValueError(f"The state has the shape {self._state_shape}, got {array.shape}.")
        self._write_state(array)

    def _convert_and_run(self, inputs: Nest) -> Nest:
        return self._signature.nested(self._run(self._signature.arrays(inputs)))


def _count(name: str, given: int) -> int:
    if not isinstance(given, int | np.integer) or not 1 <= given < 2**31:
        raise ValueError(f"{name} must be a whole number from 1 to 2**31 - 1, got {given!r}.")
    return int(given)
