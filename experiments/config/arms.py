"""The arms of a config, each with all that decides its result."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import compressproj as cp
from compressproj.core.checks import suggestion, within_limit
from compressproj.core.parsable import former_defaults
from compressproj.structures.parsing import parse_plan

from .. import limits
from ..tasks.base import Task
from . import controls, grids, schema
from .durations import Clock
from .schema import DURATIONS, ArmTable, Config, Training

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")
_FORMER_CONTROL = re.compile(r"narrow dense \((\d+)\)")

Plan = cp.Structure | dict[str, cp.Structure]
_Given = tuple[ArmTable, Plan]


class Match(NamedTuple):
    """What a control is matched to: the time or size of `arm`, by the value of `key` in [model]."""

    arm: str
    by: str
    key: str


@dataclasses.dataclass(frozen=True)
class Arm:
    """One model to train and compare. All durations in its `training` are numbers of steps."""

    name: str
    structure: Plan
    model: dict[str, Any]
    training: Training
    branch: "Arm | None" = None  # This arm starts from the trained model of that one.
    train: bool = True
    teacher: "Arm | None" = None  # This arm also learns to act as the trained model of that one.
    distill: float = 1.0  # the weight of that loss, against 1 for the task's
    match: Match | None = None  # This arm is a control.
    # The layers that any arm of the run compresses. All arms run them on our kernels.
    globs: tuple[str, ...] = ()

    def definition(self) -> dict[str, Any]:
        """Describes the arm for the run's record. Arms of equal definition differ in name alone."""
        taught = {}
        if self.teacher:
            taught = {"teacher": self.teacher.definition(), "distill": self.distill}
        return taught | {
            "structure": repr(self.structure),
            "model": without_addresses(self.model),
            "training": self.training.model_dump(),
            "branch": self.branch.definition() if self.branch else None,
            "train": self.train,
        }

    @property
    def depth(self) -> int:
        return max((arm.depth + 1 for arm in self.needs), default=0)

    @property
    def needs(self) -> list["Arm"]:
        """The arms that must have been trained before this one."""
        return [arm for arm in (self.branch, self.teacher) if arm]


