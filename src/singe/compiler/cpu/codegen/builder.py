"""A small layer over llvmlite for vectors, and for loading and storing them.

Every value of a kernel is an LLVM vector. One that is the same in all lanes has width 1.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

from llvmlite import ir

from singe.compiler.cpu.codegen.scalars import (
    F32,
    I1,
    I32,
    I64,
    POINTER,
    VOID,
    Index,
    ScalarBuilder,
    Type,
    Value,
    Variable,
    are_ints,
    index,
)

_X86_FLUSH = 0x8040  # denormal results and operands count as zero
_ARM_FLUSH = 1 << 24


@functools.cache
def vector(element: Type, width: int) -> Type:
    return ir.VectorType(element, width)


def width_of(value: Value) -> int:
    count: int = value.type.count
    return count


def is_float(value: Value) -> bool:
    return not isinstance(value.type.element, ir.IntType)


def itemsize(element: Type) -> int:
    return (
        max(1, element.width // 8)
        if isinstance(element, ir.IntType)
        else 4
        if element == F32
        else 8
    )


def splat_constant(element: Type, width: int, number: float) -> Value:
    return _constant_vector(element, width, f"splat ({ir.Constant(element, number)})")


@functools.lru_cache(maxsize=1024)
def _constant_vector(element: Type, width: int, text: str) -> Value:
    constant = ir.FormattedConstant(element, text)  # given a vector type, it would repeat the text
    constant.type = vector(element, width)
    return constant


def like(value: Value, number: float) -> Value:
    """A constant of the same vector type."""
    return splat_constant(value.type.element, width_of(value), number)


@functools.cache
def lane_numbers(element: Type, numbers: tuple[int, ...]) -> Value:
    return ir.Constant(vector(element, len(numbers)), list(numbers))


class Builder(ScalarBuilder):
    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an LLVM intrinsic whose operands and result have one vector type."""
        return self.call(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

    def first_lanes(self, count: Index, width: int) -> Value:
        """A mask that is true in the first `count` lanes."""
        if isinstance(count, int):
            return lane_numbers(I1, tuple(int(lane < count) for lane in range(width)))
        bound = self.splat(self.lift(self.ir.trunc(self.value(count), I32)), width)
        return self.ir.icmp_signed("<", lane_numbers(I32, tuple(range(width))), bound)

    def any_lane(self, mask: Value) -> Value:
        return self.call(f"llvm.vector.reduce.or.{suffix(mask.type)}", I1, mask)

    def steps(self, stride: Index, width: int) -> Value:
        """Each lane's number times a stride."""
        if isinstance(stride, int):
            return lane_numbers(I64, tuple(lane * stride for lane in range(width)))
        return self.ir.mul(self.steps(1, width), self.splat(self.lift(self.value(stride)), width))

    def shuffle(self, a: Value, lanes: Iterable[int], b: Value = None) -> Value:
        second = ir.Constant(a.type, None) if b is None else b
        return self.ir.shuffle_vector(a, second, lane_numbers(I32, tuple(lanes)))

    def splat(self, value: Value, width: int) -> Value:
        return value if width_of(value) == width else self.shuffle(value, [0] * width)

    def lift(self, scalar: Value) -> Value:
        """A scalar as a vector of width 1."""
        return self.ir.bitcast(scalar, vector(scalar.type, 1))

    def lane(self, value: Value, number: Index) -> Value:
        return self.ir.extract_element(value, index(number))

    def resized(self, value: Value, width: int) -> Value:
        """The first lanes, followed by zeros if there are too few."""
        have = width_of(value)
        return value if have == width else self.shuffle(value, (min(n, have) for n in range(width)))

    def load(
        self, pointer: Value, element: Type, count: Index, width: int, stride: Index = 1
    ) -> Value:
        """Read `count` elements and no more; the other lanes are zero, or copies of the first."""
        kind = vector(element, width)
        if not isinstance(stride, int):
            return self._load_by_stride(pointer, element, count, width, stride)
        if not isinstance(count, int) and stride != 1:
            return self._masked_gather(pointer, element, count, width, stride)
        if stride == 1 and self._needs_mask(element, count, 8):
            mask = self.first_lanes(count, width)
            arguments = pointer, I32(itemsize(element)), mask, ir.Constant(kind, None)
            return self.call(f"llvm.masked.load.{suffix(kind)}.p0", kind, *arguments)
        if stride in (1, -1) or count == 1:
            first = self.at(pointer, element, min(0, stride * (count - 1)))
            value = self.ir.load(first, typ=vector(element, count), align=itemsize(element))
            return self.resized(
                value if stride > 0 else self.shuffle(value, reversed(range(count))), width
            )
        return self.gather(
            [self.at(pointer, element, n * stride) for n in range(count)], element, width
        )

    def gather(self, pointers: Sequence[Value], element: Type, width: int) -> Value:
        value = ir.Constant(vector(element, width), None)
        for number, pointer in enumerate(pointers):
            value = self.ir.insert_element(value, self.ir.load(pointer, typ=element), index(number))
        return value

    def _load_by_stride(
        self, pointer: Value, element: Type, count: Index, width: int, stride: Index
    ) -> Value:
        """The branches go one way for a whole call, so the CPU predicts them."""
        result = Variable(self, ir.Constant(vector(element, width), None))
        with self.ir.if_else(self.compare("==", stride, 1)) as (adjacent, other):
            with adjacent:
                result.set(self.load(pointer, element, count, width))
            with other, self.ir.if_else(self.compare("==", stride, 0)) as (repeated, spread):
                with repeated:
                    result.set(self.splat(self.load(pointer, element, 1, 1), width))
                with spread:
                    result.set(self._masked_gather(pointer, element, count, width, stride))
        return result.get()

    def _masked_gather(
        self, pointer: Value, element: Type, count: Index, width: int, stride: Index
    ) -> Value:
        kind, pointers = vector(element, width), self._pointers(pointer, element, width, stride)
        mask = self.first_lanes(count, width)
        arguments = pointers, I32(itemsize(element)), mask, ir.Constant(kind, None)
        return self.call(f"llvm.masked.gather.{suffix(kind)}.v{width}p0", kind, *arguments)

    def _pointers(self, first: Value, element: Type, width: int, stride: Index) -> Value:
        start = self.splat(self.lift(self.ir.ptrtoint(first, I64)), width)
        offsets = self.steps(self.times(stride, itemsize(element)), width)
        return self.ir.inttoptr(self.ir.add(start, offsets), vector(POINTER, width))

    def store(self, pointer: Value, value: Value, count: Index, stride: Index = 1) -> None:
        """Write the first `count` lanes and no more."""
        element, width = value.type.element, width_of(value)
        is_scattered = stride != 1 and not are_ints(count, stride)
        # AMD's AVX2 is slow at masked stores.
        if is_scattered or (stride == 1 and self._needs_mask(element, count, 16)):
            name = f"store.{suffix(value.type)}.p0"
            if is_scattered:
                name = f"scatter.{suffix(value.type)}.v{width}p0"
                pointer = self._pointers(pointer, element, width, stride)
            arguments = value, pointer, I32(itemsize(element)), self.first_lanes(count, width)
            self.call(f"llvm.masked.{name}", VOID, *arguments)
            return
        if stride == 1 or count == 1:
            self.ir.store(self.resized(value, count), pointer, align=itemsize(element))
            return
        for number in range(count):
            self.ir.store(self.lane(value, number), self.at(pointer, element, number * stride))

    def _needs_mask(self, element: Type, count: Index, least_lanes: int) -> bool:
        """Without a mask, a tail such as 7 elements is moved in several pieces."""
        if not isinstance(count, int):
            return True
        has_masks = self.target.is_x86 and self.target.lanes >= least_lanes
        return has_masks and itemsize(element) >= 4 and (count % self.target.lanes).bit_count() > 1

    def float_mode(self) -> Value:
        """The register that says, among other things, whether denormals count as zero."""
        if not self.target.is_x86:
            return self.call("llvm.aarch64.get.fpcr", I64)
        slot = self.entry.alloca(I32)
        self.call("llvm.x86.sse.stmxcsr", VOID, slot)
        return self.ir.load(slot)

    def set_float_mode(self, mode: Value, *, flush: bool | None = None) -> None:
        """`flush` changes whether denormals count as zero."""
        bits = _X86_FLUSH if self.target.is_x86 else _ARM_FLUSH
        if flush is not None:
            mode = (
                self.ir.or_(mode, mode.type(bits))
                if flush
                else self.ir.and_(mode, mode.type(~bits))
            )
        if self.target.is_x86:
            slot = self.entry.alloca(I32)
            self.ir.store(mode, slot)
            self.call("llvm.x86.sse.ldmxcsr", VOID, slot)
        else:
            self.call("llvm.aarch64.set.fpcr", VOID, mode)

    def fma(self, a: Value, b: Value, c: Value) -> Value:
        """a * b + c, rounded once where the CPU can."""
        return self.intrinsic("fmuladd", a, b, c)

    def reinterpret(self, value: Value, element: Type) -> Value:
        return self.ir.bitcast(value, vector(element, width_of(value)))

    def transpose(self, rows: Sequence[Value]) -> list[Value]:
        """Transpose a square of vectors, with shuffles that each take one instruction."""
        size, rows = len(rows), list(rows)
        block = size // 2
        while block:
            for top in (n for n in range(size) if not n & block):
                rows[top], rows[top + block] = self.exchanged(rows[top], rows[top + block], block)
            block //= 2
        return rows

    def exchanged(self, a: Value, b: Value, block: int) -> tuple[Value, Value]:
        """The odd blocks of lanes of `a` trade places with the even ones of `b`."""
        size = width_of(a)
        low = [n if not n & block else size + n - block for n in range(size)]
        high = [n + block if not n & block else size + n for n in range(size)]
        return self.shuffle(a, low, b), self.shuffle(a, high, b)


def suffix(vector_type: Type) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"
