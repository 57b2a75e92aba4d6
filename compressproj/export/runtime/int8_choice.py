"""Chooses which matrices of the runtime's file go into int8, and checks those."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterable, Sequence

import keras
import numpy as np

from compressproj.export import int8_error
from compressproj.export.formats import Format
from compressproj.export.int8_error import Arrays, Examples, Run, Spread
from compressproj.models import comparing, signatures
from compressproj.program import file, quantization
from compressproj.program import operations as op
from compressproj.program.matrices import Stages
from compressproj.program.program import Port, Program
from compressproj.program.quantization import Candidate, Quantizer
from compressproj.program.ranges import Range

Candidates = tuple[Candidate, ...]

_MADE_UP_STEPS = 128


def quantized(program: Program, export: Format) -> Program:
    """The program with each matrix in int8 that gains by it, and is safe so.

    One warning names the others, but for those that are too small to matter.
    """
    quantizer, tolerance = Quantizer(program), export.tolerance
    held = [each for each in quantizer.candidates if each.in_int8]
    unfit = f"it has more than {quantization.MOST_INPUTS:,} inputs or holds NaN or an infinity."
    reasons = {each: unfit for each in quantizer.candidates if not each.in_int8}
    for each in held:
        if each.name in export.rounded:
            each.keep_rounded()
    # Where the model itself rounds weights and inputs, int8 is what it computes.
    trained = tuple(each for each in held if export.rounded.get(each.name))
    free = [each for each in held if each not in trained and each.saves]

    can_run = _can_run()
    examples = _examples(program, export) if can_run else None
    spreads = _spreads(program, free, examples) if examples else {}
    for each in free:
        if (spread := spreads.get(each)) and spread.squares.any():
            each.equalize(spread.mean, np.sqrt(spread.variance))
        elif each.range != Range.BOUNDED and tolerance < math.inf:
            reasons[each] = _unbounded(export, can_run)
    chosen = tuple(each for each in free if each.saves and each not in reasons)

    if can_run and chosen and tolerance < math.inf:
        exact = _opened(quantizer.program(trained))
        pieces = examples or _made_up(program, export, exact)

        @functools.cache
        def error(some: Candidates) -> float:
            rounded = _opened(quantizer.program(trained + some))
            return int8_error.error(pieces, exact, rounded, centred=bool(examples))

        reasons |= {
            each: f"its rounding alone gives the outputs an error of {off:.1%}. A tolerance above "
            f"{tolerance:g} may let it in."
            for each, off in _too_lossy_in_all(chosen, error, tolerance).items()
        }
    chosen = trained + tuple(each for each in chosen if each not in reasons)
    if can_run and export.check:
        _check_products(chosen)
    _warn(reasons)
    return quantizer.program(chosen)


def _can_run() -> bool:
    try:
        import compressproj_runtime  # noqa: F401
    except ImportError:  # It was installed without a compiler.
        return False
    return True


def _unbounded(export: Format, can_run: bool) -> str:
    """Why a matrix whose inputs were not measured stays in floats."""
    start = "nothing in the model bounds its inputs"
    if not can_run:
        return f"{start}, and no sample can be measured until compressproj_runtime is compiled."
    if export.sample is None:
        return f"{start}. A sample of real inputs may let it in."
    return f"{start}, and they do not vary in the sample. More examples may let it in."


def _warn(reasons: dict[Candidate, str]) -> None:
    names: dict[str, dict[str, None]] = {}
    for candidate, reason in reasons.items():
        names.setdefault(reason, {})[candidate.name] = None
    lines = [
        f"- A matrix of {', '.join(own)} stays in float32, since {reason}"
        for reason, own in names.items()
    ]
    if lines:
        warnings.warn("\n".join(["export in int8:", *lines]), stacklevel=6)


def _opened(program: Program) -> Run:
    """Runs the program. Each output comes as rows of all its features."""
    import compressproj_runtime

    outputs = [port._replace(shape=(port.value.width,), steps_axis=1) for port in program.outputs]
    numbers = (list(range(len(ports))) for ports in (program.inputs, outputs))
    content = file.content(dataclasses.replace(program, outputs=outputs), *numbers)
    return compressproj_runtime.load(content)


def _examples(program: Program, export: Format) -> Examples | None:
    if export.sample is None:
        return None
    width = sum(value.width for each in program.operations for value in each.results)
    cut = not program.first_obstacle() and not any(p.declared_steps for p in program.inputs)
    products = [each for each in program.operations if isinstance(each, op.Multiply)]
    work = sum(matrix.bytes // 4 for each in products for matrix in each.stages.matrices)
    sequences = [cut and port.value.sequence and port.steps_axis == 1 for port in program.inputs]
    return Examples(export.sample, width + 1, sequences, work + 1)


def _made_up(program: Program, export: Format, exact: Run) -> list[tuple[int, Arrays]]:
    """Inputs that stand in for a sample, if the model takes them."""
    made = signatures.made_up(export.specs, batch=4)
    inputs = [np.asarray(x) for x in keras.tree.flatten(made)]
    if not program.first_obstacle():  # The first steps will do.
        pairs = zip(inputs, program.inputs, strict=True)
        inputs = [
            x[:, :_MADE_UP_STEPS] if p.value.sequence and p.steps_axis == 1 else x for x, p in pairs
        ]
    try:
        exact(inputs)
    except ValueError:
        return []
    return [(0, inputs)]


def _spreads(
    program: Program, candidates: Iterable[Candidate], examples: Examples
) -> dict[Candidate, Spread]:
    """The spread of each matrix's inputs, from a copy of the program that outputs those inputs."""
    operations, values, readers = list(program.operations), [], []
    for candidate in candidates:
        for _, source, before in candidate.uses:
            if source is None:
                continue
            rows = source
            if before.items:
                rows = op.Value(source.width // before.inputs * before.outputs, source.sequence)
                product = op.Multiply(before, op.NO_FLOATS, inputs=[source], results=[rows])
                operations.append(product)
            values.append(rows)
            readers.append(candidate)
    if not values:
        return {}
    spreads = {candidate: Spread() for candidate in readers}
    run = _opened(Program(program.inputs, operations, _ports(values)))
    for _, inputs in examples:
        for candidate, found in zip(readers, run(inputs), strict=True):
            spreads[candidate].add(found.reshape(-1, candidate.in_floats.sizes[0]))
    return spreads


def _too_lossy_in_all(
    candidates: Candidates, error: Callable[[Candidates], float], tolerance: float
) -> dict[Candidate, float]:
    """The matrices past the tolerance, and the next worst until the rest are within twice it."""
    limit = tolerance
    while True:
        lossy = _too_lossy(candidates, error, limit)
        if error(tuple(each for each in candidates if each not in lossy)) <= 2 * tolerance:
            return lossy
        limit *= 0.8


def _too_lossy(
    candidates: Candidates, error: Callable[[Candidates], float], limit: float
) -> dict[Candidate, float]:
    """The matrices whose rounding alone gives an `error` past the limit, each with that error.

    The errors of rounding add up. So a group that passes as a whole is not looked into, and a
    large model with few such matrices takes few runs.
    """
    if not candidates or (found := error(candidates)) <= limit:
        return {}
    if len(candidates) == 1:
        return {candidates[0]: found}
    first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
    return _too_lossy(first, error, limit) | _too_lossy(second, error, limit)


def _check_products(chosen: Sequence[Candidate]) -> None:
    """The program in floats gave the model's outputs, so only its products are left to check."""
    for candidate in chosen:
        assert candidate.in_int8
        item = candidate.in_int8._replace(after=None)  # Large means would hide a wrong product.
        row = np.random.default_rng(0).standard_normal(item.sizes[0], np.float32)
        x, y = (op.Value(size, False) for size in item.sizes)
        product = op.Multiply(Stages(x.width, (item,)), op.NO_FLOATS, inputs=[x], results=[y])
        (found,) = _opened(Program(_ports([x]), [product], _ports([y])))([row[None]])
        if comparing.deviation(found[0], quantization.twin_product(item, row)) > 1e-5:
            raise ValueError(
                f"Cannot export {candidate.name} as runtime: its int8 product differs from the "
                "same in NumPy. Please report this, and meanwhile do not quantize."
            )


def _ports(values: Sequence[op.Value]) -> list[Port]:
    return [Port(f"rows {i}", "float32", 0, (v.width,), v) for i, v in enumerate(values)]
