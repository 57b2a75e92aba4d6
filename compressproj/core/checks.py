"""Checks of arguments and of limits, whose errors say what to do."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any

MAX_STORED = 2**33  # numbers, in the variables of one matrix
MAX_BLOCKS = 2**31 - 1  # Blocks are counted in 32 bits.


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")
    within_limit(name, int(value), 2**63 - 1, "give a smaller number")
    return int(value)


def within_limit(what: str, value: int, limit: int, remedy: str) -> None:
    """Raises before any memory is taken for too large a size. `docs/limits.md` lists the limits."""
    if value > limit:
        raise ValueError(f"{what}: {value:,} is over the limit of {limit:,}; {remedy}.")


def check_stored(count: int, shape: object) -> None:
    within_limit(f"The numbers in a {shape} matrix", count, MAX_STORED, "give smaller sizes")


def check_blocks(which: str, count: int) -> None:
    within_limit(f"The blocks {which}", count, MAX_BLOCKS, "use larger blocks")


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
