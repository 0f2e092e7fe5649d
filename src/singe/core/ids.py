"""Parameter ids, which identify a parameter while its values change."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator


class _Thread(threading.local):
    noted: set[ParamId] | None = None


_thread = _Thread()


class ParamId(str):
    """Names one parameter or running state across steps, devices, saving and loading."""

    __slots__ = ()

    @classmethod
    def fresh(cls) -> ParamId:
        """A new random id."""
        # Not from the seeded stream: two models built under one seed must not share ids.
        key = cls(os.urandom(10).hex())
        if _thread.noted is not None:
            _thread.noted.add(key)
        return key

    @staticmethod
    @contextlib.contextmanager
    def _noting_fresh() -> Iterator[set[ParamId]]:
        """Collect the ids made in this block. A compiled function must renew them at each call."""
        outer, noted = _thread.noted, set[ParamId]()
        _thread.noted = noted
        try:
            yield noted
        finally:
            _thread.noted = outer
            if outer is not None:
                outer |= noted

    def __repr__(self) -> str:
        return f"ParamId({str(self)!r})"
