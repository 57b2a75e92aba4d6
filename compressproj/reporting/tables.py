"""A report's tables, and their forms as plain text, Markdown and CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tabulate import tabulate

from compressproj.reporting import standings, text, timing
from compressproj.reporting.rows import Arm, Row

SAME, NOISY = "≈1×", "(noisy)"

Column = Callable[[Row], str]  # gives each row's cell


class Table(NamedTuple):
    """Cells are plain text. The first `labels` columns are words, and the others figures.

    `remarks` has a few words about each row, or is empty.
    """

    header: list[str]
    rows: list[list[str]]
    labels: int = 1
    remarks: Sequence[str] = ()

    @classmethod
    def of(cls, rows: Sequence[Row], columns: Mapping[str, Column], labels: int = 1) -> "Table":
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
        for index, remark in enumerate(self.remarks):
            rows[index] = (
                f"{rows[index]:{len(rule)}}  {text.line(remark)}" if remark else rows[index]
            )
        return "\n".join([header, rule, *rows])

    def markdown(self) -> str:
        rule = ["---" if i < self.labels else "--:" for i in range(len(self.header))]
        lines = [self.header, *self.rows]
        if any(self.remarks):
            rule.append("---")
            lines = [[*line, said] for line, said in zip(lines, ["", *self.remarks], strict=True)]
        header, *rows = (map(text.markdown, line) for line in lines)
        return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *rows])


def spreadsheet(rows: Sequence[Row], keys: Sequence[str]) -> str:
    """CSV, with an apostrophe before text that a spreadsheet would take for a formula."""

    def cell(value: object) -> object:
        risky = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
        return f"'{value}" if risky else value

    file = io.StringIO()
    csv.writer(file).writerows([keys, *([cell(row.get(key)) for key in keys] for row in rows)])
    return file.getvalue()


def figure(key: str, form: str) -> Column:
    """A column that formats each row's `key` by `form`, and is blank where a row lacks it."""
    return lambda row: "" if row.get(key) is None else form.format(row[key])


def digits(value: float, count: int = 3) -> str:
    """`count` significant digits, or all those before the point, up to nine."""
    is_whole = 10 ** (count - 1) - 0.05 <= abs(value) < 1e9
    return f"{value:,.0f}" if is_whole else f"{value:#.{count}g}"


def score(value: float) -> str:
    """A quality."""
    return digits(value, 4)


def size(row: Row, key: str = "stored_bytes") -> str:
    if (count := row.get(key)) is None:
        return ""
    unit, scale = ("MB", 1e6) if count >= 999_500 else ("kB", 1e3)
    return f"{digits(count / scale)} {unit}" if count >= 1000 else f"{count} B"


def timed(name: str, scale: float = 1) -> Column:
    """The median in milliseconds times `scale`, and half the distance between the quartiles."""

    def cell(row: Row) -> str:
        if row.get(f"{name}_ms") is None:
            return ""
        noise = timing.noise(row, name)
        mark = f" {NOISY}" if noise > timing.NOISY else ""
        return f"{digits(row[f'{name}_ms'] * scale)} ±{noise:.0%}{mark}"

    return cell


def gain(name: str, against: Row) -> Column:
    """How many times as fast each row is, by the timing `name`."""

    def cell(row: Row) -> str:
        if (found := timing.gain(row, against, name)) is None:
            return ""
        return SAME if found == 1 and row is not against else f"{found:.2f}×"

    return cell


def quality(split: str, key: str = "metric") -> Column:
    def cell(row: Row) -> str:
        found = row[key] or {}
        if row.get("diverged") and key == "metric" and split != "before":
            return "diverged"
        if found.get(split) is None:
            return ""
        return score(found[split]) + figure(f"{split}_spread", " ±{:.2g}")(found)

    return cell


def smaller_than_dense(arm: Arm) -> float | None:
    """The size of an arm with dense matrices over its own. It is None if its layers are unknown."""
    dense = sum(row["compression_ratio"] * row["stored_bytes"] for row in arm["layers"])
    return dense / arm["stored_bytes"] if dense else None


