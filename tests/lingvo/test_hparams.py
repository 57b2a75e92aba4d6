"""Every hparam that the installed model_pruning defines is read as there, or is refused."""

import ast
import importlib.util
import warnings
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.structures import hparams
from tests.helpers import normal


def defined():
    """Each name and its defaults. Some of these modules cannot be imported, so all are parsed."""
    found = {}
    for package in "model_pruning", "graph_compression":
        folder = Path(importlib.util.find_spec(package).submodule_search_locations[0])
        for file in (f for f in folder.rglob("*.py") if not f.name.endswith("_test.py")):
            with warnings.catch_warnings(action="ignore"):
                nodes = ast.walk(ast.parse(file.read_text("utf-8")))
            for call in (
                n for n in nodes if getattr(getattr(n, "func", n), "attr", "") == "HParams"
            ):
                for keyword in getattr(call, "keywords", ()):
                    found.setdefault(keyword.arg, []).append(ast.literal_eval(keyword.value))
    return found


def test_all_their_names_and_defaults_are_accepted():
    names = defined()
    assert len(names) > 40
    with warnings.catch_warnings(action="ignore"):
        for name, defaults in names.items():
            for default in defaults:
                assert isinstance(cp.from_hparams({name: default}), cp.Pruned)


@pytest.mark.parametrize("name", hparams._REFUSED)
def test_what_is_not_supported_is_refused_with_a_remedy(name):
    default, remedy = hparams._REFUSED[name]
    other = (
        ["w:0.5"] if default == [] else not default if isinstance(default, bool) else default + 1
    )
    with pytest.raises(ValueError, match=f"{name}=.* is not supported; {remedy[:12]}"):
        cp.from_hparams({name: other})


@pytest.mark.parametrize("pooling", ["AVG", "MAX"])
@pytest.mark.parametrize(
    "settings",
    [
        {"block_height": 2, "block_width": 4},
        {"block_height": -1, "block_width": 1},
        {"block_dims_map": ["w:2x-1"], "weight_sparsity_map": ["w:2.5e-1"]},
        {"block_height": 2, "block_width": 4, "prune_option": "first_order_gradient"},
        {"block_height": 4, "block_width": 2, "prune_option": "second_order_gradient"},
    ],
)
def test_masks_are_those_of_model_pruning(settings, pooling, rng):
    from model_pruning.python import pruning

    settings = settings | {"block_pooling_function": pooling, "sparsity_function_exponent": 2.0}
    w, movement = normal(rng, 16, 24), np.abs(normal(rng, 16, 24)) ** 3
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        spec = pruning.get_pruning_hparams().override_from_dict(settings)
        theirs = pruning.Pruning(spec, global_step=tf.constant(100))
        gradients = tf.constant(movement) if "prune_option" in settings else None
        expected = session.run(
            theirs._maybe_update_block_mask(tf.constant(w, name="w"), None, gradients)[1]
        )
    structure, shape = cp.from_hparams(settings, "w"), cp.Shape(16, 24)
    theta = structure.from_dense(w, shape) | {"movement": movement, "step": np.int32(100)}
    theta |= structure.update(theta, 100, shape)
    np.testing.assert_array_equal(structure.unpruned(theta, shape), expected != 0)
