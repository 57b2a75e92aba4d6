import json
import re
import tracemalloc
import zipfile

import h5py
import keras
import numpy as np
import pytest

import compressproj as cp
from compressproj.layers.weight import Weight
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.filterwarnings("ignore:compress:")


def projection(structure, size=64):
    return keras.Sequential([keras.Input((size,)), cp.ProjectionLayer(size, structure)])


@pytest.fixture
def file(tmp_path):
    cp.save(projection(cp.BlockSparse(0.97)), tmp_path / "model.keras")
    return tmp_path / "model.keras"


def rewrite(file, name, change):
    with zipfile.ZipFile(file) as archive:
        members = {member: archive.read(member) for member in archive.namelist()}
    members[name] = change(members[name])
    with zipfile.ZipFile(file, "w") as archive:
        for member, data in members.items():
            archive.writestr(member, data)


@pytest.mark.parametrize("block, ratio", [((1, 16), 8), ((1, 1), 6)])
def test_the_file_shrinks_with_the_weights_kept(block, ratio, rng, tmp_path):
    model = keras.Sequential(
        [
            keras.Input((3, 512)),
            keras.layers.LSTM(512, recurrent_initializer="uniform"),
            keras.layers.Dense(1024),
        ]
    )
    small, x = cp.compress(model, cp.Pruned(0.9, block)), normal(rng, 2, 3, 512)
    cp.save(model, tmp_path / "dense.keras")
    for each in (small, cp.freeze(small)):
        cp.save(each, tmp_path / "small.keras")
        size = (tmp_path / "small.keras").stat().st_size
        assert 1e6 < size <= (tmp_path / "dense.keras").stat().st_size / ratio
        assert cp.report(each).to_dict()["arms"][0]["stored_bytes"] == pytest.approx(size, rel=0.05)
        assert_close(cp.load(tmp_path / "small.keras")(x), small(x))


def test_loading_needs_memory_in_proportion_to_the_file(tmp_path):
    """The dense matrix would take 160 GB."""
    cp.save(projection(cp.BlockSparse(0.99998, (1, 16)), 200_000), tmp_path / "wide.keras")
    tracemalloc.start()
    cp.load(tmp_path / "wide.keras")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * (tmp_path / "wide.keras").stat().st_size


def test_a_failed_write_leaves_the_old_file(file, monkeypatch):
    def fail(model, path):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = file.read_bytes()
    monkeypatch.setattr(keras.saving, "save_model", fail)
    with pytest.raises(OSError, match="No space"):
        cp.save(projection(cp.Dense()), file)
    assert file.read_bytes() == before and list(file.parent.iterdir()) == [file]


@pytest.mark.parametrize(
    "damage, message",
    [
        (lambda data: data[: len(data) // 2], "truncated or corrupt"),
        (lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], "truncated or corrupt"),
        (lambda data: b"some text", "not a Keras 3 model"),
        (lambda data: b"", "is empty"),
    ],
)
def test_a_damaged_file_is_named(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=message):
        cp.load(file)


def test_a_newer_file_asks_for_an_upgrade(file):
    rewrite(file, "compressproj.json", lambda _: json.dumps({"format": 2}))
    with pytest.raises(ValueError, match="newer format 2; upgrade"):
        cp.load(file)


@pytest.mark.parametrize(
    "key, value, message",
    [("kernel.rows", 64, "point outside"), ("kernel.counts", 60, "wrong size")],
)
def test_indices_are_checked_as_they_are_loaded(file, key, value, message):
    def change(data):
        (file.parent / "w.h5").write_bytes(data)
        with h5py.File(file.parent / "w.h5", "r+") as weights:
            weights["layers/projection_layer/vars"][key][0] = np.uint8(value)
        return (file.parent / "w.h5").read_bytes()

    rewrite(file, "model.weights.h5", change)
    with pytest.raises(ValueError, match=message):
        cp.load(file)


def test_a_weight_may_have_dots_in_its_name(rng, tmp_path):
    layer = Weight((4, 4), cp.Pruned(0.5), name="attention.w")
    store = {}
    layer.save_own_variables(store)
    other = Weight((4, 4), cp.Pruned(0.5), name="attention.w")
    other.load_own_variables(store)
    assert_close(other.call(), layer.call(), 0)


def test_a_lambda_loads_as_the_refusal_says(rng, tmp_path):
    stack = [keras.Input((4,)), keras.layers.Dense(4), keras.layers.Lambda(lambda x: 3 * x)]
    small, x = cp.compress(keras.Sequential(stack), cp.Pruned(0.5)), normal(rng, 2, 4)
    cp.save(small, tmp_path / "model.keras")
    with pytest.raises(ValueError, match="safe_mode=False"):
        cp.load(tmp_path / "model.keras")
    assert_close(cp.load(tmp_path / "model.keras", safe_mode=False)(x), small(x))


def test_a_file_of_another_keras_format_is_pointed_to_its_reader(tmp_path):
    keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)]).save(tmp_path / "old.h5")
    with pytest.raises(ValueError, match=r"is HDF5.*cp.from_tfmot\(tf_keras.models.load_model"):
        cp.load(tmp_path / "old.h5")
    with zipfile.ZipFile(tmp_path / "old.keras", "w") as archive:
        for member in ("config.json", "model.weights.h5", "metadata.json"):
            archive.writestr(member, '{"keras_version": "2.15.0"}')
    with pytest.raises(ValueError, match="is of Keras 2; read it with cp.from_tfmot"):
        cp.load(tmp_path / "old.keras")


@keras.saving.register_keras_serializable("tests")
class Doubled(keras.layers.Dense):
    def call(self, x):
        return 2 * super().call(x)


def test_a_subclass_of_a_keras_layer_loads_compressed(rng, tmp_path):
    small = cp.compress(keras.Sequential([keras.Input((4,)), Doubled(4)]), cp.Pruned(0.5))
    cp.save(small, tmp_path / "model.keras")
    x = normal(rng, 2, 4)
    assert_close(cp.load(tmp_path / "model.keras")(x), small(x), 0)


def test_the_initializers_names_of_early_keras_3_are_read(rng, tmp_path):
    cells = [
        keras.layers.LSTM(3, return_sequences=True, name="OrthogonalInitializer"),
        keras.layers.SimpleRNN(3, recurrent_initializer="identity"),
    ]
    model, x = keras.Sequential([keras.Input((5, 4)), *cells]), rng.normal(size=(2, 5, 4))
    model.save(tmp_path / "new.keras")
    with zipfile.ZipFile(tmp_path / "new.keras") as new:
        members = {name: new.read(name) for name in new.namelist()}
    members["config.json"], count = re.subn(
        rb'"(Orthogonal|Identity)"', rb'"\1Initializer"', members["config.json"]
    )
    assert count == 2
    with zipfile.ZipFile(tmp_path / "old.keras", "w") as old:
        for name, content in members.items():
            old.writestr(name, content)
    loaded = cp.load(tmp_path / "old.keras")
    assert_close(loaded(x), model(x))
    assert loaded.layers[0].name == "OrthogonalInitializer"
