"""The stock layers of tf_keras, each with values for all the arguments of its constructor.

Nothing here imports tf_keras. A value that needs it is a `Made`, which is given that module.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf


class Made(NamedTuple):
    make: Callable[[Any], Any]


class Stock(NamedTuple):
    """`inputs` is a shape, a list of shapes, or a batch. Each of `changes` is laid over `base`.

    A change may have other "inputs", arguments for the "call", and data to "adapt" to. With
    "masked" false, tf_keras takes no mask there.
    """

    inputs: Any
    base: dict = {}
    changes: list[dict] = []


def names(text):
    return text.split()


def rnn(kind="SimpleRNN", **options):
    return Made(lambda k: getattr(k.layers, kind)(4, **options))


def cells(*kinds, **options):
    return Made(lambda k: [getattr(k.layers, name)(4, **options) for name in kinds])


SEQUENCE, IMAGE, VOLUME = (5, 4), (6, 5, 4), (4, 5, 3, 4)
RANKS = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
UNMASKED = {"masked": False}
FIRST = {"data_format": "channels_first"}
IDS = np.array([[3, 1, 4, 1, 5], [2, 6, 0, 0, 0], [0, 5, 3, 5, 8]])
WORDS = np.array([["b", "a", "é"], ["line\nbreak", "", "a"], ["unseen", "b", "b"]], object)
TEXTS = np.array([["The cat, the Dog"], ["a cat é"], ["no such word"]], object)

SEQUENCES = {"return_sequences": True}
ROLLED = [
    {"return_sequences": False, "return_state": True},
    {"go_backwards": True, "return_state": True},
    {"stateful": True},
]
RECURRENT = [
    *ROLLED,
    {"unroll": True, "zero_output_for_mask": True},
    {"time_major": True, "return_state": True, "trainable": False},
]
CELL = [{"activation": "relu", "use_bias": False}, {"dropout": 0.3, "recurrent_dropout": 0.3}]
GATED = [*CELL, {"recurrent_activation": "hard_sigmoid", "implementation": 1}]
OF_GRU, OF_LSTM = [*GATED, {"reset_after": False}], [*GATED, {"unit_forget_bias": False}]
CONVOLUTION = [
    {"strides": 2, "padding": "same", "activation": "hard_sigmoid", "use_bias": False},
    {"dilation_rate": 2},
]
PRETRAINED = Made(lambda k: k.initializers.Constant(np.arange(1.0, 37).reshape(9, 4)))
ENCODED = [{"output_mode": "multi_hot"}, {"output_mode": "count", "sparse": True}]
FILLED = {"fill_mode": "constant", "fill_value": 0.5, "interpolation": "nearest", "seed": 1}
ACTIVATIONS = """
    elu exponential gelu hard_sigmoid linear mish relu selu sigmoid softmax softplus softsign swish
    tanh leaky_relu log_softmax relu6 silu
