"""What setup.cfg cannot say: the compiled parts, and the packages that are installed renamed."""

import importlib.util
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

KERNELS = Path("compressproj", "kernels")
RUNTIME_PACKAGES = Path("runtime", "python")
INSTALLED_AS = "compressproj_experiments"  # "experiments" would hide a user's own folder.


class BuildWithKernels(build_py):
    """The package gets the library and its sources, since a digest of those names the library."""

    def run(self) -> None:
        sources = runpy.run_path(str(KERNELS / "build.py"))
        target = KERNELS if self.editable_mode else Path(self.build_lib, KERNELS)
        packages = RUNTIME_PACKAGES if self.editable_mode else Path(self.build_lib)
        if not self.editable_mode:
            # A source that an earlier build left here would change the library's digest.
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(sources["RUNTIME"], target / sources["INSTALLED_RUNTIME"].name)
        super().run()
        for stale in [*target.glob("*.so"), *packages.glob("compressproj_runtime/*.so")]:
            stale.unlink()
        try:
            compile_into(target / sources["library_name"](), packages)
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"warning: installing without the compiled parts: {error}", file=sys.stderr)


def compile_into(library: Path, packages: Path) -> None:
    """Builds the TensorFlow ops as `library`, and the extension of compressproj_runtime."""
    options = [f"-DCOMPRESSPROJ_OPS={(KERNELS / 'src').absolute()}"]
    if Path(sysconfig.get_path("include"), "Python.h").exists():
        options += ["-DCOMPRESSPROJ_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    else:
        print("warning: the compiled runtime needs Python's headers", file=sys.stderr)
    if pybind11 := importlib.util.find_spec("pybind11"):
        options.append(f"-Dpybind11_ROOT={Path(str(pybind11.origin)).parent}")
    if shutil.which("ninja"):
        options.append("-GNinja")
    jobs = str(runpy.run_path(str(KERNELS / "cores.py"))["usable"]())
    prefix = packages.absolute()
    # Every build lies directly in runtime/, so that ccache sees the same relative paths.
    with tempfile.TemporaryDirectory(prefix="build-", dir="runtime") as folder:
        for arguments in (
            ["-S", "runtime", "-B", folder, *options],
            ["--build", folder, "--parallel", jobs],
            ["--install", folder, "--strip", "--component", "python", "--prefix", str(prefix)],
        ):
            subprocess.run(["cmake", *arguments], check=True)
        shutil.move(Path(folder, "libcompressproj_ops.so"), library)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    packages=[
        *find_packages(include=["compressproj*", "recurrent*"]),
        *find_packages(str(RUNTIME_PACKAGES)),
        INSTALLED_AS,
        *(f"{INSTALLED_AS}.{name}" for name in find_packages("experiments")),
    ],
    package_dir={
        INSTALLED_AS: "experiments",
        **{name: str(RUNTIME_PACKAGES / name) for name in find_packages(str(RUNTIME_PACKAGES))},
    },
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels},
)
