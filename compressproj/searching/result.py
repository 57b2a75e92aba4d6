"""What `shrink` returns."""

import functools
import math
import os
import warnings
from pathlib import Path

from keras.layers import Layer

from compressproj.core import files
from compressproj.models import copying, isolation
from compressproj.reporting import inventory, measuring, shipped
from compressproj.reporting.report import Report
from compressproj.reporting.rows import Row
from compressproj.searching import evaluation
from compressproj.searching.evaluation import ScoredFile, Scorer
from compressproj.searching.search import Search


class Result:
    """A result holds the best model that `cp.shrink` found, and its file for the runtime.

    Print it for a summary, and call `export` to write the file.

    Attributes:
        model: The winner as a frozen Keras model, or a copy of the given model if nothing cheaper
            was good enough.
        lost: How much worse the file scores than the given model, by `evaluate`. The search chose
            by this figure, so it is a little too kind.
        test_lost: The same by `test`, or None if there was no `test`. It is infinite if `test`
            failed or gave NaN.
        reason: Why the search ended, and so why the model is no smaller, in words. It also tells
            of any errors on the way.
        report: A `Report` that compares the file with dense and narrow ones. It is measured on
            first use, outside the search's `minutes`.

    Examples:
        >>> model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
        >>> x, held_out = np.random.default_rng(0).normal(size=(2, 64, 16)).astype("float32")
        >>> def error(other):
        ...     return np.mean((other(held_out) - model(held_out)) ** 2)
        >>> result = cp.shrink(model, x, error, max_loss=0.1, minutes=0.05, verbose=False)
        >>> result.export("model.cprt")
        >>> rt.load("model.cprt")(held_out).shape
        (64, 4)
    """

    def __init__(
        self, search: Search, scored: ScoredFile, reason: str, test: Scorer | None
    ) -> None:
        evaluator, state = search.evaluator, search.state
        self._evaluator, model = evaluator, scored.file.model
        self._is_given = model is evaluator.given
        self.model: Layer = copying.replaced(model, {}) if self._is_given else model
        self.reason, self.lost = reason, scored.lost
        self._file, self._history = scored.file, state.history
        self._example = search.data.examples(search.workload.batch)
        metric = state.metric | {"name": state.metric["name"] or "quality"}
        metric["higher_is_better"] = state.higher_is_better
        self._metrics = [metric, metric | {"valid": scored.quality}]
        self.test_lost: float | None = None
        if test and test.metric and (after := self._tested(test)) is not None:
            before = test.metric["valid"]
            self._metrics[0]["test"], self._metrics[1]["test"] = before, after
            self.test_lost = evaluation.lost(after, before, bool(state.higher_is_better))

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the very file that the search scored, for `compressproj_runtime.load`.

        Args:
            path: The file to write, such as `"model.cprt"`. Any file at that path is replaced.

        Raises:
            ValueError: If `path` is a folder.
        """
        if Path(path).is_dir():
            raise ValueError(
                f"{Path(path)} holds something other than a runtime export; choose another path."
            )
        with files.replacing(path) as draft:
            draft.write_bytes(self._file.content)

    @functools.cached_property
    def report(self) -> Report:
        """The report is made on first use, which times and scores the dense and narrow files."""
        given = inventory.contents(self._evaluator.given)
        arms = [
            measuring.describe("given", given),
            measuring.describe("shrunk", inventory.contents(self.model)),
        ]
        arms = [arm | {"metric": own} for arm, own in zip(arms, self._metrics, strict=True)]
        with isolation.preserved(), warnings.catch_warnings(action="ignore"):
            more: Row = {"shipped": self._shipped(), "search": self._history}
        title = f"Compression report: {self.model.name}"
        summary = "The shrunk model's quality is that of its exported file."
        return Report.of(title, summary, arms, [self._losses(), self.reason], **more)

    def __repr__(self) -> str:
        size = f"The file takes {len(self._file.content):,} bytes, in {self._file.precision}."
        return f"{self._losses()} {size} {self.reason}"

    def _tested(self, test: Scorer) -> float | None:
        """The winner's test score. If `test` fails here, the user still gets the result."""
        try:
            return test.with_retry(self._file)
        except KeyboardInterrupt:
            self.reason += " The test was interrupted."
            return None
        except ValueError as error:
            warnings.warn(f"shrink: {error}", stacklevel=4)
            self.reason += f" The test failed: {error}"
            return math.nan

    def _losses(self) -> str:
        before, after = self._metrics
        tested = ""
        if self.test_lost is not None:
            tested = f" On the test, it goes from {before['test']:.5g} to {after['test']:.5g}."
        seen = f"from {before['valid']:.5g} to {after['valid']:.5g}"
        return f"On what the search saw, {before['name']} goes {seen}.{tested}"

    def _shipped(self) -> Row:
        given = self._evaluator.given
        comparison = shipped.Comparison("given", given, self._evaluator.sample, self._example)
        comparison.add_peers()
        comparison.add_dense_int8()
        role = "dense" if self._is_given else shipped.role_of(self.model, given)
        comparison.add("shrunk", "shrunk", role, self._file)
        comparison.add_narrow()
        evaluate = self._evaluator.score.function
        return comparison.measured(functools.partial(measuring.quality, evaluate))
