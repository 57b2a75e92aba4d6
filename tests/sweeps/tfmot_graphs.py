"""Models of tf_keras with more to their graph than one layer.

Each function is given tf_keras as `k`, and gives a model and a batch. `prune` is tfmot's wrapper.
"""

import numpy as np
import tensorflow as tf

from tests.sweeps.tfmot_layers import IDS, TEXTS

X = np.random.default_rng(1).normal(size=(3, 5, 4)).astype("float32")
RAGGED = [[3, 1, 4, 1], [2], [5, 8]]
TABLE = np.linspace(-1, 1, 20, dtype="float32").reshape(5, 4)

# Each is given the output of a Dense layer, of the shape [batch, 5, 4] and with a mask.
OPERATIONS = {
    "constants on the left": lambda h: (1 - h) * (2 / (3 + h * h)) + 2**h,
    "constants on the right": lambda h: (h - 1) / 2 + h**2 - h // 0.7 + h % 0.3,
    "arrays": lambda h: tf.constant(TABLE) * h + TABLE - [1.0, 2.0, 3.0, 4.0] + np.float32(2),
    "signs": lambda h: abs(-h),
    "comparisons": lambda h: tf.where((h > 0) & ~(h >= 1) | (h == 0.5), h, -1.0),
    "infinity": lambda h: tf.exp(tf.where(h > 0, h, -np.inf)),
    "products": lambda h: h @ tf.transpose(h, [0, 2, 1]) + tf.matmul(h, h, transpose_b=True),
    "einsum": lambda h: tf.einsum("btf,tf->bt", h, TABLE) + tf.tensordot(h, TABLE[0], 1),
    "slices": lambda h: h[:, ::-1, 1:3][..., None, 0] + h[:, -1, tf.newaxis, :1],
    "slices by a tensor": lambda h: h[:, : tf.shape(h)[2] - 1, tf.shape(h)[1] - 3],
    "reductions": lambda h: tf.reduce_mean(h, 1) + tf.math.reduce_std(h, axis=(1, 2))[:, None],
    "named in another order": lambda h: tf.subtract(y=h, x=h * h, name="mine"),
    "shapes": lambda h: tf.reshape(h, [tf.shape(h)[0], tf.shape(h)[1] * 2, 2]),
    "static shapes": lambda h: tf.broadcast_to(tf.reshape(h, (-1, 20))[:1, :4], h.shape[1:]),
    "unknown rank": lambda h: tf.squeeze(h[:, :1]) * 2,
    "joins": lambda h: tf.stack([tf.concat([h, h * 2], -1), tf.tile(h, [1, 1, 2])], axis=1),
    "splits": lambda h: tf.add_n(tf.split(h, 2, axis=2)) + tf.unstack(h, axis=2)[1][..., None],
    "several results": lambda h: [tf.math.top_k(h, 2).values, *tf.nn.moments(h, [1])],
    "dtypes": lambda h: tf.cast(tf.argmax(h, 2, output_type=tf.int32), "float32") + h[..., 0],
    "a cast that changes nothing": lambda h: tf.cast(h, "float32"),
    "float64": lambda h: tf.cast(h, tf.float64) / 3,
    "indices": lambda h: tf.gather(h, [2, 0], axis=1) * tf.one_hot(tf.argmin(h[:, :2], 2), 4),
    "boolean_mask": lambda h: tf.boolean_mask(h, [True, False, True, True, False], axis=1),
    "nn": lambda h: tf.nn.gelu(tf.nn.l2_normalize(h, 1) + tf.nn.softmax(h), approximate=True),
    "pad": lambda h: tf.pad(tf.clip_by_value(h, -1, 1), [[0, 0], [1, 2], [0, 0]], "REFLECT"),
    "stop_gradient": lambda h: h * tf.stop_gradient(h) + tf.ones_like(h) + tf.zeros(tf.shape(h)),
    "signal": lambda h: tf.abs(tf.signal.fft(tf.complex(h + 1, h)) * 1j),
    "strings": lambda h: [h, tf.strings.join([tf.strings.as_string(h > 0), b"\xc3\xa9"], "-")],
    "ragged": lambda h: tf.RaggedTensor.from_tensor(h, np.array([2, 5, 1])).to_tensor(
        default_value=7.0
    ),
    "ragged members": lambda h: (
        (r := tf.RaggedTensor.from_tensor(h, np.array([2, 5, 1])))[:, 1:]
        .with_flat_values(r.values[3:] * 2)
        .row_lengths()
    ),
}
GRAPHS = {}


def graph(function):
    GRAPHS[function.__name__] = function
    return function


def around(k, function, like=X):
    x = k.Input(like.shape[1:], dtype=like.dtype.name)
    return k.Model(x, function(x)), like


def words(k, ids, size=4):
    return k.layers.Embedding(9, size, mask_zero=True)(ids)


