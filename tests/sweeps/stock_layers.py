"""The Keras layers that we replace, with the values at which each of their arguments is tried."""

import random
from typing import NamedTuple

import keras
from keras import layers


def weight_options(*weights):
    options = {}
    for weight in weights:
        options[f"{weight}_initializer"] = ["he_normal"]
        options[f"{weight}_regularizer"] = [keras.regularizers.L1L2(0.01, 0.02)]
        options[f"{weight}_constraint"] = [keras.constraints.UnitNorm(0)]
    return options


EVERY_LAYER = {
    "activity_regularizer": ["l2"],
    "trainable": [False],
    "dtype": ["float64", "mixed_bfloat16"],
    "autocast": [False],
    "name": ["a.name"],
}
LORA = {"lora_rank": [2], "lora_alpha": [3]}
PROJECTION = {"activation": ["relu", "softmax"], **weight_options("kernel", "bias"), **LORA}
SEQUENCE = {
    name: [True]
    for name in ("return_sequences", "return_state", "go_backwards", "stateful", "unroll")
}
SIMPLE_CELL = {
    "units": [1],
    "activation": ["relu", "softsign", None],
    "use_bias": [False],
    "dropout": [0.4],
    "recurrent_dropout": [0.4],
    "seed": [7],
    **weight_options("kernel", "recurrent", "bias"),
}
GATES = {"recurrent_activation": ["hard_sigmoid"], "implementation": [1]}
CONVOLUTION = {
    "filters": [2],
    "kernel_size": [1, 2],
    "strides": [2],
    "padding": ["same"],
    "data_format": ["channels_first"],
    "dilation_rate": [2],
    "groups": [2],
    "use_bias": [False],
    **PROJECTION,
}
EMBEDDING = {
    "input_dim": [11],
    "output_dim": [2],
    "mask_zero": [True],
    **weight_options("embeddings"),
    **LORA,
}
RECURRENT = {**SIMPLE_CELL, **SEQUENCE, "zero_output_for_mask": [True]}

# Arguments that no sweep varies, and why.
NOT_VARIED = {
    "quantization_config": "a quantized layer stays as it is, under a test of its own",
    "weights": "it only sets the first weights, which every case overwrites",
}


class Stock(NamedTuple):
    required: dict
    varied: dict
    shape: tuple  # of an input


STOCK = {
    layers.Dense: Stock({"units": 6}, {"units": [1], "use_bias": [False], **PROJECTION}, (3, 5, 4)),
    layers.EinsumDense: Stock(
        {"equation": "abcd,cdef->abef", "output_shape": (5, 3, 2)},
        {
            "equation": [
                "abcd,fdec->abef",
                "abcd,de->abce",
                "abcd,bcef->abef",
                "abcd,bcdefg->aefg",
            ],
            "output_shape": [(None, 2, 3)],
            "bias_axes": ["ef", "e"],
            **PROJECTION,
        },
        (3, 5, 3, 4),
    ),
    layers.Embedding: Stock({"input_dim": 9, "output_dim": 6}, EMBEDDING, (3, 5)),
    layers.ReversibleEmbedding: Stock(
        {"input_dim": 9, "output_dim": 6},
        {**EMBEDDING, "tie_weights": [False], "reverse_dtype": ["float64"], "logit_soft_cap": [2]},
        (3, 5),
    ),
    layers.Conv1D: Stock(
        {"filters": 6, "kernel_size": 3}, CONVOLUTION | {"padding": ["same", "causal"]}, (3, 6, 4)
    ),
    layers.Conv2D: Stock({"filters": 6, "kernel_size": (3, 2)}, CONVOLUTION, (3, 6, 5, 4)),
    layers.Conv3D: Stock({"filters": 6, "kernel_size": (1, 2, 3)}, CONVOLUTION, (3, 4, 5, 5, 4)),
    layers.SimpleRNN: Stock({"units": 6}, RECURRENT, (3, 5, 4)),
    layers.LSTM: Stock(
        {"units": 6},
        {**RECURRENT, **GATES, "unit_forget_bias": [False], "use_cudnn": [False]},
        (3, 5, 4),
    ),
    layers.GRU: Stock(
        {"units": 6},
        {**RECURRENT, **GATES, "reset_after": [False], "use_cudnn": [False]},
        (3, 5, 4),
    ),
    layers.RNN: Stock(
        {"cell": lambda: layers.LSTMCell(6)},
        {
            "cell": [
                lambda: layers.GRUCell(6, recurrent_dropout=0.3, dropout=0.3),
                lambda: layers.SimpleRNNCell(6),
                lambda: [layers.LSTMCell(4), layers.LSTMCell(4)],
            ],
            "zero_output_for_mask": [True],
            **SEQUENCE,
        },
        (3, 5, 4),
    ),
}


def settings(kind, mixtures=8):
    """The defaults, each value alone, and seeded mixtures of them."""
    varied, rng = STOCK[kind].varied | EVERY_LAYER, random.Random(kind.__name__)
    found = [{}, *({name: value} for name, values in varied.items() for value in values)]
    mixed = []
    while len(mixed) < mixtures:
        chosen = {name: rng.choice(values) for name, values in varied.items() if rng.random() < 0.3}
        if _goes_together(chosen):
            mixed.append(chosen)
    return found + mixed


def _goes_together(chosen):
    """Keras refuses these pairs, or fails on them."""
    constrained = {"kernel_constraint", "embeddings_constraint"} & set(chosen)
    pairs = [
        ("strides", "dilation_rate"),
        ("autocast", "dtype"),
        ("equation", "bias_axes"),
        ("equation", "output_shape"),
        ("implementation", "dropout"),
        ("data_format", "groups"),
        ("data_format", "dilation_rate"),
    ]
    return not (constrained and "lora_rank" in chosen) and not any(
        set(pair) <= set(chosen) for pair in pairs
    )


def make(kind, chosen):
    arguments = STOCK[kind].required | chosen
    if "cell" in arguments:
        arguments["cell"] = arguments["cell"]()
    return kind(**arguments)
