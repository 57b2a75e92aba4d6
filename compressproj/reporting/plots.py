"""A report's plots."""

import functools
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Text

from compressproj.reporting import page, pareto, standings, text
from compressproj.reporting.rows import Arm, Row

FORMATS = ("svg", "pdf")

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ["#000000", "#e69f00", "#56b4e9", "#009e73", "#d55e00", "#cc79a7", "#0072b2"]
_MARKERS = "osD^vPX*"
_LEGEND = 40  # entries
_SHOWN = " "  # This goes before a label, which Matplotlib would hide if it began with "_".
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # An arm's name may hold dollar signs.
    "text.usetex": False,
    "svg.fonttype": "none",  # Text stays text, which a browser shows in any script.
    "pdf.fonttype": 42,  # Publishers refuse Type 3.
    "svg.hashsalt": "compressproj",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def drawn(arms: Sequence[Arm], formats: Sequence[str]) -> dict[str, dict[str, bytes]]:
    """The plots that the rows of the standings have figures for, by title and format."""
    plots: dict[str, dict[str, bytes]] = {}
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables show the name.
        for title, draw in PLOTS.items():
            figure = Figure(
                figsize=(5.4, 3.2 + 0.085 * min(len(arms), _LEGEND)), layout="constrained"
            )
            draw(figure.subplots(), arms)
            if lines := list(figure.axes[0].lines):
                _legend(figure, lines)
                plots[title] = {format: _saved(figure, format) for format in formats}
    return plots


def file_name(title: str, format: str) -> str:
    """The path of a plot within a report's folder."""
    return f"plots/{title.lower().replace(' ', '-')}.{format}"


def _legend(figure: Figure, lines: Sequence[Line2D]) -> None:
    shown = lines[:_LEGEND]
    labels = [str(line.get_label()) for line in shown]
    if len(lines) > _LEGEND:
        labels[-1] += f" (and {len(lines) - _LEGEND} more)"
    legend = figure.legend(shown, labels, loc="outside lower center", ncols=2, frameon=False)
    for entry in legend.get_texts():
        entry.set_text(entry.get_text().removeprefix(_SHOWN))


def _saved(figure: Figure, format: str) -> bytes:
    file, date = io.BytesIO(), "Date" if format == "svg" else "CreationDate"
    if format == "pdf":
        for label in figure.findobj(Text):  # This invisible mark would break a PDF.
            label.set_text(label.get_text().replace("\ufeff", ""))
    figure.savefig(file, format=format, metadata=dict.fromkeys([date, "Creator"]))
    return file.getvalue()


def _looks(rows: Sequence[Row]) -> list[dict[str, Any]]:
    """A colour, a marker and a label for each row. A control is the hollow twin of its arm."""
    links = {each["name"]: (row, each["by"]) for row in rows for each in row.get("controls", [])}
    places = [row["name"] for row in rows if row["name"] not in links]
    looks = []
    for row in rows:
        arm, by = links.get(row["name"], (row, None))
        name, index = str(row["name"]), places.index(arm["name"])
        looks.append(
            {
                "color": _COLOURS[index % len(_COLOURS)],
                "marker": _MARKERS[index % len(_MARKERS)],
                "fillstyle": {None: "full", "time": "none", "size": "bottom"}[by],
                "linewidth": 0.7 if by else 1.5,
                "label": _SHOWN
                + text.line(name if len(name) <= 40 else f"{name[:20]}…{name[-19:]}"),
            }
        )
    return looks


def _quality(axes: Axes, rows: Sequence[Row], cost: str, scale: float, label: str) -> None:
    """Draws quality against `cost`. The bars are one standard deviation over the seeds."""
    for row, look in zip(rows, _looks(rows), strict=True):
        if row.get(cost) is not None and (y := pareto.quality(row)) is not None:
            x, split, metric = row[cost] * scale, pareto.split(row), row["metric"]
            axes.plot(x, y, linestyle="", markersize=7, **look)
            if spread := metric.get(f"{split}_spread"):
                axes.vlines(x, y - spread, y + spread, look["color"], linewidth=1)
            better = {None: "", True: " (higher is better)", False: " (lower is better)"}
            ylabel = f"{split} {text.line(metric['name'])}{better[metric.get('higher_is_better')]}"
            axes.set(xlabel=label, ylabel=ylabel)
    if len(front := pareto.front(rows, cost)) > 1:
        xs, ys = [row[cost] * scale for row in front], [pareto.quality(row) for row in front]
        label = "the best for its cost (Pareto front)"
        axes.step(xs, np.array(ys), where="post", color="#999999", zorder=1, label=label)
    axes.margins(0.1)
    axes.set_xlim(left=0)


