"""Reports on any Keras model: what it stores, and how long it takes."""

import functools
import numbers
import os
import warnings
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf
from keras.layers import Layer

from compressproj.compat import keras2, tracing
from compressproj.converting import compressing
from compressproj.core.nests import Nest
from compressproj.importers.tf_keras.tfmot import from_tfmot
from compressproj.layers import StructuredLayer
from compressproj.models import isolation, recording, tree
from compressproj.models.batches import Batches
from compressproj.models.recording import Call
from compressproj.reporting import (
    checkpoint_weights,
    flags,
    inventory,
    lingvo_layers,
    sentences,
    timing,
)
from compressproj.reporting import shipped as as_shipped
from compressproj.reporting.inventory import Contents
from compressproj.reporting.report import Report
from compressproj.reporting.rows import Arm, Row
from compressproj.reporting.timing import Traced

Evaluate = Callable[[Layer], float | Mapping[str, float]]  # a model's quality, named or not


def report(
    model: Layer | Mapping[str, Layer] | str | os.PathLike[str],
    baseline: Layer | str | os.PathLike[str] | None = None,
    sample: Nest = None,
    *,
    evaluate: Evaluate | None = None,
    training: bool = True,
    shipped: bool = True,
) -> Report:
    """Measures a model's size, speed and quality against a baseline, in total and by layer.

    Args:
        model: A built model of Keras 3 or `tf_keras`, or a dict of several by name. It may instead
            be the path of a checkpoint, or a Lingvo task or layer, whose weights are then counted.
            With a `sample` or `evaluate`, a Lingvo layer or a list of them is measured as
            `cpl.to_keras` converts it, with paddings if the sample has them.
        baseline: The model to compare with, usually the dense original. If `model` is only counted,
            the baseline must be a checkpoint or from Lingvo too. Without a baseline, ratios are
            against the first model.
        sample: A batch of inputs, on which times are measured, or a dataset, whose first batch is
            timed. Without one, nothing is timed.
        evaluate: A function from a model to its quality, as a number or as `{name: number}`.
        training: Whether to time the forward pass with its gradients too, besides inference.
        shipped: Whether, given a `sample`, each model is also exported in int8, timed and scored.
            Dense files in compressproj's runtime and in ONNX Runtime or TFLite, and a narrow dense
            model, are measured beside it. `evaluate` is handed each file as a callable model.

    Returns:
        A `Report`, which can be printed, shown in a notebook or written to files.

    Raises:
        ValueError: If a model is not built, the dict is empty or has the name `"baseline"` beside
            a `baseline`, or `evaluate` returns no single number. Also if a checkpoint comes with a
            `sample`, an `evaluate` or a Keras baseline, or a Lingvo layer cannot be converted.

    Examples:
        >>> model = keras.Sequential([keras.Input((64,)), keras.layers.Dense(64)])
        >>> small, x = cp.compress(model, cp.LowRank(4)), np.ones((2, 64), "float32")
        >>> report = cp.report(small, baseline=model, sample=x, training=False, shipped=False)
        >>> [(arm["name"], arm["stored_bytes"]) for arm in report.to_dict()["arms"]]
        [('baseline', 16640), ('model', 2304)]
    """
    if (sample is not None or evaluate) and lingvo_layers.among(model, baseline):
        model, baseline = (lingvo_layers.in_keras(each, sample) for each in (model, baseline))
        with tracing.eagerly():  # A Lingvo program may be in graph mode.
            return report(
                model, baseline, sample, evaluate=evaluate, training=training, shipped=shipped
            )
    if (found := checkpoint_weights.named_contents(model)) is not None:
        if sample is not None or evaluate:
            raise ValueError(
                "A checkpoint is only counted, with no sample or evaluate; to time it, report on "
                "compressproj.lingvo.to_keras of its layers and its path."
            )
        return _of_weights(*found, baseline)
    compared: dict[str, Layer] = dict(model) if isinstance(model, Mapping) else {"model": model}
    if not compared or (baseline is not None and "baseline" in compared):
        raise ValueError(
            f"Give at least one model, and none named 'baseline', got {list(compared)}."
        )
    models: dict[str, Layer] = compared if baseline is None else {"baseline": baseline} | compared
    for name, each in models.items():
        models[name] = from_tfmot(each) if keras2.is_a(each, "Layer") else each
        tree.check_model(models[name], name)
    first = next(iter(models.values()))
    contents = {name: inventory.contents(each) for name, each in models.items()}
    arms = {
        name: describe(name, contents[name], contents.get("baseline") if name in compared else None)
        for name in models
    }
    summary = "No sample was given, so nothing was timed."
    if sample is not None:
        batch = Batches(first, sample).first(cut=False)
        with isolation.preserved(isolation.state_of(*models.values())):
            _time_models(models, arms, batch, training)
            _time_layers(models, arms, batch)
        shapes = keras.tree.map_structure(lambda x: list(x.shape), batch)
        summary = (
            f"Times are for one batch of the shape {shapes}; training is without an optimizer."
        )
    if evaluate:
        for name, each in models.items():
            arms[name]["metric"] = quality(evaluate, each)
    notes: list[str] = []
    flagged: list[str] = []
    for name in compared:
        prefix = f"{name}: " if len(compared) > 1 else ""
        flagged += [prefix + flag for flag in flags.of(models[name])]
        layers = sentences.dense_and_slower_layers(arms[name], arms.get("baseline"))
        notes += [prefix + note for note in layers]
    title = f"Compression report: {models[next(iter(compared))].name}"
    more = {}
    if shipped and sample is not None:
        score = functools.partial(quality, evaluate) if evaluate else None
        with isolation.preserved():
            more["shipped"] = as_shipped.measure(models, sample, score)
    return Report.of(title, summary, list(arms.values()), notes, flagged, **more)


