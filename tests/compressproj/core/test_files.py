"""A write leaves the old file or the new one, and nothing else."""

import errno
import os
import signal
import stat
import subprocess
import sys

import filelock
import pytest
import tensorflow as tf

from compressproj.core import files, scalars

# The module is loaded from its file, since the package would import TensorFlow.
WRITER = """
import os, pathlib, runpy, sys
replacing = runpy.run_path(sys.argv[1])["replacing"]

def wait(*_):
    print("waiting", flush=True)
    sys.stdin.read()

with replacing(sys.argv[2]) as draft:
    if os.path.isdir(sys.argv[2]):
        draft.mkdir()
        pathlib.Path.replace = wait  # The old folder has been moved aside by then.
    else:
        draft.write_text("theirs")
        wait()
"""


@pytest.fixture
def writer():
    """Starts a process that waits in the middle of a write, until its input is closed."""
    started = []

    def start(path):
        command = [sys.executable, "-c", WRITER, files.__file__, path]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline() == b"waiting\n"
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def kill(process):
    process.kill()
    assert process.wait() == -signal.SIGKILL


def names(folder):
    return sorted(os.listdir(folder))


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("later", ["a", "b"])
def test_a_later_write_removes_the_draft_of_a_killed_writer(later, writer, tmp_path):
    kill(writer(tmp_path / "a"))
    assert list(tmp_path.glob(".writing-*/a"))
    files.write_text(tmp_path / later, "ours")
    assert names(tmp_path) == [later]


def test_the_draft_of_a_live_process_is_left_alone(writer, tmp_path):
    process = writer(tmp_path / "a")
    files.write_text(tmp_path / "a", "ours")
    process.communicate()
    assert process.returncode == 0 and (tmp_path / "a").read_text() == "theirs"
    assert names(tmp_path) == ["a"]


def test_writes_may_nest(tmp_path):
    with files.replacing(tmp_path / "a") as draft:
        draft.write_text("outer")
        files.write_text(tmp_path / "a", "inner")
    assert (tmp_path / "a").read_text() == "outer" and names(tmp_path) == ["a"]


def test_a_folder_that_a_killed_writer_had_moved_aside_comes_back(writer, tmp_path):
    files.write_text(tmp_path / "export/weights", "old")
    kill(writer(tmp_path / "export"))
    assert not (tmp_path / "export").exists()
    files.write_text(tmp_path / "b", "")
    assert (tmp_path / "export/weights").read_text() == "old"
    assert names(tmp_path) == ["b", "export"]


def test_a_users_folder_that_is_named_like_a_draft_stays(tmp_path):
    for name in (".writing-chapter1/notes", ".writing-tips/a"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    files.write_text(tmp_path / "a", "")
    assert names(tmp_path) == [".writing-chapter1", ".writing-tips", "a"]


def test_a_drive_without_locks_is_written_to_and_keeps_its_drafts(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    test_writes_may_nest(tmp_path)


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=repr)
def test_a_failed_write_leaves_the_old_file(error, tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(type(error)), files.replacing(tmp_path / "a") as draft:
        draft.write_text("half")
        raise error
    assert (tmp_path / "a").read_text() == "old" and names(tmp_path) == ["a"]


@pytest.mark.parametrize("permissions", [0o600, 0o664, 0o444, 0o755], ids=oct)
def test_a_replaced_file_keeps_its_permissions_but_not_its_time(permissions, tmp_path):
    file = tmp_path / "a"
    file.touch()
    file.chmod(permissions)
    os.utime(file, (0, 0))
    files.write_text(file, "new")
    assert mode(file) == permissions and file.stat().st_mtime > 0 and file.read_text() == "new"


def test_a_replaced_file_keeps_its_owner(tmp_path):
    if os.geteuid():
        pytest.skip("only root can give a file away")
    (tmp_path / "a").touch()
    os.chown(tmp_path / "a", 1234, 5678)
    files.write_text(tmp_path / "a", "")
    assert ((tmp_path / "a").stat().st_uid, (tmp_path / "a").stat().st_gid) == (1234, 5678)


def test_a_new_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").touch()
    files.write_text(tmp_path / "a", "")
    assert mode(tmp_path / "a") == mode(tmp_path / "usual")


def test_a_replaced_folder_and_its_members_keep_their_permissions(tmp_path):
    folder = tmp_path / ("f" * 255)
    files.write_text(folder / "a", "old")
    folder.chmod(0o750)
    (folder / "a").chmod(0o600)
    with files.replacing(folder) as draft:
        files.write_text(draft / "a", "new")
    assert (mode(folder), mode(folder / "a"), (folder / "a").read_text()) == (0o750, 0o600, "new")
    assert names(tmp_path) == [folder.name]


@pytest.mark.parametrize("dangling", [False, True])
def test_a_link_stays_and_its_target_is_written_under_the_links_suffix(dangling, tmp_path):
    link, target = tmp_path / "latest.keras", tmp_path / "store/3f2a"
    link.symlink_to("store/3f2a")
    if not dangling:
        files.write_text(target, "old")
    with files.replacing(link) as draft:
        draft.write_text(draft.suffix)
    assert link.is_symlink() and target.read_text() == ".keras" and names(target.parent) == ["3f2a"]


def test_a_loop_of_links_and_a_pipe_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="symbolic links.*loop"):
        files.write_text(tmp_path / "loop", "")
    with pytest.raises(ValueError, match="pipe is a device, a pipe"):
        files.write_text(tmp_path / "pipe", "")
    assert (tmp_path / "loop").is_symlink() and (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("name", [os.fsdecode(b"caf\xe9"), "run [1]"], ids=ascii)
def test_events_are_written_to_a_folder_of_any_name(name, tmp_path):
    with scalars.writing(tmp_path / name) as add:
        add(3, {"loss": 0.5})
    (file,) = (tmp_path / name).iterdir()
    *_, record = tf.data.TFRecordDataset(str(file.rename(tmp_path / "events")))
    event = tf.compat.v1.Event.FromString(record.numpy())
    assert (event.step, event.summary.value[0].simple_value) == (3, 0.5)
