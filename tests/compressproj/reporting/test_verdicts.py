"""Verdicts on made-up results, whose truth is known."""

import csv
import html
import re

import numpy as np
import pytest
from scipy import stats

from compressproj.reporting import inventory, plots, standings, timing, verdicts
from compressproj.reporting.report import Report

METRIC = {"name": "loss", "higher_is_better": False}


def arm(name, scores, *, width=64, structure="Dense()", steps=10, valid=None, **more):
    """An arm of a run. `scores` has each seed's test loss, or None where it diverged."""
    seeds = [{"seed": i, "metric": x and {"valid": x, "test": x}} for i, x in enumerate(scores)]
    mean = float(np.mean([x for x in scores if x]))
    return inventory.totals([]) | {
        "name": name,
        "structure": structure,
        "dense_parameters": width**2,
        "stored_bytes": 4 * width**2,
        "layers": [],
        "metric": METRIC | {"valid": valid or mean, "test": mean},
        "seeds": seeds,
        "definition": {"training": {"steps": steps}, "branch": None},
        **more,
    }


def pruned(scores, control="control", by="time", **more):
    links = [{"name": control, "by": by}] if control else []
    return arm("pruned", scores, structure="Pruned(0.9)", controls=links, **more)


def report(*arms, ms=None, size=None, noise=0.01, notes=()):
    """The baseline takes 4 ms and 4,000 bytes. `ms` and `size` are by name, else 1 and 1,000."""
    arms = [arm("dense", [1.0] * len(arms[0]["seeds"])), *arms]
    ms, size, files = {"dense": 4} | (ms or {}), {"dense": 4000} | (size or {}), []
    for each in arms:
        name, time = each["name"], ms.get(each["name"], 1)
        files.append(
            {"name": f"{name}, int8", "arm": name, "role": "dense" if not files else "model"}
            | {"precision": "int8", "metric": each["metric"], "shipped_speedup": 4 / time}
            | {"shipped_bytes": size.get(name, 1000), "shipped_ms": time}
            | {"shipped_spread_ms": [time * (1 - noise), time * (1 + noise)]}
        )
    shipped = {"batch": 1, "streams": True, "files": files, "notes": list(notes)}
    return Report.of("title", "summary", arms, run={}, shipped=shipped)


@pytest.mark.medium
@pytest.mark.parametrize("truth, seeds", [(0, 2), (0, 3), (0.2, 3), (-0.2, 8)])
def test_intervals_cover_the_truth_at_their_stated_rate(truth, seeds, rng):
    """Most of a score's variation comes with the seed, and cancels within a pair."""
    covered, decided, runs = 0, 0, 1000
    for _ in range(runs):
        luck = rng.normal(10, 1, seeds)
        own, other = luck + rng.normal(0, 0.1, (2, seeds)) + [[truth], [0]]
        arms = [pruned(own.tolist(), width=8), arm("control", other.tolist(), width=8)]
        for each in arms:
            each |= {"inference_ms": 1}
        (verdict,) = verdicts.of(standings.of({"arms": arms}))
        covered += verdict["interval"][0] <= truth <= verdict["interval"][1]
        decided += verdict["conclusion"] != verdicts.UNKNOWN
    assert covered / runs == pytest.approx(0.95, abs=0.025)  # 3.6 standard errors
    assert decided == runs - covered if not truth else decided > 0.15 * runs


def test_only_seeds_that_both_finished_are_paired():
    own, other = [2.0, None, 2.4, 2.1, 2.9], [2.2, 9.0, 2.5, 2.4, None]
    data = report(pruned(own), arm("control", other, width=8), ms={"control": 1.05}).to_dict()
    (verdict,) = data["verdicts"]
    expected = stats.ttest_rel([2.0, 2.4, 2.1], [2.2, 2.5, 2.4]).confidence_interval()
    assert verdict["interval"] == pytest.approx(list(expected))
    assert [verdict[key] for key in ("arm", "control", "by")] == ["pruned", "control", "time"]
    assert [verdict["cost_ratio"], verdict["difference"]] == pytest.approx([1.05, -0.2])


@pytest.mark.parametrize(
    "own, cost, said",
    [
        ([1.0, 1.11, 1.2], 1, "“pruned” beats a dense model of the same speed"),
        ([3.0, 3.11, 3.2], 1, "“pruned” loses to a dense model of the same speed"),
        ([1.9, 2.3, 2.1], 1, "3 seeds cannot tell whether “pruned” beats"),
        ([1.0], 1, "One seed cannot tell whether “pruned” beats"),
        ([1.0, 1.11, 1.2], 0.7, "cannot tell .* faster, at 0.70× the time .30% off"),
        ([1.0, 1.11, 1.2], 1.3, "beats its control.* slower, at 1.30× the time .30% off"),
        ([3.0, 3.11, 3.2], 1.3, "cannot tell .* slower, at 1.30× the time"),
        ([3.0, 3.11, 3.2], 0.7, "loses to its control.* faster, at 0.70× the time"),
    ],
)
def test_every_form_begins_with_the_verdict(own, cost, said):
    control = arm("control", [2.0, 2.1, 2.2][: len(own)], width=8)
    found = report(pruned(own), control, ms={"control": cost})
    for form in str(found), found.markdown(), html.unescape(found._html(True, {})):
        assert re.search(said, re.split(r"valid loss", form)[0])
    assert (found.to_dict()["verdicts"][0]["interval"] is None) == (len(own) == 1)


