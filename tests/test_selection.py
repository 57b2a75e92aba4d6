import itertools

import pytest

from tests.selection import covering_pairs


def pairs(cases):
    return {(i, c[i], j, c[j]) for c in cases for j in range(len(c)) for i in range(j)}


@pytest.mark.parametrize(("sizes", "most"), [((5,), 5), ((3, 4), 12), ((6, 3, 3, 2, 2), 24)])
def test_the_chosen_cases_hold_every_pair_of_values(sizes, most):
    cases = list(itertools.product(*map(range, sizes)))
    chosen = covering_pairs({case: case for case in cases})
    assert pairs(chosen) == pairs(cases) and sizes[0] <= len(chosen) <= most
