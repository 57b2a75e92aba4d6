"""The search: a step down in cost, training until the quality is back, and then the next step."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator

import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.core.deadline import OutOfTime
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.models import recording
from compressproj.reporting import shipped, timing
from compressproj.reporting.rows import Row
from compressproj.searching import evaluation
from compressproj.searching.clock import Clock
from compressproj.searching.costs import Workload
from compressproj.searching.data import Data
from compressproj.searching.evaluation import Evaluator, ScoredFile
from compressproj.searching.fine_tuning import MOST_RACED, Tuner
from compressproj.searching.moves import Move, Step, Stepper, Version
from compressproj.training.teacher import Teacher

# Of many trained models, one passes by luck. So they must stay within this share of `max_loss`.
MARGIN = 0.8

_FIRST_SHARE, _LEAST_SHARE, _MOST_SHARE = 0.2, 0.015, 0.5  # of the cost, which one step saves
_LARGE_STEP = 0.08  # a share of the cost
_DOUBT = 1.6  # After a failed step, the errors of its worst kind of move count this much more.
_HOPELESS = 1.5  # A step that starts this many times worse than a failed one is not trained.
_SLOWER = 1.03  # A step whose file measures this much more costly was predicted wrongly.
_RETRIES, _PATIENCE = 2, 3  # Failed steps get so many more tries, each with so much more training.
_CHECKS = 60  # The first round of training after a step lasts 1 / _CHECKS of the search's time.
_TIMED = 0.002  # Timing a slow file takes about this share of the time.
_MOST_FAILURES = 10  # This many errors in a row end the search.


@dataclasses.dataclass
class State:
    """All that a resumed search needs."""

    base: Version  # the last model that was good enough, from which the next step starts
    best: Version | None = None  # the cheapest of those; None stands for the given model
    winner: ScoredFile | None = None  # the file of `best`, or None if no file was good enough
    pending: Version | None = None  # the model that `step` led to, which is being trained
    step: Step | None = None
    metric: Row = dataclasses.field(default_factory=dict)  # what the given model scores
    higher_is_better: bool | None = None
    tolerance: float | None = None  # the exports' precision, one of `evaluation.PRECISIONS`
    share: float = _FIRST_SHARE  # of the cost, which the next step is to save
    rate: float | None = None  # the learning rate, once one has been chosen
    banned: list[Move] = dataclasses.field(default_factory=list)
    doubts: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[Row] = dataclasses.field(default_factory=list)

    def learn_from_failure(self, step: Step) -> None:
        """Makes the next step smaller, and less likely to have a move like this step's worst.

        A move that was too much even as a step of its own is banned.
        """
        worst = step.moves[-1]
        self.doubts[worst.kind] = _DOUBT * self.doubts.get(worst.kind, 1)
        if step.is_single or self.share == _LEAST_SHARE:
            self.banned.append(worst)
        self.share = max(min(self.share, step.saving) / 2, _LEAST_SHARE)


@dataclasses.dataclass
class Search:
    """Takes one step after another. Wherever `run` stops, `state.winner` is the best so far."""

    state: State
    evaluator: Evaluator
    data: Data
    teacher: Teacher
    learns_targets: bool
    workload: Workload
    is_local: bool  # whether the profile is of this machine, so that files can be timed
    max_loss: float
    clock: Clock
    on_check: Callable[[Row], None]
    on_change: Callable[[State], None]
    failures: list[str] = dataclasses.field(default_factory=list)
    # Moves that led to an error. The folder does not keep them, since the cause may pass.
    _avoided: list[Move] = dataclasses.field(default_factory=list)  # from the present base
    _broken: list[Move] = dataclasses.field(default_factory=list)  # from any base
    _stepper: Stepper | None = None
    _base_file: RuntimeFile | None = None
    _failed_from: float = math.inf  # the least loss before training, of the base's failed steps
    _retries: int = 0
    _slowing: float = 1.0  # the share of the learning rate with which this step goes on
    _given_up: list[Move] = dataclasses.field(default_factory=list)  # Training did not save these.

    def run(self) -> str:
        """Returns why there is no further step, or raises `OutOfTime`."""
        state, in_a_row = self.state, 0
        with self.clock.limited():
            while in_a_row < _MOST_FAILURES:
                try:
                    if not state.pending and not self._step() and not self._retry():
                        return "No further step stayed within max_loss."
                    self._settle()
                    in_a_row = 0
                except Exception as error:
                    in_a_row += 1
                    self.failed(f"the step {state.step}" if state.step else "a survey", error)
                    if state.step:
                        self._avoided.append(state.step.moves[-1])
                    state.share = max(state.share / 2, _LEAST_SHARE)
                state.pending = state.step = None
                self.save()
        return f"The search gave up after {in_a_row} errors in a row."

    def starts_from(self, file: RuntimeFile) -> None:
        """The first step must beat the given model's `file`, unless that model is compressed."""
        if not shipped.compressed_matrices(self.evaluator.given):
            self._base_file = file

    def scored(self, file: RuntimeFile, quality: float) -> ScoredFile:
        given, is_higher = self.state.metric["valid"], bool(self.state.higher_is_better)
        return ScoredFile(file, quality, evaluation.lost(quality, given, is_higher))

    def note(self, change: str, scored: ScoredFile) -> None:
        """Times a scored file, and adds it to the history."""
        call = scored.file.timed(self.data.examples(self.workload.batch))
        row = {
            "seconds": self.clock.passed,
            "change": change,
            "quality": scored.quality,
            "lost": scored.lost,
            "shipped_bytes": len(scored.file.content),
            "shipped_ms": timing.median_ms(call, 3, 0.01),
        }
        self.state.history.append(row)
        self.on_check(row)

    def failed(self, what: str, error: Exception) -> None:
        self.failures.append(recording.one_line(error))
        warnings.warn(f"shrink: {what} failed ({self.failures[-1]}).", stacklevel=2)

    def save(self) -> None:
        try:
            with self.clock.timing("save"):
                self.on_change(self.state)
        except OSError as error:
            self.failed("writing to the folder", error)

    def _step(self) -> bool:
        """Makes the next pending model, if there is a step left."""
        state = self.state
        if self._stepper is None or self._stepper.start is not state.base:
            with self.clock.doing("survey"):
                sample, kinds = self.data.sample(2), self.teacher.kinds
                self._stepper = Stepper(state.base, sample, kinds, self.workload, self.failed)
        banned = [*state.banned, *self._avoided, *self._broken]
        if not (step := self._stepper.plan(state.share, banned, state.doubts)):
            return False
        state.step = step
        with self._blaming(step), self.clock.doing("step"):
            state.pending = self._stepper.take(step)
        self.save()
        return True

    def _retry(self) -> bool:
        """Lets the moves that were given up in again, with more training, and takes a step."""
        state = self.state
        if self._retries == _RETRIES or not self._given_up:
            return False
        state.banned = [move for move in state.banned if move not in self._given_up]
        state.share, state.rate, state.doubts = _LARGE_STEP, None, {}
        self._retries, self._given_up, self._failed_from = self._retries + 1, [], math.inf
        return self._step()

    @contextlib.contextmanager
    def _blaming(self, step: Step) -> Iterator[None]:
        """After an error inside, rules out each kind of move that fails as a step of its own."""
        try:
            yield
        except Exception:
            if self._stepper is None:  # The step comes from the folder.
                raise
            for move in step.moves:
                try:
                    self._exported(self._stepper.take(Step([move], 0)).model)
                except Exception:
                    self._broken.append(move.mildest())
            raise

    def _settle(self) -> None:
        """Makes the pending model good enough or gives it up, and sizes the next step by that."""
        state = self.state
        assert state.pending and state.step
        rounds = self._recover(state.pending, state.step)
        if rounds is None:
            state.learn_from_failure(state.step)
        else:
            factor = {0: 1.5, 1: 1.2, 2: 0.9}.get(rounds, 0.6)
            state.share = min(max(state.share * factor, _LEAST_SHARE), _MOST_SHARE)

    def _recover(self, version: Version, step: Step) -> int | None:
        """Returns how many rounds of training it took to be good enough, or None on giving up."""
        scored = self._check(version.model, step, str(step))
        if self._base_file and self._cost_ratio(scored.file, self._base_file) > _SLOWER:
            return None
        if self._accept(version, scored):
            return 0
        if (start := scored.lost) > _HOPELESS * self._failed_from:
            return None
        with self.clock.doing("trace"):
            compiled = self.evaluator.given if self.learns_targets else None
            tuner = Tuner(version.model, self.data, self.teacher, compiled)
        first = max(self.clock.seconds / _CHECKS, 3 * self.clock.took("check"))
        first *= _PATIENCE**self._retries
        self._slowing = 1.0
        seconds, curve = 0.0, list[tuple[float, float]]()
        while self._has_hope(curve, step):
            seconds += self._train(tuner, max(first, seconds / 2))
            self.state.pending = version = version._replace(model=tuner.tuned())
            scored = self._check(version.model, step, f"trained for {seconds:.0f} s")
            curve.append((seconds, scored.lost))
            if self._accept(version, scored):
                return len(curve)
            self.save()
        self._failed_from = min(self._failed_from, start)
        self._given_up.append(step.moves[-1])
        return None

    def _train(self, tuner: Tuner, seconds: float) -> float:
        """Trains for one round, and returns its seconds. The very first one chooses the rate."""
        state, clock = self.state, self.clock
        with clock.doing("loss"):
            before = tuner.loss()
        rounds = MOST_RACED if state.rate is None else 1
        # Each round ends with a loss. Copying the result takes about as long as one more.
        spare = (clock.left() - (rounds + 1) * clock.took("loss")) / rounds
        if spare <= 0:
            raise OutOfTime
        if state.rate is None:
            seconds = min(seconds / 2, spare)
            state.rate = tuner.race(seconds)
            return seconds
        seconds = min(seconds, spare)
        tuner.train(seconds, state.rate * self._slowing)
        if tuner.loss() >= before:
            self._slowing /= 2
        return seconds

    def _has_hope(self, curve: list[tuple[float, float]], step: Step) -> bool:
        """Whether the loss would fall far enough in the time left, if it goes with log(time).

        `curve` has the seconds of training and the quality lost, after each round so far. A large
        step may use only half of the time left, since a smaller one could follow.
        """
        if curve and not math.isfinite(curve[-1][1]):
            return False
        if len(curve) < 3:
            return True
        seconds, lost = np.array(curve[-4:]).T
        slope = np.polyfit(np.log(seconds), lost, 1)[0]
        more = max(self.clock.left(), 0) / (2 if step.saving > _LARGE_STEP else 1)
        return bool(lost[-1] + slope * math.log(1 + more / seconds[-1]) <= MARGIN * self.max_loss)

    def _check(self, model: Layer, step: Step, change: str) -> ScoredFile:
        with self.clock.doing("check"):
            with self._blaming(step):
                file = self._exported(model)
            scored = self.scored(file, self.evaluator.score(file))
            self.note(change, scored)
        return scored

    def _exported(self, model: Layer) -> RuntimeFile:
        assert self.state.tolerance is not None
        return self.evaluator.exported(compressing.freeze(model, check=False), self.state.tolerance)

    def _accept(self, version: Version, scored: ScoredFile) -> bool:
        """Makes a model the next base if it is good enough, and the best if it is also cheapest."""
        state = self.state
        if scored.lost > MARGIN * self.max_loss:
            return False
        if state.winner is None or self._cost_ratio(scored.file, state.winner.file) < 1:
            state.winner, state.best = scored, version
        state.base, self._base_file, self._failed_from = version, scored.file, math.inf
        self._avoided.clear()
        return True

    def _cost_ratio(self, new: RuntimeFile, old: RuntimeFile) -> float:
        """The ratio of two files' measured sizes or times."""
        if self.workload.profile is None:
            return len(new.content) / len(old.content)
        if not self.is_local:
            return 0.0  # For another machine there is only the prediction, which each step lowers.
        example = self.data.examples(self.workload.batch)
        call = self.state.history[-1]["shipped_ms"] / 1000
        rounds = int(np.clip(self.clock.seconds * _TIMED / call, 3, 60))
        with self.clock.timing("compare"):
            calls = {"new": new.timed(example), "old": old.timed(example)}
            times = timing.interleaved(calls, rounds, 0.002)
        return times["new"].low / times["old"].low
