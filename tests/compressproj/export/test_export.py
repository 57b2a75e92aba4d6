import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import compressproj as cp
import recurrent as rc
from compressproj.compat import tracing
from compressproj.reporting import sources
from recurrent.drivers import buffers, nested_loops
from tests import zoo
from tests.helpers import ONE_OF_EACH, assert_close, normal, python

pytestmark = pytest.mark.filterwarnings("ignore:compress:")
FORMATS = ["saved_model", "tflite"]

# Feeds each export its chunks, where compressproj cannot be imported.
SERVE = """
import json, sys
sys.modules.update(dict.fromkeys(["compressproj", "recurrent"]))
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
for path, cuts in json.loads(sys.argv[1]).items():
    x = np.load(f"{path}.npy")
    if path.endswith("tflite"):
        interpreter = Interpreter(path)
        serve = interpreter.get_signature_runner()
        size = cuts and serve.get_input_details()["state"]["shape"][1]
    else:
        loaded = tf.saved_model.load(path)
        serve, size = loaded.signatures["serving_default"], cuts and int(loaded.state_size)
    if cuts:
        state, outputs = np.zeros([len(x), size], "float32"), []
        for chunk in np.split(x, cuts, 1):
            result = serve(chunk=chunk, state=state)
            state = result["state"]
            outputs.append(result["output"])
    np.save(f"{path}.out.npy", np.concatenate(outputs, 1) if cuts else serve(input=x)["output"])
"""


