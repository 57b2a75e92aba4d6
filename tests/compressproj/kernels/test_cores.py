import os

import pytest

from compressproj import kernels
from compressproj.kernels import cores
from compressproj.reporting import machine

VERSION_1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/1f\n0::/\n"


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50000}


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a host with 64 cores."""

    def make(groups, files):
        files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
        for name, text in (files | {"proc/self/cgroup": groups} if groups else {}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(cores, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    return make


@pytest.mark.parametrize(
    "groups, files, expected",
    [
        (None, {}, 64),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/", {"cpu.max": "400000 100000"}, 4),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "1000 100000"}, 1),
        ("0::/", {"cpu.max": "9900000 100000"}, 64),
        ("0::/a/b:c", {"a/cpu.max": "8 1", "a/b:c/cpu.max": "5 1"}, 5),
        ("0::/a/b", {"a/cpu.max": "2 1", "a/b/cpu.max": "max 1", "z/cpu.max": "1 1"}, 2),
        (VERSION_1, version_1("cpu", -1), 64),
        (VERSION_1, version_1("cpu", 150000), 3),
        (VERSION_1, version_1("cpu,cpuacct/docker/1f", 100000) | version_1("cpu/other", 1), 2),
    ],
)
def test_threads_follow_the_quota(container, groups, files, expected):
    container(groups, files)
    assert kernels.load().threads == machine.describe()["threads"] == expected


def test_a_chosen_number_of_threads_overrides_the_quota(container, monkeypatch):
    container("0::/", {"cpu.max": "200000 100000"})
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "7")
    assert kernels.load().threads == 7
