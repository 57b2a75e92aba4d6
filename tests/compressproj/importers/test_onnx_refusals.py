"""What `cp.from_onnx` refuses, and how it says so."""

import numpy as np
import onnx
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import ops

import compressproj as cp
from compressproj.importers.onnx import arithmetic
from tests.compressproj.importers.onnx_files import stepped, written
from tests.compressproj.importers.test_onnx import LSTM_CELL, LSTM_WEIGHTS
from tests.helpers import assert_close, normal

DENSE = "(float[b, 4] x) => (float[b, 3] y) { m = MatMul(x, w)  a = Abs(m)  y = Tanh(a) }"


def test_all_unknown_operators_are_listed_at_once_by_node(tmp_path):
    text = """(float[b, 4] x) => (float[b, 4] y) {
        [first] a = Hardmax(x)  r = Relu(a)  [second] c = Hardmax(r)  [third] y = mine.Magic(c)
        unused = Tan(x) }"""
    with pytest.raises(ValueError) as refusal:
        cp.from_onnx(written(tmp_path, text))
    assert "Hardmax is not supported, at first, second." in str(refusal.value)
    assert "mine.Magic is not supported, at third." in str(refusal.value)
    assert "Tan" not in str(refusal.value)


@pytest.mark.parametrize(
    "text, arguments, message",
    [
        (
            "(float[b, 4] x) => (uint8[b, 4] y) { y, s, z = DynamicQuantizeLinear(x) }",
            {},
            "is quantized, with DynamicQuantizeLinear. Give the float32 file",
        ),
        ("(float16[b, 4] x) => (float16[b, 4] y) { y = Relu(x) }", {}, "'x' of .* holds float16"),
        ("(float[b, 4] x) => (float[b, 4] y) { y = Relu(gone) }", {}, "damaged.*makes 'gone'"),
        ("(float[b, 4] x) => (float[b, 4] y) { y = Add(x, z)  z = Relu(y) }", {}, "damaged"),
        (
            "(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }",
            {"state": {"z": "y"}},
            r"has no input 'z'; its inputs are \['x'\]",
        ),
        (
            "(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }",
            {"shapes": {"x": (4,)}},
            "needs a positive size or None for each axis",
        ),
        (
            "(float[b, 4] x) => (float[b, 4] y) { y = Relu(x) }",
            {"shapes": {"x": (None, 10**10)}},
            "may have 16,777,216 numbers",
        ),
        (
            "(float[b, t, u] x) => (float[b, t, u] y) { y = Relu(x) }",
            {},
            r"several free axes.*shapes={'x': \(None, SIZE, SIZE\)}",
        ),
        (
            "(float[b, t, 2] x) => (float[b, t, t] y) "
            "{ k = Transpose<perm = [0, 2, 1]>(x)  y = MatMul(x, k) }",
            {},
            r"two free axes. Give the free axis a size: .*shapes={'x': \(None, SIZE, 2\)}",
        ),
        (
            "(float[b, 4] x) => (float[b, 4] y, float[4, b] z) { y = Relu(x)  z = Transpose(x) }",
            {},
            r"output 'z' has no first axis of size 1.*outputs=\['y'\]",
        ),
        (
            """(float[1, 4] x, float[1, 4] s) => (float[1, 4] y, float[1, 4] n) {
                [decay] d = Sin(s)  [sum] n = Add(d, x)  y = Relu(n) }""",
            {"state": {"s": "n"}},
            "The state 's' goes round through decay, sum, which are no LSTM",
        ),
        (
            """(float[1, 4] x, float[1, 4] s) => (float[1, 4] y, float[1, 8] n) {
                n = Concat<axis = 1>(s, x)  y = Relu(x) }""",
            {"state": {"s": "n"}},
            r"state 's' has the shape \(1, 4\), and 'n' has \(1, 8\)",
        ),
        (
            """(float[t, 1, 4] x) => (float[t, 1, 1, 3] y) {
                [loop] y = RNN<hidden_size = 3>(x, w, r) }""",
            {},
            "At loop .RNN., it takes the first axis of the inputs for time",
        ),
        (
            "(float[b, 1] x) => (float[b, 1] y) { z = ConstantOfShape(huge)  y = Add(x, z) }",
            {},
            "a constant of 1,000,000,000,000 numbers, which is too large",
        ),
        ("(float[b, 1] x) => (float[b, 1] y) { y = Expand(x, huge) }", {}, "may have 16,777,216"),
        ("(float[b, 1] x) => (float[b, 1] y) { y = Tile(x, huge) }", {}, "may have 16,777,216"),
        ("(float[b, 1] x) => (float[b, 1] y) { y = Pad(x, pads) }", {}, "may have 16,777,216"),
    ],
)
def test_a_refusal_names_its_cause(text, arguments, message, tmp_path):
    weights = {"w": (1, 3, 4), "r": (1, 3, 3), "huge": [10**6, 10**6], "pads": [0, 0, 0, 10**12]}
    with pytest.raises(ValueError, match=message):
        cp.from_onnx(written(tmp_path, text, **weights), **arguments)


def test_the_check_names_the_first_node_that_differs(tmp_path, monkeypatch):
    monkeypatch.setitem(arithmetic._OF_ONE, "Abs", ops.negative)
    path = written(tmp_path, DENSE, w=(4, 3))
    with pytest.raises(
        ValueError, match=r"At a \(Abs\), against ONNX Runtime, its outputs are off by"
    ):
        cp.from_onnx(path)
    cp.from_onnx(path, check=False)


