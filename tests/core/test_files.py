"""Durable writes as macOS and Windows need them. The systems' calls are mocked."""

import errno
import os
import pathlib
import sys
import types

import pytest
from support.training import contents, counter, numbers

import singe
from singe.core import files

F_FULLFSYNC = 51  # from Apple's <sys/fcntl.h>


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def macos(monkeypatch):
    """Notes each sync and rename. F_FULLFSYNC fails with `macos.errno`, if that is set."""
    system = types.SimpleNamespace(calls=[], errno=None)

    def fcntl(descriptor, command):
        assert command == F_FULLFSYNC
        if system.errno:
            raise OSError(system.errno, os.strerror(system.errno))
        system.calls.append(("full", os.fstat(descriptor).st_size))

    def replace(source, target, replace=os.replace):
        system.calls.append(("rename", None))
        replace(source, target)

    module = types.SimpleNamespace(fcntl=fcntl, F_FULLFSYNC=F_FULLFSYNC)
    monkeypatch.setitem(sys.modules, "fcntl", module)
    monkeypatch.setattr(files, "sys", types.SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(os, "fsync", lambda _: system.calls.append(("fsync", None)))
    monkeypatch.setattr(os, "replace", replace)
    return system


def test_macos_flushes_the_drive_before_and_after_the_rename(macos):
    files.write_atomically("file", b"12345")
    assert macos.calls[:2] == [("full", 5), ("rename", None)]
    assert [name for name, _ in macos.calls[2:]] == ([] if os.name == "nt" else ["full"])


def test_macos_uses_fsync_where_the_file_system_has_nothing_better(macos):
    macos.errno = errno.ENOTSUP
    files.write_atomically("file", b"new")
    assert macos.calls[:2] == [("fsync", None), ("rename", None)]


def test_a_failed_flush_on_macos_keeps_the_old_file(macos):
    files.write_atomically("file", b"old")
    macos.errno = errno.EIO
    with pytest.raises(singe.SingeError, match="cannot write file"):
        files.write_atomically("file", b"new")
    assert {path.name: path.read_bytes() for path in pathlib.Path().iterdir()} == {"file": b"old"}


@pytest.mark.parametrize("code", [errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.EBADF])
def test_a_folder_that_cannot_be_synced_is_still_written_to(monkeypatch, code):
    def refuse(path, *args, open=os.open):
        if pathlib.Path(path).is_dir():
            raise OSError(code, os.strerror(code))
        return open(path, *args)

    monkeypatch.setattr(os, "open", refuse)
    files.write_atomically("file", b"new")
    assert pathlib.Path("file").read_bytes() == b"new"


@pytest.fixture
def waits(monkeypatch):
    seconds = []
    monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=seconds.append))
    return seconds


def refuse_at_first(monkeypatch, method, times, winerror):
    """Each call of a method of `Path` fails so many times, as if a reader had the file open."""
    original, refusals = getattr(pathlib.Path, method), []

    def call(path, *args, **kwargs):
        if path.exists() and not path.name.endswith(".lock") and len(refusals) < times:
            refusals.append(PermissionError(errno.EACCES, "Access is denied"))
            refusals[-1].winerror = winerror
            raise refusals[-1]
        refusals.clear()
        return original(path, *args, **kwargs)

    monkeypatch.setattr(pathlib.Path, method, call)


@pytest.mark.parametrize(("method", "winerror"), [("replace", 5), ("replace", 32), ("unlink", 32)])
def test_a_run_waits_for_readers_on_windows(monkeypatch, waits, method, winerror):
    counter(epochs=3, keep=1, directory="undisturbed").fit(numbers([0]))
    refuse_at_first(monkeypatch, method, 3, winerror)
    for _ in range(2):
        counter(epochs=3, keep=1).fit(numbers([0]), restart=True)
    assert waits
    assert contents() == contents("run-old") == contents("undisturbed")


def test_a_file_that_stays_open_on_windows_is_named_and_kept(monkeypatch, waits):
    files.write_atomically("file", b"old")
    refuse_at_first(monkeypatch, "replace", 1000, winerror=5)
    with pytest.raises(singe.SingeError, match=r"cannot write file: .* program may have it open"):
        files.write_atomically("file", b"new")
    assert sum(waits) == pytest.approx(2)
    assert {path.name: path.read_bytes() for path in pathlib.Path().iterdir()} == {"file": b"old"}


def test_other_refusals_are_not_retried(monkeypatch, waits):
    refuse_at_first(monkeypatch, "replace", 1, winerror=None)
    with pytest.raises(singe.SingeError, match=r"Access is denied$"):
        files.write_atomically("file", b"new")
    assert not waits


@pytest.mark.skipif(os.name != "nt", reason="only Windows refuses")
def test_a_real_reader_delays_the_rename(monkeypatch):
    files.write_atomically("file", b"old")
    with pathlib.Path("file").open("rb") as reader:
        monkeypatch.setattr(files, "time", types.SimpleNamespace(sleep=lambda _: reader.close()))
        files.write_atomically("file", b"new")
        assert reader.closed
    assert pathlib.Path("file").read_bytes() == b"new"
