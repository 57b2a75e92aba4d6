"""Says which files in the folder of `--out` a command may replace."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path

CURVES = "curves.csv"


def define(parser: argparse.ArgumentParser, description: str) -> None:
    parser.add_argument("--out", metavar="DIR", help=description)
    parser.add_argument("--overwrite", action="store_true", help="replace the results in --out")


def folder(options: argparse.Namespace) -> Path | None:
    """The folder of `--out`, which must be writable."""
    if options.out is None:
        return None
    out = Path(options.out).expanduser()
    existing = next(p for p in (out, *out.absolute().parents) if os.path.lexists(p))
    if not options.out or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"Cannot write to --out {options.out!r}; give a writable folder.")
    return out


def unfinished(out: Path, command: str) -> Path:
    """Returns the path of the mark that a command writes first, and removes last.

    While the mark is there, the results beside it are incomplete, and repeating the command goes
    on.
    """
    return out / f".unfinished-{command}"


def present(out: Path, names: Iterable[str]) -> list[str]:
    return [name for name in names if os.path.lexists(out / name)]


def taken(out: Path, by: str) -> ValueError:
    return ValueError(
        f"{out} already holds results ({by}); choose another --out, or add --overwrite."
    )


def check_free(out: Path, command: str, names: Iterable[str], overwrite: bool) -> None:
    """Raises if the command would replace whole results unasked."""
    if (found := present(out, names)) and not overwrite and not unfinished(out, command).exists():
        raise taken(out, ", ".join(found))


def check_not_users(out: Path, names: Iterable[str]) -> None:
    """Raises if any of these files exists. They are not results, so no flag lets them be lost."""
    if found := present(out, names):
        raise ValueError(
            f"{out / found[0]} would be lost, and belongs to no earlier results; "
            "move it, or choose another --out."
        )


def foreign_curves(out: Path) -> list[str]:
    """Lists `curves.csv`, unless that file begins as the curves of a report do."""
    file = out / CURVES
    return [] if file.is_file() and file.read_bytes().startswith(b"arm,seed,step,") else [CURVES]


def foreign_plots(out: Path) -> list[str]:
    """Lists the plots that a report would replace or remove, unless a report is there already."""
    from compressproj.reporting import plots  # This loads TensorFlow and Matplotlib.

    if (out / "report.json").exists():
        return []
    return [plots.file_name(title, format) for title in plots.PLOTS for format in plots.FORMATS]
