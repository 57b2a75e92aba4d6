"""The search: a step down in cost, training until the quality is back, and then the next step."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.reporting import shipped, timing
from compressproj.reporting.rows import Row
from compressproj.searching.clock import Clock
from compressproj.searching.costs import Use
from compressproj.searching.data import Data
from compressproj.searching.judging import PRECISIONS, Judge, Verdict
from compressproj.searching.stepping import Move, Step, Stepper, Version
from compressproj.searching.tuning import Tuner
from compressproj.shipping.running import RuntimeFile
from compressproj.training.distilling import Teacher

# Of many trained models, one passes by luck. So they must stay within this share of `max_loss`.
MARGIN = 0.8

_FIRST_SHARE, _LEAST_SHARE, _MOST_SHARE = 0.2, 0.015, 0.5  # of the cost, which one step saves
_LARGE_STEP = 0.08
_DOUBT = 1.6
_HOPELESS = 1.5  # A step that starts so many times worse than one that failed is not trained.
_SLOWER = 1.03  # A step whose file measures so much dearer was predicted wrongly.
_LEAST_RATE = 3e-4
_CHECKS = 60  # The first spell of training after a step lasts this part of the time.


@dataclasses.dataclass
class State:
    """All that a resumed search needs."""

    base: Version  # the last model that was good enough, from which the next step starts
    best: Version | None = None  # the cheapest of those; None stands for the given model
    pending: Version | None = None  # the model that `step` led to, which is being trained
    step: Step | None = None
    tolerance: float | None = None
    share: float = _FIRST_SHARE
    rate: float | None = None
    banned: list[Move] = dataclasses.field(default_factory=list)
    doubts: dict[str, float] = dataclasses.field(default_factory=dict)
    history: list[Row] = dataclasses.field(default_factory=list)

    def learn_from_failure(self, step: Step) -> None:
        """The next step is smaller, and trusts less in moves like this one's largest.

        A move that was too much even as a step of its own is never made again.
        """
        worst = step.moves[-1]
        self.doubts[worst.kind] = _DOUBT * self.doubts.get(worst.kind, 1)
        if step.is_single or self.share == _LEAST_SHARE:
            self.banned.append(worst)
        self.share = max(min(self.share, step.saving) / 2, _LEAST_SHARE)


@dataclasses.dataclass
class Search:
    """`run` may be broken off at any point: `winner` is then the best so far."""

    state: State
    judge: Judge
    data: Data
    teacher: Teacher
    learns_targets: bool
    use: Use
    is_local: bool  # whether the profile is of this machine, so that files can be timed
    max_loss: float
    clock: Clock
    on_check: Callable[[Row], None]
    on_change: Callable[[State], None]
    winner: tuple[Layer, Verdict] | None = None
    _stepper: Stepper | None = None
    _base_file: RuntimeFile | None = None
    _failed_from: float = math.inf  # the least loss before training, of the base's failed steps

    def run(self) -> None:
        """Returns when no step is left to try, and raises `OutOfTime` before that."""
        state = self.state
        self._choose_precision()
        if state.best:
            self._consider(state.best, self._check(state.best.model, "resumed"))
        while state.pending or self._step():
            assert state.pending and state.step
            spells = self._recover(state.pending, state.step)
            if spells is None:
                state.learn_from_failure(state.step)
            else:
                factor = {0: 1.5, 1: 1.2, 2: 0.9}.get(spells, 0.6)
                state.share = min(max(state.share * factor, _LEAST_SHARE), _MOST_SHARE)
            state.pending = state.step = None
            self.on_change(state)

    def _choose_precision(self) -> None:
        """The fastest that leaves half of `max_loss` to compression. Floats are the last resort."""
        state, given, contents = self.state, self.judge.given, set[bytes]()
        for tolerance in PRECISIONS if state.tolerance is None else [state.tolerance]:
            if contents:
                self.clock.watch()
            with self.clock.doing("check"):
                file = self.judge.exported(given, tolerance)
                if file.content in contents:
                    continue
                contents.add(file.content)
                verdict = self.judge.verdict(file)
            self.use = self.use._replace(streams=file.streams)
            self._note(f"as given, {precision_words(tolerance)}", verdict)
            if verdict.lost <= self.max_loss and self.winner is None:
                self.winner = given, verdict
            if verdict.lost <= self.max_loss / 2:
                break
        state.tolerance = tolerance
        if not state.best and not shipped.compressed_matrices(given):
            self._base_file = file

    def _step(self) -> bool:
        """Makes the next pending model, if there is a step left."""
        state = self.state
        if self._stepper is None or self._stepper.start is not state.base:
            with self.clock.doing("survey"):
                sample, kinds = self.data.sample(2), self.teacher.kinds
                self._stepper = Stepper(state.base, sample, kinds, self.use, self.clock.watch)
        if step := self._stepper.plan(state.share, state.banned, state.doubts):
            with self.clock.doing("step"):
                state.pending, state.step = self._stepper.take(step), step
        return step is not None

    def _recover(self, version: Version, step: Step) -> int | None:
        """Returns how many spells of training it took to be good enough, or None on giving up."""
        change = ", ".join(map(str, reversed(step.moves)))
        verdict = self._check(version.model, change)
        if self._base_file and (self._ratio(verdict.file, self._base_file) or 0) > _SLOWER:
            return None
        if self._passes(version, verdict):
            return 0
        if (start := verdict.lost) > _HOPELESS * self._failed_from:
            return None
        with self.clock.doing("trace"):
            teacher = None if self.learns_targets else self.teacher
            tuner = Tuner(version.model, self.data, self.judge.given, teacher)
        first = max(self.clock.seconds / _CHECKS, 3 * self.clock.took("check"))
        seconds, curve = 0.0, list[tuple[float, float]]()
        while self._has_hope(curve, step):
            self.clock.watch()
            seconds += self._train(tuner, min(max(first, seconds / 2), self.clock.left()))
            self.state.pending = version = version._replace(model=tuner.tuned())
            verdict = self._check(version.model, f"trained for {seconds:.0f} s")
            curve.append((seconds, verdict.lost))
            if self._passes(version, verdict):
                return len(curve)
            self.on_change(self.state)
        self._failed_from = min(self._failed_from, start)
        return None

    def _train(self, tuner: Tuner, seconds: float) -> float:
        """The first spell of all is a race between rates. Returns the seconds that count."""
        state = self.state
        if state.rate is None:
            seconds = min(seconds / 2, self.clock.left() / 3)
            state.rate = tuner.race(seconds)
            return seconds
        before = tuner.loss()
        tuner.train(seconds, state.rate)
        if tuner.loss() >= before:
            state.rate = max(state.rate / 2, _LEAST_RATE)
        return seconds

    def _has_hope(self, curve: list[tuple[float, float]], step: Step) -> bool:
        """Whether the loss, falling with the logarithm of the time, would get there in time.

        A large step may use only half of the time left, since a smaller one could follow.
        """
        if curve and not math.isfinite(curve[-1][1]):
            return False
        if len(curve) < 3:
            return True
        seconds, lost = np.array(curve[-4:]).T
        slope = np.polyfit(np.log(seconds), lost, 1)[0]
        more = max(self.clock.left(), 0) / (2 if step.saving > _LARGE_STEP else 1)
        return bool(lost[-1] + slope * math.log(1 + more / seconds[-1]) <= MARGIN * self.max_loss)

    def _check(self, model: Layer, change: str) -> Verdict:
        assert self.state.tolerance is not None
        with self.clock.doing("check"):
            frozen = compressing.freeze(model, check=False)
            verdict = self.judge.verdict(self.judge.exported(frozen, self.state.tolerance))
        self._note(change, verdict)
        return verdict

    def _passes(self, version: Version, verdict: Verdict) -> bool:
        if verdict.lost > MARGIN * self.max_loss:
            return False
        self.state.base, self._base_file, self._failed_from = version, verdict.file, math.inf
        self._consider(version, verdict)
        return True

    def _consider(self, version: Version, verdict: Verdict) -> None:
        if verdict.lost > self.max_loss:
            return
        if self.winner is None or (self._ratio(verdict.file, self.winner[1].file) or 0) < 1:
            self.winner, self.state.best = (verdict.file.model, verdict), version

    def _ratio(self, new: RuntimeFile, old: RuntimeFile) -> float | None:
        """Of the measured costs. For another machine there is only the prediction, which falls."""
        if self.use.profile is None:
            return len(new.content) / len(old.content)
        if not self.is_local:
            return None
        example = self.data.examples(self.use.batch)
        times = timing.interleaved({0: new.timed(example), 1: old.timed(example)}, 60, 0.002)
        return times[0].low / times[1].low

    def _note(self, change: str, verdict: Verdict) -> None:
        call = verdict.file.timed(self.data.examples(self.use.batch))
        row = {
            "seconds": self.clock.passed,
            "change": change,
            "quality": verdict.quality,
            "lost": verdict.lost,
            "shipped_bytes": len(verdict.file.content),
            "shipped_ms": timing.interleaved({"": call}, 3, 0.01)[""].median,
        }
        self.state.history.append(row)
        self.on_check(row)


def precision_words(tolerance: float) -> str:
    words = {math.inf: "in int8", 0: "in float32"}
    return words.get(tolerance, f"in int8 but for matrices that it moves by over {tolerance:.1%}")
