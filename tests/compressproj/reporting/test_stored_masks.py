"""Checkpoints as Lingvo and model_pruning name them. These tests need no Lingvo."""

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.reporting import checkpoint_weights, inventory
from tests.helpers import assert_close, normal


def counts(**own):
    """The weights, dense weights and multiply-adds of a layer with these variables."""
    found = checkpoint_weights.contents({f"layer/{name}/var": v for name, v in own.items()})
    total = inventory.totals(inventory.rows(found))
    return total["parameters"], total["dense_parameters"], total["multiply_adds"]


def test_the_repeats_of_a_lingvo_layer_are_each_read_under_their_own_mask(rng):
    w, words = normal(rng, 2, 2, 3), np.int32([[[0b001], [0b110]], [[0b111], [0b000]]])
    variables = {"a/w/var": w, "a/mask/var": words, "a/mask_layout/var": np.ones((2, 4), np.int32)}
    ((matrices, _),) = checkpoint_weights.contents(variables).values()
    expected = w * [[[1, 0, 0], [0, 1, 1]], [[1, 1, 1], [0, 0, 0]]]
    assert_close(np.array([held.dense() for held in matrices.values()]), expected, 0)


def test_a_mask_of_a_newer_format_is_refused(rng):
    with pytest.raises(ValueError, match="newer format 2; upgrade"):
        counts(w=normal(rng, 2, 3), mask=np.int64([[1], [1]]), mask_layout=np.int64([2, 1, 1, 1]))


def test_what_model_pruning_remembers_is_not_counted(rng):
    own = {name: normal(rng, 4, 4) for name in ("wm", "gradient", "old_weight", "old_old_weight")}
    own |= {name: normal(rng, 2, 2) for name in ("w_proj", "proj_gradient", "proj_old_weight")}
    masks = {"mask": np.eye(4, dtype="f"), "proj_mask": np.eye(2, dtype="f")}
    assert counts(**own, **masks, threshold=np.float32(1), b=normal(rng, 4)) == (10, 24, 6)


def test_a_dense_weight_counts_only_while_it_is_used(rng):
    w, blocks = normal(rng, 4, 8), normal(rng, 2, 2, 4)
    assert counts(w=w, **{"layer/c_matrix_tfvar": blocks}) == (16, 32, 16)
    factors = {"b_matrix_tfvar": normal(rng, 4, 1), "c_matrix_tfvar": normal(rng, 1, 8)}
    assert counts(w=w, alpha=np.float32(0.5), **factors) == (32, 32, 32)
    assert counts(w=w, alpha=np.float32(0), **factors) == (12, 32, 12)


def test_variables_that_have_only_the_names_of_a_structure_are_dense(rng):
    own = {"u": normal(rng, 4, 3), "v": normal(rng, 2, 5), "codebook": normal(rng, 4, 2)}
    own |= {"left": normal(rng, 2, 3, 4), "right": normal(rng, 3, 2), "mask_emb": normal(rng, 4)}
    assert counts(**own) == (64, 64, 60)


def test_slots_and_averages_are_not_counted(rng):
    names = ["", "/Adafactor_1", "/ExponentialMovingAverage", "/grad_accumulator/var"]
    variables = {f"a/w/var{name}": normal(rng, 2, 3) for name in names}
    found = checkpoint_weights.contents(variables | {"Adam/m/a/w/var": normal(rng, 2, 3)})
    assert inventory.totals(inventory.rows(found))["parameters"] == 6


def test_two_optimizers_with_the_same_names_hide_no_structure(rng, tmp_path):
    blocks = tf.Variable(normal(rng, 2, 2, 4), name="a/c_matrix_tfvar/var")
    steps = [tf.Variable(0, name="iter") for _ in range(2)]
    prefix = tf.train.Checkpoint(blocks=blocks, steps=steps).save(str(tmp_path / "c"))
    assert cp.report(prefix).to_dict()["arms"][0]["dense_parameters"] == 4 * 8
