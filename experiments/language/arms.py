"""The models that a run compares."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

import compressproj as cp
import recurrent as rc

from .settings import Settings

_SPARSITY = 0.9


class Arm(NamedTuple):
    name: str
    structure: cp.Structure
    hidden: int

    def model(self, vocabulary: int) -> keras.Model:
        """From character indices to logits. The structure is that of the LSTM's matrices."""
        layers = [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(vocabulary, self.hidden, _unit_normal(), name="embedding"),
            rc.LSTM(self.hidden, self.structure, return_sequences=True, name="lstm"),
            cp.ProjectionLayer(vocabulary, name="softmax"),
        ]
        return keras.Sequential(layers, name="language_model")


def choose(texts: Sequence[str], settings: Settings, vocabulary: int) -> list[Arm]:
    """The dense baseline, then the structures in `texts` or else the default arms."""
    arms = [Arm("dense", cp.Dense(), settings.hidden)]
    given = [structure for structure in map(cp.parse, texts) if structure != cp.Dense()]
    if repeated := next((s for s in given if given.count(s) > 1), None):
        raise ValueError(f"--arm {repeated} is given twice; remove one.")
    arms += [Arm(repr(structure), structure, settings.hidden) for structure in given]
    if not texts:
        arms += _defaults(settings, vocabulary)
    for arm in arms:
        try:
            rc.LSTMCell(arm.hidden, arm.hidden, arm.structure)
        except ValueError as error:
            raise ValueError(f"--hidden {arm.hidden} does not fit an arm: {error}") from None
    return arms


def _defaults(settings: Settings, vocabulary: int) -> list[Arm]:
    steps, hidden = settings.steps, settings.hidden
    schedule = cp.Polynomial(
        _SPARSITY, begin_step=steps // 10, end_step=steps * 6 // 10, frequency=max(steps // 60, 1)
    )

    def weights(units: int, density: float = 1.0) -> float:
        return 8 * units * units * density + (2 * vocabulary + 4) * units

    pruned = weights(hidden, 1 - _SPARSITY)
    narrow = min(range(1, hidden + 1), key=lambda units: abs(weights(units) - pruned))
    sides = cp.InputOutput(input_block=8, input_factor=2, output_block=8, output_factor=4)
    return [
        Arm("block-diagonal", cp.BlockDiagonal(8), hidden),
        Arm("input/output", sides, hidden),
        Arm("pruned 1×1", cp.Pruned(schedule), hidden),
        Arm("pruned 1×16", cp.Pruned(schedule, block=(1, 16)), hidden),
        Arm(f"narrow dense ({narrow})", cp.Dense(), narrow),
    ]


def _unit_normal() -> keras.Initializer:
    return keras.initializers.RandomNormal(stddev=1.0)
