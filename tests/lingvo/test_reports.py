"""The report of a layer and that of its checkpoint, each against a count by hand."""

import re

import pytest
import tensorflow as tf
from lingvo.core import batch_major_attention as attention
from lingvo.core import bn_layers, builder_layers, layers, py_utils, rnn_cell

import compressproj as cp
from compressproj import lingvo as cpl
from tests.lingvo.twins import INPUT_OUTPUT, instantiate, option

KEYS = ("parameters", "dense_parameters", "zeros", "stored_bytes", "multiply_adds")

# The weights, zeros, bytes and multiply-adds of a 16 × 32 matrix.
HALF = (256, 256, 4 * 256 + 512 // 8, 256)  # with a bit for each weight
HALF_IN_BLOCKS = (256, 256, 4 * 256 + 64 // 8, 256)
QUARTER = (128, 384, 4 * 128, 128)
CASES = {
    "dense": (None, (512, 0, 4 * 512, 512)),
    "pruned": ({"structure": "Pruned(0.5, block=(2, 4))"}, HALF_IN_BLOCKS),
    "rewound": (
        {"structure": "Pruned(Polynomial(0.9, initial=0.5, end_step=9), rewind_to=2)"},
        HALF,
    ),
    "second order": (
        {"prune_option": "second_order_gradient", "initial_sparsity": 0.5, "target_sparsity": 0.9},
        HALF,
    ),
    "block sparse": ({"structure": "BlockSparse(0.5, block=(2, 4))"}, HALF_IN_BLOCKS),
    "low rank": ({"structure": "LowRank(2)"}, (96, 0, 4 * 96, 96)),
    "monarch": ({"structure": "Monarch(4)"}, (192, 0, 4 * 192, 192)),
    "1, still dense": (option(1, rank=400), (512, 0, 4 * 512, 512)),
    "4": (option(4, rank=4, block_size=2), (8, 0, 4 * 8 + 256 * 2 // 8, 512)),
    "8": (
        option(8, rank=4, block_size=2, target_sparsity=0.5),
        (8, 256, 4 * 8 + 128 * 2 // 8 + 256 // 8, 256),
    ),
    "9": (INPUT_OUTPUT, (8 + 128 + 8, 0, 4 * 144, 4 * 8 + 128 + 8 * 8)),
    "9, inputs": (
        option(9, input_block_size=4, input_compression_factor=2),
        (8 + 256, 0, 4 * 264, 4 * 8 + 256),
    ),
    "10": (option(10, block_compression_factor=4, block_method="loop"), QUARTER),
    "10, mask": (option(10, block_compression_factor=4, block_method="mask"), QUARTER),
    "12": (option(12, compression_factor=4, num_bases=2), (128 + 32, 0, 4 * 160, 128 + 4 * 32)),
}


def save(layer, prefix):
    """Without the scope that `instantiate` adds."""
    variables = {re.sub(r"^v\d+/|:0$", "", v.name): v for v in layer.vars.Flatten()}
    return tf.compat.v1.train.Saver(variables).save(None, str(prefix))


def arms(layer, tmp_path):
    sources = layer, save(layer, tmp_path / "c")
    return [cp.report(source).to_dict()["arms"][0] for source in sources]


def assert_counts(params, tmp_path, matrix, copies, vectors):
    """`params` has so many `copies` of a 16 × 32 matrix, and so many numbers in `vectors`."""
    weights, zeros, size, work = (copies * figure for figure in matrix)
    expected = [weights + vectors, copies * 512 + vectors, zeros, size + 4 * vectors, work]
    for arm in arms(params.Instantiate(), tmp_path):
        assert [arm[key] for key in KEYS] == expected
        assert arm["sparsity"] == zeros / (copies * 512)


def projection(hparams):
    p = layers.ProjectionLayer.Params().Set(name="p", input_dim=16, output_dim=32, has_bias=True)
    return p.Set(batch_norm=False, pruning_hparams_dict=hparams)


def repeated(body):
    return builder_layers.RepeatLayer.Params().Set(name="stack", body=body, repeat=2)


def softmax(hparams):
    p = layers.SimpleFullSoftmax.Params().Set(name="s", input_dim=16, num_classes=64, num_shards=2)
    return p.Set(pruning_hparams_dict=hparams)


def cell(hparams=None):
    p = rnn_cell.LSTMCellSimple.Params().Set(name="cell", pruning_hparams_dict=hparams)
    return p.Set(num_input_nodes=8, num_output_nodes=8)


@pytest.mark.parametrize("case", CASES)
def test_each_method_is_counted_in_every_repeat(case, tmp_path):
    hparams, matrix = CASES[case]
    assert_counts(repeated(projection(hparams)), tmp_path, matrix, 2, 2 * 32)


@pytest.mark.parametrize("case", ["pruned", "8", "9", "10", "12"])
def test_each_shard_of_a_softmax_is_counted(case, tmp_path):
    hparams, matrix = CASES[case]
    assert_counts(softmax(hparams), tmp_path, matrix, 2, 64)


@pytest.mark.filterwarnings("ignore:.*leaves some gates")
@pytest.mark.parametrize(
    ("case", "weights"), [("pruned", 256 + 32), ("9", 144 + 32), ("10", 128 + 16), ("12", 160 + 48)]
)
def test_the_projection_of_a_cell_is_a_matrix_of_its_own(case, weights, tmp_path):
    live, stored = arms(cell(CASES[case][0]).Set(num_hidden_nodes=8).Instantiate(), tmp_path)
    assert (live["parameters"], live["dense_parameters"]) == (weights + 32, 512 + 64 + 32)
    assert [stored[key] for key in KEYS] == [live[key] for key in KEYS]


@pytest.mark.parametrize(
    "structure", ["BlockDiagonal(2)", "BlockDiagonal(2, 'mask')", "Monarch(2)"]
)
def test_checkpoints_give_the_error_that_their_layers_give(structure, tmp_path):
    p = cpl.LSTM.Params().Set(name="lstm", cell=cell())
    made = [instantiate(p.Copy().Set(structure=each)) for each in ("Dense()", structure)]
    live = cp.report(made[1], made[0]).to_dict()["arms"][1]
    stored = cp.report(save(made[1], tmp_path / "a"), save(made[0], tmp_path / "b"))
    assert stored.to_dict()["arms"][1]["error"] == pytest.approx(live["error"])


def test_an_embedding_is_counted_as_a_matrix(tmp_path):
    hparams, matrix = CASES["12"]
    p = layers.SimpleEmbeddingLayer.Params().Set(name="emb", vocab_size=16, embedding_dim=32)
    assert_counts(p.Set(pruning_hparams_dict=hparams), tmp_path, matrix, 1, 0)


def test_a_finished_hand_over_counts_its_factors_alone(tmp_path):
    layer = projection(option(1, rank=400)).Instantiate()
    layer.vars.alpha.assign(0.0)
    assert [arm["multiply_adds"] for arm in arms(layer, tmp_path)] == [4 * (16 + 32)] * 2


def test_bfloat16_takes_two_bytes(tmp_path):
    layer = projection(CASES["10"][0]).Set(dtype=tf.bfloat16).Instantiate()
    assert [arm["stored_bytes"] for arm in arms(layer, tmp_path)] == [2 * (128 + 32)] * 2


@pytest.mark.parametrize("repeats", [1, 2])
def test_what_is_no_matrix_adds_no_multiply_adds_and_no_zeros(repeats, tmp_path):
    """With 4 heads of 4, Transformer-XL's `u` and `v` have the shapes of two factors."""
    p = attention.MultiHeadedAttentionXL.Params().Set(name="atten", input_dim=16, hidden_dim=16)
    parts = [
        p.Set(num_heads=4, rel_pos_emb_dim=16),
        bn_layers.GroupNormLayer.Params().Set(name="groups", dim=16, num_groups=2),
        bn_layers.BatchNormLayer.Params().Set(name="batch", dim=16),
        layers.Conv2DLayerNoPadding.Params().Set(
            name="mask_net", filter_shape=(3, 1, 16, 2), filter_stride=(1, 1)
        ),
    ]
    p = builder_layers.SequentialLayer.Params().Set(name="parts", sub=parts)
    matrices = 5 * 16 * 16 + 3 * 16 * 2  # query, key, value, output, position; the filter
    vectors = 4 * 16 + 2 * 16 + 4 + 2 * 16 + 4 * 16  # biases, u and v, the scale; the two norms
    for arm in arms((repeated(p) if repeats > 1 else p).Instantiate(), tmp_path):
        assert arm["parameters"] == repeats * (matrices + vectors)
        assert (arm["multiply_adds"], arm["zeros"]) == (repeats * matrices, 0)


def test_a_shared_weight_counts_once(tmp_path):
    parts = [projection(CASES["9"][0]).Set(name=name) for name in "ab"]
    p = builder_layers.SequentialLayer.Params().Set(name="parts", sub=parts)
    with (
        py_utils.VariableRenameScope([("parts/b/(.*)", "parts/a/%s")]),
        py_utils.OpportunisticVariableReuseScope(True),
    ):
        assert_counts(p, tmp_path, CASES["9"][1], 1, 32)
