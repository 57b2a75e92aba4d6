import concurrent.futures

import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal, python
from tests.recurrent.oracles import check_cell

KINDS = [
    cp.Dense(),
    cp.BlockDiagonal(3),
    cp.Pruned(0.1, block=(2, 3)),
    cp.Pruned(0.95),
    cp.Pruned(0.9, block=(1, 16)),
    cp.BlockSparse(0.8, block=(2, 4)),
]


@pytest.mark.parametrize("structure", KINDS, ids=repr)
@pytest.mark.parametrize("batch", [1, 37])
def test_odd_sizes_on_several_threads(isa, structure, batch):
    for cell in [
        rc.ElmanCell(21, 201, structure),
        rc.LSTMCell(21, 201, structure),
        rc.LSTMCell(21, 201, structure, projection=57, coupled_gates=True),
        rc.GRUCell(21, 201, structure),
        rc.GRUCell(21, 201, structure, reset_after=False),
    ]:
        check_cell(cell, "native", steps=4, batch=batch, resets=batch > 1)


def test_single_weights_over_many_rows_and_steps(isa):
    check_cell(rc.LSTMCell(21, 201, cp.Pruned(0.9), projection=110), "native", steps=9, batch=37)


@pytest.mark.parametrize(
    "name, function", [("tanh", np.tanh), ("sigmoid", lambda x: 1 / (1 + np.exp(-x)))]
)
def test_activations_are_exact_to_rounding(isa, name, function):
    magnitudes = np.geomspace(1e-20, 80, 20_000)
    x = np.float32([*magnitudes, *-magnitudes, 0, 1e30, np.inf, np.nan])
    cell = rc.ElmanCell(1, 1, activation=name, use_bias=False)
    theta = {"kernel/w": tf.ones([1, 1]), "recurrent_kernel/w": tf.zeros([1, 1])}
    outputs, _ = rc.unroll(cell, theta, x[None, :, None], path="native")
    np.testing.assert_allclose(outputs[0, :, 0], function(np.float64(x)), rtol=4 * 2.0**-23)


@pytest.mark.parametrize("structure", [cp.Dense(), cp.Pruned(0.9, block=(1, 16))], ids=repr)
def test_concurrent_calls_give_the_same_bits(library, structure, rng):
    layer = rc.LSTM(256, structure, input_dim=64, return_sequences=True)

    @tf.function
    def step(x):
        with tf.GradientTape() as tape:
            y = layer(x)
        return [y, *tape.gradient(y, layer.trainable_variables)]

    inputs = [tf.constant(normal(rng, 20, 6, 64)) for _ in range(8)]
    expected = [step(x) for x in inputs]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_close(list(pool.map(step, inputs * 5)), expected * 5, 0)


THREADS = """
import tensorflow as tf
tf.config.threading.set_intra_op_parallelism_threads({threads})
import compressproj as cp, recurrent as rc
from tests.recurrent.oracles import check_cell
assert cp.kernels.load().threads == {threads}
for structure in cp.Dense(), cp.BlockDiagonal(2), cp.Pruned(0.9), cp.BlockSparse(0.8, (1, 16)):
    check_cell(rc.LSTMCell(50, 302, structure, projection=130), "native", batch=40, steps=3)
"""


@pytest.mark.parametrize("threads", [1, 7])
@pytest.mark.slow
def test_follows_tensorflows_number_of_threads(library, threads):
    result = python("-c", THREADS.format(threads=threads))
    assert result.returncode == 0, result.stderr
