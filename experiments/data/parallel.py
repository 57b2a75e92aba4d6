"""Reads a parallel corpus: two files, in which line n of one translates line n of the other."""

from pathlib import Path

from compressproj.core.values import within_limit

from .. import limits
from . import text


def read(source: Path, target: Path) -> list[tuple[str, str]]:
    """Returns the pairs. It skips blank lines that cannot shift one file against the other."""
    files = (source, target)
    lines = [[line.strip() for line in text.read(file).rstrip().split("\n")] for file in files]
    filled = [[line for line in each if line] for each in lines]
    if len(filled[0]) != len(filled[1]) and len(lines[0]) != len(lines[1]):
        raise ValueError(
            f"{source} has {len(filled[0]):,} sentences and {target} has {len(filled[1]):,}; "
            "give one line to each sentence, in the same order in both."
        )
    if len(lines[0]) == len(lines[1]) or all(map(list.__ne__, lines, filled)):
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
