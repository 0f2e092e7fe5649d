"""A small layer over llvmlite for functions, index arithmetic and loops.

Loops are generators that yield once, so `for i in b.loop(0, n):` emits a loop around its body.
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


def are_ints(*numbers: Index) -> bool:
    """Whether all are known when the kernel is compiled."""
    return all(isinstance(number, int) for number in numbers)


def _is_value(number: Index) -> bool:
    return not isinstance(number, int | Polynomial)


def index(value: Index) -> Value:
    return ir.Constant(I64, value) if isinstance(value, int) else value


class Variable:
    """A mutable value. LLVM turns it into registers."""

    def __init__(self, builder: ScalarBuilder, initial: Value) -> None:
        self._ir = builder.ir
        self._slot = builder.entry.alloca(initial.type)
        self.set(initial)

    def get(self) -> Value:
        return self._ir.load(self._slot)

    def set(self, value: Value) -> None:
        self._ir.store(value, self._slot)


class ScalarBuilder:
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
        """Call an intrinsic."""
        module = self.function.module
        if name not in module.globals:
            ir.Function(module, ir.FunctionType(result, [arg.type for arg in args]), name)
        return self.ir.call(module.globals[name], args)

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
                self._computed[name] = self.load_parameter(int(name[1:]))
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
