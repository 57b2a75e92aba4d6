"""A loaded model, and its streams."""

import os
from typing import NamedTuple

import numpy as np

from compressproj_runtime import _native
from compressproj_runtime._ports import Nest, Port, Signature

Source = str | os.PathLike[str] | bytes | bytearray | memoryview


class Operation(NamedTuple):
    """An operation is one step of a loaded model's work, as listed in `Model.operations`.

    Args:
        name: The name of the layer that the operation comes from. A layer may give several.
        kind: What the operation does, such as `"product"`, `"recurrent"` or `"lookup"`.
        bytes: The operation's size in the file. A shared matrix counts for the first operation
            that uses it.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, name="head")])
        >>> cp.export(model, "model.cprt", format="runtime")
        >>> rt.load("model.cprt").operations
        (Operation(name='head', kind='product', bytes=...),)
    """

    name: str
    kind: str
    bytes: int


def load(source: Source) -> "Model":
    """Loads a model that `cp.export(..., format="runtime")` wrote.

    Args:
        source: The path of the file, or its content as bytes.

    Returns:
        A `Model`, ready to be called.

    Raises:
        ValueError: If the file is damaged, is not a model for the runtime, or has a newer format.
        OSError: If the file cannot be read.

    Examples:
        >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4)])
        >>> cp.export(model, "model.cprt", format="runtime")
        >>> rt.load("model.cprt")(np.ones((2, 8), "float32")).shape
        (2, 4)
    """
    return Model(source)


class Model:
    """A loaded model runs an exported file on NumPy arrays, without TensorFlow.

    Call the model to run whole sequences, or make a `stream` to run them a few steps at a time. A
    model never changes, so any number of threads may call it and make streams of it. It
    keeps the bytes of its file, so that it can be pickled and sent to another process.

    Args:
        source: The path of a file from `cp.export(..., format="runtime")`, or its content as bytes.

    Attributes:
        inputs: A tuple with a `Port` for each input.
        outputs: A tuple with a `Port` for each output.
        operations: A tuple with an `Operation` for each step of the work, in the order they run.
        instruction_set: The float32 kernels in use: `"avx512"`, `"avx2"` or `"portable"`.
        int8_instruction_set: The kernels in use for int8 products, such as `"avx512_vnni"`.

    Raises:
        ValueError: If the file is damaged, is not a model for the runtime, or has a newer format.
        OSError: If the file cannot be read.

    Examples:
        >>> model = keras.Sequential([keras.Input((None, 8)), keras.layers.Dense(4)])
        >>> cp.export(model, "model.cprt", format="runtime")
        >>> loaded = rt.Model("model.cprt")
        >>> loaded(np.ones((2, 5, 8), "float32")).shape
        (2, 5, 4)
    """

    def __init__(self, source: Source) -> None:
        if isinstance(source, bytes | bytearray | memoryview):
            self._content = bytes(source)
            self._loaded = _native.Model(self._content)
        else:
            with open(os.fspath(source), "rb") as file:  # Another kind of file is not read whole.
                self._content = file.read(-1 if file.peek().startswith(b"CPRT") else 4)
            try:
                self._loaded = _native.Model(self._content)
            except ValueError as error:
                raise ValueError(f"{os.fspath(source)}: {error}") from None
        inputs = [Port(*fields) for fields in self._loaded.inputs()]
        outputs = [Port(*fields) for fields in self._loaded.outputs()]
        self._signature = Signature(inputs, outputs, self._loaded.nesting())
        self.inputs, self.outputs = self._signature.inputs, self._signature.outputs
        self.operations = tuple(Operation(*fields) for fields in self._loaded.operations())
        self.instruction_set = self._loaded.instruction_set()
        self.int8_instruction_set = self._loaded.int8_instruction_set()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._content,)

    def __call__(self, inputs: Nest, *, threads: int = 1) -> Nest:
        """Runs the model on a batch of whole sequences, and keeps no state.

        Args:
            inputs: An array for each input, nested in lists and dicts as the Keras model has them,
                or in a dict by the inputs' names. A sequence has the shape
                `[batch, steps, *shape]`, and any other input `[batch, *shape]`, with the `shape` of
                its `Port`.
            threads: The number of threads that compute. With 1, only the calling thread does.

        Returns:
            An array for each output, shaped as its `Port` says and nested as in the Keras model.

        Raises:
            ValueError: If the inputs' nesting, shapes or values do not fit the model, as with an id
                outside its embedding table, or `threads` is not a positive whole number.
        """
        arrays = self._signature.arrays(inputs)
        outputs, _ = self._loaded.run(arrays, _count("threads", threads), False)
        return self._signature.nested(outputs)

    def stream(self, batch: int = 1, threads: int = 1) -> "Stream":
        """Makes a new stream, which runs sequences a few steps at a time.

        Args:
            batch: The number of sequences that the stream runs side by side.
            threads: The number of threads that compute each call.

        Returns:
            A `Stream` at the start of its sequences.

        Raises:
            ValueError: If `batch` or `threads` is not a positive whole number, or a layer looks
                ahead in time, as a backward LSTM does. The message names that layer.
        """
        return Stream(self, batch, threads)

    def seconds(self, inputs: Nest, *, threads: int = 1) -> np.ndarray:
        """Runs the model once, and measures the time of each of its operations.

        Args:
            inputs: The inputs, as for calling the model.
            threads: The number of threads that compute.

        Returns:
            An array of shape `[len(operations)]`, with the seconds of each entry of `operations`.

        Raises:
            ValueError: If the inputs do not fit the model, or `threads` is not a positive whole
                number.
        """
        return self._loaded.run(self._signature.arrays(inputs), _count("threads", threads), True)[1]


