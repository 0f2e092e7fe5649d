"""The identity of a parameter, apart from its values."""

from __future__ import annotations

import os


class ParamId(str):
    """Names one parameter or running state across steps, devices, saving and loading."""

    __slots__ = ()

    @classmethod
    def fresh(cls) -> ParamId:
        # Not from the seeded stream: two models built under one seed must not share ids.
        return cls(os.urandom(10).hex())

    def __repr__(self) -> str:
        return f"ParamId({str(self)!r})"
