"""Reports on what is on disk: a run, a model, an export or a checkpoint."""

import json
import warnings
import zipfile
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from compressproj.compat import checkpoints
from compressproj.core import files
from compressproj.core.aliases import plainly_named
from compressproj.core.nests import Nest
from compressproj.export import saving
from compressproj.importers.onnx.importing import from_onnx
from compressproj.importers.tf_keras.tfmot import from_tfmot
from compressproj.models import signatures
from compressproj.reporting import interpreters, inventory, measuring, timing
from compressproj.reporting.report import Report
from compressproj.reporting.rows import Row


def report_on(
    source: Path,
    baseline: Path | None = None,
    sample: Path | None = None,
    read_onnx: Callable[[Path], keras.Model] = from_onnx,
) -> Report:
    kind = _kind(source)
    if baseline and (other := _kind(baseline)) != kind:
        raise ValueError(
            f"The baseline must be of the same kind: {source} is a {kind}, {baseline} a {other}."
        )
    if (kind == "run" and baseline) or (kind in ("run", "checkpoint") and sample):
        raise ValueError(f"A {kind} takes no {'--sample' if sample else '--baseline'}; remove it.")
    if kind == "run":
        return Report.read(source)
    if kind == "checkpoint":
        return measuring.report(source, baseline)
    paths = ({"baseline": baseline} if baseline else {}) | {"model": source}
    arrays = _read_sample(sample) if sample else None
    if kind != "model":
        return _exports(paths, arrays)
    return _models({k: read_onnx(p) if is_onnx(p) else load(p) for k, p in paths.items()}, arrays)


def is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def sample_for(model: keras.Model, path: Path) -> Nest:
    """The arrays of a .npy or .npz file, as the model takes them."""
    arrays = _read_sample(path)
    return _inputs(
        signatures.input_specs(model, next(iter(arrays.values()), None)), _names(model), arrays
    )


def _names(model: keras.Model) -> list[str]:
    return [x.name for x in tf.nest.flatten(signatures.declared_inputs(model)) if x is not None]


def _kind(path: Path) -> str:
    if (path / "run.json").is_file() and not (path / "report.json").exists():
        raise ValueError(
            f"The run in {path} has not finished, or has lost its report.json; "
            "repeat its command to resume it."
        )
    if (path / "report.json").is_file() or path.suffix.lower() == ".json":
        return "run"
    if (path / "saved_model.pb").is_file() or (path.is_file() and interpreters.is_tflite(path)):
        return "model export"
    if checkpoints.prefix_of(path):
        return "checkpoint"
    if path.is_file():
        return "model"
    cause = "holds no report.json, export or checkpoint" if path.exists() else "does not exist"
    raise ValueError(f"{path} {cause}; give a run folder, a model file, an export or a checkpoint.")


def _read_sample(path: Path) -> dict[str, np.ndarray]:
    """One array for each input, under its name in the file."""
    try:
        loaded = np.load(path, "r")  # A mapped file of a false size allocates nothing.
        return {"": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except files.READ_ERRORS as error:
        cause = "it is not a whole array of numbers"
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
    raise ValueError(f"Cannot read the sample {path}: {cause}; write it with numpy.save.")


def _inputs(specs: Nest, names: list[str], named: dict[str, np.ndarray] | None) -> Nest:
    """The arrays go by the inputs' `names` if they have those, and else by their order."""
    if not named:
        return signatures.made_up(specs)
    sample = [named[name] for name in (names if set(names) == set(named) else named)]
    flat = tf.nest.flatten(specs)
    pairs = list(zip(flat, sample, strict=False))
    if len(flat) != len(sample) or not all(
        s.shape.is_compatible_with(a.shape) and a.size for s, a in pairs
    ):
        raise ValueError(
            f"The sample must have the shapes {[s.shape for s in flat]}, "
            f"got {[a.shape for a in sample]}."
        )
    for spec, array in pairs:
        if array.dtype.kind not in "biuf" or (not spec.dtype.is_floating and np.any(array % 1)):
            raise ValueError(f"The sample must hold {spec.dtype.name}, got {array.dtype}.")
    return tf.nest.pack_sequence_as(
        specs, [tf.constant(a.astype(s.dtype.as_numpy_dtype)) for s, a in pairs]
    )


def _models(models: dict[str, keras.Model], sample: dict[str, np.ndarray] | None) -> Report:
    first = next(iter(sample.values())) if sample else None
    try:
        specs = signatures.input_specs(models["model"], first)
    except ValueError:  # The model does not say what it takes, so it is only counted.
        return measuring.report(**models)
    try:
        return measuring.report(**models, sample=_inputs(specs, _names(models["model"]), sample))
    except tf.errors.InvalidArgumentError as error:
        cause = " ".join(error.message.split())[:300]
        raise ValueError(
            f"The model does not run on the sample ({cause}); give one that fits with --sample."
        ) from None


def load(path: Path) -> keras.Model:
    if not _is_legacy(path):
        return saving.load(path)
    try:
        import tensorflow_model_optimization as tfmot
        import tf_keras
    except ImportError:
        raise ValueError(
            f"{path} is of tf_keras; pip install tf-keras tensorflow-model-optimization."
        ) from None
    try:
        with (
            tfmot.sparsity.keras.prune_scope(),
            warnings.catch_warnings(action="ignore"),
            plainly_named(path) as alias,
        ):
            return from_tfmot(tf_keras.models.load_model(alias, compile=False))
    except OSError as error:
        raise ValueError(
            f"{path} is truncated or corrupt ({error}); copy or save it again."
        ) from None


def _is_legacy(path: Path) -> bool:
    """Whether Keras 2 wrote the file. Raises if it has a Lambda layer, which would run code."""
    try:
        if zipfile.is_zipfile(path):
            described, unpacked = files.unpacked_bytes(path, ".json"), files.unpacked_bytes(path)
            if described > saving.MAX_CONFIG_BYTES or unpacked > saving.MAX_BYTES:
                return False  # cp.load names the limit.
            with zipfile.ZipFile(path) as archive:
                version = json.loads(archive.read("metadata.json"))["keras_version"]
                config = archive.read("config.json")
        else:
            import h5py

            with h5py.File(path) as file:
                version, config = "2", file.attrs["model_config"]
    except files.READ_ERRORS:
        return False  # cp.load says what is wrong with it.
    if not version.startswith("2"):
        return False
    if '"Lambda"' in (config if isinstance(config, str) else config.decode()):
        raise ValueError(
            f"{path} has a Lambda layer, whose code would run; load it and call cp.report."
        )
    return True


def _exports(paths: dict[str, Path], sample: dict[str, np.ndarray] | None) -> Report:
    opened = {name: interpreters.Export(path) for name, path in paths.items()}
    inputs = _inputs(opened["model"].specs, sorted(opened["model"].specs), sample)
    times = timing.interleaved({name: export.bound(inputs) for name, export in opened.items()})
    unknown = dict.fromkeys(["parameters", "multiply_adds", "sparsity"])
    blank: Row = inventory.totals([]) | unknown | {"layers": []}
    arms = [
        blank
        | {"name": name, "path": export.format, "stored_bytes": export.size}
        | times[name].entries("inference")
        for name, export in opened.items()
    ]
    shapes = {name: list(x.shape) for name, x in inputs.items()}
    summary = f"The size is that on disk. Times are for inputs of the shapes {shapes}."
    return Report.of(f"Compression report: {paths['model'].name}", summary, arms)
