"""A folder of runtime/src includes only from those before it, and nothing of TensorFlow."""

import re

import pytest

from tests.helpers import ROOT

SOURCES = ROOT / "runtime" / "src"
ORDER = ["base", "dense", "sparse", "chains", "cells", "updates", "engine"]
ORDER += ["fetches", "int8", "inference", "model"]
SYSTEM_HEADERS = {"immintrin.h", "pthread.h", "sys/mman.h", "xmmintrin.h"}
SYSTEM_HEADERS |= {"arm_neon.h", "cpuid.h", "sys/auxv.h", "unistd.h", "wasm_simd128.h", "windows.h"}


def test_every_folder_has_its_place_in_the_order():
    assert {folder.name for folder in SOURCES.iterdir() if folder.is_dir()} == set(ORDER)


@pytest.mark.parametrize("folder", ORDER)
def test_includes_run_one_way(folder):
    allowed, files = ORDER[: ORDER.index(folder) + 1], list((SOURCES / folder).rglob("*.*"))
    assert files
    for file in files:
        for bracket, name in re.findall(r'#\s*include\s*([<"])(.+?)[>"]', file.read_text("utf-8")):
            if bracket == "<":
                fits = name.isidentifier() or name in SYSTEM_HEADERS
            else:
                fits = name.partition("/")[0] in allowed and ".." not in name
                fits = fits or (folder, name) == ("model", "compressproj.h")
            assert fits, f"{file} includes {name}"
