"""The one timing loop, on a made-up clock."""

import itertools
import time

import pytest
from compressproj_timing import take_rounds, take_turn

from tests.helpers import python


@pytest.mark.parametrize(
    "turn, fewest, expected", [(0, 1, [1]), (1, 1, [1]), (5, 1, [2, 3]), (2, 4, [2, 3, 4])]
)
def test_a_turn_lasts_long_enough_and_drops_its_first_call(turn, fewest, expected, monkeypatch):
    clock = itertools.accumulate(itertools.count())  # The nth call takes n seconds.
    with monkeypatch.context() as patch:
        patch.setattr(time, "perf_counter", lambda: next(clock))
        seconds = take_turn(lambda: None, turn, fewest)
    assert seconds == expected


def test_turns_alternate():
    clock = itertools.count()
    turns = dict.fromkeys("ab", lambda: [next(clock)])
    assert take_rounds(turns, 2) == {"a": [0, 2], "b": [1, 3]}


def test_it_needs_no_other_package():
    code = "import sys, compressproj_timing; "
    code += "assert not {'numpy', 'compressproj', 'compressproj_runtime'} & set(sys.modules)"
    assert python("-c", code).returncode == 0
