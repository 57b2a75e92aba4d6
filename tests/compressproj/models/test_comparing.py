"""The search for the first place at which two computations differ."""

import numpy as np

from compressproj.models.comparing import Comparison, first_difference

ONES = np.ones(3)


def test_the_search_stops_at_the_first_place_that_deviates():
    def comparisons():
        yield Comparison("close", [ONES + 1e-4], [ONES], 1e-3)
        yield Comparison("far", [ONES + 1e-2], [ONES], 1e-3)
        raise AssertionError("A later comparison was asked for.")

    assert first_difference(comparisons()) == "far"


def test_a_place_that_failed_differs_and_places_that_agree_do_not():
    assert first_difference([Comparison("failed", ValueError(), None, 1.0)]) == "failed"
    assert first_difference([Comparison("same", ONES, ONES, 0.0)]) is None
