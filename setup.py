"""What setup.cfg cannot say: the kernel library, and the installed name of `experiments`."""

import runpy
import shutil
import sys
from pathlib import Path

from setuptools import Distribution, find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

KERNELS = Path("compressproj", "kernels")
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


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The library is tied to a platform, but to no version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    packages=[
        *find_packages(include=["compressproj*", "recurrent*"]),
        INSTALLED_AS,
        *(f"{INSTALLED_AS}.{name}" for name in find_packages("experiments")),
    ],
    package_dir={INSTALLED_AS: "experiments"},
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": AnyPythonWheel},
)
