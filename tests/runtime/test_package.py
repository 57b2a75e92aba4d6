"""compressproj_runtime as its users call it: loading, bad input, streams, and the command line."""

import concurrent.futures
import json
import pickle
import runpy
import struct

import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st
from keras import layers

import compressproj as cp
from compressproj.program import file
from compressproj.program import operations as op
from compressproj.program.matrices import Pattern, StoredMatrix
from compressproj.program.program import Port, Program
from tests.helpers import ROOT, assert_close, normal, python

STORED = ROOT / "runtime" / "tests" / "stored"
HEADER = 24


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """A Keras model from ids to logits, and the path of its export."""
    keras.utils.set_random_seed(0)
    steps = [layers.Embedding(9, 8, name="table"), layers.GRU(8, return_sequences=True, name="gru")]
    ids = keras.Input((None,), dtype="int32", name="ids")
    model = keras.Sequential([ids, *steps, layers.Dense(9, name="logits")])
    model.set_weights([4 * weight for weight in model.get_weights()])
    path = tmp_path_factory.mktemp("runtime") / "décodeur.cprt"
    cp.export(model, path, "runtime")
    return model, path


@pytest.mark.parametrize(
    "name", ["streaming", "whole", "structures", "int8", "attention", "frames", "scaled", "quick"]
)
def test_the_files_of_version_1_give_what_keras_gave(name, rt):
    data = np.fromfile(STORED / f"{name}.f32", "<f4")
    x, expected = np.split(data, [3 * 12 * 6])
    outputs = keras.tree.flatten(rt.load(STORED / f"{name}.cprt")(x.reshape(3, 12, 6)))
    np.testing.assert_allclose(np.concatenate(outputs, None), expected, 1e-4, 1e-4)


@pytest.mark.medium
def test_a_path_or_bytes_and_any_array_that_holds_the_values(decoder, rt):
    (model, path), ids = decoder, np.int32([[1, 2, 3], [4, 5, 6]])
    content = path.read_bytes()
    for source in (path, str(path), content, bytearray(content), memoryview(content)):
        assert_close(rt.load(source)(ids), model(ids))
    unaligned = np.frombuffer(b"\0" + ids.tobytes(), np.int32, offset=1).reshape(2, 3)
    others = [ids.tolist(), np.float64(ids), np.asfortranarray(ids), ids.astype(">i4"), unaligned]
    for given in [*others, np.repeat(ids, 2, 1)[:, ::2], ids.astype(np.intc), {"ids": ids}]:
        assert_close(rt.load(path)(given), model(ids))
        assert_close(rt.load(path).stream(2)(given), model(ids))


@pytest.mark.parametrize(
    "given, message",
    [
        ([1, 2], r"takes ids: int32\[batch, steps\], got the shape \(2,\)"),
        ([[1.5]], "cannot hold 1.5"),
        ([[np.nan]], "cannot hold nan"),
        ([[2**32 + 1]], "cannot hold 4294967297"),
        ([[2**24 + 1]], "holds 16777217"),
        ([["a"]], "got <U1"),
        ([[1] * 200 + [9]], "'table' has ids from 0 to 8, got 9"),
        ([[-10]], "got -10"),
    ],
)
def test_bad_input_is_named_and_leaves_the_state(given, message, decoder, rt):
    model = rt.load(decoder[1])
    stream = model.stream()
    stream([[3]])
    before = stream.state
    for call in (model, stream):
        with pytest.raises(ValueError, match=message):
            call(given)
    assert before.any() and np.array_equal(stream.state, before)


def test_a_pickled_array_needs_no_conversion(decoder, rt, monkeypatch):
    (model, path), ids = decoder, pickle.loads(pickle.dumps(np.int32([[1, 2]])))
    monkeypatch.delattr(rt.Stream, "_convert_and_run")
    assert_close(rt.load(path).stream()(ids), model(ids))


def test_a_long_call_runs_in_parts_to_the_same_result(decoder, rt, rng):
    (model, path), ids = decoder, rng.integers(9, size=(40, 23), dtype=np.int32)
    assert_close(rt.load(path)(ids), model(ids), 1e-4)


def test_bad_sizes_are_named(decoder, rt):
    model = rt.load(decoder[1])
    for options in ({"batch": 0}, {"threads": -1}, {"batch": 1.5}):
        with pytest.raises(ValueError, match=f"^{next(iter(options))} must be a whole number"):
            model.stream(**options)
    with pytest.raises(ValueError, match="The stream has a batch of 1, got 2"):
        model.stream()(np.ones((2, 1), np.int32))
    with pytest.raises(ValueError, match=r"has the shape \(1, 8\), got \(8,\)"):
        model.stream().state = np.zeros(8)
    with pytest.raises(ValueError, match="must be at most"):
        model.stream(2**30)
    assert model(np.ones((0, 4), np.int32)).shape == (0, 4, 9)
    assert (
        model(np.ones((2, 0), np.int32)).shape
        == model.stream(2)(np.ones((2, 0))).shape
        == (2, 0, 9)
    )


