import hypothesis
import keras
import numpy as np
import pytest
from hypothesis import strategies as st

import compressproj as cp
from compressproj.structures.hparams import DEFAULTS

CURVE = cp.Polynomial(0.5, end_step=100, frequency=10)


def option(number, **more):
    return {"prune_option": "compression", "compression_option": number} | more


@pytest.mark.parametrize(
    "hparams, expected",
    [
        ({}, cp.Pruned(CURVE)),
        (
            dict(DEFAULTS, name="x", nbins=5, use_tpu=True, weight_sparsity_map=[""]),
            cp.Pruned(CURVE),
        ),
        (
            {"block_height": 2, "block_width": 4.0, "block_pooling_function": "MAX"},
            cp.Pruned(CURVE, (2, 4), score=cp.Magnitude(pooling="max")),
        ),
        ({"prune_option": "first_order_gradient"}, cp.Pruned(CURVE, score=cp.FirstOrder())),
        (
            {"prune_option": "second_order_gradient", "gradient_decay_rate": 0.5},
            cp.Pruned(CURVE, score=cp.SecondOrder(decay=0.5)),
        ),
        (option(0), cp.Dense()),
        (
            option(1, rank=400, compression_frequency=5),
            cp.LowRank(0.25, hand_over=cp.HandOver(frequency=5, refit=False)),
        ),
        (option(4, rank=16, block_size=2), cp.Clustered(16, width=2)),
        (option(8, rank=16), cp.Clustered(16, sparsity=0.5)),
        (
            option(9, input_block_size=4, input_compression_factor=2),
            cp.InputOutput(input_block=4, input_factor=2),
        ),
        (
            option(
                9,
                compress_input=False,
                compress_output=True,
                output_block_size=8,
                output_compression_factor=4,
            ),
            cp.InputOutput(output_block=8, output_factor=4),
        ),
        (option(10, block_compression_factor=4, block_method="mask"), cp.BlockDiagonal(4, "mask")),
        (option(12, compression_factor=4, num_bases=2), cp.MixedBlock(4, 2)),
    ],
)
def test_a_dict_and_its_text_give_the_structure(hparams, expected):
    text = ", ".join(f"{key}={value}" for key, value in hparams.items())
    assert cp.from_hparams(hparams) == cp.from_hparams(text) == cp.parse(repr(expected)) == expected


def test_masks_move_only_inside_the_pruning_window():
    schedule = cp.from_hparams("begin_pruning_step=25,end_pruning_step=50").sparsity
    last_updates = {24: None, 25: 25, 44: 35, 50: 50, 500: 50}
    for step, last in last_updates.items():
        assert schedule.target(step) == pytest.approx(
            0.5 - 0.5 * (1 - last / 100) ** 3 if last else 0
        )


def test_maps_are_searched_in_the_name():
    text = "weight_sparsity_map=[lstm[01]/wm:0.9,softmax:0.2],block_dims_map=[softmax:4x2]"
    lstm, softmax, other = (
        cp.from_hparams(text, name) for name in ("a/lstm1/wm", "softmax/w", "b")
    )
    assert [s.sparsity.final for s in (lstm, softmax, other)] == [0.9, 0.2, 0.5]
    assert (lstm.block, softmax.block) == ((1, 1), (4, 2))


def test_maps_take_any_number_and_whole_sides(rng, tmp_path):
    maps = {"weight_sparsity_map": ["w:9e-1", "zero: 0"], "block_dims_map": ["w:-1x2"]}
    assert cp.from_hparams(maps, "zero").sparsity.final == 0
    assert cp.from_hparams({"block_width": -1}).grid(cp.Shape(5, 12, 4)).block == (1, 3)
    layer = cp.ProjectionLayer(20, cp.from_hparams(maps, "w"), input_dim=7)
    cp.update(layer, 100)
    cp.save(keras.Sequential([keras.Input((7,)), layer]), tmp_path / "m.keras")
    kept = np.asarray(cp.load(tmp_path / "m.keras").layers[0].to_dense()) != 0
    assert kept.all(0).sum() == kept.any(0).sum() == 2


def test_a_dict_may_hold_any_structure():
    text = "Pruned(0.9, regrow=RigL(end_step=100))"
    assert cp.from_hparams({"structure": text}) == cp.parse(text)
    with pytest.raises(ValueError, match="remove target_sparsity"):
        cp.from_hparams({"structure": text, "target_sparsity": 0.5})


def test_nothing_is_ignored_silently():
    with pytest.warns(UserWarning, match="no effect on Pruned.*: compression_option"):
        cp.from_hparams({"compression_option": 9})
    with pytest.warns(UserWarning, match="rank=7 compresses nothing"):
        assert cp.from_hparams(option(1)).rank_of(cp.Shape(10, 30)) == 10


@pytest.mark.parametrize(
    "hparams, message",
    [
        ({"target_sparsty": 0.9}, "did you mean 'target_sparsity'"),
        ({"prune_option": "weights"}, "did you mean 'weight'"),
        (option(2), r"simhash.*Clustered.*LowRank"),
        (option(3), "dictionary learning"),
        (option(11), "compression_option=11 is not supported"),
        (option(9, input_compression_factor=4), "input_block_size=32"),
        ({"threshold_decay": 0.9}, "threshold_decay=0.9 is not supported"),
        ({"group_pruning": True}, "budget='global'"),
        ({"block_width": 1.5}, "block_width must be of the type int"),
        ({"weight_sparsity_map": ["a:0.9"]}, "needs a variable's name"),
        ("rank=1,rank=2", "rank is set twice"),
        ("rank", "write 'name=value"),
    ],
)
def test_bad_hparams_are_named(hparams, message):
    with pytest.raises(ValueError, match=message):
        cp.from_hparams(hparams)


VALUES = st.sampled_from(
    ["compression", "1", "9", "-1", "0", "0.5", "nan", "1e99", "[a:1]", "[(:1x1]", "[", "", "true"]
)


@pytest.mark.medium
@pytest.mark.filterwarnings("ignore")
@hypothesis.settings(max_examples=500)
@hypothesis.given(
    st.dictionaries(st.sampled_from(list(DEFAULTS)), VALUES | st.text(max_size=3), max_size=4)
)
def test_any_text_is_a_structure_or_a_value_error(settings):
    try:
        structure = cp.from_hparams(",".join(map("=".join, settings.items())), "a")
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert cp.parse(repr(structure)) == structure
