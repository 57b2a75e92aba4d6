"""The ways in which a schedule can miss what it was meant to do, and the words for each."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple, cast

from compressproj.pruning.schedules import (
    LAST_STEP,
    OneShot,
    Polynomial,
    Schedule,
    Sparsity,
    Stepwise,
    Window,
    as_schedule,
)

_REACHED = "Pruning reached {reached} sparsity, not {asked}, in {matrices}"
_ENDED = _REACHED + ": training ended at step {step}"
CUT_SHORT = _ENDED + ", before the schedule did; train for longer, or end the schedule sooner."
ENDS_LATER = (
    _ENDED + " and the schedule ends at step {end}; train for longer, or end the schedule sooner."
)
BETWEEN_UPDATES = _ENDED + ", before the next update of the masks; lower the frequency."
WINDOW_CLOSED = _REACHED + ": the Window ends before its curve does; raise its end_step."
NO_STEP = _REACHED + (
    ": the schedule is still at step 0; train the model (in fit, with cp.PruningCallback()), or "
    "give a number for the sparsity."
)
FROZEN = "The schedule stands still in {matrices}, which training leaves out; set trainable=True."
TOO_SPARSE = (
    _REACHED + ": weights that were pruned earlier do not return; start from a denser model."
)
NOTHING_PRUNED = (
    "AccumulatedGradient pruned nothing in {matrices} by step {step}; raise its threshold, or "
    "lower its frequency."
)
NOTHING_REGROWN = "Regrowth swapped no weights in {matrices} by step {step}; lower its frequency."
REWOUND_LAST = "No training followed the rewinding of {matrices}; end the schedule sooner."

_HANDED = "The hand-over to low rank got {reached} of the way in {matrices}, which saves nothing"
HAND_OVER_CUT_SHORT = (
    _HANDED + ": training ended at step {step}; train for longer, or lower its end_step."
)
HAND_OVER_STOPS = _HANDED + ": it stops there at its end_step; raise its decrement."

_SLACK = 0.02  # A mask is on target if it keeps no more than this share too many, or too few.


class Miss(NamedTuple):
    """One of the sentences above, and one matrix's figures for it."""

    wording: str
    reached: float
    asked: float
    step: int
    end: int = 0


def aim(sparsity: Sparsity) -> float:
    """The sparsity that was asked for in the end. A `Window` may close before its curve has it."""
    if isinstance(sparsity, Window) and _has_an_end(sparsity):
        return aim(sparsity.curve)
    schedule = as_schedule(sparsity)
    return schedule.target(LAST_STEP) if schedule else cast(float, sparsity)


def of_mask(
    sparsities: Sequence[Sparsity], step: int, kept: int, allowed: int, blocks: int
) -> Miss | None:
    """Judges masks that keep `kept` of their `blocks`, where the aim of `sparsities` is `allowed`.

    There is one sparsity, or one a gate.
    """
    figures = 1 - kept / blocks, sum(map(aim, sparsities)) / len(sparsities), step
    if kept < allowed * (1 - _SLACK):
        return Miss(TOO_SPARSE, *figures)
    if kept <= allowed * (1 + _SLACK):
        return None
    behind = [s for s in sparsities if isinstance(s, Schedule) and s.target(step) < aim(s)]
    if any(schedule.target(LAST_STEP) < aim(schedule) for schedule in behind):
        return Miss(WINDOW_CLOSED, *figures)
    if not step:
        return Miss(NO_STEP, *figures)
    if behind and all(schedule(step) >= aim(schedule) for schedule in behind):
        return Miss(BETWEEN_UPDATES, *figures)
    if behind and all(map(_has_an_end, behind)):
        ends = [bisect.bisect_left(range(LAST_STEP), aim(s), key=s.target) for s in behind]
        return Miss(ENDS_LATER, *figures, max(ends))
    return Miss(CUT_SHORT, *figures)


def _has_an_end(schedule: Schedule) -> bool:
    """Whether the curve is known to rise and then stay. A user's may not take every step."""
    if isinstance(schedule, Window):
        return _has_an_end(schedule.curve)
    return isinstance(schedule, Polynomial | OneShot | Stepwise)
