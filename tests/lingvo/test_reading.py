"""A user's own layers read a compressed weight as its matrix, and may share it."""

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import base_layer, layers, py_utils, recurrent

import compressproj as cp
from compressproj import lingvo as cpl
from tests.helpers import assert_close, normal, op_types
from tests.lingvo.twins import (
    INPUT_OUTPUT,
    PRUNED,
    as_dense,
    assert_agrees_with_its_twin,
    graph_mode,
    instantiate,
    option,
)

X = normal(np.random.default_rng(0), 3, 8)
HANDING_OVER = option(1, rank=400, alpha_decrement_value=0.5)
structures = pytest.mark.parametrize(
    "hparams", [PRUNED, INPUT_OUTPUT, HANDING_OVER], ids=["pruned", "factored", "blended"]
)


class Holder(base_layer.BaseLayer):
    @classmethod
    def Params(cls):
        p = super().Params().Set(name="holder")
        p.Define("parts", [], "")
        return p

    def __init__(self, params):
        super().__init__(params)
        if self.params.parts:
            self.CreateChildren("parts", self.params.parts)

    def Tied(self, x, theta):
        return self.parts[0].FProp(theta.parts[0], x) @ tf.transpose(theta.parts[0].w)

    def InALoop(self, x, theta):
        def step(theta, state, _):
            return py_utils.NestedMap(x=tf.tanh(state.x @ theta.parts[0].w)), py_utils.NestedMap()

        state, steps = py_utils.NestedMap(x=x), py_utils.NestedMap(t=tf.zeros([2]))
        return recurrent.Recurrent(theta, state, steps, step)[1].x

    def Replaced(self, x, theta):
        theta = theta.DeepCopy()
        theta.parts[0].w = tf.cos(theta.parts[0].w)
        return self.parts[0].FProp(theta.parts[0], x)

    def FProp(self, theta, x):
        if tf.reduce_sum(x) > 1e6:  # Inside a tf.function, only AutoGraph can run this.
            x = -x
        return self.parts[0].FProp(theta.parts[0], x)


class Residual(layers.FCLayer):
    def FProp(self, theta, x):
        w = theta["w"]
        return super().FProp(theta, x) + x @ (2 * w) + tf.matmul(x, w) * w[0] / w.shape[0]

    def Doubled(self, theta, x):
        return super().FProp(theta.Transform(lambda value: value * 2), x)


def fc(hparams, cls=layers.FCLayer):
    return cls.Params().Set(
        name="fc", input_dim=8, output_dim=8, activation="TANH", pruning_hparams_dict=hparams
    )


def holder(hparams):
    return Holder.Params().Set(parts=[fc(hparams)])


@structures
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("method", ["Tied", "InALoop", "Replaced"])
def test_a_parent_reads_the_matrix(method, mode, hparams):
    def run(layer, theta):
        return getattr(layer, method)(tf.constant(X), theta=theta)

    assert_agrees_with_its_twin(holder, run, hparams, mode)


@structures
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.parametrize("method", ["FProp", "Doubled"])
def test_a_subclass_reads_the_matrix(method, mode, hparams):
    def run(layer, theta):
        return getattr(layer, method)(theta, tf.constant(X))

    assert_agrees_with_its_twin(lambda h: fc(h, Residual), run, hparams, mode)


def test_a_parent_reads_the_matrix_of_our_own_layer(rng):
    ours = cpl.ProjectionLayer.Params().Set(input_dim=8, output_dim=8, structure=cp.Pruned(0.5))
    layer = instantiate(Holder.Params().Set(parts=[ours]))
    kept, w = layer.vars.parts[0].w.numpy() != 0, normal(rng, 8, 8)
    layer.vars.parts[0].w.assign(w)
    assert_close(layer.Tied(X, layer.theta), np.float64(X) @ (w * kept) @ (w * kept).T)


def test_a_layer_that_is_added_later_is_read_as_its_matrix():
    layer, part = instantiate(Holder.Params()), instantiate(fc(INPUT_OUTPUT))
    layer.AddChild("parts", [part])
    w = as_dense(part, part.theta).w.numpy()
    assert_close(layer.Tied(X, layer.theta), np.tanh(np.float64(X) @ w) @ w.T)


def test_the_callers_theta_keeps_the_variables():
    layer = instantiate(holder(PRUNED))
    theta = layer.theta
    layer.Tied(X, theta)
    assert theta.parts[0].w is layer.vars.parts[0].w and theta.IsCompatible(layer.vars)


def test_no_matrix_is_formed_unless_it_is_read_and_autograph_is_silent(library, caplog):
    layer = instantiate(holder(PRUNED))
    ops = op_types(lambda x: layer.FProp(layer.theta, x), tf.constant(X))
    assert "CompressprojProduct" in ops and "SelectV2" not in ops
    assert "AutoGraph" not in caplog.text


def sharing(first, second):
    """Builds them as Lingvo's translation models build the embedding that both halves share."""
    built = []
    for name, hparams in (("encoder", first), ("decoder", second)):
        rules = [(f"{name}/(.*)", "shared/%s")]
        with py_utils.OpportunisticVariableReuseScope(), py_utils.VariableRenameScope(rules):
            built.append(Holder.Params().Set(name=name, parts=[fc(hparams)]).Instantiate())
    return built


@pytest.mark.parametrize(
    "first, second", [(PRUNED, None), (None, PRUNED), (INPUT_OUTPUT, None), (PRUNED, INPUT_OUTPUT)]
)
def test_a_weight_shared_by_name_needs_the_same_compression(first, second):
    message = "decoder.fc shares shared/fc/w/var with encoder.fc, .* same pruning_hparams_dict"
    with graph_mode(), pytest.raises(ValueError, match=message):
        sharing(first, second)


@structures
def test_layers_of_the_same_compression_share_all_variables(hparams):
    with graph_mode():
        encoder, decoder = sharing(hparams, hparams)
    pairs = zip(encoder.vars.Flatten(), decoder.vars.Flatten(), strict=True)
    assert all(one is other for one, other in pairs)


@pytest.mark.parametrize("hparams", [PRUNED, INPUT_OUTPUT], ids=["pruned", "factored"])
def test_a_translation_model_cannot_compress_one_half_of_its_shared_embedding(hparams):
    tied = layers.SharedSoftmaxLayer.Params().Set(name="softmax", input_dim=8, num_classes=16)
    with tf.compat.v1.variable_scope("shared_emb", reuse=tf.compat.v1.AUTO_REUSE):
        tied.Instantiate()
        tied.softmax.pruning_hparams_dict = hparams
        with pytest.raises(ValueError, match="shares shared_emb/softmax/weight_0/var"):
            tied.Instantiate()
