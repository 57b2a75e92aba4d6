"""Checks the arguments of `from_onnx` against a file's ports, and says which ones are missing."""

import difflib
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from compressproj.importers.onnx.arguments import Arguments, Blank
from compressproj.importers.onnx.arithmetic import TYPES

Dimension = int | str  # A free axis is given by its name, which may be empty.


class Port(NamedTuple):
    """An input, for one example. At most one of its axes is still free."""

    name: str
    shape: tuple[Dimension, ...]
    dtype: np.dtype

    @property
    def time(self) -> int | None:
        return next((axis for axis, size in enumerate(self.shape) if isinstance(size, str)), None)


class Ports:
    """Raises `ValueError` unless the arguments make the file one that can be read for one example."""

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
        self.states = [
            Port(
                x.name,
                tuple(1 if isinstance(n, str) else n for n in shapes[x.name] or ()),
                self._dtype(x),
            )
            for x in free
            if x.name in arguments.state
        ]
        self.outputs = list(
            arguments.outputs
            or [y.name for y in graph.output if y.name not in arguments.state.values()]
        )
        given = {x.name: shapes[x.name] for x in free if x.name not in arguments.state}
        given = {
            name: s
            and tuple(
                1 if isinstance(n, str) and (n in batches or not a) else n for a, n in enumerate(s)
            )
            for name, s in given.items()
        }
        self._require_enough(given)
        self.inputs = [
            Port(name, shape or (), self._dtype(self._declared[name]))
            for name, shape in given.items()
        ]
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

    def with_fixed_lengths(self) -> str:
        sizes = {
            p.name: (None, *(Blank("SIZE") if isinstance(n, str) else n for n in p.shape[1:]))
            for p in self.inputs
            if p.time
        }
        return self.arguments.call(shapes=sizes)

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
        dtype = (
            helper.tensor_dtype_to_np_dtype(code)
            if code in helper.get_all_tensor_dtypes()
            else None
        )
        if dtype is None or (allowed and dtype.name not in allowed):
            raise ValueError(
                f"The input {x.name!r} of {self.arguments.path} holds {dtype or 'no tensor'}, and the "
                f"types are {', '.join(TYPES)}. Export the model in float32."
            )
        return dtype

    def _constant(self, name: str, value: Any) -> np.ndarray:
        dtype, declared = self._dtype(self._declared[name], None), _dimensions(self._declared[name])
        array = np.asarray(value)
        if array.size == 1 and declared is not None and all(isinstance(n, int) for n in declared):
            array = (
                np.broadcast_to(array.reshape(()), declared)
                if np.prod(declared) <= 2**24
                else array
            )
        fits = declared is None or (
            len(declared) == array.ndim
            and all(
                isinstance(a, str) or a == b for a, b in zip(declared, array.shape, strict=True)
            )
        )
        if (
            not fits
            or array.dtype.kind not in "biuf"
            or (dtype.kind in "biu" and (array.astype(dtype) != array).any())
        ):
            raise ValueError(
                f"The constant {name!r} must be {dtype} of the shape {declared}, got {value!r:.80}."
            )
        return array.astype(dtype)

    def _shape(self, x: onnx.ValueInfoProto) -> tuple[Dimension, ...] | None:
        declared, given = _dimensions(x), self.arguments.shapes.get(x.name)
        if given is None:
            return declared
        is_sizes = isinstance(given, Sequence) and all(
            n is None or (isinstance(n, numbers.Integral) and n > 0) for n in given
        )
        if not is_sizes or len(given) != len(given if declared is None else declared):
            raise ValueError(
                f"The shape of {x.name!r} needs a positive size or None for each axis of {declared}, got {given!r}."
            )
        return tuple("" if n is None else int(n) for n in given)

    def _require_enough(self, shapes: Mapping[str, tuple[Dimension, ...] | None]) -> None:
        """Names all that is missing at once, since a state leaves no other input a free axis."""
        faults, more = (
            [],
            {"constants": dict[str, Any](), "shapes": dict[str, Any](), "state": dict[str, Any]()},
        )
        for name, shape in shapes.items():
            if shape == ():
                faults.append(f"{name!r} is a single number")
                more["constants"][name] = self._compared_with(name)
            elif shape and shape[0] != 1 and (partner := self._partner(name, shape, more["state"])):
                faults.append(
                    f"{name!r} has {shape[0]} on its first axis, where a batch should be, and looks like a state"
                )
                more["state"][name] = partner
        is_step = bool(self.arguments.state or more["state"])
        for name, shape in shapes.items():
            if name in more["constants"] or name in more["state"]:
                continue
            free = sum(isinstance(n, str) for n in shape or ())
            if shape is None:
                faults.append(f"{name!r} has no declared shape")
            elif 0 in shape:
                faults.append(f"{name!r} has an axis of size 0")
            elif shape[0] != 1:
                faults.append(f"{name!r} has {shape[0]} on its first axis, where a batch should be")
            elif free > (not is_step):
                faults.append(
                    f"{name!r} has {'a free axis, although the file is one step' if is_step else 'several free axes'}"
                )
            else:
                continue
            sizes = [
                Blank("SIZE") if isinstance(n, str) or not n else n for n in (shape or (1, ""))[1:]
            ]
            more["shapes"][name] = (None, *sizes)
        if faults:
            raise ValueError(
                f"{self.arguments.path} needs more arguments: {'; '.join(faults)}. Use {self.arguments.call(**more)}."
            )

    def _compared_with(self, name: str) -> Any:
        """A value that the file tests this input for."""
        known = {tensor.name: tensor for tensor in self._graph.initializer}
        known |= {
            n.output[0]: a.t
            for n in self._graph.node
            if n.op_type == "Constant"
            for a in n.attribute
            if a.HasField("t")
        }
        tests = [
            x
            for n in self._graph.node
            if n.op_type == "Equal" and name in n.input
            for x in n.input
            if x in known
        ]
        found = numpy_helper.to_array(known[tests[0]]) if tests else np.zeros(0)
        return found.item() if found.size == 1 else Blank("VALUE")

    def _partner(
        self, name: str, shape: Sequence[Dimension], taken: Mapping[str, str]
    ) -> str | None:
        """The output of that shape with the likest name. The first output is no state."""

        def fits(y: onnx.ValueInfoProto) -> bool:
            own = _dimensions(y) or ()
            pairs = zip(own, shape, strict=False)
            return len(own) == len(shape) and all(
                a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs
            )

        free = [
            y.name
            for y in self._graph.output[1:]
            if y.name in self.outputs and y.name not in taken.values() and fits(y)
        ]
        return max(free, key=lambda y: difflib.SequenceMatcher(None, name, y).ratio(), default=None)


def _dimensions(x: onnx.ValueInfoProto) -> tuple[Dimension, ...] | None:
    tensor = x.type.tensor_type
    return (
        tuple(
            d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param
            for d in tensor.shape.dim
        )
        if tensor.HasField("shape")
        else None
    )
