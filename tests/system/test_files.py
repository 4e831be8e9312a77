import os
import signal
import stat
import subprocess
import sys
from pathlib import Path

import pytest

from raynas.system import files

FILE = Path("file.txt")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@pytest.fixture(params=["replacing", "unnamed", "named"])
def put(request, monkeypatch):
    def through_draft(path, content, like=None):
        with files.replacing(path, like=like) as draft:
            draft.write_bytes(content)

    if request.param == "named":
        monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    return through_draft if request.param == "replacing" else files.write_bytes


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def made(path, bits):
    path.write_text("old")
    path.chmod(bits)
    return path


@pytest.mark.parametrize(
    ("old", "source", "wanted"),
    [
        (None, None, 0o644),
        (0o600, None, 0o600),
        (0o664, None, 0o664),
        (0o444, None, 0o444),
        (None, 0o600, 0o600),
        (None, 0o777, 0o644),
        (0o644, 0o600, 0o600),
        (0o600, 0o644, 0o600),
    ],
)
def test_modes(put, old, source, wanted):
    if old:
        made(FILE, old)
    put(FILE, b"new", like=source and made(Path("source"), source))
    assert (FILE.read_text(), mode(FILE)) == ("new", wanted)
    assert set(os.listdir()) <= {"file.txt", "source"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_another_groups_rights_do_not_pass_to_ours(put):
    os.chown(made(FILE, 0o640), 1234, 5678)
    put(FILE, b"new")
    assert (FILE.stat().st_uid, FILE.stat().st_gid, mode(FILE)) == (1234, 5678, 0o640)
    put(copy := made(Path("copy"), 0o644), b"new", like=FILE)
    assert mode(copy) == 0o600


def test_a_draft_is_private_before_anything_is_in_it():
    private = made(Path("private"), 0o600)
    with files.replacing(FILE, like=private) as first, files.replacing(private) as second:
        assert (mode(first), mode(second)) == (0o600, 0o600)


def test_two_writers_of_one_path_have_a_draft_each():
    with files.replacing(FILE) as first:
        first.write_text("first")
        with files.replacing(FILE) as second:
            second.write_text("second")
        assert FILE.read_text() == "second"
    assert FILE.read_text() == "first"


def test_a_long_name_needs_no_longer_draft(put):
    put(path := Path("n" * 251 + ".csv"), b"new")
    assert path.read_text() == "new"


def test_a_draft_stays_while_its_writer_lives_and_goes_after(put):
    program = """
from pathlib import Path
from raynas.system.files import replacing
with replacing(Path("file.txt")) as draft:
    draft.write_text("half")
    print(draft, flush=True)
    input()
"""
    made(FILE, 0o644)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as writer:
        draft = Path(writer.stdout.readline().strip())
        put(Path("other"), b"")
        assert draft.read_text() == "half"
        writer.kill()
    put(Path("other"), b"")
    assert (sorted(os.listdir()), FILE.read_text()) == (["file.txt", "other"], "old")


def test_a_kill_before_the_content_is_on_disk_leaves_no_draft():
    if files._open_unnamed(Path(), 0o600) is None:
        pytest.skip("this file system has no unnamed files")
    program = """
import os, pathlib, raynas.system.files
os.fsync = lambda _: os.kill(os.getpid(), 9)
raynas.system.files.write_bytes(pathlib.Path("file.txt"), b"new")
"""
    made(FILE, 0o644)
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert (os.listdir(), FILE.read_text()) == (["file.txt"], "old")
