"""The export to a SavedModel: a folder, which may hold other files of the user's too."""

import contextlib
import shutil
import tempfile
from pathlib import Path

import tensorflow as tf

from compressproj.compat import tracing
from compressproj.core import files
from compressproj.core.theta import Arrays
from compressproj.export.traced.format import ServedFormat, Signature
from compressproj.structures import Clustered, Structure
from compressproj.structures.matrices import Held

_MAIN_FILE = "saved_model.pb"


class SavedModel(ServedFormat):
    @staticmethod
    def stored(matrix: Held) -> tuple[Structure, Arrays]:
        """A SavedModel stores variables as they are, so codes get a narrower type."""
        structure, theta = matrix.structure, tracing.arrays(matrix.theta)
        if type(structure) is Clustered:
            structure = structure.with_narrow_codes()
        return structure, theta

    @staticmethod
    def may_replace(path: Path) -> bool:
        files.remove_stale_drafts(path / _MAIN_FILE)
        if not path.is_dir():
            return not path.exists()
        return (path / _MAIN_FILE).exists() or not any(path.iterdir())

    def write(self, path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self.save(folder)
            if fault := self.fault(lambda: self.signatures(folder)):
                self.refuse(fault)
            _deliver(Path(folder), path)

    @staticmethod
    def signatures(folder: str) -> list[Signature]:
        module = tf.saved_model.load(folder)  # The closure keeps its variables alive.
        return [lambda **inputs: module.signatures["serving_default"](**inputs)]


def _deliver(built: Path, target: Path) -> None:
    """Replaces an earlier export's files, once all new ones are written. Others are the user's."""
    if not (target / _MAIN_FILE).exists():
        with files.replacing(target) as draft:
            shutil.copytree(built, draft, copy_function=shutil.copyfile)
        return
    members = [file.relative_to(built) for file in built.rglob("*") if file.is_file()]
    with contextlib.ExitStack() as drafts:  # The drafts take their places in the reverse order.
        for member in sorted(members, key=lambda member: member.name != _MAIN_FILE):
            shutil.copyfile(built / member, drafts.enter_context(files.replacing(target / member)))
