"""Several structured matrices in one flat `theta`, under keys such as "kernel/w"."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from compressproj.structures.base import Shape, Structure, Theta


class Matrix(NamedTuple):
    structure: Structure
    shape: Shape


def part(theta: Theta, name: str) -> dict[str, Any]:
    """The `theta` of the matrix `name`."""
    prefix = f"{name}/"
    return {k.removeprefix(prefix): v for k, v in theta.items() if k.startswith(prefix)}


def prefixed(name: str, theta: Theta) -> dict[str, Any]:
    """The inverse of `part`."""
    return {f"{name}/{key}": value for key, value in theta.items()}


def updates(matrices: Mapping[str, Matrix], theta: Theta, step: Any) -> dict[str, tf.Tensor]:
    """The entries of `theta` that the schedules may change at `step`, with their new values."""
    changes = {}
    for name, (structure, shape) in matrices.items():
        changes |= prefixed(name, structure.update(part(theta, name), step, shape))
    return changes
