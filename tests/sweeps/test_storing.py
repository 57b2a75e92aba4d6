"""Every way to store or export a model gives back the same model, or raises."""

import copy
import pickle
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers

import compressproj as cp
import recurrent as rc
from tests import zoo
from tests.helpers import STRUCTURES, assert_close, normal, op_types

pytestmark = pytest.mark.filterwarnings(
    "ignore:compress:", "ignore:.*before its schedules", "ignore:.*TFLite"
)
HALF_WAY = cp.Pruned(cp.Stepwise([(0, 0.5), (9, 0.75)]), (1, 2), regrow=cp.RigL(end_step=9))


def compressed(name, structure, seed=0):
    keras.utils.set_random_seed(seed)
    if name == "wide":  # Its masks use every bit of a word.
        model = keras.Sequential([keras.Input((8,)), layers.Dense(70)])
        x = normal(np.random.default_rng(0), 3, 8)
    else:
        model, x = zoo.build(name)
    if structure == "frozen":
        return cp.freeze(cp.compress(model, {"*": cp.Pruned(0.75)}, check=False), check=False), x
    return cp.compress(model, {"*": structure}, check=False), x


def by_file(suffix, save, load):
    def way(model, blank, folder):
        save(model, folder / f"model{suffix}")
        return load(folder / f"model{suffix}")

    return way


def by_weights(suffix, **options):
    def way(model, blank, folder):
        model.save_weights(folder / f"model{suffix}", **options)
        blank.load_weights(folder / f"model{suffix}")
        return blank

    return way


def by_checkpoint(model, blank, folder):
    prefix = tf.train.Checkpoint(model=model).save(folder / "checkpoint")
    tf.train.Checkpoint(model=blank).restore(prefix).assert_consumed()
    return blank


def by_manager(model, blank, folder):
    tf.train.CheckpointManager(tf.train.Checkpoint(model=model), folder, 2).save()
    tf.train.CheckpointManager(tf.train.Checkpoint(model=blank), folder, 2).restore_or_initialize()
    return blank


def by_arrays(model, blank, _):
    blank.set_weights(model.get_weights())
    return blank


def by_state_tree(model, blank, _):
    model.compile()  # Keras asks for that.
    twin = copy.deepcopy(model)  # Its variables have the same paths.
    twin.compile()
    twin.set_weights(blank.get_weights())
    twin.set_state_tree(model.get_state_tree(value_format="numpy_array"))
    return twin


def by_json(model, blank, _):
    twin = keras.models.model_from_json(model.to_json())
    twin.set_weights(model.get_weights())
    return twin


WAYS = {
    "cp.save": by_file(".keras", cp.save, cp.load),
    "keras": by_file(".keras", keras.saving.save_model, keras.saving.load_model),
    "unzipped": by_file(
        "", lambda model, path: model.save(path, zipped=False), keras.saving.load_model
    ),
    "h5": by_file(".h5", keras.saving.save_model, keras.saving.load_model),
    "weights": by_weights(".weights.h5"),
    "shards": by_weights(".weights.json", max_shard_size=2e-6),
    "checkpoint": by_checkpoint,
    "manager": by_manager,
    "arrays": by_arrays,
    "state tree": by_state_tree,
    "json": by_json,
    "pickle": lambda model, *_: pickle.loads(pickle.dumps(model)),
    "deepcopy": lambda model, *_: copy.deepcopy(model),
}
CASES = [(name, each) for name in zoo.MAKERS for each in (HALF_WAY, "frozen")]
CASES += [("wide", cp.Pruned(0.5)), ("wide", "frozen")]
CASES += [("tied", structure) for structure in STRUCTURES]
every_case = pytest.mark.parametrize("name, structure", CASES, ids=lambda value: str(value)[:28])


@pytest.mark.sweep
@pytest.mark.parametrize("way", WAYS)
@every_case
def test_a_stored_model_comes_back(name, structure, way, tmp_path):
    (model, x), (blank, _) = compressed(name, structure), compressed(name, structure, seed=1)
    if structure == HALF_WAY:
        cp.update(model, 3, optimizer=keras.optimizers.SGD())
    assert not np.allclose(blank(x), model(x))
    if way == "h5" and name in ("nested_and_shared", "Subclassed"):
        with pytest.raises(Exception) as stock:  # Keras' legacy format fails on the dense one too.
            WAYS[way](zoo.build(name)[0], blank, tmp_path)
        with pytest.raises(stock.type):
            WAYS[way](model, blank, tmp_path)
        return
    back = WAYS[way](model, blank, tmp_path)
    assert_close(back(x), model(x))
    counters = [[int(v) for v in m.weights if v.name.endswith("_step")] for m in (back, model)]
    assert counters[0] == counters[1]


