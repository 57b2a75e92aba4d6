"""One compact file: Keras' own format, written atomically and checked when it is read."""

import contextlib
import copy
import json
import os
import re
import shutil
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import keras
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import formats, tracking
from compressproj.converting import compressing
from compressproj.core import files, plugins
from compressproj.core.checks import one_of, within_limit
from compressproj.export import raw_readers
from compressproj.layers import StructuredLayer, initial, stored_weights
from compressproj.models import copying, signatures, tree
from compressproj.models.graph import Graph
from compressproj.models.recording import CallError
from compressproj.training import shortfalls

FORMAT = 1
MAX_BYTES, MAX_CONFIG_BYTES = 64_000_000_000, 250_000_000  # Both count unpacked bytes.
_STAMP = "compressproj.json"
# Until its version 3.6, Keras wrote names for two initializers that it no longer reads.
_OLD_NAME = re.compile(
    rb'("module": "keras\.initializers", "class_name": "(?:Orthogonal|Identity))Initializer"'
)


def save(model: Layer, path: str | os.PathLike[str], *, quantize: str | None = None) -> None:
    """Saves a model as one compact `.keras` file, which `cp.load` reads.

    The file holds the architecture and the weights, without pruned weights and without the
    optimizer. A file that was at `path` stays whole until the new one is complete. A warning names
    any schedules that have not finished.

    Args:
        model: A built Keras 3 model or layer, frozen or not.
        path: The file to write, whose name must end in `.keras`.
        quantize: `"int8"` stores each weight of a matrix in one byte. The matrices then load as
            rounded floats, and Keras' own layers load as their compressproj counterparts. A matrix
            that reads raw inputs of unlike sizes stays in floats.

    Raises:
        ValueError: If `model` is not a built Keras 3 model, `path` is a folder or does not end in
            `.keras`, or `quantize` is unknown or meets weights that are not finite.

    Examples:
        >>> model = keras.Sequential([keras.Input((16,)), cp.ProjectionLayer(4, cp.Pruned(0.5))])
        >>> cp.save(model, "model.keras")
        >>> x = np.ones((2, 16), "float32")
        >>> np.allclose(cp.load("model.keras")(x), model(x), atol=1e-5)
        True
    """
    tree.check_model(model)
    if Path(path).suffix != ".keras" or Path(path).is_dir():
        raise ValueError(f"Cannot save to {str(path)!r}; give a file name that ends in .keras.")
    shortfalls.warn_if_unfinished(model, "Saving a model before its schedules have finished.")
    if quantize is not None:
        one_of("quantize", quantize, ["int8"])
        model = compressing.with_stand_ins(model)
    if any(isinstance(layer, keras.Model) and layer.compiled for _, layer in tree.walk(model)):
        model = copying.replaced(model, {})
    spared = _left_in_floats(model) if quantize else None
    with files.replacing(path) as draft, stored_weights.in_int8(spared):
        keras.saving.save_model(model, draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(_STAMP, json.dumps({"format": FORMAT}))


def _left_in_floats(model: Layer) -> list[str]:
    """The matrices that int8 would ruin. A warning names them, and those of foreign layers."""
    lines = [
        f"{path}/{name} will be saved in floats, since no layer of compressproj stands in for "
        "the layer that holds it."
        for path, layer in tree.walk(model)
        for name, held in tree.matrices(layer).items()
        if not isinstance(held.source, StructuredLayer)
    ]
    spared = []
    for specs in signatures.guessed_specs(model)[:1]:
        with contextlib.suppress(CallError):
            for path, layer, name, _ in raw_readers.fragile(Graph.of(model, specs)):
                spared.append(f"{layer.name}/{name}")
                lines += [f"{path}/{name} will be saved in floats, since {raw_readers.REASON}."]
    if lines:
        warnings.warn("\n".join(lines), stacklevel=3)
    return spared


def load(
    path: str | os.PathLike[str],
    custom_objects: Mapping[str, Any] | None = None,
    *,
    safe_mode: bool = True,
) -> Layer:
    """Loads a model from a file that `cp.save` or Keras' `model.save` wrote.

    Args:
        path: The `.keras` file.
        custom_objects: A dict from names to any classes and functions of your own that the model
            uses, unless they are registered with Keras.
        safe_mode: Whether to refuse to run code from the file. A `Lambda` layer's function is code,
            and needs `safe_mode=False`. Use that only for a file that you trust.

    Returns:
        The model, uncompiled.

    Raises:
        ValueError: If the file is missing, damaged, too large, of a newer format or not a Keras 3
            model, names a class or function that is unknown, or holds code in safe mode.

    Examples:
        >>> layer = cp.ProjectionLayer(4, cp.LowRank(2), name="head")
        >>> cp.save(keras.Sequential([keras.Input((8,)), layer]), "model.keras")
        >>> cp.load("model.keras").get_layer("head").structure
        LowRank(2)
    """
    file = Path(path)
    _check_archive(file)
    plugins.load()  # Plugins register their layers with Keras.
    try:
        with _with_current_names(file) as stream, initial.skipped():
            return formats.load_model(stream, custom_objects, safe_mode)
    except (MemoryError, tf.errors.ResourceExhaustedError):
        raise ValueError(
            f"{file} declares more weights than fit in memory; use a larger machine."
        ) from None
    except (ValueError, TypeError, LookupError, OSError, AttributeError, RecursionError) as error:
        raise ValueError(f"Cannot load {file}: {_cause(error)}") from error


def load_compiled(path: str | os.PathLike[str]) -> Layer:
    """`load`, with the loss and the metrics of a model that was saved compiled."""
    model = load(path)
    with _opened(Path(path)) as archive:
        options = json.loads(archive.read("config.json")).get("compile_config")
    try:
        if options:
            options |= {"optimizer": None, "jit_compile": False}
            model.compile(**keras.saving.deserialize_keras_object(options))
    except (ValueError, TypeError) as error:
        raise ValueError(f"Cannot load the loss or metrics of {path}: {_cause(error)}") from error
    return model


@contextlib.contextmanager
def _with_current_names(file: Path) -> Iterator[IO[bytes]]:
    """The file, or a temporary copy if its config has a name that Keras has since changed."""
    with zipfile.ZipFile(file) as old:
        config, changes = _OLD_NAME.subn(rb'\1"', old.read("config.json"))
        with tempfile.TemporaryFile() if changes else file.open("rb") as stream:
            if changes:
                _copy_with_config(old, stream, config)
            yield stream


def _copy_with_config(old: zipfile.ZipFile, stream: IO[bytes], config: bytes) -> None:
    with zipfile.ZipFile(stream, "w") as new:
        new.writestr("config.json", config)
        for member in (each for each in old.infolist() if each.filename != "config.json"):
            with old.open(member) as source, new.open(copy.copy(member), "w") as target:
                shutil.copyfileobj(source, target)


def _check_archive(file: Path) -> None:
    if not file.is_file():
        raise ValueError(f"{file} is not a file; give a .keras file from cp.save or model.save.")
    with file.open("rb") as stream:
        start = stream.read(4)
    if start == b"\x89HDF":
        raise ValueError(
            f"{file} is HDF5. Read a model of Keras 2 with cp.from_tfmot(tf_keras.models."
            "load_model(path)), one of Keras 3 with keras.models.load_model(path), and weights "
            "alone with model.load_weights(path)."
        )
    foreign = f"{file} is not a Keras 3 model; give a .keras file from cp.save or model.save."
    if not start.startswith(b"PK"):
        raise ValueError(foreign if file.stat().st_size else f"{file} is empty; save it again.")
    with _opened(file) as archive:
        sizes = [(member.filename, member.file_size) for member in archive.infolist()]
    remedy, names = "save a smaller model, or its parts apart", {name for name, _ in sizes}
    within_limit(f"The unpacked bytes of {file}", sum(size for _, size in sizes), MAX_BYTES, remedy)
    described = sum(size for name, size in sizes if name.endswith(".json"))
    within_limit(
        f"The bytes that describe the model in {file}", described, MAX_CONFIG_BYTES, remedy
    )
    with _opened(file) as archive:
        if archive.testzip():
            raise zipfile.BadZipFile
        found = json.loads(archive.read(_STAMP))["format"] if _STAMP in names else FORMAT
        metadata = json.loads(archive.read("metadata.json")) if "metadata.json" in names else {}
        written_by = str(dict(metadata).get("keras_version"))
    if not {"config.json", "model.weights.h5"} <= names:
        raise ValueError(foreign)
    if written_by.startswith("2."):
        raise ValueError(
            f"{file} is of Keras 2; read it with cp.from_tfmot(tf_keras.models.load_model(path))."
        )
    if found != FORMAT:
        raise ValueError(f"{file} has the newer format {found!r}; upgrade compressproj to load it.")


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[zipfile.ZipFile]:
    """The archive. Any error while it is open is reported as damage to the file."""
    faults = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
    try:
        with zipfile.ZipFile(file) as archive:
            yield archive
    except (*faults, ValueError, LookupError, TypeError):
        raise ValueError(f"{file} is truncated or corrupt; copy or save it again.") from None


def _cause(error: BaseException) -> str:
    """Keras wraps an error in one for each enclosing layer, each with that layer's whole config."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = " ".join(str(error).split()).partition("Full object config")[0]
    if tracking.is_unknown_name(error):
        name = text.partition(". ")[0]
        return f"{name}; import the code that defines it, or pass it in custom_objects."
    return text.partition("List of objects")[0][:600]
