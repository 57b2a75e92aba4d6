"""Writes scalars for TensorBoard. `tf.summary.scalar` would need that package installed."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping

import tensorflow as tf

Add = Callable[[int, Mapping[str, float | None]], None]


@contextlib.contextmanager
def writing(folder: str | os.PathLike[str]) -> Iterator[Add]:
    """Yields a function that adds a step's values, by name, to a new event file."""
    with _as_os_error(folder):
        # As bytes, since a folder's name need not be UTF-8.
        writer = tf.summary.create_file_writer(tf.constant(os.fsencode(folder)))

    def add(step: int, values: Mapping[str, float | None]) -> None:
        summary = tf.compat.v1.Summary()
        for name, value in values.items():
            if value is not None:
                summary.value.add(tag=name, simple_value=value)
        with _as_os_error(folder), writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), step)
            writer.flush()

    try:
        yield add
    finally:
        with contextlib.suppress(tf.errors.OpError):  # All was flushed, or has raised before.
            writer.close()


@contextlib.contextmanager
def _as_os_error(folder: str | os.PathLike[str]) -> Iterator[None]:
    try:
        yield
    except tf.errors.OpError as error:
        cause = error.message.rpartition("}}")[2].partition("[Op:")[0].strip()
        raise OSError(
            f"Cannot write events to {folder} ({cause}); check that the disk has room, and that "
            "the folder is writable."
        ) from None