def _of_weights(name: str, weights: Contents, baseline: object) -> Report:
    """The report on the checkpoint or Lingvo layer `name`."""
    found = checkpoint_weights.named_contents(baseline)
    if baseline is not None and not found:
        raise ValueError(
            f"The baseline of {name} must be a checkpoint or a Lingvo layer too, got "
            f"{type(baseline).__name__}."
        )
    original = found[1] if found else None
    with tracing.eagerly():  # A Lingvo program may be in graph mode.
        arms = [] if original is None else [describe("baseline", original)]
        arms.append(describe("model", weights, original))
    summary = "The weights alone, under their masks, without an optimizer's."
    return Report.of(f"Compression report: {name}", summary, arms)


def describe(
    name: str, layers: Contents, baseline: Contents | None = None, inference: Traced | None = None
) -> Arm:
    """An arm, without its times."""
    rows = inventory.rows(layers, baseline)
    for row, (matrices, _) in zip(rows, layers.values(), strict=True):
        layer = next((held.source for held in matrices.values()), None)
        choice = layer.loop_choice() if isinstance(layer, StructuredLayer) else None
        row["native_loop"], row["native_loop_reason"] = choice or (None, None)
    path = _path(inference, rows) if inference else None
    return {"name": name, "path": path} | inventory.totals(rows) | {"layers": rows}


def quality(evaluate: Evaluate, model: Layer) -> Row:
    result, name = evaluate(model), "quality"
    if isinstance(result, Mapping) and len(result) == 1:
        ((name, result),) = result.items()
    if not isinstance(np.asarray(result)[()], numbers.Real):
        raise ValueError(f"evaluate must return a number, or {{name: number}}, got {result!r}.")
    return {"name": str(name), "valid": float(np.asarray(result)), "test": None}


def layer_calls(model: Layer, sample: Nest) -> dict[str, list[Call]]:
    """What `sample` gives each layer that has matrices, by path."""
    with recording.calls(model) as made:
        model(sample)
    paths = {id(layer): path for path, layer in tree.walk(model) if tree.matrices(layer)}
    calls: dict[str, list[Call]] = {}
    for call in made:
        if id(call.layer) in paths:
            calls.setdefault(paths[id(call.layer)], []).append(call)
    return calls


def alone(calls: list[Call]) -> Traced:
    """A layer's calls, without the rest of its model."""

    def repeat(tensors: list[list[tf.Tensor]]) -> list[Nest]:
        return [call.repeat(own) for call, own in zip(calls, tensors, strict=True)]

    return Traced(repeat, [call.tensors() for call in calls])


def _time_models(
    models: dict[str, Layer], arms: dict[str, Arm], sample: Nest, training: bool
) -> None:
    whole = {}
    for name, model in models.items():
        whole[name, "inference"] = Traced(model, sample)
        arms[name]["path"] = _path(whole[name, "inference"], arms[name]["layers"])
        if training and model.trainable_variables:
            whole[name, "train_step"] = Traced(_gradients(model), sample)
    if (control := _on_our_kernels(models.get("baseline"))) is not None:
        whole["baseline", "control"] = Traced(control, sample)
    timings = timing.interleaved(whole)
    ours = timings.pop(("baseline", "control"), None)
    for (name, phase), measured in timings.items():
        arms[name] |= measured.entries(phase)
        if ours and phase == "inference" and name != "baseline":
            compression = timing.gain(arms[name], ours.entries(phase), phase) or 1
            kernels = timings["baseline", phase].median / measured.median / compression
            arms[name]["inference_gains"] = {"kernels": kernels, "compression": compression}


def _time_layers(models: dict[str, Layer], arms: dict[str, Arm], sample: Nest) -> None:
    calls = {name: layer_calls(model, sample) for name, model in models.items()}
    rows = {(name, row["name"]): row for name in models for row in arms[name]["layers"]}
    for path in dict.fromkeys(path for made in calls.values() for path in made):
        functions = {name: alone(made[path]) for name, made in calls.items() if path in made}
        times = timing.interleaved(functions, 5, 0.02)
        for name, measured in times.items():
            if row := rows.get((name, path)):
                row |= measured.entries("inference")
                if "baseline" in times:
                    row["inference_speedup"] = times["baseline"].median / measured.median


def _on_our_kernels(baseline: Layer | None) -> Layer | None:
    """The baseline with our dense layers in place of stock ones, if it has any."""
    if baseline is None:
        return None
    with warnings.catch_warnings(action="ignore"), isolation.preserved():
        control = compressing.with_stand_ins(baseline, check=False)
    return None if control is baseline else control


def _gradients(model: Layer) -> Callable[[Nest], Nest]:
    def step(sample: Nest) -> Nest:
        with tf.GradientTape() as tape:
            outputs = [y for y in tf.nest.flatten(model(sample, training=True)) if y is not None]
        floats = [y for y in outputs if y.dtype.is_floating]
        return tape.gradient(floats, model.trainable_variables)

    return step


def _path(inference: Traced, rows: list[Row]) -> str:
    if inference.is_native():
        return "native"
    return "einsum" if any(row["structure"] not in ("", "Dense()") for row in rows) else "stock"
