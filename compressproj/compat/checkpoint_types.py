"""Lets TensorFlow restore the checkpoints of releases that kept masks and counters in int32.

Those variables are now int64, with the same names, shapes and values. Indices are uint32 outside a
distribution strategy, so their checkpoints differ among themselves too. TensorFlow refuses to read
a tensor in another dtype than it was saved in, and has no hook for that. So its ways to restore are
wrapped: the op, which is given its file in eager mode; the eager restore by name; and
`Saver.restore`, whose graph is older than the file. Only a call that would have failed changes.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from compressproj.compat import patching, tracing

_HELD = (tf.int64, tf.uint32)


@functools.cache
def accept_int32() -> None:
    by_name = patching.find("tensorflow.python.checkpoint.checkpoint:_NameBasedRestoreCoordinator")
    patching.wrap(by_name, "globally_named_object_attributes", _saveables)
    patching.wrap(patching.find("tensorflow.python.ops.gen_io_ops"), "restore_v2", _restore)
    patching.wrap(patching.find("tensorflow.python.ops.io_ops"), "restore_v2", _restore)
    patching.wrap(tf.compat.v1.train.Saver, "restore", restore_in_session)


def restore_in_session(
    stock: Callable[..., Any], self: object, sess: Any, *arguments: Any, **named: Any
) -> Any:
    """Replaces a method that restores a checkpoint in the session that is its first argument."""
    return stock(self, sess and _Feeding(sess), *arguments, **named)


def _saveables(stock: Callable[..., Iterator[Any]], self: Any, trackable: object) -> Iterator[Any]:
    """A restore by name asks the op for the dtype that it has noted for the file."""
    for saveable in stock(self, trackable):
        for spec in saveable.specs if self.dtype_map else ():
            if _converts(self.dtype_map.get(spec.name), spec.dtype):
                self.dtype_map[spec.name] = spec.dtype
        yield saveable


class _Feeding:
    """A session that reads such a checkpoint itself, and feeds it in place of the op's outputs."""

    def __init__(self, session: tf.compat.v1.Session) -> None:
        self._session = session

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def run(self, fetches: Any, feed_dict: Mapping[Any, Any] | None = None, **named: Any) -> Any:
        feeds = dict(feed_dict or {})
        for fed, prefix in list(feeds.items()):
            for op in self.graph.as_graph_element(fed).consumers():
                feeds |= _outputs(op, prefix) if op.type == "RestoreV2" else {}
        return self._session.run(fetches, feeds, **named)


def _outputs(op: tf.Operation, prefix: str) -> dict[tf.Tensor, Any]:
    """The values to feed for the outputs of a restoring op; none if it can read them itself."""
    names, slices = map(tf.get_static_value, op.inputs[1:])
    dtypes = [output.dtype for output in op.outputs]
    if _as_stored(prefix, names, dtypes) == dtypes:
        return {}
    restore = patching.find("tensorflow.python.ops.io_ops").restore_v2  # as it is wrapped here
    with tracing.eagerly():
        values = [value.numpy() for value in restore(prefix, names, slices, dtypes)]
    return dict(zip(op.outputs, values, strict=True))


def _restore(
    stock: Callable[..., list[tf.Tensor]],
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[tf.DType],
    name: str | None = None,
) -> list[tf.Tensor]:
    stored = _as_stored(prefix, tensor_names, dtypes)
    values = stock(prefix, tensor_names, shape_and_slices, stored, name)
    each = zip(values, stored, dtypes, strict=True)
    return [value if read == wanted else tf.cast(value, wanted) for value, read, wanted in each]


def _as_stored(prefix: Any, names: Any, dtypes: Sequence[tf.DType]) -> list[tf.DType]:
    """`dtypes`, with the checkpoint's own for whole numbers, where those are known."""
    prefix, names = map(tf.get_static_value, (prefix, names))
    if set(_HELD).isdisjoint(dtypes) or prefix is None or names is None:
        return list(dtypes)
    reader = patching.find("tensorflow.python.training.py_checkpoint_reader:NewCheckpointReader")
    try:
        found = reader(prefix).get_variable_to_dtype_map()
    except (tf.errors.OpError, TypeError):  # The op says what is wrong, if it fails too.
        return list(dtypes)
    pairs = zip((found.get(tf.compat.as_str(name)) for name in names), dtypes, strict=True)
    return [stored if _converts(stored, wanted) else wanted for stored, wanted in pairs]


def _converts(stored: tf.DType | None, wanted: tf.DType) -> bool:
    return wanted in _HELD and stored in (tf.int32, *_HELD)
