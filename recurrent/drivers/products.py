"""The products with a cell's matrices, with and without Keras' dropout.

That dropout is a scale on a matrix's input. Where each gate has a scale of its own, gate g of the
product is gate g of `(x · scales[g]) W`.
"""

import functools

import tensorflow as tf

from compressproj import kernels
from compressproj.backend.einsum import Product
from compressproj.core.checks import one_of
from compressproj.core.theta import Tensors, part
from compressproj.structures.matrices import Held
from compressproj.structures.stages import DenseStage
from recurrent.cells.base import Cell, Multiply
from recurrent.drivers.arguments import Settings


def held(cell: Cell, name: str, theta: Tensors) -> Held:
    """One of a cell's matrices, with its part of the cell's `theta`."""
    return Held(*cell.matrices[name], part(theta, name))


def hoisted(
    settings: Settings, name: str, theta: Tensors, x: tf.Tensor, time_axis: int
) -> tf.Tensor:
    """The product of a whole sequence, before the loop."""
    matrix, scale = held(settings.cell, name, theta), settings.scales.get(name)
    if scale is not None:
        scale = tf.expand_dims(scale, time_axis - 3)
        if scale.shape.rank == 4:
            return _gatewise(matrix, settings.path, scale)(x)
        x = x * scale
    return matrix.structure.apply(matrix.theta, x, matrix.shape, settings.path)


def inner(settings: Settings, theta: Tensors, transposed: bool) -> Multiply:
    """The products inside the loop. What depends on `theta` alone is done once, here."""
    names = settings.cell.inner_matrices
    products = {name: _inner(settings, name, theta, transposed) for name in names}
    return lambda name, x: products[one_of("matrix of a step", name, products)](x)


def weight_gradient(
    settings: Settings, name: str, theta: Tensors, x: tf.Tensor, dy: tf.Tensor
) -> Tensors:
    """The gradient of a matrix inside the loop, from the time-major sequences of its products."""
    matrix, scale = held(settings.cell, name, theta), settings.scales.get(name)
    if scale is None or scale.shape.rank != 3:
        x = x if scale is None else x * scale
        return matrix.structure.weight_gradient(matrix.theta, x, dy, matrix.shape, settings.path)
    variables = matrix.structure.variables(matrix.shape)
    weights = {key: matrix.theta[key] for key, variable in variables.items() if variable.trainable}
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        y = _gatewise(matrix, settings.path, scale)(x)
    return tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(y, weights, dy))


def _inner(settings: Settings, name: str, theta: Tensors, transposed: bool) -> Product:
    matrix, scale = held(settings.cell, name, theta), settings.scales.get(name)
    if scale is not None and scale.shape.rank == 3:
        return _gatewise(matrix, settings.path, scale, transposed)
    product = matrix.structure.product(matrix.theta, matrix.shape, settings.path, transposed)
    if scale is None:
        return product
    return lambda x: product(x) * scale if transposed else product(x * scale)


def _gatewise(matrix: Held, path: str, scales: tf.Tensor, transposed: bool = False) -> Product:
    """The product with a scale for each gate. `scales[g]` broadcasts against x."""
    gates = list(zip(_each_gate(matrix, path, transposed), tf.unstack(scales), strict=True))

    def forward(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([multiply(x * scale) for multiply, scale in gates], -1)

    def backward(dy: tf.Tensor) -> tf.Tensor:
        pieces = zip(gates, tf.split(dy, len(gates), -1), strict=True)
        return tf.add_n([multiply(piece) * scale for (multiply, scale), piece in pieces])

    return backward if transposed else forward


def _each_gate(matrix: Held, path: str, transposed: bool) -> list[Product]:
    structure, shape, native = matrix.structure, matrix.shape, matrix.operand()
    if native and path == "native":
        return [
            functools.partial(kernels.product, operand=gate, transposed=transposed)
            for gate in kernels.by_gate(native)
        ]
    if native or path == "reference":
        gates = tf.split(structure.to_dense(matrix.theta, shape), shape.groups, 1)
        return [DenseStage(gate).einsum(transposed) for gate in gates]

    # A factored matrix cannot be cut by its outputs, so each gate takes the whole product.
    whole = structure.product(matrix.theta, shape, path, transposed)

    def one_gate(gate: int, x: tf.Tensor) -> tf.Tensor:
        begin, end = gate * shape.units, (gate + 1) * shape.units
        if transposed:
            return whole(tf.pad(x, [*[(0, 0)] * (x.shape.rank - 1), (begin, shape.outputs - end)]))
        return whole(x)[..., begin:end]

    return [functools.partial(one_gate, gate) for gate in range(shape.groups)]
