"""The random stream: a seed and a count of draws, one per thread."""

from __future__ import annotations

import hashlib
import itertools
import os
import threading
from typing import NamedTuple

from singe.backends import devices
from singe.core import dtypes
from singe.core.callsite import user_line
from singe.core.errors import ArgumentTypeError, TraceError
from singe.core.ops import Op, Shape
from singe.graph import tracing
from singe.tensor import checks, dispatch
from singe.tensor.base import Tensor


class RandomState(NamedTuple):
    """All that decides the next random numbers. Both fields fit int64."""

    seed: int
    draws: int


class _StreamState(threading.local):
    state: RandomState | None = None


_thread = _StreamState()
_last_seed = int.from_bytes(os.urandom(8))
_unseeded_threads = itertools.count()


def seed(value: int) -> None:
    """Restart this thread's random stream.

    A thread that draws without calling this gets a stream of its own, derived from the last seed.
    """
    global _last_seed, _unseeded_threads
    set_state(RandomState(checks.integer("seed", "the seed", value), 0))
    _last_seed, _unseeded_threads = value, itertools.count()


def derived(*labels: int | str) -> RandomState:
    """The start of a stream that depends on these labels and on nothing else."""
    digest = hashlib.blake2b("/".join(map(str, labels)).encode(), digest_size=8).digest()
    return RandomState(int.from_bytes(digest, signed=True), 0)


def state() -> RandomState:
    """This thread's place in its stream, for `set_state`."""
    _require_uncompiled("reads")
    if _thread.state is None:
        _thread.state = derived(_last_seed, "thread", next(_unseeded_threads))
    return _thread.state


def set_state(state: RandomState) -> None:
    """Put this thread's stream back to where `state()` found it."""
    _require_uncompiled("sets")
    if not isinstance(state, tuple | list) or len(state) != 2:
        raise ArgumentTypeError(f"set_state: expected what random.state() returns, got {state!r}.")
    numbers = (checks.integer("set_state", "each field", number) for number in state)
    _thread.state = RandomState(*((number + 2**63) % 2**64 - 2**63 for number in numbers))


def advance(draws: int) -> RandomState:
    """Reserve some draws, and return the state before them."""
    start = state()
    _thread.state = RandomState(start.seed, start.draws + draws)
    return start


def draw_bits(shape: Shape, device: str | None) -> Tensor:
    """One draw: 32 random bits for each element, as int32."""
    backend = devices.backend_for_new(device)
    if isinstance(backend, tracing.Trace):
        key, first = (Tensor._of(backend, node, (), dtypes.int64) for node in backend.stream)
        draw = first + backend.draws
        backend.draws += 1
    else:
        key, draw = (dispatch.constant(backend, number, dtypes.int64) for number in advance(1))
    return dispatch.apply(Op.RANDOM_BITS, (key, draw), shape, dtypes.int32)


def _require_uncompiled(verb: str) -> None:
    if (trace := tracing.thread.trace) is not None:
        raise TraceError(
            f"{trace.name}: {user_line()} {verb} the random state, which a traced function can "
            f"only draw from, and only on {trace.device!r}. Do that outside the function."
        )
