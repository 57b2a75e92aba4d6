"""Reads a text, and cuts it into parts for training, validation and testing."""

import codecs
import dataclasses
import hashlib
import re
import unicodedata
from pathlib import Path

import numpy as np

HELD_OUT = 20  # Validation and testing each take one part in this many, from the end.

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
    "utf-8-sig": (codecs.BOM_UTF8,),
}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """The parts hold indices into `vocabulary`."""

    name: str
    sha256: str
    vocabulary: str
    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray

    def unigram_perplexity(self) -> float:
        """On the test part, from the training part's counts plus one."""
        counts = np.bincount(self.train, minlength=len(self.vocabulary)) + 1
        return float(np.exp(-np.log(counts / counts.sum())[self.test].mean()))


def load(file: str | None, window: int) -> Corpus:
    """Without `file`, the topics of Python's own manual."""
    name = "Python's manual" if file is None else Path(file).name
    text = python_manual() if file is None else read(Path(file).expanduser())
    if len(text) < (least := HELD_OUT * (window + 2)):
        raise ValueError(
            f"{file} is too short, at {len(text)} characters; give a text of at least {least}."
        )
    codes, ids = np.unique(np.frombuffer(text.encode("utf-32-le"), "<u4"), return_inverse=True)
    held = len(text) // HELD_OUT
    parts = np.split(ids.astype(np.int32), [-2 * held, -held])
    return Corpus(name, hashlib.sha256(text.encode()).hexdigest(), "".join(map(chr, codes)), *parts)


def python_manual() -> str:
    from pydoc_data.topics import topics

    # Some topics repeat others, which would put held-out text into the training part.
    paragraphs = [p for key in sorted(topics) for p in topics[key].split("\n\n")]
    return "\n\n".join(dict.fromkeys(paragraphs))


def read(file: Path) -> str:
    """UTF-8, or what a byte-order mark names. Line ends and accents take one form."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise ValueError(
            f"Cannot read {file}: {error.strerror}; give --text a text file."
        ) from None
    encoding = next((name for name, marks in _MARKS.items() if data.startswith(marks)), "utf-8")
    if re.search("[\0-\6]", data.decode(encoding, "replace")):
        raise ValueError(
            f"{file} is binary, or UTF-16 without a byte-order mark; give plain text in UTF-8."
        )
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{file} is not {error.encoding.upper()} text (byte {data[error.start]:#x} at offset "
            f"{error.start}); save it with the encoding UTF-8."
        ) from None
    if not text.strip():
        raise ValueError(f"{file} is empty; give --text a file with some text.")
    return unicodedata.normalize("NFC", re.sub(r"\r\n?", "\n", text))
