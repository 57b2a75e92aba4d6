"""The search knows heads, and what attention costs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import compressproj as cp
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.layers.attention import Attend
from compressproj.program.attention import Band
from compressproj.searching import attention_costs, moves
from compressproj.searching.costs import Layout, Workload
from compressproj.searching.machine_profile import Profile
from compressproj.searching.matrix_forms import Form
from compressproj.searching.moves import Move, Step, Stepper, Version
from tests.compressproj.searching import made_up
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:", "ignore:Layer .* with a mask")


def windowed(x):
    layer = layers.MultiHeadAttention(4, 16, sliding_window=5, name="attention")
    return layer(x, x, use_causal_mask=True)


def grouped(x):
    return layers.GroupQueryAttention(8, 8, 4, name="attention")(x, x)


def spelled(x):
    parts = (layers.Dense(64, name=name)(x) for name in ("attention", "key", "value"))
    mixed = Attend(before=4, after=0)(*(layers.Reshape((-1, 4, 16))(part) for part in parts))
    return layers.Dense(64, name="out")(layers.Reshape((-1, 64))(mixed))


def block(attend, padded=False):
    given = keras.Input((None, 64))
    x = layers.Masking()(given) if padded else given
    x = layers.Add()([x, attend(x)])
    hidden = ops.glu(layers.Dense(128, name="up")(x))
    return keras.Model(given, layers.Dense(8, name="down")(hidden))


def stepper(version, x, profile=None, streams=False):
    def fail(what, error):
        raise error

    workload = Workload(profile and Profile(profile), 1, streams)
    return Stepper(version, [tf.constant(x)], ["values"], workload, fail)


@pytest.mark.parametrize("band", [Band(), Band(None, 0), Band(3, 0), Band(2, 5), Band(40, 40)])
def test_the_mean_count_of_keys_is_that_of_the_mask(band):
    behind = np.subtract.outer(*[np.arange(10)] * 2)
    before, after = (10 if limit is None else limit for limit in band)
    mask = (behind <= before) & (behind >= -after)
    assert attention_costs.keys_seen(band, 10, False) == pytest.approx(mask.sum(1).mean())


@pytest.mark.slow
@pytest.mark.parametrize("attend", [windowed, spelled])
def test_predicted_time_has_attention_and_one_product_for_its_inputs(attend, rng):
    profile = made_up.profile()
    for table in profile["products"].values():
        table["seconds"] = (np.array(table["seconds"]) + 1e-5).tolist()  # Each call has a price.
    version, x = Version(block(attend), Layout()), normal(rng, 8, 10, 64)
    costs = stepper(version, x, profile, streams=True).costs
    query, key, value, output = list(costs.shapes())[:4]
    product = Profile(profile).product

    def frame(names, layout):
        return sum(costs.of(name, layout) for name in names) / 10

    for heads in 4, 1:
        layout, width = Layout({"attention": heads}), 16 * heads
        merged = product(Form(), 64, 3 * width, 1) + 3e-9 * width
        assert frame([query, key, value], layout) == pytest.approx(merged)
        alone = product(Form(), width, 64, 1) + 64e-9
        attention = attention_costs.seconds(Profile(profile), width, heads, 5, 1)
        assert frame([output], layout) == pytest.approx(alone + attention)
    apart = Layout(forms={query: Form("blocks", 0.5)})
    assert frame([key, value], apart) == pytest.approx(product(Form(), 64, 128, 1) + 128e-9)
    for name, change in [("attention", 2), ("up", 32), (key, Form("blocks", 0.5))]:
        saved = costs.total(apart) - costs.total(apart.changed(name, change))
        assert costs.saving(apart, name, change) == pytest.approx(saved)


@pytest.mark.slow
@pytest.mark.parametrize("attend, padded", [(windowed, False), (grouped, True), (spelled, False)])
def test_steps_save_the_predicted_bytes_and_can_be_rebuilt(attend, padded, rng, rt):
    model, x = block(attend, padded), normal(rng, 40, 10, 64)
    x[::2, 6:] = 0
    version, options = Version(model, Layout()), {"quantize": "int8", "tolerance": np.inf}
    size = len(RuntimeFile.of(model, sample=x, **options).content)
    for heads, units, density in (3, 48, 0.75), (1, 32, 0.5):
        steps = stepper(version, x)
        form = Move(next(iter(steps.costs.shapes())), Form("blocks", density))
        version = steps.take(Step([Move("attention", heads), Move("up", units), form], 0))
        file = RuntimeFile.of(cp.freeze(version.model), sample=x, **options)
        predicted = steps.costs.total(steps.start.layout) - steps.costs.total(version.layout)
        assert predicted == pytest.approx(size - len(file.content), rel=0.15)
        size = len(file.content)
    again = moves.rebuilt(model, x, version.layout)
    again.set_weights(version.model.get_weights())
    assert_close(again(x), version.model(x))
    last = stepper(version, x).plan(0.9, [], {})
    assert "attention" not in [move.name for move in last.moves]


@pytest.mark.slow
def test_a_head_that_nothing_reads_is_the_first_move(rng):
    model = block(windowed)
    model.get_layer("attention").output_dense.kernel[1].assign(np.zeros((16, 64), "float32"))
    steps = stepper(Version(model, Layout()), normal(rng, 40, 10, 64), made_up.profile())
    assert str(steps.plan(0.1, [], {})) == "attention to 3 heads"
