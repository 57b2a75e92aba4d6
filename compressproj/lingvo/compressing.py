"""Compresses a whole tree of Lingvo's params in one call."""

import contextlib
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import tensorflow as tf
from lingvo.core import base_layer, base_model
from lingvo.core.hyperparams import InstantiableParams, Params

from compressproj.lingvo import plans, stock, supported
from compressproj.lingvo.plans import PLAN, TEMPLATE, Review
from compressproj.structures import Structure
from compressproj.structures.hparams import DEFAULTS, from_hparams
from compressproj.structures.parsing import as_structure, spell

Tree = TypeVar("Tree")
Hparams: TypeAlias = Mapping[str, Any] | str


def compress(params: Tree, structure: Structure | Hparams) -> Tree:
    """Returns a copy of Lingvo's params whose layers are built with compressed matrices.

    It reaches every layer that `install` covers, however deep, and calls `install` itself. A layer
    that has a `pruning_hparams_dict` of its own keeps that. A task's train op advances the
    schedules with no further setting.

    One warning names the matrices that stay as they are, and says why. If `params` is a template
    that lacks its sizes, the warning and the errors about globs come when the layer is built.

    Args:
        params: The params of a model, a task or a layer, or a list or dict of them. They do not
            change.
        structure: A structure, a `pruning_hparams_dict`, or the text of either. It may also be a
            dict from globs to any of these. A glob matches a part of a layer's path, such as
            `"encoder.*.query"`. One that has `_tpl` in it matches the path of a template too, such
            as `"fflayer_start_tpl"`. The first match wins, and `cp.Dense()` exempts a layer.

    Returns:
        The copy. It holds the request in one more param, `compression_plan`.

    Raises:
        ValueError: If `params` holds no layer's params, `structure` cannot be read, a glob matches
            no layer that can be compressed, or no matrix would change.

    Examples:
        >>> p = layers.FeedForwardNet.Params().Set(name="net", input_dim=8)
        >>> p.hidden_layer_dims = [16, 3]
        >>> net = cpl.compress(p, {"net_0": cp.BlockDiagonal(4)}).Instantiate()
        >>> print(net.fc[0].vars.c_matrix_tfvar.shape, net.fc[1].vars.w.shape)
        (4, 2, 4) (16, 3)
    """
    stock.install()
    rules, box = _rules(structure), Params()
    box.Define("tree", params, "Lingvo copies and visits params alone, not lists of them.")
    box = box.Copy()
    roots = list(_layer_params(box, nested=False).values())
    if not roots or (isinstance(params, InstantiableParams) and roots[0] is not box.tree):
        raise ValueError(
            "compress needs the params of a model, a task or a layer, such as those that a builder "
            f"makes; got {getattr(params, 'cls', type(params)).__name__}."
        )
    globs = [glob for glob, _ in rules]
    _label_templates(box, list(filter(plans.names_templates, globs)))
    reviews = [_reviewed(_with_plan(root.Copy(), rules, [])) for root in roots]
    if all(reviews):
        Review.joined(filter(None, reviews)).announce(globs)
    for root, review in zip(roots, reviews, strict=True):
        if review is None or not all(reviews):
            _with_plan(root, rules, [])
        elif review.chosen:
            _with_plan(root, [r for r in rules if r[0] in review.reached], list(review.left))
    return box.tree


def _rules(given: Structure | Hparams) -> list[list[Any]]:
    """Pairs of a glob and its hparams."""
    if not isinstance(given, Mapping) or any(
        key == "structure" or key in DEFAULTS for key in given
    ):
        return [["*", _hparams(given)]]
    if not given or not all(isinstance(glob, str) for glob in given):
        raise ValueError(f"A plan's keys are globs such as 'encoder.*', got {given!r}.")
    if not all(isinstance(value, Structure | Mapping | str) for value in given.values()):
        from_hparams(given)  # This names a misspelt hparam.
    return [[glob, _hparams(value)] for glob, value in given.items()]


def _hparams(given: Structure | Hparams) -> Hparams:
    if not isinstance(given, Mapping) and not (
        isinstance(given, str) and re.match(r"\s*\w+\s*=", given)
    ):
        return {"structure": spell(as_structure(given))}
    structure = from_hparams(given, name="")
    if isinstance(given, str):
        return given
    return {"structure": spell(structure)} if "structure" in given else dict(given)


def _layer_params(box: Params, nested: bool) -> dict[str, InstantiableParams]:
    """The params of layers in `box` by their paths. Without `nested`, the outermost alone."""
    found = {}

    def enter(path: str, value: object) -> bool:
        if base_layer.IsLayerParams(value):
            found[".".join(re.findall(r"\w+", path)[1:])] = value
            return nested
        return isinstance(value, Params | list | tuple | dict)

    box.Visit(lambda *_: None, enter)
    return found


def _label_templates(box: Params, globs: list[str]) -> None:
    for path, p in _layer_params(box, nested=True).items():
        if issubclass(p.cls, supported.LAYERS) and any(plans.matches(g, path) for g in globs):
            _define(p, TEMPLATE, path, "Where this template stood when it was compressed.")


def _with_plan(
    p: InstantiableParams, rules: list[list[Any]], left: list[str]
) -> InstantiableParams:
    earlier = p.Get(PLAN) if PLAN in p else {"rules": [], "left_dense": []}
    plan = {"rules": rules + earlier["rules"], "left_dense": left + earlier["left_dense"]}
    _define(p, PLAN, plan, "How the matrices under this layer are compressed.")
    return p


def _define(p: Params, name: str, value: object, description: str) -> None:
    if name not in p:
        p.Define(name, value, description)
    p.Set(**{name: value})


def _reviewed(p: InstantiableParams) -> Review | None:
    """Builds the layer in a graph that never runs. None if the params are not complete yet."""
    p.name = p.name or "_"
    if issubclass(p.cls, base_model.SingleTaskModel):
        p.task.input = None
    if issubclass(p.cls, base_model.SingleTaskModel | base_model.BaseTask):
        p.input = None
    with tf.Graph().as_default(), _outside_any_layer(), plans.trial():
        try:
            with warnings.catch_warnings(action="ignore"):
                layer = p.Instantiate()
        except Exception:  # A layer may fail in any way without its sizes; a real fault will recur.
            return None
        return Review.of(layer)


@contextlib.contextmanager
def _outside_any_layer() -> Iterator[None]:
    """A layer whose constructor calls `compress` must not adopt the layer of the trial."""
    layers = base_layer._LAYER_STACK
    before, layers.stack = layers.stack, []
    try:
        yield
    finally:
        layers.stack = before
