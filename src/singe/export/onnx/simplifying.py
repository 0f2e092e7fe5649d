"""Rules that remove work from the graph. Each is exact, for NaN and infinity too."""

from __future__ import annotations

import numpy as np

from singe.backends.numpy import NumpyBackend
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.ops import ELEMENTWISE, Op, StridedSlice
from singe.export.onnx.sizes import is_static, product
from singe.export.onnx.terms import (
    Builder,
    Fused,
    Leaf,
    Rule,
    Term,
    broadcast_shape,
    changes_nothing,
    resized,
)

_REFERENCE = NumpyBackend()


def evaluate(term: Term, operands: list[Array]) -> Array:
    """The values of a primitive with plain sizes."""
    shape = tuple(size for size in term.shape if isinstance(size, int))
    attrs = StridedSlice(*term.attrs) if term.op in (Op.SLICE, Op.PLACE) else term.attrs
    return _REFERENCE.run(Op(term.op), operands, shape, term.dtype, attrs)


def is_number(term: Term) -> bool:
    return term.op is Op.FULL and is_static(term.attrs)


def drop_empty(build: Builder, term: Term) -> Term | None:
    """What has no elements needs no operands, and adds nothing to a sum or a concatenation."""
    if 0 in term.shape:
        is_made = term.op is Op.BROADCAST and is_number(term.inputs[0])
        return None if is_made or term.op is Leaf.INPUT else _filled(build, term, 0)
    kept = [x for x in term.inputs if 0 not in x.shape]
    if len(kept) == len(term.inputs):
        return None
    if term.op is Op.CONCAT:
        return build.like(term, term.op, kept, term.attrs)
    if term.op in (Op.SCATTER, Op.SCATTER_ADD):
        return term.inputs[0]
    return _filled(build, term, int(term.op is Op.PROD))


def _filled(build: Builder, term: Term, number: object) -> Term:
    if type(number) is int and not term.dtype.is_int:  # so that equal numbers are one term
        number = float(number) if term.dtype.is_float else bool(number)
    return build.broadcast(build.full(number, (), term.dtype), term.shape)


def drop_identity(build: Builder, term: Term) -> Term | None:
    """A movement or cast that changes nothing, x * 1 and x / 1 are x."""
    match term:
        case Term(Op.CAST, [x]) if x.dtype is term.dtype:
            return x
        case Term(Op.MULTIPLY | Op.DIVIDE, [x, Term(Op.FULL, _, 1)]):
            return x
        case Term(Op.MULTIPLY, [Term(Op.FULL, _, 1), x]):
            return x
        case Term(Op.XOR, [Term(Op.XOR, [x, Term(Op.FULL, _, True)]), Term(Op.FULL, _, True)]):
            return x
    return term.inputs[0] if changes_nothing(term) else None


def fold_numbers(build: Builder, term: Term) -> Term | None:
    """A filled tensor is a broadcast number, and an op on numbers is a number."""
    if term.op is Op.FULL and term.shape:
        return _filled(build, term, term.attrs)
    if term.op in ELEMENTWISE and all(map(is_number, term.inputs)):
        values = evaluate(term, [evaluate(x, []) for x in term.inputs])
        return build.full(np.asarray(values).item(), (), term.dtype)
    match term:
        case Term(
            Op.RESHAPE | Op.PERMUTE | Op.SLICE,
            [Term(Op.FULL) as number] | [Term(Op.BROADCAST, [Term(Op.FULL) as number])],
        ):
            return build.broadcast(number, term.shape)
    return None


def expand_ramp(build: Builder, term: Term) -> Term | None:
    """A ramp is first + position * step along each of its axes."""
    if term.op is not Leaf.RAMP:
        return None
    first, steps = term.attrs
    total = build.term(Leaf.STORED, (), first.array.shape, term.dtype, first)
    for axis, step in steps:
        line = resized((1,) * len(term.shape), axis, term.shape[axis])
        counts = build.cast(build.term(Op.IOTA, (), line, dtypes.int64), term.dtype)
        factor = build.term(Leaf.STORED, (), step.array.shape, term.dtype, step)
        rise = _elementwise(build, Op.MULTIPLY, counts, factor)
        total = _elementwise(build, Op.ADD, total, rise)
    return build.broadcast(total, term.shape)


def _elementwise(build: Builder, op: Op, a: Term, b: Term) -> Term:
    return build.term(op, (a, b), broadcast_shape(a.shape, b.shape), a.dtype)


def merge_movements(build: Builder, term: Term) -> Term | None:
    """Two reshapes, broadcasts or permutes in a row are one."""
    match term:
        case Term(Op.RESHAPE | Op.BROADCAST, [Term(op, [x])]) if op is term.op:
            return build.like(term, op, (x,))
        case Term(Op.PERMUTE, [Term(Op.PERMUTE, [x], first)], second):
            return build.like(term, Op.PERMUTE, (x,), tuple(first[axis] for axis in second))
    return None


def permute_as_reshape(build: Builder, term: Term) -> Term | None:
    """A permute that moves only axes of size 1 moves no element."""
    if term.op is Op.PERMUTE:
        moved = [axis for axis, size in zip(term.attrs, term.shape, strict=True) if size != 1]
        if moved == sorted(moved):
            return build.reshape(term.inputs[0], term.shape)
    return None


def compute_before_broadcast(build: Builder, term: Term) -> Term | None:
    """Elementwise ops broadcast for themselves, so at most their result needs expanding."""
    if term.op in ELEMENTWISE and any(x.op is Op.BROADCAST for x in term.inputs):
        operands = [x.inputs[0] if x.op is Op.BROADCAST else x for x in term.inputs]
        shape = broadcast_shape(*(x.shape for x in operands))
        small = build.term(term.op, operands, shape, term.dtype, term.attrs)
        return build.broadcast(small, term.shape)
    return None


def cast_before_reshape(build: Builder, term: Term) -> Term | None:
    """cast(reshape(x)) is reshape(cast(x)), which brings reshapes together."""
    match term:
        case Term(Op.CAST, [Term(Op.RESHAPE, [x])]):
            return build.reshape(build.cast(x, term.dtype), term.shape)
    return None


def multiply_without_flattening(build: Builder, term: Term) -> Term | None:
    """Rows that are flattened for a product and restored after it can stay as they were."""
    match term:
        case Term(Op.RESHAPE, [Term(Op.MATMUL, [Term(Op.RESHAPE) as rows, matrix]) as flat]):
            if len(flat.shape) == 2 < len(term.shape) and term.shape[-1] == flat.shape[-1]:
                whole = build.reshape(rows, (*term.shape[:-1], rows.shape[-1]))
                return build.like(term, Op.MATMUL, (whole, matrix))
    return None


def take_whole_slices(build: Builder, term: Term) -> Term | None:
    """A gather whose index varies along its own axis alone takes slices, in the index's shape."""
    match term:
        case Term(Op.GATHER, [x, index], axis) if product(index.shape) == index.shape[axis]:
            line = build.reshape(index, (index.shape[axis],))
            return build.like(term, Fused.TAKE, (x, line), axis)
        case Term(Op.RESHAPE, [Term(Fused.TAKE, [x, Term(Op.RESHAPE, [index])], axis)]):
            if term.shape == (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]):
                return build.like(term, Fused.TAKE, (x, index), axis)
    return None


SIMPLIFICATIONS: list[Rule] = [
    drop_empty,
    drop_identity,
    fold_numbers,
    expand_ramp,
    merge_movements,
    permute_as_reshape,
    compute_before_broadcast,
    cast_before_reshape,
    multiply_without_flattening,
    take_whole_slices,
]
