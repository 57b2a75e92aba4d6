"""Escapes users' text, so that a terminal, Markdown and HTML show it as it was written."""

import re

# Control characters, the line separators, halves of surrogate pairs, and what else XML forbids.
_UNSHOWABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]")
_MARKUP = re.compile(
    r"""[\\`*\[\]|~$\#]
    | (?<![^\W_])_ | _(?![^\W_])  # Within a word an underscore is no emphasis.
    | ^[-+](?=[- ]|$)             # a bullet or a rule
    | :(?=//) | (?<=www)\.        # GitHub would make a link, and show the backslashes in it.
    """,
    re.VERBOSE,
)
# A message quotes the exception behind it as "(TypeError: ...)", by `recording.one_line`.
_CAUSE = re.compile(r" \([A-Z]\w*: .*\)(?=[.;])")


def line(text: object) -> str:
    """The text on one line. What no font can show is spelt as Python spells it, such as `\\x1b`."""
    return _UNSHOWABLE.sub(lambda found: ascii(found[0])[1:-1], str(text))


def markdown(text: object) -> str:
    """The text, escaped for a paragraph, a heading, an item of a list or a cell of a table."""
    escaped = _MARKUP.sub(r"\\\g<0>", line(text))
    escaped = re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped)  # a numbered list
    escaped = escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Spaces at the ends would be dropped.
    return re.sub(r"^[\s\ufeff]|[\s\ufeff]$", lambda found: f"&#{ord(found[0])};", escaped)


def for_html(value: object) -> object:
    """A page can show tabs and new lines. Jinja escapes the rest; its own markup passes."""
    if type(value) is not str:
        return value
    return re.sub(r"[^\t\n]+", lambda found: line(found[0]), value)


def without_cause(note: str) -> str:
    """A note without the raw exception that it may quote, which `report.json` alone keeps."""
    plain = _CAUSE.sub("", note)
    return note if plain == note else f"{plain} The error is in report.json."