"""


def lookups(words, mask_token):
    return [
        {"max_tokens": 4, "mask_token": mask_token},
        {"num_oov_indices": 3},
        *ENCODED,
        {"output_mode": "count", "max_tokens": 9, "pad_to_max_tokens": True},
        {"adapt": None, "vocabulary": words, "output_mode": "tf_idf", "idf_weights": [0.5, 2.0]},
        {"adapt": None, "vocabulary": words, "invert": True, "inputs": IDS},
    ]


def by_rank(name, describe, ranks=(1, 2, 3)):
    return {name.format(rank): describe(RANKS[rank], rank) for rank in ranks}


def pooling(shape, _):
    changes = [{"strides": 1, "padding": "same"}, *([] if shape is IMAGE else [FIRST])]
    return Stock(shape, {"pool_size": 2}, changes)


def global_pooling(shape, _):
    return Stock(shape, {}, [{"keepdims": True}, FIRST | UNMASKED])


def convolution(*changes, **base):
    return lambda shape, _: Stock(shape, {"kernel_size": 2} | base, [*CONVOLUTION, *changes])


def transposed(shape, rank):
    changes = [CONVOLUTION[0], {"strides": 2, "output_padding": 1, "padding": "same"}]
    changes += [CONVOLUTION[1]] if rank > 1 else []
    changes += [FIRST, FIRST | CONVOLUTION[1] | {"padding": "same"}] if rank == 2 else []
    return Stock(shape, {"kernel_size": 2, "filters": 4}, changes)


def local(shape, _):
    others = [{"implementation": n, "padding": "same", "kernel_size": 3} for n in (2, 3)]
    changes = [{"strides": 2, "activation": "relu", "use_bias": False}, FIRST, *others]
    return Stock(shape, {"filters": 4, "kernel_size": 2}, [*changes, *(o | FIRST for o in others)])


def convolutional_lstm(shape, rank):
    changes = [{"strides": 2, "padding": "same", "unit_forget_bias": False, "use_bias": False}]
    changes += [{"dilation_rate": 2, "activation": "relu", "recurrent_activation": "sigmoid"}]
    changes += [*ROLLED, CELL[1]]
    together = {key: value for change in changes for key, value in change.items()}
    changes = changes if rank == 1 else [together | {"dilation_rate": 1}]
    return Stock((3, *shape), {"filters": 2, "kernel_size": 2} | SEQUENCES, changes)


def spatial(name, value, other):
    return lambda shape, rank: Stock(
        shape, {name: value}, [{name: other(rank)} | (FIRST if rank > 1 else {})]
    )


def uneven(rank):
    return (1, 0) if rank == 1 else ((1, 0),) * rank


LAYERS = {
    "Activation": Stock(
        SEQUENCE, {"activation": "relu"}, [{"activation": name} for name in ACTIVATIONS.split()]
    ),
    "ActivityRegularization": Stock(SEQUENCE, {}, [{"l1": 0.1, "l2": 0.2}]),
    "ELU": Stock(SEQUENCE, {"alpha": 0.5}),
    "LeakyReLU": Stock(SEQUENCE, {"alpha": 0.1}),
    "PReLU": Stock(SEQUENCE, {}, [{"shared_axes": [1]}]),
    "ReLU": Stock(SEQUENCE, {}, [{"max_value": 1.0, "negative_slope": 0.1, "threshold": 0.2}]),
    "ThresholdedReLU": Stock(SEQUENCE, {"theta": 0.4}),
    "Softmax": Stock(
        (3, 3), {}, [{"axis": [1, 2]}, {"axis": 1, "robust_masking": True}, {"inputs": (4,)}]
    ),
    "Dense": Stock(
        SEQUENCE,
        {"units": 8},
        [
            {"activation": "hard_sigmoid", "use_bias": False},
            {"activation": tf.nn.leaky_relu, "kernel_initializer": tf.random_normal_initializer()},
            {"activation": Made(lambda k: k.layers.LeakyReLU(0.1))},
            {"activation": Made(lambda k: k.layers.PReLU())},
            {"dtype": "float64"},
            {"trainable": False},
        ],
    ),
    "EinsumDense": Stock(
        SEQUENCE,
        {"equation": "abc,cde->abde", "output_shape": (None, 2, 3)},
        [{"activation": "tanh", "bias_axes": "de"}],
    ),
    "Embedding": Stock(
        IDS,
        {"input_dim": 9, "output_dim": 4, "mask_zero": True},
        [{"input_length": 5, "embeddings_initializer": PRETRAINED}],
    ),
    "Identity": Stock(SEQUENCE),
    "Layer": Stock(SEQUENCE),
    "Masking": Stock(SEQUENCE, {}, [{"mask_value": 1.0}]),
    "Lambda": Stock(
        SEQUENCE,
        {"function": lambda x: tf.sin(x) * np.pi},
        [
            {"function": tf.abs},
            {"function": lambda x, by: x[:, :by], "arguments": {"by": 2}, "output_shape": (2, 4)},
            {"mask": lambda x, mask: tf.logical_not(mask)},
            {"function": lambda x, mask: x + tf.cast(mask, x.dtype)[..., None]},
            {"function": lambda x, training: x * 2 if training else x},
            {"function": lambda x: {"a": x[0] + 1, "b": x[1] > 0}, "inputs": [SEQUENCE] * 2},
            {"function": lambda ids: tf.one_hot(ids, 9), "inputs": IDS},
            {"function": lambda x: tf.squeeze(x), "inputs": (1, 4)},
            {"function": lambda x: x},
        ],
    ),
    **{
        name: Stock([SEQUENCE] * 2, {}, [{"inputs": [SEQUENCE, (4,)]}])
        for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract")
    },
    "Concatenate": Stock([SEQUENCE] * 2, {}, [{"axis": 1}, {"inputs": [(5, 1)] * 2}]),
    "Dot": Stock([SEQUENCE] * 2, {"axes": 2}, [{"axes": (1, 1), "normalize": True}]),
    "Flatten": Stock(IMAGE, {}, [FIRST, {"inputs": (4,)}]),
    "Permute": Stock(SEQUENCE, {"dims": (2, 1)}),
    "RepeatVector": Stock((4,), {"n": 3}),
    "Reshape": Stock(SEQUENCE, {"target_shape": (-1, 2)}, [{"target_shape": SEQUENCE}]),
    **by_rank("Cropping{}D", spatial("cropping", 1, uneven)),
    **by_rank("ZeroPadding{}D", spatial("padding", 1, uneven)),
    **by_rank("UpSampling{}D", spatial("size", 2, lambda rank: 3), (1, 3)),
    "UpSampling2D": Stock(
        IMAGE,
        {"size": (2, 3)},
        [FIRST, *({"interpolation": name} for name in ("bilinear", "bicubic", "lanczos3"))],
    ),
    **by_rank("AveragePooling{}D", pooling),
    **by_rank("MaxPooling{}D", pooling),
    **by_rank("GlobalAveragePooling{}D", global_pooling),
    **by_rank("GlobalMaxPooling{}D", global_pooling),
    "Conv1D": convolution({"groups": 2}, {"padding": "causal"}, filters=4)(SEQUENCE, 1),
    **by_rank("Conv{}D", convolution({"groups": 2}, filters=4), (2, 3)),
    **by_rank("Conv{}DTranspose", transposed),
    "DepthwiseConv1D": convolution({"depth_multiplier": 2})(SEQUENCE, 1),
    "DepthwiseConv2D": convolution({"depth_multiplier": 2}, FIRST)(IMAGE, 2),
    **by_rank("SeparableConv{}D", convolution({"depth_multiplier": 2}, filters=4), (2,)),
    "SeparableConv1D": convolution({"depth_multiplier": 2}, {"padding": "causal"}, filters=4)(
        SEQUENCE, 1
    ),
    **by_rank("LocallyConnected{}D", local, (1, 2)),
    "SimpleRNN": Stock(SEQUENCE, {"units": 4} | SEQUENCES, [*RECURRENT, *CELL]),
    "GRU": Stock(SEQUENCE, {"units": 4} | SEQUENCES, [*RECURRENT, *OF_GRU]),
    "LSTM": Stock(SEQUENCE, {"units": 4} | SEQUENCES, [*RECURRENT, *OF_LSTM]),
    "SimpleRNNCell": Stock(SEQUENCE, {"units": 4}, CELL),
    "GRUCell": Stock(SEQUENCE, {"units": 4}, OF_GRU),
    "LSTMCell": Stock(SEQUENCE, {"units": 4}, OF_LSTM),
    "StackedRNNCells": Stock(
        SEQUENCE, {"cells": cells("GRUCell", "SimpleRNNCell")}, [{"cells": cells("LSTMCell")}]
    ),
    "RNN": Stock(SEQUENCE, {"cell": cells("LSTMCell", "GRUCell")} | SEQUENCES, RECURRENT),
    **by_rank("ConvLSTM{}D", convolutional_lstm),
    "Bidirectional": Stock(
        SEQUENCE,
        {"layer": rnn("LSTM", **SEQUENCES)},
        [
            *({"merge_mode": mode, "layer": rnn(**SEQUENCES)} for mode in ("sum", "mul", "ave")),
            {"merge_mode": None, "layer": rnn("LSTM", return_state=True, **SEQUENCES)},
            {"layer": rnn()},
            {"layer": rnn(go_backwards=True, **SEQUENCES)},
            {"layer": rnn(time_major=True, **SEQUENCES)},
            {"layer": rnn(stateful=True, return_state=True, **SEQUENCES)},
            {"backward_layer": Made(lambda k: k.layers.GRU(3, go_backwards=True, **SEQUENCES))},
            {"layer": Made(lambda k: k.layers.RNN(k.layers.GRUCell(3), **SEQUENCES))},
            {"layer": Made(lambda k: k.layers.ConvLSTM1D(2, 2)), "inputs": IMAGE},
        ],
    ),
    "TimeDistributed": Stock(
        SEQUENCE,
        {"layer": Made(lambda k: k.layers.Dense(3))},
        [
            {"layer": Made(lambda k: k.layers.BatchNormalization())},
            {"layer": Made(lambda k: k.layers.Conv1D(2, 2)), "inputs": IMAGE} | UNMASKED,
            {"layer": rnn(), "inputs": IMAGE} | UNMASKED,
            {"layer": rnn(**SEQUENCES), "inputs": IMAGE} | UNMASKED,
            {
                "layer": Made(lambda k: k.layers.Embedding(9, 3, mask_zero=True)),
                "inputs": IDS[None],
            },
            {"layer": Made(lambda k: k.Sequential([k.layers.Dense(3), k.layers.Dense(2)]))},
            {"layer": Made(lambda k: k.layers.Lambda(lambda x: x * 2))},
        ],
    ),
    **{
        name: Stock(
            [SEQUENCE] * 2,
            {},
            [
                {"use_scale": name == "Attention", "dropout": 0.2},
                {"inputs": [SEQUENCE] * 3, "call": {"return_attention_scores": True}},
                {"call": {"use_causal_mask": True, "return_attention_scores": True}},
                {"causal": True},
                *([{"score_mode": "concat", "use_scale": True}] if name == "Attention" else []),
            ],
        )
        for name in ("Attention", "AdditiveAttention")
    },
    "MultiHeadAttention": Stock(
        [SEQUENCE] * 2,
        {"num_heads": 2, "key_dim": 4},
        [
            {"value_dim": 3, "use_bias": False, "output_shape": 6, "dropout": 0.2},
            {"inputs": [SEQUENCE, (3, 2), (3, 5)], "call": {"return_attention_scores": True}},
            {"call": {"use_causal_mask": True}, "softmax_robust_masking": True},
            {"call": {"attention_mask": np.tril(np.ones((1, 5, 5), bool), -1)}},
            {"inputs": [IMAGE] * 2, "attention_axes": (2,), "output_shape": (2, 3)} | UNMASKED,
        ],
    ),
    **{
        name: Stock(
            SEQUENCE,
            {},
            [
                {"axis": 1, "momentum": 0.5, "epsilon": 0.1, "center": False},
                {"scale": False, "trainable": False},
                *([{"synchronized": True}, {"renorm": True}] if name[0] == "B" else []),
            ],
        )
        for name in ("BatchNormalization", "SyncBatchNormalization")
    },
    "LayerNormalization": Stock(
        SEQUENCE, {}, [{"axis": [1, 2], "epsilon": 0.1}, {"center": False}, {"scale": False}]
    ),
    "GroupNormalization": Stock(
        SEQUENCE,
        {"groups": 2} | UNMASKED,
        [{"groups": -1, "epsilon": 0.1, "center": False}, {"axis": 1, "groups": 5, "scale": False}],
    ),
    "UnitNormalization": Stock(SEQUENCE, {}, [{"axis": [1, 2]}]),
    "SpectralNormalization": Stock(
        SEQUENCE, {"layer": Made(lambda k: k.layers.Dense(3))}, [{"power_iterations": 3}]
    ),
    **{
        name: Stock(SEQUENCE, {"rate": 0.4}, [{"noise_shape": (3, 1, 4), "seed": 1}])
        for name in ("Dropout", "AlphaDropout")
    },
    "GaussianDropout": Stock(SEQUENCE, {"rate": 0.4, "seed": 1}),
    "GaussianNoise": Stock(SEQUENCE, {"stddev": 0.4, "seed": 1}),
    **by_rank("SpatialDropout{}D", spatial("rate", 0.4, lambda rank: 0.5)),
    "Normalization": Stock(
        SEQUENCE,
        {"adapt": True},
        [
            {"axis": (1, 2), "invert": True},
            {"axis": None},
            {"adapt": None, "mean": [1.0, 2.0, 0.0, 4.0], "variance": 2.0},
        ],
    ),
    "Rescaling": Stock(SEQUENCE, {"scale": 0.5}, [{"scale": [1, 2, 3, 4], "offset": 1.5}]),
    "Discretization": Stock(
        (4,),
        {"num_bins": 4, "adapt": True},
        [
            {"epsilon": 0.1},
            {"adapt": None, "num_bins": None, "bin_boundaries": [-1, 0.0]},
            *ENCODED,
        ],
    ),
    "CategoryEncoding": Stock(
        IDS,
        {"num_tokens": 9},
        [ENCODED[1], {"output_mode": "one_hot", "inputs": IDS[:, :1]}],
    ),
    "Hashing": Stock(
        WORDS,
        {"num_bins": 5},
        [{"mask_value": "", "salt": 7}, {"inputs": IDS, "salt": [1, 2]}, *ENCODED],
    ),
    "HashedCrossing": Stock(
        [WORDS[:, :1], IDS[:, :1]], {"num_bins": 5}, [{"output_mode": "one_hot", "sparse": True}]
    ),
    "StringLookup": Stock(
        WORDS,
        {"adapt": WORDS[:2], "encoding": "utf-8"},
        [
            *lookups(["a", "b"], ""),
            {"oov_token": "?", "output_mode": "one_hot", "inputs": WORDS[:, :1]},
        ],
    ),
    "IntegerLookup": Stock(
        IDS,
        {"adapt": IDS[:2], "vocabulary_dtype": "int64"},
        [*lookups([5, 3], 0), {"oov_token": -7}],
    ),
    "TextVectorization": Stock(
        TEXTS,
        {"adapt": TEXTS[:2]},
        [
            {"max_tokens": 4, "output_sequence_length": 3, "encoding": "utf-8"},
            {"standardize": None, "split": "character", "ngrams": (1, 2)},
            {"standardize": tf.strings.lower, "split": lambda text: tf.strings.split(text, ",")},
            {"ragged": True},
            {"split": None},
            *ENCODED,
            {"output_mode": "tf_idf", "max_tokens": 9, "pad_to_max_tokens": True},
            {"adapt": None, "vocabulary": ["cat"], "output_mode": "tf_idf", "idf_weights": [2.0]},
        ],
    ),
    "CenterCrop": Stock(IMAGE, {"height": 3, "width": 2}, [{"height": 8, "width": 4}]),
    "Resizing": Stock(
        IMAGE,
        {"height": 4, "width": 8},
        [{"crop_to_aspect_ratio": True}, *({"interpolation": n} for n in ("nearest", "bicubic"))],
    ),
    "RandomBrightness": Stock(IMAGE, {"factor": 0.2}, [{"value_range": (0, 1), "seed": 1}]),
    "RandomContrast": Stock(IMAGE, {"factor": 0.2}, [{"factor": (0.1, 0.3), "seed": 1}]),
    "RandomCrop": Stock(IMAGE, {"height": 3, "width": 2}, [{"seed": 1}]),
    "RandomFlip": Stock(IMAGE, {}, [{"mode": "horizontal", "seed": 1}]),
    **{
        name: Stock(IMAGE, {"factor": (0.4, 0.9)}, [{"interpolation": "nearest", "seed": 1}])
        for name in ("RandomHeight", "RandomWidth")
    },
    "RandomRotation": Stock(IMAGE, {"factor": 0.2}, [FILLED]),
    **{
        name: Stock(IMAGE, {"height_factor": 0.2, "width_factor": (-0.1, 0.3)}, [FILLED])
        for name in ("RandomTranslation", "RandomZoom")
    },
}

# The sweep builds the input of each model, and the others are only there to be subclassed.
OF_NO_MODEL = {"InputLayer", "AbstractRNNCell", "PreprocessingLayer", "Wrapper"}

REFUSED = {
    "DenseFeatures": Stock(
        {"a": (4,)}, {"feature_columns": Made(lambda k: [tf.feature_column.numeric_column("a", 4)])}
    ),
    "DynamicEmbedding": Stock(
        WORDS, {"input_dim": 2, "output_dim": 3, "initial_vocabulary": Made(lambda k: tf.string)}
    ),
    "DynamicLookup": Stock(
        WORDS, {"vocabulary_size": 2, "initial_vocabulary": Made(lambda k: tf.string)}
    ),
    "RandomFourierFeatures": Stock((4,), {"output_dim": 3}),
}
REFUSED_OPTIONS = [
    ("BatchNormalization", {"axis": [1, 2]}),
    ("BatchNormalization", {"virtual_batch_size": 3}),
    ("Embedding", {"sparse": True, "mask_zero": False}),
]

# Arguments that the tables leave alone. tf_keras ignores Bidirectional's `weights`.
UNUSED = {"name", "trainable", "dtype", "dynamic", "weights"}
# On a CPU, tf_keras cannot run these classes with another value for the argument.
NEED_A_GPU = {
    "data_format": names("""
        AveragePooling2D MaxPooling2D Conv1D Conv2D Conv3D Conv1DTranspose Conv3DTranspose
        ConvLSTM1D ConvLSTM2D ConvLSTM3D DepthwiseConv1D SeparableConv1D SeparableConv2D
    """),
    "dilation_rate": ["Conv1DTranspose"],
}

OF_WEIGHTS = ("_initializer", "_regularizer", "_constraint")
WITH_WEIGHTS = [
    name
    for name in LAYERS
    if any(part in name for part in ("Conv", "Dense", "Embedding", "LSTM", "GRU", "SimpleRNN"))
    or any(part in name for part in ("BatchNorm", "LayerNorm", "GroupNorm", "Locally", "MultiHead"))
    or name in ("PReLU", "RNN")
]
# These become other classes in a model that has masks.
OTHER_WITHOUT_A_MASK = names("""
    Add AdditiveAttention Attention Average Bidirectional Concatenate ConvLSTM1D GRU Identity LSTM
    Maximum Minimum MultiHeadAttention Multiply Normalization RNN Rescaling SimpleRNN Softmax
    Subtract TimeDistributed
