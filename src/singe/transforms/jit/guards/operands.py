"""The values on the shadow stack, and the reads that they came from."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from typing import Any


class Absent(enum.Enum):
    MISSING = "there is no such attribute, item or variable"


MISSING = Absent.MISSING


class Read:
    """Records that `fetch(owner.value, *args)` gave `value`. A root read has no owner."""

    __slots__ = ("args", "fetch", "is_pinned", "label", "owner", "value")

    def __init__(
        self,
        value: Any,
        label: str,
        owner: Read | None = None,
        fetch: Callable[..., Any] | None = None,
        args: tuple[Any, ...] = (),
    ) -> None:
        self.value = value
        self.label = label
        """What this read adds to its owner's name, such as ".beta" or "[0]"."""
        self.owner = owner
        self.fetch = fetch
        self.args = args
        self.is_pinned = False
        """Whether the object's identity must be guarded, and not only what was read from it."""

    @property
    def name(self) -> str:
        labels, read = [self.label], self
        while read.owner is not None:
            read = read.owner
            labels.append(read.label)
        return "".join(reversed(labels)).lstrip(".")


class Volatile(Read):
    """A value that will differ on the next call, such as the time."""

    __slots__ = ()


class Unknown:
    """A value that the model has not seen. It may hold `parts`, and any escaped object."""

    __slots__ = ("parts",)

    def __init__(self, parts: Sequence[Any] = ()) -> None:
        self.parts = parts


UNKNOWN = Unknown()


class Operand:
    """A value, and the uncommitted reads that it depends on.

    The reads become guards once the value is used for more than printing it or storing it in an
    external object. That is why `calls += 1` causes no recompilation.
    """

    __slots__ = ("reads", "value")

    def __init__(self, value: Any = UNKNOWN, reads: tuple[Read, ...] = ()) -> None:
        self.value = value
        self.reads = reads

    @property
    def is_known(self) -> bool:
        return type(self.value) is not Unknown


def reads_of(operands: Sequence[Operand]) -> tuple[Read, ...]:
    return tuple(dict.fromkeys(read for operand in operands for read in operand.reads))


def attempt(owner: Any, fetch: Callable[..., Any], *args: Any) -> Any:
    try:
        return fetch(owner, *args)
    except Exception:
        return MISSING
