"""Chooses which cases of each test run. The commit seeds the choice, so each commit tries anew."""

import itertools
import random
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        default="pairs",
        type=lambda text: text if text in ("pairs", "all") else int(text),
        help="of each test: enough for all 'pairs' of its parameters' values, 'all', or a number",
    )
    parser.addoption("--quick", action="store_true", help="one case each, and no 'medium' tests")
    parser.addoption("--seed", help="the text that chooses the cases; by default, the commit")


def pytest_configure(config):
    if config.option.quick:
        config.option.cases = 1
        config.option.markexpr = f"({config.option.markexpr or 'not slow'}) and not medium"
    if config.option.seed is None:
        head = "git rev-parse --short HEAD"  # Without git, or outside a clone, this prints nothing.
        done = subprocess.run(head, shell=True, cwd=config.rootpath, capture_output=True, text=True)
        config.option.seed = done.stdout.strip() or "0"


def pytest_report_header(config):
    return f"cases: --cases {config.option.cases} --seed {config.option.seed}"


@pytest.hookimpl(trylast=True)  # After `-k` and `-m` have had their say.
def pytest_collection_modifyitems(config, items):
    if config.option.cases == "all":
        return
    tests, chosen = {}, set()
    for item in items:
        tests.setdefault(item.nodeid.partition("[")[0], []).append(item)
    for name, cases in tests.items():
        random.Random(f"{config.option.seed} {name}").shuffle(cases)
        if config.option.cases == "pairs":
            chosen.update(covering_pairs({case: _values(case) for case in cases}))
        else:
            chosen.update(cases[: config.option.cases])
    config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
    items[:] = [item for item in items if item in chosen]


def covering_pairs(values):
    """Few cases in which every two values meet. `values` has each case's value on each axis."""
    pairs = {case: set(itertools.combinations(enumerate(v), 2)) for case, v in values.items()}
    if all(len(each) <= 1 for each in pairs.values()):
        return list(values)  # With one axis or two, no case stands for another.
    chosen, unmet = [], set().union(*pairs.values())
    while unmet:
        chosen.append(max(pairs, key=lambda case: len(pairs[case] & unmet)))
        unmet -= pairs[chosen[-1]]
    return chosen


def _values(item):
    """An axis is one `parametrize`, with all its names, or one fixture that has parameters."""
    given = dict(item.callspec.params) if hasattr(item, "callspec") else {}
    axes = []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        axes.append(tuple(id(given.pop(name)) for name in names))
    return axes + [id(value) for value in given.values()]
