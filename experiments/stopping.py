"""What Ctrl-C, SIGTERM and a closed terminal do: stop the command at once, or when it is safe."""

import contextlib
import dataclasses
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

# Signals within this many seconds count as one, since launchers such as `timeout` send one twice.
_ECHO = 0.1


@dataclasses.dataclass
class _State:
    asked_at: float | None = None
    waiting: bool = False  # While this is true, a first signal waits for `check`.
    too_late: bool = False
    depth: int = 0  # This counts the nested uses of `handled`.


_state = _State()


def asked() -> bool:
    """Says whether a signal has come."""
    return _state.asked_at is not None


def check() -> None:
    """Raises if a signal has come, which may have waited, or been swallowed by a library."""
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
    """Lets a signal stop long work inside `deferred`, if that work can be dropped at no loss."""
    with _waiting(False):
        check()
        yield


def let_finish() -> None:
    """Ignores further signals. The work is done, and a failure now would have it repeated."""
    _state.too_late = bool(_state.depth)


def ignore() -> None:
    """Ignores the signals for the time that the process takes to exit."""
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
    # Under nohup SIGHUP is ignored, and it must stay so.
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if hangs_up else [])]


def _handle(number: int, frame: FrameType | None) -> None:
    if _state.too_late:
        return
    if _state.asked_at is None:
        _state.asked_at = time.monotonic()
        if not _state.waiting:
            raise KeyboardInterrupt
    elif time.monotonic() - _state.asked_at > _ECHO:
        raise KeyboardInterrupt
