"""The examples and the scores that `compressproj shrink` is given, as files."""

import contextlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np

from compressproj.core import files
from compressproj.core.checks import suggestion, within_limit
from compressproj.models import signatures

from .. import limits
from ..tasks import finding

Score = Callable[[keras.Model], Any]

_NAME = re.compile(r"([xy])(\d{0,4})")
_REMEDY = "write it with numpy.savez(file, x=inputs, y=targets)"


def read(file: Path, model: keras.Model) -> tuple[Any, ...]:
    """`(inputs,)` or `(inputs, targets)`. Several of a kind are in the order of their numbers."""
    arrays: dict[str, list[np.ndarray]] = {"x": [], "y": []}
    for name, array in sorted(_arrays(file).items(), key=lambda pair: (len(pair[0]), pair[0])):
        if not _NAME.fullmatch(name) or array.dtype.kind not in "biuf" or not array.ndim:
            raise ValueError(
                f"{file} holds {name[:40]!r} of {array.dtype}, and may hold only arrays of numbers "
                f"named x, x0, x1, y, y0 and so on; {_REMEDY}."
            )
        if not np.isfinite(array).all():
            raise ValueError(f"{name} in {file} holds NaN or an infinity; take those examples out.")
        arrays[name[0]].append(array)
    inputs, targets = arrays["x"], arrays["y"]
    specs = signatures.declared_specs(model)
    specs = [None] * max(len(inputs), 1) if specs is None else specs
    if len(inputs) != (wanted := len(keras.tree.flatten(specs))):
        raise ValueError(f"The model has {wanted} inputs, and {file} {len(inputs)}; {_REMEDY}.")
    nested = keras.tree.pack_sequence_as(specs, inputs) if wanted > 1 else inputs[0]
    return (nested, targets if targets[1:] else targets[0]) if targets else (nested,)


def compile_by_name(model: keras.Model, loss: str, metric: str | None) -> None:
    metrics = [] if metric in (None, "loss") else [metric]
    try:
        keras.losses.get(loss)
        for name in metrics:
            keras.metrics.get(name)
    except ValueError:
        raise ValueError(
            f"Keras has no {' or '.join([loss, *metrics])}; give one of its names."
        ) from None
    model.compile(loss=loss, metrics=metrics or None)


def compiled_score(file: Path, model: keras.Model, metric: str, may_imitate: bool = False) -> Score:
    """Keras' own evaluation, on the examples of a file.

    With `may_imitate`, the model's own outputs stand in for missing targets.
    """
    examples = read(file, model)
    if len(examples) < 2 and may_imitate:
        examples = (*examples, model.predict(*examples, verbose=0))
    if len(examples) < 2 or not model.compiled:
        raise ValueError(
            f"To score on {file}, it needs targets y, and the model must have been compiled before "
            "it was saved; or else give --evaluate."
        )

    def score(other: keras.Model) -> dict[str, float]:
        found = other.evaluate(*examples, verbose=0, return_dict=True)
        if metric not in found:
            raise ValueError(f"The model has no metric {metric!r}; {suggestion(metric, found)}")
        return {metric: found[metric]}

    return score


def users_scores(file: Path) -> dict[str, Score]:
    """Runs a file of the user's, which may define the model's own layers too."""
    if file.suffix != ".py" or not file.is_file():
        raise ValueError(f"{file} is not a Python file; give one that defines evaluate(model).")
    defined: dict[str, Any] = finding.run_file(file)
    if not callable(defined.get("evaluate")):
        raise ValueError(f"{file} has no function evaluate; define evaluate(model) in it.")
    return {name: defined[name] for name in ("evaluate", "test") if name in defined}


def _arrays(file: Path) -> dict[str, np.ndarray]:
    with _reading(file):
        size = files.unpacked_bytes(file)
    remedy = "take fewer examples, or give cp.shrink a dataset"
    within_limit(f"The unpacked bytes of {file}", size, limits.EXAMPLE_BYTES, remedy)
    with _reading(file), np.load(file) as stored:
        return {name: np.asarray(stored[name]) for name in stored.files}


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (*files.READ_ERRORS, MemoryError) as error:
        cause = "it is not a whole archive of arrays of numbers"
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        raise ValueError(f"Cannot read {file}: {cause}; {_REMEDY}.") from None
