"""Graphs that a release has written with native ops run in every later one, on any processor."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import assert_close

pytestmark = pytest.mark.parametrize(
    "folder", sorted(Path(__file__).parent.glob("graphs-*")), ids=lambda folder: folder.name
)


def opened(folder):
    stored = np.load(folder / "values.npz")
    given = [tf.constant(stored[name]) for name in ("x", "w")]
    return tf.saved_model.load(str(folder / "saved_model")), given, stored


def test_a_saved_model_gives_the_same_losses_and_gradients(library, folder):
    model, given, stored = opened(folder)
    assert_close(model.losses(*given), stored["losses"])
    assert_close(model.gradients(*given), [stored["dx"], stored["dw"]])


def test_a_saved_model_can_be_differentiated_anew(library, folder):
    model, given, stored = opened(folder)
    with tf.GradientTape() as tape:
        tape.watch(given)
        losses = model.losses(*given)
    assert_close(tape.gradient(losses, given), [stored["dx"], stored["dw"]])


def test_a_graph_runs_whatever_processor_it_was_traced_on(library, folder):
    definition = tf.compat.v1.GraphDef.FromString((folder / "graph.pb").read_bytes())
    assert "CompressprojLoop" in {node.op for node in definition.node}
    for node in definition.node:
        if "isa" in node.attr:
            node.attr["isa"].i = 99
    stored = np.load(folder / "values.npz")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.import_graph_def(definition, name="")
        assert_close(session.run("losses:0", {"x:0": stored["x"]}), stored["losses"])
