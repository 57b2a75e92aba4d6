"""Fits factors to a dense matrix."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core import deadline
from compressproj.core.theta import Arrays, Theta
from compressproj.structures.objective import Objective


def least_squares(
    to_dense: Callable[[Theta], tf.Tensor],
    start: dict[str, np.ndarray],
    names: Sequence[str],
    matrix: np.ndarray,
    iterations: int = 500,
) -> dict[str, np.ndarray]:
    """Moves the entries `names` of `start` to a local minimum of `‖to_dense(theta) − matrix‖`."""
    from scipy import optimize  # Slow to import, and seldom needed.

    ends = np.cumsum([start[name].size for name in names])[:-1]
    norm = float(np.sum(np.square(matrix, dtype=np.float64))) or 1.0

    def unflatten(flat: np.ndarray) -> dict[str, np.ndarray]:
        parts = zip(names, np.split(flat, ends), strict=True)
        return {name: part.reshape(start[name].shape) for name, part in parts}

    def error_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
        deadline.check()
        weights = {name: tf.constant(value) for name, value in unflatten(flat).items()}
        with tf.GradientTape() as tape:
            tape.watch(weights)
            error = tf.reduce_sum(tf.square(to_dense(fixed | weights) - matrix)) / norm
        gradients = tape.gradient(error, [weights[name] for name in names])
        return float(error), np.concatenate([np.ravel(tf.convert_to_tensor(g)) for g in gradients])

    fixed = {k: v.astype(np.float64) if v.dtype.kind == "f" else v for k, v in start.items()}
    with tracing.eagerly():
        result = optimize.minimize(
            error_and_gradient,
            np.concatenate([fixed[name].ravel() for name in names]),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": iterations, "ftol": 1e-15, "gtol": 1e-12},
        )
    return start | unflatten(result.x.astype(matrix.dtype))


def whitened(
    to_dense: Callable[[Theta], tf.Tensor], start: Arrays, names: Sequence[str], goal: Objective
) -> Arrays:
    """`least_squares` for the error of an objective."""
    gram = goal.gram
    root = None if gram.correlation is None else gram.through(np.sqrt, np.eye(len(gram.norms)))

    def whiten(matrix: tf.Tensor | np.ndarray) -> tf.Tensor:
        scaled = tf.cast(matrix, tf.float64) * goal.scales.astype(np.float64)
        return scaled if root is None else tf.matmul(root, scaled)

    with tracing.eagerly():
        target = whiten(goal.target).numpy()
    found = least_squares(lambda t: whiten(to_dense(t)), start, names, target, 5 * goal.rounds)
    return {name: np.asarray(value, start[name].dtype) for name, value in found.items()}


def whitened_svd(goal: Objective, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """The two factors of that rank whose product has the least error."""
    roots = np.sqrt(goal.importance / goal.importance.mean())
    white = goal.gram.through(np.sqrt, goal.target * goal.gram.norms * roots)
    deadline.check()
    _, values, right = np.linalg.svd(white, full_matrices=False)
    # The factors share each singular value, which keeps both in a range that int8 can hold.
    shares = np.sqrt(np.maximum(values[:rank], 1e-6 * values[0] or 1))
    u, v = goal.target * roots @ right[:rank].T / shares, shares[:, None] * right[:rank] / roots
    balance = np.sqrt(np.linalg.norm(v) / (np.linalg.norm(u) or 1))
    return u * balance, v / balance


def truncated_svd(matrices: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Two factors of equal norm, whose product is the closest of that rank to each matrix."""
    left, values, right = np.linalg.svd(matrices.astype(np.float64), full_matrices=False)
    roots = np.sqrt(values[..., None, :rank])
    factors = left[..., :rank] * roots, roots.swapaxes(-1, -2) * right[..., :rank, :]
    return factors[0].astype(matrices.dtype), factors[1].astype(matrices.dtype)


def relative_error(matrix: np.ndarray, original: np.ndarray) -> float:
    """The Frobenius norm of the difference, over that of `original`."""
    return float(np.linalg.norm(matrix - original) / (np.linalg.norm(original) or 1))
