"""Calibration and narrowing follow attention, and the gated units of feed-forward layers."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.converting.calibration.twin import Twin
from compressproj.layers.attention import Attend
from compressproj.models import tree
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:", "ignore:Layer .* with a mask")
STEPS, WIDTH = 6, 8


def of(function):
    """A model of `function`, whose last layer is called "out"."""
    x = keras.Input((STEPS, WIDTH))
    return keras.Model(x, function(x))


def multi_head(heads=4, **options):
    return layers.MultiHeadAttention(heads, 3, name="attention", **options)


def grouped(heads, key_heads, **options):
    return layers.GroupQueryAttention(3, heads, key_heads, name="attention", **options)


def out(x):
    return layers.Dense(WIDTH, name="out")(x)


def in_heads(x, heads=4):
    return layers.Reshape((-1, heads, 4))(layers.Dense(4 * heads)(x))


def merged(x):
    return out(layers.Reshape((-1, 16))(x))


def fused(x):
    parts = ops.split(layers.Dense(48)(x), 3, -1)
    q, k, v = (ops.reshape(part, (-1, STEPS, 4, 4)) for part in parts)
    return out(ops.reshape(ops.dot_product_attention(q, k, v, is_causal=True), (-1, STEPS, 16)))


def by_products(x):
    q, k, v = (ops.transpose(in_heads(x), (0, 2, 1, 3)) for _ in range(3))
    shares = ops.softmax(layers.RMSNormalization()(q) @ ops.swapaxes(k, 2, 3) / 2)
    return merged(ops.transpose(shares @ v, (0, 2, 1, 3)))


def repeated_keys(x):
    k, v = (ops.repeat(in_heads(x, 2), 2, axis=2) for _ in range(2))
    return merged(ops.dot_product_attention(in_heads(x), k, v))


def attended(x):
    q, k = (cp.Rotary()(in_heads(x, heads)) for heads in (4, 2))
    attend = Attend(before=3, after=0, distances=4, relative_keys=True, relative_bias=True)
    return merged(attend(q, k, in_heads(x, 2)))


def by_einsum(x):
    q, k, v = (layers.EinsumDense("btd,dnh->btnh", (None, 4, 4), None, "nh")(x) for _ in range(3))
    mixed = ops.dot_product_attention(q, k, v)
    return layers.EinsumDense("btnh,nhd->btd", (None, WIDTH), None, "d", name="out")(mixed)


def swiglu(x):
    return out(layers.Dense(16, "silu")(x) * layers.Dense(16)(x))


def split_glu(x):
    a, b = ops.split(layers.Dense(32)(x), 2, -1)
    return out(a * ops.gelu(b))


def sliced_glu(x):
    both = layers.Dense(32)(x)
    return out(both[..., :16] * ops.sigmoid(both[:, :, 16:]))


def convolution_module(x):
    x = layers.DepthwiseConv1D(3, padding="same")(ops.glu(layers.Conv1D(32, 1)(x)))
    return out(ops.silu(layers.BatchNormalization()(x)))


class Block(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.attention = multi_head()

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=True)


class Pooling(Block):
    def build(self, input_shape):
        self.queries = self.add_weight((1, 2, WIDTH))

    def call(self, x):
        return self.attention(ops.tile(self.queries, (ops.shape(x)[0], 1, 1)), x)


CUSTOM = {"Block": Block, "Pooling": Pooling}
MODELS = {
    "multi_head": lambda: of(lambda x: multi_head(value_dim=2, use_gate=True)(x, x)),
    "fused": lambda: of(fused),
    "split_glu": lambda: of(split_glu),
    "cross": lambda: of(lambda x: multi_head(output_shape=(2, 3))(x[:, :2], x, x[..., :5])),
    "windowed": lambda: of(lambda x: multi_head(sliding_window=2, use_bias=False)(x, x)),
    "shared": lambda: of(lambda x: (layer := multi_head())(layer(x, x), x)),
    "grouped": lambda: of(lambda x: grouped(8, 4, use_gate=True)(x, x)),
    "one_key_head": lambda: of(lambda x: grouped(4, 1)(x, x)),
    "subclassed": Block,
    "learned_queries": Pooling,
    **{
        function.__name__: lambda function=function: of(function)
        for function in (by_products, repeated_keys, attended, by_einsum)
        + (swiglu, sliced_glu, convolution_module)
    },
}
QUICK = ("multi_head", "fused")
NAMES = [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in MODELS]


def built(name, rng):
    model, x = MODELS[name](), normal(rng, 64, STEPS, WIDTH)
    model(x)
    for weight in model.trainable_weights:
        weight.assign_add(0.1 * normal(rng, *weight.shape))
    return model, x


def last_layer(model):
    return next(lr for _, lr in tree.walk(model) if lr.name in ("out", "attention_output"))


def silence(model, quarters=(0, 1)):
    """Sets those quarters of the last matrix's rows to zero, and returns the other rows."""
    kernel = last_layer(model).kernel
    rows = kernel.numpy().reshape(4, -1)
    rows[list(quarters)] = 0
    kernel.assign(rows.reshape(kernel.shape))
    return np.delete(rows, quarters, 0).ravel()


