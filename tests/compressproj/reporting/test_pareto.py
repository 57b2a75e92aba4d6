import hypothesis
from hypothesis import strategies as st

from compressproj.reporting import pareto


@hypothesis.given(
    st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5) | st.none())), st.booleans()
)
def test_the_front_is_the_arms_that_none_beats(points, higher):
    arms = [
        {"name": name, "cost": cost, "metric": {"test": quality, "higher_is_better": higher}}
        for name, (cost, quality) in enumerate(points)
    ]
    signed = {n: (c, -q if higher else q) for n, (c, q) in enumerate(points) if q is not None}
    unbeaten = [
        name
        for name, own in signed.items()
        if not any(o != own and o[0] <= own[0] and o[1] <= own[1] for o in signed.values())
    ]
    assert sorted(arm["name"] for arm in pareto.front(arms, "cost")) == unbeaten
