"""Makes an attention's queries, keys and values by one product, and has it read them in place."""

import dataclasses
import posixpath
from collections.abc import Hashable, Sequence

import numpy as np

from compressproj.program import operations as op
from compressproj.program.matrices import (
    Codebook,
    Multiplication,
    Pattern,
    Selection,
    Stages,
    StoredMatrix,
)
from compressproj.program.operations import Operation, Value
from compressproj.program.program import Program

_STARTS = ("query_start", "key_start", "value_start")


def merged_projections(program: Program) -> Program:
    """Products that lead to one attention become one, if their input and their layout agree.

    The merged product stands where the first did, and a gather of its columns replaces each.
    """
    makers = {value: each for each in program.operations for value in each.results}
    replacements: dict[Operation, list[Operation]] = {}
    for attention in (each for each in program.operations if isinstance(each, op.Attention)):
        sources = {_last_product(value, makers) for value in attention.inputs[:3]}
        alike: dict[Hashable, list[op.Multiply]] = {}
        for each in program.operations:
            if each in sources and isinstance(each, op.Multiply) and each not in replacements:
                alike.setdefault(_likeness(each), []).append(each)
        for first, *others in (products for products in alike.values() if len(products) > 1):
            replacements |= {first: _merged([first, *others])} | {each: [] for each in others}
    operations = [new for each in program.operations for new in replacements.get(each, [each])]
    return dataclasses.replace(program, operations=operations)


def read_in_place(program: Program) -> Program:
    """An attention reads neighbouring features where they are, and not from a gather of them."""
    gathers = {each.results[0]: each for each in program.operations if isinstance(each, op.Gather)}

    def changed(attention: op.Attention) -> op.Attention:
        inputs, starts = list(attention.inputs), {}
        for place, field in enumerate(_STARTS):
            gather = gathers.get(inputs[place])
            if gather and (np.diff(gather.selection.features) == 1).all():
                inputs[place] = gather.inputs[0]
                starts[field] = getattr(attention, field) + int(gather.selection.features[0])
        return dataclasses.replace(attention, inputs=inputs, **starts)

    operations = [changed(o) if isinstance(o, op.Attention) else o for o in program.operations]
    return dataclasses.replace(program, operations=operations)


def _last_product(value: Value, makers: dict[Value, Operation]) -> Operation | None:
    """The product that a value comes from, perhaps through a rotation or a normalisation."""
    maker = makers.get(value)
    while maker and maker.inputs and not isinstance(maker, op.Multiply):
        maker = makers.get(maker.inputs[0])
    return maker


def _likeness(product: op.Multiply) -> Hashable:
    """Products can merge if this is equal. One that can merge with no other stands for itself."""
    matrix, source = product.stages.last_matrix(), product.inputs[0]
    if matrix is None or len(product.stages.items) > 1 or matrix.inputs != source.width:
        return product
    if isinstance(matrix.weights, Codebook) or matrix.groups > 1:
        return product
    if matrix.pattern:
        fills_its_blocks = matrix.outputs % matrix.pattern.block[1] == 0
        return (source, product.function, matrix.pattern.block) if fills_its_blocks else product
    return source, product.function, matrix.blocks, matrix.is_dense or matrix.outputs


def _merged(products: Sequence[op.Multiply]) -> list[Operation]:
    matrix = _side_by_side([each.stages.matrices[0] for each in products])
    biases = [each.bias if each.bias.size else np.zeros(each.stages.outputs) for each in products]
    bias, result = np.concatenate(biases), Value(matrix.outputs, products[0].results[0].sequence)
    merged = dataclasses.replace(
        products[0],
        stages=Stages(matrix.inputs, (Multiplication(matrix),)),
        bias=bias.astype(np.float32) if bias.any() else op.NO_FLOATS,
        name="/".join(posixpath.commonprefix([each.name.split("/") for each in products]))
        or products[0].name,
        results=[result],
    )
    columns = np.split(np.arange(matrix.outputs), np.cumsum(list(map(len, biases)))[:-1])
    gathers = [
        op.Gather(Selection(own), name=each.name, inputs=[result], results=each.results)
        for each, own in zip(products, columns, strict=True)
    ]
    return [merged, *gathers]


def _side_by_side(matrices: Sequence[StoredMatrix]) -> StoredMatrix:
    """Block-diagonal matrices become the groups of one."""
    first, values = matrices[0], [matrix.values() for matrix in matrices]
    outputs = sum(matrix.outputs for matrix in matrices)
    if patterns := [matrix.pattern for matrix in matrices if matrix.pattern]:
        blocks, counts, rows = zip(*patterns, strict=True)
        pattern = Pattern(blocks[0], np.concatenate(counts), np.concatenate(rows))
        return StoredMatrix(first.inputs, outputs, np.concatenate(values), pattern=pattern)
    groups = 1 if first.is_dense else len(matrices)
    return StoredMatrix(first.inputs, outputs, np.concatenate(values, 2), groups, first.blocks)
