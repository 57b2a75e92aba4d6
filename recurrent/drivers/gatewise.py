"""A product whose input is scaled anew for each gate, as under Keras' recurrent dropout."""

import functools

import tensorflow as tf

from compressproj import kernels
from compressproj.backend.einsum import Product, dense_product
from compressproj.core.theta import Theta
from compressproj.structures.matrices import Held, Matrix


def product(
    matrix: Matrix, theta: Theta, path: str, scales: tf.Tensor, transposed: bool = False
) -> Product:
    """Gate g of the result is gate g of `(x · scales[g]) W`. `scales[g]` broadcasts against x."""
    gates = list(zip(_each_gate(matrix, theta, path, transposed), tf.unstack(scales), strict=True))

    def forward(x: tf.Tensor) -> tf.Tensor:
        return tf.concat([multiply(x * scale) for multiply, scale in gates], -1)

    def backward(dy: tf.Tensor) -> tf.Tensor:
        parts = zip(gates, tf.split(dy, len(gates), -1), strict=True)
        return tf.add_n([multiply(part) * scale for (multiply, scale), part in parts])

    return backward if transposed else forward


def weight_gradient(
    matrix: Matrix, theta: Theta, path: str, scales: tf.Tensor, x: tf.Tensor, dy: tf.Tensor
) -> dict[str, tf.Tensor]:
    """`Structure.weight_gradient` for that product."""
    variables = matrix.structure.variables(matrix.shape)
    weights = {name: theta[name] for name, variable in variables.items() if variable.trainable}
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(weights)
        y = product(matrix, theta, path, scales)(x)
    return tf.nest.map_structure(tf.convert_to_tensor, tape.gradient(y, weights, dy))


def _each_gate(matrix: Matrix, theta: Theta, path: str, transposed: bool) -> list[Product]:
    structure, shape = matrix
    operand = Held(structure, shape, theta).operand()
    if operand and path == "native":
        return [
            functools.partial(kernels.product, operand=gate, transposed=transposed)
            for gate in kernels.by_gate(operand)
        ]
    if operand or path == "reference":
        gates = tf.split(structure.to_dense(theta, shape), shape.groups, 1)
        return [dense_product(gate, transposed) for gate in gates]

    # A factored matrix cannot be cut by its outputs, so each gate takes the whole product.
    whole = structure.product(theta, shape, path, transposed)

    def one_gate(gate: int, x: tf.Tensor) -> tf.Tensor:
        begin, end = gate * shape.units, (gate + 1) * shape.units
        if transposed:
            return whole(tf.pad(x, [*[(0, 0)] * (x.shape.rank - 1), (begin, shape.outputs - end)]))
        return whole(x)[..., begin:end]

    return [functools.partial(one_gate, gate) for gate in range(shape.groups)]
