"""A finished report: plain data, which can be printed, written and read back."""

import base64
import copy
import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from compressproj.core import files
from compressproj.core.checks import within_limit
from compressproj.reporting import machine, pareto, sentences, tables, text
from compressproj.reporting.rows import Arm, Row

FORMAT = 1
MAX_BYTES = 2_000_000_000
FILES = ("report.json", "report.md", "report.html", "report.csv")

_CSV = (
    *("arm", "name", "structure", "parameters", "dense_parameters", "sparsity", "stored_bytes"),
    *("compression_ratio", "multiply_adds", "error", "inference_ms", "inference_speedup"),
)
_CURVES = ("arm", "seed", "step", "metric", "value", "target_sparsity", "actual_sparsity")
_RATIOS = {
    "compression_ratio": "stored_bytes",
    "train_speedup": "train_step_ms",
    "inference_speedup": "inference_ms",
}
_METHOD = (
    "Ratios are against the first arm; a layer's size is against that layer stored dense. Sizes "
    "are of the frozen model, indices included. Multiply-adds are for one input vector a matrix. "
    "The error is that of a layer's matrices against the baseline's, in the Frobenius norm.",
    "Times are measured with the arms taking turns, after a warm-up: the median, ± half the "
    "distance between the quartiles.",
)


class Report:
    """A report holds the measured sizes, times and quality of the models that were compared.

    `cp.report` returns one. Print it to see its tables, show it in a notebook to see its plots too,
    or `write` it to files. A report has no public attributes: `to_dict` gives all its figures. Each
    model compared is called an arm, and ratios are against the first arm.

    Examples:
        >>> layer = cp.ProjectionLayer(16, cp.Pruned(0.75), input_dim=16, use_bias=False)
        >>> report = cp.report(layer, training=False, shipped=False)
        >>> report.to_dict()["arms"][0]["sparsity"]
        0.75
    """

    def __init__(self, data: Mapping[str, Any]) -> None:
        self._data = _plain(data)

    @classmethod
    def of(
        cls,
        title: str,
        summary: str,
        arms: Sequence[Arm],
        notes: Sequence[str] = (),
        **more: Any,
    ) -> "Report":
        """Adds each arm's ratios to the first, and names what became slower."""
        blank = dict.fromkeys(["path", "metric", *_RATIOS.values()])
        filled: list[Arm] = [blank | dict(arm) for arm in arms]
        for arm in filled:
            for ratio, key in _RATIOS.items():
                arm[ratio] = filled[0][key] / arm[key] if filled[0][key] and arm[key] else None
        fronts = {c: [arm["name"] for arm in pareto.front(filled, c)] for c in pareto.COSTS}
        if any(fronts.values()):
            more["pareto"] = fronts
        head = {"format": FORMAT, "title": title, "summary": summary, "machine": machine.describe()}
        notes = [*notes, *sentences.findings(filled, fronts)]
        return cls({**head, **more, "notes": notes, "arms": filled})

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> "Report":
        """From a `report.json`, or the folder that holds one."""
        file = Path(path, FILES[0]) if Path(path).is_dir() else Path(path)
        remedy = "give the folder of a run or of report.write()"
        if not file.is_file():
            raise ValueError(f"{file} does not exist; {remedy}.")
        within_limit(f"The bytes of {file}", file.stat().st_size, MAX_BYTES, remedy)
        try:
            report = cls(json.loads(file.read_bytes()))
            found = report._data["format"]
            if found == FORMAT:
                report.markdown()  # Rendering reads every key that is needed.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{file} is not a whole report ({cause}); {remedy}.") from None
        files.check_format(file, found, FORMAT)
        return report

    def to_dict(self) -> dict[str, Any]:
        """Returns the report's figures as plain data.

        Returns:
            A copy of what `report.json` holds. Its keys include `title`, `summary`, `machine`,
                `notes` and `arms`, which lists the models with their totals and their `layers`.
                A figure that was not measured is None or absent.
        """
        return copy.deepcopy(self._data)

    def write(self, folder: str | os.PathLike[str]) -> None:
        """Writes the report as `report.json`, `report.md`, `report.html` and `report.csv`.

        Any plots go to `plots/` as SVG and PDF, and any learning curves go to `curves.csv`. The
        files of an earlier report in the folder are replaced.

        Args:
            folder: The folder to write to, which is made if it does not exist.

        Raises:
            OSError: If the folder cannot be written to.
        """
        from compressproj.reporting import plots  # Matplotlib is slow to import.

        arms = self._data["arms"]
        rows = [{**row, "arm": arm["name"]} for arm in arms for row in tables.layer_rows(arm)]
        data, pictures = json.dumps(self._data, indent=1) + "\n", self._plots(plots.FORMATS)
        texts = data, self.markdown(), self._html(True, pictures), tables.spreadsheet(rows, _CSV)
        replaces_one = Path(folder, FILES[0]).is_file()
        for name, content in zip(FILES, texts, strict=True):
            files.write_text(Path(folder, name), content)
        _write_curves(Path(folder, "curves.csv"), list(_curves(arms)))
        for title, format in itertools.product(plots.PLOTS, plots.FORMATS):
            file = Path(folder, plots.file_name(title, format))
            if title in pictures:
                with files.replacing(file) as draft:
                    draft.write_bytes(pictures[title][format])
            elif replaces_one and file.is_file():  # The plot was that report's.
                file.unlink()

    def markdown(self) -> str:
        data, escaped = self._data, text.markdown
        parts = [f"# {escaped(data['title'])}", escaped(data["summary"])]
        parts += [tables.arms(data["arms"]).markdown()]
        parts += [_bullets(data["notes"])]
        if shipped := data.get("shipped"):
            parts += ["## As shipped", escaped(sentences.shipped_call(shipped))]
            parts += [tables.shipped(shipped["files"]).markdown()] if shipped["files"] else []
            parts += [_bullets(sentences.shipped_gains(shipped))]
        parts += ["## Layers"]
        for arm in data["arms"]:
            parts += [f"### {escaped(arm['name'])}", tables.layers(arm).markdown()]
            parts += [_bullets(sentences.loops(arm))]
        parts += ["## Method", *map(escaped, self._method())]
        return "\n\n".join(filter(None, parts)) + "\n"

    def __repr__(self) -> str:
        data = self._data
        notes = [*sentences.loops_of_all(data["arms"]), *data["notes"]]
        parts = [tables.arms(data["arms"]).text(), "\n".join(map(text.line, notes))]
        if "run" not in data:
            parts.insert(0, tables.layers(data["arms"][-1]).text())
        if shipped := data.get("shipped"):
            parts += [tables.shipped(shipped["files"]).text()] if shipped["files"] else []
            lines = filter(
                None, [sentences.shipped_call(shipped), *sentences.shipped_gains(shipped)]
            )
            parts += ["\n".join(map(text.line, lines))]
        return "\n\n".join(filter(None, parts))

    def _repr_html_(self) -> str:
        return self._html(False, self._plots(["svg"]))

    def _plots(self, formats: Sequence[str]) -> dict[str, dict[str, bytes]]:
        from compressproj.reporting import plots

        shipped = self._data.get("shipped", {}).get("files")
        of_shipped = plots.drawn(shipped, formats) if shipped else {}
        return of_shipped | plots.drawn(self._data["arms"], formats)

    def _html(self, whole: bool, pictures: Mapping[str, Mapping[str, bytes]]) -> str:
        import jinja2

        source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
        data, as_shipped = self._data, None
        if shipped := data.get("shipped"):
            table = tables.shipped(shipped["files"])
            as_shipped = sentences.shipped_call(shipped), table, sentences.shipped_gains(shipped)
        return jinja2.Template(source, autoescape=True, finalize=text.for_html).render(
            {key: data[key] for key in ("title", "summary", "notes")},
            whole=whole,
            arms=tables.arms(data["arms"]),
            shipped=as_shipped,
            layers=[(arm, tables.layers(arm), sentences.loops(arm)) for arm in data["arms"]],
            plots={k: base64.b64encode(v["svg"]).decode() for k, v in pictures.items()},
            method=self._method(),
        )

    def _method(self) -> list[str]:
        return [*_METHOD, machine.sentence(self._data["machine"])]


def _bullets(lines: Sequence[str]) -> str:
    return "\n".join(f"- {text.markdown(line)}" for line in lines)


def _write_curves(file: Path, curves: Sequence[Row]) -> None:
    """Without curves, removes an earlier report's file, whose header tells it from a user's."""
    table = tables.spreadsheet(curves, _CURVES)
    if curves:
        files.write_text(file, table)
    elif file.is_file() and file.read_bytes().startswith(table.encode()):
        file.unlink()


def _curves(arms: Sequence[Arm]) -> Iterator[Row]:
    """One row for each value of each curve."""
    for arm in arms:
        valid = f"valid {(arm['metric'] or {}).get('name', 'quality')}"
        names = {"loss": "loss", "valid": valid, "learning_rate": "learning rate"}
        for trial in arm.get("seeds") or [arm]:
            for point, key in itertools.product(trial.get("history", []), names):
                if point.get(key) is not None:
                    place = [arm["name"], trial.get("seed"), point["step"], names[key]]
                    values = [point[key], point.get("target"), point["sparsity"]]
                    yield dict(zip(_CURVES, place + values, strict=True))


def _plain(value: Any) -> Any:
    """JSON has no NaN and no infinity: those become None."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