@pytest.mark.medium
@pytest.mark.parametrize("name", NAMES)
def test_heads_and_gated_units_that_nothing_reads_go_at_no_loss(name, rng, tmp_path):
    model, x = built(name, rng)
    left = silence(model, (0, 1) if name in ("repeated_keys", "attended") else (0, 2))
    for sample in (x,) if name in (*QUICK, "subclassed", "learned_queries") else (None, x):
        small = cp.narrow(model, 0.5, sample=sample)
        assert_close(small(x), model(x), 1e-4)
        assert_close(np.ravel(last_layer(small).kernel), left, 1e-3)
    pairs = zip(tree.walk(model), tree.walk(small), strict=True)
    assert all(type(old).__name__ == type(new).__name__ for (_, old), (_, new) in pairs)
    cp.save(small, tmp_path / "small.keras")
    assert_close(cp.load(tmp_path / "small.keras", CUSTOM)(x), small(x))


def test_a_share_counts_whole_heads_and_a_stock_layer_stays_stock():
    model = of(lambda x: multi_head(40)(x, x))
    layer = cp.narrow(model, {"attention": 0.1}, multiple=16).get_layer("attention")
    assert type(layer) is layers.MultiHeadAttention
    assert (layer.num_heads, layer.key_dim) == (36, 3)


def test_the_refit_lets_a_head_stand_in_for_its_twin(rng):
    model, x = of(lambda x: multi_head(2)(x, x)), normal(rng, 200, STEPS, WIDTH)
    layer = model.get_layer("attention")
    for part in layer.query_dense, layer.key_dense, layer.value_dense:
        part.kernel.assign(np.tile(normal(rng, WIDTH, 1, 3), (1, 2, 1)))
    assert_close(cp.narrow(model, 0.5, sample=x)(x), model(x), 2e-3)
    assert np.abs(cp.narrow(model, 0.5)(x) - model(x)).max() > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi_head", "grouped", "subclassed"])
def test_compressed_attention_loses_heads_and_stays_compressed(name, rng, tmp_path):
    model, x = built(name, rng)
    silence(model)
    model = cp.compress(model, cp.Pruned(0.5))
    small = cp.narrow(model, 0.5, sample=x)
    cp.save(small, tmp_path / "small.keras")
    for each in small, cp.load(tmp_path / "small.keras", CUSTOM):
        assert_close(each(x), model(x), 1e-4)
        parts = {lr.name: lr for _, lr in tree.walk(each) if tree.matrices(lr)}
        assert isinstance(parts["key"].structure, cp.BlockSparse)
        assert parts["key"].output_sizes == (2, 3)


@pytest.mark.medium
def test_the_group_lasso_takes_a_head_as_one_unit(rng):
    model, x = built("multi_head", rng)
    heads = last_layer(model).kernel.numpy().reshape(4, -1)
    assert_close(cp.group_lasso(model)(), np.linalg.norm(heads, axis=1).sum())
    model.compile(keras.optimizers.SGD(0.0), "mse", run_eagerly=True)
    emptying = cp.NarrowingCallback(cp.OneShot(0.25, 0))
    model.fit(x, model(x), batch_size=len(x), callbacks=[emptying], verbose=0)
    heads[np.linalg.norm(heads, axis=1).argmin()] = 0
    assert_close(last_layer(model).kernel.numpy().reshape(4, -1), heads)


class Biased(layers.MultiHeadAttention):
    pass


class InHeads(keras.Layer):
    def call(self, x):
        return ops.reshape(x, (-1, STEPS, 4, 4))


class Untraced(keras.Layer):
    def call(self, x):
        return tf.sin(x)


def named(x, units=16):
    return layers.Dense(units, name="attention")(x)


def heads_of(x):
    return layers.Reshape((-1, 4, 4))(named(x))


