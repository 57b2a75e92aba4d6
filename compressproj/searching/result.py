"""What `shrink` returns."""

import functools
import os
import warnings
from pathlib import Path

from keras.layers import Layer

from compressproj.core import files
from compressproj.models import checking, copying
from compressproj.reporting import inventory, measuring, peers, shipped
from compressproj.reporting.measuring import Evaluate
from compressproj.reporting.report import Report
from compressproj.reporting.rows import Row
from compressproj.searching.judging import Verdict
from compressproj.searching.search import Search
from compressproj.shipping.runtime_file import Runtime


class Result:
    """A result holds the best model that `cp.shrink` found, and its file for the runtime.

    Print it for a summary, and call `export` to write the file.

    Attributes:
        model: The winner as a frozen Keras model, or a copy of the given model if nothing cheaper
            was good enough.
        lost: How much worse the file scores than the given model, by `evaluate`. The search chose
            by this figure, so it is a little too kind.
        test_lost: The same by `test`, or None if `cp.shrink` was given no `test`.
        reason: Why the search ended, and so why the model is no smaller, in words.
        report: A `Report` that compares the file with dense and narrow ones. It is measured on
            first use, outside the search's `minutes`.

    Examples:
        >>> model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(4)])
        >>> x, held_out = np.random.default_rng(0).normal(size=(2, 64, 16)).astype("float32")
        >>> def error(other):
        ...     return np.mean((other(held_out) - model(held_out)) ** 2)
        >>> result = cp.shrink(model, x, error, minutes=0.05, goal="size", verbose=False)
        >>> result.export("model.cprt")
        >>> rt.load("model.cprt")(held_out).shape
        (64, 4)
    """

    def __init__(self, search: Search, reason: str, test: Evaluate | None) -> None:
        judge = self._judge = search.judge
        given = judge.given
        model, verdict = search.winner or (given, None)
        if verdict is None:
            verdict = Verdict(judge.exported(given, 0.0), judge.metric["valid"], 0.0)
        self.model: Layer = copying.replaced(given, {}) if model is given else model
        self.reason, self.lost = reason, verdict.lost
        self._file, self._history = verdict.file, search.state.history
        self._precision = "int8" if verdict.file.is_int8 else "float32"
        self._example = search.data.examples(search.use.batch)
        self._sample, self._is_given = judge.sample, model is given
        self._metrics = [dict(judge.metric), judge.metric | {"valid": verdict.quality}]
        self.test_lost: float | None = None
        if test:
            self._metrics[0]["test"] = before = measuring.quality(test, given)["valid"]
            self._metrics[1]["test"] = after = judge.score(verdict.file, test, "test")
            self.test_lost = judge.sign * (after - before)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes the very file that the search scored, for `compressproj_runtime.load`.

        Args:
            path: The file to write, such as `"model.cprt"`. Any file at that path is replaced.

        Raises:
            ValueError: If `path` is a folder.
        """
        if not Runtime.may_replace(Path(path)):
            raise ValueError(
                f"{Path(path)} holds something other than a runtime export; choose another path."
            )
        with files.replacing(path) as draft:
            draft.write_bytes(self._file.content)

    @functools.cached_property
    def report(self) -> Report:
        """The report is made on first use, which times and scores the dense and narrow files."""
        given = inventory.contents(self._judge.given)
        arms = [
            measuring.describe("given", given),
            measuring.describe("shrunk", inventory.contents(self.model)),
        ]
        arms = [arm | {"metric": own} for arm, own in zip(arms, self._metrics, strict=True)]
        with checking.seeds_kept(), warnings.catch_warnings(action="ignore"):
            more = {"shipped": self._shipped(), "search": self._history}
        title = f"Compression report: {self.model.name}"
        summary = "The shrunk model's quality is that of its exported file."
        return Report.of(title, summary, arms, [self._losses(), self.reason], **more)

    def __repr__(self) -> str:
        size = f"The file takes {len(self._file.content):,} bytes, in {self._precision}."
        return f"{self._losses()} {size} {self.reason}"

    def _losses(self) -> str:
        before, after = self._metrics
        tested = ""
        if self.test_lost is not None:
            tested = f" On the test, it goes from {before['test']:.5g} to {after['test']:.5g}."
        seen = f"from {before['valid']:.5g} to {after['valid']:.5g}"
        return f"On what the search saw, {before['name']} goes {seen}.{tested}"

    def _shipped(self) -> Row:
        given = self._judge.given
        comparison = shipped.Comparison(given, self._sample, self._example)
        for interpreter in peers.installed():
            comparison.add_peers(interpreter)
        comparison.add_dense_int8()
        role = "dense" if self._is_given else shipped.role_of(self.model, given)
        comparison.add(f"shrunk, {self._precision}", role, self._file)
        comparison.add_narrow()
        return comparison.measured(functools.partial(measuring.quality, self._judge.evaluate))
