"""Carries out the plan that `compress` leaves in a layer's params.

Params are templates. Their sizes are filled in by the layers above, and many layers have no
template at all. So a plan is applied to each weight when that is created, and reviewed when the
layer that holds the plan is complete.
"""

import collections
import contextlib
import contextvars
import dataclasses
import fnmatch
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from lingvo.core import py_utils
from lingvo.core.base_layer import BaseLayer

from compressproj.core.checks import suggestion
from compressproj.core.shapes import Shape
from compressproj.lingvo import slots, supported
from compressproj.lingvo.layouts import Layout
from compressproj.reporting.checkpoint_weights import matrix_names
from compressproj.structures import Dense, Structure
from compressproj.structures.base import checked_variables
from compressproj.structures.hparams import from_hparams

# A plan is plain data, so that Lingvo can write it as text:
# {"rules": [[glob, hparams], ...], "left_dense": the weights that a warning has named already}
PLAN = "compression_plan"
TEMPLATE = "template_path"  # of a template that a glob names, in the tree of params

_IN_TRIAL = contextvars.ContextVar("in_trial", default=False)


class _Choice(NamedTuple):
    holder: str  # the path of the layer whose plan chose
    structure: Structure
    obstacle: str | None


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Inside, plans make their choices, but the weights are created dense and nothing is said."""
    token = _IN_TRIAL.set(True)
    try:
        yield
    finally:
        _IN_TRIAL.reset(token)


def structure_for(layer: BaseLayer, weight: str, sizes: Sequence[int]) -> Structure | None:
    """The structure that the nearest plan with a matching glob gives a weight, if that fits."""
    for holder in (layer, *slots.ancestors(layer)):
        for glob, hparams in holder.params.Get(PLAN)["rules"] if PLAN in holder.params else ():
            if _matches(glob, holder, layer, weight):
                structure = from_hparams(hparams, slots.scoped(weight))
                obstacle = None if structure == Dense() else _obstacle(layer, structure, sizes)
                choices = vars(layer).setdefault("_compressproj_choices", {})
                choices[weight] = _Choice(holder.path, structure, obstacle)
                if obstacle or structure == Dense():
                    return None
                vars(layer)["_compressproj_planned"] = True
                return None if _IN_TRIAL.get() else structure
    return None


def _obstacle(layer: BaseLayer, structure: Structure, sizes: Sequence[int]) -> str | None:
    if refused := supported.refused(layer.params):
        return f"it cannot be compressed with {refused[0]}; turn that off."
    shape = Shape(*Layout.of(layer, sizes).matrix_sizes)
    try:
        checked_variables(structure, shape)
    except ValueError as error:
        return str(error)
    above = supported.obstacle(layer, structure, shape)
    return above and f"{above}; use compression_option=10 with block_method='loop'."


def matches(glob: str, path: str) -> bool:
    """A glob may leave out the start of a path, or stop at a layer. "/" is as good as "."."""
    return fnmatch.fnmatchcase(f".{path}.".replace("/", "."), f"*.{glob}.*".replace("/", "."))


def names_templates(glob: str) -> bool:
    return "_tpl" in glob


def _matches(glob: str, holder: BaseLayer, layer: BaseLayer, weight: str) -> bool:
    if matches(glob, f"{holder.params.name}.{_path(holder, layer, weight)}"):
        return True
    labelled = names_templates(glob) and TEMPLATE in layer.params
    return labelled and matches(glob, f"{layer.params.Get(TEMPLATE)}.{weight}")


def _path(holder: BaseLayer, layer: BaseLayer, weight: str) -> str:
    return f"{layer.path}.{weight}".removeprefix(f"{holder.path}.")


@dataclasses.dataclass
class Review:
    """What a plan did. Weights are named by their paths under the layer that holds the plan."""

    weights: list[str] = dataclasses.field(default_factory=list)  # that can take a structure
    reached: set[str] = dataclasses.field(default_factory=set)  # the globs that match one of them
    chosen: list[str] = dataclasses.field(default_factory=list)  # those that are as the plan asks
    left: dict[str, str] = dataclasses.field(default_factory=dict)  # the others, with the reason

    @classmethod
    def of(cls, holder: BaseLayer) -> "Review":
        review, globs = cls(), [glob for glob, _ in holder.params.Get(PLAN)["rules"]]
        for layer in slots.descendants(holder):
            for weight in _matrices(layer):
                path = _path(holder, layer, weight)
                matching = {glob for glob in globs if _matches(glob, holder, layer, weight)}
                if supported.takes_structure(layer, weight) or weight in slots.slots(layer):
                    review.weights.append(path)
                    review.reached |= matching
                if matching and (reason := _why_left(holder, layer, weight)):
                    review.left[path] = reason
                elif matching:
                    review.chosen.append(path)
        return review

    @classmethod
    def joined(cls, reviews: Iterable["Review"]) -> "Review":
        whole = cls()
        for review in reviews:
            whole.weights += review.weights
            whole.reached |= review.reached
            whole.chosen += review.chosen
            whole.left |= review.left
        return whole

    def announce(self, globs: Iterable[str], known: Sequence[str] = ()) -> None:
        """Raises if a glob did nothing. Warns of the weights that were left, unless `known`."""
        for glob in globs:
            if glob not in self.reached and self.weights:
                layers = dict.fromkeys(path.rpartition(".")[0] or path for path in self.weights)
                raise ValueError(
                    f"{glob!r} matches no layer that can be compressed; {suggestion(glob, layers)}"
                )
        if not self.chosen:
            kinds = ", ".join(cls.__name__ for cls in supported.LAYERS)
            remedy = _lines(self.left) if self.weights else [f"Give it params that hold {kinds}."]
            raise ValueError("\n".join(["compress reaches no matrix that it can change.", *remedy]))
        if new := {path: reason for path, reason in self.left.items() if path not in known}:
            warnings.warn(
                "\n".join(["compress left these as they are:", *_lines(new)]), stacklevel=3
            )


def announce(layer: BaseLayer) -> None:
    """For a layer that is complete. Its params may have changed since `compress` saw them."""
    if PLAN in layer.params and not _IN_TRIAL.get():
        plan = layer.params.Get(PLAN)
        Review.of(layer).announce([glob for glob, _ in plan["rules"]], plan["left_dense"])


def _matrices(layer: BaseLayer) -> list[str]:
    """The names of the layer's own matrices, whether compressed or dense."""
    stored = {name for slot in slots.slots(layer).values() for name in slot.names.values()}
    shapes = {
        name: py_utils.ToStaticShape(list(shape))
        for name, shape in layer._var_symbolic_shape_map.items()
        if name not in stored and layer._private_vars[name].trainable
    }
    return [*slots.slots(layer), *matrix_names(shapes)]


def _why_left(holder: BaseLayer, layer: BaseLayer, weight: str) -> str | None:
    choice = vars(layer).get("_compressproj_choices", {}).get(weight)
    if choice and choice.holder == holder.path:
        return choice.obstacle
    if choice or weight in slots.slots(layer) or supported.takes_structure(layer, weight):
        return "its layer has settings of its own for compression, which come first."
    return f"this weight of a {type(layer).__name__} cannot take a structure."


def _lines(left: dict[str, str]) -> list[str]:
    by_reason = collections.defaultdict(list)
    for path, reason in left.items():
        by_reason[reason].append(path)
    return [f"- {', '.join(paths)}: {reason}" for reason, paths in by_reason.items()]
