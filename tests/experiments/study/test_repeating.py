"""Repeating an interrupted command goes on with it, and a command removes only what it wrote."""

import contextlib
import errno
import itertools
import json
import os
import shutil

import pytest

from compressproj.core import files
from compressproj.reporting import machine, plots, sources
from experiments import cli, outputs
from experiments.benchmarks import results, suite
from experiments.config import arms
from experiments.data import text
from experiments.study import folder, running, summary
from experiments.study.trainer import Trainer
from tests.experiments import runs


@pytest.fixture
def run(tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    return runs.stored_run(tmp_path)


@contextlib.contextmanager
def full_disk(monkeypatch, fails):
    """A write fails, once its draft is written, if `fails` says so for the name of its file."""
    replacing = files.replacing

    @contextlib.contextmanager
    def failing(path):
        with replacing(path) as draft:
            yield draft
            if fails(draft.name):
                raise OSError(errno.ENOSPC, "full")

    with monkeypatch.context() as patch:
        patch.setattr(files, "replacing", failing)
        yield


def fails(monkeypatch, name, *command):
    with (
        full_disk(monkeypatch, name.__eq__),
        pytest.raises(SystemExit, match=f"{name}: No space.*repeat the command"),
    ):
        cli.main([*map(str, command)])


def interrupt(out, record):
    with pytest.raises(KeyboardInterrupt), folder.claimed(out, record, overwrite=False):
        raise KeyboardInterrupt


def test_overwrite_resumes_after_the_disk_filled_during_the_report(run, monkeypatch):
    out, command = run
    report, before = sources.report_on(out), runs.contents(out / "arms")
    monkeypatch.setattr(summary, "of_run", lambda *_: report)
    runs.forbid_training(monkeypatch)
    fails(monkeypatch, "report.md", "run", *command)
    fails(monkeypatch, "report.html", "run", *command, "--overwrite")
    runs.run(*command, "--overwrite")
    assert runs.contents(out / "arms") == before and (out / "report.html").exists()
    assert not outputs.unfinished(out, "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
def test_each_write_may_fail_and_no_step_is_taken_twice(flags, tmp_path, monkeypatch):
    runs.hurry(monkeypatch)
    runs.pictures(tmp_path / "a.npz")
    config = """
    task = "images"
    data.images = "a.npz"
    arm = [{train = false}, {structure = "Pruned(0.5)"}]
    """
    command = [runs.write(tmp_path, config), "--steps=2", "--hidden=3", "--out", tmp_path / "out"]
    step, steps, failed = Trainer.step, [], []
    monkeypatch.setattr(Trainer, "step", lambda *given: steps.append(1) or step(*given))

    def first_time(name):
        return name not in failed and not failed.append(name)

    for repeats in itertools.count():
        with full_disk(monkeypatch, first_time):
            try:
                runs.run(*command, *flags)
                break
            except SystemExit as ended:
                assert f"{failed[repeats]}: No space" in ended.code
        assert not list(tmp_path.rglob(".writing-*"))
    assert {"run.json", "checkpoint.npz", "trainable.keras", "result.json", "curves.csv"} < {
        *failed
    }
    assert len(steps) == 2 + 2  # Only the failed checkpoint has cost steps.
    assert runs.report(tmp_path / "out")["arms"][1]["history"][-1]["step"] == 2


@pytest.mark.parametrize("marked", [True, False], ids=["marked", "of the first release"])
def test_overwrite_resumes_in_another_folder_on_another_machine(marked, run, tmp_path, monkeypatch):
    out, (config, *_) = run
    toml = config.read_text()
    interrupt(out, runs.plan(tmp_path, toml).record()) if marked else (out / "report.json").unlink()
    moved = shutil.copytree(out, tmp_path / "elsewhere/moved")
    other = machine.describe() | {"threads": 64, "instruction_set": "portable", "keras": "3.99"}
    monkeypatch.setattr(machine, "describe", lambda: other)
    plan = runs.plan(moved.parent, toml, **{"data.text": str(moved.parent / "text.txt")})
    with folder.claimed(moved, plan.record(), overwrite=True):
        assert all(trial.finished for trial in plan.trials(moved))


def test_a_run_on_the_manual_resumes_under_another_python(tmp_path, monkeypatch):
    def begin(plan, out, *_):
        folder.trial(out, "dense", 0).mkdir(parents=True, exist_ok=True)
        (folder.trial(out, "dense", 0) / folder.CHECKPOINT).touch()
        seen.append((plan.task.facts(), plan.task.describe()))
        raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(running, "_train", begin)
    for manual in ("One manual. " * 99, "Another one. " * 99, "A third. " * 199):
        monkeypatch.setattr(text, "python_manual", manual.__str__)
        with pytest.raises(SystemExit, match="130"):
            runs.run("--hidden=2", "--arm=Dense()", "--out", tmp_path)
    assert seen[0] == seen[1] == seen[2]


def test_an_option_that_is_a_function_is_recorded_without_its_address():
    recorded = arms.without_addresses({"activation": interrupt, "units": 3, "note": "at 0x1f"})
    assert recorded == {"activation": "<function interrupt>", "units": 3, "note": "at 0x1f"}


def test_overwrite_removes_only_what_a_run_wrote(run, tmp_path):
    out, (config, *_) = run
    dense, pruned = (folder.trial(out, arm, 0) for arm in ("dense", "pruned"))
    shutil.copytree(dense, out / "arms/backup-20240101/seed-0")
    shutil.copytree(dense, dense.with_name("seed-0 copy"))
    pruned.parent.symlink_to(shutil.move(pruned.parent, tmp_path / "shared"))
    for file in (dense / "notes.txt", dense / "export/model.keras", out / "report.pdf"):
        files.write_text(file, "mine")
    ours = [dense / folder.MODEL, dense / folder.RESULT, out / "report.json", out / folder.SAMPLE]
    before = runs.contents(tmp_path)
    with folder.claimed(out, runs.plan(tmp_path, config.read_text()).record(), overwrite=True):
        after = runs.contents(tmp_path)
    assert {file for file in before if after.get(file) != before[file]} == {*ours, out / "run.json"}
    assert not pruned.exists()


@pytest.mark.parametrize("name", ["sample.npz", "curves.csv", "run.json", "plots/validation.svg"])
def test_a_run_refuses_to_replace_a_users_file(name, tmp_path):
    files.write_text(tmp_path / "out" / name, "mine")
    record = runs.plan(tmp_path, runs.STATEFUL).record()
    with (
        pytest.raises(ValueError, match=f"{name} would be lost"),
        folder.claimed(tmp_path / "out", record, overwrite=True),
    ):
        pass
    assert (tmp_path / "out" / name).read_text() == "mine"


@pytest.mark.parametrize("name", ["curves.csv", "plots/training-loss.pdf"])
def test_a_report_refuses_to_replace_or_remove_a_users_file(name, run, tmp_path):
    files.write_text(tmp_path / "mine" / name, "mine")
    with pytest.raises(SystemExit, match=f"{name} would be lost"):
        cli.main(["report", str(run[0]), "--out", str(tmp_path / "mine"), "--overwrite"])
    assert runs.contents(tmp_path / "mine") == {tmp_path / "mine" / name: b"mine"}


def test_an_interrupted_report_is_repeated_and_a_whole_one_is_kept(run, tmp_path, monkeypatch):
    command = ["report", str(run[0]), "--out", str(tmp_path / "to")]
    monkeypatch.setattr(plots, "drawn", lambda *_: dict.fromkeys(plots.PLOTS, runs.PICTURE))
    files.write_text(tmp_path / "to/report.docx", "mine")
    fails(monkeypatch, "report.html", *command)
    cli.main(command)
    written = {f"plots/{name}" for name in os.listdir(tmp_path / "to/plots")}
    assert written == set(outputs.foreign_plots(tmp_path))
    with pytest.raises(SystemExit, match="already holds results .report.json"):
        cli.main(command)
    cli.main([*command, "--overwrite"])
    assert (tmp_path / "to/report.docx").read_text() == "mine"


def test_a_report_says_that_its_run_has_gone_on(run, capsys):
    out, _ = run
    interrupt(out, folder.record(out))
    cli.main(["report", str(out)])
    assert "has not finished, so this report may be out of date" in capsys.readouterr().err


@pytest.mark.parametrize("rounds, again", [(7, 0), (8, 2)])
def test_a_bench_keeps_the_cases_that_it_has_measured_alike(rounds, again, tmp_path, monkeypatch):
    measured = []
    monkeypatch.setattr(suite, "measure", lambda c, _: measured.append(c) or {"name": c.name})
    monkeypatch.setattr(results, "text", str)
    monkeypatch.setattr(results, "markdown", str)
    command = ["bench", "--case=stream", "--case=frame", "--out", str(tmp_path)]
    (tmp_path / "bench.py").write_text("mine")
    fails(monkeypatch, "bench.md", *command)
    cli.main([*command, f"--rounds={rounds}"])
    cases = json.loads((tmp_path / "bench.json").read_bytes())["cases"]
    assert len(measured) == 2 + again and {case["name"] for case in cases} == {"stream", "frame"}
    assert sorted(os.listdir(tmp_path)) == ["bench.json", "bench.md", "bench.py"]
    with pytest.raises(SystemExit, match="already holds results"):
        cli.main(command)
