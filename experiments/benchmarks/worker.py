"""Runs one contender in a process of its own, a turn at a time when it is asked."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from compressproj import kernels
from compressproj.reporting import timing

from .contenders import Case, Contender, Process


class Local:
    def __init__(self, contender: Contender) -> None:
        self._job = contender.make()

    def prepare(self) -> dict[str, float]:
        """Warms up, and checks the result."""
        self._job.call()
        return {"error": self._job.error(), "multiply_adds": self._job.multiply_adds}

    def take_turn(self, turn: float) -> list[float]:
        return timing.take_turn(self._job.call, turn)

    def peak_megabytes(self) -> float | None:
        """Returns how far two calls raise the resident memory. Only Linux can tell that."""
        try:
            Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
            before = _status("VmRSS")
        except OSError:
            return None
        self._job.call()
        self._job.call()
        return (_status("VmHWM") - before) / 1e6

    def close(self) -> None:
        del self._job


class Remote:
    def __init__(self, case: Case, contender: Contender, process: Process) -> None:
        self._name, self._log = contender.name, tempfile.TemporaryFile("w+")  # noqa: SIM115
        python = shlex.split(os.environ[process.python]) if process.python else [sys.executable]
        threads = {"TF_NUM_INTRAOP_THREADS": str(kernels.load().threads)}
        self._child = subprocess.Popen(
            [*python, "-m", __name__, case.name, contender.name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            env=os.environ | threads | dict(process.environment),
            preexec_fn=_pin if process.pinned else None,
        )

    def prepare(self) -> dict[str, float | None]:
        return {"peak_megabytes": self._ask("peak_megabytes")} | self._ask("prepare")

    def take_turn(self, turn: float) -> list[float]:
        return self._ask("take_turn", turn)

    def close(self) -> None:
        self._child.kill()
        self._child.communicate()
        self._log.close()

    def _ask(self, *request: str | float) -> Any:
        assert self._child.stdin and self._child.stdout
        print(json.dumps(request), file=self._child.stdin, flush=True)
        if answer := self._child.stdout.readline():
            return json.loads(answer)
        self._log.seek(0)
        raise ValueError(f"The process of {self._name} failed: {self._log.read()[-600:]}")


def _pin() -> None:
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


def _status(key: str) -> int:
    return 1024 * int(re.findall(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _serve(case: str, name: str) -> None:
    from .cases import all_cases

    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Whatever a library prints must not get among the answers.
    local = Local(next(c for c in all_cases()[case].contenders if c.name == name))
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        answer: Callable[..., object] = getattr(local, method)
        print(json.dumps(answer(*arguments)), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
