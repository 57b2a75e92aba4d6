"""The rows that a report leads with: each arm, joined with the file that it would ship."""

from collections.abc import Mapping, Sequence
from typing import Any

from compressproj.reporting import pareto
from compressproj.reporting.rows import Arm, Row

_OF_FILE = ("shipped_bytes", "shipped_ms", "shipped_spread_ms", "shipped_speedup", "precision")


def of(report: Mapping[str, Any]) -> list[Row]:
    """The baseline, the other arms, and then any narrow control and the peer, which are only files.

    A row has the keys of its arm and of its file, with the file's quality as `shipped_metric`.
    """
    arms, files = report["arms"], report.get("shipped", {}).get("files", [])
    owners = [_owner(file, arms) for file in files]
    own = dict(zip(owners, files, strict=True))  # An arm's last file is the one in int8.
    joined = [(arm, own.get(arm["name"])) for arm in arms]
    dense = [file for file in files if file["role"] == "dense"]
    if dense and len(arms) == 1 and joined[0][1] is not dense[-1]:
        joined.insert(0, (None, dense[-1]))  # A model alone is compared with itself made dense.
    spare = [file for file, owner in zip(files, owners, strict=True) if owner is None]
    joined += [(None, file) for file in spare if file["role"] == "narrow"]
    if fastest := peer(files):  # What the other stock files left in floats says why it is this one.
        remarks = dict.fromkeys(filter(None, (file.get("remark") for file in files)))
        joined.append((None, fastest | {"remark": " ".join(remarks)}))
    return [_row(arm, file, metric(arms)) for arm, file in joined]


def peer(files: Sequence[Row]) -> Row | None:
    """The fastest file that could ship without compressproj."""
    stock = [file for file in files if file["role"] == "stock"]
    return min(stock, key=lambda file: file["shipped_ms"], default=None)


def gain_steps(file: Row, against: Row, files: Sequence[Row]) -> dict[str, tuple[Row, Row]]:
    """The way from a dense file to a model's `file`, as pairs that differ in one thing alone.

    The steps are to our kernels, to the precision of `file`, and to the model. There are none for
    a file that is itself dense.
    """
    dense = [
        each for each in files if each["name"].startswith("dense,") and each["role"] == "dense"
    ]
    if file["role"] not in ("model", "narrow"):
        return {}
    ours, rounded = (dense[0 if each["precision"] == "float32" else -1] for each in (against, file))
    return {"kernels": (ours, against), "int8": (rounded, ours), "compression": (file, rounded)}


def metric(rows: Sequence[Row]) -> Row:
    """The `name` of the rows' metric, and `higher_is_better`, which is None if it is not known."""
    found: Row = next((row["metric"] for row in rows if row["metric"]), {})
    return {"name": found.get("name", "quality"), "higher_is_better": found.get("higher_is_better")}


def ranked(rows: Sequence[Row]) -> list[Row]:
    """The best by validation first. Rows without a validation follow, in their order."""
    if (higher := metric(rows)["higher_is_better"]) is None:
        return list(rows)
    known = [row for row in rows if (row["metric"] or {}).get("valid") is not None]
    known.sort(key=lambda row: row["metric"]["valid"], reverse=bool(higher))
    return known + [row for row in rows if (row["metric"] or {}).get("valid") is None]


def as_shipped(rows: Sequence[Row]) -> list[Row]:
    """The rows with their files' quality as `metric`, where the files were scored."""
    return [row | {"metric": row.get("shipped_metric") or row["metric"]} for row in rows]


def costs(*rows: Row) -> tuple[str, str]:
    """The key of the rows' size, and the name of their time: the files', if each row has one."""
    is_shipped = all("shipped_ms" in row for row in rows)
    return ("shipped_bytes", "shipped") if is_shipped else ("stored_bytes", "inference")


def fronts(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The names of the arms on the Pareto front of each cost."""
    found = {cost: pareto.front(rows, cost) for cost in ("stored_bytes", "inference_ms")}
    for cost in ("shipped_bytes", "shipped_ms"):
        found[cost] = pareto.front(as_shipped(rows), cost)
    return {cost: [r["name"] for r in front if "role" not in r] for cost, front in found.items()}


def is_compressed(row: Row) -> bool:
    parts = [row, *row.get("layers", [])]
    return any(part.get("structure") not in (None, "", "Dense()") for part in parts)


def _owner(file: Row, arms: Sequence[Arm]) -> str | None:
    """The name of the arm that a file ships. Version 0.2 said that only in the file's name."""
    if file["role"] == "stock":
        return None
    stem = file["name"].rpartition(", ")[0]
    if (file["role"], stem) == ("dense", "dense"):
        return file.get("arm", arms[0]["name"])
    return file.get("arm", next((arm["name"] for arm in arms if str(arm["name"]) == stem), None))


def _row(arm: Arm | None, file: Row | None, metric: Row) -> Row:
    if file is None:
        return {**(arm or {}), "shipped_metric": None}
    scored = {"shipped_metric": file["metric"] and metric | file["metric"]}
    if arm is None:
        return file | scored | {"metric": None}
    return arm | scored | {key: file[key] for key in _OF_FILE}
