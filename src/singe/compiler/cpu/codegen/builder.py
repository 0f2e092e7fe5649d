"""A small layer over llvmlite for loops, addresses and vectors.

Every value of a kernel is an LLVM vector. One that is the same in all lanes has width 1. Loops are
generators that yield once, so `for i in b.loop(0, n):` emits a loop around its Python body.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

from llvmlite import ir

from singe.compiler.cpu.target import Target
from singe.graph.sizes import Polynomial, Quotient

Value: TypeAlias = Any
Type: TypeAlias = Any
Index: TypeAlias = Any
"""A Python int, a polynomial in the kernel's parameters, or an i64 value."""

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32, F64 = ir.FloatType(), ir.DoubleType()
POINTER = ir.PointerType()
VOID = ir.VoidType()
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


def are_ints(*numbers: Index) -> bool:
    """Whether all are known when the kernel is compiled."""
    return all(isinstance(number, int) for number in numbers)


def _is_value(number: Index) -> bool:
    return not isinstance(number, int | Polynomial)


def index(value: Index) -> Value:
    return ir.Constant(I64, value) if isinstance(value, int) else value


class Variable:
    """A mutable value. LLVM turns it into registers."""

    def __init__(self, builder: Builder, initial: Value) -> None:
        self._ir = builder.ir
        self._slot = builder.entry.alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._ir.load(self._slot)

    def set(self, value: Value) -> None:
        self._ir.store(value, self._slot)


