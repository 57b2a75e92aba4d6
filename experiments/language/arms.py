"""The models that a run compares."""

from collections.abc import Sequence
from typing import NamedTuple

import keras

import compressproj as cp
import recurrent as rc
from compressproj.layers import counterparts, initial
from compressproj.models import plans, tree
from compressproj.parsing import parse_plan

from .settings import Settings

_SPARSITY = 0.9


class Arm(NamedTuple):
    name: str
    structure: cp.Structure | dict[str, cp.Structure]
    hidden: int

    def model(self, vocabulary: int) -> keras.Model:
        """From character indices to logits. One structure is that of the LSTM's matrices."""
        by_name = isinstance(self.structure, dict)
        layers = [
            keras.Input((None,), dtype="int32"),
            keras.layers.Embedding(vocabulary, self.hidden, _unit_normal(), name="embedding"),
            rc.LSTM(
                self.hidden,
                cp.Dense() if by_name else self.structure,
                return_sequences=True,
                name="lstm",
            ),
            cp.ProjectionLayer(vocabulary, name="softmax"),
        ]
        model = keras.Sequential(layers, name="language_model")
        return _planned(model, self.structure) if isinstance(self.structure, dict) else model


def _planned(model: keras.Model, plan: dict[str, cp.Structure]) -> keras.Model:
    """The same model, with each matrix that a glob names newly drawn in its structure."""
    chosen, layers = plans.resolve(model, plan), [keras.Input((None,), dtype="int32")]
    for layer in model.layers:
        own = {n: chosen.get(f"{layer.name}/{n}", cp.Dense()) for n in tree.matrices(layer)}
        if kind := counterparts.find(layer):
            layers.append(kind.like(layer, own))
        else:
            layers.append(type(layer).from_config(layer.get_config() | {"structure": own}))
    return keras.Sequential(layers, name=model.name)


def choose(texts: Sequence[str], settings: Settings, vocabulary: int) -> list[Arm]:
    """The dense baseline, then the structures in `texts` or else the default arms."""
    arms = [Arm("dense", cp.Dense(), settings.hidden)]
    given = [structure for structure in map(parse_plan, texts) if structure != cp.Dense()]
    if repeated := next((s for s in given if given.count(s) > 1), None):
        raise ValueError(f"--arm {repeated} is given twice; remove one.")
    arms += [Arm(repr(structure), structure, settings.hidden) for structure in given]
    if not texts:
        arms += _defaults(settings, vocabulary)
    for arm in arms:
        try:
            with initial.skipped():
                arm.model(vocabulary)
        except ValueError as error:
            raise ValueError(
                f"An arm does not fit the model (--hidden {arm.hidden}): {error}"
            ) from None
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
