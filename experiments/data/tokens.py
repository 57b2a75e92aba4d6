"""Turns texts into indices, by character or by word."""

import array
import collections
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

END, UNKNOWN = "<eos>", "<unk>"
_PIECE = 1 << 20  # This many characters are worked on together, which bounds the scratch memory.


def characters(texts: Sequence[str]) -> tuple[list[str], list[np.ndarray]]:
    """The characters of all the texts, and each text as indices into those."""
    parts, seen = [np.empty(len(text), np.int32) for text in texts], np.zeros(0x110000, bool)
    pieces = [
        (t, p, i) for t, p in zip(texts, parts, strict=True) for i in range(0, len(t), _PIECE)
    ]
    for text, part, i in pieces:
        part[i : i + _PIECE] = np.frombuffer(text[i : i + _PIECE].encode("utf-32-le"), "<i4")
        seen[part[i : i + _PIECE]] = True
    indices = np.cumsum(seen, dtype=np.int32) - 1
    for _, part, i in pieces:
        part[i : i + _PIECE] = indices[part[i : i + _PIECE]]
    return [chr(code) for code in np.flatnonzero(seen)], parts


def words(text: str) -> Iterator[str]:
    """Splits `text` at white space, and yields `END` after each line that is not blank."""
    for line in re.finditer(r"\S[^\n]*", text):
        if line.end() - line.start() < _PIECE:
            yield from line[0].split()
        else:
            yield from (word[0] for word in re.compile(r"\S+").finditer(text, *line.span()))
        yield END


class Vocabulary:
    """Numbers the `special` words, then the most frequent. All other words are `UNKNOWN`."""

    def __init__(
        self, seen: Iterable[str], special: Sequence[str], size: int, min_count: int
    ) -> None:
        counts = collections.Counter(seen)
        frequent = (word for word, count in counts.most_common(size) if count >= min_count)
        self.words = list(dict.fromkeys([UNKNOWN, *special, *frequent]))[:size]
        self.words.insert(len(special), self.words.pop(0))
        self._indices = {word: index for index, word in enumerate(self.words)}
        self.unknown = sum(count for word, count in counts.items() if word not in self._indices)

    def encode(self, given: Iterable[str]) -> np.ndarray:
        indices = map(self._indices.get, given, itertools.repeat(self._indices[UNKNOWN]))
        return np.frombuffer(array.array("i", indices), np.int32)


def log_frequencies(ids: np.ndarray, size: int) -> np.ndarray:
    """Returns the log frequency of each index below `size`, from its count plus one.

    A softmax that starts with these as its bias learns sooner: Adam at a high rate would otherwise
    saturate the layers below in order to make them.
    """
    pieces = (ids[i : i + _PIECE] for i in range(0, len(ids), _PIECE))
    counts = sum((np.bincount(piece, minlength=size) for piece in pieces), np.ones(size))
    return np.log(counts / counts.sum())
