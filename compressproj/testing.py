"""The conformance check that every structure passes, a user's own included."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from compressproj import kernels
from compressproj.compat.tracing import arrays
from compressproj.core.checks import one_of
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays, Draw, TensorLike, Tensors, cast
from compressproj.structures import Structure, parsing

__all__ = ["check_structure"]

_ROUNDING = {"float64": 2.0**-53, "float32": 2.0**-24, "bfloat16": 2.0**-8, "float16": 2.0**-11}


def check_structure(
    structure: Structure,
    shapes: Sequence[tuple[int, ...]] = ((48, 96), (32, 128, 4)),
    *,
    paths: Sequence[str] | None = None,
    dtype: str = "float32",
    jit_compile: bool = False,
) -> None:
    """Checks that a structure agrees with its own dense matrix, as `to_dense` gives it.

    Call this in the tests of a structure or a score of your own. The check covers the outputs and
    gradients on each path, the sizes of the stages, the look-up of rows, saving, freezing and
    `from_dense`. The structure must also print as the call that builds it.

    Args:
        structure: The structure to check.
        shapes: The sizes to check at, each `(inputs, outputs)` or `(inputs, outputs, groups)`.
        paths: A list of the ways of multiplying to check, from `"reference"`, `"einsum"` and
            `"native"`. By default all three are checked, but `"native"` only in float32, outside
            XLA, and where its kernels load.
        dtype: The dtype of the products, which also sets their tolerance: `"float64"`,
            `"float32"`, `"bfloat16"` or `"float16"`.
        jit_compile: Whether to compile the products and gradients with XLA.

    Raises:
        AssertionError: If a part of the structure disagrees. The message names that part.
        ValueError: If the structure does not fit one of `shapes`, `cp.parse` cannot read what it
            prints as, or one of `paths` cannot run.

    Examples:
        >>> cp.testing.check_structure(cp.LowRank(2), shapes=[(4, 8)])
        >>> class TwiceTooLarge(cp.Dense):
        ...     def stages(self, theta, shape):
        ...         return (cp.stages.DenseStage(2 * theta["w"]),)
        >>> cp.testing.check_structure(TwiceTooLarge(), shapes=[(4, 8)])
        Traceback (most recent call last):
        AssertionError: lookup of TwiceTooLarge() at 4 → 8 is ...
    """
    one_of("dtype", dtype, _ROUNDING)
    if isinstance(paths, str):
        raise ValueError(f"paths must be a list, got {paths!r}; write paths=[{paths!r}].")
    if paths is None:
        native = dtype == "float32" and not jit_compile and not kernels.load().problem
        paths = ["reference", "einsum", *(["native"] if native else [])]
    if parsing.parse(repr(structure)) != structure:
        raise AssertionError(f"{structure} does not print as the call that builds it.")
    for sizes in shapes:
        shape = Shape(*sizes)
        theta = structure.init(shape, Draw(np.random.default_rng(0), 0.1))
        _check_sizes(structure, theta, shape)
        _check_storage(structure, theta, shape)
        for path in paths:
            _check_products(structure, theta, shape, path, dtype, jit_compile)


def _check_sizes(structure: Structure, theta: Arrays, shape: Shape) -> None:
    sizes = [stage.sizes for stage in structure.stages(cast(theta, tf.float32), shape)]
    taken, given = [inputs for inputs, _ in sizes], [outputs for _, outputs in sizes]
    if sizes and [shape.inputs, *given] != [*taken, shape.outputs]:
        chain = ", ".join(f"{inputs} → {outputs}" for inputs, outputs in sizes)
        raise AssertionError(f"The stages of {structure} are {chain}, which do not make {shape}.")


def _check_storage(structure: Structure, theta: Arrays, shape: Shape) -> None:
    def dense(holder: Structure, values: Arrays) -> np.ndarray:
        return np.asarray(holder.to_dense(cast(values, tf.float64), shape))

    def check_layout(part: str, holder: Structure, values: Arrays) -> None:
        declared = {name: (v.shape, v.dtype) for name, v in holder.variables(shape).items()}
        given = {name: (np.shape(a), np.asarray(a).dtype.name) for name, a in values.items()}
        if given != declared:
            raise AssertionError(f"{part} of {structure} gave {given}, not {declared}.")

    where = f"of {structure} at {shape}"
    check_layout("init", structure, theta)
    matrix = dense(structure, theta)
    ids = np.array([[0, shape.inputs - 1], [shape.inputs // 2, 0]])
    assert_near(
        f"lookup {where}", structure.lookup(cast(theta, tf.float64), ids, shape), matrix[ids], 1e-12
    )
    results = {
        "decode": (structure, structure.decode(structure.encode(theta, shape), shape), 0.0),
        "freeze": (*structure.freeze(theta, shape), 1e-6),
        "from_dense": (structure, structure.from_dense(matrix.astype(np.float32), shape), 1e-4),
    }
    for part, (holder, values, tolerance) in results.items():
        check_layout(part, holder, values)
        assert_near(f"{part} {where}", dense(holder, values), matrix, tolerance)


def _check_products(
    structure: Structure, start: Arrays, shape: Shape, path: str, dtype: str, jit_compile: bool
) -> None:
    rng = np.random.default_rng(1)
    theta = cast(start, tf.as_dtype(dtype))
    x, dy = (tf.cast(rng.normal(size=(3, 7, n)), dtype) for n in (shape.inputs, shape.outputs))
    names = [name for name, variable in structure.variables(shape).items() if variable.trainable]

    def compute(theta: Tensors, x: tf.Tensor, dy: tf.Tensor) -> Tensors:
        weights = {name: theta[name] for name in names}
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            y = structure.apply(theta, x, shape, path)
        dx, dweights = tape.gradient(y, [x, weights], dy)
        by_hand = structure.weight_gradient(theta, x, dy, shape, path)
        return {
            "apply": y,
            "the gradient of x": dx,
            "input_gradient": structure.input_gradient(theta, dy, shape, path),
            **{f"the gradient of {n}": tf.convert_to_tensor(dweights[n]) for n in names},
            **{f"weight_gradient for {n}": tf.convert_to_tensor(by_hand[n]) for n in names},
        }

    given = (tf.function(compute, jit_compile=True) if jit_compile else compute)(theta, x, dy)

    exact, exact_x, exact_dy = cast(theta, tf.float64), *(np.float64(t) for t in (x, dy))
    with tf.GradientTape() as tape:
        tape.watch([exact[name] for name in names])
        matrix = structure.to_dense(exact, shape)
    dmatrix = tf.constant(np.einsum("abi,abo->io", exact_x, exact_dy))
    dweights = tape.gradient(matrix, {name: exact[name] for name in names}, dmatrix)
    expected = {"apply": exact_x @ matrix.numpy()}
    expected["the gradient of x"] = expected["input_gradient"] = exact_dy @ matrix.numpy().T
    for name, gradient in arrays({n: tf.convert_to_tensor(g) for n, g in dweights.items()}).items():
        expected[f"the gradient of {name}"] = expected[f"weight_gradient for {name}"] = gradient

    # A sum of n rounded terms is off by about √n roundings. Narrow floats are summed in float32.
    terms = math.sqrt(max(shape.inputs, shape.outputs)) if dtype in ("float32", "float64") else 1
    for part, value in expected.items():
        where = f"{part} of {structure} at {shape} on the {path} path"
        assert_near(where, given[part], value, 8 * terms * _ROUNDING[dtype])


def assert_near(what: str, given: TensorLike, expected: np.ndarray, tolerance: float) -> None:
    given = np.asarray(given, np.float64)
    if given.shape != expected.shape:
        raise AssertionError(f"{what} has the shape {given.shape}, not {expected.shape}.")
    wrong = ~(np.abs(given - expected) <= tolerance * np.abs(expected).max(initial=0))
    if wrong.any():
        at = tuple(int(i) for i in np.argwhere(wrong)[0])
        raise AssertionError(f"{what} is {given[at]:.6g} at {at}, not {expected[at]:.6g}.")
