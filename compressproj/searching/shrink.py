"""`shrink`: from a trained model to the fastest or smallest one that is still good enough."""

import math
import numbers
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras.layers import Layer

from compressproj.converting import compressing
from compressproj.core.checks import one_of, whole_number
from compressproj.core.deadline import OutOfTime
from compressproj.export.runtime.loaded import RuntimeFile
from compressproj.models import isolation, tree
from compressproj.reporting import shipped, text
from compressproj.reporting.measuring import Evaluate
from compressproj.reporting.rows import Row
from compressproj.searching.baseline import Baseline
from compressproj.searching.clock import Clock
from compressproj.searching.costs import Layout, Workload
from compressproj.searching.data import Data
from compressproj.searching.evaluation import Evaluator, ScoredFile, Scorer
from compressproj.searching.folder import Folder
from compressproj.searching.machine_profile import Profile
from compressproj.searching.moves import Version
from compressproj.searching.result import Result
from compressproj.searching.search import Search, State
from compressproj.training import heads
from compressproj.training.teacher import Teacher

_UNCOMPILED = (
    "The data has targets, but the model has no loss, so shrink learns from the model's own "
    "outputs. To use the targets, compile it with a loss."
)


def shrink(
    model: Layer,
    data: Any,
    evaluate: Evaluate,
    *,
    max_loss: float,
    minutes: float = 30,
    higher_is_better: bool | None = None,
    goal: str = "speed",
    test: Evaluate | None = None,
    batch: int = 1,
    profile: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    folder: str | os.PathLike[str] | None = None,
    seed: int = 0,
    verbose: bool = True,
) -> Result:
    """Searches for the fastest or smallest version of a trained model that is still good enough.

    The search removes units and heads, and prunes, factors and rounds matrices. It goes in steps,
    and fine-tunes the model between them. Each candidate is exported for the runtime, and
    `evaluate` scores that file. Ctrl-C ends the search and returns the best model so far. An error
    in a step, or in `evaluate` during one, gives a warning and costs that step. Since the search
    goes by the clock, two runs need not give the same model.

    Args:
        model: A trained Keras 3 model that the runtime can run, without stateful layers. It never
            changes.
        data: Training data as `fit` takes it: inputs, `(inputs, targets)` or a dataset. The
            candidates learn the model's own outputs. With targets, they also lower the loss that
            the model was compiled with.
        evaluate: A function from a model to its quality, as a number or as `{name: number}`. It is
            also handed exported files, which it can call as it would call the model.
        max_loss: How much worse the result's file may score than `model`, in `evaluate`'s units.
            For an accuracy from 0 to 1, one point is 0.01.
        minutes: The time for the whole call. Scoring `model`, its damaged copies and a first file
            that is good enough may overrun a very short time.
        higher_is_better: Whether `evaluate` gives a score such as accuracy, and not a loss. The
            search finds that out by scoring deliberately damaged copies of `model`, and refuses a
            value that says otherwise.
        goal: `"speed"` for the fastest calls on one thread, or `"size"` for the smallest file.
        test: A second function like `evaluate`, on other data. It scores `model` and the winner.
            Before the search it is also tried on a file, and that score is not used.
        batch: The number of examples in one call of your application, at most 65,536.
        profile: Another machine's kernel times, to search for speed there. Give the path of a file
            from `python -m compressproj_runtime --profile FILE`, or the dict from
            `compressproj_runtime.profile()`. By default, this machine is timed.
        folder: A folder that keeps the state of the search, so that the same call goes on where
            the last one ended. The result is then never worse than the folder's best.
        seed: The seed for shuffling arrays in `data`.
        verbose: Whether to print a line for each candidate that is scored, and the result.

    Returns:
        A `Result`, with the winning model, its file for the runtime and the quality lost.

    Raises:
        ValueError: If an argument is out of range, `data` is empty, or the model is stateful or
            cannot be exported for the runtime. Also if `evaluate` or `test` gives no finite number
            for `model` or cannot score a file, `higher_is_better` is wrong, or it is missing and
            `evaluate` cannot tell a damaged copy from `model`. Also if `profile` is damaged or
            comes with `goal="size"`, or `folder` holds a search with another model, other settings
            or another `evaluate`.
        ImportError: If the runtime was installed without its compiled part.

    Examples:
        >>> model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(16)])
        >>> x, held_out = np.random.default_rng(0).normal(size=(2, 64, 16)).astype("float32")
        >>> def error(other):
        ...     return np.mean((other(held_out) - model(held_out)) ** 2)
        >>> result = cp.shrink(model, x, error, max_loss=0.1, minutes=0.05, verbose=False)
        >>> result.lost <= 0.1
        True
    """
    _check_arguments(model, evaluate, test, max_loss, minutes, higher_is_better)
    stated = None if higher_is_better is None else bool(higher_is_better)
    clock = Clock(60 * minutes)
    if whole_number("batch", batch) > 65_536:
        raise ValueError(f"batch is what one call takes, and at most 65,536, got {batch:,}.")
    workload = Workload(_profile(goal, profile), int(batch), streams=False)
    batches = Data(model, data, whole_number("seed", seed, minimum=0))
    has_loss = _has_loss(model)
    if batches.has_targets and not has_loss:
        warnings.warn(_UNCOMPILED, stacklevel=2)
    settings = {"goal": goal, "max_loss": float(max_loss), "batch": int(batch)}
    settings["higher_is_better"] = stated
    kept = None if folder is None else Folder(Path(folder), model, settings)
    with isolation.preserved(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(compress|narrow):")  # The checks show a poor fit.
        warnings.filterwarnings("ignore", "Layer .* with a mask")  # Each copy would repeat it.
        fast = compressing.with_stand_ins(model, keras.layers.RNN, check=False)
        dense = shipped.made_dense(fast)
        score = Scorer(evaluate, "evaluate", model)
        evaluator = Evaluator(model, dense, batches.for_exports(), score)
        state = kept and kept.read(evaluator)
        kinds = heads.kinds(model, isolation.run(fast, batches.fixed[0].inputs))
        search = Search(
            state=state or State(Version(dense, Layout())),
            evaluator=evaluator,
            data=batches,
            teacher=Teacher(fast, kinds, hidden=0.0),
            learns_targets=batches.has_targets and has_loss,
            workload=workload,
            is_local=profile is None,
            max_loss=max_loss,
            clock=clock,
            on_check=_show if verbose else lambda row: None,
            on_change=kept.write if kept else lambda state: None,
        )
        if kept and not state:
            kept.write(search.state)  # A folder that cannot be written fails now.
        result = _run(search, Scorer(test, "test", model) if test else None, stated)
    if verbose:
        print(result, flush=True)
    return result


def _run(search: Search, test: Scorer | None, higher_is_better: bool | None) -> Result:
    state, baseline = search.state, Baseline(search, test, higher_is_better)
    try:
        baseline.run()
        reason = search.run()
    except OutOfTime:
        reason = "The time ran out."
    except KeyboardInterrupt:
        if not state.metric:  # Not even the given model has been scored.
            raise
        reason = "The search was interrupted."
    if errors := search.failures:
        reason += f" Errors on the way: {len(errors)} ({errors[-1]})."
    if not state.best:
        found = "nothing cheaper" if state.winner else "no exported file"
        reason = f"The model is as given, since {found} was found within max_loss. {reason}"
    scored = state.winner or baseline.in_floats
    if scored is None:  # Ctrl-C came before a score, so the export's own check must do.
        file = RuntimeFile.of(search.evaluator.given, sample=search.evaluator.sample)
        scored = ScoredFile(file, state.metric["valid"], 0.0)
    return Result(search, scored, reason, test)


def _show(row: Row) -> None:
    minutes, seconds = divmod(int(row["seconds"]), 60)
    figures = f"{1000 * row['shipped_ms']:9,.1f} µs {row['shipped_bytes']:11,} bytes"
    line = f"{minutes:3}:{seconds:02}  lost {row['lost']:<9.3g}{figures}  "
    print(line + text.line(row["change"]), flush=True)


def _check_arguments(
    model: Layer,
    evaluate: Evaluate,
    test: Evaluate | None,
    max_loss: float,
    minutes: float,
    higher_is_better: bool | None,
) -> None:
    tree.check_model(model)
    functions = {"evaluate": evaluate} | ({} if test is None else {"test": test})
    for name, function in functions.items():
        if not callable(function):
            kind = type(function).__name__
            raise ValueError(f"{name} must be a function from a model to a number, got a {kind}.")
    if not _is_number(max_loss) or max_loss < 0:
        raise ValueError(f"max_loss must be a number from 0 up, got {max_loss!r}.")
    if not _is_number(minutes) or minutes <= 0:
        raise ValueError(f"minutes must be a number above 0, got {minutes!r}.")
    if not isinstance(higher_is_better, int | np.bool_ | None):
        raise ValueError(f"higher_is_better must be True, False or None, got {higher_is_better!r}.")
    for path, layer in tree.walk(model):
        if tree.is_stateful(layer):
            raise ValueError(
                f"{path} is stateful, and shrink shuffles its batches; build it with "
                "stateful=False. The exported file streams all the same."
            )


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _profile(goal: str, given: Mapping[str, Any] | str | os.PathLike[str] | None) -> Profile | None:
    import compressproj_runtime

    if one_of("goal", goal, ["speed", "size"]) == "speed":
        return Profile(compressproj_runtime.profile() if given is None else given)
    if given is not None:
        raise ValueError("A profile has no bearing on goal='size'; leave it out.")
    return None


def _has_loss(model: Layer) -> bool:
    if not isinstance(model, keras.Model) or not model.compiled:
        return False
    return model.loss is not None or type(model).compute_loss is not keras.Model.compute_loss
