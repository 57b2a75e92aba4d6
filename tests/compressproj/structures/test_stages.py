"""Each stage against its matrix in NumPy, and a user's own chain through the whole library."""

import dataclasses
import inspect

import keras
import numpy as np
import pytest
import scipy.linalg
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj.core.theta import Draw, cast
from compressproj.export.traced import tflite
from compressproj.structures.stages.base import chain_multiply_adds
from tests.helpers import assert_close, every_structure, normal, op_types


@dataclasses.dataclass(frozen=True, repr=False)
class Kronecker(cp.Structure):
    """`W = a ⊗ b`, where b is `size × size`."""

    size: int

    def variables(self, shape):
        outer = (shape.inputs // self.size, shape.outputs // self.size)
        return {"a": cp.Variable(outer, power=0.5), "b": cp.Variable((self.size,) * 2, power=0.5)}

    def to_dense(self, theta, shape):
        matrix = tf.einsum("ij,kl->ikjl", theta["a"], theta["b"])
        return tf.reshape(matrix, [shape.inputs, shape.outputs])

    def stages(self, theta, shape):
        return (
            cp.stages.SharedStage(theta["b"], runs=shape.inputs // self.size),
            cp.stages.SharedStage(theta["a"], runs=1, stride=self.size),
        )


def stages_and_matrices():
    rng = np.random.default_rng(0)
    w, blocks = normal(rng, 3, 4), normal(rng, 2, 3, 4)
    gates = [scipy.linalg.block_diag(*gate) for gate in np.split(blocks, 2, axis=2)]
    moved = np.arange(24).reshape(2, 3, 4).transpose(2, 0, 1).ravel()
    w_tensor, blocks_tensor = tf.constant(w), tf.constant(blocks)
    return {
        "dense": (cp.stages.DenseStage(w_tensor), w),
        "diagonal": (cp.stages.DiagonalStage(blocks_tensor), scipy.linalg.block_diag(*blocks)),
        "diagonal by gate": (cp.stages.DiagonalStage(blocks_tensor, 2), np.hstack(gates)),
        "shared": (cp.stages.SharedStage(w_tensor, 6), np.kron(np.eye(6), w)),
        "strided": (
            cp.stages.SharedStage(w_tensor, 2, 5),
            np.kron(np.kron(np.eye(2), w), np.eye(5)),
        ),
        "permutation": (cp.stages.PermutationStage((2, 3, 4), (2, 0, 1)), np.eye(24)[:, moved]),
    }


@pytest.mark.parametrize("path", ["einsum", "native"], indirect=True)
@pytest.mark.parametrize("name", stages_and_matrices())
def test_a_stage_multiplies_by_its_matrix(name, path, rng):
    stage, matrix = stages_and_matrices()[name]
    x, dy = (normal(rng, 2, 5, size) for size in matrix.shape)
    assert stage.sizes == matrix.shape
    assert stage.multiply_adds == np.count_nonzero(matrix) * (name != "permutation")
    assert_close(stage.product(path, False)(tf.constant(x)), x @ np.float64(matrix))
    assert_close(stage.product(path, True)(tf.constant(dy)), dy @ np.float64(matrix).T)


@every_structure
def test_the_stages_of_a_frozen_matrix_count_the_work_that_its_cost_gives(structure, rng):
    shape = cp.Shape(16, 32, 2)
    theta = structure.init(shape, Draw(rng, 0.3))
    frozen, stored = structure.freeze(theta, shape)
    work = chain_multiply_adds(frozen.stages(cast(stored, tf.float32), shape))
    assert work == structure.cost(theta, shape).multiply_adds > 0


def test_a_masked_stage_counts_the_weights_that_it_keeps(rng):
    structure, shape = cp.Pruned(0.6, (3, 5)), cp.Shape(16, 32, 2)
    theta = structure.init(shape, Draw(rng, 0.3))
    (stage,) = structure.stages(theta, shape)
    assert stage.multiply_adds == np.count_nonzero(structure.to_dense(theta, shape))


def test_stages_that_do_not_fit_are_named():
    class Backwards(cp.LowRank):
        def stages(self, theta, shape):
            return super().stages(theta, shape)[::-1]

    with pytest.raises(AssertionError, match="are 2 → 96, 48 → 2, which do not make 48 → 96"):
        cp.testing.check_structure(Backwards(2))
    with pytest.raises(ValueError, match=r"each of the 2 axes once, from 0, got \(1, 2\)"):
        cp.stages.PermutationStage((2, 3), (1, 2))


def test_a_users_chain_conforms_and_never_forms_its_matrix(library, monkeypatch):
    assert len(inspect.getsourcelines(Kronecker)[0]) < 40
    cp.testing.check_structure(Kronecker(4))
    layer = cp.ProjectionLayer(16, Kronecker(4), input_dim=16)
    monkeypatch.setattr(Kronecker, "to_dense", None)
    assert "CompressprojProduct" in op_types(layer, tf.ones([2, 16]))


@pytest.mark.medium
def test_a_users_chain_trains_saves_exports_and_reports(rng, tmp_path):
    x = normal(rng, 64, 3, 8)
    y = x[:, -1] @ np.kron(normal(rng, 2, 2), normal(rng, 4, 4)) / 8
    stock = keras.Sequential([keras.Input((3, 8)), rc.GRU(8), keras.layers.Dense(8, name="head")])
    model = cp.compress(stock, Kronecker(4))
    model.compile(keras.optimizers.Adam(0.03), "mse")
    losses = model.fit(x, y, 16, 15, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 3

    cp.save(model, tmp_path / "model.keras")
    loaded = cp.load(tmp_path / "model.keras")
    assert loaded.get_layer("head").structure == Kronecker(4)
    assert_close(loaded(x), model(x), 0)

    cp.export(model, tmp_path / "saved")
    exported = tf.saved_model.load(tmp_path / "saved")
    assert_close(exported.serve(x), model(x))
    cp.export(model, tmp_path / "model.tflite", "tflite")
    for runner in tflite.runners((tmp_path / "model.tflite").read_bytes()):
        assert_close(runner(input=x)["output"], model(x), 1e-4)

    head = cp.report(model, stock).to_dict()["arms"][1]["layers"][-1]
    assert (head["structure"], head["parameters"]) == ("Kronecker(4)", 2 * 2 + 4 * 4 + 8)
    assert head["multiply_adds"] == 2 * (4 * 4) + 4 * (2 * 2)


def test_a_users_structure_that_defines_update_alone_keeps_its_place(rng):
    @dataclasses.dataclass(frozen=True, repr=False)
    class Counting(cp.Dense):
        def variables(self, shape):
            step = cp.Variable((), "int32", trainable=False, role="step")
            return super().variables(shape) | {"step": step}

        def init(self, shape, draw):
            return self.from_dense(draw.matrix(shape), shape)

        def from_dense(self, matrix, shape, step=0):
            return {"w": matrix, "step": np.asarray(step, np.int32)}

        def update(self, theta, step, shape):
            return {"step": tf.cast(step, tf.int32)}

    model = keras.Sequential([keras.Input((4,)), cp.ProjectionLayer(4, Counting())])
    model.compile("sgd", "mse")
    x = normal(rng, 6, 4)
    for _ in range(2):
        model.fit(x, x, 2, verbose=0, callbacks=[cp.PruningCallback()])
    model.layers[0].load_dense(np.eye(4))
    assert int(model.layers[0].theta["kernel/step"]) == 6


@pytest.mark.parametrize(
    ("runs", "stride", "left"), [(128, 1, 16), (30, 1, 5), (7, 1, 7), (13, 1, 13), (32, 2, 32)]
)
def test_joined_runs_give_the_same_product(runs, stride, left):
    rng = np.random.default_rng(0)
    matrix, x = normal(rng, 2, 8), normal(rng, 3, 2 * runs * stride)
    joined = cp.stages.SharedStage(tf.constant(matrix), runs, stride).joined()
    assert joined.runs == left
    full = np.kron(np.kron(np.eye(runs), matrix), np.eye(stride))
    assert_close(joined.einsum(transposed=False)(tf.constant(x)), x @ full)