def overview(rows: Sequence[Row]) -> Table:
    """The standings: one size and one time for each row, against the first row."""
    baseline, name = rows[0], standings.metric(rows)["name"]
    bytes_, time = standings.costs(baseline)
    split = "test" if any(map(quality("test", "shipped_metric"), rows)) else "valid"

    def smaller(row: Row) -> str:
        if not row.get(bytes_):
            return ""
        ratio = baseline[bytes_] / row[bytes_] if rows[1:] else smaller_than_dense(row)
        return f"{ratio:.1f}×" if ratio else ""

    columns = {
        "model": figure("name", "{}"),
        f"valid {name}": quality("valid"),
        f"test {name}": quality("test"),
        f"{split}, as shipped": quality(split, "shipped_metric"),
        "size": lambda row: size(row, bytes_),
        "smaller": smaller,
        "µs a call": timed("shipped", 1000),
        **({"inference ms": timed(time)} if time == "inference" else {}),
        **({"faster": gain(time, baseline)} if rows[1:] else {}),
    }
    ranked = standings.ranked(rows)
    remarks = [_remark(row, rows) for row in ranked]
    return Table.of(ranked, columns)._replace(remarks=remarks)


def _remark(row: Row, rows: Sequence[Row]) -> str:
    """Says what a row of the standings is there for, and what is unusual about its file."""
    said = ["The baseline."] if row is rows[0] and rows[1:] else []
    if row.get("width"):
        said.append(f"Dense, with {row['width']}.")
    if row.get("role") == "stock":
        said.append("The fastest file without compressproj.")
    elif row.get("precision", "int8") != "int8":
        said.append(f"Its file is {'in ' * (row['precision'] == 'float32')}{row['precision']}.")
    return " ".join(filter(None, [*said, row.get("remark")]))


def in_tensorflow(arms: Sequence[Arm]) -> Table:
    columns = {
        "model": figure("name", "{}"),
        "path": lambda arm: {"stock": "plain", None: ""}.get(arm["path"], arm["path"]),
        "valid at step 0": quality("before"),
        "weights": figure("parameters", "{:,}"),
        "train ms": timed("train_step"),
        "train gain": gain("train_step", arms[0]),
        "inference ms": timed("inference"),
        "inference gain": gain("inference", arms[0]),
    }
    return Table.of(arms, columns, labels=2)


def layer_rows(arm: Arm) -> list[Row]:
    """The total is against the arm itself with dense matrices, as each layer is."""
    total = {"name": "total", "structure": "", "compression_ratio": smaller_than_dense(arm)}
    return [*arm["layers"], arm | total]


def layers(arm: Arm, baseline: Arm) -> Table:
    before = {} if arm is baseline else {row["name"]: row for row in layer_rows(baseline)}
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
        "gain": lambda row: gain("inference", before.get(row["name"], {}))(row),
    }
    return Table.of(layer_rows(arm), columns, labels=2)


def shipped(files: Sequence[Row]) -> Table:
    """All files. The gain of each of ours over the peer is split into its three factors."""
    name, peer = standings.metric(files)["name"], standings.peer(files)
    against = peer or files[0]

    def factor(source: str) -> Column:
        def cell(file: Row) -> str:
            faster, slower = standings.gain_steps(file, against, files).get(source, ({}, {}))
            return "" if faster is slower else gain("shipped", slower)(faster)

        return cell

    columns = {
        "shipped file": figure("name", "{}"),
        f"valid {name}": quality("valid"),
        f"test {name}": quality("test"),
        "size": lambda file: size(file, "shipped_bytes"),
        "µs a call": timed("shipped", 1000),
        "gain": gain("shipped", against),
        **{f"from {source}": factor(source) for source in ("kernels", "int8", "compression")},
    }
    return Table.of(files, columns)._replace(remarks=[f.get("remark", "") for f in files])
