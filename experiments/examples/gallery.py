"""Draws a matrix in each structure, for the manual."""

import argparse

import numpy as np
from matplotlib.figure import Figure

import compressproj as cp
from compressproj.core.theta import Draw

STRUCTURES = [
    cp.Dense(),
    cp.Pruned(0.9),
    cp.Pruned(0.9, block=(1, 16)),
    cp.Pruned(0.5, score=cp.NofM(2, 4)),
    cp.BlockSparse(0.85, pattern="banded"),
    cp.BlockSparse(0.85, pattern="small_world"),
    cp.BlockDiagonal(4),
    cp.MixedBlock(4),
    cp.Monarch(6),
    cp.LowRank(2),
    cp.InputOutput(input_block=4, input_factor=4),
    cp.Clustered(3),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    file, shape = parser.parse_args().file, cp.Shape(48, 48)
    figure = Figure(figsize=(11, 8.6), layout="constrained")
    for axes, structure in zip(figure.subplots(3, 4).flat, STRUCTURES, strict=True):
        theta = structure.init(shape, Draw(np.random.default_rng(0), 1.0))
        matrix = np.asarray(structure.to_dense(theta, shape))
        limit = np.percentile(np.abs(matrix[matrix != 0]), 97)
        axes.imshow(matrix, cmap="bwr", vmin=-limit, vmax=limit)
        axes.set_title(repr(structure), fontsize=8)
        axes.set(xticks=[], yticks=[])
    figure.savefig(file, dpi=90)


if __name__ == "__main__":
    main()
