"""Builds an export in a scratch folder, and runs it there before anything is delivered."""

import contextlib
import functools
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NoReturn

import keras
import tensorflow as tf

from compressproj.backend import tracing
from compressproj.models import checking, comparing, tree
from compressproj.models.checking import Answer
from compressproj.models.internals import Layer
from compressproj.models.recording import Call, replacing_calls
from compressproj.shipping import forms, tflite
from compressproj.shipping.serving import Served, Signature

_INT8_ERROR = 0.1  # of the largest output. Rounding to 8 bits seldom costs more than 0.03.


def saved_model(served: Served, answer: Answer | None, folder: str) -> None:
    """Writes it into `folder`. Raises `ValueError` unless it gives the `answer`."""
    _save(served, answer, folder, "saved_model")
    if answer and (fault := _fault(served, answer, lambda: _loaded(folder))):
        _refuse(served, answer, "saved_model", fault)


def tflite_file(served: Served, answer: Answer | None, folder: str, int8: bool) -> bytes:
    """The smallest file that gives the `answer` in each interpreter."""
    _save(served, answer, folder, "tflite")

    @functools.cache
    def content(int8: bool, sparse: bool) -> bytes:
        try:
            return tflite.converted(folder, int8=int8, sparse=sparse)
        except Exception as error:
            _refuse(served, answer, "tflite", f"TFLite cannot convert it ({tflite.summary(error)})")

    def fault(int8: bool, sparse: bool) -> str | None:
        file = content(int8, sparse)
        return _fault(served, answer, lambda: tflite.runners(file), int8) if answer else None

    if _may_be_sparse(served.model, int8):
        if not fault(int8, True):
            return content(int8, True)
        warnings.warn(
            "TFLite's sparse kernels give other outputs than this model, so the export stores its "
            "zeros; blocks of (4, 1), or (16, 1) in int8, in every pruned layer avoid that.",
            stacklevel=3,
        )
    if found := fault(int8, False):
        # The dense file is the twin that rounds as int8 must. If floats are right, that is all.
        if exact := fault(False, False):
            _refuse(served, answer, "tflite", exact)
        warnings.warn(
            f"In int8, {found} on a test batch; measure the export's quality, or do not quantize.",
            stacklevel=3,
        )
    return content(int8, False)


def _may_be_sparse(model: Layer, int8: bool) -> bool:
    blocks = {
        f"{path}/{name}": block
        for path, layer in tree.walk(model)
        for name, held in tree.structured_matrices(layer).items()
        if (block := forms.sparse_block(held))
    }
    # TFLite writes other sparse int8 tensors too, but its interpreter then refuses the file.
    unfit = [name for name, block in blocks.items() if int8 and block[0] % 16]
    if unfit:
        warnings.warn(
            f"In int8 TFLite runs only blocks of (16, 1) as sparse, unlike {unfit[0]}; "
            "the export is quantized, but stores its zeros. Prune so, or do not quantize.",
            stacklevel=4,
        )
    return bool(blocks and not unfit)


def _save(served: Served, answer: Answer | None, folder: str, format: str) -> None:
    try:
        served.save(folder, format)
    except (OSError, tf.errors.ResourceExhaustedError):
        raise
    except Exception as error:
        _refuse(served, answer, format, f"it cannot be traced ({checking.one_line(error)})")


def _loaded(folder: str) -> list[Signature]:
    module = tf.saved_model.load(folder)
    return [lambda **inputs: module.signatures["serving_default"](**inputs)]


def _fault(
    served: Served, answer: Answer, opened: Callable[[], Any], int8: bool = False
) -> str | None:
    """What is wrong with the export that `opened` gives the signatures of, if anything."""
    try:
        with checking.seeds_kept():
            results = [served.call(each, answer.inputs, answer.outputs) for each in opened()]
    except (ValueError, RuntimeError, LookupError, tf.errors.OpError) as error:
        return f"it does not run ({checking.one_line(error)})"
    for found in results:
        if int8 and comparing.deviation(found, answer.outputs) <= _INT8_ERROR:
            continue
        off = answer.deviation(found, masks=False)
        if off is not None:
            return comparing.describe(off)
    return None


def _refuse(served: Served, answer: Answer | None, format: str, fault: str) -> NoReturn:
    """Exports each layer alone, to name the first that fails."""
    path, layer = _culprit(served, answer, format)
    remedy = "Replace that layer"
    if format == "tflite" and isinstance(layer, keras.layers.RNN):
        remedy = "Give it unroll=True, or the model a fixed batch size"
    remedy += ", or use format='saved_model'" if format == "tflite" else ""
    raise ValueError(f"Cannot export {path} as {format}: {fault}. {remedy}.") from None


def _culprit(served: Served, answer: Answer | None, format: str) -> tuple[str, Layer]:
    paths = {id(layer): path for path, layer in tree.walk(served.model)}
    traced, failed = _traced_calls(served, format)
    if failed is not None:
        return paths[id(failed)], failed
    ran: dict[int, Call] = {}
    with contextlib.suppress(Exception):
        calls = checking.calls(served.model, answer.inputs) if answer else []
        ran = {id(call.layer): call for _, call in reversed(calls)}
    for call in traced:
        if call.tensors() and not _exports_alone(
            served.model, call, ran.get(id(call.layer)), format
        ):
            return paths[id(call.layer)], call.layer
    return served.model.name, served.model


def _traced_calls(served: Served, format: str) -> tuple[list[Call], Layer | None]:
    """The first call of each layer, on symbolic tensors; and the innermost layer that raised."""
    calls: dict[int, Call] = {}
    failed: list[Layer] = []

    def watch(layer: Layer, call: Callable[..., Any], *positional: Any, **named: Any) -> Any:
        try:
            outputs = call(*positional, **named)
        except Exception:
            failed.append(layer)
            raise
        calls.setdefault(id(layer), Call(layer, (positional, named), outputs))
        return outputs

    model = served.model
    watchers = {id(layer): functools.partial(watch, layer) for _, layer in tree.walk(model)}
    function = tf.function(lambda inputs: model(inputs, training=False), autograph=False)
    with (
        replacing_calls(model, watchers),
        tracing.exporting_to(format),
        contextlib.suppress(Exception),
    ):
        function.get_concrete_function(served.specs)
    return list(calls.values()), next(iter(failed), None)


def _exports_alone(model: Layer, traced: Call, ran: Call | None, format: str) -> bool:
    specs = [tf.TensorSpec(x.shape, x.dtype) for x in traced.tensors()]
    alone = Served(model, traced.repeat, specs)
    try:
        with tempfile.TemporaryDirectory() as folder:
            alone.save(folder, format)
            opened = (
                tflite.runners(tflite.converted(folder)) if format == "tflite" else _loaded(folder)
            )
            if ran is None:
                return True
            results = [alone.call(each, ran.tensors(), ran.outputs) for each in opened]
    except Exception:
        return False
    tolerance = comparing.tolerance([traced.layer])
    return all(comparing.deviation(found, ran.outputs) <= tolerance for found in results)
