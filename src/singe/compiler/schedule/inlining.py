"""Turning a node into straight-line code that reads stored nodes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from singe.compiler.ir.lowered_ops import Literal, Low
from singe.compiler.ir.stage import Access, Buffer, Code, Instruction, Opcode
from singe.compiler.ir.strided import Counter, Misaligned, Position, Strided, row_major
from singe.compiler.schedule.materialize import work_of
from singe.core.dtypes import int64
from singe.core.ops import Op
from singe.graph.node import Node, Origin


class Storage(NamedTuple):
    """The buffer of a materialized node, and its layout in that buffer."""

    buffer: Buffer
    layout: Strided


class Read(NamedTuple):
    buffer: Buffer
    position: Position
    is_gathered: bool = False
    """Whether the kernel computes a further part of the position."""


class Inliner:
    """Collects instructions. Their positions stay symbolic until the loop order is chosen."""

    def __init__(self, stored_at: Mapping[Node, Storage], unsplit: Sequence[Counter] = ()) -> None:
        """The caller cannot split the loops in `unsplit`."""
        self._unsplit = unsplit
        self._stored_at = stored_at
        self._code = Code()
        self._values: dict[tuple[Node, Position], int] = {}

    def value(self, node: Node, position: Position) -> int:
        """The number of the instruction that computes one element of a node."""
        if (node, position) not in self._values:
            self._values[node, position] = self._inline(node, position)
        return self._values[node, position]

    def reads(self) -> list[Read]:
        return [
            instruction.attr
            for instruction in self._code.instructions
            if instruction.op is Opcode.LOAD
        ]

    def origins(self) -> tuple[Origin, ...]:
        computed = (n for n, _ in self._values if n not in self._stored_at and work_of(n.op))
        return tuple(dict.fromkeys(node.origin for node in computed))

    def instructions(self, order: Sequence[Counter]) -> tuple[Instruction, ...]:
        """The code for loops nested in this order."""
        instructions = []
        for instruction in self._code.instructions:
            if instruction.op is Opcode.LOAD:
                instruction = instruction._replace(
                    attr=Access(instruction.attr.buffer, instruction.attr.position.over(order))
                )
            elif instruction.op is Opcode.INDEX:
                instruction = instruction._replace(attr=instruction.attr.over(order))
            instructions.append(instruction)
        return tuple(instructions)

    def _inline(self, node: Node, position: Position) -> int:
        if node in self._stored_at:
            buffer, layout = self._stored_at[node]
            linear, computed = self._separate(self._map(layout, position))
            return self._code.add(
                Opcode.LOAD, computed, node.dtype, Read(buffer, linear, bool(computed))
            )
        match node.op:
            case Low.VIEW:
                return self.value(node.inputs[0], self._map(node.attrs, position))
            case Low.GATHER:
                return self._gather(node, position)
            case Op.IOTA:
                return self._index(position)
            case Low.SIZE:
                return self._number(node.attrs)
        args = tuple(self.value(operand, position) for operand in node.inputs)
        return self._code.add(node.op, args, node.dtype, node.attrs)

    def _gather(self, node: Node, position: Position) -> int:
        (source, index), (base, size, stride) = node.inputs, node.attrs
        # A guard reports a bad index. Until it does, the clamp keeps the load inside its buffer.
        clamped = self._with(
            Op.MINIMUM, self._with(Op.MAXIMUM, self.value(index, position), 0), size - 1
        )
        terms, offset = self._map(base, position)
        return self.value(source, Position.of([*terms, (Counter(size, clamped), stride)], offset))

    def _map(self, strided: Strided, position: Position) -> Position:
        try:
            return strided(position)
        except Misaligned as problem:
            if problem.counter not in (None, *self._unsplit):
                raise
        # No loop nest makes this linear, so the kernel divides to find each digit.
        flat, terms = self._index(position), []
        for (size, stride), place in zip(strided.dims, row_major(strided.sizes), strict=True):
            if stride:
                digit = self._with(Op.REMAINDER, self._with(Op.FLOOR_DIVIDE, flat, place), size)
                terms.append((Counter(size, digit), stride))
        return Position.of(terms, strided.offset)

    def _separate(self, position: Position) -> tuple[Position, tuple[int, ...]]:
        """The part that is linear in the loops, and an instruction for the rest if there is any."""
        parts = [
            self._with(Op.MULTIPLY, c.instruction, step)
            for c, step in position.terms
            if c.instruction is not None
        ]
        while len(parts) > 1:
            parts.append(self._code.add(Op.ADD, (parts.pop(), parts.pop()), int64))
        linear = [
            (counter, step) for counter, step in position.terms if counter.instruction is None
        ]
        return Position.of(linear, position.offset), tuple(parts)

    def _index(self, position: Position) -> int:
        linear, computed = self._separate(position)
        index = self._code.add(Opcode.INDEX, (), int64, linear)
        return self._code.add(Op.ADD, (index, *computed), int64) if computed else index

    def _with(self, op: Op, instruction: int, number: int) -> int:
        return self._code.add(op, (instruction, self._number(number)), int64)

    def _number(self, number: int) -> int:
        if isinstance(number, int):
            return self._code.add(Op.FULL, (), int64, Literal.of(number, int64))
        return self._index(Position((), number))
