"""A list of ONNX nodes that is being written."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import helper, numpy_helper

Name = str  # The name of a tensor in the graph.
State = dict[str, Name]  # A tensor for each field of `Operation.state`. Empty outside a stream.

FAR = 2**62  # As the end of a slice, it lies beyond any axis.


class Nodes:
    """Call it to add a node. A loop's body shares names and constants with the `outer` nodes."""

    def __init__(self, outer: "Nodes | None" = None) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[tuple, onnx.TensorProto] = outer.constants if outer else {}
        self._numbers: itertools.count[int] = outer._numbers if outer else itertools.count()

    def __call__(self, kind: str, *inputs: Name | ArrayLike, **attributes: Any) -> Name:
        """Adds a node of one output. An input that is no name becomes a constant."""
        return self.several(1, kind, *inputs, **attributes)[0]

    def several(
        self, count: int, kind: str, *inputs: Name | ArrayLike, **attributes: Any
    ) -> list[Name]:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        outputs = [self.new_name(kind) for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, outputs, outputs[0], **attributes))
        return outputs

    def new_name(self, stem: str) -> Name:
        return f"{stem}_{next(self._numbers)}"

    def constant(self, values: ArrayLike) -> Name:
        """Whole numbers become int64, and all others float32. Equal constants are written once."""
        array = np.asarray(values)
        array = array.astype(np.int64 if array.dtype.kind in "iu" else np.float32)
        key = array.dtype, array.shape, array.tobytes()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, self.new_name("constant"))
        return self.constants[key].name

    def rows(self, x: Name, *features: int) -> Name:
        """`x` with the same batch and steps, and these axes after them."""
        return self("Reshape", x, [0, 0, *features])

    def part(self, x: Name, begin: int, end: int, axis: int = -1, stride: int = 1) -> Name:
        return self("Slice", x, [begin], [end], [axis], [stride])

    def size(self, x: Name, axis: int) -> Name:
        """The size of that axis, as a vector of one entry."""
        return self("Shape", x, start=axis, end=axis + 1)

    def joined(self, parts: Sequence[Name | ArrayLike], axis: int) -> Name:
        return self("Concat", *parts, axis=axis)

    def floats(self, x: Name) -> Name:
        return self("Cast", x, to=onnx.TensorProto.FLOAT)

    def doubles(self, x: Name | ArrayLike) -> Name:
        return self("Cast", x, to=onnx.TensorProto.DOUBLE)

    def integers(self, x: Name) -> Name:
        return self("Cast", x, to=onnx.TensorProto.INT64)

    def flags(self, x: Name) -> Name:
        return self("Cast", x, to=onnx.TensorProto.BOOL)

    def zeros(self, batch_like: Name, width: int) -> Name:
        """A row of zeros for each example."""
        return self("ConstantOfShape", self.joined([self.size(batch_like, 0), [1, width]], 0))

    def column(self, count: Name) -> Name:
        """The whole numbers from 0, as `[count, 1]`."""
        return self("Unsqueeze", self("Range", 0, self("Squeeze", count), 1), [1])

    def zeros_unless(self, faults: Name, message: str) -> Name:
        """A whole 0 for each of the `faults`. If one is true, the run fails with the message."""
        zeros = self("Gather", [0], self.integers(faults))
        self.nodes[-1].name = self.new_name(f"{message}: check")
        return zeros


def described(names: Sequence[Name]) -> list[onnx.ValueInfoProto]:
    """The inputs or outputs of a loop's body."""
    return [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names]
