import types

import pytest

from compressproj.core import deadline


def test_work_ends_once_its_longest_piece_would_not_fit_again(monkeypatch):
    clock = types.SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(deadline, "time", clock)
    with pytest.raises(deadline.OutOfTime), deadline.within(30):
        with deadline.within(25):
            clock.now += 20
        for seconds in (1, 4, 1, 1, 1, 1, 1, 1):
            deadline.check()
            clock.now += seconds
    assert clock.now == 127
    clock.now += 100
    deadline.check()
