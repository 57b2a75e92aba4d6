"""Compares a compressed Lingvo layer with its twin: the stock layer, holding the dense matrix."""

import contextlib
import os
import sys
from unittest import mock

import numpy as np
import tensorflow as tf
from lingvo.core import batch_major_attention, py_utils

from compressproj.lingvo import slots
from tests.helpers import ROOT, assert_close, normal

# On an older system, Lingvo's ops need the loader that this script starts Python through.
PYTHON = ROOT / ".ci/lingvo-python" if os.environ.get("LINGVO_ENV") else sys.executable


def option(number, **more):
    return {"prune_option": "compression", "compression_option": number} | more


PRUNED = {"initial_sparsity": 0.5, "target_sparsity": 0.75}
INPUT_OUTPUT = option(
    9,
    input_block_size=4,
    input_compression_factor=2,
    compress_output=True,
    output_block_size=4,
    output_compression_factor=2,
)


def instantiate(params):
    with py_utils.VariableStore({}), tf.compat.v1.variable_scope(f"v{np.random.randint(2**31)}"):
        return params.Instantiate()


@contextlib.contextmanager
def graph_mode():
    with (
        mock.patch.object(py_utils, "IsEagerMode", lambda: False),
        tf.Graph().as_default(),
        py_utils.VariableStore({}),
        tf.compat.v1.Session() as session,
    ):
        yield session


def as_dense(layer, theta):
    """The theta of the plain twin."""
    dense = tf.__internal__.nest.map_structure_up_to(
        layer.children,
        as_dense,
        layer.children,
        py_utils.NestedMap({name: theta[name] for name in layer.children}),
        check_types=False,
    )
    own = {n: theta[n] for n in theta if n not in layer.children and not n.endswith("_layout")}
    for name, slot in slots.slots(layer).items():
        stored = {key: own.pop(n) for key, n in slot.names.items()}
        repeats = [
            slot.structure.to_dense({k: v[i] if i else v for k, v in stored.items()}, slot.shape)
            for i in np.ndindex(slot.stack)
        ]
        p, sizes = layer.params, repeats[0].shape
        if isinstance(layer, batch_major_attention.MultiHeadedProjectionLayer):
            sizes = [p.input_dim, p.num_heads, p.dim_per_head]
            repeats = tf.linalg.matrix_transpose(repeats) if p.is_output_projection else repeats
        dense[name] = tf.reshape(repeats, [*slot.stack, *sizes])
    dense.update(own)
    return dense


def assert_agrees_with_its_twin(make, run, hparams, mode):
    """In outputs and gradients. Noise on every trainable variable puts junk under the masks."""
    rng = np.random.default_rng(0)
    with graph_mode() if mode == "graph" else contextlib.nullcontext() as session:
        py_utils.GetOrCreateGlobalStepVar()
        layer, twin = instantiate(make(hparams)), instantiate(make(None))
        assert any(map(slots.slots, slots.descendants(layer)))
        weights = list({v.ref(): v for v in layer.vars.Flatten() if v.trainable}.values())
        # A softmax ignores the bias of the keys, whose gradient is thus rounding error alone.
        weights = [weight for weight in weights if "/key/b/" not in weight.name]

        def results(function):
            if session:
                y = function()
                return y, tf.gradients(y, weights, tf.sin(y), unconnected_gradients="zero")
            with tf.GradientTape() as tape:
                y = function()
            return y, tape.gradient(y, weights, tf.sin(y), unconnected_gradients="zero")

        if session:
            session.run(tf.compat.v1.global_variables_initializer())
        noise = [weight.assign_add(normal(rng, *weight.shape) / 4) for weight in weights]
        # Halfway through a hand-over, the variable `w` differs from the matrix.
        halfway = [v.assign(0.5) for v in layer.vars.Flatten() if "/alpha/" in v.name]
        if session:
            session.run([noise, halfway])
        both = tf.nest.map_structure(
            tf.convert_to_tensor,
            [
                results(lambda: run(layer, layer.theta)),
                results(lambda: run(twin, as_dense(layer, layer.theta))),
            ],
        )
        given, expected = session.run(both) if session else both
    assert any(np.any(gradient) for gradient in expected[1])
    assert_close(given, expected, 1e-4)
