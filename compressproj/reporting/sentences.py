"""What a report says in words: its verdict, how to read its tables, and each layer's loop."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from compressproj.reporting import standings, tables, timing, verdicts
from compressproj.reporting.rows import Arm, Row


class Claim(NamedTuple):
    """One sentence of the verdict. A page shows its `head` in bold."""

    head: str
    evidence: str = ""

    def __str__(self) -> str:
        return f"{self.head}: {self.evidence}." if self.evidence else f"{self.head}."


def verdict(rows: Sequence[Row], is_run: bool) -> list[Claim]:
    """A sentence for each arm that is judged, from the standings. The best arm comes first."""
    found, named = verdicts.of(rows), {row["name"]: row for row in rows}
    arms = [row for row in standings.ranked(rows) if "role" not in row and row is not rows[0]]
    claims, uncontrolled = [], []
    if (
        not arms
        and not is_run
        and (peer := next((r for r in rows if r.get("role") == "stock"), None))
    ):
        return [_against_baseline(rows[0], rows[0]), _against_peer(rows[0], peer)]
    for arm in list(filter(standings.is_compressed, arms)) or arms or rows[:1]:
        own = [each for each in found if each["arm"] == arm["name"]]
        if arm.get("diverged"):
            claims.append(Claim(f"{_name(arm)} diverged"))
        elif arm.get("controls") and not own:
            head = f"This run cannot tell whether {_name(arm)} beats its control"
            claims.append(Claim(head, "the two have no trained seed in common"))
        elif not own or not is_run:
            claims.append(_against_baseline(arm, rows[0]))
            if is_run and standings.is_compressed(arm):
                uncontrolled.append(arm)
        claims += [_against_control(each, arm, named[each["control"]]) for each in own]
    if uncontrolled:
        which = f"{len(uncontrolled)} of the arms" if uncontrolled[1:] else _name(uncontrolled[0])
        head = f"Without a control, this run cannot tell whether a narrower model beats {which}"
        in_toml = json.dumps(uncontrolled[0]["name"], ensure_ascii=False)
        claims.append(Claim(head, f"add an arm with match = {in_toml}"))
    return claims


def _against_control(verdict: Row, arm: Row, control: Row) -> Claim:
    name, seeds, ratio = _name(arm), verdict["seeds"], verdict["cost_ratio"]
    is_matched, bounds = verdicts.is_matched(ratio), verdict["interval"]
    rival = "its control"
    if is_matched or verdict["conclusion"] == verdicts.UNKNOWN:
        rival = f"a dense model of the same {'speed' if verdict['by'] == 'time' else 'size'}"
    who = "One seed" if seeds == 1 else f"{seeds} seeds"
    head = {
        verdicts.BETTER: f"{name} beats {rival}",
        verdicts.WORSE: f"{name} loses to {rival}",
        verdicts.UNKNOWN: f"{who} cannot tell whether {name} beats {rival}",
    }[verdict["conclusion"]]
    evidence = _qualities(arm, verdict["split"], verdict["qualities"])
    evidence += f" for {_name(control)}, a difference of {_signed(verdict['difference'])}"
    if bounds:
        evidence += f" (95% interval {' to '.join(map(_signed, bounds))}, {seeds} seeds)"
        shipped = verdict["shipped_difference"] or 0
        if shipped * verdict["difference"] < 0 < bounds[0] * bounds[1]:
            evidence += f", but of {_signed(shipped)} in the shipped files"
    if ratio and not is_matched:
        words = {"time": ("faster", "slower"), "size": ("smaller", "larger")}[verdict["by"]]
        evidence += (
            f"; the control is {words[ratio > 1]}, at {ratio:.2f}× the {verdict['by']} "
            f"({abs(ratio - 1):.0%} off)"
        )
    if "role" in control:
        evidence += "; narrowed without training, the control looks worse than it is"
    return Claim(head, evidence)


def _against_baseline(arm: Row, baseline: Row) -> Claim:
    name, (size, time) = _name(arm), standings.costs(arm, baseline)
    if arm is baseline:
        ratio = tables.smaller_than_dense(arm) or 1
        smaller = f", {ratio:.1f}× smaller than with dense matrices" if ratio >= 1.05 else ""
        return Claim(f"{name} takes {tables.size(arm, size)}{smaller}")
    if not arm.get(size) or not baseline.get(size):
        return Claim(f"{name} could not be measured beside {_name(baseline)}")
    ratio = baseline[size] / arm[size]
    head = f"{ratio:.1f}× smaller than" if ratio >= 1.05 else f"{1 / ratio:.1f}× the size of"
    head = f"{name} is {head} {_name(baseline)}"
    if gain := timing.gain(arm, baseline, time):
        head += ", and as fast within the noise" if gain == 1 else f", and {gain:.2f}× as fast"
    split, pairs = verdicts.paired(arm, baseline)
    return Claim(head, _qualities(arm, split, verdicts.means(pairs)) if pairs else "")


def _against_peer(arm: Row, peer: Row) -> Claim:
    gain = timing.gain(arm, peer, "shipped") or 1
    speed = "as fast, within the noise," if gain == 1 else f"{gain:.2f}× as fast"
    return Claim(f"In compressproj's runtime it is {speed} as {_name(peer)}")


def _name(row: Row) -> str:
    return f"“{row['name']}”"


def _qualities(arm: Row, split: str, qualities: Sequence[float]) -> str:
    return f"{split} {arm['metric']['name']} {' against '.join(map(tables.score, qualities))}"


def _signed(difference: float) -> str:
    return "+" * (difference > 0) + tables.digits(difference)


def about_standings(report: Mapping[str, Any], rows: Sequence[Row]) -> str:
    """Says how to read the first table."""
    said, metric = [], standings.metric(rows)
    if metric["higher_is_better"] is not None:
        better = "higher" if metric["higher_is_better"] else "lower"
        said.append(f"Models are ranked by validation, and a {better} {metric['name']} is better.")
    if any((row["metric"] or {}).get("valid_spread") is not None for row in rows):
        said.append("Quality is the mean over the seeds, ± their standard deviation.")
    if (shipped := report.get("shipped")) and shipped["files"]:
        call = "one frame of a stream" if shipped["streams"] else "whole inputs"
        said.append(
            "Size and time are those of the shipped file, which is the model exported in int8 for "
            f"compressproj's runtime. A call takes {call}, at a batch of {shipped['batch']:,}, on "
            "one thread."
        )
    elif any(row["inference_ms"] for row in rows):
        said.append("Times are of one batch.")
    return " ".join(said)


def about_marks(table: tables.Table) -> str:
    """Explains the marks for noise that `table` has."""
    meanings = {
        tables.SAME: f"{tables.SAME} is a difference within the noise of the timing.",
        tables.NOISY: f"A time marked {tables.NOISY} varied too much to be ranked.",
    }
    figures = [cell for row in table.rows for cell in row[table.labels :]]
    return " ".join(said for mark, said in meanings.items() if any(mark in x for x in figures))


def in_tensorflow(arms: Sequence[Arm]) -> list[str]:
    """Says where each gain in TensorFlow comes from, and which arms are slower than the first."""
    first = arms[0]
    gains = [
        f"In TensorFlow, {arm['name']} is {arm['inference_speedup']:.2f}× as fast as "
        f"{first['name']}: {factors['kernels']:.2f}× from our dense kernels, "
        f"{factors['compression']:.2f}× from compression."
        for arm in arms
        if (factors := arm.get("inference_gains")) and timing.gain(arm, first, "inference") != 1
    ]
    slower = [
        f"{arm['name']} is slower than {first['name']} in {phase}: {gain:.2f}×."
        for arm in arms
        if "width" not in arm  # A control is as slow as its width makes it.
        for phase, name in [("training", "train_step"), ("inference", "inference")]
        if (gain := timing.gain(arm, first, name) or 1) < 1
    ]
    return [*gains, *slower]


def dense_and_slower_layers(arm: Arm, baseline: Arm | None) -> list[str]:
    layers = [row for row in arm["layers"] if row["matrices"]]
    before = {row["name"]: row for row in (baseline["layers"] if baseline else [])}
    dense = [
        row["name"] if row["structure"] == "Dense()" else f"{row['name']}/{matrix['name']}"
        for row in layers
        for matrix in row["matrices"]
        if matrix["structure"] == "Dense()"
    ]
    slower = [
        f"{row['name']} ({gain:.2f}×)"
        for row in layers
        if row["structure"] != "Dense()"
        and (gain := timing.gain(row, before.get(row["name"], {}), "inference") or 1) < 1
    ]
    groups = {"Left dense": list(dict.fromkeys(dense)), "Slower than in the baseline": slower}
    return [f"{title}: {_first_few(names)}." for title, names in groups.items() if names]


def _first_few(names: Sequence[str], most: int = 8) -> str:
    more = f", and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def loops(arm: Arm) -> list[str]:
    """Names each recurrent layer once, together with those that have the same answer."""
    layers: dict[str | None, list[str]] = {}
    for row in arm["layers"]:
        if row.get("native_loop") is not None:  # An older report lacks the key.
            layers.setdefault(row["native_loop_reason"], []).append(str(row["name"]))
    return [
        f"Not in the native loop: {', '.join(names)}. {reason}"
        if reason
        else f"In the native loop: {', '.join(names)}."
        for reason, names in layers.items()
    ]


def loops_of_all(arms: Sequence[Arm]) -> list[str]:
    """With several arms, each sentence begins with the arms for which it holds."""
    holders: dict[str, list[str]] = {}
    for arm in arms:
        for sentence in loops(arm):
            holders.setdefault(sentence, []).append(str(arm["name"]))
    return [
        f"{'; '.join(names)}: {sentence}" if len(arms) > 1 else sentence
        for sentence, names in holders.items()
    ]
