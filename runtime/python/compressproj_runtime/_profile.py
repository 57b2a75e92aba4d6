"""Times the int8 kernels on this machine, so that `cp.shrink` can search for it elsewhere."""

import functools
import platform
from typing import Any

import numpy as np
from compressproj_timing import take_rounds, take_turn

from compressproj_runtime import _probes
from compressproj_runtime._model import Model
from compressproj_runtime._ports import Nest

FORMAT = 1

_SIZES = (32, 64, 128, 256, 512, 1024)  # the inputs of a matrix, which has twice as many outputs
_MANY_ROWS, _UNITS = 32, 128
_ROWS = (1, _MANY_ROWS)
_DENSITIES = {
    "dense": [1.0],
    "blocks": [0.03, 0.1, 0.25, 0.5, 0.75],
    "runs": [0.125, 0.25, 0.5],
    "single": [0.03, 0.1, 0.25],
    "codes": [1.0],
}
_ROUNDS, _TURN = 8, 0.0005  # A turn is in seconds.


def profile() -> dict[str, Any]:
    """Times the runtime's int8 kernels on one thread of this machine, which takes a few seconds.

    Give the result to `cp.shrink` as its `profile`, to search on another machine for the model
    that is fastest on this one. `python -m compressproj_runtime --profile FILE` writes the same
    data to a file.

    Returns:
        A dict that can be written as JSON. It names the `machine`, and gives the seconds of matrix
            `products` by pattern, density and size, of recurrent units and of an activation.

    Examples:
        >>> times = rt.profile()
        >>> list(times["products"])
        ['dense', 'blocks', 'runs', 'single', 'codes']
    """
    plain = Model(_probes.function("tanh", 4 * _UNITS))
    products = {
        pattern: [[_product(pattern, density, size) for size in _SIZES] for density in densities]
        for pattern, densities in _DENSITIES.items()
    }
    cells = {gates: _cell(name) for name, gates in _probes.GATES.items()}
    probes = [model for rows in products.values() for row in rows for model in row]
    seconds = _least_seconds([plain, *cells.values(), *probes])
    return {
        "format": FORMAT,
        "machine": f"{platform.system()} {platform.machine()}, {plain.int8_instruction_set}",
        "weights": [2 * size**2 for size in _SIZES],
        "rows": list(_ROWS),
        "products": {
            pattern: {
                "densities": densities,
                "seconds": [[seconds[model] for model in row] for row in products[pattern]],
            }
            for pattern, densities in _DENSITIES.items()
        },
        "unit_seconds": {
            str(gates): seconds[model][1] / _MANY_ROWS / _UNITS for gates, model in cells.items()
        },
        "function_seconds": seconds[plain][1],
    }


def _product(pattern: str, density: float, size: int) -> Model:
    rng, kept = np.random.default_rng(0), None
    if pattern == "runs":
        ranks = rng.random((size // 32, 32, 2 * size)).argsort(1)
        kept = ranks.reshape(size, -1) < 32 * density
    elif pattern in ("blocks", "single"):
        grid = (size // 4, size // 8) if pattern == "blocks" else (size, 2 * size)
        kept = rng.random(grid) < density
    matrix = _probes.matrix(size, 2 * size, kept, values=16 if pattern == "codes" else 127)
    return Model(_probes.product(matrix, size, 2 * size))


def _cell(cell: str) -> Model:
    """Only its gates take time, since its matrix keeps one block."""
    outputs = _UNITS * _probes.GATES[cell]
    kept = np.zeros((_UNITS // 4, outputs // 16), bool)
    kept[0, 0] = True
    return Model(_probes.cell(cell, _probes.matrix(_UNITS, outputs, kept), _UNITS))


def _least_seconds(models: list[Model]) -> dict[Model, list[float]]:
    """For one row, and for many. Other work only ever adds time, and so the best round counts."""
    turns = {
        (model, rows): functools.partial(_probe, model, rows) for model in models for rows in _ROWS
    }
    seconds = take_rounds(turns, _ROUNDS)
    return {model: [min(seconds[model, rows]) for rows in _ROWS] for model in models}


def _probe(model: Model, rows: int) -> list[float]:
    x = np.random.default_rng(0).standard_normal((1, rows, *model.inputs[0].shape), np.float32)
    return [float(median_seconds(model, x, _TURN)[0])]


def median_seconds(model: Model, inputs: Nest, turn: float, threads: int = 1) -> np.ndarray:
    """Each operation's median over `turn` seconds, by the runtime's clock, which omits Python."""
    runs: list[np.ndarray] = []
    take_turn(lambda: runs.append(model.seconds(inputs, threads=threads)), turn, fewest=5)
    return np.median(runs, axis=0)
