"""Checks the arguments of `from_onnx` against a file's ports, and says which ones are missing."""

import difflib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compressproj.importers.onnx.arguments import Arguments, Blank
from compressproj.importers.onnx.arithmetic import TYPES
from compressproj.program.builder import MOST_WIDTH

Dimension = int | str  # A free axis is given by its name, which may be empty.
Shape = tuple[Dimension, ...]


class Port(NamedTuple):
    """An input, for one example. At most one of its axes is still free."""

    name: str
    shape: Shape
    dtype: np.dtype

    @property
    def time(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape) if isinstance(size, str)), None)

    def sizes(self, length: int = 1) -> tuple[int, ...]:
        """The shape, with that length for what is free."""
        return tuple(length if isinstance(size, str) else size for size in self.shape)


class Ports:
    """Raises `ValueError` unless, with the arguments, the file can be read for one example."""

    def __init__(self, graph: onnx.GraphProto, arguments: Arguments) -> None:
        self.arguments, self._graph = arguments, graph
        weights = {tensor.name for tensor in graph.initializer}
        self._declared = {
            x.name: x for x in graph.input if x.name not in weights or x.name in arguments.constants
        }
        self._check_names()
        self.constants = {
            name: self._constant(name, value) for name, value in arguments.constants.items()
        }
        free = [x for name, x in self._declared.items() if name not in self.constants]
        shapes = {x.name: self._shape(x) for x in free}
        batches = {s[0] for name, s in shapes.items() if s and name not in arguments.state} - {""}
        states = [self._port(name, s) for name, s in shapes.items() if name in arguments.state]
        self.states = [port._replace(shape=port.sizes()) for port in states]
        self.outputs = list(
            arguments.outputs
            or [y.name for y in graph.output if y.name not in arguments.state.values()]
        )
        given = {
            name: shape and _for_one_example(shape, batches)
            for name, shape in shapes.items()
            if name not in arguments.state
        }
        self._require_enough(given)
        self.inputs = [self._port(name, shape) for name, shape in given.items()]
        if not self.inputs or not self.outputs:
            raise ValueError(
                f"{arguments.path} has no input or no output left; give fewer constants or states."
            )

    def relax(self) -> None:
        """Frees what the file declares, where the user's shapes say otherwise."""
        for port in self.inputs + self.states:
            declared = _dimensions(self._declared[port.name]) or ()
            if any(
                isinstance(a, int) and a != b for a, b in zip(declared, port.shape, strict=False)
            ):
                self._graph.ClearField("value_info")
                for each in [self._declared[port.name], *self._graph.output]:
                    each.type.tensor_type.ClearField("shape")

    def has_free_batch(self, name: str) -> bool:
        return isinstance((_dimensions(self._declared[name]) or ("",))[0], str)

    def for_time_first(self) -> str:
        """A remedy. A file that hands its state back can be read as one step."""
        state: dict[str, str] = {}
        for port in (each for each in self.inputs if not self.has_free_batch(each.name)):
            if partner := self._partner(port.name, port.shape, state):
                state[port.name] = partner
        if state:
            return f"Read it as one step: {self.arguments.call(state=state)}"
        return "Export the model with its batch first"

    def with_fixed_lengths(self) -> str:
        sizes = {port.name: _to_fill_in(port.shape) for port in self.inputs if port.time}
        return self.arguments.call(shapes=sizes)

    def _port(self, name: str, shape: Shape | None) -> Port:
        return Port(name, shape or (), self._dtype(self._declared[name]))

    def _check_names(self) -> None:
        a, made = self.arguments, [y.name for y in self._graph.output]
        for kind, given, known in [
            ("input", [*a.constants, *a.shapes, *a.state], list(self._declared)),
            ("output", [*a.state.values(), *a.outputs], made),
        ]:
            if unknown := [name for name in given if name not in known]:
                raise ValueError(f"{a.path} has no {kind} {unknown[0]!r}; its {kind}s are {known}.")
        if both := [name for name in a.constants if name in a.state or name in a.shapes]:
            raise ValueError(
                f"{both[0]!r} is among the constants; leave it out of shapes and state."
            )

    def _dtype(self, x: onnx.ValueInfoProto, allowed: Sequence[str] | None = TYPES) -> np.dtype:
        code = x.type.tensor_type.elem_type
        is_known = code in helper.get_all_tensor_dtypes()
        dtype = helper.tensor_dtype_to_np_dtype(code) if is_known else None
        if dtype is None or (allowed and dtype.name not in allowed):
            raise ValueError(
                f"The input {x.name!r} of {self.arguments.path} holds {dtype or 'no tensor'}, and "
                f"the types are {', '.join(TYPES)}. Export the model in float32."
            )
        return dtype

    def _constant(self, name: str, value: Any) -> np.ndarray:
        dtype, declared = self._dtype(self._declared[name], None), _dimensions(self._declared[name])
        array = np.asarray(value)
        sizes = Port(name, declared or (), dtype).sizes()
        if array.size == 1 and declared is not None and math.prod(sizes) <= MOST_WIDTH:
            array = np.broadcast_to(array.reshape(()), sizes)
        fits = array.dtype.kind in "biuf" and (declared is None or _agree(declared, array.shape))
        if not fits or (dtype.kind in "biu" and (array.astype(dtype) != array).any()):
            raise ValueError(
                f"The constant {name!r} must be {dtype} of the shape {declared}, got {value!r:.80}."
            )
        return array.astype(dtype)

    def _shape(self, x: onnx.ValueInfoProto) -> Shape | None:
        declared, given = _dimensions(x), self.arguments.shapes.get(x.name)
        if given is None:
            return declared
        is_sizes = isinstance(given, Sequence) and all(
            n is None or (isinstance(n, int | np.integer) and n > 0) for n in given
        )
        if not is_sizes or len(given) != len(given if declared is None else declared):
            raise ValueError(
                f"The shape of {x.name!r} needs a positive size or None for each axis of "
                f"{declared}, got {given!r}."
            )
        return tuple("" if n is None else int(n) for n in given)

    def _require_enough(self, shapes: Mapping[str, Shape | None]) -> None:
        """Names all that is missing at once, since a state leaves no other input a free axis."""
        faults, constants, state, fixed = [], {}, dict[str, str](), {}
        for name, shape in shapes.items():
            if shape == ():
                faults.append(f"{name!r} is a single number")
                constants[name] = self._compared_with(name)
            elif shape and shape[0] != 1 and (partner := self._partner(name, shape, state)):
                faults.append(f"{name!r} {_fault(shape, False)}, and looks like a state")
                state[name] = partner
            elif shape and shape[0] != 1 and shape[1:2] == (1,) and len(shapes) > 1:
                faults.append(f"{name!r} {_fault(shape, False)}, and looks like an initial state")
                constants[name] = 0
        is_step = bool(self.arguments.state or state)
        for name, shape in shapes.items():
            if name not in constants | state and (fault := _fault(shape, is_step)):
                faults.append(f"{name!r} {fault}")
                fixed[name] = _to_fill_in(shape or (1, ""))
        if faults:
            call = self.arguments.call(constants=constants, shapes=fixed, state=state)
            raise ValueError(
                f"{self.arguments.path} needs more arguments: {'; '.join(faults)}. Use {call}."
            )

    def _compared_with(self, name: str) -> Any:
        """A value that the file tests this input for."""
        known = {tensor.name: tensor for tensor in self._graph.initializer}
        constants = [node for node in self._graph.node if node.op_type == "Constant"]
        known |= {n.output[0]: a.t for n in constants for a in n.attribute if a.HasField("t")}
        tests = [n for n in self._graph.node if n.op_type == "Equal" and name in n.input]
        tensors = [known[x] for node in tests for x in node.input if x in known]
        found = numpy_helper.to_array(tensors[0]) if tensors else np.zeros(0)
        return found.item() if found.size == 1 else Blank("VALUE")

    def _partner(self, name: str, shape: Shape, taken: Mapping[str, str]) -> str | None:
        """The output of that shape with the likest name. The first output is no state."""
        alike = [y.name for y in self._graph.output[1:] if _agree(_dimensions(y) or (), shape)]
        free = [y for y in alike if y in self.outputs and y not in taken.values()]
        return max(free, key=lambda y: difflib.SequenceMatcher(None, name, y).ratio(), default=None)


