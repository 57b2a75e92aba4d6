from tests.helpers import ROOT, examples


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples(ROOT / "docs/lingvo.md"), names)
    assert names["outputs"].shape == (20, 4, 128)
