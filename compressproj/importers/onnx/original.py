"""The user's own ONNX file, called as the model made from it. This needs no package `onnx`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras.layers import Layer

Arrays = list[np.ndarray]

_ATTRIBUTE = "_onnx_original"


@dataclasses.dataclass(frozen=True, eq=False)
class Original:
    """`state` has the output that each state's input gets back, and `zeros` its first value."""

    name: str
    content: bytes
    inputs: dict[str, np.dtype]
    outputs: list[str]
    constants: dict[str, np.ndarray]
    state: dict[str, str]
    zeros: dict[str, np.ndarray]
    squeezed: set[str]  # These outputs have no batch in the file.

    def attach(self, model: Layer) -> None:
        """Copies of the model keep the file. A saved one does not."""
        vars(model)[_ATTRIBUTE] = self

    @staticmethod
    def of(model: Layer) -> "Original | None":
        return vars(model).get(_ATTRIBUTE)

    def feed(self, arrays: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
        """For the first call on those inputs, which are as the file takes them."""
        pairs = zip(self.inputs.items(), arrays, strict=True)
        return (
            {name: np.ascontiguousarray(x, dtype) for (name, dtype), x in pairs}
            | self.constants
            | self.zeros
        )

    def example(
        self,
        session: Any,
        arrays: Sequence[np.ndarray],
        names: Sequence[str],
        carried: dict[str, np.ndarray],
    ) -> Arrays:
        """Those outputs for a batch of one example. The steps of a state go on a new first axis.

        `carried` is the state, which this changes. It is empty at the start of a sequence.
        """
        if not self.state:
            return session.run(names, self.feed(arrays))
        frames = []
        for step in range(arrays[0].shape[1]):
            made = session.run(
                [*names, *self.state.values()], self.feed([x[:, step] for x in arrays]) | carried
            )
            carried.update(zip(self.state, made[len(names) :], strict=True))
            frames.append(made[: len(names)])
        return list(map(np.stack, zip(*frames, strict=True)))

    def batch(
        self, session: Any, arrays: Sequence[np.ndarray], carried: list[dict[str, np.ndarray]]
    ) -> Arrays:
        """The outputs as the model has them. `carried` has a state for each example."""
        examples = [
            self.example(session, [x[i : i + 1] for x in arrays], self.outputs, own)
            for i, own in enumerate(carried)
        ]
        stacked, batch = map(np.stack, zip(*examples, strict=True)), 2 if self.state else 1
        pairs = zip(self.outputs, stacked, strict=True)
        return [y if name in self.squeezed else y.squeeze(batch) for name, y in pairs]
