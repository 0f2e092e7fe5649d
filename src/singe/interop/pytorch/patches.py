"""The parts of PyTorch that have no hook, and so are replaced while imported code runs.

A stand-in calls the original in any thread that is not running such code.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules import transformer

from singe.interop.pytorch import autograd
from singe.interop.pytorch.errors import UnsupportedError, models_line
from singe.interop.pytorch.interception import current

_ABSENT = object()


class Patches:
    """Sets attributes for as long as any thread is inside."""

    def __init__(self, *changes: tuple[Any, str, Any]) -> None:
        self._changes, self._lock, self._users = changes, threading.Lock(), 0
        self._originals: list[Any] = []

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        with self._lock:
            if not self._users:
                self._originals = [vars(x).get(name, _ABSENT) for x, name, _ in self._changes]
                for owner, name, value in self._changes:
                    setattr(owner, name, value)
            self._users += 1
        try:
            yield
        finally:
            with self._lock:
                self._users -= 1
                pairs = () if self._users else zip(self._changes, self._originals, strict=True)
                for (owner, name, _), original in pairs:
                    delattr(owner, name) if original is _ABSENT else setattr(owner, name, original)


def _replacing(owner: Any, name: str, stand_in: Callable[..., Any]) -> tuple[Any, str, Any]:
    real = getattr(owner, name)

    def either(*args: Any, **kwargs: Any) -> Any:
        return (stand_in if current.interception else real)(*args, **kwargs)

    return owner, name, either


def _apply(function: Any, *args: Any, **kwargs: Any) -> Any:
    if current.interception is None:
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)
    return autograd.apply(function, args, kwargs, RUNNING.applied)


def _seed(_seed: int) -> None:
    raise UnsupportedError(
        f"from_torch: {models_line()} seeds PyTorch's generator, but the model draws from singe's. "
        "Keep fixed noise in a buffer."
    )


def _is_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> Any:
    """PyTorch compares the mask with a causal one, only to pick a faster kernel."""
    return is_causal is True


RUNNING = Patches(
    (_SingleLevelFunction, "apply", classmethod(_apply)),
    _replacing(torch, "manual_seed", _seed),
    _replacing(torch.random, "manual_seed", _seed),
    _replacing(torch.backends.mha, "get_fastpath_enabled", lambda: False),  # of nested tensors
    _replacing(transformer, "_detect_is_causal_mask", _is_causal),
)
# Libraries ask these before they branch on a mask's values, or on its length.
TRACING = Patches((torch.compiler, "_is_compiling_flag", True))
EXPORTING = Patches((torch.compiler, "_is_exporting_flag", True))
