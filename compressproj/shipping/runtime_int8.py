"""Chooses which matrices of the runtime's file go into int8, and checks those."""

import warnings
from collections.abc import Sequence

import keras
import numpy as np

from compressproj.models import comparing
from compressproj.shipping.program import file, quantizing
from compressproj.shipping.program import operations as op
from compressproj.shipping.program.matrices import Multiplication, Stages, StoredMatrix
from compressproj.shipping.program.operations import Program
from compressproj.shipping.program.quantizing import Candidate, Quantizer
from compressproj.shipping.program_format import ProgramFormat

MOST_ROWS = 256  # Of a sample, only so many are measured.
_LARGE_ERROR = 0.1

Inputs = list[np.ndarray]


def quantized(format: ProgramFormat, tested: Inputs | None) -> Program:
    """The format's program in int8. `tested` are the inputs on which its floats were checked.

    One warning names the matrices that stay in float32, and says so if the outputs move far.
    """
    quantizer, tolerance = Quantizer(format.program), format.request.tolerance
    chosen = [candidate for candidate in quantizer.candidates if candidate.in_int8]
    notes = [
        f"- A matrix of {candidate.name} stays in float32, since it has more than "
        f"{quantizing.MOST_INPUTS:,} inputs or holds NaN or an infinity."
        for candidate in quantizer.candidates
        if not candidate.in_int8
    ]
    given = format.request.sample
    sample = given and [np.asarray(x[:MOST_ROWS]) for x in keras.tree.flatten(given.first())]
    inputs = sample or tested
    if inputs and (expected := format.results(format.content(format.program), inputs)):

        def error(some: Sequence[Candidate]) -> float:
            found = format.results(format.content(quantizer.program(some)), inputs) or []
            return max(map(_error, found, expected))

        lossy = quantizing.too_lossy(chosen, error, tolerance) if sample else {}
        notes += [
            f"- A matrix of {candidate.name} stays in float32, since its rounding alone moves the "
            f"outputs by {off:.1%}. A tolerance above {tolerance:g} may let it in."
            for candidate, off in lossy.items()
        ]
        chosen = [candidate for candidate in chosen if candidate not in lossy]
        if tested:
            _check_products(format, chosen)
        if (off := error(chosen)) > _LARGE_ERROR:
            notes.append(
                f"- The outputs of a test batch move by {off:.0%}. Measure the export's quality; "
                "a sample, a lower tolerance or cp.with_rounding may help."
            )
    elif sample:
        notes.append("- The sample was not measured, since compressproj_runtime is not compiled.")
    if notes:
        warnings.warn("\n".join(["export in int8:", *notes]), stacklevel=5)
    return quantizer.program(chosen)


def _error(found: np.ndarray, expected: np.ndarray) -> float:
    """The norm of the difference over that of `expected`; for ids and flags, the share changed."""
    if expected.dtype.kind != "f":
        return np.count_nonzero(found != expected) / max(expected.size, 1)
    finite = np.isfinite(expected)
    ours, theirs = np.float64(found[finite]), np.float64(expected[finite])
    off = np.linalg.norm(ours - theirs) / max(float(np.linalg.norm(theirs)), 1e-30)
    return float(off) if np.isfinite(off) else np.inf


def _check_products(format: ProgramFormat, chosen: Sequence[Candidate]) -> None:
    """The program in floats gave the model's outputs, so only its products are left to check."""
    import compressproj_runtime

    for candidate in chosen:
        assert candidate.in_int8
        program = _product_alone(candidate.in_int8)
        row = np.random.default_rng(0).standard_normal(program.inputs[0].shape, np.float32)
        found = compressproj_runtime.load(file.content(program, 0, 0))(row[None])[0]
        if comparing.deviation(found, quantizing.twin_product(candidate.in_int8, row)) > 1e-5:
            raise ValueError(
                f"Cannot export {candidate.name} as {format.NAME}: its int8 product differs from "
                "the same in NumPy. Please report this, and meanwhile do not quantize."
            )


def _product_alone(matrix: StoredMatrix) -> Program:
    transposed = bool(matrix.scales and matrix.scales.by_input)
    stages = Stages(
        matrix.outputs if transposed else matrix.inputs, (Multiplication(matrix, transposed),)
    )
    x, y = op.Value(stages.inputs, False), op.Value(stages.outputs, False)
    ports = [[op.Port("row", "float32", 0, (value.width,), value)] for value in (x, y)]
    return Program(ports[0], [op.Multiply(stages, op.NO_FLOATS, inputs=[x], results=[y])], ports[1])
