"""How the variables of a compressed weight are made, typed, replicated and restored."""

import json
import subprocess

import numpy as np
import pytest
import tensorflow as tf
from lingvo.core import checkpointer, layers, py_utils, rnn_cell

import compressproj as cp
from compressproj import lingvo as cpl
from compressproj.compat import checkpoints
from compressproj.lingvo import initial, slots
from tests.helpers import ROOT, STRUCTURES, assert_close, sparsity
from tests.lingvo.test_task import HPARAMS, build, matrices
from tests.lingvo.twins import PRUNED, PYTHON, graph_mode, instantiate

SIZE = 256
WITH_STATE = [
    cp.Pruned(0.5, score=cp.SecondOrder(), keep_diagonal=True),
    cp.Pruned(cp.OneShot(0.5, 2), score=cp.Random(), rewind_to=1),
    cp.Pruned(0.5, regrow=cp.RigL(end_step=9)),
]


def projection(structure, **options):
    p = layers.ProjectionLayer.Params().Set(name="p", input_dim=SIZE, output_dim=SIZE, **options)
    return p.Set(batch_norm=False, pruning_hparams_dict={"structure": structure})


def constant_bytes(graph):
    """Those of the largest constant."""
    return max(op.node_def.ByteSize() for op in graph.get_operations() if op.type == "Const")


@pytest.fixture
def small_constants(monkeypatch):
    """Makes a small layer count as a large one."""
    monkeypatch.setattr(initial, "_LARGEST_CONSTANT", 4096)


@pytest.mark.parametrize("structure", [*STRUCTURES, *WITH_STATE], ids=repr)
def test_a_graph_computes_the_initial_weights(structure, small_constants):
    p = projection(structure, params_init=py_utils.WeightInit.Gaussian(0.1, seed=1))
    with tf.compat.v1.variable_scope("seeded") as scope:
        eager = p.Instantiate()
    with graph_mode() as session, tf.compat.v1.variable_scope(scope.name):
        layer = p.Instantiate()
        assert constant_bytes(session.graph) < 8192
        in_python = any("PyFunc" in op.type for op in session.graph.get_operations())
        assert in_python == ("small_world" in repr(structure))
        for variable in layer.vars.Flatten():  # One at a time, they must still fit together.
            session.run(variable.initializer)
        (slot,), (matrix,) = slots.slots(layer).values(), session.run(matrices(layer))
        theta = session.run(slot.theta(layer.vars))
    assert_close(matrix, matrices(eager)[0])
    assert np.sqrt(np.mean(matrix**2)) == pytest.approx(0.1, rel=0.15)
    like = cp.ProjectionLayer(SIZE, structure, input_dim=SIZE)
    assert sparsity(matrix) == pytest.approx(sparsity(like.to_dense()), abs=0.01)
    again = structure.decode(structure.encode(theta, slot.shape), slot.shape)  # It checks indices.
    assert_close(structure.to_dense(again, slot.shape), matrix)


def test_no_kind_of_layer_puts_its_weights_in_the_graph(small_constants):
    cell = rnn_cell.LSTMCellSimple.Params().Set(num_input_nodes=SIZE, num_output_nodes=64)
    stock = [
        cell.Copy().Set(num_hidden_nodes=SIZE),
        layers.SimpleFullSoftmax.Params().Set(input_dim=SIZE, num_classes=SIZE, num_shards=2),
        layers.SimpleEmbeddingLayer.Params().Set(vocab_size=SIZE, embedding_dim=SIZE),
    ]
    fitted = projection(cp.LowRank(8), params_init=py_utils.WeightInit.Constant(0.5))
    with graph_mode() as session:
        for p in stock:
            instantiate(p.Set(name="stock", pruning_hparams_dict=PRUNED))
        instantiate(cpl.LSTM.Params().Set(name="ours", cell=cell, structure=cp.BlockSparse(0.5)))
        layer = instantiate(fitted)
        session.run(tf.compat.v1.global_variables_initializer())
        assert constant_bytes(session.graph) < 8192
        assert_close(session.run(matrices(layer)), [np.full([SIZE, SIZE], 0.5)])


@pytest.mark.parametrize("pattern", [".*", ".*/w$"])
@pytest.mark.parametrize(
    "structure",
    [
        "Pruned(Polynomial(0.5, end_step=2), score=FirstOrder())",
        "LowRank(2, hand_over=HandOver(end_step=2))",
        "Clustered(4, sparsity=0.5)",
    ],
)
def test_dtype_rules_change_the_weights_and_no_whole_numbers(structure, pattern):
    p = projection(structure, fprop_dtype=tf.bfloat16).Set(input_dim=8, output_dim=8)
    with py_utils.VariableListDtypeRegexScope([(pattern, tf.bfloat16)]):
        layer = instantiate(p)
    (slot,) = slots.slots(layer).values()
    variables = slot.structure.variables(slot.shape)
    for key, variable in slot.theta(layer.vars).items():
        ruled = tf.bfloat16 if pattern == ".*" or key == "w" else tf.float32
        assert variable.dtype == (tf.int64 if variables[key].dtype == "int64" else ruled)
    cpl.update(layer, 2)
    rows = np.float32(layer.FPropDefaultTheta(tf.eye(8, dtype=tf.bfloat16)))
    theta = {
        key: np.float32(v) if v.dtype.is_floating else v
        for key, v in slot.theta(layer.vars).items()
    }
    matrix = slot.structure.to_dense(theta, slot.shape).numpy()
    assert_close(rows, np.maximum(matrix, 0), 0.02)
    assert sparsity(matrix) == 0.5 or np.linalg.matrix_rank(matrix, 1e-5) == 2


def test_replicas_choose_the_mask_that_the_whole_batch_gives():
    structures = [
        "Pruned(0.5, regrow=RigL(end_step=1000, frequency=2, fraction=0.5))",
        "Pruned(0.5, score=AccumulatedGradient(3.0, frequency=2))",
    ]
    command = [PYTHON, "-m", "tests.lingvo.replicas", *structures]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=600)
    assert done.returncode == 0, done.stderr
    for one, two in json.loads(done.stdout):
        assert two["last"] == 2 * one["last"] and one["last"] != [one["first"]]


def test_lingvos_checkpointer_restores_a_checkpoint_with_int32_masks(tmp_path):
    prefix = ROOT / "tests/stored/format-1/lingvo"
    stored = checkpoints.read(prefix)
    for file in prefix.parent.glob("lingvo.*"):
        (tmp_path / f"ckpt-00000100{file.suffix}").write_bytes(file.read_bytes())
    with graph_mode() as session:
        task = build(pruning_hparams_dict=HPARAMS)
        restorer = checkpointer.Checkpointer(str(tmp_path), task.parent)
        restorer.RestoreFromPath(session, str(tmp_path / "ckpt-00000100"))
        in_graph = session.run({v.name: v for v in task.vars.Flatten()})
    task = build(pruning_hparams_dict=HPARAMS)
    restorer = checkpointer.EagerCheckpointerV1(str(tmp_path), task.parent)
    restorer.RestoreFromPath(None, str(tmp_path / "ckpt-00000100"))
    expected = {name: stored[name.removesuffix(":0")] for name in in_graph}
    assert {v.dtype.name for v in expected.values()} == {"float32", "int32"}
    assert_close(in_graph, expected, 0)
    assert_close({v.name: v for v in task.vars.Flatten()}, expected, 0)