def check_exports(cases, format, folder, cuts=None, tolerance=2e-5, **options):
    """Returns the sizes."""
    paths = [folder / f"{index}.{format}" for index in range(len(cases))]
    for path, (model, x) in zip(paths, cases, strict=True):
        cp.export(model, path, format, streaming=bool(cuts), sample=x, **options)
        np.save(f"{path}.npy", x)
    result = python("-c", SERVE, json.dumps(dict.fromkeys(map(str, paths), cuts)), cwd=folder)
    assert result.returncode == 0, result.stderr[-3000:]
    assert_close(
        [np.load(f"{path}.out.npy") for path in paths], [model(x) for model, x in cases], tolerance
    )
    return [
        sum(f.stat().st_size for f in [path, *path.rglob("*")] if f.is_file()) for path in paths
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_every_model_and_structure_runs_without_compressproj(format, tmp_path):
    models = [zoo.build(name) for name in zoo.MAKERS if (name, format) != ("own_layers", "tflite")]
    cases = [(cp.compress(model, {"*": cp.Pruned(0.75)}), x) for model, x in models]
    model, x = zoo.build("tied")
    cases += [
        (cp.compress(model, structure), x)
        for structure in ONE_OF_EACH[:-1]
        if not isinstance(structure, cp.Pruned)
    ]
    check_exports(cases, format, tmp_path)


def large(rng, structure):
    model = keras.Sequential(
        [
            keras.Input((None, 256)),
            layers.LSTM(512, return_sequences=True, recurrent_initializer="uniform"),
            layers.GRU(256),
            layers.Dense(512),
        ]
    )
    return cp.compress(model, structure), normal(rng, 2, 4, 256)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_an_export_is_still_small(format, rng, tmp_path):
    cases = [
        large(rng, s)
        for s in (cp.Dense(), cp.Pruned(0.9, (4, 1)), cp.Pruned(0.9), cp.Clustered(16))
    ]
    ratios = (6, 4, 3) if format == "saved_model" else (6, 4)  # TFLite has no codebooks.
    dense, *others = check_exports(cases[: len(ratios) + 1], format, tmp_path)
    assert all(size < dense / ratio for size, ratio in zip(others, ratios, strict=True)), (
        dense,
        others,
    )


def test_tflite_says_that_it_expands_a_codebook(tmp_path):
    with pytest.warns(UserWarning, match="no codebooks"):
        cp.export(cp.compress(zoo.build("tied")[0], cp.Clustered(4)), tmp_path / "m", "tflite")


@pytest.mark.slow
def test_int8(rng, tmp_path):
    cases = [large(rng, cp.Pruned(0.9, block)) for block in ((16, 1), (1, 16))]
    with pytest.warns(UserWarning, match=r"only blocks of \(16, 1\)"):
        sparse, plain = check_exports(cases, "tflite", tmp_path, tolerance=0.05, quantize="int8")
    dense = 4 * cp.report(cases[0][0]).to_dict()["arms"][0]["dense_parameters"]
    assert sparse < dense / 20 and plain < dense / 3.5


def streamable(rng):
    speech = keras.Sequential(
        [
            keras.Input((12, 8)),
            layers.Conv1D(8, 3, padding="causal", dilation_rate=2),
            layers.LSTM(8, return_sequences=True),
            layers.Conv1D(8, 2, padding="causal", name="stock"),
            layers.LayerNormalization(),
            layers.GRU(8, return_sequences=True),
        ]
    )
    text = keras.Sequential(
        [
            keras.Input((None,), dtype="int32"),
            layers.Embedding(5, 8, mask_zero=True),
            layers.LSTM(8, return_sequences=True),
        ]
    )
    plan = {"stock": cp.Dense(), "*": cp.Pruned(0.5)}
    return [
        (cp.compress(speech, plan), normal(rng, 3, 12, 8)),
        (text, np.int32(rng.integers(3, size=(3, 12)))),
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.slow
def test_uneven_chunks_match_the_whole_sequence(format, rng, tmp_path):
    check_exports(streamable(rng), format, tmp_path, cuts=[1, 6, 8])


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.Conv1D(4, 3, padding="same", name="culprit"),
        lambda: layers.Conv1D(4, 3, padding="causal", strides=2, name="culprit"),
        lambda: layers.Bidirectional(layers.LSTM(4, return_sequences=True), name="culprit"),
        lambda: layers.GlobalAveragePooling1D(name="culprit"),
        lambda: layers.Reshape((4, 6), name="culprit"),
    ],
)
def test_a_layer_that_looks_ahead_is_refused_by_name(make, tmp_path):
    model = keras.Sequential(
        [keras.Input((6, 4)), layers.GRU(4, return_sequences=True), make(), layers.Dense(2)]
    )
    with pytest.raises(ValueError, match="^culprit .*without streaming"):
        cp.export(model, tmp_path / "export", streaming=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.medium
@pytest.mark.parametrize("format", FORMATS)
def test_a_report_times_an_export(format, rng, tmp_path):
    cp.export(streamable(rng)[1][0], tmp_path / "export", format, streaming=True)
    (arm,) = sources.report_on(tmp_path / "export").to_dict()["arms"]
    assert arm["path"] == format and arm["inference_ms"] > 0 and arm["stored_bytes"] > 2000


def test_mistakes_are_named_and_nothing_is_overwritten(tmp_path):
    (tmp_path / "thesis.txt").touch()
    for model, options, message in [
        ("tied", {}, "holds something other than"),
        ("tied", {"format": "tf-lite"}, "did you mean 'tflite'"),
        ("tied", {"quantize": "int8"}, "needs format='tflite'"),
    ]:
        with pytest.raises(ValueError, match=message):
            cp.export(zoo.build(model)[0], tmp_path, **options)
    with pytest.raises(ValueError, match="give a batch of them as sample"):
        cp.export(zoo.build("Subclassed")[0], tmp_path / "new")
    assert [file.name for file in tmp_path.iterdir()] == ["thesis.txt"]


def test_exporting_again_keeps_the_other_files_of_the_folder(rng, tmp_path):
    models = [keras.Sequential([keras.Input((4,)), layers.Dense(n)]) for n in (4, 2)]
    cp.export(models[0], tmp_path)
    mine = [tmp_path / "notes.txt", tmp_path / "variables" / "notes.txt"]
    for file in mine:
        file.write_text("mine")
    cp.export(models[1], tmp_path)
    loaded, x = tf.saved_model.load(tmp_path), normal(rng, 2, 4)
    assert_close(loaded.serve(x), models[1](x))
    assert [file.read_text() for file in mine] == ["mine"] * 2


def test_a_lookup_table_goes_into_the_export(tmp_path):
    lookup = layers.StringLookup(vocabulary=["up", "down"])
    model = keras.Sequential([keras.Input((2,), dtype="string"), lookup, layers.Embedding(3, 4)])
    cp.export(cp.compress(model, cp.Dense()), tmp_path / "export")
    loaded = tf.saved_model.load(tmp_path / "export")
    found = loaded.serve(tf.constant([["down", "across"]]))
    assert_close(found[0], model.get_weights()[0][[2, 0]])


@pytest.mark.parametrize("backwards", [False, True])
def test_an_exported_loop_copies_in_proportion_to_its_steps(backwards, rng, monkeypatch):
    """A runtime copies a buffer for each row that is written to it."""
    copied = tf.Variable(0)

    def counting(buffer, index, row):
        copied.assign_add(tf.size(buffer))
        return buffers.with_row(buffer, index, row)

    monkeypatch.setattr(nested_loops, "with_row", counting)
    layer = rc.Elman(1, input_dim=1, return_sequences=True, go_backwards=backwards)
    with tracing.exporting_to("saved_model"):
        serve = tf.function(layer).get_concrete_function(tf.TensorSpec([None, None, 1]))
    for steps in (0, 1, 16, 17, 300, 9000):
        x = tf.constant(normal(rng, 2, steps, 1))
        copied.assign(0)
        assert_close(serve(x), layer(x))
        assert int(copied) <= 80 * x.shape.num_elements()
