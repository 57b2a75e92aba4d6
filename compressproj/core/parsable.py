"""Immutable values that print as the call that builds them, which `cp.parse` reads back."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Iterator
from typing import Any

_former = contextvars.ContextVar("former", default=False)


def fitted_default(formerly: object) -> Any:
    """A field whose default follows the other arguments, and so always prints.

    Earlier releases had the fixed default `formerly`, and left it out of the text that they stored.
    """
    return dataclasses.field(default=None, metadata={"formerly": formerly})


@contextlib.contextmanager
def former_defaults() -> Iterator[None]:
    """Values are built and printed as earlier releases did it, to read what those stored."""
    token = _former.set(True)
    try:
        yield
    finally:
        _former.reset(token)


@dataclasses.dataclass(frozen=True, repr=False)
class Parsable:
    """The base of structures, schedules and scores.

    It prints required arguments by position, and the others by name where they were changed.
    """

    def __repr__(self) -> str:
        arguments = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.default is dataclasses.MISSING and not field.kw_only:
                arguments.append(repr(value))
            elif value != _default(field):
                arguments.append(f"{field.name}={value!r}")
        return f"{type(self).__name__}({', '.join(arguments)})"

    def _set(self, **fields: object) -> None:
        """Replaces arguments by their checked forms; for `__post_init__` only."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _or_default(self, name: str, fitted: object) -> Any:
        """The argument of a `fitted_default` field, or `fitted` if it was left out."""
        field = next(field for field in dataclasses.fields(self) if field.name == name)
        return next(v for v in (getattr(self, name), _default(field), fitted) if v is not None)


def _default(field: dataclasses.Field) -> object:
    return field.metadata.get("formerly", field.default) if _former.get() else field.default
