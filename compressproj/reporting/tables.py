"""A report's tables, and their forms as plain text, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from compressproj.reporting import text
from compressproj.reporting.rows import Arm, Row


class Table(NamedTuple):
    """Cells are plain text. The first `labels` columns are words, and the others figures."""

    header: list[str]
    rows: list[list[str]]
    labels: int = 1

    @classmethod
    def of(
        cls, rows: Sequence[Row], columns: Mapping[str, Callable[[Row], str]], labels: int = 1
    ) -> "Table":
        """Leaves out the columns of figures that no row has."""
        kept = {}
        for index, (title, cell) in enumerate(columns.items()):
            cells = [cell(row) for row in rows]
            if index < labels or any(cells):
                kept[title] = cells
        return cls(list(kept), [list(row) for row in zip(*kept.values(), strict=True)], labels)

    def text(self) -> str:
        # The header goes in as a row, since `tabulate` would widen its columns by two spaces.
        ruled = tabulate(
            [[text.line(cell) for cell in row] for row in [self.header, *self.rows]],
            colalign=["left" if i < self.labels else "right" for i in range(len(self.header))],
            disable_numparse=True,  # An arm named "1e3" or "007" stays so.
            preserve_whitespace=True,
        )
        rule, header, *rows, _ = ruled.split("\n")
        return "\n".join([header, rule, *rows])

    def markdown(self) -> str:
        rule = ["---" if i < self.labels else "--:" for i in range(len(self.header))]
        header, *rows = (map(text.markdown, row) for row in [self.header, *self.rows])
        return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *rows])


def spreadsheet(rows: Sequence[Row], keys: Sequence[str]) -> str:
    """CSV, with an apostrophe before text that a spreadsheet would take for a formula."""

    def cell(value: object) -> object:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    file = io.StringIO()
    csv.writer(file).writerows([keys, *([cell(row.get(key)) for key in keys] for row in rows)])
    return file.getvalue()


def figure(key: str, form: str) -> Callable[[Row], str]:
    """A column that formats each row's `key` by `form`, and is blank where a row lacks it."""
    return lambda row: "" if row.get(key) is None else form.format(row[key])


def digits(value: float) -> str:
    """Three significant digits, or all those before the point."""
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def size(row: Row, key: str = "stored_bytes") -> str:
    if (count := row[key]) is None:
        return ""
    unit, scale = ("MB", 1e6) if count >= 999_500 else ("kB", 1e3)
    return f"{digits(count / scale)} {unit}" if count >= 1000 else f"{count} B"


def timed(name: str, scale: float = 1) -> Callable[[Row], str]:
    """The median in milliseconds times `scale`, and half the distance between the quartiles."""

    def cell(row: Row) -> str:
        if row.get(f"{name}_ms") is None:
            return ""
        low, high = row[f"{name}_spread_ms"]
        median = row[f"{name}_ms"]
        return f"{digits(median * scale)} ±{(high - low) / 2 / median:.0%}"

    return cell


def qualities(rows: Sequence[Row]) -> dict[str, Callable[[Row], str]]:
    """The columns for the rows' metric."""
    metric = next((row["metric"]["name"] for row in rows if row["metric"]), "quality")

    def quality(split: str) -> Callable[[Row], str]:
        def cell(row: Row) -> str:
            found = row["metric"] or {}
            if row.get("diverged") and split != "before":
                return "diverged"
            return figure(split, "{:.4g}")(found) + figure(f"{split}_spread", " ±{:.2g}")(found)

        return cell

    return {
        "valid at step 0": quality("before"),
        f"valid {metric}": quality("valid"),
        f"test {metric}": quality("test"),
    }


def arms(rows: Sequence[Arm]) -> Table:
    columns = {
        "arm": figure("name", "{}"),
        "path": figure("path", "{}"),
        **qualities(rows),
        "weights": figure("parameters", "{:,}"),
        "size": size,
        "smaller": figure("compression_ratio", "{:.1f}×"),
        "train ms": timed("train_step"),
        "train gain": figure("train_speedup", "{:.2f}×"),
        "inference ms": timed("inference"),
        "inference gain": figure("inference_speedup", "{:.2f}×"),
    }
    return Table.of(rows, columns, labels=2)


def layer_rows(arm: Arm) -> list[Row]:
    return [*arm["layers"], {**arm, "name": "total", "structure": ""}]


def layers(arm: Arm) -> Table:
    columns = {
        "layer": figure("name", "{}"),
        "structure": figure("structure", "{}"),
        "weights": figure("parameters", "{:,}"),
        "sparsity": figure("sparsity", "{:.1%}"),
        "size": size,
        "smaller": figure("compression_ratio", "{:.1f}×"),
        "multiply-adds": figure("multiply_adds", "{:,}"),
        "error": figure("error", "{:.1%}"),
        "inference ms": timed("inference"),
        "gain": figure("inference_speedup", "{:.2f}×"),
    }
    return Table.of(layer_rows(arm), columns, labels=2)


def shipped(files: Sequence[Row]) -> Table:
    columns = {
        "shipped file": figure("name", "{}"),
        **qualities(files),
        "size": lambda file: size(file, "shipped_bytes"),
        "µs a call": timed("shipped", 1000),
        "gain": figure("shipped_speedup", "{:.2f}×"),
    }
    return Table.of(files, columns)
