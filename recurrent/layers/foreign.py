"""The weights of recurrent layers as other systems hold them."""

import re
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from compressproj.core.checks import one_of
from compressproj.core.theta import Arrays

# The order of the gates along the last axis, in Keras' letters.
_ORDERS = {
    "LSTM": {
        "keras": "ifgo",
        "pytorch": "ifgo",
        "lingvo": "gifo",
        "quagga": "gifo",
        "caffe2": "ifog",
    },
    "coupled LSTM": {"keras": "fgo", "lingvo": "gfo"},
    "GRU": {"keras": "zrh", "pytorch": "rzh"},
    "Elman": {"keras": "h", "pytorch": "h"},
}
_NAMES = {
    "keras": ("kernel", "recurrent_kernel", "bias", "projection"),
    "pytorch": ("weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "weight_hr_l0"),
    "lingvo": ("kernel", "recurrent_kernel", "b", "w_proj"),  # The first two are joined as "wm".
    "quagga": ("W", "R", "b", None),
    "caffe2": ("i2h_w", "gates_t_w", "i2h_b", None),
}
_SECOND_BIAS = {"pytorch": "bias_hh_l0", "caffe2": "gates_t_b"}  # Both systems transpose too.
# PyTorch's cells have no suffix, its layers number theirs, and a state dict puts a path before it.
_PYTORCH_NAME = re.compile(r"(.*\.)?((?:weight|bias)_(?:ih|hh|hr))(_l\d+(?:_reverse)?)?")


def export(cell: str, system: str, ours: Arrays) -> Arrays:
    """The weights `ours`, which go by Keras' names, as `system` holds them."""
    order, theirs = _order(cell, system), {}
    for own, name in zip(_NAMES["keras"], _NAMES[system], strict=True):
        if own not in ours:
            continue
        if name is None:
            raise ValueError(f"{system} has no {cell} with a projection; use pytorch or lingvo.")
        value = ours[own] if own == "projection" else _reorder(ours[own], _order(cell), order)
        if system in _SECOND_BIAS and own == "bias":
            value, theirs[_SECOND_BIAS[system]] = value if value.ndim == 2 else (value, 0 * value)
        theirs[name] = np.ascontiguousarray(value.T if system in _SECOND_BIAS else value)
    if system == "lingvo":
        theirs["wm"] = np.concatenate([theirs.pop("kernel"), theirs.pop("recurrent_kernel")])
    return theirs


def read(cell: str, system: str, given: Mapping[str, ArrayLike], like: Arrays) -> Arrays:
    """The inverse of `export`, for a layer whose weights have the names and shapes of `like`."""
    theirs = {name: np.asarray(value) for name, value in given.items()}
    if system == "pytorch":
        theirs = _as_first_layer(theirs)
    expected = {name: value.shape for name, value in export(cell, system, like).items()}
    found = {name: value.shape for name, value in theirs.items()}
    if found != expected:
        raise ValueError(f"In {system}'s form this layer's weights are {expected}, got {found}.")
    if system == "lingvo":
        theirs["kernel"], theirs["recurrent_kernel"] = np.split(theirs["wm"], [len(like["kernel"])])
    ours = {}
    for own, name in zip(_NAMES["keras"], _NAMES[system], strict=True):
        if own in like and name:
            value = theirs[name].T if system in _SECOND_BIAS else theirs[name]
            if system in _SECOND_BIAS and own == "bias":
                both = np.stack([value, theirs[_SECOND_BIAS[system]]])
                value = both if like[own].ndim == 2 else both.sum(0)
            gates = own != "projection"
            ours[own] = in_keras_order(cell, system, value) if gates else value
    return ours


def in_keras_order(cell: str, system: str, gates: np.ndarray) -> np.ndarray:
    """Reorders the last axis of `gates`, which is in the order of `system`."""
    return _reorder(gates, _order(cell, system), _order(cell))


def _as_first_layer(theirs: Arrays) -> Arrays:
    """Renames the weights if they are those of one of PyTorch's cells, layers or directions."""
    matches = list(filter(None, map(_PYTORCH_NAME.fullmatch, theirs)))
    if len(matches) < len(theirs) or len({match.group(1, 3) for match in matches}) > 1:
        return theirs
    return {f"{match[2]}_l0": theirs[match[0]] for match in matches}


def _order(cell: str, system: str = "keras") -> str:
    return _ORDERS[cell][one_of(f"system for a {cell}", system, _ORDERS[cell])]


def _reorder(value: np.ndarray, given: str, wanted: str) -> np.ndarray:
    gates = dict(zip(given, np.split(value, len(given), -1), strict=True))
    return np.concatenate([gates[letter] for letter in wanted], -1)