def _shipped(axes: Axes, rows: Sequence[Row]) -> None:
    """Shipped times differ by factors of ten and more. A file with no quality is a line."""
    rows = standings.as_shipped(rows)
    _quality(axes, rows, "shipped_ms", 1000, "shipped file, µs a call")
    if not axes.lines:
        return
    for row, look in zip(rows, _looks(rows), strict=True):
        if "shipped_ms" in row and pareto.quality(row) is None:
            axes.axvline(1000 * row["shipped_ms"], ls=":", c=look["color"], label=look["label"])
    times = [1000 * row["shipped_ms"] for row in rows if "shipped_ms" in row]
    axes.set(xlim=(min(times) / 1.3, max(times) * 1.3), xscale="log")
    is_wide = max(times) > 4 * min(times)
    axes.xaxis.set_major_locator(
        ticker.LogLocator(subs=(1, 2, 3, 5)) if is_wide else ticker.AutoLocator()
    )
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axes.xaxis.set_minor_locator(ticker.NullLocator())


def _size(axes: Axes, rows: Sequence[Row]) -> None:
    """The size is that of the first table."""
    cost, _ = standings.costs(rows[0])
    _quality(axes, standings.as_shipped(rows), cost, 1e-6, "MB")


def _lines(axes: Axes, arms: Sequence[Arm], key: str, **style: Any) -> None:
    for index, (arm, look) in enumerate(zip(arms, _looks(arms), strict=True)):
        if points := [
            (p["step"], p[key])
            for p in arm.get("history", [])
            # The quality of random weights would flatten the rest of the curve.
            if p.get(key) is not None and (p["step"] or key != "valid")
        ]:
            # Curves often coincide, and dashes let each show.
            dashes: dict[str, Any] = {"linestyle": ["-", "--", "-."][index % 3], "marker": ""}
            axes.plot(*zip(*points, strict=True), **look | dashes | style)


def _as_sparsity(axes: Axes, label: str) -> None:
    axes.set(xlabel="step", ylim=(-0.03, 1), ylabel=label)
    axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))


def _sparsity(axes: Axes, arms: Sequence[Arm]) -> None:
    _lines(axes, arms, "sparsity")
    _as_sparsity(axes, "zeros in the compressed matrices")


def _learning(axes: Axes, arms: Sequence[Arm], key: str) -> None:
    """Draws the curves of `key`, and each arm's schedule in dots against an axis of its own."""
    name = next((arm["metric"]["name"] for arm in arms if arm["metric"]), "quality")
    _lines(axes, arms, key, **({"marker": "."} if key == "valid" else {}))
    axes.set(xlabel="step", ylabel=f"valid {text.line(name)}" if key == "valid" else key)
    if any(point.get("target") for arm in arms for point in arm.get("history", [])):
        right = axes.twinx()
        _lines(right, arms, "target", linestyle=":", linewidth=1, alpha=0.6)
        _as_sparsity(right, "scheduled sparsity (dotted)")
        right.grid(False)
        right.spines["right"].set_visible(True)


PLOTS: dict[str, Callable[[Axes, Sequence[Arm]], None]] = {
    page.SHIPPED_TIME: _shipped,
    page.SIZE: _size,
    page.SPEED: functools.partial(
        _quality, cost="inference_ms", scale=1, label="inference in TensorFlow, ms a batch"
    ),
    "Sparsity over the steps": _sparsity,
    "Training loss": functools.partial(_learning, key="loss"),
    "Validation": functools.partial(_learning, key="valid"),
}
