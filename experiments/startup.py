"""Starts TensorFlow quietly, as each command does before its work."""

import contextlib
import os
import sys
from collections.abc import Iterator

TASK_MODULE = "compressproj_task"  # A user's task file is run as a module of this name.


def start_tensorflow() -> None:
    if "tensorflow" in sys.modules:  # A program that calls `main` keeps its own settings.
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with quiet():
        import tensorflow as tf

        from compressproj.kernels import cores

        # TensorFlow would start a thread for each core of the host, whatever the container's quota.
        if cores.usable() < (os.cpu_count() or 1):
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", str(cores.usable()))
        tf.config.list_physical_devices()
    if not _verbose():
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Holds back the notices that TensorFlow's C++ writes to stderr as it starts.

    TensorFlow writes them whatever its log level. They are shown if the user has set
    `TF_CPP_MIN_LOG_LEVEL` to 0 or 1.
    """
    stderr = os.dup(2)
    with open(os.devnull, "wb") as nowhere:
        if not _verbose():
            os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)


def _verbose() -> bool:
    return os.environ.get("TF_CPP_MIN_LOG_LEVEL") in ("0", "1")
