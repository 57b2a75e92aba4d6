import runpy
import shutil
import subprocess
import sys
import sysconfig

import pytest
import tensorflow as tf

import compressproj as cp
from compressproj.kernels import build
from tests.helpers import ROOT, op_types, python

FALL_BACK = """
import warnings
import numpy as np
import compressproj as cp

layer, x = cp.ProjectionLayer(8, cp.Pruned(0.5), input_dim=8), np.ones((2, 8), "float32")
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    for _ in range(3):
        np.testing.assert_allclose(layer(x), x @ layer.to_dense().numpy(), atol=1e-5)
print(*(w.message for w in caught if "compressproj" in str(w.message)), sep="\\n")
try:
    cp.ProjectionLayer(8, path="native")(x)
except ValueError as error:
    assert "path='native' cannot run" in str(error)
else:
    raise SystemExit("path='native' ran")
"""


@pytest.mark.slow
def test_a_library_that_does_not_load_gives_one_warning_and_right_results(tmp_path):
    (tmp_path / "other.so").write_bytes(b"built for something else")
    result = python("-c", FALL_BACK, COMPRESSPROJ_LIBRARY=str(tmp_path / "other.so"))
    assert result.returncode == 0, result.stderr
    (warning,) = result.stdout.splitlines()
    assert "einsum path" in warning and "does not load" in warning and "reinstall" in warning


def library_name_in(root):
    return runpy.run_path(str(root / "compressproj/kernels/build.py"))["library_name"]()


@pytest.mark.parametrize(
    "source",
    ["compressproj/kernels/src/tf_op.h", "runtime/src/sparse/tiles.h", "runtime/src/flags.txt"],
)
def test_an_edit_to_any_source_gives_the_library_another_name(tmp_path, source):
    for folder in "compressproj/kernels", "runtime/src":
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("*.so"))
    assert library_name_in(tmp_path) == build.library_name()
    with (tmp_path / source).open("a") as file:
        file.write("\n")
    assert library_name_in(tmp_path) != build.library_name()


@pytest.mark.slow
def test_installs_and_runs_with_no_compiler(tmp_path):
    source, target = tmp_path / "source", tmp_path / "installed"
    made = "*.so", "__pycache__", "build", "runs", "*.egg-info", "node_modules"
    leave = shutil.ignore_patterns(".*", *made)
    shutil.copytree(build.SOURCES.parents[2], source, ignore=leave)
    stale = source / f"build/lib.{sysconfig.get_platform()}-{sys.implementation.cache_tag}"
    (stale / "compressproj/kernels/src").mkdir(parents=True)
    (stale / "compressproj/kernels/src/gone.h").write_text("// An earlier build left this.")
    install = ["install", "--no-deps", "--no-build-isolation", "--no-index", "--target", target]
    result = python("-m", "pip", *install, source, CXX="no-such-compiler")
    assert result.returncode == 0, result.stderr
    assert (target / "compressproj_experiments" / "__init__.py").exists()
    assert not list(target.rglob("*.so"))
    assert library_name_in(target) == build.library_name()  # So it has all the sources.
    with (target / "compressproj/kernels/src/ops.cc").open("a") as file:
        file.write("// No library elsewhere on this machine was built from these sources.\n")
    result = python("-c", FALL_BACK, cwd=target, COMPRESSPROJ_LIBRARY="")
    assert result.returncode == 0, result.stderr
    (warning,) = result.stdout.splitlines()
    assert "not built" in warning and "Install a C++17 compiler" in warning


def test_auto_is_native_except_under_xla(library):
    layer, x = cp.ProjectionLayer(16, cp.Pruned(0.9), input_dim=16), tf.ones([2, 16])
    assert "CompressprojProduct" in op_types(layer, x)
    assert "CompressprojProduct" not in op_types(tf.function(layer, jit_compile=True), x)


def test_a_path_that_cannot_run_is_an_error(library):
    x = tf.ones([2, 4])
    with pytest.raises(ValueError, match="XLA"):
        tf.function(cp.ProjectionLayer(4, input_dim=4, path="native"), jit_compile=True)(x)
    with pytest.raises(ValueError, match="float32, got float64"):
        cp.ProjectionLayer(4, path="native", dtype="float64")(x)
    with pytest.raises(ValueError, match="did you mean 'native'"):
        cp.ProjectionLayer(4, path="nativ")


def test_an_unknown_instruction_set_is_an_error(library, monkeypatch):
    monkeypatch.setenv("COMPRESSPROJ_ISA", "avx3")
    with pytest.raises(ValueError, match="COMPRESSPROJ_ISA=avx3"):
        cp.ProjectionLayer(4, cp.Pruned(0.5))(tf.ones([2, 4]))


def test_the_declared_c_api_is_tensorflows(library, tmp_path):
    """Compiles our declarations with TensorFlow's own types, against TensorFlow's prototypes."""

    def declared(name, first, after):
        header = (build.SOURCES / name).read_text().partition(after)[0]
        members = " ".join(header[header.index(first) : header.rindex("};")].split())
        return members.replace('Find( "', "(").replace('Find("', "(").replace('")', ")")

    members = declared("tf_api.h", "using Status", "inline const")
    (tmp_path / "check.cc").write_text(
        '#include <cstdint>\n#include "tensorflow/c/kernels.h"\n#include "tensorflow/c/ops.h"\n'
        '#include "tensorflow/c/kernels_experimental.h"\n'
        "using DataType = TF_DataType; using StatusCode = TF_Code;\n"
        "using AllocatorAttributes = TF_AllocatorAttributes;\n"
        "static_assert(TF_FLOAT == 1 && TF_UINT8 == 4 && sizeof(TF_DataType) == 4);\n"
        "static_assert(TF_INVALID_ARGUMENT == 3 && TF_RESOURCE_EXHAUSTED == 8);\n"
        "static_assert(TF_ALLOCATOR_ATTRIBUTES_STRUCT_SIZE == sizeof(size_t) + 1);\n"
        f"struct Api {{ {members} }};\n"
        f"struct VariableApi {{ {declared('tf_variables.h', 'using Copy', 'inline const')} }};\n"
    )
    command = ["c++", "-std=c++17", "-fsyntax-only", "-w", f"-I{tf.sysconfig.get_include()}"]
    result = subprocess.run([*command, tmp_path / "check.cc"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
