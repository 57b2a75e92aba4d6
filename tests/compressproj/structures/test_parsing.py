import hypothesis
import pytest
from hypothesis import strategies as st

import compressproj as cp
from tests.helpers import every_structure


@every_structure
def test_reads_back_what_a_structure_prints(structure):
    assert cp.parse(repr(structure)) == structure
    assert hash(cp.parse(f" cp.{structure}\n")) == hash(structure)


def test_prints_the_shortest_call():
    structure = cp.Pruned(cp.Polynomial(0.9, end_step=50, power=3.0), block=[1, 16])
    assert repr(structure) == "Pruned(Polynomial(0.9, end_step=50, frequency=1), block=(1, 16))"


@pytest.mark.parametrize(
    "text, message",
    [
        ("Prunned(0.9)", "did you mean 'Pruned'"),
        ("dense()", "did you mean 'Dense'"),
        ("Dense", r"write Dense\(...\)"),
        ("Pruned(0.9, blocks=(1, 4))", "did you mean 'block'"),
        ("Pruned()", "missing a required argument: 'sparsity'"),
        ("Pruned(0.9", "Cannot read"),
        ("Pruned(9 / 10)", "Cannot read"),
        ("Polynomial(0.9, end_step=3)", "is not a structure"),
        ("print('evaluated')", "Unknown structure 'print'"),
        ("(" * 500 + ")" * 500, "Cannot read"),
        ("x" * 10_000_001, "over the limit of 10,000,000"),
    ],
    ids=lambda value: value[:30],
)
def test_bad_text_is_explained(text, message):
    with pytest.raises(ValueError, match=message):
        cp.parse(text)


WORDS = ["0.5", "4", "-1", "None", "'mask'", "(1, 4)", "[]", "{1: 2}", "1e999", "1j", "Dense()"]
KEYWORDS = ["", "", "block=", "method=", "end_step=", "power=", "input_block=", "*", "**"]


@st.composite
def calls(draw, depth=1):
    name = draw(st.sampled_from([name for name in cp.__all__ if name[0].isupper()]))
    value = st.sampled_from(WORDS) | (calls(depth - 1) if depth else st.text(max_size=3))
    arguments = draw(st.lists(st.tuples(st.sampled_from(KEYWORDS), value), max_size=3))
    return f"{name}({', '.join(map(''.join, arguments))})"


@pytest.mark.medium
@hypothesis.settings(max_examples=500)
@hypothesis.given(calls() | st.text())
def test_any_text_is_a_structure_or_a_value_error(text):
    try:
        structure = cp.parse(text)
    except ValueError as error:
        assert "\n" not in str(error)
    else:
        assert cp.parse(repr(structure)) == structure
