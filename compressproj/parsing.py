"""Reads a structure back from the text that it prints as."""

import ast
import inspect
from typing import Any

from compressproj.structures import Structure
from compressproj.values import Value, suggestion

MAX_LENGTH = 10_000
_EXAMPLE = "write a call such as 'Pruned(0.9, block=(1, 16))'"


def parse(text: str) -> Structure:
    """`parse("Pruned(0.9, block=(1, 16))")`. Nothing is evaluated.

    The text may hold literals, and calls of the structures and schedules that are imported.
    """
    if not isinstance(text, str):
        raise ValueError(f"Cannot read {text!r} as a structure; {_EXAMPLE}.")
    if len(text) > MAX_LENGTH:
        raise ValueError(f"A structure has at most {MAX_LENGTH} characters, got {len(text)}.")
    try:
        value = _read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError):
        raise ValueError(f"Cannot read {text!r} as a structure; {_EXAMPLE}.") from None
    if not isinstance(value, Structure):
        raise ValueError(f"{text!r} is not a structure; {_EXAMPLE}.")
    return value


def as_structure(structure: Structure | str) -> Structure:
    """Accepts a structure or its text."""
    if isinstance(structure, Structure):
        return structure
    if isinstance(structure, str):
        return parse(structure)
    raise ValueError(
        f"structure must be a structure such as cp.BlockDiagonal(4), got {structure!r}."
    )


def _read(node: ast.expr) -> Any:
    if isinstance(node, ast.Call):
        return _call(node)
    if isinstance(node, ast.Tuple | ast.List):
        return tuple(_read(item) for item in node.elts)
    if isinstance(node, ast.Name) and node.id in _classes():
        raise ValueError(f"{node.id} needs brackets: write {node.id}(...).")
    try:
        return ast.literal_eval(node)
    except (ValueError, TypeError):
        raise SyntaxError from None


def _call(node: ast.Call) -> Value:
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


def _classes() -> dict[str, type[Value]]:
    """The concrete subclasses of `Value` by name. Ours win; of a user's namesakes, the newest."""
    found, pending = [], list(Value.__subclasses__())
    while pending:
        cls = pending.pop(0)
        pending += cls.__subclasses__()
        if not inspect.isabstract(cls):
            found.append(cls)
    found.sort(key=lambda cls: cls.__module__.startswith("compressproj."))
    return {cls.__name__: cls for cls in found}
