"""Which structure each matrix of a model is asked to take."""

import fnmatch
from collections.abc import Iterator, Mapping

from keras.layers import Layer

from compressproj.core.checks import suggestion
from compressproj.models import tree
from compressproj.structures import Structure
from compressproj.structures.parsing import as_structure


def resolve(model: Layer, plan: Mapping[str, Structure | str]) -> dict[str, Structure]:
    """The structure of each "layer/matrix" that a glob matches. The first glob wins."""
    names = [f"{path}/{name}" for path, layer in tree.walk(model) for name in tree.matrices(layer)]
    spellings = {name: list(_spellings(f"{model.name}/{name}")) for name in names}
    chosen: dict[str, Structure] = {}
    for glob, given in plan.items():
        structure = as_structure(given)
        if not isinstance(glob, str):
            raise ValueError(f"A plan's keys are globs such as 'encoder/*', got {glob!r}.")
        # A layer's whole path means that layer, even if deeper ones end in the same name.
        matches = [n for n in names if f"{n}/".startswith(f"{glob}/")] or [
            n for n in names if glob in spellings[n] or fnmatch.filter(spellings[n], glob)
        ]
        if not matches:
            known = dict.fromkeys([*(name.rpartition("/")[0] for name in names), *names])
            raise ValueError(f"{glob!r} matches no layer with a matrix; {suggestion(glob, known)}")
        chosen = dict.fromkeys(matches, structure) | chosen
    return chosen


def _spellings(name: str) -> Iterator[str]:
    """Every run of the parts of a path: a glob may leave out the start, or stop at a layer."""
    parts = name.split("/")
    for first in range(len(parts)):
        for last in range(first, len(parts)):
            yield "/".join(parts[first : last + 1])
