"""One compact file: Keras' own format, written atomically and checked when it is read."""

import json
import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras

from compressproj import files, plugins
from compressproj.layers import initial
from compressproj.models import copying, tree
from compressproj.models.internals import Layer
from compressproj.pruning import updates

FORMAT = 1
_STAMP = "compressproj.json"


def save(model: Layer, path: str | os.PathLike[str]) -> None:
    """Writes the architecture and the weights kept, without the optimizer.

    A file that was at `path` stays whole until the new one is.
    """
    tree.check_model(model)
    if Path(path).suffix != ".keras" or Path(path).is_dir():
        raise ValueError(f"Cannot save to {str(path)!r}; give a file name that ends in .keras.")
    updates.warn_if_unfinished(model, "Saving a model before its schedules have finished.")
    if any(getattr(layer, "compiled", False) for _, layer in tree.walk(model)):
        model = copying.replaced(model, {})
    with files.replacing(path) as draft:
        keras.saving.save_model(model, draft)
        with zipfile.ZipFile(draft, "a") as archive:
            archive.writestr(_STAMP, json.dumps({"format": FORMAT}))


def load(path: str | os.PathLike[str], custom_objects: Mapping[str, Any] | None = None) -> Any:
    """Reads a file of `save` or of Keras' `model.save`, uncompiled. No code in it is run."""
    file = Path(path)
    _check_archive(file)
    plugins.load()  # They register their layers with Keras.
    try:
        with file.open("rb") as stream, initial.skipped():
            return _read(stream, custom_objects)
    except (ValueError, TypeError, LookupError, OSError, AttributeError) as error:
        raise ValueError(f"Cannot load {file}: {_cause(error)}") from error


def _read(stream: Any, custom_objects: Mapping[str, Any] | None) -> Any:
    # The public load_model insists on a file name's suffix, and unpacks large files beside them.
    from keras.src.saving import saving_lib

    return saving_lib.load_model(stream, custom_objects, compile=False, safe_mode=True)


def _check_archive(file: Path) -> None:
    if not file.is_file():
        raise ValueError(f"{file} is not a file; give a .keras file from cp.save or model.save.")
    with file.open("rb") as stream:
        is_zip = stream.read(2) == b"PK"
    foreign = f"{file} is not a Keras 3 model; give a .keras file from cp.save or model.save."
    if not is_zip:
        raise ValueError(foreign if file.stat().st_size else f"{file} is empty; save it again.")
    try:
        with zipfile.ZipFile(file) as archive:
            names, damaged = set(archive.namelist()), archive.testzip()
            found = json.loads(archive.read(_STAMP))["format"] if _STAMP in names else FORMAT
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        OSError,
        ValueError,
        LookupError,
        TypeError,
        RuntimeError,
    ):
        damaged = True  # type: ignore[assignment]
    if damaged:
        raise ValueError(f"{file} is truncated or corrupt; copy or save it again.")
    if not {"config.json", "model.weights.h5"} <= names:
        raise ValueError(foreign)
    if found != FORMAT:
        raise ValueError(f"{file} has the newer format {found!r}; upgrade compressproj to load it.")


def _cause(error: BaseException) -> str:
    """Keras wraps an error in one for each enclosing layer, each with that layer's whole config."""
    while inner := error.__cause__ or error.__context__:
        error = inner
    text = " ".join(str(error).split()).partition("Full object config")[0]
    if "Could not locate" in text:
        name = text.partition(". ")[0]
        return f"{name}; import the code that defines it, or pass it in custom_objects."
    return text.partition("List of objects")[0][:600]
