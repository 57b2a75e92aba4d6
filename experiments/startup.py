"""What commands do before their work: check the output folder, and start TensorFlow quietly."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from absl import flags

TASK_MODULE = "compressproj_task"  # the name under which a user's task is run


def define_output(options: flags.FlagValues, description: str) -> None:
    flags.DEFINE_string("out", None, description, options)
    flags.DEFINE_bool("overwrite", False, "replace the results that --out holds", options)


def output_folder(options: flags.FlagValues, results: str | None) -> Path | None:
    """The folder of `--out`, which must be writable and hold no files matching `results`."""
    if options.out is None:
        return None
    folder = Path(options.out).expanduser()
    existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not options.out or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"Cannot write to --out {options.out!r}; give a writable folder.")
    if results and not options.overwrite and (found := sorted(folder.glob(results))):
        raise ValueError(
            f"{folder} already holds results ({found[0].name}); "
            "choose another --out, or add --overwrite."
        )
    return folder


def start_tensorflow() -> None:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with quiet():
        import tensorflow as tf

        tf.config.list_physical_devices()
    if not _verbose():
        tf.get_logger().setLevel("ERROR")


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """TensorFlow's C++ writes notices to stderr as it starts, whatever its log level.

    They are held back, unless the user has set `TF_CPP_MIN_LOG_LEVEL` to 0 or 1.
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
