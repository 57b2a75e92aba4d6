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
from tensorflow.python.checkpoint.checkpoint import _NameBasedRestoreCoordinator as ByName
from tensorflow.python.ops import gen_io_ops, io_ops
from tensorflow.python.training.py_checkpoint_reader import NewCheckpointReader

from compressproj.compat import tracing

_stock_restore = gen_io_ops.restore_v2
_HELD = (tf.int64, tf.uint32)


@functools.cache
def accept_int32() -> None:
    io_ops.restore_v2 = gen_io_ops.restore_v2 = _restore
    wrap_for_sessions(tf.compat.v1.train.Saver, "restore")
    stock = ByName.globally_named_object_attributes

    def saveables(self: ByName, trackable: object) -> Iterator[Any]:
        """A restore by name asks the op for the dtype that it has noted for the file."""
        for saveable in stock(self, trackable):
            for spec in saveable.specs if self.dtype_map else ():
                if _converts(self.dtype_map.get(spec.name), spec.dtype):
                    self.dtype_map[spec.name] = spec.dtype
            yield saveable

    ByName.globally_named_object_attributes = saveables


def wrap_for_sessions(owner: type, name: str) -> None:
    """Wraps a method that restores a checkpoint in the session that is its first argument."""
    stock: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(stock)
    def restore(self: object, sess: Any, *arguments: Any, **named: Any) -> Any:
        return stock(self, sess and _Feeding(sess), *arguments, **named)

    setattr(owner, name, restore)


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
    """Those of a restoring op, or none if it can read them itself."""
    names, slices = map(tf.get_static_value, op.inputs[1:])
    dtypes = [output.dtype for output in op.outputs]
    if _as_stored(prefix, names, dtypes) == dtypes:
        return {}
    with tracing.eagerly():
        values = [value.numpy() for value in _restore(prefix, names, slices, dtypes)]
    return dict(zip(op.outputs, values, strict=True))


def _restore(
    prefix: Any,
    tensor_names: Any,
    shape_and_slices: Any,
    dtypes: Sequence[tf.DType],
    name: str | None = None,
) -> list[tf.Tensor]:
    stored = _as_stored(prefix, tensor_names, dtypes)
    values = _stock_restore(prefix, tensor_names, shape_and_slices, stored, name)
    each = zip(values, stored, dtypes, strict=True)
    return [value if read == wanted else tf.cast(value, wanted) for value, read, wanted in each]


def _as_stored(prefix: Any, names: Any, dtypes: Sequence[tf.DType]) -> list[tf.DType]:
    """`dtypes`, with the checkpoint's own for whole numbers, where those are known."""
    prefix, names = map(tf.get_static_value, (prefix, names))
    if set(_HELD).isdisjoint(dtypes) or prefix is None or names is None:
        return list(dtypes)
    try:
        found = NewCheckpointReader(prefix).get_variable_to_dtype_map()
    except (tf.errors.OpError, TypeError):  # The op says what is wrong, if it fails too.
        return list(dtypes)
    pairs = zip((found.get(tf.compat.as_str(name)) for name in names), dtypes, strict=True)
    return [stored if _converts(stored, wanted) else wanted for stored, wanted in pairs]


def _converts(stored: tf.DType | None, wanted: tf.DType) -> bool:
    return wanted in _HELD and stored in (tf.int32, *_HELD)
