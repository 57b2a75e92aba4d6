import json
import os
import re
import signal

import pytest
import tensorflow as tf

from experiments import cli
from experiments.data import text
from experiments.tasks.language import Language
from tests.experiments import runs
from tests.experiments.runs import PROSE, run
from tests.helpers import python


@pytest.fixture
def prose(tmp_path):
    (tmp_path / "my text.txt").write_text(PROSE, "utf-8")
    return tmp_path / "my text.txt"


@pytest.mark.slow
def test_the_default_arms_learn_and_are_reported(prose, tmp_path, capsys):
    run("--text", prose, "--steps", 40, "--hidden", 32, "--out", tmp_path / "out")
    data = json.loads((tmp_path / "out/report.json").read_text("utf-8"))
    dense, *_ = arms = data["arms"]
    assert data["format"] == 1 and len(arms) == 8 and dense["structure"] == "Dense()"
    for arm in arms:
        assert arm["metric"]["test"] < 0.7 * data["run"]["unigram_perplexity"]
        assert arm["compression_ratio"] == dense["stored_bytes"] / arm["stored_bytes"]
        assert arm["train_speedup"] == dense["train_step_ms"] / arm["train_step_ms"]
        assert arm["inference_speedup"] == dense["inference_ms"] / arm["inference_ms"]
        assert arm["parameters"] == sum(layer["parameters"] for layer in arm["layers"])
    assert [arm["layers"][1]["sparsity"] for arm in arms[3:5]] == pytest.approx(
        [0.9, 58 / 64],  # Each matrix has 64 blocks of 4×16.
        abs=2e-3,
    )
    judged = {each["arm"]: each for each in data["verdicts"]}
    assert judged["pruned 4×16"]["control"] == arms[-1]["name"] == "control of pruned 4×16"
    for name in "block-diagonal", "pruned 1×1":
        assert judged[name]["cost_ratio"] == pytest.approx(1, abs=0.1)
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert (
        set(re.findall(r'(?:src|href)="(\w+):', page)) == {"data"} and page.count("image/svg") == 5
    )
    files = {file["arm"]: file for file in data["shipped"]["files"]}
    for arm in arms[1:]:
        own = files[arm["name"]]
        assert own["metric"]["test"] == pytest.approx(arm["metric"]["test"], rel=0.02)
        assert own["role"] == ("narrow" if arm["hidden"] < 32 else "model")
        assert arm["metric"]["before"] > 1.5 * arm["metric"]["valid"]
    table = capsys.readouterr().out.partition("\n\nThe full")[0]
    cli.main(["report", str(tmp_path / "out")])
    assert capsys.readouterr().out.strip() == table and "pruned 4×16" in table


