import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from lanewise import drafts
from lanewise.formats.files import write_atomically

WRITER = """
import sys
from lanewise.formats.files import write_atomically

def pieces():
    yield b"half"
    print(flush=True)
    yield sys.stdin.buffer.read()

write_atomically(sys.argv[1], pieces())
"""


def halfway_writer(path):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    writer.stdout.readline()
    return writer


def age(folder):
    for path in folder.iterdir():
        os.utime(path, (0, 0))


def test_drafts_of_killed_writers_do_not_pile_up(tmp_path):
    (tmp_path / ".lanewise-mine.tmp").touch()
    for name in "ab":
        with halfway_writer(tmp_path / name) as writer:
            writer.kill()
        assert len(os.listdir(tmp_path)) == 3
    write_atomically(tmp_path / "c", [b"whole"])
    assert sorted(os.listdir(tmp_path)) == [".lanewise-mine.tmp", "c"]


def test_a_live_draft_stays_however_old(tmp_path):
    with halfway_writer(tmp_path / "a") as writer:
        age(tmp_path)
        write_atomically(tmp_path / "a", [b"other"])
        writer.communicate(b" and half")
    assert (tmp_path / "a").read_bytes() == b"half and half" and os.listdir(tmp_path) == ["a"]


@pytest.mark.parametrize("doubt", ["no locks", "another machine"])
def test_where_a_lock_proves_nothing_only_an_idle_draft_goes(doubt, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    with halfway_writer(tmp_path / "a") as writer:
        writer.kill()
    if doubt == "no locks":
        monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    else:
        monkeypatch.setattr(drafts, "_machine", lambda: "0" * 8)
    write_atomically(tmp_path / "b", [b"whole"])
    assert len(os.listdir(tmp_path)) == 3
    age(tmp_path)
    write_atomically(tmp_path / "b", [b"whole"])
    assert os.listdir(tmp_path) == ["b"]


def test_a_lock_file_that_is_removed_before_it_is_locked_is_made_again(tmp_path, monkeypatch):
    def late(*arguments, **options):
        monkeypatch.undo()
        drafts.remove_abandoned(tmp_path)
        return drafts._lock(*arguments, **options)

    monkeypatch.setattr(drafts, "_lock", late)
    with drafts.draft_in(str(tmp_path)) as draft:
        draft.touch()
        drafts.remove_abandoned(tmp_path)
        assert draft.exists()


def test_threads_leave_each_others_drafts_alone(tmp_path):
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: write_atomically(tmp_path / "a", [bytes([number]) * 99]), range(60)))
    assert os.listdir(tmp_path) == ["a"] and len(set((tmp_path / "a").read_bytes())) == 1