def _dimensions(x: onnx.ValueInfoProto) -> Shape | None:
    if not x.type.tensor_type.HasField("shape"):
        return None
    dims = x.type.tensor_type.shape.dim
    return tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param for d in dims
    )


def _for_one_example(shape: Shape, batches: Collection[Dimension]) -> Shape:
    """`batches` are the names that some input has on its first axis."""
    axes = enumerate(shape)
    return tuple(1 if isinstance(n, str) and (n in batches or not axis) else n for axis, n in axes)


def _agree(one: Shape, other: Shape) -> bool:
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or str in (type(a), type(b)) for a, b in pairs)


def _fault(shape: Shape | None, is_step: bool) -> str:
    """Why an input of that shape cannot be read, if it cannot."""
    if not shape:
        return "has no declared shape"
    if 0 in shape:
        return "has an axis of size 0"
    if shape[0] != 1:
        return f"has {shape[0]} on its first axis, where a batch should be"
    free = sum(isinstance(n, str) for n in shape)
    if free and is_step:
        return "has a free axis, although the file is one step"
    return "has several free axes" if free > 1 else ""


def _to_fill_in(shape: Shape) -> tuple[Any, ...]:
    return None, *(Blank("SIZE") if isinstance(n, str) or not n else n for n in shape[1:])