@pytest.mark.parametrize(
    "attend, reason",
    [
        (lambda x: multi_head(1)(x, x), "only one head"),
        (lambda x: multi_head()(x, x, return_attention_scores=True)[0], "returns the scores"),
        (lambda x: multi_head()(x, x, attention_mask=np.ones((1, 4, 6, 6), bool)), "mask has"),
        (lambda x: Biased(4, 3, name="attention")(x, x), "cannot resize"),
        (lambda x: merged(InHeads()(named(x))), "Reshape in in_heads"),
        (lambda x: merged(heads_of(x) * np.float32([[1], [2], [3], [4]])), "Multiply"),
        (lambda x: merged(ops.softmax(heads_of(x), 2)), "Softmax"),
        (lambda x: ops.mean(heads_of(x), 2), "Mean"),
        (lambda x: ops.split(named(x), [6], -1)[0], "Split"),
        (lambda x: Untraced()(named(x)), "cannot be traced, at .*test_attention.py"),
    ],
)
def test_what_must_keep_its_heads_is_named_and_the_rest_is_narrowed(attend, reason):
    model = of(lambda x: layers.Dense(2)(layers.Dense(8, name="free")(attend(x))))
    with pytest.warns(UserWarning, match="narrow") as seen:
        small = cp.narrow(model, 0.5)
    assert re.search(f"- attention\\S* keeps its width: .*{reason}", str(seen[0].message))
    assert small.get_layer("free").units == 4
    assert_close(*(each.get_layer("attention").get_weights() for each in (small, model)), 0)


REAL = np.arange(STEPS) < np.array([6, 2, 4, 1, 5])[:, None]


@pytest.mark.parametrize("kind", [multi_head, lambda **options: grouped(4, 2, **options)])
def test_the_projections_of_cross_attention_see_no_padding(kind, rng):
    given = [keras.Input((STEPS, WIDTH)) for _ in range(2)]
    model = keras.Model(given, kind(use_gate=True)(*(layers.Masking()(x) for x in given)))
    reals = REAL, REAL[::-1]
    queries, keys = (normal(rng, 5, STEPS, WIDTH) * real[..., None] for real in reals)
    twin = Twin(model)
    seen = twin.inputs([tf.constant(queries), tf.constant(keys)], twin.places)
    for name in "query", "gate":
        assert_close(seen[f"attention/{name}/kernel"], queries[reals[0]])
    for name in "key", "value":
        assert_close(seen[f"attention/{name}/kernel"], keys[reals[1]])
    heads = seen["attention/attention_output/kernel"]
    kernel = last_layer(model).kernel.numpy().reshape(-1, WIDTH)
    assert_close(heads @ kernel, model([queries, keys])[reals[0]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "attend",
    [
        lambda x, real: multi_head()(x, x, attention_mask=real[:, None]),
        lambda x, real: layers.Reshape((-1, 8))(Attend()(*[in_heads(x, 2)] * 3, key_mask=real)),
    ],
)
def test_the_steps_that_attention_masks_have_no_bearing_on_any_fit(attend, rng):
    x, real = keras.Input((STEPS, WIDTH)), keras.Input((STEPS,), dtype="bool")
    model = keras.Model([x, real], out(x + attend(x, real)))
    clean = normal(rng, 5, STEPS, WIDTH)
    fits = [
        cp.compress(model, cp.LowRank(3), sample=[np.where(REAL[..., None], clean, pad), REAL])
        for pad in np.float32([0, 9])
    ]
    assert_close(*(fit([clean, REAL]) for fit in fits), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["multi_head", "grouped", "cross"])
def test_calibrated_attention_is_closer_and_trains_saves_clones_and_freezes(name, rng, tmp_path):
    model, _ = built(name, rng)
    mixing = normal(rng, WIDTH, WIDTH) * np.geomspace(0.7, 0.02, WIDTH, dtype="float32")[:, None]
    x, held_out = normal(rng, 2, 200, STEPS, WIDTH) @ mixing
    plain, small = (cp.compress(model, cp.Pruned(0.5), sample=each) for each in (None, x))
    errors = [np.mean((each(held_out) - model(held_out)) ** 2) for each in (plain, small)]
    assert errors[1] < errors[0] / 3
    small.compile(keras.optimizers.Adam(0.01), "mse")
    losses = small.fit(x, 2 * model(x), epochs=2, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    cp.save(small, tmp_path / "small.keras")
    clone = keras.models.clone_model(small)
    clone.set_weights(small.get_weights())
    for each in cp.load(tmp_path / "small.keras"), clone, cp.freeze(small):
        assert_close(each(x), small(x))
        assert np.mean(np.asarray(last_layer(each).kernel) == 0) == 0.5
