"""Tells the structures of a Lingvo layer's matrices from its variables' names and shapes."""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from compressproj.compat.checkpoints import MASK_FORMAT, spelling
from compressproj.core.shapes import Shape
from compressproj.core.theta import Arrays
from compressproj.pruning.grid import Grid
from compressproj.structures import (
    BlockDiagonal,
    BlockSparse,
    Clustered,
    HandOver,
    InputOutput,
    LowRank,
    MixedBlock,
    Monarch,
    Pruned,
    Structure,
)
from compressproj.structures.block_sparse import gather_blocks
from compressproj.structures.matrices import Held

STOCK_NAMES = ("w", "wm", "weight_0")  # of the main matrix of a dense layer


def matrix_name(variable: str) -> str:
    """A structure's variables do not tell which weight they replace, so one name serves for all."""
    return "matrix" if variable in STOCK_NAMES else variable


def take_matrices(scope: str, own: Arrays) -> dict[str, Held]:
    """Removes the variables of each structured matrix from `own`, and returns those matrices.

    Under a repeating layer, every variable leads with the repeats, and each repeat is a matrix.
    """
    found: dict[str, Held] = {}
    for kind in _KINDS:
        pattern = re.compile(rf"(\w+_|){spelling(kind.needed[0])}(_\d+|)")
        for match in filter(None, map(pattern.fullmatch, list(own))):
            dense, names = _names(kind, own, *match.groups())
            theta = {key: own[name] for key, name in names.items() if name in own}
            if "layout" in theta and (version := theta["layout"].flat[0]) != MASK_FORMAT:
                raise ValueError(
                    f"{scope} has a mask of the newer format {version}; upgrade compressproj."
                )
            if repeats := _repeats(kind, theta):
                found |= {matrix_name(dense) + index: held for index, held in repeats.items()}
                for key in theta:
                    del own[names[key]]
    return found


def with_gates(matrices: dict[str, Held]) -> dict[str, Held]:
    """Cuts the outputs of `cpl.LSTM`'s two kernels into gates, each of which has its own blocks."""
    shapes = {name.partition("/")[0]: held.shape for name, held in matrices.items()}
    if (recurrent := shapes.get("recurrent_kernel")) is None:
        return matrices
    gates = recurrent.outputs // shapes.get("projection", recurrent).inputs
    cut = dict(matrices)
    for name, held in matrices.items():
        if "kernel" in name and gates in (3, 4) and not held.shape.outputs % gates:
            gated = held._replace(shape=dataclasses.replace(held.shape, groups=gates))
            cut[name] = gated if held.shape.groups == 1 and _fits(gated) else held
    return cut


class _Kind(NamedTuple):
    read: Callable[[Arrays], Held]  # raises ValueError if the shapes are not of this kind
    axes: int  # of the first variable needed, outside a repeating layer
    needed: tuple[str, ...]
    optional: tuple[str, ...] = ()


def _names(kind: _Kind, own: Arrays, prefix: str, shard: str) -> tuple[str, dict[str, str]]:
    """The name of the dense weight, and the layer's name for each entry of the `theta`."""
    if shard:
        dense = f"weight{shard}"
    elif prefix:
        dense = "w_proj" if prefix == "proj_" else prefix.removesuffix("_")
    else:
        dense = next((name for name in STOCK_NAMES if name in own), "w")
    special = {"w": dense, "layout": f"{prefix}mask{shard}_layout"}
    keys = (*kind.needed, *kind.optional)
    return dense, {key: special.get(key, f"{prefix}{spelling(key)}{shard}") for key in keys}


def _repeats(kind: _Kind, theta: Arrays) -> dict[str, Held]:
    """Each repeat by its index, such as "/0". There are none if `theta` is not of this kind."""
    if not theta.keys() >= set(kind.needed) or theta[kind.needed[0]].ndim < kind.axes:
        return {}
    stack = theta[kind.needed[0]].shape[: -kind.axes]
    if any(value.shape[: len(stack)] != stack for value in theta.values()):
        return {}
    try:
        repeats = {
            "".join(f"/{i}" for i in index): kind.read({k: v[index] for k, v in theta.items()})
            for index in np.ndindex(stack)
        }
    except ValueError:
        return {}
    return repeats if all(map(_fits, repeats.values())) else {}


def _fits(held: Held) -> bool:
    try:
        variables = held.structure.variables(held.shape)
    except ValueError:
        return False
    return all(k in held.theta and held.theta[k].shape == v.shape for k, v in variables.items())


def _pruned(theta: Arrays) -> Held:
    """Our masks have a bit for each block, and those of model_pruning a number for each weight."""
    w, mask = theta["w"], theta["mask"]
    inputs, outputs = w.shape
    if "layout" in theta:
        _, height, width, groups = theta["layout"].tolist()
        shape = Shape(inputs, outputs, groups)
        return Held(Pruned(0, (height, width)), shape, {"w": w, "mask": mask}).frozen()
    if mask.shape != w.shape:
        raise ValueError("The mask is not this weight's.")
    grid = Grid(inputs, 1, outputs, (1, 1))
    structure = BlockSparse.keeping(int(np.count_nonzero(mask)), grid)
    return Held(structure, Shape(inputs, outputs), gather_blocks(w, mask != 0, grid))