def sequences(k, name="LSTM", **options):
    return getattr(k.layers, name)(4, return_sequences=True, **options)


@graph
def stacked_recurrent_layers(k, prune):
    layers = [k.layers.Embedding(9, 4, mask_zero=True), sequences(k), sequences(k, "GRU")]
    layers += [k.layers.Bidirectional(sequences(k)), k.layers.TimeDistributed(k.layers.Dense(4))]
    return k.Sequential([k.Input((None,)), *layers, k.layers.SimpleRNN(3)]), IDS


@graph
def all_wrapped(k, prune):
    layers = [k.layers.Embedding(9, 4, mask_zero=True), sequences(k), k.layers.LSTM(4)]
    return prune(k.Sequential([k.Input((5,)), *layers, k.layers.Dense(4)])), IDS


@graph
def wrapped_layers_obey_a_mask_and_lose_it(k, prune):
    def outputs(ids):
        h = words(k, ids)
        first = [prune(sequences(k))(h), prune(k.layers.BatchNormalization())(h)]
        return [*first, *(k.layers.GRU(2)(each) for each in first)]

    return around(k, outputs, IDS)


@graph
def wrapped_inside_other_layers(k, prune):
    inner = k.Sequential([k.Input((4,)), prune(k.layers.Dense(4)), k.layers.Dense(4)])
    layers = [k.layers.TimeDistributed(prune(k.layers.Dense(4))), k.layers.TimeDistributed(inner)]
    return k.Sequential([k.Input((5, 4)), *layers]), X


@graph
def encoder_and_decoder(k, prune):
    source, target = k.Input((None,), name="source"), k.Input((None,), name="target")
    memory, *state = sequences(k, return_state=True)(words(k, source))
    h = sequences(k)(words(k, target), initial_state=state)
    both = k.layers.Bidirectional(sequences(k, "GRU"))(h, initial_state=state)
    joined = k.layers.Concatenate()([both, k.layers.Attention()([h, memory])])
    return k.Model([source, target], k.layers.Dense(3)(joined)), [IDS, IDS[::-1]]


@graph
def wrapped_with_a_state(k, prune):
    return around(k, lambda x: prune(sequences(k, "GRU"))(x, initial_state=[x[:, 0]]))


@graph
def states_of_stacked_cells(k, prune):
    def outputs(ids):
        cells = [k.layers.LSTMCell(4), k.layers.GRUCell(4)]
        layer, h = k.layers.RNN(cells, return_sequences=True, return_state=True), words(k, ids)
        return layer(h, initial_state=layer(h)[1:])

    return around(k, outputs, IDS)


@graph
def constant_state(k, prune):
    state = tf.constant(TABLE[:3])
    return around(k, lambda ids: sequences(k, "GRU")(words(k, ids), initial_state=state), IDS)


@graph
def cell_as_a_layer(k, prune):
    return around(k, lambda x: k.layers.LSTMCell(4)(x[:, 0], [x[:, 1], x[:, 2]]))


@graph
def masks_as_arguments(k, prune):
    def outputs(x):
        real = x[..., 0] > -0.5
        h = sequences(k, "GRU")(sequences(k)(x, mask=real))
        pairs = real[:, None] & real[:, :, None]
        attended = k.layers.MultiHeadAttention(2, 2)(x, x, None, pairs)
        pooled = k.layers.GlobalAveragePooling1D()(x, mask=real)
        return [h, attended, pooled, k.layers.Softmax()(x[..., 1], real)]

    return around(k, outputs)


@graph
def transformer(k, prune):
    def outputs(ids):
        h = k.layers.Add()([words(k, ids), tf.constant(TABLE[None])])
        for _ in range(2):
            attended = k.layers.MultiHeadAttention(2, 2)(h, h, use_causal_mask=True)
            h = k.layers.LayerNormalization()(k.layers.Add()([h, attended]))
        return [h, k.layers.GlobalAveragePooling1D()(h)]

    return around(k, outputs, IDS)


@graph
def dicts(k, prune):
    inputs = {"z": k.Input((5, 4), name="first"), "a": k.Input((5,), dtype="int32", name="second")}
    h = prune(k.layers.Dense(4))(inputs["z"]) + words(k, inputs["a"])
    return k.Model(inputs, {"y": h, "b": [h * 2, inputs["z"], h]}), {"z": X, "a": IDS}


@graph
def unused_input(k, prune):
    inputs = [k.Input((5, 4)), k.Input((5,))]
    return k.Model(inputs, k.layers.Dense(2)(inputs[0])), [X, IDS]


@graph
def shared_layers(k, prune):
    dense, twice = k.layers.Dense(4), k.layers.Lambda(lambda x: x * 2)
    pruned, inner = prune(k.layers.Dense(4)), k.Sequential([k.Input((5, 4)), dense])
    return around(k, lambda x: twice(pruned(dense(twice(inner(pruned(x)))[:, 0][:, None]))))


