"""Emitting a kernel's instructions, each in the outermost loop in which it can be computed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from singe.compiler.cpu.codegen import elements, elementwise, margins, philox
from singe.compiler.cpu.codegen.builder import splat_constant, width_of
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import Index, Value, are_ints
from singe.compiler.cpu.kernels import Address
from singe.compiler.ir.lowered_ops import Low
from singe.compiler.ir.stage import Instruction, Opcode
from singe.core.ops import Op, Shape

_GIVEN = (Opcode.REDUCE, Opcode.PRODUCT)  # the loops around the body supply these values


class Body:
    def __init__(self, frame: KernelFunction, instructions: Sequence[Instruction]) -> None:
        self.b = frame.b
        self.instructions = instructions
        self.values: dict[int, Value] = {}
        self.indices: dict[int, Index] = {}
        """The position along each dimension whose loop is open."""
        self.count: Index = 1
        self.width = 1
        """How many lanes are in use along the last dimension, and how many there are."""
        addresses = (x.attr for x in instructions if isinstance(x.attr, Address))
        self._offsets: dict[Shape, Index] = {
            x.strides: 0 for x in addresses if not are_ints(*x.strides)
        }
        """With run-time strides: the open loops' part of each position. No pass would hoist it."""
        self._frame = frame
        self._last = len(frame.ranges) - 1

    @contextlib.contextmanager
    def inside(
        self, axis: int, position: Index, count: Index = 1, width: int = 1
    ) -> Iterator[None]:
        """Values computed in a loop are forgotten when it ends."""
        outer = self.values, self.indices, self._offsets, self.count, self.width
        self._offsets = {
            strides: self.b.add(offset, self.b.times(position, strides[axis]))
            for strides, offset in self._offsets.items()
        }
        self.values, self.indices = dict(self.values), {**self.indices, axis: position}
        if axis == self._last:
            self.count, self.width = count, width
        yield
        self.values, self.indices, self._offsets, self.count, self.width = outer

    def compute(self, roots: Iterable[int]) -> None:
        """Emit the instructions that the roots need and that depend only on the open loops."""
        needed, pending = set(), [arg for root in roots for arg in self.instructions[root].args]
        while pending:
            number = pending.pop()
            if number not in needed and number not in self.values:
                needed.add(number)
                pending += self.instructions[number].args
        for number in sorted(needed):
            instruction = self.instructions[number]
            if number in self.values or not self._is_ready(instruction):
                continue
            if instruction.op in (Op.SIN, Op.COS):
                self._emit_sin_and_cos(instruction.args[0])
            else:
                self.values[number] = self._emit(instruction)

    def store(self, number: int) -> None:
        _, (source,), dtype, address = self.instructions[number]
        stride = address.strides[-1]
        value = elements.pack(self.b, self.values[source], dtype)
        if stride:
            value = self.b.splat(value, self.width)
        pointer = self._pointer(address, elements.in_memory(dtype))
        self.b.store(pointer, value, self.count if stride else 1, stride)

    def _is_ready(self, instruction: Instruction) -> bool:
        if instruction.op in _GIVEN or any(arg not in self.values for arg in instruction.args):
            return False
        strides = instruction.attr.strides if isinstance(instruction.attr, Address) else ()
        return all(axis in self.indices for axis, stride in enumerate(strides) if stride)

    def _emit_sin_and_cos(self, angle: int) -> None:
        values = elementwise.sin_and_cos(self.b, self.values[angle])
        for number, (op, args, dtype, _) in enumerate(self.instructions):
            if op in values and args == (angle,):
                self.values[number] = elements.rounded(self.b, values[op], dtype)

    def _emit(self, instruction: Instruction) -> Value:
        b, (op, numbers, dtype, attr) = self.b, instruction
        args = [self.values[number] for number in numbers]
        match op:
            case Op.FULL:
                number = attr.number
                return splat_constant(
                    elements.in_register(dtype), 1, number if dtype.is_float else int(number)
                )
            case Opcode.LOAD:
                return elements.unpack(b, self._load(instruction, *args), dtype)
            case Opcode.INDEX:
                return self._index(attr)
            case Op.RANDOM_BITS:
                seed, draw, positions = args
                width = max(width_of(seed), width_of(draw))
                positions = b.splat(positions, max(width, width_of(positions)))
                index, _, _, address = self.instructions[numbers[2]]
                is_run = index is Opcode.INDEX and address.strides[-1] == 1
                if width > 1 or not is_run or width_of(positions) < 4:
                    return philox.random_bits(b, seed, draw, positions)
                is_aligned = all(n % 4 == 0 for n in (*address.strides[:-1], address.offset))
                return philox.run_of_bits(b, seed, draw, positions, is_aligned)
        source = self.instructions[numbers[-1]].dtype
        if op is Op.CAST:
            value = elements.convert(b, args[0], source, dtype)
        else:
            width = max(map(width_of, args))
            args = [b.splat(arg, width) for arg in args]
            last = self.instructions[numbers[-1]]
            if op is Op.POW and last.op is Op.FULL:
                value = elementwise.power(b, args, last.attr.number)
            elif op is Low.MULTIPLY_INSIDE:
                value = margins.multiply(b, *args)
            else:
                value = elementwise.emit(b, Op(op), args, source)
        return elements.rounded(b, value, dtype)

    def _position(self, address: Address) -> Index:
        b, strides = self.b, address.strides
        position = self._offsets.get(strides)
        if position is None:
            position = b.dot((self.indices.get(axis, 0) for axis in range(len(strides))), strides)
        if address.block_strides:
            position = b.add(position, b.dot(self._frame.block_numbers, address.block_strides))
        return b.add(position, address.offset)

    def _pointer(self, address: Address, element: object) -> Value:
        assert address.operand is not None
        return self.b.at(self._frame.pointer(address.operand), element, self._position(address))

    def _load(self, instruction: Instruction, offsets: Value = None) -> Value:
        b, element, stride = (
            self.b,
            elements.in_memory(instruction.dtype),
            instruction.attr.strides[-1],
        )
        pointer = self._pointer(instruction.attr, element)
        if offsets is not None and width_of(offsets) > 1:
            # Lanes past a run-time count have a clamped index, and stay at the last position.
            last = b.add(self.count, -1)
            lanes = (
                b.add(b.lane(offsets, lane), b.times(b.least(lane, last), stride) if stride else 0)
                for lane in range(self.count if are_ints(self.count) else self.width)
            )
            return b.gather([b.at(pointer, element, lane) for lane in lanes], element, self.width)
        if offsets is not None:
            pointer = b.at(pointer, element, b.lane(offsets, 0))
        count, width = (self.count, self.width) if stride else (1, 1)
        return b.load(pointer, element, count, width, stride or 1)

    def _index(self, address: Address) -> Value:
        first, stride = self.b.lift(self.b.value(self._position(address))), address.strides[-1]
        if not stride:
            return first
        return self.b.ir.add(self.b.splat(first, self.width), self.b.steps(stride, self.width))
