"""Reads the `pruning_hparams_dict` of Google's model_pruning, which Lingvo's layers take."""

import contextlib
import numbers
import re
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from compressproj.core.checks import one_of, whole_number, within_limit
from compressproj.pruning.schedules import LAST_STEP, Polynomial, Schedule, Window
from compressproj.pruning.scores import FirstOrder, Magnitude, SecondOrder
from compressproj.structures import (
    BlockDiagonal,
    Clustered,
    Dense,
    HandOver,
    InputOutput,
    LowRank,
    MixedBlock,
    Pruned,
    Structure,
)
from compressproj.structures.parsing import as_structure

Read = TypeVar("Read")

_FORMS = "write 'pattern:0.9' or 'pattern:4x4'"
_WITHOUT_EFFECT = {
    "name": "model_pruning",
    "nbins": 256,
    "use_tpu": False,
    "use_collection": True,
    "update_option": 0,
    "run_update_interval_check": 1,
}
_REFUSED = {
    "threshold_decay": (0.0, "the count of weights kept is exact here, so leave it at 0"),
    "group_pruning": (False, "use cp.Pruned(..., budget='global')"),
    "group_sparsity_map": ([], "use cp.Pruned(..., budget='global') or weight_sparsity_map"),
    "group_block_dims_map": ([], "use block_dims_map"),
    **dict.fromkeys(
        ["is_b_matrix_trainable", "is_c_matrix_trainable", "is_d_matrix_trainable"],
        (True, "name the variable in the learner's bprop_variable_exclusion"),
    ),
    "is_c_matrix_present": (True, "both factors are needed here, so leave it on"),
    "use_lsh": (False, "it serves dictionary learning, so use compression_option 4 or 1"),
    "do_transpose": (False, "a codebook here holds pieces of rows, so leave it off"),
    "compressor_option": (0, "choose the method by compression_option"),
    **dict.fromkeys(["num_rows", "num_cols"], (10, "the sizes are the layer's, so leave it out")),
}
DEFAULTS: dict[str, Any] = {
    **_WITHOUT_EFFECT,
    **{name: default for name, (default, _) in _REFUSED.items()},
    "prune_option": "weight",
    "begin_pruning_step": 0,
    "end_pruning_step": -1,
    "pruning_frequency": 10,
    "block_height": 1,
    "block_width": 1,
    "block_pooling_function": "AVG",
    "initial_sparsity": 0.0,
    "target_sparsity": 0.5,
    "sparsity_function_begin_step": 0,
    "sparsity_function_end_step": 100,
    "sparsity_function_exponent": 3.0,
    "weight_sparsity_map": [],
    "block_dims_map": [],
    "gradient_decay_rate": 0.99,
    "compression_option": 0,
    "rank": 7,
    "alpha_decrement_value": 0.01,
    "begin_compression_step": 0,
    "end_compression_step": -1,
    "compression_frequency": 10,
    "block_size": 1,
    "pruning_fraction": 0.4,
    "compress_input": True,
    "compress_output": False,
    "input_block_size": 1,
    "output_block_size": 1,
    "input_compression_factor": 1,
    "output_compression_factor": 1,
    "block_method": "loop",
    "block_compression_factor": 1,
    "compression_factor": 1,
    "num_bases": 1,
}


