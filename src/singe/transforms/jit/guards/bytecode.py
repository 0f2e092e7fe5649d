"""A code object's instructions, each with the depth of the stack before it."""

from __future__ import annotations

import dis
import functools
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset([*dis.hasjrel, *dis.hasjabs])
_NO_FALL_THROUGH = (
    *("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"),
    *("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"),
)


class Instruction(NamedTuple):
    name: str
    arg: int
    value: Any
    """The name or constant that `arg` refers to."""
    text: str
    effect: int
    """The change in stack depth if the instruction doesn't jump."""
    depth: int


@functools.lru_cache(maxsize=512)
def decode(code: CodeType) -> dict[int, Instruction]:
    """The instructions by offset. An `EXTENDED_ARG` maps to the instruction that it extends."""
    bytecode: Any = dis.Bytecode(code)
    listed = list(bytecode)
    places = {op.offset: place for place, op in enumerate(listed)}
    depths: dict[int, int] = {}
    pending = [(0, 0)]
    pending += [(places[e.target], e.depth + 1 + e.lasti) for e in bytecode.exception_entries]
    while pending:
        place, depth = pending.pop()
        if place in depths or place == len(listed):
            continue
        depths[place], op = depth, listed[place]
        if op.opcode in _JUMPS:
            pending.append((places[op.argval], depth + _effect(op, jump=True)))
        if op.opname not in _NO_FALL_THROUGH:
            pending.append((place + 1, depth + _effect(op, jump=False)))

    decoded: dict[int, Instruction] = {}
    for place, op in reversed(list(enumerate(listed))):
        if op.opname == "EXTENDED_ARG":
            decoded[op.offset] = decoded[listed[place + 1].offset]
            continue
        # Python 3.11 leaves the names of keywords unresolved.
        value = code.co_consts[op.arg] if op.opname == "KW_NAMES" else op.argval
        fields = op.argrepr, _effect(op, jump=False), depths.get(place, 0)
        decoded[op.offset] = Instruction(op.opname, op.arg or 0, value, *fields)
    return decoded


def _effect(op: dis.Instruction, *, jump: bool) -> int:
    # `dis` splits a call's effect over PRECALL and CALL in 3.11, and misses a generator's start.
    if op.opname == "PRECALL":
        return 0
    if op.opname == "CALL":
        return -1 - op.argval  # type: ignore[no-any-return]
    if op.opname == "RETURN_GENERATOR":
        return 1
    return dis.stack_effect(op.opcode, op.arg, jump=jump)