@pytest.mark.slow
def test_with_no_steps_the_default_arms_are_compressed_at_once(prose, tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    run("--text", prose, "--steps", 0, "--hidden", 32, "--out", tmp_path / "out")
    arms = runs.report(tmp_path / "out")["arms"]
    assert arms[3]["layers"][1]["sparsity"] == pytest.approx(0.9, abs=2e-3)
    assert all(arm["metric"]["before"] == pytest.approx(arm["metric"]["valid"]) for arm in arms)


@pytest.mark.slow
def test_arms_share_the_seed_and_any_method_can_be_spelt(prose, tmp_path):
    arms = [
        "Pruned(0)",
        "Pruned(0.5, regrow=RigL(end_step=9, frequency=2))",
        "Pruned(OneShot(0.5, 4), score=SecondOrder(), budget='global', rewind_to=1)",
        "{'lstm/recurrent_kernel': Pruned((0.5, 0.5, 0.25, 0.75), keep_diagonal=True), "
        "'emb*': LowRank(2)}",
    ]
    run(
        "--text",
        prose,
        "--steps",
        7,
        "--hidden",
        8,
        "--out",
        tmp_path / "out",
        *(f"--arm={a}" for a in arms),
    )
    found = json.loads((tmp_path / "out/report.json").read_text("utf-8"))["arms"]
    assert found[1]["metric"]["test"] == pytest.approx(found[0]["metric"]["test"], rel=1e-4)
    assert [arm["layers"][1]["sparsity"] for arm in found] == pytest.approx(
        [0, 0, 0.5, 0.5, 0.25], abs=0.01
    )
    assert found[4]["layers"][0]["structure"] == "LowRank(2)"


@pytest.mark.parametrize(
    "content, arguments, message",
    [
        (None, [], "No such file"),
        (b"", [], "is empty"),
        (bytes(range(256)) * 9, [], "is binary"),
        (PROSE.encode("cp1252"), [], "not UTF-8 text"),
        (b"short", [], "too short, at 5 characters"),
        (PROSE.encode(), ["--hidden", "100"], "divisible by 8, got 100"),
        (PROSE.encode(), ["--arm", "Pruned(90)"], "for 90% write 0.9"),
        (PROSE.encode(), ["--arm", "Prunned(0.9)"], "did you mean 'Pruned'"),
        (PROSE.encode(), ["--arm", "{'lsmt': Pruned(0.9)}"], "did you mean 'lstm'"),
        (PROSE.encode(), ["--steps", "-1"], "--steps=-1"),
        (PROSE.encode(), ["--step", "5"], "Did you mean: steps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_ends_in_one_line_before_any_training(content, arguments, message, tmp_path):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message) as ended:
        run("--text", tmp_path / "text", "--out", tmp_path / "out", *arguments)
    assert "\n" not in ended.value.code and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_an_error_is_all_that_the_process_prints(tmp_path):
    result = python("-m", "experiments", "run", "--arm", "Pruned(1)", "--out", tmp_path)
    assert result.returncode == 1 and not result.stdout
    assert result.stderr == "compressproj: sparsity must be a number in [0, 1), got 1.\n"


def test_a_text_whose_name_is_not_utf8_is_refused_by_that_name(prose, tmp_path):
    with pytest.raises(SystemExit, match=r"caf\\xe9.txt is not UTF-8; rename"):
        run("--text", prose.rename(tmp_path / os.fsdecode(b"caf\xe9.txt")), "--out", tmp_path)


def test_another_run_is_never_overwritten_unasked(tmp_path):
    (tmp_path / "report.json").write_text("earlier")
    with pytest.raises(SystemExit, match="already holds results.*--overwrite"):
        run("--out", tmp_path)
    assert (tmp_path / "report.json").read_text() == "earlier"


def test_the_default_text_is_cut_into_parts_that_do_not_overlap():
    task = Language()
    parts = ("".join(task.vocabulary[i] for i in part) for part in task.splits.values())
    assert "".join(parts) == text.python_manual() and len(task.splits["train"]) > 100_000


def test_help_needs_no_tensorflow():
    code = "import sys; from experiments import cli; cli.main(['run', '--help'])"
    code += "; assert 'tensorflow' not in sys.modules"
    result = python("-c", code + "; print('\\xd7')", PYTHONIOENCODING="ascii")
    assert result.returncode == 0 and "--hidden" in result.stdout


@pytest.mark.slow
def test_info_names_the_path_or_the_reason(library, capsys, tmp_path):
    cli.main(["info"])
    assert re.match(
        rf"path +native\ninstruction set +{library.instruction_set}\n", capsys.readouterr().out
    )
    result = python("-m", "experiments", "info", COMPRESSPROJ_LIBRARY=str(tmp_path / "none.so"))
    assert re.match("path +einsum, because the kernel library .* does not load", result.stdout)


def test_commands_in_one_process_leave_its_settings_alone(capsys):
    def settings():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        return handlers, dict(os.environ), tf.get_logger().level, os.fstat(2).st_ino

    before = settings()
    for arguments in ([], ["help"], ["bench", "--help"], ["info"]):
        cli.main(arguments)
    for arguments in (["rnu"], ["report"], ["info", "more"], ["bench", "--rounds=0"]):
        with pytest.raises(SystemExit, match="^compressproj: [^\n]*$"):
            cli.main(arguments)
    assert settings() == before and "--rounds" in capsys.readouterr().out


def test_the_runs_of_a_merge_may_stand_on_both_sides_of_a_flag(monkeypatch):
    given = []
    monkeypatch.setattr(cli.COMMANDS["report"], "execute", given.append)
    cli.main(["report", "a", "--out", "to", "b"])
    assert [str(path) for path in given[0].paths] == ["a", "b"] and given[0].out == "to"