def from_hparams(hparams: Mapping[str, Any] | str, name: str | None = None) -> Structure:
    """Builds the structure that a `pruning_hparams_dict` of Lingvo or model_pruning describes.

    A warning lists the settings that differ from their defaults, but that the chosen method does
    not read.

    Args:
        hparams: The settings as a dict, or as text of the form `"name=value,name=[a,b]"`. A dict
            may instead have the one entry `"structure"`, which holds any structure or its text.
        name: The name of the variable, in which the patterns of `weight_sparsity_map` and
            `block_dims_map` are searched for. Only those two settings need it.

    Returns:
        A `Pruned`, or with `prune_option="compression"` the structure for `compression_option`.
            The entry `"structure"` gives the structure that it holds.

    Raises:
        ValueError: If the text cannot be read, or a setting is unknown, unsupported, of the wrong
            type or out of its range. Also if a map is given without `name` or matches it more than
            once, or if `"structure"` is not the only entry.

    Examples:
        >>> hparams = {"prune_option": "compression", "compression_option": 10}
        >>> cp.from_hparams(hparams | {"block_compression_factor": 4})
        BlockDiagonal(4)
        >>> cp.from_hparams("target_sparsity=0.9,block_width=16")
        Pruned(Polynomial(0.9, end_step=100, frequency=10), block=(1, 16))
    """
    if isinstance(hparams, Mapping) and "structure" in hparams:
        if others := [key for key in hparams if key != "structure"]:
            raise ValueError(f"structure says it all; remove {', '.join(map(str, others))}.")
        return as_structure(hparams["structure"])
    given = _Reader(_parse(hparams) if isinstance(hparams, str) else hparams, name)
    for key, (default, remedy) in _REFUSED.items():
        if given(key) != default:
            raise ValueError(f"{key}={given(key)!r} is not supported; {remedy}.")
    options = ("weight", "first_order_gradient", "second_order_gradient", "compression")
    structure: Structure
    if one_of("prune_option", given("prune_option"), options) != "compression":
        structure = _pruned(given)
    elif given("compression_option") in _OPTIONS:
        structure = _OPTIONS[given("compression_option")](given)
    else:
        option = given("compression_option")
        named = {2: " (simhash)", 3: " (dictionary learning)"}.get(option, "")
        raise ValueError(
            f"compression_option={option}{named} is not supported; use one of {list(_OPTIONS)}, "
            "such as 4 (Clustered) or 1 (LowRank)."
        )
    if unread := given.unread():
        warnings.warn(
            f"These settings have no effect on {structure}: {', '.join(unread)}.", stacklevel=2
        )
    return structure


class _Reader:
    def __init__(self, given: Any, name: str | None) -> None:
        if not isinstance(given, Mapping):
            raise ValueError(f"hparams must be a dict or a string, got {given!r}.")
        self.given = {one_of("hparam", key, DEFAULTS): _typed(key, given[key]) for key in given}
        self._name, self._read = name, set(_WITHOUT_EFFECT)

    def __call__(self, key: str) -> Any:
        self._read.add(key)
        return self.given.get(key, DEFAULTS[key])

    def end(self, key: str) -> int:
        return LAST_STEP if self(key) == -1 else self(key)

    def mapped(self, key: str, read: Callable[[str], Read]) -> Read | None:
        """The value of the one "pattern:value" whose pattern is found in the variable's name."""
        if self(key) and self._name is None:
            raise ValueError(
                f"{key} needs a variable's name; pass name=..., or give cp.compress a dict."
            )
        found = []
        for entry in self(key):
            pattern, _, value = entry.rpartition(":")
            try:
                own, matches = read(value), re.search(pattern, self._name or "")
            except (ValueError, re.error) as error:
                raise ValueError(f"Cannot read {entry!r} in {key}: {error}; {_FORMS}.") from None
            if not pattern:
                raise ValueError(f"Cannot read {entry!r} in {key}: {_FORMS}.")
            found += [own] if matches else []
        if len(found) > 1:
            raise ValueError(f"Several entries of {key} match {self._name!r}; leave one.")
        return found[0] if found else None

    def unread(self) -> list[str]:
        return [k for k, v in self.given.items() if k not in self._read and v != DEFAULTS[k]]


def _pruned(given: _Reader) -> Pruned:
    final, initial = given("target_sparsity"), given("initial_sparsity")
    own = given.mapped("weight_sparsity_map", float)
    if own is not None:  # It scales the curve.
        final, initial = own, initial * own / (final or 1)
    begin, end = given("sparsity_function_begin_step"), given("sparsity_function_end_step")
    first, last = given("begin_pruning_step"), given.end("end_pruning_step")
    frequency, power = given("pruning_frequency"), given("sparsity_function_exponent")
    schedule: Schedule = Polynomial(
        final, begin_step=begin, end_step=end, initial=initial, power=power, frequency=frequency
    )
    if first != begin or last < end:
        schedule = Window(
            schedule, begin_step=first, end_step=min(last, max(end, first)), frequency=frequency
        )
    block = given("block_height"), given("block_width")
    block = given.mapped("block_dims_map", _block) or block
    function = one_of("block_pooling_function", given("block_pooling_function"), ("AVG", "MAX"))
    score = Magnitude(pooling="mean" if function == "AVG" else "max")
    option = given("prune_option")
    if option != "weight":
        kind = FirstOrder if option == "first_order_gradient" else SecondOrder
        score = kind(pooling=score.pooling, decay=given("gradient_decay_rate"))
    return Pruned(schedule, block, score=score)


