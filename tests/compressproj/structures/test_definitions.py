"""Each structure's matrix, against its definition in NumPy."""

import copy

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import tensorflow as tf

import compressproj as cp
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, cast
from tests.helpers import assert_close, each_kind, normal


def start(structure, shape):
    return structure.init(shape, Draw(np.random.default_rng(0), 1.0))


def test_block_j_of_every_gate_reads_input_block_j():
    structure, shape = cp.BlockDiagonal(3), Shape(6, 24, 4)
    theta = start(structure, shape)
    gates = [scipy.linalg.block_diag(*b) for b in np.split(theta["c_matrix"], 4, axis=2)]
    assert_close(structure.to_dense(theta, shape), np.hstack(gates), 0)


def test_the_mask_method_keeps_the_diagonal_blocks(rng):
    structure, shape, matrix = cp.BlockDiagonal(2, method="mask"), Shape(12, 8), normal(rng, 12, 8)
    theta, mask = structure.from_dense(matrix, shape), np.kron(np.eye(2), np.ones((6, 4)))
    assert_close([theta["c_mask"], structure.to_dense(theta, shape)], [mask, matrix * mask], 0)
    assert structure.cost(theta, shape) == (48, 192, 48)


def test_input_output_shares_one_matrix_on_each_side():
    structure = cp.InputOutput(input_block=4, input_factor=2, output_block=4, output_factor=2)
    theta = start(structure, Shape(12, 8))
    b, c, d = (theta[f"{name}_matrix"] for name in "bcd")
    assert (b.shape, c.shape, d.shape) == ((4, 2), (6, 4), (2, 4))
    expected = np.kron(np.eye(3), b) @ c @ np.kron(np.eye(2), d)
    assert_close(structure.to_dense(theta, Shape(12, 8)), expected)
    assert structure.cost(theta, Shape(12, 8)) == (40, 160, 3 * 8 + 24 + 2 * 8)


def test_input_compression_is_fitted_as_well_as_an_svd_can(rng):
    structure, matrix = cp.InputOutput(input_block=4, input_factor=2), normal(rng, 12, 8)
    fitted = structure.to_dense(structure.from_dense(matrix, Shape(12, 8)), Shape(12, 8))
    singular = np.linalg.svd(np.hstack(np.split(matrix, 3)), compute_uv=False)
    assert np.linalg.norm(fitted - matrix) == pytest.approx(np.linalg.norm(singular[2:]), rel=1e-5)


@pytest.mark.parametrize("kind", [cp.Pruned, cp.BlockSparse])
@pytest.mark.parametrize("block", [(1, 1), (1, 4), (3, 2), (16, 16)])
def test_the_blocks_of_largest_mean_magnitude_are_kept(kind, block, rng):
    structure, shape, matrix = kind(0.6, block), Shape(22, 42, 2), normal(rng, 22, 42)
    places = [
        np.s_[i : i + block[0], gate + j : gate + min(j + block[1], 21)]
        for i in range(0, 22, block[0])
        for gate in (0, 21)
        for j in range(0, 21, block[1])
    ]
    expected = matrix.copy()
    for place in sorted(places, key=lambda p: np.abs(matrix[p]).mean())[: round(0.6 * len(places))]:
        expected[place] = 0
    theta = structure.from_dense(matrix, shape)
    assert_close(structure.to_dense(theta, shape), expected, 0)
    assert structure.cost(theta, shape).parameters == np.count_nonzero(expected)


def test_stored_bytes_include_the_indices():
    structure, shape = cp.BlockSparse(0.75), Shape(300, 40)
    assert structure.cost(start(structure, shape), shape).stored_bytes == 3000 * 4 + 300 * 40 // 8
    structure = cp.BlockSparse(0.99)
    assert structure.cost(start(structure, shape), shape).stored_bytes == 120 * (4 + 2) + 40 * 2


