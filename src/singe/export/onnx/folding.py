"""Computing now what doesn't depend on the inputs, where that doesn't make the file larger."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

from singe.core.backend import Array
from singe.core.ops import Op
from singe.export.onnx.simplifying import evaluate
from singe.export.onnx.sizes import is_static, product
from singe.export.onnx.terms import Leaf, Stored, Term, ordered, rebuilt

_SMALL_BYTES = 2**16


def folded(outputs: Sequence[Term]) -> list[Term]:
    terms = ordered(outputs)
    computable: set[Term] = set()
    for term in terms:
        if _is_plain(term) and computable.issuperset(term.inputs):
            computable.add(term)
    used = [*outputs, *(x for term in terms if term not in computable for x in term.inputs)]
    sources = {
        term: [x for x in ordered([term]) if x.op is Leaf.STORED]
        for term in dict.fromkeys(used)
        if term in computable
    }
    readers = collections.Counter(x for stored in sources.values() for x in stored)

    def fold(term: Term, inputs: list[Term]) -> Term:
        if term in sources and term.op not in (Leaf.STORED, Op.FULL):
            paths = [x.attrs.path for x in sources[term] if x.attrs.path]
            is_shared = any(readers[x] > 1 and x.attrs.path for x in sources[term])
            freed = sum(_bytes(x) for x in sources[term] if readers[x] == 1)
            if not is_shared and _bytes(term) <= (freed if paths else freed + _SMALL_BYTES):
                stored = Stored(_values(term), f"{paths[0]}.{_suffix(term)}" if paths else "")
                return Term(Leaf.STORED, (), term.shape, term.dtype, stored, term.site)
        return Term(term.op, inputs, term.shape, term.dtype, term.attrs, term.site)

    return rebuilt(outputs, fold)


def _is_plain(term: Term) -> bool:
    """Whether the reference backend can compute it."""
    if term.op in (Op.CONV, Op.CONV_INPUT_GRAD) and len(term.inputs) > 2:
        return False
    numbers = (*term.attrs[0], *term.attrs[1]) if term.op in (Op.SLICE, Op.PLACE) else [term.attrs]
    return (isinstance(term.op, Op) or term.op is Leaf.STORED) and is_static(*term.shape, *numbers)


def _bytes(term: Term) -> Any:
    return product(term.shape) * term.dtype.itemsize


def _suffix(term: Term) -> str:
    is_transposed = term.op is Op.PERMUTE and term.attrs == (1, 0)
    return "T" if is_transposed and term.inputs[0].op is Leaf.STORED else term.op


def _values(root: Term) -> Array:
    values: dict[Term, Array] = {}
    for term in ordered([root]):
        if term.op is Leaf.STORED:
            values[term] = term.attrs.array
        else:
            values[term] = evaluate(term, [values[x] for x in term.inputs])
    return values[root]
