"""Follows a tutorial as its reader does.

A block with a file's name as its title is saved, and an `sh` block is run. A `bash` block only
installs, and is left out. Each line of a block titled "Output" must be among those that the last
command printed, but for its numbers. A line of "..." stands for lines that the page leaves out.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.helpers import ROOT

BLOCK = re.compile(r'^```(\w+)(?: title="([^"]+)")?\n(.*?)^```', re.S | re.M)
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])


def follow(name, folder, python=sys.executable):
    """Returns what each `sh` block printed."""
    commands = f'python() {{ "{python}" "$@"; }}\n'
    environment = os.environ | {"CHECKOUT": str(ROOT), "PATH": PATH}
    printed = []
    page = (ROOT / "docs/tutorials" / name).read_text("utf-8")
    for language, title, text in BLOCK.findall(page):
        if title == "Output":
            assert not _forms(text) - _forms(printed[-1]) - {"..."}, printed[-1]
        elif title:
            (folder / title).write_text(text, "utf-8")
        elif language == "sh":
            result = subprocess.run(
                ["bash", "-ec", commands + text],
                capture_output=True,
                text=True,
                cwd=folder,
                env=environment,
                timeout=1200,
            )
            assert result.returncode == 0, text + result.stderr[-3000:]
            printed.append(result.stdout)
    return printed


def _forms(text):
    """The lines of `text`, without their numbers, marks for noise, and spaces or rules."""
    return {re.sub(r"\d[\d.,]*|[ ≈-]|\(noisy\)", "", line) for line in text.splitlines()}