class Builder:
    """Emits the body of one function."""

    def __init__(
        self, module: ir.Module, name: str, result: Type, parameters: Sequence[Type], target: Target
    ) -> None:
        self.target = target
        self.function = ir.Function(module, ir.FunctionType(result, parameters), name)
        # A jump table would need relocations that the linker lacks. llvmlite's own `add` takes
        # no string attributes.
        self.function.attributes.update({"nounwind", '"no-jump-tables"="true"'})
        entry, body = self.function.append_basic_block(), self.function.append_basic_block()
        self.entry = ir.IRBuilder(entry)
        self.entry.position_before(self.entry.branch(body))
        self.ir = ir.IRBuilder(body)
        self.load_parameter: Callable[[int], Value] | None = None
        """Emits the load of a run-time parameter, in the entry block."""
        self._computed: dict[Polynomial | str, Value] = {}

    def call(self, name: str, result: Type, *args: Value) -> Value:
        """Call an intrinsic or a function of the C library."""
        module = self.function.module
        if name not in module.globals:
            callee = ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
            if not name.startswith("llvm."):  # or LLVM may call another, such as exp10 for pow
                callee.attributes.add("nobuiltin")
        return self.ir.call(module.globals[name], args)

    def intrinsic(self, name: str, *args: Value) -> Value:
        """Call an LLVM intrinsic whose operands and result have one vector type."""
        return self.call(f"llvm.{name}.{suffix(args[0].type)}", args[0].type, *args)

    # Index arithmetic, folded where it is constant.

    def value(self, number: Index) -> Value:
        """As an i64. What follows from the parameters is computed once, in the entry block."""
        if not isinstance(number, Polynomial):
            return index(number)
        if number not in self._computed:
            products = (
                functools.reduce(self.entry.mul, map(self._variable, names), index(factor))
                for names, factor in number.terms
            )
            self._computed[number] = functools.reduce(self.entry.add, products)
        return self._computed[number]

    def _variable(self, name: str) -> Value:
        if name not in self._computed:
            if isinstance(name, Quotient):
                entry, operands = self.entry, (self.value(name.dividend), self.value(name.divisor))
                rounded_up = entry.ashr(entry.srem(*operands), index(63))  # -1 or 0
                self._computed[name] = entry.add(entry.sdiv(*operands), rounded_up)
            else:
                assert self.load_parameter is not None
                self._computed[name] = self.load_parameter(int(name))
        return self._computed[name]

    def add(self, *terms: Index) -> Index:
        known = sum(term for term in terms if not _is_value(term))
        unknown = list(filter(_is_value, terms))
        if not unknown:
            return known
        return functools.reduce(self.ir.add, [*unknown, self.value(known)] if known else unknown)

    def times(self, a: Index, b: Index) -> Index:
        if not _is_value(a):
            a, b = b, a
        if not _is_value(a):
            return a * b
        if isinstance(b, int) and b in (0, 1):
            return a if b else 0
        return self.ir.mul(a, self.value(b))

    def product(self, factors: Iterable[Index]) -> Index:
        return functools.reduce(self.times, factors, 1)

    def dot(self, indices: Iterable[Index], strides: Iterable[int]) -> Index:
        return self.add(*(self.times(i, step) for i, step in zip(indices, strides, strict=True)))

    def minus(self, a: Index, b: Index) -> Index:
        return self.add(a, self.times(b, -1))

    def least(self, a: Index, b: Index) -> Index:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return self.call("llvm.smin.i64", I64, self.value(a), self.value(b))

    def compare(self, operator: str, a: Index, b: Index) -> Value:
        return self.ir.icmp_signed(operator, self.value(a), self.value(b))

    def at(self, pointer: Value, element: Type, offset: Index) -> Value:
        if isinstance(offset, int) and offset == 0:
            return pointer
        return self.ir.gep(pointer, [self.value(offset)], source_etype=element)

    # Control flow.

    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
        if are_ints(start, stop, step) and start + step >= stop:
            yield from range(start, stop, step)
            return
        before = self.ir.block
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.ir.cbranch(self.compare("<", start, stop), body, after)
        self.ir.position_at_end(body)
        counter = self.ir.phi(I64)
        counter.add_incoming(self.value(start), before)
        yield counter
        following = self.add(counter, step)
        counter.add_incoming(following, self.ir.block)
        self.ir.cbranch(self.compare("<", following, stop), body, after)
        self.ir.position_at_end(after)

    def when_less(self, a: Index, b: Index) -> Iterator[None]:
        """Emits its body under a branch, or decides now if both are known."""
        if not are_ints(a, b):
            with self.ir.if_then(self.compare("<", a, b)):
                yield
        elif a < b:
            yield

    def nest(self, ranges: Sequence[tuple[Index, Index]]) -> Iterator[list[Index]]:
        if not ranges:
            yield []
            return
        for outer in self.loop(*ranges[0]):
            for inner in self.nest(ranges[1:]):
                yield [outer, *inner]

    def chunks(
        self, start: Index, stop: Index, step: Index, size: Index, *, peel: bool = True
    ) -> Iterator[tuple[Index, Index]]:
        """Cover part of a dimension in steps; yields each start and length.

        `start` is a multiple of `step`, and so is `stop` unless it is `size`. The body is emitted
        once for whole steps, and once more for the remainder, whose length is an int if `size` is.
        Without `peel`, a remainder whose length is not known shares the body of the whole steps.
        """
        if not are_ints(step, size):
            yield from self._run_time_chunks(start, stop, step, peel)
            return
        whole, rest = size - size % step, size % step
        if whole:
            for position in self.loop(start, self.least(stop, whole) if rest else stop, step):
                yield position, step
        if rest:
            with self.ir.if_then(self.compare("==", stop, size)):
                yield whole, rest

    def _run_time_chunks(
        self, start: Index, stop: Index, step: Index, peel: bool
    ) -> Iterator[tuple[Index, Index]]:
        if step == 1 or not peel:
            for position in self.loop(start, stop, step):
                yield position, 1 if step == 1 else self.least(step, self.minus(stop, position))
            return
        rest = self.ir.urem(self.value(self.minus(stop, start)), self.value(step))
        whole = self.minus(stop, rest)
        for position in self.loop(start, whole, step):
            yield position, step
        with self.ir.if_then(self.compare("!=", rest, 0)):
            yield whole, rest

    # Vectors.

    def first_lanes(self, count: Index, width: int) -> Value:
        """A mask that is true in the first `count` lanes."""
        if isinstance(count, int):
            return lane_numbers(I1, tuple(int(lane < count) for lane in range(width)))
        bound = self.splat(self.lift(self.ir.trunc(self.value(count), I32)), width)
        return self.ir.icmp_signed("<", lane_numbers(I32, tuple(range(width))), bound)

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
            low = [n if not n & block else size + n - block for n in range(size)]
            high = [n + block if not n & block else size + n for n in range(size)]
            for top in (n for n in range(size) if not n & block):
                a, b = rows[top], rows[top + block]
                rows[top], rows[top + block] = self.shuffle(a, low, b), self.shuffle(a, high, b)
            block //= 2
        return rows


def suffix(vector_type: Type) -> str:
    """How an intrinsic's name spells a vector type."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"
