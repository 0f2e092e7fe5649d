"""A run's lock on a file system without `flock`, which is mocked."""

import errno
import os
import pathlib
import shutil
import socket
import threading

import filelock
import pytest
from support.training import at, checkpoint_epochs, counter, numbers

import singe
from singe.core import locks

fcntl = pytest.importorskip("fcntl", reason="Windows always has its locks")


@pytest.fixture(autouse=True, params=[errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def _without_flock(request, monkeypatch):
    def flock(*_):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr(fcntl, "flock", flock)


def test_a_job_that_was_killed_on_another_host_resumes(monkeypatch):
    def snapshot(_event):
        trainer.best()  # waits for the writer
        shutil.copytree("run", "killed")

    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.2)
    trainer = counter(epochs=2, callbacks=[at(2, 1, snapshot)])
    trainer.fit(numbers([0]))
    assert pathlib.Path("killed/.lock.lease").exists()
    monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
    monkeypatch.setattr("singe.train.run.locks._PATIENCE_SECONDS", 60)  # for a busy machine
    assert counter(epochs=3, directory="killed").fit(numbers([0])).w.item() == 3
    assert not pathlib.Path("killed/.lock.lease").exists()


def test_a_living_run_is_seen_and_keeps_its_folder(monkeypatch):
    acquire = filelock.SoftFileLease.acquire

    def intrude(_event):
        assert locks.is_held(pathlib.Path("run/.lock"))
        # It would wait for longer than the lease, to see whether the holder renews it.
        monkeypatch.setattr(filelock.SoftFileLease, "acquire", lambda one, _: acquire(one, 0.1))
        with pytest.raises(singe.SingeError, match="in use by another training run"):
            counter().fit(numbers([0]), restart=True)

    assert counter(epochs=2, callbacks=[at(2, 1, intrude)]).fit(numbers([0])).w.item() == 2
    assert not locks.is_held(pathlib.Path("run/.lock"))


def test_a_run_that_has_lost_its_lock_writes_no_more(monkeypatch):
    noticed, lease = threading.Event(), filelock.SoftFileLease

    def lose(_event):
        trainer.best()
        pathlib.Path("run/.lock.lease").unlink()
        assert noticed.wait(60)

    def watched(path, **options):
        options |= {"heartbeat_interval": 0.01, "on_compromise": lambda _: noticed.set()}
        return lease(path, **options)

    monkeypatch.setattr(filelock, "SoftFileLease", watched)
    trainer = counter(epochs=3, callbacks=[at(2, 1, lose)])
    with pytest.raises(singe.SingeError, match="lost its lock on"):
        trainer.fit(numbers([0]))
    assert checkpoint_epochs() == [1]
