"""What a model's outputs stand for, and so how a student's are compared with its teacher's."""

import itertools
from typing import Literal, NamedTuple

import keras
import numpy as np
from keras.layers import Layer

from compressproj.core.nests import Nest
from compressproj.models import isolation
from compressproj.training import distances
from compressproj.training.distances import Kind

_FAR = 30  # Biases of this size drive any activation to both ends of its range.
_REGRESSIONS = ("error", "huber", "cosh", "mse", "mae")  # in the names of such losses


class Head(NamedTuple):
    """What one output of a model stands for, and the size of its last axis.

    "raw" numbers may or may not be logits. "bounded" ones, as from a tanh, cannot be.
    """

    kind: Kind | Literal["raw", "bounded"]
    width: int

    def __str__(self) -> str:
        words = {"raw": "raw numbers", "bounded": "numbers of a limited range"}
        return f"{words.get(self.kind, self.kind)} of width {self.width}"


def of(model: Layer, inputs: Nest) -> list[Head]:
    """The head of each of the model's `distances.floats`.

    The model is run with extreme weights too. The range that an output keeps then shows its
    activation, however the model's code spells that.
    """
    return _heads(model, [isolation.run(model, inputs, each) for each in [(), *_extremes(model)]])


def kinds(model: Layer, outputs: Nest) -> list[Kind]:
    """How to compare some `outputs` of a model with those of a copy: as classes, or as values."""
    found = [head.kind for head in _heads(model, [outputs])]
    return [kind if kind == "probabilities" or kind == "logits" else "values" for kind in found]


def paired(student: Head, teacher: Head) -> tuple[Kind, Kind]:
    """The kinds as which two heads are compared. Beside probabilities, raw numbers are logits."""
    plain = ("raw", "bounded", "values")
    both = {student.kind, teacher.kind}
    if "values" in both or both <= {*plain}:
        if student.width == teacher.width and not both & {"logits", "binary logits"}:
            return "values", "values"
    elif "bounded" not in both:
        kinds = _beside(student, teacher), _beside(teacher, student)
        if _choices(kinds[0], student.width) == _choices(kinds[1], teacher.width):
            return kinds
    raise ValueError(
        f"The student gives {student}, which cannot be compared with the teacher's {teacher}; give "
        "two models for the same task, each of which ends in the same activation or in none."
    )


def _beside(own: Head, other: Head) -> Kind:
    """The kind of `own`, if `other` gives probabilities or logits."""
    if own.kind != "raw" and own.kind != "bounded":
        return own.kind
    # If the widths differ, one model has a single yes or no where the other has two classes.
    is_binary = other.kind.startswith("binary") == (own.width == other.width)
    return "binary logits" if is_binary else "logits"


def _choices(kind: Kind, width: int) -> tuple[int, int]:
    """How many choices one row makes, and among how many classes."""
    return (width, 2) if kind.startswith("binary") else (1, width)


def _extremes(model: Layer) -> list[isolation.Assignments]:
    """Weights that drive the outputs to both ends of their range."""
    rng = np.random.default_rng(0)
    weights = [weight for weight in model.weights if "float" in weight.dtype]
    biases = [(w, _FAR * rng.normal(size=w.shape)) for w in weights if w.name in ("bias", "beta")]
    reversed_matrices = [(w, -w) for w in weights if w.ndim > 1 and w.name != "bias"]
    return [
        [*((bias, sign * value) for bias, value in biases), *matrices]
        for sign, matrices in itertools.product((1, -1), ([], reversed_matrices))
    ]


def _heads(model: Layer, runs: list[Nest]) -> list[Head]:
    loss = model.loss if isinstance(model, keras.Model) else None
    each = zip(*map(distances.floats, runs), strict=True)
    return list(map(_head, each, distances.for_each(model, runs[0], loss)))


def _head(runs: tuple[Nest, ...], loss: object) -> Head:
    arrays = [np.asarray(y, np.float32) for y in runs]
    y = np.concatenate([np.atleast_1d(arrays[0]), *(y for y in arrays[1:] if np.isfinite(y).all())])
    width = y.shape[-1] if y.ndim > 1 else 1
    low, high = y.min(initial=np.inf), y.max(initial=-np.inf)
    name = (loss if isinstance(loss, str) else getattr(loss, "__name__", str(type(loss)))).lower()
    if _are_shares(y):
        return Head("probabilities", width)
    if isinstance(loss, keras.Loss) and loss.get_config().get("from_logits"):
        return Head("binary logits" if "binary" in name else "logits", width)
    if high <= 0 and _are_shares(np.exp(y)):
        return Head("logits", width)
    is_other_softmax = any(_are_shares(y, axis) for axis in range(1, y.ndim - 1))
    if 0 <= low < high <= 1 and not is_other_softmax:
        return Head("binary probabilities", width)
    if any(part in name for part in _REGRESSIONS):
        return Head("values", width)
    is_bounded = low >= 0 or high <= 0 or 0.99 < max(-low, high) <= 1
    return Head("bounded" if is_bounded and low < high else "raw", width)


def _are_shares(y: np.ndarray, axis: int = -1) -> bool:
    """Whether `y` holds the probabilities of classes along that axis."""
    has_classes = y.ndim > 1 and y.shape[axis] > 1 and bool((y >= 0).all())
    return has_classes and np.allclose(y.sum(axis), 1, atol=1e-2)
