"""What comes before the first step: the user's functions are tried, and a first file is found.

What no result can be trusted without is done however short the time is.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from compressproj.core.deadline import OutOfTime
from compressproj.export.runtime.running import RuntimeFile
from compressproj.reporting.rows import Row
from compressproj.searching import direction, evaluation
from compressproj.searching.evaluation import PRECISIONS, Scorer, Verdict
from compressproj.searching.search import Search


class Opening:
    """`stated` is the user's `higher_is_better`."""

    def __init__(self, search: Search, test: Scorer | None, stated: bool | None) -> None:
        self._search, self._test, self._stated = search, test, stated
        self._state, self._judge, self._clock = search.state, search.judge, search.clock
        self.in_floats: Verdict | None = None  # the given model's file, if no other will do

    def run(self) -> None:
        metric = self._judge.score.of_given()
        if self._test:
            with self._clock.timing("test"):
                self._test.of_given()
        if self._state.winner:
            self._resume(self._state.winner, metric)
        else:
            self._state.metric = metric
            self._choose_precision()
        self._search.save()

    def _resume(self, held: Verdict, metric: Row) -> None:
        """The folder's winner stays the winner, unless `evaluate` is no longer what it was."""
        state, score, max_loss = self._state, self._judge.score, self._search.max_loss
        with self._clock.timing("check"):
            quality = score.insisting(held.file)
        self._try_out(held.file)
        is_same_metric = metric["name"] == state.metric["name"] and _same(quality, held.quality)
        if not is_same_metric or not _same(metric["valid"], state.metric["valid"]):
            self._orient(quality, may_wait=False)
        lost = evaluation.lost(quality, metric["valid"], bool(state.higher_is_better))
        if lost <= max_loss:
            state.metric, state.winner = metric, Verdict(held.file, quality, lost)
        elif _same(score.insisting(held.file), quality):  # A noisy score overrules nothing.
            raise ValueError(
                f"The folder's best model lost {held.lost:.3g} when it was found, and now loses "
                f"{lost:.3g}, which is over max_loss; give the same evaluate again, or choose "
                "another folder."
            )
        self._search.note("resumed", Verdict(held.file, quality, lost))

    def _choose_precision(self) -> None:
        """The fastest that leaves half of `max_loss` to compression. Floats are the last resort."""
        state, judge, search = self._state, self._judge, self._search
        with self._clock.timing("check"):
            tolerance, file = self._first_file()
            quality = judge.score.insisting(file)
        self._try_out(file)
        if (moved := abs(quality - state.metric["valid"])) <= search.max_loss:
            state.winner = Verdict(file, quality, moved)  # That holds whichever way is better.
        self._orient(quality, may_wait=bool(state.winner) and self._stated is None)
        state.winner = None
        verdict = self._taken(tolerance, search.verdict(file, quality))
        for finer in [each for each in PRECISIONS if each < tolerance]:
            if verdict.lost <= search.max_loss / 2:
                break
            try:
                verdict, tolerance = self._finer(finer, verdict), finer
            except OutOfTime:
                if state.winner:
                    raise
            except Exception as error:
                if not finer and not state.winner:
                    raise
                search.failed(f"the export {_words(finer)}", error)
        if not state.winner and not math.isfinite(verdict.quality):
            raise ValueError(
                f"evaluate gives {verdict.quality} for the model's exported file, also in float32, "
                f"but {state.metric['valid']:.5g} for the model. It must treat both alike."
            )
        state.tolerance, self.in_floats = tolerance, verdict
        search.starts_from(verdict.file)

    def _first_file(self) -> tuple[float, RuntimeFile]:
        judge = self._judge
        try:
            return PRECISIONS[0], judge.exported(judge.given, PRECISIONS[0])
        except Exception as error:
            failure = error
        file = judge.exported(judge.given, 0.0)  # This raises if the model is at fault.
        self._search.failed("the export in int8", failure)
        return 0.0, file

    def _finer(self, tolerance: float, last: Verdict) -> Verdict:
        judge, is_needed = self._judge, not tolerance and not self._state.winner
        with (self._clock.timing if is_needed else self._clock.doing)("check"):
            file = judge.exported(judge.given, tolerance)
            if file.content == last.file.content:
                return last._replace(file=file)
            quality = judge.score.insisting(file)
        return self._taken(tolerance, self._search.verdict(file, quality))

    def _taken(self, tolerance: float, verdict: Verdict) -> Verdict:
        if verdict.lost <= self._search.max_loss and not self._state.winner:
            self._state.winner = verdict
        self._search.note(f"as given, {_words(tolerance)}", verdict)
        return verdict

    def _try_out(self, file: RuntimeFile) -> None:
        self._search.use = self._search.use._replace(streams=file.streams)
        if self._test:
            with self._clock.timing("test"):
                self._test.insisting(file)

    def _orient(self, near: float, may_wait: bool) -> None:
        """Finds which way `evaluate` runs. `near` is the score of a file that should be good."""
        state, score, max_loss = self._state, self._judge.score, self._search.max_loss
        given = score.metric["valid"]
        is_noise = direction.noise_test(given, near, lambda: score.of_given()["valid"])
        scores = self._damaged_scores(self._clock.doing if may_wait else self._clock.timing)
        found, worst = direction.found(scores, given, is_noise, self._stated)
        seen = f"evaluate gives {given:.5g} for the model and {worst:.5g} for a damaged copy"
        if found is None:
            raise ValueError(
                f"{seen}, so it cannot tell good from bad. Give a metric that depends on the "
                "outputs, on enough examples; if this one does, give higher_is_better."
            )
        if state.higher_is_better not in (None, found):
            raise ValueError(
                f"The folder holds a search with higher_is_better={not found}, but {seen}; remove "
                "that search, or choose another folder."
            )
        if evaluation.lost(worst, given, found) <= max_loss:
            warnings.warn(
                f"shrink: max_loss={max_loss:g} allows a ruined model, since {seen}. max_loss is "
                "in evaluate's own units.",
                stacklevel=2,
            )
        state.higher_is_better = found

    def _damaged_scores(self, work: Callable[[str], AbstractContextManager]) -> Iterator[float]:
        judge = self._judge
        for model in direction.damaged(judge.dense):
            try:
                with work("damage"):
                    quality = judge.score(judge.exported(model, 0.0))
            except Exception as error:  # A metric need not be able to read nonsense.
                self._search.failed("scoring a deliberately damaged copy", error)
            else:
                yield quality


def _same(score: float, other: float) -> bool:
    return math.isclose(score, other, rel_tol=1e-6)


def _words(tolerance: float) -> str:
    words = {math.inf: "in int8", 0: "in float32"}
    return words.get(tolerance, f"in int8 but for matrices that it moves by over {tolerance:.1%}")