@pytest.fixture
def external(tmp_path):
    """The path of a file with its weights beside it, and a function that moves their place."""
    (folder := tmp_path / "model").mkdir()
    path = written(folder, DENSE, w=(4, 3))
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="data", size_threshold=0)

    def moved(location, dims=(4, 3)):
        model = onnx.load(path, load_external_data=False)
        model.graph.initializer[0].external_data[0].value = str(location)
        model.graph.initializer[0].dims[:] = dims
        path.write_bytes(model.SerializeToString())
        return path

    return path, moved


def test_external_data_is_read_from_the_folder_of_the_file(external, rng, tmp_path, monkeypatch):
    (path, _), x = external, normal(rng, 2, 4)
    expected = np.tanh(np.abs(x @ np.fromfile(path.parent / "data", "<f4").reshape(4, 3)))
    monkeypatch.chdir(tmp_path)
    assert_close(cp.from_onnx(path)(x), expected)
    (snapshot := tmp_path / "snapshot").mkdir()  # A hub's cache links to both files.
    for name in ("model.onnx", "data"):
        (snapshot / name).symlink_to(path.parent / name)
    assert_close(cp.from_onnx(snapshot / "model.onnx")(x), expected)


def test_external_data_is_read_from_nowhere_else(external, tmp_path):
    path, moved = external
    (tmp_path / "outside").write_bytes((path.parent / "data").read_bytes())
    (path.parent / "link").symlink_to(tmp_path / "outside")
    for location in "../outside", tmp_path / "outside", "link":
        with pytest.raises(ValueError, match="outside its own folder"):
            cp.from_onnx(moved(location))
    with pytest.raises(ValueError, match="'gone', which is missing"):
        cp.from_onnx(moved("gone"))
    with pytest.raises(ValueError, match="weights in 'data' are cut short"):
        cp.from_onnx(moved("data", (4, 4)))
    with pytest.raises(ValueError, match="2 GB is the most"):
        cp.from_onnx(moved("data", (10**6, 10**6)))


@pytest.mark.parametrize(
    "content, message",
    [
        (b"", "damaged"),
        (b"<html>Not found</html>", "damaged"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_another_kind_of_file(content, message, tmp_path):
    (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        cp.from_onnx(tmp_path / "model.onnx")


@given(st.data())
@settings(max_examples=60)
@pytest.mark.medium
def test_a_damaged_file_is_read_or_refused(tmp_path_factory, data):
    path = written(tmp_path_factory.mktemp("damaged"), LSTM_CELL, **LSTM_WEIGHTS)
    content = bytearray(path.read_bytes())
    content[data.draw(st.integers(0, len(content) - 1))] = data.draw(st.integers(0, 255))
    path.write_bytes(content[: data.draw(st.sampled_from([None, None, None, 500]))])
    try:
        model = cp.from_onnx(path, constants={"rate": 16000}, state={"s": "n"})
    except ValueError as error:
        assert "model.onnx" in str(error)
    else:
        assert model.output_shape[:2] == (None, None)


def test_a_node_without_outputs(tmp_path):
    path = written(tmp_path, "(float[b, 4] x) => (float[b, 4] y) { z = Tan(x)  y = Relu(x) }")
    model = onnx.load(path)
    model.graph.node[0].ClearField("output")
    onnx.save(model, path)
    with pytest.raises(ValueError, match="damaged.*a node in it has no output"):
        cp.from_onnx(path)


GRU_WEIGHTS = {"w": (1, 9, 4), "r": (1, 9, 3)}


def test_a_file_with_time_first_that_hands_its_state_back_is_one_step(tmp_path, rng):
    text = """(float[t, 4] x, float[1, 1, 3] h) => (float[t, 1, 1, 3] y, float[1, 1, 3] n) {
        u = Unsqueeze(x, one)  y, n = GRU<hidden_size = 3>(u, w, r, "", "", h) }"""
    path, x = written(tmp_path, text, one=[1], **GRU_WEIGHTS), normal(rng, 2, 5, 4)
    with pytest.raises(ValueError, match=r"for time.*as one step: .*state={'h': 'n'}"):
        cp.from_onnx(path)
    assert_close(cp.from_onnx(path, state={"h": "n"})(x), stepped(path, x))


def test_an_initial_state_is_a_constant_and_one_number_gains_a_batch(tmp_path, rng):
    text = """(float[b, t, 4] x, float[2, b, 3] h) => (float y) {
        u = Transpose<perm = [1, 0, 2]>(x)  g = Gather(h, one)
        all, last = GRU<hidden_size = 3>(u, w, r, "", "", g)  y = ReduceSum<keepdims = 0>(last) }"""
    path, x = written(tmp_path, text, one=[1], **GRU_WEIGHTS), normal(rng, 2, 5, 4)
    with pytest.raises(ValueError, match=r"like an initial state.*constants={'h': 0}"):
        cp.from_onnx(path)
    session, h = onnxruntime.InferenceSession(path), np.full((2, 1, 3), 0.5, "float32")
    expected = np.ravel([session.run(None, {"x": each[None], "h": h}) for each in x])
    assert_close(cp.from_onnx(path, constants={"h": 0.5})(x), expected)
