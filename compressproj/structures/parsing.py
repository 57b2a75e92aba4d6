"""Reads a structure back from the text that it prints as."""

import ast
import contextlib
import dataclasses
import inspect
import warnings
from typing import Any

from compressproj.core import plugins
from compressproj.core.checks import suggestion, within_limit
from compressproj.core.parsable import Parsable
from compressproj.structures.base import Structure

MAX_LENGTH = 10_000_000  # A pattern may be spelt out.
MAX_SYNTAX = 400_000  # characters other than its 0 and 1, each of which may become a node
_EXAMPLE = "write a call such as 'Pruned(0.9, block=(4, 16))'"


def parse(text: str) -> Structure:
    """Reads a structure from the text that it prints as, without evaluating that as Python.

    The text may hold literals, and calls of structures, schedules and scores, with or without
    `cp.` in front. Those may be the library's, subclasses that have been imported, or a plugin's.

    Args:
        text: The call that builds the structure, such as `"Pruned(0.9, block=(4, 16))"`.

    Returns:
        The structure.

    Raises:
        ValueError: If `text` is not such a call, is too long, names an unknown class or argument,
            or gives a value that the class refuses.

    Examples:
        >>> cp.parse("Pruned(0.9, block=(4, 16))") == cp.Pruned(0.9, block=(4, 16))
        True
        >>> cp.parse("LowRnk(8)")
        Traceback (most recent call last):
        ValueError: Unknown structure 'LowRnk'; did you mean 'LowRank'?
    """
    value = parse_plan(text)
    if not isinstance(value, Structure):
        raise ValueError(f"{_short(text)} is not a structure; {_EXAMPLE}.")
    return value


def parse_plan(text: str) -> Structure | dict[str, Structure]:
    """A structure, or a dict from names to structures."""
    if not isinstance(text, str):
        raise ValueError(f"Cannot read {text!r} as a structure; {_EXAMPLE}.")
    within_limit("The characters of a structure", len(text), MAX_LENGTH, "shorten it")
    syntax = len(text) - text.count("0") - text.count("1")
    within_limit("The characters of a structure, but for 0 and 1", syntax, MAX_SYNTAX, "shorten it")
    try:
        with warnings.catch_warnings(action="ignore"):  # They would be about Python's syntax.
            tree = ast.parse(text.strip(), mode="eval").body
        if isinstance(tree, ast.Dict):
            pairs = [
                (k and _read(k), _read(v)) for k, v in zip(tree.keys, tree.values, strict=True)
            ]
        else:
            pairs = [("", _read(tree))]
    except (SyntaxError, RecursionError, MemoryError, UnicodeError):
        raise ValueError(f"Cannot read {_short(text)} as a structure; {_EXAMPLE}.") from None
    if not all(isinstance(k, str) and isinstance(v, Structure) for k, v in pairs):
        raise ValueError(f"{_short(text)} is not a structure; {_EXAMPLE}.")
    return dict(pairs) if isinstance(tree, ast.Dict) else pairs[0][1]  # type: ignore[arg-type]


def as_structure(structure: object) -> Structure:
    """Accepts a structure, or what `spell` gave for one."""
    if isinstance(structure, _Unspelt):
        return structure.structure
    if isinstance(structure, Structure):
        return structure
    if isinstance(structure, str):
        return parse(structure)
    raise ValueError(
        f"structure must be a structure such as cp.BlockDiagonal(4), got {structure!r}."
    )


def spell(structure: Structure) -> "str | _Unspelt":
    """A structure for a config: its text, or else an object that copies but refuses to be saved."""
    with contextlib.suppress(ValueError):
        if parse(repr(structure)) == structure:
            return repr(structure)
    return _Unspelt(structure)


@dataclasses.dataclass(frozen=True)
class _Unspelt:
    structure: Structure

    def get_config(self) -> None:
        raise ValueError(
            f"{self.structure} cannot be written as text, so it cannot be saved; cp.freeze the "
            "model first, or replace a function by cp.Stepwise or a subclass of cp.Schedule."
        )


def _short(text: str) -> str:
    return repr(text if len(text) <= 200 else f"{text[:200]}…")


def _read(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return _call(node)
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(_read(item) for item in node.elts)
    if isinstance(node, ast.Name) and node.id in _classes():
        raise ValueError(f"{node.id} needs brackets: write {node.id}(...).")
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError, OverflowError):
        raise SyntaxError from None


def _call(node: ast.Call) -> Parsable:
    name, classes = ast.unparse(node.func).removeprefix("cp."), _classes()
    if name not in classes:
        raise ValueError(f"Unknown structure {name!r}; {suggestion(name, sorted(classes))}")
    signature = inspect.signature(classes[name])
    keywords = {}
    for keyword in node.keywords:
        if keyword.arg is None or keyword.arg in keywords:
            raise SyntaxError
        if keyword.arg not in signature.parameters:
            hint = suggestion(keyword.arg, signature.parameters)
            raise ValueError(f"{name} has no argument {keyword.arg!r}; {hint}")
        keywords[keyword.arg] = _read(keyword.value)
    arguments = [_read(argument) for argument in node.args]
    try:
        signature.bind(*arguments, **keywords)
    except TypeError as error:
        takes = ", ".join(signature.parameters) or "no arguments"
        raise ValueError(f"{ast.unparse(node)}: {error}; {name} takes {takes}.") from None
    return classes[name](*arguments, **keywords)


def _classes() -> dict[str, type[Parsable]]:
    """The classes that text may name. Ours win a clash of names, and otherwise the newest."""
    return {cls.__name__: cls for cls in plugins.subclasses(Parsable) if cls.__name__[0] != "_"}
