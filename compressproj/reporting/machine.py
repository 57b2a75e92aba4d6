"""The hardware and software that a measurement was taken on."""

import importlib.metadata
import platform
import re
from pathlib import Path

import keras
import tensorflow as tf

from compressproj import kernels
from compressproj.backend import paths
from compressproj.reporting.rows import Row


def describe() -> Row:
    library = kernels.load()
    return {
        "processor": _processor(),
        "threads": library.threads,
        "accelerators": paths.accelerators(),
        "instruction_set": None if library.problem else library.instruction_set,
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
        "compressproj": _version(),
    }


def sentence(machine: Row) -> str:
    parts = [f"{key.replace('_', ' ')}: {value}" for key, value in machine.items() if value]
    return f"Measured on {'; '.join(parts)}."


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text())
    return found[1] if found else platform.processor() or platform.machine()


def _version() -> str:
    try:
        return importlib.metadata.version("compressproj")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
