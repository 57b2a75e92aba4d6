"""The task that a config names: one of ours, or a class in a user's file."""

import importlib.util
import inspect
import sys
from pathlib import Path

import keras

from compressproj.core.checks import suggestion

from .. import startup
from ..config.schema import Config, arguments
from .base import SPLITS, Task
from .images import Images
from .language import Language
from .translation import Translation

_BY_NAME: dict[str, type[Task]] = {
    "language": Language,
    "translation": Translation,
    "images": Images,
}


def load(config: Config, home: Path, data: Path) -> Task:
    """A task's file is looked for in `home`, and its data in `data`."""
    kind = _BY_NAME.get(config.task) or _from_file(config.task, home)
    task = kind(**arguments(kind.__init__, config.data, "[data]", data))
    if not all(split in getattr(task, "splits", ()) for split in SPLITS):
        raise ValueError(f"{kind.__name__} must set self.splits, with the keys {SPLITS}.")
    return task


def _from_file(spelt: str, home: Path) -> type[Task]:
    file, _, name = spelt.rpartition(":")
    if not file.endswith(".py"):
        hint = suggestion(spelt, [*_BY_NAME, "file.py:Class"])
        raise ValueError(f"Unknown task {spelt!r}; {hint}")
    if not (path := home / Path(file).expanduser()).is_file():
        raise ValueError(f"The task's file {path} does not exist; put it beside the config.")
    defined = run_file(path)
    tasks = {k: v for k, v in defined.items() if inspect.isclass(v) and issubclass(v, Task)}
    if name not in tasks:
        raise ValueError(
            f"{path} has no subclass of Task named {name!r}; {suggestion(name, tasks)}"
        )
    if inspect.isabstract(tasks[name]):
        raise ValueError(f"{name} in {path} has no method model; add it.")
    return tasks[name]


def run_file(file: Path) -> dict[str, object]:
    """Runs a user's file, which can import its neighbours as a script can.

    The layers that the file defines are made known to `cp.load`.
    """
    if str(file.parent) not in sys.path:
        sys.path.append(str(file.parent))
    spec = importlib.util.spec_from_file_location(startup.TASK_MODULE, file)
    assert spec and spec.loader  # Every .py file has both.
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    for name, value in vars(module).items():
        if (
            inspect.isclass(value)
            and issubclass(value, keras.Layer)
            and inspect.getmodule(value) is module
        ):
            keras.saving.get_custom_objects().setdefault(name, value)
    return vars(module)
