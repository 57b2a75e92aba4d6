"""A report's plots, as SVG."""

import base64
import io
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib import ticker
from matplotlib.figure import Figure

Arm = Mapping[str, Any]

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ["#000000", "#e69f00", "#56b4e9", "#009e73", "#d55e00", "#cc79a7", "#0072b2"]
_MARKERS = "osD^vPX*"
_STYLE: dict[Any, Any] = {
    "font.size": 9,
    "text.parse_math": False,  # An arm's name may hold dollar signs.
    "svg.hashsalt": "compressproj",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def all_plots(arms: Sequence[Arm]) -> dict[str, str]:
    """The plots that the arms have figures for: base 64 by title."""
    wanted: dict[str, Callable[[Any], None]] = {
        "Quality against size": lambda axes: _quality(axes, arms, "stored_bytes", 1e-6, "MB"),
        "Quality against speed": lambda axes: _quality(
            axes, arms, "inference_ms", 1, "inference, ms a batch"
        ),
        "Sparsity over the steps": lambda axes: _curves(axes, arms, "sparsity"),
        "Training loss": lambda axes: _curves(axes, arms, "loss"),
    }
    plots = {}
    with matplotlib.rc_context(_STYLE):
        for title, draw in wanted.items():
            figure = Figure(figsize=(5.4, 3.7), layout="constrained")
            axes = figure.subplots()
            draw(axes)
            if axes.lines:
                labels = [str(line.get_label()) for line in axes.lines]
                figure.legend(
                    axes.lines, labels, loc="outside lower center", ncols=2, frameon=False
                )
                file = io.BytesIO()
                figure.savefig(file, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
                plots[title] = base64.b64encode(file.getvalue()).decode()
    return plots


def _look(index: int, arm: Arm) -> dict[str, str]:
    name = arm["name"] if len(arm["name"]) <= 40 else f"{arm['name'][:20]}…{arm['name'][-19:]}"
    return {"color": _COLOURS[index % len(_COLOURS)], "label": name}


def _quality(axes: Any, arms: Sequence[Arm], key: str, scale: float, label: str) -> None:
    for index, arm in enumerate(arms):
        metric = arm["metric"] or {}
        split = "valid" if metric.get("test") is None else "test"
        if arm.get(key) is not None and metric.get(split) is not None:
            marker = _MARKERS[index % len(_MARKERS)]
            axes.plot(arm[key] * scale, metric[split], marker, markersize=7, **_look(index, arm))
            axes.set(xlabel=label, ylabel=f"{split} {metric['name']}")
    axes.margins(0.1)
    axes.set_xlim(left=0)


def _curves(axes: Any, arms: Sequence[Arm], key: str) -> None:
    for index, arm in enumerate(arms):
        points = [(p["step"], p[key]) for p in arm.get("history", []) if p[key] is not None]
        if points:
            dashes = ["-", "--", ":", "-."][index % 4]  # Curves often coincide.
            axes.plot(*zip(*points, strict=True), linestyle=dashes, **_look(index, arm))
    axes.set(xlabel="step", ylabel=key)
    if key == "sparsity":
        axes.set(ylim=(-0.03, 1), ylabel="zeros in the compressed matrices")
        axes.yaxis.set_major_formatter(ticker.PercentFormatter(1))
