"""A report says which recurrent layers take the native loop, and why the others do not."""

import json

import keras
import pytest
from markdown_it import MarkdownIt

import compressproj as cp
import recurrent as rc
from compressproj.reporting.report import Report
from compressproj.structures.rounded import Rounded
from tests.compressproj.reporting.test_text import read_html
from tests.helpers import ROOT

RECTIFIED = "The native loop has no activation=relu; use tanh."
SENTENCES = [
    "In the native loop: both/forward_gru, both/backward_gru.",
    f"Not in the native loop: relu. {RECTIFIED}",
    "Not in the native loop: <b>*odd*. "
    "The native loop has no activation=<lambda>; use linear or tanh or sigmoid or relu.",
]


@pytest.fixture(scope="module")
def model(library):
    layers = [
        keras.layers.Bidirectional(rc.GRU(4, return_sequences=True, name="gru"), name="both"),
        rc.LSTM(4, activation="relu", return_sequences=True, name="relu"),
        rc.Elman(4, activation=lambda x: x, return_sequences=True, name="<b>*odd*"),
        keras.layers.SimpleRNN(4, name="stock"),
        cp.ProjectionLayer(2, name="head"),
    ]
    return keras.Sequential([keras.Input((3, 4)), *layers])


def test_each_layer_of_ours_answers_in_the_json(model):
    rows = cp.report(model).to_dict()["arms"][0]["layers"]
    assert [row["native_loop"] for row in rows] == [True, True, False, False, None, None]
    reasons = [row["native_loop_reason"] for row in rows]
    assert reasons[:3] + reasons[4:] == [None, None, RECTIFIED, None, None]


def test_every_form_shows_the_answers_as_text(model, tmp_path):
    cp.report(model).write(tmp_path)
    assert set(SENTENCES) <= set(str(Report.read(tmp_path)).splitlines())
    markdown, page = ((tmp_path / f"report.{end}").read_text("utf-8") for end in ("md", "html"))
    for rendered in MarkdownIt().render(markdown), page:
        assert [text for tag, text in read_html(rendered) if tag == "li"][-3:] == SENTENCES


def test_printing_names_the_arms_that_share_an_answer(library):
    structures = {"a": cp.Dense(), "b": Rounded(cp.Dense()), "c": cp.Pruned(0.5)}
    arms = {name: rc.Elman(4, s, input_dim=4, name="rnn") for name, s in structures.items()}
    printed = str(cp.report(arms))
    assert "\na; c: In the native loop: rnn.\nb: Not in the native loop: rnn. The" in printed


@pytest.mark.parametrize("folder", ["format-1", "format-1/run"])
def test_a_report_without_the_keys_claims_nothing(folder):
    file = ROOT / "tests/stored" / folder / "report.json"
    rows = [row for arm in json.loads(file.read_bytes())["arms"] for row in arm["layers"]]
    assert rows and not any("native_loop" in row for row in rows)
    report = Report.read(file)
    for shown in report.markdown(), report._html(True, {}):
        assert "native loop" not in shown and all(row["name"] in shown for row in rows)
    assert "native loop" not in str(report)
