"""What setup.cfg cannot say: the compiled parts, and the packages that are installed renamed."""

import importlib.util
import runpy
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.build_py import build_py

KERNELS = Path("compressproj", "kernels")
RUNTIME_PACKAGES = Path("runtime", "python")
INSTALLED_AS = "compressproj_experiments"  # "experiments" would hide a user's own folder.


class BuildWithKernels(build_py):
    """The package gets the library and all its sources, so that it can be built again there."""

    def run(self) -> None:
        builder = runpy.run_path(str(KERNELS / "build.py"))
        target = KERNELS if self.editable_mode else Path(self.build_lib, KERNELS)
        if not self.editable_mode:
            # A source that an earlier build left here would change the library's digest.
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(builder["RUNTIME"], target / builder["INSTALLED_RUNTIME"].name)
        super().run()
        try:
            builder["build"](target)
        except builder["BuildError"] as error:
            print(f"warning: installing without the native path: {error}", file=sys.stderr)
        try:
            build_runtime(RUNTIME_PACKAGES if self.editable_mode else Path(self.build_lib))
        except (OSError, subprocess.CalledProcessError) as error:
            print(f"warning: installing without the compiled runtime: {error}", file=sys.stderr)


def build_runtime(packages: Path) -> None:
    """Puts the extension into the folder compressproj_runtime of `packages`."""
    for stale in packages.glob("compressproj_runtime/_native.*.so"):
        stale.unlink()
    options = ["-DCOMPRESSPROJ_PYTHON=ON", f"-DPython_EXECUTABLE={sys.executable}"]
    if pybind11 := importlib.util.find_spec("pybind11"):
        options.append(f"-Dpybind11_ROOT={Path(str(pybind11.origin)).parent}")
    if shutil.which("ninja"):
        options.append("-GNinja")
    jobs = str(runpy.run_path(str(KERNELS / "cores.py"))["usable"]())
    with tempfile.TemporaryDirectory() as folder:
        for arguments in (
            ["-S", "runtime", "-B", folder, *options],
            ["--build", folder, "--parallel", jobs],
            ["--install", folder, "--strip", "--prefix", str(packages.absolute())],
        ):
            subprocess.run(["cmake", *arguments], check=True)


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(
    packages=[
        *find_packages(include=["compressproj*", "recurrent*"]),
        "compressproj_runtime",
        INSTALLED_AS,
        *(f"{INSTALLED_AS}.{name}" for name in find_packages("experiments")),
    ],
    package_dir={
        INSTALLED_AS: "experiments",
        "compressproj_runtime": str(RUNTIME_PACKAGES / "compressproj_runtime"),
    },
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels},
)