def _block(text: str) -> tuple[int, int]:
    height, _, width = text.partition("x")
    return int(height), int(width)


def _low_rank(given: _Reader) -> LowRank:
    divisor = whole_number("rank", given("rank"))
    if divisor <= 100:
        warnings.warn(
            f"rank={divisor} compresses nothing: it is a percentage that divides the full rank, so "
            "400 keeps a quarter.",
            stacklevel=3,
        )
    hand_over = HandOver(
        begin_step=given("begin_compression_step"),
        end_step=given.end("end_compression_step"),
        frequency=given("compression_frequency"),
        decrement=given("alpha_decrement_value"),
        refit=False,
    )
    return LowRank(min(100 / divisor, 1.0), hand_over=hand_over)


def _clustered(given: _Reader) -> Clustered:
    sparsity = given("pruning_fraction") if "pruning_fraction" in given.given else 0.0
    if given("compression_option") == 8:
        sparsity = max(sparsity, given("target_sparsity"))
    return Clustered(given("rank"), sparsity, given("block_size"))


def _input_output(given: _Reader) -> InputOutput:
    sides: dict[str, Any] = {}
    for side in ("input", "output"):
        if given(f"compress_{side}"):
            block, factor = given(f"{side}_block_size"), given(f"{side}_compression_factor")
            if block % whole_number(f"{side}_compression_factor", factor):
                raise ValueError(
                    f"{side}_compression_factor={factor} must divide {side}_block_size={block}; "
                    f"use for example {side}_block_size={8 * factor}."
                )
            sides |= {f"{side}_block": block, f"{side}_factor": factor}
    return InputOutput(**sides)


_OPTIONS: dict[int, Callable[[_Reader], Structure]] = {
    0: lambda given: Dense(),
    1: _low_rank,
    4: _clustered,
    8: _clustered,
    9: _input_output,
    10: lambda given: BlockDiagonal(given("block_compression_factor"), given("block_method")),
    12: lambda given: MixedBlock(given("compression_factor"), given("num_bases")),
}


def _typed(key: str, value: Any) -> Any:
    """`value` as the type of its default. Text is read; nothing is rounded."""
    kind = type(DEFAULTS[key])
    if isinstance(value, str) and kind is not str:
        readers: dict[type, Any] = {bool: lambda text: _TRUTH[text.lower()], list: lambda t: [t]}
        with contextlib.suppress(KeyError, ValueError):
            value = readers.get(kind, float)(value)
    number = isinstance(value, numbers.Real) and -(2**63) < value < 2**63  # type: ignore[operator]
    if kind is list and isinstance(value, list | tuple) and all(isinstance(v, str) for v in value):
        return [entry for entry in value if entry]
    if (kind is str and isinstance(value, str)) or (
        kind in (bool, int, float) and number and kind(value) == value
    ):
        return kind(value)
    raise ValueError(f"{key} must be of the type {kind.__name__}, got {value!r}.")


_TRUTH = {"true": True, "false": False, "1": True, "0": False}
_SETTING = re.compile(
    r"\s*+(\w++)\s*+=\s*+(?:\[(.*?)\]|([^,\[]*+))\s*+(?:,(?=\s*+(?:\w++\s*+=|$))|$)", re.S
)


def _parse(text: str) -> dict[str, Any]:
    within_limit("The characters of the hparams", len(text), 1_000_000, "shorten them")
    settings: dict[str, Any] = {}
    position, text = 0, text.strip()
    while position < len(text):
        found = _SETTING.match(text, position)
        if not found or found[1] in settings:
            cause = f"{found[1]} is set twice" if found else "write 'name=value,name=[a,b]'"
            raise ValueError(f"Cannot read the hparams from {text[position:][:60]!r}; {cause}.")
        name, listed, single = found.groups()
        if listed is None:
            settings[name] = single.strip().strip("'\"")
        else:
            settings[name] = [item.strip(" '\"") for item in listed.split(",") if listed]
        position = found.end()
    return settings