def test_the_state_of_a_gru_is_its_h(decoder, rt, rng):
    (model, path), h, ids = decoder, normal(rng, 2, 8), np.int32([[1, 2], [3, 4]])
    table, gru, logits = model.layers
    stream = rt.load(path).stream(2)
    stream.state = h
    outputs = gru(table(ids), initial_state=h)
    assert_close([stream(ids), stream.state], [logits(outputs), outputs[:, -1]])
    stream.reset()
    assert_close(stream(ids), model(ids))


def test_threads_share_a_model(decoder, rt, rng):
    model, ids = rt.load(decoder[1]), rng.integers(9, size=(8, 1, 3000), dtype=np.int32)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        whole = list(pool.map(model, ids))
        streamed = list(pool.map(lambda x: model.stream()(x), ids))
    assert_close([whole, streamed], [list(map(model, ids))] * 2)


def test_each_damage_is_named(decoder, rt, tmp_path):
    content = decoder[1].read_bytes()
    damaged = {
        "cut short after 0 bytes": b"",
        "cut short, with 100 bytes": content[:100],
        "too long": content + b"\n",
        "checksum": content[:-9] + b"\xff" + content[-8:],
        "a transfer as text": content.replace(b"\r\n", b"\n"),
        "not a model file of the runtime": b"PK\3\4" + content,
        "newer version 2.*Upgrade": content[:8] + struct.pack("<I", 2) + content[12:],
        "stage 'produce'.*Upgrade": file.with_header(
            content[HEADER:].replace(b"product", b"produce", 1)
        ),
        "nesting": file.with_header(content[HEADER:].replace(b'"inputs": 0', b'"inputs": 7')),
    }
    for message, wrong in damaged.items():
        (tmp_path / "wrong.cprt").write_bytes(wrong)
        for source in (wrong, tmp_path / "wrong.cprt"):
            with pytest.raises(ValueError, match=message):
                rt.load(source)
    with pytest.raises(FileNotFoundError, match="absent"):
        rt.load(tmp_path / "absent")
    with pytest.raises(IsADirectoryError):
        rt.load(tmp_path)


def test_a_small_file_cannot_ask_for_much_memory(rt):
    """Each table is 2²⁴ rows of nothing, and needs 64 MB to say where those begin."""
    ids, rows = op.Value(1, False), [op.Value(1, False) for _ in range(100)]
    empty = Pattern((1, 1), np.zeros(1, int), np.zeros(0, int))
    tables = [StoredMatrix(2**24 - i, 1, op.NO_FLOATS, pattern=empty) for i in range(100)]
    lookups = [op.Lookup(t, inputs=[ids], results=[y]) for t, y in zip(tables, rows, strict=True)]
    ports = [[Port("port", "float32", 0, (), value)] for value in (ids, rows[0])]
    with pytest.raises(ValueError, match="ask for more than 64 MB"):
        rt.load(file.content(Program(ports[0], lookups, ports[1]), 0, 0))


@pytest.mark.medium
@hypothesis.settings(max_examples=300)
@hypothesis.given(data=st.data())
def test_any_change_under_a_valid_checksum_loads_or_is_refused(data, rt):
    name = data.draw(st.sampled_from(["streaming", "whole", "int8", "attention", "frames"]))
    body = bytearray((STORED / f"{name}.cprt").read_bytes()[HEADER:])
    at = data.draw(st.integers(0, len(body) - 4))
    body[at : at + 4] = struct.pack(
        "<i", data.draw(st.sampled_from([-1, 0, 1, 7, 2**20, 2**31 - 1]))
    )
    try:
        assert rt.load(file.with_header(bytes(body))).operations
    except ValueError as error:
        assert str(error).startswith("The model file")


@pytest.mark.medium
def test_the_command_lists_the_operations_without_tensorflow(decoder, rt):
    program = (
        "import json, runpy, sys; runpy.run_module('compressproj_runtime', run_name='__main__');"
        "print(json.dumps(sorted({'tensorflow', 'keras', 'compressproj'} & set(sys.modules))))"
    )
    result = python("-c", program, decoder[1], "--steps", "3")
    *_, table, gru, logits, total, imported = (line.split() for line in result.stdout.splitlines())
    assert [row[:2] for row in (table, gru, logits)] == [
        ["table", "lookup"],
        ["gru", "recurrent"],
        ["logits", "product"],
    ]
    assert 4 * (8 * 9 + 9) < int(logits[2]) < 500 and total[0] == "total"
    assert json.loads(*imported) == []
    result = python("-m", "compressproj_runtime", ROOT / "README.md")
    assert (
        result.returncode == 1 and result.stderr.count("\n") == 1 and "not a model" in result.stderr
    )


def test_the_example_decodes_as_keras_does(decoder, exported, rt):
    (model, path), ids = decoder, [3, 1, 4]
    table, gru, logits = model.layers
    encoder = keras.Sequential([keras.Input((None,), dtype="int32"), table, layers.GRU(8)])
    expected, state = [2], encoder(np.int32([ids]))
    for _ in range(6):
        state = gru(table(np.int32([expected[-1:]])), initial_state=state)[:, 0]
        expected.append(int(np.argmax(logits(state))))
    decode = runpy.run_path(str(ROOT / "runtime/examples/decode.py"))["decode"]
    parts = exported(encoder), rt.load(path).stream()
    assert decode(*parts, ids, 2, -1, 6) == expected[1:]
    assert decode(*parts, ids, 2, expected[1], 6) == expected[1:2]
