"""A large matrix is measured from what it stores, with the figures that its dense form has."""

import base64
import dataclasses
import io
import itertools
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import compressproj as cp
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, Variable, cast
from compressproj.reporting import figures, sources, timing
from compressproj.structures import compact
from compressproj.structures.factored import Factored
from compressproj.structures.matrices import Held
from tests.helpers import STRUCTURES

SHAPE = Shape(216, 432, 2)
SMALL = [
    cp.BlockSparse(0.95, (5, 16)),
    cp.BlockSparse(0.99999, (2, 2)),
    cp.Clustered(4, sparsity=0.9, width=2),
    cp.BlockDiagonal(12),
    cp.LowRank(3),
    cp.Monarch(8),
    cp.Monarch(12),
    cp.Monarch(24),
    cp.MixedBlock(12, num_bases=2),
    cp.InputOutput(input_block=8, input_factor=8),
    cp.InputOutput(input_block=27, input_factor=9, output_block=18, output_factor=6),
]


@pytest.fixture
def short_cuts(monkeypatch):
    """Small matrices take the ways of large ones, in several bands."""
    monkeypatch.setattr(compact, "BAND", 7000)
    monkeypatch.setattr(figures, "_WHOLE", 0)
    monkeypatch.setattr(figures, "_IN_BANDS", 0)


def drawn(structure, rng, zeros=0.0, shape=SHAPE):
    """A matrix with that share of its stored weights at zero, and its dense form in float64."""
    theta = structure.init(shape, Draw(rng, 1.0))
    for name, variable in structure.variables(shape).items():
        if variable.trainable:
            theta[name] = theta[name] * (rng.random(variable.shape) >= zeros)
    return Held(structure, shape, theta), structure.to_dense(cast(theta, "float64"), shape).numpy()


def shades(picture):
    return np.array(Image.open(io.BytesIO(base64.b64decode(picture))), int)


def assert_pattern(found, dense):
    image = np.where(dense != 0, np.uint8(40), np.uint8(255))
    size = min(dense.shape[1], 192), min(dense.shape[0], 64)
    assert found["zeros"] == np.sum(dense == 0)
    assert np.array_equal(shades(found["corner"]), image[:24, :72])
    whole = np.array(Image.fromarray(image).resize(size, Image.Resampling.BOX))
    assert np.abs(shades(found["pattern"]) - whole).max() <= 1  # Pillow rounds twice.


@pytest.mark.parametrize("structure", SMALL + STRUCTURES[:4], ids=repr)
@pytest.mark.parametrize("zeros", [0.6, *(pytest.param(z, marks=pytest.mark.slow) for z in (0, 1))])
def test_zeros_and_pictures(short_cuts, structure, zeros, rng):
    held, dense = drawn(structure, rng, zeros)
    assert_pattern(figures.pattern(figures.form_of(held)), dense)


@pytest.mark.parametrize("sizes", [(1, 9000), (9000, 1), (20, 700), (2080, 50), (1001, 333)])
def test_pictures_of_any_shape(short_cuts, sizes, rng):
    for structure in cp.BlockSparse(0.7), cp.LowRank(1):
        held, dense = drawn(structure, rng, 0.3, Shape(*sizes))
        assert_pattern(figures.pattern(figures.form_of(held)), dense)


@pytest.mark.slow
def test_errors_between_any_two_structures(short_cuts, rng):
    matrices = [drawn(structure, rng) for structure in [cp.Dense(), *SMALL]]
    matrices += [drawn(cp.Monarch(4), rng, shape=Shape(216, 432, 3))]
    pairs = [(figures.form_of(held), dense) for held, dense in matrices]
    for (a, dense), (b, original) in itertools.product(pairs, repeat=2):
        norm = np.linalg.norm(original)
        expected = {"error": np.linalg.norm(dense - original) / (norm or 1), "baseline_norm": norm}
        assert figures.comparison(a, b) == pytest.approx(expected, rel=1e-9, abs=0)


def test_a_small_error_is_not_lost_in_rounding(short_cuts, rng):
    held, _ = drawn(cp.LowRank(3), rng)
    scaled = held._replace(theta=held.theta | {"u": np.float64(held.theta["u"]) * 1.00001})
    found = figures.comparison(figures.form_of(scaled), figures.form_of(held))
    assert found["error"] == pytest.approx(1e-5, rel=1e-3)


@dataclasses.dataclass(frozen=True, repr=False)
class Diagonal(cp.Structure):
    def variables(self, shape):
        return {"d": Variable((shape.inputs,))}

    def to_dense(self, theta, shape):
        return tf.linalg.diag(theta["d"], num_cols=shape.outputs)


@dataclasses.dataclass(frozen=True, repr=False)
class Triangular(cp.LowRank):
    def to_dense(self, theta, shape):
        return tf.linalg.band_part(super().to_dense(theta, shape), 0, -1)


@pytest.mark.parametrize("structure", [Diagonal(), Triangular(2)], ids=repr)
def test_a_users_own_to_dense_decides(short_cuts, structure):
    layer, baseline = (
        cp.ProjectionLayer(300, each, input_dim=200, name="a") for each in (structure, "LowRank(2)")
    )
    (matrix,) = cp.report(layer, baseline).to_dict()["arms"][1]["layers"][0]["matrices"]
    dense, original = layer.to_dense().numpy(), baseline.to_dense().numpy()
    assert_pattern(matrix, dense)
    assert matrix["error"] == pytest.approx(
        np.linalg.norm(dense - original) / np.linalg.norm(original), rel=1e-5
    )


SIDE = 8192
LARGE = [
    cp.BlockSparse(1 - 16 / SIDE, (1, 16)),
    cp.Clustered(2, sparsity=1 - 16 / SIDE, width=16),
    cp.BlockDiagonal(512),
    cp.LowRank(4),
    cp.Monarch(64),
    cp.MixedBlock(256),
    cp.InputOutput(input_block=64, input_factor=32, output_block=64, output_factor=32),
]


@pytest.fixture
def computed(monkeypatch):
    """The sizes of all parts of dense matrices that get computed."""
    sizes = []

    def counting(method):
        def counted(*arguments):
            result = method(*arguments)
            sizes.append(np.prod(result.shape))
            return result

        return counted

    for kind in {type(structure) for structure in LARGE}:
        monkeypatch.setattr(kind, "to_dense", counting(kind.to_dense))
    for kind in compact.Sparse, Factored:
        monkeypatch.setattr(kind, "rows", counting(kind.rows))
    return sizes


def large(structure):
    layer = cp.ProjectionLayer(SIDE, structure, name="large")
    return keras.Sequential([keras.Input((SIDE,)), layer])


@pytest.mark.parametrize(
    "structure", [LARGE[0], *(pytest.param(s, marks=pytest.mark.slow) for s in LARGE[1:])], ids=repr
)
def test_work_and_memory_follow_the_weights_kept(computed, structure):
    model = large(structure)
    for baseline in None, model, large(LARGE[3]), large(LARGE[2]):
        tracemalloc.start()
        try:
            arm = cp.report(model, baseline).to_dict()["arms"][-1]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < 20e6 + 60 * model.count_params() and sum(computed) < SIDE**2 / 100
        assert (arm["error"] == 0) == (baseline is model)


@pytest.mark.slow
def test_a_file_is_reported_without_its_dense_matrix(computed, library, tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "take_turn", lambda function, turn: [0.001])
    cp.save(large(LARGE[0]), file := tmp_path / "a.keras")
    arm = sources.report_on(file, file).to_dict()["arms"][1]
    assert (arm["zeros"], arm["error"], computed) == (SIDE * (SIDE - 16), 0, [])
