"""Every form of the softmax computes on the compressed weights, and never forms their matrix."""

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import layers

import compressproj as cp
from tests.helpers import normal, op_types
from tests.lingvo.twins import PRUNED, assert_agrees_with_its_twin, instantiate

FORMS = {
    "sharded": {"num_shards": 2, "logits_abs_max": 0.5, "logits_soft_max": 2.0},
    "class-major": {"use_num_classes_major_weight": True},
    "chunked": {"chunk_size": 4, "num_shards": 2},
    "chunked, class-major": {"chunk_size": 4, "use_num_classes_major_weight": True},
    "sampled": {"num_sampled": 5, "num_shards": 2, "random_seed": 3},
}


def tied(form):
    def make(hparams):
        softmax = layers.SimpleFullSoftmax.Params().Set(pruning_hparams_dict=hparams, **FORMS[form])
        sizes = {"input_dim": 8, "num_classes": 12, "scale_sqrt_depth": True}
        return layers.SharedSoftmaxLayer.Params().Set(name="tied", softmax=softmax, **sizes)

    return make


def losses(layer, theta):
    rng = np.random.default_rng(0)
    ids, labels = (tf.constant(rng.integers(12, size=(2, 5)), tf.int32) for _ in range(2))
    x = layer.EmbLookup(theta, ids) + normal(rng, 2, 5, 8)
    return layer.FProp(theta, x, tf.ones([2, 5]), class_ids=labels[..., None]).per_example_xent


@pytest.mark.parametrize(
    "hparams", [PRUNED, {"structure": "LowRank(3)"}], ids=["pruned", "factors"]
)
@pytest.mark.parametrize("form", FORMS)
def test_agrees_with_the_dense_softmax(form, hparams):
    assert_agrees_with_its_twin(tied(form), losses, hparams, "graph")


@pytest.mark.parametrize("form", FORMS)
def test_the_matrix_is_never_formed(form, library, monkeypatch):
    layer = instantiate(tied(form)({"structure": "BlockSparse(0.5)"}))
    monkeypatch.setattr(cp.BlockSparse, "to_dense", None)
    traced = tf.function(lambda: losses(layer, layer.theta), autograph=False)
    assert "CompressprojProduct" in op_types(traced)
