"""The start of a search: tries the user's functions, and finds a first file that is good enough.

No result can be trusted without those checks, so they run however short the time is.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from compressproj.core.deadline import OutOfTime
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.reporting.rows import Row
from compressproj.searching import direction, evaluation
from compressproj.searching.evaluation import PRECISIONS, ScoredFile, Scorer
from compressproj.searching.search import Search


class Baseline:
    """Prepares a search's state for its first step. `stated` is the user's `higher_is_better`."""

    def __init__(self, search: Search, test: Scorer | None, stated: bool | None) -> None:
        self._search, self._test, self._stated = search, test, stated
        self._state, self._evaluator, self._clock = search.state, search.evaluator, search.clock
        self.in_floats: ScoredFile | None = None  # the given model's file, if no other will do

    def run(self) -> None:
        metric = self._evaluator.score.of_given()
        if self._test:
            with self._clock.timing("test"):
                self._test.of_given()
        if self._state.winner:
            self._resume(self._state.winner, metric)
        else:
            self._state.metric = metric
            self._choose_precision()
        self._search.save()

    def _resume(self, held: ScoredFile, metric: Row) -> None:
        """The folder's winner stays the winner, unless `evaluate` is no longer what it was."""
        state, score, max_loss = self._state, self._evaluator.score, self._search.max_loss
        with self._clock.timing("check"):
            quality = score.with_retry(held.file)
        self._try_out(held.file)
        is_same_metric = metric["name"] == state.metric["name"] and _same(quality, held.quality)
        if not is_same_metric or not _same(metric["valid"], state.metric["valid"]):
            self._find_direction(quality, is_optional=False)
        lost = evaluation.lost(quality, metric["valid"], bool(state.higher_is_better))
        if lost <= max_loss:
            state.metric, state.winner = metric, ScoredFile(held.file, quality, lost)
        elif _same(score.with_retry(held.file), quality):  # A noisy score overrules nothing.
            raise ValueError(
                f"The folder's best model lost {held.lost:.3g} when it was found, and now loses "
                f"{lost:.3g}, which is over max_loss; give the same evaluate again, or choose "
                "another folder."
            )
        self._search.note("resumed", ScoredFile(held.file, quality, lost))

    def _choose_precision(self) -> None:
        """Takes the fastest precision that leaves half of `max_loss` to compression."""
        state, evaluator, search = self._state, self._evaluator, self._search
        with self._clock.timing("check"):
            tolerance, file = self._first_file()
            quality = evaluator.score.with_retry(file)
        self._try_out(file)
        if (moved := abs(quality - state.metric["valid"])) <= search.max_loss:
            state.winner = ScoredFile(file, quality, moved)  # That holds whichever way is better.
        self._find_direction(quality, is_optional=bool(state.winner) and self._stated is None)
        state.winner = None
        scored = self._recorded(tolerance, search.scored(file, quality))
        for finer in [each for each in PRECISIONS if each < tolerance]:
            if scored.lost <= search.max_loss / 2:
                break
            try:
                scored, tolerance = self._finer(finer, scored), finer
            except OutOfTime:
                if state.winner:
                    raise
            except Exception as error:
                if not finer and not state.winner:
                    raise
                search.failed(f"the export {_words(finer)}", error)
        if not state.winner and not math.isfinite(scored.quality):
            raise ValueError(
                f"evaluate gives {scored.quality} for the model's exported file, also in float32, "
                f"but {state.metric['valid']:.5g} for the model. It must treat both alike."
            )
        state.tolerance, self.in_floats = tolerance, scored
        search.starts_from(scored.file)

    def _first_file(self) -> tuple[float, RuntimeFile]:
        """The given model's file in int8, or in floats if that fails, and its tolerance."""
        evaluator = self._evaluator
        try:
            return PRECISIONS[0], evaluator.exported(evaluator.given, PRECISIONS[0])
        except Exception as error:
            failure = error
        file = evaluator.exported(evaluator.given, 0.0)  # This raises if the model is at fault.
        self._search.failed("the export in int8", failure)
        return 0.0, file

    def _finer(self, tolerance: float, last: ScoredFile) -> ScoredFile:
        """Exports and scores the given model in the next precision."""
        evaluator, clock = self._evaluator, self._clock
        is_last_resort = not tolerance and not self._state.winner
        with clock.timing("check") if is_last_resort else clock.doing("check"):
            file = evaluator.exported(evaluator.given, tolerance)
            if file.content == last.file.content:
                return last._replace(file=file)
            quality = evaluator.score.with_retry(file)
        return self._recorded(tolerance, self._search.scored(file, quality))

    def _recorded(self, tolerance: float, scored: ScoredFile) -> ScoredFile:
        if scored.lost <= self._search.max_loss and not self._state.winner:
            self._state.winner = scored
        self._search.note(f"as given, {_words(tolerance)}", scored)
        return scored

    def _try_out(self, file: RuntimeFile) -> None:
        """Learns whether the model streams, and lets a mistake in `test` show at once."""
        self._search.workload = self._search.workload._replace(streams=file.streams)
        if self._test:
            with self._clock.timing("test"):
                self._test.with_retry(file)

    def _find_direction(self, near: float, is_optional: bool) -> None:
        """Finds which way `evaluate` runs. `near` is the score of a file that should be good.

        With `is_optional`, a result can be given without the answer, so the time limit applies.
        """
        state, score, max_loss = self._state, self._evaluator.score, self._search.max_loss
        given = score.metric["valid"]
        is_noise = direction.noise_test(given, near, lambda: score.of_given()["valid"])
        scores = self._damaged_scores(self._clock.doing if is_optional else self._clock.timing)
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
        evaluator = self._evaluator
        for model in direction.damaged(evaluator.dense):
            try:
                with work("damage"):
                    quality = evaluator.score(evaluator.exported(model, 0.0))
            except Exception as error:  # A metric need not be able to read nonsense.
                self._search.failed("scoring a deliberately damaged copy", error)
            else:
                yield quality


def _same(score: float, other: float) -> bool:
    return math.isclose(score, other, rel_tol=1e-6)


def _words(tolerance: float) -> str:
    words = {math.inf: "in int8", 0: "in float32"}
    return words.get(tolerance, f"in int8 but for matrices that it moves by over {tolerance:.1%}")
