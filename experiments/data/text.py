"""Reads a text file or a parallel corpus, however an editor has saved it."""

import codecs
import re
import unicodedata
from pathlib import Path

from compressproj.core.checks import within_limit

from .. import limits

MANUAL_COPY = "python-manual.txt"  # A run keeps the manual in its folder under this name.

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


def read(file: Path, limit: int = limits.TEXT_BYTES) -> str:
    """Decodes UTF-8, or what a byte-order mark names, and normalises line ends and accents."""
    data = _bytes(file, limit)
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8")
    binary = f"{file} is binary, or UTF-16 without a byte-order mark; give plain text in UTF-8."
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            binary
            if encoding == "utf-8" and b"\0" in data
            else f"{file} is not {error.encoding.upper()} text (byte {data[error.start]:#x} at "
            f"offset {error.start}); save it with the encoding UTF-8."
        ) from None
    if any(chr(code) in text for code in range(7)):
        raise ValueError(binary)
    text = text.replace("\ufeff", "")  # Files that were joined have marks inside.
    if not text or text.isspace():
        raise ValueError(f"{file} is empty; give a file with some text.")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))


def read_parallel(source: Path, target: Path) -> list[tuple[str, str]]:
    """Returns the pairs of two files, in which line n of one translates line n of the other.

    Blank lines are skipped where that cannot shift one file against the other.
    """
    files = (source, target)
    lines = [[line.strip() for line in read(file).rstrip().split("\n")] for file in files]
    filled = [[line for line in each if line] for each in lines]
    if len(filled[0]) != len(filled[1]) and len(lines[0]) != len(lines[1]):
        raise ValueError(
            f"{source} has {len(filled[0]):,} sentences and {target} has {len(filled[1]):,}; "
            "give one line to each sentence, in the same order in both."
        )
    both_have_blanks = lines[0] != filled[0] and lines[1] != filled[1]
    if len(lines[0]) == len(lines[1]) or both_have_blanks:
        for number, pair in enumerate(zip(*lines, strict=False), 1):
            if any(pair) and not all(pair):
                blank, other = files if pair[1] else files[::-1]
                raise ValueError(
                    f"Line {number} of {blank} is blank, but not that of {other}; "
                    "fill it in, or remove that line from both."
                )
    for file, sentences in zip(files, filled, strict=True):
        longest = max(len(sentence.split(None, limits.SENTENCE_WORDS)) for sentence in sentences)
        what = f"The words in a line of {file}"
        within_limit(what, longest, limits.SENTENCE_WORDS, "give one sentence a line")
    return list(zip(*filled, strict=True))


def python_manual() -> str:
    from pydoc_data.topics import topics

    # Some topics repeat others, which would put held-out text into the training part.
    paragraphs = [p for key in sorted(topics) for p in topics[key].split("\n\n")]
    return unicodedata.normalize("NFC", "\n\n".join(dict.fromkeys(paragraphs)))


def _bytes(file: Path, limit: int) -> bytes:
    data, what = bytearray(), f"The bytes of {file}"
    try:
        within_limit(what, file.stat().st_size, limit, "give a part of it")
        with file.open("rb") as stream:
            while piece := stream.read(1 << 20):  # A pipe has no size.
                data += piece
                within_limit(what, len(data), limit, "give a part of it")
    except OSError as error:
        raise ValueError(f"Cannot read {file}: {error.strerror}; give a text file.") from None
    return bytes(data)
