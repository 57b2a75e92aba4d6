"""The default frequency follows the length of a ramp."""

import keras
import numpy as np
import pytest

import compressproj as cp
from tests.helpers import sparsity


def cubic(step, begin=0):
    return 0.8 * (1 - (1 - np.clip((step - begin) / 90, 0, 1)) ** 3)


@pytest.mark.parametrize(
    ("schedule", "begin"),
    [
        (cp.Polynomial(0.8, end_step=90), 0),
        (cp.Polynomial(0.8, begin_step=20_000, end_step=20_090), 20_000),
        (cp.Window(cp.Polynomial(0.8, begin_step=20_000, end_step=20_090)), 20_000),
        (cp.Window(cubic), 0),
    ],
    ids=repr,
)
def test_masks_follow_a_short_ramp_at_every_step(schedule, begin):
    layer = cp.ProjectionLayer(50, cp.Pruned(schedule), input_dim=20)
    for step in range(begin + 1, begin + 100, 11):
        cp.update(layer, step)
        assert sparsity(layer.to_dense()) == round(1000 * cubic(step, begin)) / 1000


@pytest.mark.parametrize(
    ("steps", "of_masks", "of_swaps"), [(1, 1, 1), (90, 1, 9), (1000, 20, 100), (5000, 100, 100)]
)
def test_the_default_frequency_grows_with_the_ramp_up_to_100(steps, of_masks, of_swaps):
    long = cp.Polynomial(0.5, end_step=10**6)
    assert cp.Polynomial(0.5, begin_step=7, end_step=7 + steps).frequency == of_masks
    assert cp.Window(long, end_step=steps).frequency == of_masks
    assert cp.RigL(end_step=steps).frequency == cp.SET(end_step=steps).frequency == of_swaps
    assert long.frequency == cp.Window(long).frequency == 100


def test_regrowth_moves_the_mask_of_a_short_run():
    layer = cp.ProjectionLayer(20, cp.Pruned(0.5, regrow=cp.SET(end_step=40)), input_dim=20)
    moved = []
    for step in range(1, 10):
        before = layer.theta["kernel/mask"].numpy()
        cp.update(layer, step, optimizer=keras.optimizers.SGD())
        moved += [step] * bool(np.any(before != layer.theta["kernel/mask"].numpy()))
    assert moved == [4, 8]


@pytest.mark.parametrize("options", [{}, {"decrement": 0.07}, {"frequency": 3}], ids=repr)
@pytest.mark.parametrize("steps", [30, 90, 250, 999, 5000])
def test_a_hand_over_ends_by_its_end_step_in_small_falls(steps, options):
    hand_over = cp.HandOver(begin_step=5, end_step=5 + steps, **options)
    alphas = [hand_over(step) for step in range(steps + 6)]
    assert (alphas[4], alphas[-1]) == (1, 0) and -np.diff(alphas).min() < 0.1


def test_an_endless_hand_over_takes_a_thousand_steps():
    assert cp.HandOver() == cp.HandOver(frequency=10, decrement=0.01)
