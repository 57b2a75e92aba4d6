"""What Ctrl-C, SIGTERM and a closed terminal do: stop the command at once, or when it is safe."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

_ECHO = 0.1  # Seconds. Launchers such as `timeout` deliver one signal twice.


@dataclasses.dataclass
class _State:
    asked_at: float | None = None
    waiting: bool = False  # whether a first signal waits for `check`
    too_late: bool = False
    depth: int = 0  # of `handled`


_state = _State()


def asked() -> bool:
    """Whether a signal has come."""
    return _state.asked_at is not None


def check() -> None:
    """Raises if a signal has come. It may have waited, or a library may have swallowed it."""
    if asked():
        raise KeyboardInterrupt


@contextlib.contextmanager
def handled() -> Iterator[None]:
    """Inside, each of the signals raises KeyboardInterrupt."""
    in_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, _handle) for number in _signals() if in_main}
    _state.depth += 1
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _state.depth -= 1
        if not _state.depth:
            _state.asked_at, _state.too_late = None, False


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Inside, a first signal waits until the end. A second one does not."""
    with handled(), _waiting(True):
        yield
        check()


@contextlib.contextmanager
def allowed() -> Iterator[None]:
    """For long work inside `deferred` that can be dropped at no loss."""
    with _waiting(False):
        check()
        yield


def let_finish() -> None:
    """The work is done. A command that failed after this would be repeated for nothing."""
    _state.too_late = bool(_state.depth)


def ignore() -> None:
    """For the time that the process takes to exit."""
    for number in _signals():
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _waiting(waiting: bool) -> Iterator[None]:
    before, _state.waiting = _state.waiting, waiting
    try:
        yield
    finally:
        _state.waiting = before


def _signals() -> list[signal.Signals]:
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]  # nohup holds.


def _handle(number: int, frame: FrameType | None) -> None:
    if _state.too_late:
        return
    if _state.asked_at is None:
        _state.asked_at = time.monotonic()
        if not _state.waiting:
            raise KeyboardInterrupt
    elif time.monotonic() - _state.asked_at > _ECHO:
        raise KeyboardInterrupt
