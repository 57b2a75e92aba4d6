"""What a report shows, and in which order: first the answer, and then the evidence, folded."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from compressproj.reporting import machine, sentences, standings, tables, text
from compressproj.reporting.rows import Row

# The titles of the plots of quality. All other plots are curves over the steps.
SHIPPED_TIME, SIZE = "Quality against shipped time", "Quality against size"
SPEED = "Quality against speed"

_PATHS = {
    "native": "The path native is compressproj's kernels.",
    "einsum": "The path einsum is TensorFlow's ops on compressed matrices.",
    "stock": "The path plain is TensorFlow's ops on dense matrices.",
}
_FILES = (
    "A file runs in compressproj's runtime unless it names another. Here the gain is over {}, and "
    "is split into what comes from the runtime's kernels, from int8 and from the model itself."
)
_LAYERS = (
    "These are the layers of the frozen Keras models, before any export. “Smaller” is against the "
    "same layer with dense matrices. Multiply-adds are for one input vector a matrix. The error is "
    "that of a layer's matrices against the baseline's, in the Frobenius norm."
)
_METHOD = (
    "Times are measured with the models taking turns, after a warm-up: the median, ± half the "
    "distance between the quartiles. A gain counts only if those ranges do not overlap.",
    "An interval is Student's, of the differences between two models of the same seed. It covers "
    "the luck of training, and not that of the test data.",
)


class Block(NamedTuple):
    """A part of a section. Claims, flags and notes are lists, and only HTML shows pictures."""

    kind: Literal["claims", "flags", "notes", "table", "text", "heading", "plots", "patterns"]
    content: Any

    def text(self) -> str:
        if self.kind == "table":
            return self.content.text()
        mark = "- " if self.kind == "claims" and self.content[1:] else ""
        return "\n".join(mark + text.line(line) for line in self._lines())

    def markdown(self) -> str:
        if self.kind == "table":
            return self.content.markdown()
        mark = {"text": "", "heading": "### ", "flags": "* "}.get(self.kind, "- ")
        return "\n".join(mark + text.markdown(line) for line in self._lines())

    def _lines(self) -> list[str]:
        if self.kind in ("plots", "patterns"):
            return []
        lines = self.content if isinstance(self.content, list) else [self.content]
        return [f"Warning: {line}" if self.kind == "flags" else str(line) for line in lines]


class Section(NamedTuple):
    title: str
    blocks: list[Block]


def sections(report: Mapping[str, Any], plots: Collection[str] = ()) -> list[Section]:
    """All sections but the first are folded in HTML. `plots` has the titles of those drawn."""
    arms = report["arms"]
    quality = [title for title in (SHIPPED_TIME, SPEED, SIZE) if title in plots]
    curves = [title for title in plots if title not in quality]
    layers = [Block("text", _LAYERS)]
    for arm in arms:
        layers += [Block("heading", str(arm["name"])), *_layers(arm, arms), Block("patterns", arm)]
    method = [report["summary"], *_METHOD, machine.sentence(report["machine"])]
    found = {
        "Verdict": [*_answer(report), Block("plots", quality[:1]), _notes(report)],
        "Every shipped file": _files(report),
        "Times in TensorFlow": _in_tensorflow(arms),
        "Curves and other plots": [Block("plots", [*quality[1:], *curves])],
        "Layers": layers,
        "Data and method": [Block("text", line) for line in method],
    }
    kept = {title: [block for block in blocks if block.content] for title, blocks in found.items()}
    return [Section(title, blocks) for title, blocks in kept.items() if blocks]


def printed(report: Mapping[str, Any]) -> list[Block]:
    """What a terminal shows. A run has too many files and layers for that, and has its page."""
    arms = report["arms"]
    blocks = [*_answer(report), _notes(report), *_in_tensorflow(arms)]
    if "run" not in report:
        blocks += [*_files(report), _layers(arms[-1], arms)[0]]
    return [*blocks, Block("notes", sentences.loops_of_all(arms))]


def _answer(report: Mapping[str, Any]) -> list[Block]:
    rows = standings.of(report)
    return [
        Block("claims", sentences.verdict(rows, is_run="run" in report)),
        Block("flags", report.get("flags", [])),
        *_explained(tables.overview(rows), sentences.about_standings(report, rows)),
    ]


def _notes(report: Mapping[str, Any]) -> Block:
    """The notes that have no other place."""
    placed = {*report.get("flags", []), *sentences.in_tensorflow(report["arms"])}
    notes = [*report["notes"], *report.get("shipped", {}).get("notes", [])]
    return Block("notes", [text.without_cause(note) for note in notes if note not in placed])


def _files(report: Mapping[str, Any]) -> list[Block]:
    if not (files := report.get("shipped", {}).get("files")):
        return []
    against = standings.peer(files) or files[0]
    return _explained(tables.shipped(files), _FILES.format(against["name"]))


def _in_tensorflow(arms: Sequence[Row]) -> list[Block]:
    """There is nothing if nothing was timed, or if the arms are exports, which have no weights."""
    paths = [said for path, said in _PATHS.items() if any(arm["path"] == path for arm in arms)]
    if not paths:
        return []
    about = " ".join(["These times are of one batch in TensorFlow, before any export.", *paths])
    notes = Block("notes", sentences.in_tensorflow(arms))
    return [*_explained(tables.in_tensorflow(arms), about), notes]


def _layers(arm: Row, arms: Sequence[Row]) -> list[Block]:
    return [*_explained(tables.layers(arm, arms[0]), ""), Block("notes", sentences.loops(arm))]


def _explained(table: tables.Table, about: str) -> list[Block]:
    return [Block("table", table), Block("text", f"{about} {sentences.about_marks(table)}".strip())]
