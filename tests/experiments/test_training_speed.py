"""The script that reproduces the README's figures times a whole training step."""

import numpy as np

from experiments.examples import training_speed


def test_its_step_gives_the_gradients_of_the_input_and_of_every_weight(monkeypatch):
    monkeypatch.setattr(training_speed, "UNITS", 32)
    dx, *dweights = training_speed.our_step("Dense()")()
    assert dx.shape == (32, 35, 32) and len(dweights) == 3
    assert all(np.any(gradient) for gradient in (dx, *dweights))