@pytest.mark.medium
def test_a_compressed_subclassed_model_can_be_pickled():
    model, x = compressed("Subclassed", cp.Pruned(0.5))
    assert_close(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_checkpoint_holds_weights_masks_and_carried_state(rng, tmp_path):
    def make():
        lstm = rc.LSTM(4, cp.Pruned(0.5), stateful=True)
        return keras.Sequential([keras.Input(batch_shape=(2, 3, 4)), lstm, cp.ProjectionLayer(2)])

    model, x = make(), normal(rng, 2, 3, 4)
    model(x)
    assert_close(by_checkpoint(model, make(), tmp_path)(x), model(x), 0)


class Heads(keras.Model):
    def __init__(self, make):
        super().__init__()
        self.first, self.others = make(), {"last": keras.layers.Dense(4)}

    def call(self, x, last=True):
        return self.others["last"](self.first(x)) if last else self.first(x)


def test_a_checkpoint_reaches_layers_in_a_dict_and_layers_that_are_built_later(rng, tmp_path):
    x = normal(rng, 2, 4)
    models = [Heads(lambda: cp.ProjectionLayer(4, cp.Pruned(0.5))) for _ in range(3)]
    expected, _ = models[0](x, last=False), models[1](x)
    prefix = tf.train.Checkpoint(model=models[0]).save(tmp_path / "early")
    tf.train.Checkpoint(model=models[2]).restore(prefix).expect_partial()
    assert_close(models[2](x, last=False), expected, 0)
    small, blank = (cp.compress(models[1], cp.Pruned(0.5)) for _ in range(2))
    blank.set_weights([0 * weight for weight in blank.get_weights()])
    assert_close(by_checkpoint(small, blank, tmp_path)(x), small(x), 0)


def run_saved_model(path, x):
    loaded = tf.saved_model.load(path)
    return loaded.serve(x)


def run_onnx(path, x):
    session = pytest.importorskip("onnxruntime").InferenceSession(path)
    return session.run(None, {session.get_inputs()[0].name: x})[0]


def run_openvino(path, x):
    core = pytest.importorskip("openvino").Core()
    return core.compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(x)[0]


def run_tflite(path, x, interpreter=Interpreter):
    with warnings.catch_warnings(action="ignore"):
        opened = interpreter(str(path))
    run = opened.get_signature_runner(next(iter(opened.get_signature_list())))
    (name,) = run.get_input_details()
    (y,) = run(**{name: x}).values()
    return y


KERAS_FORMATS = {
    "tf_saved_model": ("", run_saved_model, None, 1e-4),
    "onnx": (".onnx", run_onnx, "tf2onnx", 1e-4),
    "openvino": (".xml", run_openvino, "openvino", 1e-2),  # Keras stores its weights as float16.
    "litert": (".tflite", run_tflite, None, 1e-4),
}


def check_keras_export(model, x, format, folder):
    suffix, run, needs, tolerance = KERAS_FORMATS[format]
    if needs:
        pytest.importorskip(needs)
    path, expected = folder / f"model{suffix}", model(x)
    model.export(
        str(path), format, verbose=False, input_signature=[tf.TensorSpec(x.shape, x.dtype)]
    )
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert not any(b"Compressproj" in file.read_bytes() for file in files)
    assert_close(run(str(path), x), expected, tolerance)


@pytest.mark.sweep
@pytest.mark.parametrize("format", KERAS_FORMATS)
@every_case
def test_an_export_by_keras_runs_without_our_ops(name, structure, format, tmp_path):
    model, x = compressed(name, structure)
    if name == "own_layers":  # Only TensorFlow has the tensor lists of Keras' own loop.
        model.get_layer("rnn").unroll = format != "tf_saved_model"
    check_keras_export(model, x, format, tmp_path)


@pytest.mark.medium
def test_any_trace_under_keras_export_holds_no_native_op(library, monkeypatch, tmp_path):
    """The ONNX and OpenVINO exports trace the model outside TensorFlow's own saving."""
    (model, x), seen = compressed("sequential", "frozen"), []
    monkeypatch.setattr(
        "keras.src.export.export_onnx", lambda m, *_, **__: seen.extend(op_types(m, x))
    )
    model.export(tmp_path / "model.onnx", "onnx")
    assert seen and not any(op.startswith("Compressproj") for op in seen)
    assert "CompressprojLoop" in op_types(model, x)


def odd(kind, size, rng):
    """A model with sizes that no kernel's vector divides, and an activation after no bias."""
    if kind == "tied":
        ids, table = keras.Input((3,), dtype="int32"), layers.ReversibleEmbedding(67, size)
        model = keras.Model(ids, table(layers.Dense(size, "tanh")(table(ids)), reverse=True))
        return model, np.int32(rng.integers(67, size=(16, 3)))
    first = {
        "dense": layers.Dense(66, "relu", use_bias=False),
        "lstm": layers.LSTM(18, return_sequences=True, unroll=True),
        "convolution": layers.Conv1D(66, 2, activation="relu"),
    }[kind]
    model = keras.Sequential([keras.Input((3, size)), first, layers.Dense(33)])
    return model, normal(rng, 16, 3, size)


def convert(folder, quantization, x):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (quantization != "none")
    if quantization == "float16":
        converter.target_spec.supported_types = [tf.float16]
    if quantization == "integers":
        converter.representative_dataset = lambda: ([row[None]] for row in x)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter.convert()


def check_tflite(model, x, route, folder, least_tolerance=0):
    path = folder / "model.tflite"
    if route in ("float", "int8"):
        cp.export(model, path, "tflite", quantize=None if route == "float" else route, check=False)
    else:  # The user converts our SavedModel.
        cp.export(model, folder / "saved", check=False)
        path.write_bytes(convert(folder / "saved", route, x))
    tolerance = {"float": 1e-4, "none": 1e-4, "float16": 1e-2}.get(route, 0.08)
    tolerance = max(tolerance, least_tolerance)
    for interpreter in (Interpreter, tf.lite.Interpreter):
        for rows in (1, len(x)):
            assert_close(run_tflite(path, x[:rows], interpreter), model(x[:rows]), tolerance)


ROUTES = ["float", "int8", "none", "float16", "dynamic", "integers"]
PATTERNS = [cp.Pruned(0.8), *(cp.Pruned(0.7, block) for block in [(4, 1), (16, 1), (1, 16)])]


@pytest.mark.sweep
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("structure", PATTERNS, ids=repr)
@pytest.mark.parametrize(
    "kind, size",
    [("dense", 1), ("dense", 64), ("dense", 257), ("lstm", 71), ("tied", 35), ("convolution", 7)],
)
def test_tflite_is_right_at_odd_sizes_without_any_check(
    kind, size, structure, route, rng, tmp_path
):
    model, x = odd(kind, size, rng)
    small, allowed = cp.compress(model, structure, check=False), 0
    if (kind, route) == ("tied", "integers"):  # Stock layers lose more than 8% here too.
        allowed = 1.25 * error_of_stock_layers(model, small, x, tmp_path)
    check_tflite(small, x, route, tmp_path, allowed)


def error_of_stock_layers(stock, small, x, folder):
    """What full-integer quantization costs Keras' own layers, with the weights of `small`."""
    table, dense = (small.get_layer(layer.name) for layer in stock.layers[1:])
    stock.set_weights([table.embeddings, dense.kernel, dense.bias])
    assert_close(stock(x), small(x))
    stock.export(str(folder / "stock"), verbose=False)
    (folder / "stock.tflite").write_bytes(convert(folder / "stock", "integers", x))
    return max(
        np.abs(run_tflite(folder / "stock.tflite", rows) - stock(rows)).max()
        / np.abs(stock(rows)).max()
        for rows in (x[:1], x)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_tflite_is_right_for_every_structure(structure, route, rng, tmp_path):
    model = keras.Sequential(
        [keras.Input((64,)), layers.Dense(64, "relu", use_bias=False), layers.Dense(32)]
    )
    check_tflite(cp.compress(model, structure, check=False), normal(rng, 16, 64), route, tmp_path)


@pytest.mark.medium
@pytest.mark.parametrize(
    "kind, size, structure, route",
    [
        ("dense", 7, cp.Pruned(0.5), "float"),
        ("dense", 64, cp.Pruned(0.9, (16, 1)), "int8"),
        ("tied", 35, cp.Pruned(0.7, (16, 1)), "int8"),
        ("dense", 64, cp.Pruned(0.5), "integers"),
        ("lstm", 8, cp.Dense(), "integers"),
    ],
)
def test_tflite_is_right_where_its_kernels_have_traps(kind, size, structure, route, rng, tmp_path):
    model, x = odd(kind, size, rng)
    check_tflite(cp.compress(model, structure, check=False), x, route, tmp_path)


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["saved_model", "tflite"])
@every_case
def test_our_export_passes_its_own_check_or_names_the_layer(name, structure, format, tmp_path):
    (model, x), path = compressed(name, structure), tmp_path / "export"
    if (name, format) == ("own_layers", "tflite"):
        with pytest.raises(ValueError, match="^Cannot export rnn as tflite.*unroll=True"):
            cp.export(model, path, format, sample=x)
        assert not list(tmp_path.iterdir())
        model.get_layer("rnn").unroll = True
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "TFLite's sparse kernels")
        cp.export(model, path, format, sample=x)
    run = run_tflite if format == "tflite" else run_saved_model
    assert_close(run(str(path), x), model(x), 1e-4)
