"""Every function reads a `sample` alike, in each of the forms that Keras takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
from compressproj.models import batches
from compressproj.models.batches import Batches
from compressproj.reporting import measuring, sources

COUNT = 10
USER, LEVEL = np.arange(COUNT) % 4, np.linspace(0.1, 0.9, COUNT)
FEATURES = np.random.default_rng(0).uniform(size=(COUNT, 3))
NAMED = {"level": LEVEL, "user": USER, "features": FEATURES}
TARGETS = np.zeros((COUNT, 2))


def recommender(nested=list):
    """The inputs' order is not that of their names, and one of them holds whole numbers."""
    user = keras.Input((1,), dtype="int32", name="user")
    features, level = keras.Input((3,), name="features"), keras.Input((), name="level")
    embedded = layers.Flatten()(layers.Embedding(4, 2)(user))
    joined = layers.Concatenate()([embedded, features, layers.Reshape((1,))(level)])
    hidden = layers.Dense(8, "tanh", name="hidden")(joined)
    return keras.Model(nested([user, features, level]), layers.Dense(2)(hidden))


def dataset(*parts):
    return tf.data.Dataset.from_tensor_slices(parts if len(parts) > 1 else parts[0]).batch(4)


class Halves(keras.utils.PyDataset):
    num_batches = 2

    def __getitem__(self, index):
        return batches.rows((NAMED, TARGETS), slice(5 * index, 5 * index + 5))


FORMS = {
    "list": lambda: [USER[:, None], FEATURES, LEVEL],
    "tuple": lambda: (USER, FEATURES, LEVEL[:, None]),
    "dict": lambda: NAMED,
    "dict with more": lambda: NAMED | {"label": TARGETS},
    "Python's lists": lambda: [USER.tolist(), FEATURES.tolist(), LEVEL.tolist()],
    "dict of Python's lists": lambda: {name: x.tolist() for name, x in NAMED.items()},
    "with targets": lambda: (NAMED, TARGETS),
    "dataset": lambda: dataset(USER, FEATURES, LEVEL),
    "dataset of dicts": lambda: dataset(NAMED),
    "dataset with targets": lambda: dataset((USER, FEATURES, LEVEL), TARGETS),
    "dataset with weights": lambda: dataset(NAMED, TARGETS, LEVEL),
    "PyDataset": Halves,
}


def joined(model, sample):
    parts = keras.tree.map_structure(lambda *x: np.concatenate(x), *Batches(model, sample))
    return keras.tree.flatten(parts)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_inputs_that_the_model_declares(form):
    wanted = [np.int32(USER[:, None]), np.float32(FEATURES), np.float32(LEVEL)]
    for found, own in zip(joined(recommender(), FORMS[form]()), wanted, strict=True):
        np.testing.assert_array_equal(found, own, strict=True)


@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_a_model_that_takes_a_dict_is_read_by_its_keys_or_by_its_inputs_names():
    model = recommender(lambda inputs: dict(zip("cab", inputs, strict=True)))
    for sample in (NAMED, {"c": USER, "b": LEVEL, "a": FEATURES}):
        batch = Batches(model, sample).first()
        np.testing.assert_array_equal(batch["c"], USER[:, None])
        np.testing.assert_array_equal(batch["a"], np.float32(FEATURES))


def test_one_input_may_be_nested_lists_and_keeps_all_its_digits():
    model = keras.Sequential([keras.Input((1,), dtype="float64", name="time"), layers.Dense(1)])
    times = 1.7e9 + np.arange(3.0)
    for sample in (times, [times], times.tolist(), times[:, None].tolist(), {"time": times}):
        np.testing.assert_array_equal(Batches(model, sample).first(), times[:, None])


def test_wide_examples_come_in_small_batches(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_NUMBERS", 20)
    assert [len(batch[0]) for batch in Batches(recommender(), NAMED)] == [4, 4, 2]


@pytest.mark.parametrize(
    "sample, message",
    [
        ({"user": USER, "feature": FEATURES, "level": LEVEL}, r"lacks \['features'\]"),
        (dataset({"user": USER, "level": LEVEL}, TARGETS), r"lacks \['features'\]"),
        ([USER, FEATURES], "has 2 arrays"),
        (dataset(NAMED).unbatch(), "dataset.batch"),
        (NAMED | {"user": USER.astype(str)}, "'user' takes int32"),
        (NAMED | {"features": FEATURES[:, :2]}, r"\(10, 2\).*\(None, 3\)"),
        (dataset(NAMED).take(0), "no examples"),
    ],
)
def test_a_sample_that_does_not_fit_is_refused(sample, message):
    with pytest.raises(ValueError, match=message):
        cp.freeze(recommender(), sample=sample)


def exported(model, sample, folder):
    cp.export(model, folder / "model.cprt", "runtime", quantize="int8", sample=sample)
    return list((folder / "model.cprt").read_bytes())


CALLERS = {
    "compress": lambda model, x, _: cp.compress(model, {"hidden": cp.Pruned(0.5)}, sample=x),
    "narrow": lambda model, x, _: cp.narrow(model, 0.5, sample=x),
    "freeze": lambda model, x, _: cp.freeze(model, sample=x),
    "with_rounding": lambda model, x, _: cp.with_rounding(model, sample=x),
    "export": exported,
}


@pytest.mark.filterwarnings("ignore:compress:", "ignore:export in int8")
@pytest.mark.parametrize("caller", CALLERS)
def test_a_dataset_of_dicts_gives_what_the_arrays_do(caller, tmp_path):
    model, inputs = recommender(), FORMS["list"]()
    samples = inputs, dataset(NAMED, TARGETS).rebatch(COUNT)
    results = [CALLERS[caller](model, sample, tmp_path) for sample in samples]
    np.testing.assert_allclose(*(each(inputs) if callable(each) else each for each in results))


def test_a_report_times_the_first_batch_of_a_dataset():
    report = cp.report(recommender(), sample=dataset(NAMED), training=False, shipped=False)
    assert "[[4, 1], [4, 3], [4]]" in report.to_dict()["summary"]


def test_a_report_reads_the_arrays_of_a_file_by_the_inputs_names(tmp_path, monkeypatch):
    monkeypatch.setattr(measuring, "report", lambda model, sample: sample)
    cp.save(recommender(), tmp_path / "model.keras")
    np.savez(tmp_path / "sample.npz", **NAMED | {"user": USER[:, None]})
    found = sources.report_on(tmp_path / "model.keras", sample=tmp_path / "sample.npz")
    np.testing.assert_array_equal(found[2], np.float32(LEVEL))
