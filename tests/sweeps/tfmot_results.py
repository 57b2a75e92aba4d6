"""A model's results as arrays, which can go from the process with tfmot to one without."""

import importlib

import numpy as np
import tensorflow as tf


def call_with_tfmot(name, *arguments):
    """Runs in the other process, which alone imports that module."""
    return getattr(importlib.import_module("tests.sweeps.tfmot_compare"), name)(*arguments)


def results(model, batch, training=False):
    """The parts of each output, and then its mask or None."""
    own = tf.nest.map_structure(tf.identity, batch)  # A model may hang masks on its inputs.
    arrays = []
    for y in tf.nest.flatten(model(own, training=training)):
        parts = [*tf.nest.flatten(y, expand_composites=True), getattr(y, "_keras_mask", None)]
        arrays += [None if part is None else np.asarray(part) for part in parts]
    return arrays


def assert_same(found, expected, tolerance):
    kinds = [[a if a is None else (a.dtype, a.shape) for a in each] for each in (found, expected)]
    assert kinds[0] == kinds[1], f"{kinds[0]}, but in tf_keras {kinds[1]}"
    for ours, theirs in zip(found, expected, strict=True):
        if theirs is None or theirs.dtype.kind != "f":
            np.testing.assert_array_equal(ours, theirs)
            continue
        assert np.isfinite(theirs).all()
        limit = tolerance * max(np.abs(theirs).max(initial=0), 1e-3)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=limit)