@pytest.mark.parametrize(
    "build, message",
    [
        (
            lambda: cp.ProjectionLayer(2600, cp.BlockDiagonal(8), input_dim=650),
            "divisible by 8, got 650 → 2600; use num_blocks=5 or 10, or a size of 648 or 656",
        ),
        (lambda: cp.ProjectionLayer(8, cp.InputOutput(input_block=4), input_dim=7), "4 or 8"),
        (lambda: cp.InputOutput(input_factor=2), "needs an input_block"),
        (lambda: cp.InputOutput(output_block=6, output_factor=4), "that it divides, got 6"),
        (lambda: cp.BlockDiagonal(0), "num_blocks must be a whole number"),
        (lambda: cp.BlockDiagonal(2.5), "got 2.5"),
        (lambda: cp.BlockDiagonal(2, "masked"), "did you mean 'mask'"),
        (lambda: cp.Pruned(90), "for 90% write 0.9"),
        (lambda: cp.Pruned(1.0), r"in \[0, 1\), got 1.0"),
        (lambda: cp.Pruned(float("nan")), "got nan"),
        (lambda: cp.BlockSparse(-0.1), "got -0.1"),
        (lambda: cp.BlockSparse(0.5, block=16), r"such as \(1, 16\)"),
    ],
)
def test_bad_arguments_are_named_with_a_remedy(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def error_of(structure, matrix, groups=1):
    shape = Shape(*matrix.shape, groups)
    return np.linalg.norm(structure.to_dense(structure.from_dense(matrix, shape), shape) - matrix)


def tail(matrix, rank):
    return np.linalg.norm(np.linalg.svd(np.float64(matrix), compute_uv=False)[rank:])


@pytest.mark.parametrize("rank, kept", [(3, 3), (0.21, 3), (1, 1), (0.1, 1)])
def test_low_rank_is_fitted_by_svd(rank, kept, rng):
    matrix = normal(rng, 10, 30)
    assert error_of(cp.LowRank(rank), matrix) == pytest.approx(tail(matrix, kept), rel=1e-5)
    assert cp.LowRank(1) != cp.LowRank(1.0)


def test_the_hand_over_from_dense_to_low_rank(rng):
    structure = cp.LowRank(2, hand_over=cp.HandOver(begin_step=2, frequency=2, decrement=0.4))
    layer = cp.ProjectionLayer(6, structure, input_dim=5)
    for step, alpha in [(1, 1), (2, 0.6), (4, 0.2), (6, 0)]:
        w = normal(rng, 5, 6)
        layer.theta["kernel/w"].assign(w)
        cp.update(layer, step)
        left, values, right = np.linalg.svd(np.float64(w))
        expected = alpha * w + (1 - alpha) * left[:, :2] * values[:2] @ right[:2]
        frozen = cp.freeze(layer, warn=False)
        assert_close([layer(np.eye(5)), frozen(np.eye(5))], [expected] * 2)
        assert frozen.structure == (cp.Dense() if alpha else cp.LowRank(2))


def test_without_refit_the_factors_are_fitted_once(rng):
    hand_over = cp.HandOver(begin_step=2, frequency=2, decrement=0.4, refit=False)
    layer = cp.ProjectionLayer(6, cp.LowRank(2, hand_over=hand_over), input_dim=5)
    for step, alpha in [(1, 1), (2, 0.6), (4, 0.2), (6, 0)]:
        w = normal(rng, 5, 6)
        layer.theta["kernel/w"].assign(w)
        cp.update(layer, step)
        if step <= 2:
            left, values, right = np.linalg.svd(np.float64(w))
        assert_close(
            layer(np.eye(5)), alpha * w + (1 - alpha) * left[:, :2] * values[:2] @ right[:2]
        )


def test_mixed_blocks(rng):
    structure, shape = cp.MixedBlock(2, num_bases=3), Shape(6, 8)
    blocks, mixer = normal(rng, 3, 4, 2), normal(rng, 2, 2, 3)
    expected = np.block([[mixer[i, j].sum() * blocks[:, :, j] for i in range(2)] for j in range(2)])
    assert_close(
        structure.to_dense({"block_matrices": blocks, "linear_mixer": mixer}, shape), expected
    )


def test_monarch_is_two_block_diagonal_factors_and_is_fitted_tile_by_tile(rng):
    structure, shape, matrix = cp.Monarch(2), Shape(8, 12), normal(rng, 8, 12)
    theta, order = start(structure, shape), np.arange(8).reshape(2, 2, 2).swapaxes(0, 1).ravel()
    left, right = (scipy.linalg.block_diag(*theta[name]) for name in ("left", "right"))
    assert_close(structure.to_dense(theta, shape), left[:, order] @ right)
    tails = [tail(tile, 2) for band in np.split(matrix, 2) for tile in np.split(band, 2, 1)]
    assert error_of(structure, matrix) == pytest.approx(np.linalg.norm(tails), rel=1e-5)


def test_clusters_are_the_means_of_their_weights_and_codes_are_packed(rng):
    structure, shape, matrix = cp.Clustered(5), Shape(40, 50), normal(rng, 40, 50)
    theta = structure.from_dense(matrix, shape)
    centres, codes = theta["codebook"][:, 0], theta["codes"]
    np.testing.assert_array_equal(codes, np.abs(matrix.reshape(-1, 1) - centres).argmin(1))
    assert_close(centres, np.array([matrix.ravel()[codes == k].mean() for k in range(5)]), 0.01)
    assert structure.cost(theta, shape).stored_bytes == 5 * 4 + 2000 * 3 // 8


def flags_of(structure):
    shape = Shape(40, 40)
    return structure.to_dense(start(structure, shape), shape).numpy() != 0


def test_fixed_patterns(rng):
    distance = np.abs((np.arange(40)[:, None] - np.arange(40) + 20) % 40 - 20)
    np.testing.assert_array_equal(flags_of(cp.BlockSparse(0.875, pattern="banded")), distance <= 2)
    world = flags_of(cp.BlockSparse(0.875, pattern="small_world"))
    assert world.sum(0).tolist() == [5] * 40 and world[distance <= 2].mean() == pytest.approx(
        0.8, abs=0.08
    )
    own = rng.random((20, 10)) < 0.3
    structure = cp.parse(repr(cp.BlockSparse.of(own, (2, 4))))
    np.testing.assert_array_equal(flags_of(structure), np.kron(own, np.ones((2, 4))))
    assert_close(
        structure.to_dense(structure.from_dense(np.ones((40, 40)), Shape(40, 40)), Shape(40, 40)),
        flags_of(structure),
        0,
    )


@pytest.mark.parametrize("block", [(1, 1), (3, 4)])
def test_to_and_from_scipy(block):
    matrix = scipy.sparse.random(20, 31, 0.05, "csr", np.float32, 0)
    structure, theta = cp.BlockSparse.from_scipy(matrix, block)
    layer = cp.ProjectionLayer(31, structure)
    layer.load_dense(matrix)
    found = [
        structure.to_dense(theta, Shape(20, 31)),
        structure.to_scipy(theta, Shape(20, 31)).toarray(),
        layer.to_dense(),
    ]
    assert_close(found, [matrix.toarray()] * 3, 0)


@each_kind
def test_a_subclass_that_changes_to_dense_alone_has_that_matrix_everywhere(structure, path, rng):
    def to_dense(self, theta, shape):
        return tf.sin(9 * type(structure).to_dense(self, theta, shape))

    changed = copy.copy(structure)
    object.__setattr__(
        changed, "__class__", type("_Bent", (type(structure),), {"to_dense": to_dense})
    )
    shape, x = cp.Shape(16, 16), normal(rng, 2, 16)
    theta = cast(changed.init(shape, Draw(rng, 0.3)), tf.float32)
    matrix = np.sin(9 * np.float64(structure.to_dense(theta, shape)))
    frozen, stored = changed.freeze(theta, shape)
    assert_close(changed.apply(theta, x, shape, path), x @ matrix)
    assert_close(changed.lookup(theta, tf.constant([3]), shape), matrix[3:4])
    assert_close(frozen.to_dense(stored, shape), matrix)
    assert_close(
        changed.to_dense(changed.decode(changed.encode(theta, shape), shape), shape), matrix
    )
