import json

import keras
import numpy as np
import pytest

import compressproj as cp
from experiments import cli, limits
from tests.compressproj.searching import made_up
from tests.helpers import assert_close

pytestmark = pytest.mark.usefixtures("rt")
SCORED = ["--data", "data.npz", "--valid", "data.npz"]


@pytest.fixture
def given(rng, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    made_up.tick(monkeypatch)
    model, x, _ = made_up.task(rng)
    model.compile("adam", "mse", metrics=["mae"])
    model.save("given.keras")
    np.savez("data.npz", x=x, y=model(x))
    return model, x


def shrink(*arguments):
    usual = ["--max-loss", "0.03", "--minutes", "0.1", "--goal", "size", "--out", "out"]
    cli.main(["shrink", "given.keras", *usual, *arguments])


@pytest.mark.slow
def test_it_writes_the_model_its_file_and_the_report_and_goes_on_when_repeated(
    given, rt, tmp_path, capsys
):
    model, x = given
    arguments = [*SCORED, "--test", "data.npz", "--metric", "mae", "--better", "lower"]
    shrink(*arguments)
    off = np.mean(np.abs(rt.load("out/model.cprt")(x) - model(x)))
    metric = json.loads((tmp_path / "out/report.json").read_text())["arms"][1]["metric"]
    assert metric.pop("higher_is_better") is False
    assert metric == {"name": "mae", "valid": pytest.approx(off, 0.1), "test": metric["valid"]}
    assert 0 < off <= 0.03
    assert_close(cp.load("out/model.keras")(x), model(x), 0.2)
    assert "resumed" not in capsys.readouterr().out
    shrink(*arguments)
    assert "resumed" in capsys.readouterr().out


@pytest.mark.slow
def test_a_file_of_the_user_s_scores_and_inputs_alone_train(given, tmp_path):
    model, x = given
    np.savez("inputs.npz", x=x)
    (tmp_path / "score.py").write_text(
        "import numpy as np\n"
        "data = np.load('data.npz')\n"
        "def evaluate(model):\n"
        "    return {'closeness': -np.mean(np.abs(model(data['x']) - data['y']))}\n"
    )
    shrink("--data", "inputs.npz", "--evaluate", "score.py")
    metric = json.loads((tmp_path / "out/report.json").read_text())["arms"][1]["metric"]
    assert metric["name"] == "closeness" and -0.03 <= metric["valid"] < 0


@pytest.mark.parametrize(
    "arguments, arrays, message",
    [
        ([], None, "Give --data"),
        (["--data", "data.npz"], None, "--valid or --evaluate"),
        ([*SCORED, "--evaluate", "score.py"], None, "takes the place"),
        ([*SCORED, "--metric", "mae", "--better", "higher"], None, "lower is better"),
        ([*SCORED, "--metric", "mea", "--better", "lower"], None, "did you mean 'mae'"),
        (["--data", "none.npz", "--valid", "data.npz"], None, "Cannot read none.npz"),
        (["--data", "data.npz", "--evaluate", "none.py", "--better", "lower"], None, "none.py"),
        (SCORED, {"inputs": np.ones(3)}, "holds 'inputs'"),
        (SCORED, {"x": np.array(["text"])}, "only arrays of numbers"),
        (SCORED, {"x": np.array([np.nan])}, "NaN"),
        (SCORED, {"x0": np.ones(3), "x1": np.ones(3)}, "1 inputs, and data.npz 2"),
        (SCORED, {"x": np.ones((3, 5, 32))}, "needs targets"),
    ],
)
def test_bad_input_gets_one_line(given, arguments, arrays, message):
    if arrays:
        np.savez("data.npz", **arrays)
    with pytest.raises(SystemExit, match=message):
        shrink(*arguments)


def test_no_file_of_the_user_s_is_lost_and_large_data_is_refused(given, tmp_path, monkeypatch):
    (tmp_path / "out").mkdir()
    given[0].save("out/model.keras")
    with pytest.raises(SystemExit, match="already holds results"):
        shrink(*SCORED)
    with pytest.raises(SystemExit, match="would replace"):
        cli.main(["shrink", "out/model.keras", *SCORED, "--max-loss=1", "--out=out", "--overwrite"])
    assert keras.saving.load_model("out/model.keras").compiled
    monkeypatch.setattr(limits, "EXAMPLE_BYTES", 1000)
    with pytest.raises(SystemExit, match="over the limit"):
        shrink(*SCORED, "--overwrite")