class Stream(_native.Stream):
    """A stream runs a model a few steps at a time, and carries the state from call to call.

    `stream(x)` takes the next steps, as `[batch, steps, *shape]` with any number of steps, and
    returns the outputs for those steps. Several inputs and outputs are nested as they are for
    calling the model. A call that raises leaves the state as it was. Only one thread at a time may
    use a stream.

    `stream.state` is all that the stream carries, as a float32 array `[batch, size]`. Assign such
    an array to go on exactly from that state. A row of zeros is the start of a sequence. A stream
    can be copied and pickled, with its state.

    Args:
        model: The loaded model. `model.stream(batch, threads)` makes the same stream.
        batch: The number of sequences that the stream runs side by side.
        threads: The number of threads that compute each call.

    Attributes:
        step_multiple: A call takes a multiple of this many steps. It is 1 unless the model has
            strides in time, which also give an output more or fewer steps than the inputs.

    Raises:
        ValueError: If a layer of the model looks ahead in time, or `batch` or `threads` is not a
            positive whole number. Later, if an input or an assigned state does not fit.
        RuntimeError: If the stream is used while another thread is running it.

    Examples:
        >>> gru = keras.layers.GRU(4, return_sequences=True)
        >>> cp.export(keras.Sequential([keras.Input((None, 8)), gru]), "gru.cprt", "runtime")
        >>> model, x = rt.load("gru.cprt"), np.ones((1, 5, 8), "float32")
        >>> stream = model.stream()
        >>> chunks = [stream(x[:, :2]), stream(x[:, 2:])]
        >>> np.allclose(np.concatenate(chunks, 1), model(x), atol=1e-5), stream.state.shape
        (True, (1, 4))
        >>> stream.reset()
    """

    def __init__(self, model: Model, batch: int = 1, threads: int = 1) -> None:
        self._signature, self._arguments = model._signature, (model, batch, threads)
        self._state_shape = (_count("batch", batch), model._loaded.state_size())
        self.step_multiple = model._loaded.step_multiple()
        super().__init__(model._loaded, batch, _count("threads", threads), self._signature.is_plain)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._arguments, self.state

    def __setstate__(self, state: np.ndarray) -> None:
        self.state = state

    def reset(self, row: int | None = None) -> None:
        """Returns to the start of a sequence.

        Args:
            row: The one row of the batch to reset, while the others go on. By default all are.

        Raises:
            ValueError: If the batch has no such row.
        """
        batch = self._state_shape[0]
        if row is None:
            self._reset()
        elif isinstance(row, int | np.integer) and -batch <= row < batch:
            self._reset_row(int(row) % batch)
        else:
            raise ValueError(f"row must be a whole number from 0 to {batch - 1}, got {row!r}.")

    @property
    def state(self) -> np.ndarray:
        """All that the stream carries, as float32 `[batch, size]`. It can be assigned.

        The stream never changes the array, so keep it to save the state. What you write into it,
        as in `stream.state[0] = 0`, reaches the stream until that is next run, reset or assigned.
        """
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