def without_addresses(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options as numbers and text, without the address that a function prints.

    That address is different in each process.
    """
    return {
        key: value if isinstance(value, int | float | None) else _ADDRESS.sub("", str(value))
        for key, value in options.items()
    }


def resolve(
    config: Config,
    task: Task,
    begun: Mapping[str, str] | None = None,
    widths: Mapping[str, int] | None = None,
) -> list[Arm]:
    """Returns the arms, the dense baseline first. It is added unless the config begins with one.

    `begun` has the structure of each arm of the run that is resumed, by name. `widths` has the
    width of each control. Until that is found, a control is as wide as the arm that it matches.
    """
    model = schema.arguments(task.model, config.model, "[model]")
    given = config.arm or _default_arms(task.default_arms(**model), begun or {})
    count = sum(map(grids.size, given)) * len(config.seeds)
    within_limit("Arms times seeds", count, limits.TRIALS, "split the grid over several runs")
    checked = [
        schema.checked(ArmTable, table, f"arm {index + 1}")
        for index, arm in enumerate(given)
        for table in grids.expand(controls.named(arm))
    ]
    if checked[0].structure != "Dense()" or checked[0].match is not None:
        checked.insert(0, ArmTable())
    given_arms: dict[str, _Given] = {}
    for table in checked:
        name, structure = _named(table, _training(table, config, task)[1], begun or {})
        _add(given_arms, name, table, structure)
    tables = {name: table for name, (table, _) in given_arms.items()}
    named: dict[str, _Given] = {}
    for name, (_, structure) in given_arms.items():
        for stage, table in controls.stages(name, tables, model, (widths or {}).get(name)):
            _add(named, stage, table, structure)
    alone = [_arm(name, named, config, task, ()) for name in named]
    globs = tuple(dict.fromkeys(glob for arm in alone for glob in by_glob(arm, task)))
    return [_arm(name, named, config, task, globs) for name in named]


def _default_arms(tables: list[dict[str, Any]], begun: Mapping[str, str]) -> list[dict[str, Any]]:
    """A default run that version 0.2 began keeps its one narrow arm, in place of the controls."""
    if narrow := next(filter(None, map(_FORMER_CONTROL.fullmatch, begun)), None):
        kept = [table for table in tables if "match" not in table]
        return [*kept, {"name": narrow[0], "model": {"hidden": int(narrow[1])}}]
    return tables


def by_glob(arm: Arm, task: Task) -> dict[str, cp.Structure]:
    """An arm's structures, each under the glob of its layers. A dense arm has none."""
    if isinstance(arm.structure, dict):
        return arm.structure
    return {} if arm.structure == cp.Dense() else {task.default_glob(arm.model): arm.structure}


def _add(named: dict[str, _Given], name: str, table: ArmTable, structure: Plan) -> None:
    if name in named:
        raise ValueError(f"The arm {name} is given twice; remove one, or name them apart.")
    named[name] = table, structure


def _named(table: ArmTable, clock: Clock, begun: Mapping[str, str]) -> tuple[str, Plan]:
    """An arm's name and structure. An arm that an earlier release began keeps the old defaults."""
    structure = _structure(table, clock)
    with former_defaults():
        former = _structure(table, clock)
        short = repr(former)
    name = table.name or ("dense" if former == cp.Dense() else short)
    if begun.get(name) == repr(former):
        return name, former
    if name == short and short != repr(structure) and parse_plan(short) != structure:
        name = repr(structure)  # The short text hides an argument that is no longer the default.
    return name, structure


def _arm(
    name: str,
    named: Mapping[str, _Given],
    config: Config,
    task: Task,
    globs: tuple[str, ...],
    below: Sequence[str] = (),
) -> Arm:
    (table, structure), parent = named[name], None
    training, _ = _training(table, config, task)
    model = schema.arguments(task.model, config.model | table.model, f"the model of {name!r}")
    model = task.recorded_options(model)

    def earlier(other: str, purpose: str) -> Arm:
        if other not in named:
            raise ValueError(f"No arm {other!r} to {purpose} from; {suggestion(other, named)}")
        if name in below or len(below) > 100:
            raise ValueError(
                f"The branches of {below[0]!r} do not end; remove one branch, or one teacher."
            )
        return _arm(other, named, config, task, globs, [*below, name])

    teacher = None if table.teacher is None else earlier(table.teacher, "learn")
    if teacher and not teacher.train:
        raise ValueError(f"{name!r} learns from {teacher.name!r}; let that arm train.")
    if not teacher and "distill" in table.model_fields_set:
        raise ValueError(f"{name!r} has distill = {table.distill}; name an arm as its teacher.")
    if table.branch is not None:
        parent = earlier(table.branch, "branch")
        if table.model or not parent.train:
            raise ValueError(
                f"{name!r} takes the trained model of {parent.name!r}; give it no model of its "
                "own, and let that arm train."
            )
        model = parent.model
    match = None if table.match is None else Match(table.match, table.by, table.width)
    return Arm(
        name, structure, model, training, parent, table.train, teacher, table.distill, match, globs
    )


def _training(table: ArmTable, config: Config, task: Task) -> tuple[Training, Clock]:
    """Spells out an arm's durations as steps, and returns the clock that did so.

    An arm's `steps` may be a share of the run's. Its other shares are of its own steps.
    """
    shared = Training(**config.training)
    own = shared.model_copy(
        update=table.model_dump(include=set(Training.model_fields), exclude_unset=True)
    )
    run = Clock(0, task.steps_in_epoch(shared.batch)).steps(shared.steps)
    if str(shared.steps).endswith("%"):
        raise ValueError(f'steps = {shared.steps!r} is no length; write such as 600 or "5 epochs".')
    epoch = task.steps_in_epoch(own.batch)
    clock = Clock(Clock(run, epoch).steps(own.steps), epoch)
    steps = {key: clock.steps(getattr(own, key)) for key in DURATIONS} | {"steps": clock.run}
    if steps["steps"] and not steps["decay_every"]:
        raise ValueError("decay_every must be at least 1, got 0.")
    if steps["average_last"] > steps["steps"]:
        raise ValueError(
            f"average_last = {own.average_last!r} is longer than the {clock.run:,} steps of "
            'training; lower it, or give a share such as "40%".'
        )
    if own.optimizer == "sgd" and own.beta_2 is not None:
        raise ValueError(f"sgd has no beta_2, got {own.beta_2}; remove it, or use adam.")
    return own.model_copy(update=steps), clock


def _structure(table: ArmTable, clock: Clock) -> Plan:
    if isinstance(table.structure, str):
        return parse_plan(clock.spell_out(table.structure))
    return {glob: cp.parse(clock.spell_out(text)) for glob, text in table.structure.items()}
