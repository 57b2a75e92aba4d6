"""Writes a trial's curves for TensorBoard."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

Point = Mapping[str, Any]


@contextlib.contextmanager
def board(folder: Path, history: Sequence[Point]) -> Iterator[Callable[[Point], None]]:
    """Yields a function that adds a point. It starts anew from `history`, so no step is twice."""
    for file in folder.glob("events.out.tfevents.*"):
        file.unlink()
    writer = tf.summary.create_file_writer(str(folder))

    def add(point: Point) -> None:
        summary = tf.compat.v1.Summary()  # tf.summary.scalar needs the package tensorboard.
        for tag, value in point.items():
            if tag != "step" and value is not None:
                summary.value.add(tag=tag, simple_value=value)
        with writer.as_default():
            tf.summary.experimental.write_raw_pb(summary.SerializeToString(), point["step"])
        writer.flush()

    try:
        for point in history:
            add(point)
        yield add
    finally:
        with contextlib.suppress(tf.errors.OpError):  # It must not hide the error that led here.
            writer.close()
