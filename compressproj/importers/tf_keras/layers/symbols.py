"""The functions of TensorFlow that a saved model may name.

They compute tensors from tensors. None reads or writes a file, prints, or changes the process, and
their arguments are plain data, so a file cannot run code through them.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from compressproj.compat import keras2

_WHOLE_MODULES = {
    *("__operators__", "bitwise", "dtypes", "image", "linalg", "losses", "math", "math.special"),
    *("nn", "nn.experimental", "quantization", "ragged", "sets", "signal", "sparse", "strings"),
}
_OF_OTHER_MODULES = {
    "": """
        approx_top_k arg_max arg_min argsort batch_gather batch_to_space batch_to_space_nd bitcast
        boolean_mask broadcast_dynamic_shape broadcast_to cast clip_by_global_norm clip_by_norm
        clip_by_value concat convert_to_tensor div dynamic_partition dynamic_stitch edit_distance
        einsum ensure_shape expand_dims extract_volume_patches eye fill floor_div gather gather_nd
        histogram_fixed_width histogram_fixed_width_bins identity identity_n linspace meshgrid norm
        one_hot ones ones_like pad range rank realdiv repeat reshape reverse reverse_sequence roll
        scatter_nd searchsorted sequence_mask shape shape_n size slice sort space_to_batch
        space_to_batch_nd split squeeze stack stop_gradient strided_slice string_split substr
        tensor_scatter_nd_add tensor_scatter_nd_max tensor_scatter_nd_min tensor_scatter_nd_sub
        tensor_scatter_nd_update tensordot tile to_double to_float to_int32 to_int64 transpose
        truncatediv truncatemod unique unique_with_counts unravel_index unstack where zeros
        zeros_like
    """,
    "debugging": "assert_all_finite check_numerics",
    "io": "decode_base64 decode_raw encode_base64",
    "random": """
        categorical gamma normal poisson shuffle truncated_normal uniform stateless_binomial
        stateless_categorical stateless_gamma stateless_normal stateless_poisson
        stateless_truncated_normal stateless_uniform
    """,
}
# A file may also name these members of ragged and sparse tensors, and these ragged constructors.
_MEMBERS = """
    bounding_shape dense_shape flat_values indices merge_dims nested_row_lengths nested_row_splits
    nested_value_rowids nrows row_lengths row_limits row_splits row_starts to_sparse to_tensor
    value_rowids values with_flat_values with_row_splits_dtype with_values
"""
_CONSTRUCTORS = """
    from_nested_row_lengths from_nested_row_splits from_nested_value_rowids from_row_lengths
    from_row_limits from_row_splits from_row_starts from_sparse from_tensor from_uniform_row_length
    from_value_rowids
"""


def function_of(symbol: str) -> Callable[..., Any]:
    """Returns the function of that name in `tf`. "member.values" reads its argument's `values`."""
    if (function := _allowed(symbol)) is None:
        raise ValueError(f"tf.{symbol} is not among the ops that only compute on tensors")
    return function


def symbol_of(function: object) -> str | None:
    """Returns the symbol for which `function_of` gives `function`, if there is one."""
    symbol = keras2.symbol_name(function) if inspect.isfunction(function) else None
    return symbol if symbol and _allowed(symbol) else None


def _allowed(symbol: str) -> Callable[..., Any] | None:
    module, _, name = symbol.removeprefix("compat.v1.").rpartition(".")
    if module == "member" and name in _MEMBERS.split():
        return functools.partial(_member, name)
    if module == "RaggedTensor" and name in _CONSTRUCTORS.split():
        return getattr(tf.RaggedTensor, name)
    if module not in _WHOLE_MODULES and name not in _OF_OTHER_MODULES.get(module, "").split():
        return None
    found = keras2.symbol_named(symbol)
    # Only a function's first name counts: `nn` also has second names for ops that read files.
    return found if inspect.isfunction(found) and keras2.symbol_name(found) == symbol else None


def _member(name: str, x: object, /, *positional: Any, **named: Any) -> Any:
    """Reads a property of `x`, or calls a method."""
    member = getattr(x, name)
    return member(*positional, **named) if callable(member) else member
