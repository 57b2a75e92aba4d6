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
from compressproj.reporting import machine, page, sentences, standings, tables, text, verdicts
from compressproj.reporting.rows import Arm, Row

FORMAT = 1
MAX_BYTES = 2_000_000_000
FILES = ("report.json", "report.md", "report.html", "report.csv")

_QUALITY = ("valid", "valid_spread", "test", "test_spread")
_CSV = (
    *("arm", "name", "structure", "parameters", "dense_parameters", "sparsity", "stored_bytes"),
    *("compression_ratio", "multiply_adds", "error", "inference_ms", "inference_speedup"),
    *("train_step_ms", "metric", *_QUALITY, *(f"shipped_{key}" for key in _QUALITY)),
    *("shipped_bytes", "shipped_ms", "shipped_speedup", "control", "by", "cost_ratio"),
    *("difference", "interval_low", "interval_high", "conclusion"),
)
_CURVES = ("arm", "seed", "step", "metric", "value", "target_sparsity", "actual_sparsity")
_RATIOS = {
    "compression_ratio": "stored_bytes",
    "train_speedup": "train_step_ms",
    "inference_speedup": "inference_ms",
}


class Report:
    """A report holds the measured sizes, times and quality of the models that were compared.

    `cp.report` returns one. Print it to see its verdict and tables, show it in a notebook to see
    its plots too, or `write` it to files. A report has no public attributes: `to_dict` gives all
    its figures. Each model compared is called an arm, and ratios are against the first arm.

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
        flags: Sequence[str] = (),
        **more: Any,
    ) -> "Report":
        """Adds each arm's ratios to the first, the verdicts and the Pareto fronts.

        `flags` are the notes on what went wrong, which stand beside the verdict.
        """
        blank = dict.fromkeys(["path", "metric", *_RATIOS.values()])
        filled: list[Arm] = [blank | dict(arm) for arm in arms]
        for arm in filled:
            for ratio, key in _RATIOS.items():
                arm[ratio] = filled[0][key] / arm[key] if filled[0][key] and arm[key] else None
        rows = standings.of(_plain({**more, "arms": filled}))
        if any((fronts := standings.fronts(rows)).values()):
            more["pareto"] = fronts
        head = {"format": FORMAT, "title": title, "summary": summary, "machine": machine.describe()}
        judged = {"verdicts": verdicts.of(rows), "flags": flags}
        notes = [*flags, *notes, *sentences.in_tensorflow(filled)]
        return cls({**head, **judged, **more, "notes": notes, "arms": filled})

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
                `verdicts`, `notes` and `arms`, which lists the models with their totals and their
                `layers`. A figure that was not measured is None or absent.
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

        arms, rows = self._data["arms"], list(_spreadsheet_rows(self._data))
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
        parts = [f"# {text.markdown(self._data['title'])}"]
        for section in page.sections(self._data):
            parts += [f"## {section.title}", *(block.markdown() for block in section.blocks)]
        return "\n\n".join(filter(None, parts)) + "\n"

    def __repr__(self) -> str:
        return "\n\n".join(filter(None, (block.text() for block in page.printed(self._data))))

    def _repr_html_(self) -> str:
        return self._html(False, self._plots(["svg"]))

    def _plots(self, formats: Sequence[str]) -> dict[str, dict[str, bytes]]:
        from compressproj.reporting import plots

        return plots.drawn(standings.of(self._data), formats)

    def _html(self, whole: bool, pictures: Mapping[str, Mapping[str, bytes]]) -> str:
        import jinja2

        source = Path(__file__).with_name("report.html.jinja").read_text("utf-8")
        return jinja2.Template(source, autoescape=True, finalize=text.for_html).render(
            title=self._data["title"],
            whole=whole,
            sections=page.sections(self._data, pictures.keys()),
            plots={k: base64.b64encode(v["svg"]).decode() for k, v in pictures.items()},
        )


def _spreadsheet_rows(data: Mapping[str, Any]) -> Iterator[Row]:
    """Each arm's layers, and then its total, which has its quality, its file and its verdict."""
    rows = standings.of(data)
    judged = {verdict["arm"]: verdict for verdict in reversed(verdicts.of(rows))}
    for arm in (row for row in rows if "role" not in row):
        *layers, total = tables.layer_rows(arm)
        total |= {"compression_ratio": arm["compression_ratio"]} if data["arms"][1:] else {}
        total |= {f"shipped_{key}": value for key, value in (arm["shipped_metric"] or {}).items()}
        total |= {key: (arm["metric"] or {}).get(key) for key in _QUALITY}
        total["metric"] = (arm["metric"] or {}).get("name")
        if verdict := judged.get(arm["name"]):
            low, high = verdict["interval"] or (None, None)
            total |= verdict | {"interval_low": low, "interval_high": high}
        yield from (row | {"arm": arm["name"]} for row in [*layers, total])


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
