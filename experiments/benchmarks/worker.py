"""Runs one contender in a process of its own, a turn at a time when it is asked."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from compressproj import kernels

from .contenders import Job, Process


class Child:
    """A process that answers each line of JSON with another. `options` are those of `Popen`."""

    def __init__(self, name: str, command: Sequence[str | Path], **options: Any) -> None:
        self._name, self._log = name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        pipe = subprocess.PIPE
        self._child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self._log, text=True, **options
        )

    def take_turn(self, turn: float) -> list[float]:
        return self.ask(turn)

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
        self._log.close()

    def ask(self, request: str | float) -> Any:
        assert self._child.stdin and self._child.stdout
        print(json.dumps(request), file=self._child.stdin, flush=True)
        if answer := self._child.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise ValueError(f"The process of {self._name} failed: {self._log.read()[-600:]}")


class Remote(Child):
    """Stands for the `Job` of a contender that has a `process`."""

    def __init__(self, case: str, name: str, process: Process) -> None:
        python = shlex.split(os.environ[process.python]) if process.python else [sys.executable]
        threads = {"TF_NUM_INTRAOP_THREADS": str(kernels.load().threads)}
        super().__init__(
            name,
            [*python, "-m", __name__, case, name],
            env=os.environ | threads | dict(process.environment),
            preexec_fn=_pin if process.pinned else None,
        )

    def prepare(self) -> dict[str, float | None]:
        return self.ask("prepare")


def _pin() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _peak_megabytes(job: Job) -> float | None:
    """Returns how far two calls raise the resident memory. Only Linux can tell that."""
    try:
        Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
        before = _status("VmRSS")
    except OSError:
        return None
    job.call()
    job.call()
    return (_status("VmHWM") - before) / 1e6


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(case: str, name: str) -> None:
    from .cases import all_cases

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    job = next(c for c in all_cases()[case].contenders if c.name == name).make()
    for request in map(json.loads, sys.stdin):
        answer: object
        if request == "prepare":
            answer = {"peak_megabytes": _peak_megabytes(job)} | job.prepare()
        else:
            answer = job.take_turn(request)
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
