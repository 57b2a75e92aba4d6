"""Names reach the reader as they were written. Each format is read back by a real parser."""

import csv
import html.parser
import io
import unicodedata
from xml.etree import ElementTree

import hypothesis
import pytest
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from compressproj.reporting import inventory, plots, tables
from compressproj.reporting.report import Report

PIECES = [
    *"\\`*_[]()<>|~$#&!-+=.:;'\"@/ a1é枝\t\n\r\0\x1b\x85\xa0\u3000\u200c\u2028\ufeff\uffff\udce9",
    *["1.", "2)", "    ", "---", "- ", "&amp;", "&#35;", "<b>", "-->", "]]>", "www.", "http://"],
]
names = st.lists(st.sampled_from(PIECES) | st.characters(), min_size=1, max_size=8).map("".join)
KNOWN = ["90\xa0%", "枝刈り\u3000モデル", "نیم\u200cفاصله", "1. first", "\x1b[1mbold", "_$x$ --"]


def with_known_names(test):
    for name in KNOWN:
        test = hypothesis.example(name)(test)
    return hypothesis.given(names)(test)


def shown(name, but=""):
    """What cannot be shown is spelt out."""

    def spelt(c):
        hidden = unicodedata.category(c) in ("Cc", "Cs", "Zl", "Zp") or c in "\ufffe\uffff"
        return c.encode("unicode_escape").decode() if hidden and c not in but else c

    return "".join(map(spelt, name))


def report_of(name):
    """With `name` as its title, summary, note, arm, metric and layer."""
    (layer,) = inventory.rows({name: ({}, [])})
    metric = {"name": name, "valid": 1.0, "test": None}
    arm = inventory.totals([layer]) | {"name": name, "metric": metric, "layers": [layer]}
    return Report.of(name, name, [arm], [name])


def read_html(page):
    """The tags, and the text that follows each."""
    found, parser = [], html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, _: found.append([tag, ""])
    parser.handle_endtag = lambda tag: found.append([f"/{tag}", ""])
    parser.handle_data = lambda data: found and found[-1].append(found[-1].pop() + data)
    parser.feed(page)
    return found


def assert_same_page_but_for_the_name(page, name, written):
    plain = read_html(page(report_of("NAME")))
    assert sum("NAME" in text for _, text in plain) >= 7
    expected = [[tag, text.replace("NAME", written)] for tag, text in plain]
    assert read_html(page(report_of(name))) == expected


@pytest.mark.medium
@hypothesis.settings(max_examples=100)
@with_known_names
def test_markdown(name):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    assert_same_page_but_for_the_name(lambda r: parser.render(r.markdown()), name, shown(name))


def test_markdown_is_readable_as_it_stands():
    assert all(name in report_of(name).markdown() for name in [*KNOWN[:3], "dense_1", "-0.5"])


@pytest.mark.slow
@hypothesis.settings(max_examples=25)
@with_known_names
def test_html(name):
    assert_same_page_but_for_the_name(lambda r: r._html(True, {}), name, shown(name, but="\t\n"))


@with_known_names
def test_plain_text(name):
    lines = str(report_of(name)).splitlines()
    assert len(lines) == len(str(report_of("a")).splitlines())
    assert lines[0].startswith(f"“{shown(name)}”") and shown(name) in lines
    assert lines[4].startswith(shown(name)) and lines[-2].startswith(shown(name))


def test_columns_line_up_under_wide_and_joining_characters():
    table = tables.Table(["name", "n"], [["枝刈り", "1"], ["e\u0301\u200cf", "2"]])
    assert table.text().splitlines() == [
        "name    n",
        "------  -",
        "枝刈り  1",
        "e\u0301\u200cf      2",
    ]


def test_text_that_looks_like_a_number_stays_text():
    table = tables.Table(["name", "n"], [["007", "1e3"], [" 1.50", "nan"]])
    assert table.text().splitlines()[2:] == ["007    1e3", " 1.50  nan"]


@with_known_names
def test_csv(name):
    written = tables.spreadsheet([{"a": name, "b": 1}], ["a", "b"])
    formula = name.lstrip().startswith(tuple("=+-@")) or name[0] in "\t\r"
    assert list(csv.reader(io.StringIO(written, newline=""))) == [
        ["a", "b"],
        ["'" * formula + name, "1"],
    ]


def assert_in_plots(given, formats):
    arms = [report_of(name).to_dict()["arms"][0] for name in given]
    arms[-1]["history"] = [{"step": 1, "valid": 1.0}] if "pdf" in formats else []
    for title, plot in plots.drawn(arms, formats).items():
        texts = [e.text for e in ElementTree.fromstring(plot["svg"]).findall(".//{*}text")]
        named = given[-1:] if title == "Validation" else given
        assert texts[-len(named) :] == list(map(shown, named))
        assert any(f"valid {shown(name)}" in texts for name in given)


def test_svg():
    assert_in_plots(KNOWN, ["svg"])


@pytest.mark.slow
@hypothesis.settings(max_examples=4, phases=["explicit", "generate"])
@hypothesis.example(["a\ufeff"])
@hypothesis.given(st.lists(names.filter(lambda name: len(name) <= 40), min_size=8, max_size=8))
def test_svg_and_pdf_with_any_names(given):
    assert_in_plots(given, ["svg", "pdf"])


def test_arms_may_be_named_by_numbers(tmp_path):
    arm = report_of("a").to_dict()["arms"][0]
    Report.of("a", "b", [arm | {"name": 0.5}]).write(tmp_path)
    assert "### 0.5\n" in (tmp_path / "report.md").read_text("utf-8")
