"""Reads a config file, and lets flags override it."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .. import limits
from ..data import text
from .schema import Config, Shipping, Training, checked

_DEPTH = 8
# Python holds the bytes of an argument that are not UTF-8 as these surrogates.
_NOT_UTF8 = re.compile("[\udc80-\udcff]")
# A string that does not end is matched too, so that no part of a text is searched twice.
_STRING_OR_COMMENT = re.compile(
    r'"""(?:[^"\\]|\\.|"(?!""))*+"{0,5}'
    r"|'''(?:[^']|'(?!''))*+'{0,5}"
    r'|"(?:[^"\\\n]|\\.)*+"?'
    r"|'[^'\n]*+'?"
    r"|#[^\n]*+",
    re.DOTALL,
)
_VALID_ESCAPE = re.compile(r'\\(?:[btnfr"\\]|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[ \t]*+\r?\n)')
_DEEP_KEY = re.compile(r"\.[ \t]*+[\w-]++[ \t]*+" * _DEPTH)


def read(file: Path | None, overrides: Mapping[str, Any]) -> Config:
    """Reads a config. `overrides` has dotted keys, such as "training.steps"; None removes a key."""
    table = {} if file is None else _parse(text.read(file, limits.CONFIG_BYTES), str(file))
    where = "the flags" if file is None else str(file)
    for dotted, value in overrides.items():
        if _NOT_UTF8.search(json.dumps([dotted, value], ensure_ascii=False, default=str)):
            shown = os.fsencode(dotted + " = " + str(value)).decode("utf-8", "backslashreplace")
            raise ValueError(f"{shown} is not UTF-8; rename that file or folder, or type it anew.")
        *parents, key = dotted.split(".", _DEPTH)
        inner = table
        for parent in parents:
            if not isinstance(inner := inner.setdefault(parent, {}), dict):
                raise ValueError(f"Cannot set {dotted}, since {parent} is no table; edit {where}.")
        inner.pop(key, None)
        if value is not None:
            inner[key] = value
    if isinstance(found := table.get("format"), int) and found > 1:
        raise ValueError(f"{where} has the newer format {found}; upgrade compressproj.")
    if isinstance(table.get("arm"), dict):
        raise ValueError(f"{where} has a table [arm]; write [[arm]] above each arm.")
    config = checked(Config, table, where)
    checked(Training, config.training, "[training]")
    checked(Shipping, config.shipping, "[shipping]")
    if len(set(config.seeds)) < len(config.seeds):
        raise ValueError(f"seeds = {config.seeds} has one twice; remove it.")
    return config


def assignments(given: Sequence[str]) -> dict[str, Any]:
    """Reads the flags `--set key=value`. A value that is not valid TOML is taken for a string."""
    values = {}
    for each in given:
        key, equals, value = map(str.strip, each.partition("="))
        if not key or not equals:
            raise ValueError(f"Cannot read --set {each!r}; write such as --set training.batch=64.")
        try:
            values[key] = _parse(f"value = {value}", "--set")["value"]
        except ValueError:
            values[key] = value
    return values


def _parse(source: str, where: str) -> dict[str, Any]:
    too_deep = f"{where} nests deeper than the limit of {_DEPTH}; flatten it."
    # The parser's memory grows with the square of the parts of a dotted key.
    if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("text", source)):
        raise ValueError(too_deep)
    try:
        table = tomllib.loads(source)
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        remedy = "mend that line"
        if _has_stray_backslash(source):
            remedy = "put a path with backslashes in single quotes"
        elif set("“”‘’\xa0") & set(source):
            remedy = "replace its curly quotes or no-break spaces by plain ones"
        raise ValueError(f"{where} is not valid TOML: {error}; {remedy}.") from None
    if _is_deeper(table, _DEPTH):
        raise ValueError(too_deep)
    return table


def _has_stray_backslash(source: str) -> bool:
    """Says whether a string in double quotes has a backslash that begins no escape of TOML."""
    quoted = (found for found in _STRING_OR_COMMENT.findall(source) if found.startswith('"'))
    return any("\\" in _VALID_ESCAPE.sub("", string) for string in quoted)


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(item, depth - 1) for item in items)
