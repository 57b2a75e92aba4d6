"""Immutable values that print as the call that builds them, and checks of their arguments."""

import contextlib
import contextvars
import dataclasses
import difflib
import numbers
from collections.abc import Iterable, Iterator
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
class Value:
    """Prints required arguments by position, and the others by name where they were changed."""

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


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    within_limit(name, int(value), 2**63 - 1, "give a smaller number")
    return int(value)


def within_limit(what: str, value: int, limit: int, remedy: str) -> None:
    """`docs/limits.md` lists the limits."""
    if value > limit:
        raise ValueError(f"{what}: {value:,} is over the limit of {limit:,}; {remedy}.")


def fraction(name: str, value: Any) -> float:
    """Checks that `value` lies in [0, 1)."""
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < 1:
        hint = f"; for {value}% write {value / 100:g}" if is_number and 1 < value < 100 else ""
        raise ValueError(f"{name} must be a number in [0, 1), got {value!r}{hint}.")
    return float(value)


def one_of(name: str, value: Any, choices: Iterable[str]) -> str:
    choices = list(choices)
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}; {suggestion(str(value), choices)}")
    return value


def suggestion(given: str, choices: Iterable[str]) -> str:
    """The end of an error message: the nearest choice, or else all of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(given[:200].lower(), by_lowercase, n=1)
    if nearest:
        return f"did you mean {by_lowercase[nearest[0]]!r}?"
    return f"use one of {', '.join(by_lowercase.values())}." if by_lowercase else "there are none."
