"""What commands do before their work: check the output folder, and start TensorFlow quietly."""

import os
import sys
import tempfile
from pathlib import Path

from absl import flags


def define_output(options: flags.FlagValues, description: str) -> None:
    flags.DEFINE_string("out", None, description, options)
    flags.DEFINE_bool("overwrite", False, "replace the results that --out holds", options)


def output_folder(options: flags.FlagValues, results: str) -> Path | None:
    """The folder of `--out`, which must be writable and hold no files matching `results`."""
    if options.out is None:
        return None
    folder = Path(options.out).expanduser()
    existing = next(p for p in (folder, *folder.absolute().parents) if os.path.lexists(p))
    if not options.out or not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise ValueError(f"Cannot write to --out {options.out!r}; give a writable folder.")
    if not options.overwrite and (found := sorted(folder.glob(results))):
        raise ValueError(
            f"{folder} already holds results ({found[0].name}); "
            "choose another --out, or add --overwrite."
        )
    return folder


def start_tensorflow() -> None:
    """TensorFlow's C++ writes notices to stderr as it starts, whatever its log level.

    They are held back, unless the user has set `TF_CPP_MIN_LOG_LEVEL`.
    """
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ and "tensorflow" in sys.modules:
        return
    hold = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") not in ("0", "1")
    stderr = os.dup(2)
    with tempfile.TemporaryFile() as notices:
        if hold:
            os.dup2(notices.fileno(), 2)
        try:
            import tensorflow as tf

            tf.config.list_physical_devices()
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
