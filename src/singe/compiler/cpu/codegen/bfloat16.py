"""Pairs of bfloat16, which CPUs multiply and add to a float32 in one instruction.

A pair holds two neighbouring terms of a sum, the first in its low half. It is moved around as a
float32, so packed operands have the same layout with pairs as without. On a CPU without the
instructions, only they are emulated.
"""

from __future__ import annotations

import itertools

from llvmlite import ir

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import Builder, like, vector, width_of
from singe.compiler.cpu.codegen.scalars import F32, I16, I32, Index, Value
from singe.core import dtypes


class _BFloat(ir.Type):  # type: ignore[misc]
    """llvmlite has no class for it."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT = _BFloat()


def pair_count(b: Builder, terms: Index) -> Index:
    """How many pairs hold these terms. An odd one is paired with zero."""
    if isinstance(terms, ir.Value):
        return b.ir.lshr(b.add(terms, 1), b.value(1))
    return (terms + 1) // 2


def of_neighbours(b: Builder, terms: Value) -> Value:
    """Half as many pairs as there are lanes."""
    return b.ir.bitcast(_rounded(b, terms), vector(F32, width_of(terms) // 2))


def of_vectors(b: Builder, first: Value, second: Value) -> Value:
    width = width_of(first)
    halves = _rounded(b, b.shuffle(first, range(2 * width), second))
    order = itertools.chain(*zip(range(width), range(width, 2 * width), strict=True))
    return b.ir.bitcast(b.shuffle(halves, order), first.type)


def multiply_add(b: Builder, left: Value, right: Value, total: Value) -> Value:
    width = width_of(total)
    if _is_native(b, width):
        name = (
            "x86.avx512bf16.dpbf16ps.512" if b.target.is_x86 else "aarch64.neon.bfdot.v4f32.v8bf16"
        )
        operands = (b.ir.bitcast(x, vector(_BFLOAT, 2 * width)) for x in (left, right))
        return b.call(f"llvm.{name}", total.type, total, *operands)
    words = [b.reinterpret(x, I32) for x in (left, right)]
    seconds = [b.reinterpret(b.ir.and_(x, like(x, -(2**16))), F32) for x in words]
    firsts = [b.reinterpret(b.ir.shl(x, like(x, 16)), F32) for x in words]
    return b.fma(firsts[0], firsts[1], b.fma(seconds[0], seconds[1], total))  # in x86's order


def _rounded(b: Builder, terms: Value) -> Value:
    """To the nearest bfloat16, and to the even one in a tie, as 16-bit integers."""
    width = width_of(terms)
    if not _is_native(b, width // 2):
        return elements.pack(b, terms, dtypes.bfloat16)
    kind = vector(_BFLOAT, width)
    if b.target.is_x86:
        low, high = (b.shuffle(terms, range(n, n + width // 2)) for n in (0, width // 2))
        halves = b.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, high, low)
    else:
        halves = b.ir.fptrunc(terms, kind)
    return b.ir.bitcast(halves, vector(I16, width))


def _is_native(b: Builder, lanes: int) -> bool:
    return b.target.has_bfloat16 and lanes == (16 if b.target.is_x86 else 4)