def _sparse(theta: Arrays, block: tuple[int, int]) -> tuple[BlockSparse, Shape]:
    """Indices tell no sizes, so the matrix is taken to end with the last block that it keeps."""
    rows, columns = int(theta["rows"].max(initial=0)) + 1, theta["starts"].size - 1
    shape = Shape(rows * block[0], columns * block[1])
    grid = Grid(shape.inputs, 1, shape.outputs, block)
    return BlockSparse.keeping(theta["rows"].size, grid), shape


def _block_sparse(theta: Arrays) -> Held:
    _, height, width = theta["values"].shape
    return Held(*_sparse(theta, (height, width)), theta)


def _clustered(theta: Arrays) -> Held:
    """Without indices, only the number of weights is known, and each code is taken for a row."""
    clusters, width = theta["codebook"].shape
    if not theta.keys() >= {"rows", "starts"}:
        return Held(Clustered(clusters, 0, width), Shape(theta["codes"].size, width), theta)
    sparse, shape = _sparse(theta, (1, width))
    return Held(Clustered(clusters, sparse.sparsity, width), shape, theta)


def _low_rank(theta: Arrays) -> Held:
    (inputs, rank), (_, outputs) = theta["u"].shape, theta["v"].shape
    if "alpha" in theta:
        return Held(LowRank(rank, hand_over=HandOver()), Shape(inputs, outputs), theta).frozen()
    if theta["u"].shape == theta["v"].shape:
        raise ValueError("These are the biases of each head in Transformer-XL's attention.")
    return Held(LowRank(rank), Shape(inputs, outputs), theta)


def _original_low_rank(theta: Arrays) -> Held:
    """model_pruning's option 1 gives its factors the names that option 9 has."""
    return _low_rank(theta | {"u": theta["b_matrix"], "v": theta["c_matrix"]})


def _input_output(theta: Arrays) -> Held:
    inputs, outputs = theta["c_matrix"].shape
    sides: dict[str, int] = {}
    if "b_matrix" in theta:
        block, narrow = theta["b_matrix"].shape
        sides |= {"input_block": block, "input_factor": block // narrow}
    if "d_matrix" in theta:
        narrow, block = theta["d_matrix"].shape
        sides |= {"output_block": block, "output_factor": block // narrow}
    structure = InputOutput(**sides)
    shape = Shape(inputs * structure.input_factor, outputs * structure.output_factor)
    return _held(structure, shape, theta)


def _masked_blocks(theta: Arrays) -> Held:
    """The first input feeds one block of each gate, so its row of the mask has a run for each."""
    (inputs, outputs), first = theta["c_mask"].shape, (theta["c_mask"][0] != 0).astype(int)
    runs = np.count_nonzero(np.diff(first, prepend=0) == 1)
    structure = BlockDiagonal(outputs // max(int(first.sum()), 1), "mask")
    return _held(structure, Shape(inputs, outputs, int(runs)), theta)


def _blocks(theta: Arrays) -> Held:
    k, height, width = theta["c_matrix"].shape
    return _held(BlockDiagonal(k), Shape(k * height, k * width), theta)


def _mixed_blocks(theta: Arrays) -> Held:
    (height, width, k), (_, _, bases) = theta["block_matrices"].shape, theta["linear_mixer"].shape
    return _held(MixedBlock(k, bases), Shape(k * height, k * width), theta)


def _monarch(theta: Arrays) -> Held:
    (k, height, _), (_, _, width) = theta["left"].shape, theta["right"].shape
    return Held(Monarch(k), Shape(k * height, k * width), theta)


def _held(structure: Structure, shape: Shape, theta: Arrays) -> Held:
    """Leaves out the dense weight that model_pruning keeps, unused, beside a structure."""
    return Held(structure, shape, {key: value for key, value in theta.items() if key != "w"})


# What our scores and those of model_pruning remember while they prune.
_PRUNING_STATE = (
    *("layout", "gradient", "early", "movement", "previous", "earlier", "sum", "input_norms"),
    *("threshold", "old_weight", "old_old_weight"),
)
_KINDS = (
    _Kind(_pruned, 2, ("mask", "w"), _PRUNING_STATE),
    _Kind(_block_sparse, 3, ("values", "rows", "starts")),
    _Kind(_clustered, 2, ("codebook", "codes"), ("rows", "starts")),
    _Kind(_low_rank, 2, ("u", "v", "alpha", "w")),
    _Kind(_low_rank, 2, ("u", "v")),
    _Kind(_original_low_rank, 2, ("b_matrix", "c_matrix", "alpha", "w")),
    _Kind(_input_output, 2, ("b_matrix", "c_matrix"), ("d_matrix", "w")),
    _Kind(_input_output, 2, ("d_matrix", "c_matrix"), ("w",)),
    _Kind(_masked_blocks, 2, ("c_mask", "c_matrix"), ("w",)),
    _Kind(_blocks, 3, ("c_matrix",), ("w",)),
    _Kind(_mixed_blocks, 3, ("block_matrices", "linear_mixer"), ("w",)),
    _Kind(_monarch, 3, ("left", "right")),
)
