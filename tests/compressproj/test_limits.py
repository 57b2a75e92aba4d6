"""What is too large is refused before its memory is allocated."""

import errno
import tracemalloc
import zipfile
from pathlib import Path

import pytest

import compressproj as cp
import recurrent as rc
from compressproj.core import files
from compressproj.core.shapes import Shape
from compressproj.export import saving
from compressproj.layers.embedding import EmbeddingLayer
from compressproj.reporting import report, sources
from compressproj.structures.base import checked_variables


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: cp.ProjectionLayer(10**6, input_dim=10**6),
        lambda: cp.ProjectionLayer(10**12, input_dim=1),
        lambda: cp.ProjectionLayer(8, cp.Clustered(10**11), input_dim=8),
        lambda: cp.ProjectionLayer(8, cp.MixedBlock(2, num_bases=10**11), input_dim=8),
        lambda: cp.ProjectionLayer(8, cp.Pruned(0.5, (10**5, 10**5)), input_dim=8),
        lambda: cp.ProjectionLayer(2**16, cp.Pruned(0.9), input_dim=2**15 + 1),
        lambda: cp.ProjectionLayer(2**16, cp.Pruned(0.9, keep_diagonal=True), input_dim=2**16),
        lambda: cp.ProjectionLayer(
            2**17, cp.Pruned(0.9, (1, 16), keep_diagonal=True), input_dim=2**17
        ),
        lambda: cp.ProjectionLayer(2**16, cp.BlockSparse(0.4), input_dim=2**16),
        lambda: cp.ProjectionLayer(2**16, cp.Clustered(2, sparsity=0.4), input_dim=2**16),
        lambda: EmbeddingLayer(2**20, 2**12, cp.Pruned(cp.Polynomial(0.9, end_step=9))),
        lambda: EmbeddingLayer(2**30 + 1, 1, cp.LowRank(1)),
        lambda: rc.LSTM(2**15, cp.Pruned(0.9), input_dim=2**10),
        lambda: rc.LSTMCell(10**6, 10**6),
        lambda: cp.parse(f"Pruned(Polynomial(0.5, end_step={10**400}))"),
        lambda: cp.parse("(" + "1," * 10**6 + ")"),
        lambda: cp.parse("1" * (10**7 + 1)),
        lambda: cp.from_hparams("name=" + "a" * 10**6),
    ],
)
def test_sizes_past_a_limit(attempt):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="over the limit of"):
            attempt()
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "structure, shape",
    [
        (cp.Pruned(0.9), Shape(2**15, 2**16 - 1)),
        (cp.Pruned(0.9, (1, 16)), Shape(2**16, 2**16)),
        (cp.Pruned((0.9,) * 4), Shape(2**15, 2**17, 4)),
        (cp.Pruned(0), Shape(2**16, 2**16)),
        (cp.BlockSparse(0.999), Shape(2**20, 2**20)),
    ],
    ids=repr,
)
def test_only_the_blocks_that_are_ranked_or_kept_count(structure, shape):
    assert checked_variables(structure, shape)


@pytest.mark.parametrize(
    "text",
    ["(" * 9999, "-" * 99999 + "1", "1+" * 99999 + "1", "a." * 99999 + "a()", "\ud800"],
    ids=range(5),
)
def test_deep_or_odd_text_gets_a_short_error(text):
    with pytest.raises(ValueError) as refused:
        cp.parse(text)
    assert len(str(refused.value)) < 400


def test_hparams_with_long_gaps_are_read_in_one_pass():
    with pytest.raises(ValueError, match="Cannot read the hparams"):
        cp.from_hparams("rank=" + " " * 400_000 + "a" + " " * 400_000 + "[")


def test_a_model_file_that_unpacks_to_too_much(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("config.json", " " * 2000)
    monkeypatch.setattr(saving, "MAX_CONFIG_BYTES", 1000)
    with pytest.raises(ValueError, match="2,000 is over the limit"):
        cp.load(tmp_path / "a.keras")


@pytest.mark.parametrize("limit", ["MAX_CONFIG_BYTES", "MAX_BYTES"])
@pytest.mark.parametrize("version", ["2.15", "3.12"])
def test_a_report_unpacks_nothing_of_such_a_file(limit, version, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.keras", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("metadata.json", f'{{"keras_version": "{version}"}}')
        archive.writestr("config.json", " " * 2000)
    monkeypatch.setattr(saving, limit, 1000)
    monkeypatch.delattr(zipfile.ZipFile, "open")
    with pytest.raises(ValueError, match="is over the limit of 1,000"):
        sources.report_on(tmp_path / "a.keras")


def test_a_report_that_is_too_large_is_not_read(tmp_path):
    with (tmp_path / "report.json").open("wb") as file:
        file.truncate(report.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit of 2,000,000,000"):
        sources.report_on(tmp_path)


def test_a_failed_write_names_its_file_and_keeps_the_old_one(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(OSError, match="No space.*/a'"), files.replacing(tmp_path / "a") as draft:
        draft.write_text("ne")
        raise OSError(errno.ENOSPC, "full")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


def test_a_folder_comes_back_if_its_replacement_is_interrupted(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "a" / "old").mkdir(parents=True)
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt), files.replacing(tmp_path / "a") as draft:
        draft.mkdir()
    assert (tmp_path / "a" / "old").exists()
