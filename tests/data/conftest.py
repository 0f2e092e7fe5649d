import socket

import pytest

from singe.data.sources import download, mnist


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """No test reaches a real mirror, a proxy or the Hub, or finds the system's own datasets."""
    resolve = socket.getaddrinfo

    def local(host, *args, **kwargs):
        if host != "127.0.0.1":
            pytest.fail(f"a test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", local)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name, source in mnist.SOURCES.items():
        monkeypatch.setitem(mnist.SOURCES, name, source._replace(mirrors=(), system_folder=None))
    monkeypatch.setattr(download, "_WAITS_BEFORE_ROUNDS", (0, 0, 0))
