"""A config with its task and arms: all that a run needs, checked before anything is written."""

import dataclasses
import functools
import hashlib
import inspect
from pathlib import Path
from typing import Any

from compressproj.reporting import machine

from ..config import arms
from ..config.schema import Config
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

    @functools.cached_property
    def task(self) -> Task:
        return finding.load(self.config, self.home, self.data)

    @functools.cached_property
    def arms(self) -> list[arms.Arm]:
        task = self.task  # First, since its file may define structures that the record names.
        record = layout.record_if_whole(self.resumed) if self.resumed else None
        begun = {name: arm["structure"] for name, arm in record["arms"].items()} if record else {}
        return arms.resolve(self.config, task, begun)

    def into(self, out: Path, overwrite: bool) -> "Study":
        """This study as it goes on with the run in `out`, unless that is to be replaced."""
        resuming = dataclasses.replace(self, resumed=out)
        if overwrite and resuming.arms != arms.resolve(self.config, resuming.task):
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


def _digest_of_code(task: Task) -> str:
    return hashlib.sha256(Path(inspect.getfile(type(task))).read_bytes()).hexdigest()
