import concurrent.futures
import dataclasses

import keras
import numpy as np
import pytest
import tensorflow as tf

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, normal, op_types, python
from tests.recurrent.oracles import check_cell

KINDS = [
    cp.Dense(),
    cp.BlockDiagonal(3),
    cp.Pruned(0.1, block=(2, 3)),
    cp.Pruned(0.95),
    cp.Pruned(0.9, block=(1, 16)),
    cp.BlockSparse(0.8, block=(2, 4)),
]


@pytest.mark.slow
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


@pytest.mark.parametrize(
    "structure, threads, batch",
    [
        (cp.Dense(), 3, 26),
        (cp.Pruned(0.9, block=(4, 16)), 2, 31),
        (cp.BlockSparse(0.9, block=(1, 1)), 2, 63),
    ],
    ids=repr,
)
def test_each_thread_takes_its_own_rows_of_a_small_matrix(
    library, monkeypatch, structure, threads, batch
):
    monkeypatch.setenv("COMPRESSPROJ_THREADS", str(threads))
    cell = rc.LSTMCell(21, 201, structure, projection=110)
    check_cell(cell, "native", steps=5, batch=batch, resets=True)


@pytest.mark.medium
def test_one_row_of_a_matrix_larger_than_the_cache(library):
    for steps in 12, 40:  # The weights are read where they lie, and then packed.
        check_cell(rc.LSTMCell(3, 520), "native", steps=steps, batch=1, padded=False)


@dataclasses.dataclass(frozen=True, repr=False)
class Shuffled(cp.Structure):
    """A user's own: `left ⊗ right`, with a permutation of single features between two stages."""

    def variables(self, shape):
        right = (shape.inputs // 3, shape.outputs // 3)
        return {"left": cp.Variable((3, 3), scale=0.5, power=0), "right": cp.Variable(right)}

    def to_dense(self, theta, shape):
        whole = tf.einsum("ab,io->aiob", theta["left"], theta["right"])
        return tf.reshape(whole, [shape.inputs, shape.outputs])

    def stages(self, theta, shape):
        return (
            cp.stages.SharedStage(theta["right"], 3),
            cp.stages.PermutationStage((3, shape.outputs // 3), (1, 0)),
            cp.stages.SharedStage(theta["left"], shape.outputs // 3),
        )


CHAINS = [
    cp.InputOutput(input_block=6, input_factor=2, output_block=9, output_factor=3),
    cp.LowRank(5),
    cp.LowRank(5, hand_over=cp.HandOver(decrement=0.3)),
    cp.Monarch(3),
    cp.MixedBlock(3),
    Shuffled(),
]


@pytest.mark.parametrize("structure", CHAINS, ids=repr)
def test_every_chain_of_stages_takes_the_loop(library, structure):
    for cell in [
        rc.LSTMCell(18, 198, structure, projection=54),
        rc.GRUCell(18, 198, structure, reset_after=False),
    ]:
        assert rc.RNN(cell, input_dim=18).loop_choice() == (True, None)
        check_cell(cell, "native", steps=3, batch=37, resets=True)


def test_layer_normalisation_and_zoneout(isa):
    for cell in [
        rc.LSTMCell(21, 201, layer_norm=True),
        rc.LSTMCell(21, 201, cp.LowRank(9), layer_norm=True, zoneout=0.2, projection=57),
        rc.LSTMCell(21, 201, layer_norm="gates", layer_norm_epsilon=0.1, coupled_gates=True),
        rc.GRUCell(21, 201, zoneout=0.2, reset_after=False),
    ]:
        check_cell(cell, "native", steps=4, batch=37, resets=True)


@pytest.mark.parametrize("structure", [cp.Pruned(0.5), cp.LowRank(3)], ids=repr)
def test_the_random_masks_are_those_of_the_stock_loop(library, structure, rng):
    x = tf.constant(normal(rng, 5, 4, 6))

    def step(path):
        keras.utils.set_random_seed(0)
        options = {"zoneout": 0.3, "recurrent_dropout": 0.3, "layer_norm": True, "seed": 1}
        layer = rc.LSTM(10, structure, return_sequences=True, path=path, **options)
        with tf.GradientTape() as tape:
            y = layer(x, training=True)
        return [y, *tape.gradient(y, layer.trainable_variables)]

    assert_close(step("native"), step("reference"), 1e-4)


@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision_rounds_only_the_inputs_and_the_results(library, policy, rng):
    def step(dtype, x):
        keras.utils.set_random_seed(0)
        layers = [rc.LSTM(10, cp.Pruned(0.5), dtype=dtype), cp.ProjectionLayer(4, dtype=dtype)]
        with tf.GradientTape() as tape:
            y = layers[1](layers[0](x))
        assert y.dtype == layers[0].compute_dtype
        native = {"CompressprojLoop", "CompressprojProduct"}
        assert native <= set(op_types(lambda x: layers[0](x), x))
        assert "CompressprojProduct" in op_types(lambda x: layers[1](x), x[:, 0])
        return [tf.cast(y, tf.float32), *tape.gradient(y, layers[0].trainable_variables)]

    x = tf.constant(normal(rng, 3, 40, 10))
    assert_close(step(policy, x), step("float32", x), 0.02)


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
