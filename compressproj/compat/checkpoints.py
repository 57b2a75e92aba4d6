"""Reads the variables of a TensorFlow or Lingvo checkpoint by name."""

import collections
import os
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import text_format

from compressproj.compat import patching
from compressproj.core.aliases import plainly_named

MASK_FORMAT = 1  # A Lingvo layer keeps [format, block height, block width, groups] beside a mask.
_GRAPH, _VALUE = "_CHECKPOINTABLE_OBJECT_GRAPH", "/.ATTRIBUTES/VARIABLE_VALUE"


def spelling(key: str) -> str:
    """A Lingvo layer's name for an entry of a structure's `theta`."""
    if key in ("b_matrix", "c_matrix", "d_matrix", "c_mask"):
        return f"{key}_tfvar"
    return {"step": "pruning_step", "values": "kept_values"}.get(key, key)


def prefix_of(path: str | os.PathLike[str]) -> str | None:
    """The prefix of a checkpoint, given itself, its `.index` file, or a folder for its latest."""
    path = Path(path)
    if (path / "checkpoint").is_file():
        return _latest(path)
    if (path / "variables" / "variables.index").is_file():
        return str(path / "variables" / "variables")
    prefix = str(path).removesuffix(".index")
    return prefix if Path(f"{prefix}.index").is_file() else None


def read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """An object-based checkpoint is read by its variables' own names, where those are distinct."""
    if (prefix := prefix_of(path)) is None:
        raise ValueError(f"{path} is not a checkpoint; give its folder, prefix or .index file.")
    messages = patching.find("tensorflow.core.protobuf.trackable_object_graph_pb2")
    try:
        with plainly_named(Path(prefix)) as alias:
            return _variables(tf.train.load_checkpoint(str(alias)), messages.TrackableObjectGraph)
    except (tf.errors.OpError, RuntimeError, IndexError):
        raise ValueError(
            f"The checkpoint {prefix} is incomplete or corrupt; copy it again."
        ) from None


def _latest(folder: Path) -> str | None:
    """`tf.train.latest_checkpoint` would take the path for a glob, and miss a folder that moved."""
    state = patching.find("tensorflow.python.training.checkpoint_state_pb2:CheckpointState")()
    try:
        text_format.Merge((folder / "checkpoint").read_bytes(), state)
    except (text_format.ParseError, UnicodeDecodeError):
        return None
    recorded = Path(state.model_checkpoint_path)
    places = folder / recorded, folder / recorded.name
    return next((str(p) for p in places if p.is_file() or Path(f"{p}.index").is_file()), None)


def _variables(reader: Any, graph_type: Any) -> dict[str, np.ndarray]:
    keys = sorted(reader.get_variable_to_shape_map())
    names = {key: key.removesuffix(_VALUE) for key in keys if key != _GRAPH}
    if _GRAPH in keys:
        nodes = graph_type.FromString(reader.get_tensor(_GRAPH)).nodes
        own = {a.checkpoint_key: a.full_name for n in nodes for a in n.attributes if a.full_name}
        uses = collections.Counter(own.values())
        # Lingvo's variables keep their names even if those of two optimizers' slots are the same.
        lingvo = {k: name for k, name in own.items() if uses[name] == 1 and "/var/" in f"{name}/"}
        names |= own if len(uses) == len(own) else lingvo
    return {name: np.asarray(reader.get_tensor(key)) for key, name in names.items()}
