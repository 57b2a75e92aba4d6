"""No output of an op depends on what its memory held before.

Each call runs on memory filled with zeros, and on memory filled with NaN, and must give the same
bits. The ops' hidden outputs count too: `tf.debugging.enable_check_numerics` reads them.
"""

import ctypes
import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from compressproj import kernels
from compressproj.core.shapes import Shape
from compressproj.core.theta import Draw, cast
from compressproj.kernels import loops, products
from tests.helpers import normal

# Their blocks divide none of the sizes below, and some leave whole columns empty.
STRUCTURES = [
    cp.Dense(),
    cp.BlockDiagonal(3),
    cp.Pruned(0.1, (2, 5)),
    cp.Pruned(0.97),
    cp.Pruned(0.9, (4, 16)),
    cp.BlockSparse(0.9),
    cp.BlockSparse(0.5, (2, 4)),
    cp.BlockSparse(0.6, (5, 32)),
    cp.BlockSparse(0.9999, (2, 2)),
]
GATES = dict(zip(loops.CELLS, [1, 4, 3, 3, 3], strict=True))
OPTIONS = ["padding", "reset", "recurrent_scale", "noise", "reverse", "time_major", "projection"]


@pytest.fixture
def checked(library, monkeypatch):
    """Makes every op check itself. Lists the names of those that ran."""
    poison, ran = ctypes.CDLL(str(library.file)).compressproj_poison, []

    def checking(name, op):
        def twice(*inputs, **attributes):
            results = []
            for byte in (0x00, 0xFF):
                poison(byte)
                results.append(op(*inputs, **attributes))
            for index, pair in enumerate(zip(*map(tf.nest.flatten, results), strict=True)):
                first, second = (output.numpy().tobytes() for output in pair)
                same = first == second
                assert same, f"output {index} of {name} with {attributes}"
            ran.append(name)
            return results[-1]

        return twice

    for name, op in list(vars(library.ops).items()):
        if name.startswith("compressproj_") and not name.endswith("_fallback"):
            monkeypatch.setattr(library.ops, name, checking(name, op))
    yield ran
    poison(-1)


def operand(structure, shape, rng):
    return structure.stages(cast(structure.init(shape, Draw(rng, 0.3)), tf.float32), shape)[
        0
    ].operand()


@pytest.mark.slow
@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_products(isa, checked, structure, rng):
    shapes, batches = [Shape(3, 3), Shape(39, 99, 3), Shape(321, 138, 2)], [0, 1, 2, 5, 33, 531]
    for shape in shapes:
        matrix = operand(structure, shape, rng)
        for rows in batches:
            x, dy = (tf.constant(normal(rng, rows, n)) for n in (shape.inputs, shape.outputs))
            kernels.product(x, matrix)
            kernels.product(dy, matrix, transposed=True)
            products.weight_gradient(x, dy, matrix)
    assert len(checked) == 3 * len(shapes) * len(batches)


def run_loop(cell, options, steps, batch, rng, structure=None):
    """Forward and backward, with an activation, and by default a structure, drawn at random."""
    lstm, units = "lstm" in cell, 21
    structure = structure or STRUCTURES[rng.integers(len(STRUCTURES))]
    projected = lstm and "projection" in options
    size, width = 9 if projected else units, GATES[cell] * units
    leading = (steps, batch) if "time_major" in options else (batch, steps)
    given = {
        "padding": tf.constant(rng.random(leading) < 0.4),
        "reset": tf.constant(rng.random(leading) < 0.4),
        "recurrent_scale": tf.constant(normal(rng, batch, size)),
        "noise": tf.constant(normal(rng, steps, batch, units)),
    }
    if "gate_scales" in options:
        given["recurrent_scale"] = tf.constant(normal(rng, GATES[cell], batch, size))
    gates = kernels.Gates(cell, rng.choice(loops.ACTIVATIONS), *rng.choice([0, 0.5], 2).tolist())
    recurrent = operand(structure, Shape(size, width, GATES[cell]), rng)
    projection = operand(structure, Shape(units, size), rng) if projected else None
    inputs = tf.constant(normal(rng, *leading, width))
    bias = tf.constant(normal(rng, width + units * (cell == "gru")))
    state0 = tuple(tf.constant(normal(rng, batch, n)) for n in [size, units][: 1 + lstm])
    sources = [inputs, recurrent.values, *([projection.values] if projected else [])]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        results = kernels.loop(
            *(gates, inputs, bias, state0, recurrent, projection),
            **{name: value for name, value in given.items() if name in options},
            reverse="reverse" in options,
            time_major="time_major" in options,
        )
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(results, sources))


SIZES = [(0, 3), (3, 0), (0, 0), (1, 1), (3, 2), (10, 19)]  # steps and batch


@pytest.mark.parametrize("cell", loops.CELLS)
def test_loops_with_no_option_and_with_all(checked, cell, rng):
    for options, size in [([], SIZES[-1]), *((OPTIONS, size) for size in SIZES)]:
        run_loop(cell, options, *size, rng)
    assert checked.count("compressproj_loop_gradient") == 1 + len(SIZES)


@pytest.mark.parametrize("structure", STRUCTURES, ids=repr)
def test_loops_with_a_scale_for_each_gate(isa, checked, structure, rng):
    for cell, size in [("lstm", (10, 19)), ("reset-first gru", (3, 2))]:
        run_loop(cell, [*OPTIONS, "gate_scales"], *size, rng, structure)
    assert checked.count("compressproj_loop_gradient") == 2


@pytest.mark.slow
@pytest.mark.parametrize("cell", loops.CELLS)
def test_loops_with_every_combination_of_options(isa, checked, cell, rng):
    for chosen in itertools.product([False, True], repeat=len(OPTIONS)):
        size = SIZES[rng.choice(len(SIZES), p=[0.05, 0.05, 0.05, 0.15, 0.3, 0.4])]
        run_loop(cell, list(itertools.compress(OPTIONS, chosen)), *size, rng)
    assert checked.count("compressproj_loop_gradient") == 2 ** len(OPTIONS)


@pytest.mark.parametrize(
    "structure", [cp.Pruned(0.9, (4, 16)), cp.BlockSparse(0.5, (5, 3))], ids=repr
)
def test_lookups_convolutions_chains_and_normalisation(isa, checked, structure, rng):
    layers = [keras.layers.Embedding(9, 17), keras.layers.Conv1D(33, 3, padding="same")]
    model = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
    model = cp.compress(model, structure, check=False)
    last = rc.LSTM(21, cp.MixedBlock(3), layer_norm=True, zoneout=0.2, projection=9)
    with tf.GradientTape() as tape:
        y = last(model(rng.integers(9, size=(3, 5))), mask=tf.constant(rng.random((3, 5)) < 0.7))
    tape.gradient(y, [*model.trainable_variables, *last.trainable_variables])
    assert {"compressproj_convolution_gradient", "compressproj_loop_gradient_v2"} <= set(checked)


@pytest.mark.parametrize("shape", [(0, 5), (1,), (3, 1), (2, 3, 19), (70, 1003)])
def test_cross_entropy(isa, checked, shape, rng):
    logits = tf.constant(normal(rng, *shape))
    with tf.GradientTape() as tape:
        tape.watch(logits)
        losses = kernels.cross_entropy(np.zeros(shape[:-1], np.int32), logits)
    tape.gradient(losses, logits)
    assert checked == ["compressproj_cross_entropy", "compressproj_cross_entropy_gradient"]
