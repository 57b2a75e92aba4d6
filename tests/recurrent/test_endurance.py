"""Many sizes, many threads and many steps."""

import concurrent.futures
import gc
import sys
import weakref

import hypothesis
import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import strategies as st

import compressproj as cp
import recurrent as rc
from tests.helpers import assert_close, python
from tests.recurrent.oracles import check_cell

structures = st.builds(
    lambda kind, sparsity, block: kind(sparsity, block),
    st.sampled_from([cp.Pruned, cp.BlockSparse]),
    st.sampled_from([0, 0.5, 0.9, 0.999]),
    st.sampled_from([(1, 1), (1, 4), (1, 16), (3, 5), (16, 2)]),
)


@pytest.mark.slow
@hypothesis.settings(
    max_examples=40, suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture]
)
@hypothesis.given(
    kind=st.sampled_from([rc.ElmanCell, rc.LSTMCell, rc.GRUCell]),
    sizes=st.tuples(st.integers(1, 40), st.integers(1, 70)),
    structure=structures,
    options=st.fixed_dictionaries(
        {"steps": st.integers(1, 5), "batch": st.sampled_from([1, 2, 9, 33, 70])}
        | dict.fromkeys(["padded", "reverse", "resets"], st.booleans())
    ),
)
def test_any_loop_is_its_definition(path, kind, sizes, structure, options):
    check_cell(kind(*sizes, structure), path, **options)


@pytest.mark.parametrize("traced", [False, True])
def test_eight_threads_call_one_model(library, traced, rng):
    layers = [keras.layers.Embedding(50, 64), keras.layers.LSTM(128), keras.layers.Dense(300)]
    stock = keras.Sequential([keras.Input((5,), dtype="int32"), *layers])
    model = cp.freeze(cp.compress(stock, cp.Pruned(0.8, block=(1, 4))))
    embedding, lstm, softmax = model.layers
    stock.set_weights([embedding.embeddings, *lstm.to_dense(), softmax.to_dense(), softmax.bias])
    inputs = [tf.constant(rng.integers(50, size=(24, 5), dtype=np.int32)) for _ in range(8)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        found = list(pool.map(tf.function(model) if traced else model, inputs * 5))
    assert_close(found, [stock(x) for x in inputs] * 5)


LEAK = """
import os, keras, tensorflow as tf, compressproj as cp, recurrent as rc
pruned = cp.Pruned(cp.Polynomial(0.9, end_step=10_000, initial=0.5, frequency=10), block=(1, 4))
model = keras.Sequential([keras.Input((3, 16)), rc.LSTM(96, pruned), cp.ProjectionLayer(9, pruned)])
optimizer, x = keras.optimizers.Adam(), tf.random.normal([16, 3, 16])

@tf.function
def step():
    with tf.GradientTape() as tape:
        loss = cp.kernels.cross_entropy(tf.range(16) % 9, model(x))
    optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
    cp.update(model, optimizer.iterations)

for count in (1_000, 10_000):
    for _ in range(count):
        step()
    pages = int(open("/proc/self/statm").read().split()[1])
    print(pages * os.sysconf("SC_PAGE_SIZE"), len(os.listdir("/proc/self/task")))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_ten_thousand_training_steps_leak_no_memory_and_no_threads(library):
    result = python("-c", LEAK, MALLOC_ARENA_MAX="1")
    assert result.returncode == 0, result.stderr
    bytes0, threads0, bytes1, threads1 = map(int, result.stdout.split())
    print(result.stdout)
    assert bytes1 - bytes0 < 2_000_000 and threads1 <= threads0 + 2


def test_a_traced_layer_is_freed_with_its_function(path):
    layer = rc.LSTM(4, input_dim=4, path=path)
    function = tf.function(lambda x, layer=layer: layer(x), autograph=False)
    graph = weakref.ref(function.get_concrete_function(tf.TensorSpec([2, 3, 4])).graph)
    del function
    gc.collect()
    assert graph() is None