def test_a_model_with_nothing_to_compare_still_gets_a_true_sentence():
    def first_line(data, **changes):
        return str(Report(data | changes)).splitlines()[0]

    data = report(pruned([1.0, None]), arm("control", [None, 2.0], width=8)).to_dict()
    assert not data["verdicts"] and "have no trained seed in common" in first_line(data)
    (dense, own, _), shipped = data["arms"], data["shipped"]
    stock = shipped["files"][0] | {"role": "stock"}
    shipped["files"] = [stock, shipped["files"][0]]
    assert first_line(data, arms=[dense]) == "“dense” takes 4.00 kB."
    assert "“pruned” could not be measured" in first_line(data, arms=[own | {"controls": []}])


def test_a_result_that_int8_reverses_is_said():
    data = report(pruned([1.0, 1.11, 1.2]), arm("control", [2.0, 2.1, 2.2], width=8)).to_dict()
    data["shipped"]["files"][1]["metric"] = METRIC | {"valid": 5.1, "test": 5.1}
    assert "but of +3.00 in the shipped files" in str(Report(data)).splitlines()[0]


@pytest.mark.parametrize(
    "narrow, ms, size, expected",
    [
        ({}, 1.05, 3000, "time"),
        ({}, 2, 1050, "size"),
        ({}, 2, 3000, "time"),
        ({"steps": 20}, 1, 1000, None),
        ({"width": 64}, 1, 1000, None),
    ],
)
def test_a_narrow_arm_of_the_same_recipe_serves_as_a_control(narrow, ms, size, expected):
    other = arm("narrow", [2.0], **{"width": 8} | narrow)
    found = report(pruned([1.0], None), other, ms={"narrow": ms}, size={"narrow": size})
    assert [each["by"] for each in found.to_dict()["verdicts"]] == [expected] * bool(expected)
    assert ('add an arm with match = "pruned"' in str(found)) == (not expected)


def test_arms_are_ranked_by_validation_and_the_front_is_that_of_the_files():
    """By the test, and by its size in Keras, the arm `lucky` would be the best."""
    lucky = arm("lucky", [0.5], valid=3.0, width=4)
    found = report(pruned([2.0], None), lucky, ms={"lucky": 2})
    assert re.findall(r"^\| (\w+) \| \d", found.markdown(), re.M) == ["dense", "pruned", "lucky"]
    fronts = found.to_dict()["pareto"]
    assert fronts["shipped_ms"] == ["pruned", "dense"] and "lucky" in fronts["stored_bytes"]


def test_a_report_of_the_last_release_gets_a_verdict_too():
    """Its files name no arm and have no validation, and its arms have no matched controls."""
    data = report(pruned([1.0, 1.1], None), arm("narrow", [2.0, 2.11], width=8)).to_dict()
    del data["verdicts"], data["flags"]
    for file in data["shipped"]["files"]:
        del file["arm"]
        file["metric"] = file["metric"] | {"valid": None}
    first, *_, baseline, own, narrow = str(Report(data)).split("\n\nModels are")[0].splitlines()
    assert first.startswith("“pruned” beats a dense model of the same speed")
    assert "4.00 kB" in baseline and "4.0×" in own and "4.00×" in narrow


def test_a_gain_within_the_noise_is_not_credited():
    calm, noisy = (report(pruned([2.0], None), ms={"pruned": 3}, noise=n) for n in (0.01, 0.2))
    assert "1.33×" in str(calm) and "(noisy)" not in str(calm)
    assert "1.33×" not in noisy.markdown() and "3,000 ±20% (noisy)" in str(noisy)
    fronts = [found.to_dict()["pareto"]["shipped_ms"] for found in (calm, noisy)]
    assert fronts == [["pruned", "dense"], ["dense"]]


@pytest.mark.parametrize(
    "spreads, taken, kept", [([0, 5, 5], 1, 0), ([9, 0, 5], 2, 0), ([9, 4, 5], 3, 4)]
)
def test_a_noisy_timing_is_measured_again(spreads, taken, kept, monkeypatch):
    turns = iter(spreads)
    monkeypatch.setattr(timing, "take_turn", lambda *_: [10 - (s := next(turns)), 10, 10 + s])
    found = timing.steady({"only": lambda: None}, 1, 0)["only"]
    assert found.high - found.low == pytest.approx(1000 * kept) and len([*turns]) == 3 - taken


def test_the_page_folds_all_but_the_answer_and_quotes_no_exception(tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "drawn", lambda *_: {})
    note = "evaluate cannot score a file (Boom: in f(x), at (1, 2)). It must only call its model."
    found = report(pruned([1.0, 1.2]), arm("control", [2.0, 2.1], width=8), notes=[note])
    found.write(tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.partition("<details>")[0].count("<table>") == 1 < page.count("<table>")
    for form in page, found.markdown(), str(found):
        assert "score a file. It must only call its model. The error is in report.json" in form
    assert note in (tmp_path / "report.json").read_text("utf-8")
    with (tmp_path / "report.csv").open(encoding="utf-8") as file:
        rows = {row["arm"]: row for row in csv.DictReader(file)}
    keys = "test", "shipped_test", "shipped_ms", "shipped_bytes", "difference"
    assert [float(rows["pruned"][key]) for key in keys] == pytest.approx([1.1, 1.1, 1, 1000, -0.95])
    assert list(rows) == ["dense", "pruned", "control"] and rows["pruned"]["control"] == "control"
