"""Counts what each layer stores: the `layers` of a report."""

from collections.abc import Mapping, Sequence

import keras
import numpy as np
from keras.layers import Layer

from compressproj.models import tree
from compressproj.reporting import figures
from compressproj.reporting.rows import Row
from compressproj.structures.fitting import relative_error
from compressproj.structures.matrices import Held

Vectors = Sequence[keras.Variable | np.ndarray]  # a layer's weights that are no matrices
Contents = dict[str, tuple[dict[str, Held], Vectors]]  # each layer's matrices and vectors

TOTALS = ("parameters", "dense_parameters", "stored_bytes", "multiply_adds")


def contents(model: Layer) -> Contents:
    """The weights of each layer, by its path. A shared weight goes to the first that holds it."""
    found: Contents = {}
    owners: dict[int, Layer] = {}
    for path, layer in tree.walk(model):
        matrices = {
            name: held
            for name, held in tree.matrices(layer).items()
            if owners.setdefault(id(held.source), layer) is layer
        }
        vectors = [v for v in tree.vectors(layer) if owners.setdefault(id(v), layer) is layer]
        if matrices or vectors:
            found[f"{path} ({len(found)})" if path in found else path] = matrices, vectors
    return found


def rows(layers: Contents, baseline: Contents | None = None) -> list[Row]:
    """One row a layer. Errors are against the matrices of the same name in `baseline`."""
    return [
        _row(name, matrices, vectors, (baseline or {}).get(name, ({}, []))[0])
        for name, (matrices, vectors) in layers.items()
    ]


def totals(layers: Sequence[Row]) -> Row:
    total = {key: sum(row[key] for row in layers) for key in TOTALS}
    return total | _summary([matrix for row in layers for matrix in row["matrices"]])


def _row(
    name: str, matrices: Mapping[str, Held], vectors: Vectors, baseline: Mapping[str, Held]
) -> Row:
    described = [_matrix(key, held, baseline.get(key)) for key, held in matrices.items()]
    arrays = [np.asarray(vector) for vector in vectors]
    count, size = sum(a.size for a in arrays), sum(a.nbytes for a in arrays)
    row: Row = {"name": name} | _summary(described)
    of_vectors = {"parameters": count, "dense_parameters": count, "stored_bytes": size}
    for key in TOTALS:
        row[key] = of_vectors.get(key, 0) + sum(matrix[key] for matrix in described)
    dense_bytes = size + sum(matrix["dense_bytes"] for matrix in described)
    ratio = dense_bytes / max(row["stored_bytes"], 1)
    return row | {"compression_ratio": ratio, "matrices": described}


def _summary(matrices: Sequence[Row]) -> Row:
    """The sparsity and error of several matrices together, and their structures."""
    structures = dict.fromkeys(matrix["structure"] for matrix in matrices)
    compressed = [structure for structure in structures if structure != "Dense()"]
    zeros, size = (sum(matrix[key] for matrix in matrices) for key in ("zeros", "dense_parameters"))
    compared = [(m["error"], m["baseline_norm"]) for m in matrices if m["error"] is not None]
    errors, norms = np.array(compared, float).reshape(-1, 2).T
    return {
        "structure": " + ".join(compressed or structures),
        "zeros": zeros,
        "sparsity": zeros / max(size, 1),
        "error": relative_error(norms * (1 + errors), norms) if compared else None,
    }


def _matrix(name: str, held: Held, baseline: Held | None) -> Row:
    form, size = figures.form_of(held), held.shape.inputs * held.shape.outputs
    trained = next(key for key, v in held.structure.variables(held.shape).items() if v.trainable)
    row = held.structure.cost(held.theta, held.shape)._asdict() | {
        "name": name,
        "structure": repr(held.structure),
        "shape": list(form.shape),
        "dense_parameters": size,
        "dense_bytes": size * np.asarray(held.theta[trained]).itemsize,
        "error": None,
        "baseline_norm": None,
    }
    if baseline:
        row |= figures.comparison(form, figures.form_of(baseline))
    return row | figures.pattern(form)
