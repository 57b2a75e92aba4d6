"""A config with its task and arms: all that a run needs, checked before anything is written."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf

from compressproj.reporting import machine

from ..config import arms
from ..config.arms import Arm, Match
from ..config.schema import Config, Shipping
from ..tasks import finding
from ..tasks.base import Task
from . import folder as layout
from . import stored
from .trial import Trial


@dataclasses.dataclass(frozen=True)
class Study:
    config: Config
    home: Path  # The config lies in this folder.
    data: Path  # The config's relative paths start from this folder.
    resumed: Path | None = None  # The run in this folder goes on.
    found: Mapping[str, int] | None = None  # the widths of the controls, once all are known

    @functools.cached_property
    def task(self) -> Task:
        return finding.load(self.config, self.home, self.data)

    @functools.cached_property
    def arms(self) -> list[Arm]:
        return self._resolved(self.widths)

    @functools.cached_property
    def widths(self) -> Mapping[str, int]:
        """The known widths of controls. A resumed run keeps those whose arms have not changed."""
        if self.found is not None or not self._earlier["controls"]:
            return self.found or {}
        planned, kept = {arm.name: arm for arm in self._resolved({})}, {}
        for name, control in self._earlier["controls"].items():
            match = Match(control["arm"], control["by"], control["key"])
            is_same = name in planned and planned[name].match == match
            if is_same and planned[match.arm].definition() == self._earlier["arms"][match.arm]:
                kept[name] = control["width"]
        return kept

    def with_widths(self, widths: Mapping[str, int]) -> "Study":
        return dataclasses.replace(self, found=widths)._sharing(self)

    def _sharing(self, other: "Study") -> "Study":
        """This study, with the task of another, so that the data is not read again."""
        vars(self)["task"] = other.task
        return self

    @functools.cached_property
    def batch(self) -> list[tf.Tensor]:
        """The batch on which all arms are timed, and their files rounded to int8."""
        size = self.arms[0].training.batch
        return [tf.constant(x) for x in self.task.batch(0, size, self.config.seeds[0])]

    @property
    def shipping(self) -> Shipping:
        return Shipping(**self.config.shipping)

    def into(self, out: Path, overwrite: bool) -> "Study":
        """This study as it goes on with the run in `out`, unless that is to be replaced."""
        resuming = dataclasses.replace(self, resumed=out)
        if overwrite and resuming.arms != self._sharing(resuming).arms:
            return resuming if layout.interrupted(out, resuming.record()) else self
        return resuming

    @property
    def on_manual(self) -> bool:
        """Whether the run learns the default text, which is Python's own manual."""
        return self.config.task == "language" and not {"text", "train"} & self.config.data.keys()

    def trials(self, folder: Path) -> list[Trial]:
        """Returns all trials. Each comes after the one that it branches from."""
        return [
            Trial(folder, arm, seed, self.config.checkpoint_seconds)
            for seed in self.config.seeds
            for arm in sorted(self.arms, key=lambda arm: arm.depth)
            if arm.train
        ]

    def record(self) -> dict[str, Any]:
        """The contents of `run.json`."""
        subject, about = self.task.describe()
        record = {
            "title": self.config.title or f"Compressed {subject}",
            "about": about,
            "metric": {"name": self.task.METRIC, "higher_is_better": self.task.HIGHER_IS_BETTER},
            "config": self.config.model_dump(),
            "task_sha256": None if self.task.built_in else _digest_of_code(self.task),
            "machine": machine.describe(),
            "seeds": self.config.seeds,
            "arms": {arm.name: arm.definition() for arm in self.arms},
            "controls": {
                arm.name: arm.match._asdict() | {"width": self.widths[arm.name]}
                for arm in self.arms
                if arm.match and arm.name in self.widths
            },
            "shipping": self.shipping.model_dump(),
            "data": self.task.facts(),
        }
        try:
            stored.check(record, stored.RecordSchema)
        except ValueError as error:
            raise ValueError(
                f"Cannot record the run ({error}); mend the facts(), describe() or METRIC of "
                f"{type(self.task).__name__}."
            ) from None
        return record

    @functools.cached_property
    def _earlier(self) -> dict[str, Any]:
        """The record of the run that goes on, or one without arms."""
        _ = self.task  # First, since its file may define structures that the record names.
        record = layout.record_if_whole(self.resumed) if self.resumed else None
        return record or {"arms": {}, "controls": {}}

    def _resolved(self, widths: Mapping[str, int]) -> list[Arm]:
        begun = {name: arm["structure"] for name, arm in self._earlier["arms"].items()}
        return arms.resolve(self._with_recipe(), self.task, begun, widths)

    def _with_recipe(self) -> Config:
        """The default arms train by the task's recipe, unless a rate is given or was in use."""
        config, earlier = self.config, self._earlier["arms"].values()
        is_chosen = config.arm or config.training.keys() & {"optimizer", "learning_rate", "fan_in"}
        if is_chosen or not all(arm["training"]["fan_in"] for arm in earlier):
            return config
        training = self.task.default_training(config.model) | config.training
        return config.model_copy(update={"training": training})


def _digest_of_code(task: Task) -> str:
    return hashlib.sha256(Path(inspect.getfile(type(task))).read_bytes()).hexdigest()