""")
# Pruned, these run in layers of compressproj.
WRAPPED_OPTIONS = [
    *((name, index) for name in ("Dense", "Conv1D") for index in range(len(LAYERS[name].changes))),
    *(("GRU", change) for change in [*RECURRENT, *OF_GRU]),
    *((name, {"of_weights": True}) for name in ("LSTM", "Dense", "Embedding")),
    ("Conv3D", {"groups": 2}),
    ("Conv2DTranspose", {"dilation_rate": 2}),
    ("LocallyConnected1D", {"implementation": 2}),
]

PRUNABLE = names("""
    Activation ActivityRegularization Add AlphaDropout Average AveragePooling1D AveragePooling2D
    AveragePooling3D BatchNormalization Concatenate Conv1D Conv2D Conv2DTranspose Conv3D
    Conv3DTranspose Cropping1D Cropping2D Cropping3D Dense DepthwiseConv2D Dot Dropout ELU Embedding
    Flatten GRU GaussianDropout GaussianNoise GlobalAveragePooling1D GlobalAveragePooling2D
    GlobalAveragePooling3D GlobalMaxPooling1D GlobalMaxPooling2D GlobalMaxPooling3D LSTM Lambda
    LayerNormalization LeakyReLU LocallyConnected1D LocallyConnected2D Masking MaxPooling1D
    MaxPooling2D MaxPooling3D Maximum Minimum MultiHeadAttention Multiply Permute RNN ReLU
    RepeatVector Reshape SeparableConv1D SeparableConv2D SimpleRNN Softmax SpatialDropout1D
    SpatialDropout2D SpatialDropout3D Subtract SyncBatchNormalization ThresholdedReLU UpSampling1D
    UpSampling2D UpSampling3D ZeroPadding1D ZeroPadding2D ZeroPadding3D
""")
