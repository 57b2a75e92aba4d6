import contextlib
import json

import hypothesis
import pytest
from hypothesis import strategies as st

import compressproj as cp
from experiments.config import grids, reading
from experiments.config.durations import Clock
from tests.experiments import runs
from tests.helpers import ROOT

HEAD = 'data = {text = "text.txt", window = 10}\ntraining = {steps = 200, batch = 4}\n'


def test_a_grid_gives_every_combination_with_shares_as_steps(tmp_path):
    config = """
    [[arm]]
    name = "$when"
    structure = "Pruned($when, block=$block)"
    steps = "50%"
    learning_rate = "$rate"
    grid.sparsity = [0.5, 0.9]
    grid.when.once = "OneShot($sparsity, 30%)"
    grid.when.slowly = "Polynomial($sparsity, end_step=1 epoch)"
    grid.block = [[1, 4]]
    grid.rate = [0.5]
    """
    plan = runs.plan(tmp_path, HEAD + config)
    dense, *arms = plan.arms
    epoch = (len(plan.task.splits["train"]) // 4 - 1) // 10
    assert (dense.name, dense.structure, dense.training.steps) == ("dense", cp.Dense(), 200)
    assert {arm.name: arm.structure for arm in arms} == {
        f"{name} {sparsity} (1, 4) 0.5": cp.Pruned(schedule, (1, 4))
        for sparsity in (0.5, 0.9)
        for name, schedule in [
            ("once", cp.OneShot(sparsity, 30)),
            ("slowly", cp.Polynomial(sparsity, end_step=epoch)),
        ]
    }
    assert {(a.training.steps, a.training.learning_rate, a.training.batch) for a in arms} == {
        (100, 0.5, 4)
    }


def test_flags_override_the_file(tmp_path):
    given = reading.assignments(["training.steps=7", "training.decay = linear", "seeds=[3, 4]"])
    plan = runs.plan(tmp_path, HEAD, **given)
    training = plan.arms[0].training
    assert (training.steps, training.decay, training.batch, plan.config.seeds) == (
        7,
        "linear",
        4,
        [3, 4],
    )


def test_a_trial_comes_after_the_one_that_it_branches_from(tmp_path):
    plan = runs.plan(tmp_path, HEAD + '[[arm]]\nbranch = "trunk"\n[[arm]]\nname = "trunk"')
    assert [trial.arm.name for trial in plan.trials(tmp_path)] == ["trunk", "dense"]


@pytest.mark.parametrize(
    "config, message",
    [
        ("seed = 1", "Unknown key 'seed' .* did you mean 'seeds'"),
        ("[training]\nlearning_rat = 1", r"in \[training\]; did you mean 'learning_rate'"),
        ("[model]\nhiden = 1", "did you mean 'hidden'"),
        ("[data]\nwindows = 1", "did you mean 'window'"),
        ("[[arm]]\nstructur = 'x'", "in arm 1; did you mean 'structure'"),
        ("task = 'languag'", "did you mean 'language'"),
        ("task = 'translation'", "lacks the key 'source'"),
        ("[model]\nhidden = 2.5", "hidden = 2.5 .* integer"),
        ("[model]\nhidden = 1000000", "hidden = 1000000 .* 16384"),
        ("[model]\ndropout = 20", "dropout = 20"),
        ("[training]\nlearning_rate = nan", "learning_rate = nan"),
        ("[training]\nsteps = '50%'", "is no length"),
        ("[training]\naverage_last = 601", "601 is longer than the 600 steps"),
        ("[training]\nwarmup = 0.1", 'or such as "30%"'),
        ("[training]\noptimizer = 'sgd'\nbeta_2 = 0.9", "sgd has no beta_2"),
        ("[data]\ntrain = 'text.txt'", "all of train, valid and test"),
        ("seeds = [1, 1]", "twice"),
        ("format = 2", "upgrade"),
        ("[arm]\nname = 'a'", r"write \[\[arm\]\]"),
        ("[[arm]]\n[[arm]]", "dense is given twice"),
        ("[[arm]]\nstructure = 'Pruned(90%)'", "such as 0.9"),
        ("[[arm]]\nbranch = 'dens'", "did you mean 'dense'"),
        ("[[arm]]\nbranch = 'dense'", "do not end"),
        ("[[arm]]\ngrid.seed = [1]", "list seeds at the top"),
        ("[[arm]]\nstructure = '$a $b'\ngrid.a = [1]", "has no 'b'"),
        ("[[arm]]\ngrid.a = 1", "needs a list"),
        ("[[arm]]\n" + "".join(f"grid.a{i} = [1, 2]\n" for i in range(40)), "limit of 10,000"),
        ("a = " + "[" * 5000 + "]" * 5000, "nests deeper"),
        ("[training]\nsteps = 2147483648", "the limit is 2,147,483,647"),
        ("#" * 1_000_001, "limit of 1,000,000"),
        ('[data]\ntext = "C:\\Users\\a.txt"', "single quotes"),
        ("title = “Mine”", "curly quotes"),
    ],
    ids=lambda value: value[:30],
)
def test_a_fault_is_named_with_its_remedy(config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        runs.plan(tmp_path, config).trials(tmp_path)


@pytest.mark.parametrize("form", ["a{} = 1", "[a{}]", "b = {{ a{} = 1 }}", "b = '#'\n'a'{} = 1"])
@pytest.mark.parametrize("part", [".a", ' . "a.b"', ".'='"])
def test_a_deep_key_is_refused_before_it_is_parsed(form, part, tmp_path, monkeypatch):
    monkeypatch.delattr(reading.tomllib, "loads")
    with pytest.raises(ValueError, match="nests deeper than the limit of 8"):
        runs.plan(tmp_path, form.format(part * 12_000))


@pytest.mark.parametrize("form", ['"{}"', "'{}'", '"""\n{}"""', "'''\n{}'''", '"{0}" # {0}'])
def test_dots_in_a_string_or_a_comment_are_no_depth(form, tmp_path):
    title = "a" + ".a" * 20
    assert runs.plan(tmp_path, "title = " + form.format(title)).config.title == title


@pytest.mark.parametrize(
    "file", sorted((ROOT / "experiments/configs").glob("*.toml")), ids=lambda f: f.stem
)
def test_the_configs_of_the_manual_are_valid(file):
    config = reading.read(file, {})
    for table in (table for arm in config.arm for table in grids.expand(arm)):
        given = table.get("structure", "Dense()")
        for text in given.values() if isinstance(given, dict) else [given]:
            assert isinstance(cp.parse(Clock(1000, 100).spell_out(text)), cp.Structure)


WORDS = ["$a", "$b", "$", "5%", "2 epochs", "Pruned($a)", "Dense()", "dense", "", "sgd", "."]
KEYS = [
    "a",
    "b",
    "grid",
    "name",
    "structure",
    "steps",
    "branch",
    "model",
    "hidden",
    "batch",
    "train",
]
values = st.recursive(
    st.sampled_from(WORDS) | st.integers(-1, 3) | st.floats() | st.booleans(),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return runs.plan(tmp_path_factory.mktemp("base"), HEAD)


@pytest.mark.medium
@hypothesis.settings(max_examples=300)
@hypothesis.given(
    st.lists(st.dictionaries(st.sampled_from(KEYS[2:]), values, max_size=3), max_size=2)
)
def test_any_arms_are_resolved_or_refused(base, arms):
    from experiments.config.arms import resolve

    with contextlib.suppress(ValueError):
        resolved = resolve(reading.read(None, {"arm": arms, "model.hidden": 8}), base.task)
        assert resolved[0].structure == cp.Dense() and all(a.training.steps >= 1 for a in resolved)


@pytest.mark.parametrize(
    "config, rate, fan_in",
    [
        ("", 0.03, 48),
        ("training.learning_rate = 0.002", 0.002, 0),
        ('training.optimizer = "sgd"', 0.01, 0),
        ('model.kind = "transformer"', 0.01, 0),
        ("[[arm]]", 0.01, 0),
    ],
)
def test_the_default_arms_train_by_fan_in_unless_a_rate_is_chosen(config, rate, fan_in, tmp_path):
    arms = runs.plan(tmp_path, f'data.text = "text.txt"\n{config}').arms
    assert {(arm.training.learning_rate, arm.training.fan_in) for arm in arms} == {(rate, fan_in)}


def test_a_default_run_of_an_earlier_release_goes_on_at_its_one_rate(tmp_path):
    record = runs.plan(tmp_path, 'data.text = "text.txt"\ntraining.fan_in = 0').record()
    for arm in record["arms"].values():
        del arm["training"]["fan_in"]
    (tmp_path / "run.json").write_text(json.dumps(record | {"format": 1}))
    arms = runs.plan(tmp_path, 'data.text = "text.txt"').into(tmp_path, False).arms
    assert {(arm.training.learning_rate, arm.training.fan_in) for arm in arms} == {(0.01, 0)}


def test_the_embedding_has_a_width_of_its_own(tmp_path):
    task = runs.plan(tmp_path, 'data.text = "text.txt"').task
    model = task.model(hidden=16, layers=2, embedding=4)
    kernels = [model.get_layer(f"lstm_{i}").matrices["kernel"].shape.inputs for i in (0, 1)]
    assert kernels == [4, 16]
    with pytest.raises(ValueError, match="remove embedding"):
        task.model(kind="transformer", embedding=4)
