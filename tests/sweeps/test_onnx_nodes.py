"""Each of ONNX's own node tests for an operator that `cp.from_onnx` lists passes, or is refused.

`python -m tests.sweeps.test_onnx_nodes` prints both counts, and each refusal.
"""

import re
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests

import compressproj as cp
from compressproj.importers.onnx import file, reading  # noqa: F401
from compressproj.importers.onnx.interpreter import RULES

pytestmark = pytest.mark.sweep

with warnings.catch_warnings(action="ignore"):
    CASES = [
        case
        for case in load_model_tests(kind="node")
        if len(case.model.graph.node) == 1 and case.model.graph.node[0].op_type in RULES
    ]


def with_batch(case, every_input):
    """The model with a leading axis of 1, its inputs by name, and its expected outputs.

    Inputs after the first become weights, unless `every_input` keeps those of floats.
    """
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, feed = model.graph, {}
    given, expected = (
        [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in arrays]
        for arrays in case.data_sets[0]
    )

    def node(kind, x, y):
        if file.opset(model) < 13:
            return helper.make_node(kind, [x], [y], axes=[0])
        return helper.make_node(kind, [x, "first axis"], [y])

    graph.initializer.append(numpy_helper.from_array(np.int64([0]), "first axis"))
    for place, (port, x) in enumerate(zip(list(graph.input), given, strict=True)):
        if not isinstance(x, np.ndarray | np.generic):
            return model, {}, expected  # It is a sequence or an optional value.
        graph.input.remove(port)
        if place and not (every_input and x.dtype == np.float32):
            graph.initializer.append(numpy_helper.from_array(np.asarray(x), port.name))
            continue
        name, kind = f"{port.name}_batch", port.type.tensor_type.elem_type
        feed[name] = np.asarray(x)[None]
        graph.input.append(helper.make_tensor_value_info(name, kind, feed[name].shape))
        graph.node.insert(0, node("Squeeze", name, port.name))
    for port in graph.output:
        graph.node.append(node("Unsqueeze", port.name, f"{port.name}_batch"))
        port.name += "_batch"
        if port.type.HasField("tensor_type"):
            port.type.tensor_type.ClearField("shape")
    return model, feed, expected


def refusal(case, folder, every_input=False):
    """None if the model gives ONNX's own outputs, both in Keras and in the runtime."""
    import compressproj_runtime as rt

    model, feed, expected = with_batch(case, every_input)
    onnx.save(model, folder / "node.onnx")
    try:
        imported = cp.from_onnx(folder / "node.onnx", check=False)
    except ValueError as error:
        assert not re.search(r"\((?!Inference)\w+Error: ", str(error))  # That is a slip of ours.
        return str(error)
    inputs = keras.tree.pack_sequence_as(imported.input, list(feed.values()))
    cp.export(imported, folder / "node.cprt", check=False)
    for run in imported, rt.load(folder / "node.cprt"):
        for found, wanted in zip(keras.tree.flatten(run(inputs)), expected, strict=True):
            np.testing.assert_allclose(np.asarray(found)[0], wanted, case.rtol, 1e-5, strict=False)
            assert found.shape == (1, *np.shape(wanted))
    return None


@pytest.mark.parametrize("every_input", [False, True])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_a_node_passes_or_is_refused(case, every_input, rt, tmp_path):
    message = refusal(case, tmp_path, every_input)
    assert message is None or "node.onnx" in message


def main():
    with tempfile.TemporaryDirectory() as folder:
        refused = {case.name: text for case in CASES if (text := refusal(case, Path(folder)))}
    print(*(f"{name}: {text}" for name, text in refused.items()), sep="\n")
    print(f"onnx {onnx.__version__}: {len(CASES) - len(refused)} pass, {len(refused)} are refused.")


if __name__ == "__main__":
    main()
