"""The rules for the layers that know the number of each step, and for running sums."""

import keras
import numpy as np

from compressproj.export.lowering.rules import rule_for
from compressproj.layers.positions import Positions, Rotary, Sinusoids
from compressproj.program import operations as op
from compressproj.program.builder import Tensor, Unsupported, concatenated, positions


@rule_for(Positions)
def _positions(_: keras.Layer, x: Tensor) -> Tensor:
    return positions(x)


@rule_for(Sinusoids)
def _sinusoids(layer: Sinusoids, x: Tensor) -> Tensor:
    angles = positions(x, layer.rates)
    return concatenated([angles.map("sin"), angles.map("cos")])


@rule_for(Rotary)
def _rotary(layer: Rotary, x: Tensor) -> Tensor:
    x = x.as_sequence()
    rate, partner, sign = layer.pairing(x.features[-1])

    def waves() -> tuple[Tensor, Tensor]:
        rates, places = np.unique(rate, return_inverse=True)
        angles, for_each_head = positions(x, rates), x.numbered() % len(rate)
        cos, sin = (angles.map(name).gathered(places) for name in ("cos", "sin"))
        return cos.gathered(for_each_head), (sin * sign).gathered(for_each_head)

    key = "rotary", x.builder.clock(x.value), x.features, rate.tobytes(), sign.tobytes()
    cos, sin = x.builder.once(key, waves)
    return x * cos + x.gathered(x.numbered()[..., partner]) * sin


@rule_for("ops.numpy.Cumsum")
def _cumsum(function: keras.Operation, x: Tensor) -> Tensor:
    if function.axis is None or function.axis % x.rank == 0:
        raise Unsupported("this format has no running sum over the batch")
    if function.dtype and "int" in keras.backend.standardize_dtype(function.dtype):
        x = x.map("truncate")
    if function.axis % x.rank > 1:
        return _summed_in_frame(x, x.feature_axis(function.axis % x.rank))
    sequence = x.as_sequence()
    sums = sequence.changed(op.Cumsum(), sequence.features)
    return sums if x.timed else sums.as_row()


def _summed_in_frame(x: Tensor, axis: int) -> Tensor:
    """Each round adds the sums that end twice as far back as those of the round before."""
    numbers = np.moveaxis(x.numbered(), axis, 0)
    for shift in 2 ** np.arange((len(numbers) - 1).bit_length()):
        earlier = np.concatenate([np.full_like(numbers[:shift], -1), numbers[:-shift]])
        x = x + x.gathered(np.moveaxis(earlier, 0, axis))
    return x