@graph
def a_pruned_layer_in_two_models(k, prune):
    shared = prune(k.layers.Dense(4))
    first, _ = around(k, lambda x: shared(shared(x) * 2))
    second, _ = around(k, lambda x: first(x) - shared(x))
    return around(k, lambda x: [second(x), first(shared(x)), first(x)])


@graph
def a_layer_twice_in_a_sequential(k, prune):
    dense = k.layers.Dense(4)
    return k.Sequential([k.Input((5, 4)), dense, dense]), X


@graph
def nested_models(k, prune):
    inner = k.Sequential([sequences(k), k.layers.Normalization(mean=1, variance=2)])
    x, state = k.Input((None, 4)), k.Input((4,))
    pair = k.Model([x, state], sequences(k, "GRU", return_state=True)(x, initial_state=state))

    def outputs(ids):
        h = words(k, ids)
        y, last = pair([h, h[:, 1]])
        return [k.layers.LSTM(2)(inner(y)), *pair([y * 2, last]), y]

    return around(k, outputs, IDS)


@graph
def nested_model_for_any_size(k, prune):
    x = k.Input((None, 4))
    inner = k.Model(x, k.layers.Lambda(lambda h: h + 1)(k.layers.Conv1D(2, 2)(x) * 2))
    return k.Sequential([k.Input((5, 4)), inner, k.layers.Flatten(), k.layers.Dense(2)]), X


@graph
def frozen_base(k, prune):
    base = k.Sequential([k.layers.Dense(4), k.layers.BatchNormalization(), k.layers.Dropout(0.5)])
    base.add(k.layers.Bidirectional(sequences(k)))
    base.trainable = False
    return around(k, lambda x: k.layers.Dense(2)(base(x, training=False)))


@graph
def one_direction_frozen(k, prune):
    both = k.layers.Bidirectional(sequences(k, "SimpleRNN"))
    both.forward_layer.trainable = False
    return around(k, both)


@graph
def sequential_without_an_input(k, prune):
    model = k.Sequential([k.layers.Dense(4, name="block/dense"), k.layers.GRU(2)])
    model(X[:1])
    return model, X


@graph
def added_loss(k, prune):
    x, target = k.Input((5, 4)), k.Input((5, 4))
    model = k.Model([x, target], k.layers.Dense(4)(x))
    model.add_loss(tf.reduce_mean((k.layers.Dense(4)(model.output) - target) ** 2))
    return model, [X, X[::-1]]


@graph
def backend_functions(k, prune):
    b, functions = k.backend, k.activations

    def outputs(x):
        h = functions.relu(functions.hard_sigmoid(x) - 0.4, alpha=0.1, max_value=0.3)
        return b.batch_dot(b.softmax(h), b.permute_dimensions(functions.swish(x), (0, 2, 1)))

    return around(k, outputs)


@graph
def text(k, prune):
    vectorization = k.layers.TextVectorization()
    vectorization.adapt(TEXTS[:2])
    layers = [k.layers.Embedding(9, 4, mask_zero=True), sequences(k), prune(k.layers.GRU(4))]
    return k.Sequential([k.Input((1,), dtype="string"), vectorization, *layers]), TEXTS


@graph
def ragged_into_recurrent_layers(k, prune):
    layers = [k.layers.Embedding(9, 4), sequences(k, go_backwards=True), k.layers.Dense(4)]
    layers += [k.layers.Dropout(0.0), k.layers.Bidirectional(sequences(k)), k.layers.GRU(2)]
    ids = k.Input((None,), dtype="int32", ragged=True)
    return k.Sequential([ids, *layers]), tf.ragged.constant(RAGGED)


@graph
def ragged_into_other_layers(k, prune):
    ids = k.Input((None,), dtype="int32", ragged=True)
    h = k.layers.Activation("tanh")(k.layers.Embedding(9, 4)(ids))
    h = k.layers.Add()([k.layers.MultiHeadAttention(2, 2)(h, h), h])
    h = k.layers.TimeDistributed(k.layers.Dense(4))(k.layers.LayerNormalization()(h))
    pooled = [k.layers.GlobalAveragePooling1D()(h), k.layers.GlobalMaxPooling1D()(h)]
    return k.Model(ids, [h, *pooled, tf.reduce_sum(h, 1)]), tf.ragged.constant(RAGGED)


@graph
def sparse_input(k, prune):
    x = k.Input((4,), sparse=True)
    outputs = [k.layers.Dense(2)(x), x.with_values(x.values * 2)]
    return k.Model(x, outputs), tf.sparse.from_dense(np.maximum(X[:, 0], 0))


@graph
def mixed_precision(k, prune):
    policy = k.mixed_precision.Policy("mixed_float16")
    layers = [k.layers.Dense(4, dtype=policy), k.layers.LSTM(4, dtype=policy)]
    return k.Sequential([k.Input((5, 4)), *layers, k.layers.Activation("tanh")]), X
