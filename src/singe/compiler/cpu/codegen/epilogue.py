"""The elementwise code that follows a contraction, run on finished sums that are still in cache."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.body import Body
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import Index, Value
from singe.compiler.cpu.kernels import ProductKernel
from singe.compiler.cpu.tasks import fitted_width
from singe.compiler.ir.stage import Opcode


class Epilogue:
    def __init__(self, kernel: ProductKernel, frame: KernelFunction) -> None:
        """Emits what is the same for the whole task."""
        self._kernel, self._body = kernel, Body(frame, kernel.instructions)
        self._body.compute(kernel.stores)
        self._product = [x.op for x in kernel.instructions].index(Opcode.PRODUCT)

    def row(
        self,
        position: Sequence[Index],
        sums: Value,
        first: Index,
        chunks: Iterable[tuple[Index, Index]],
        step: int,
    ) -> None:
        """`sums` points at the column `first`. Each chunk is a column and up to `step` more."""
        body, b, stores = self._body, self._body.b, self._kernel.stores
        element = elements.in_memory(self._kernel.dtype)
        with contextlib.ExitStack() as scopes:
            for axis, index in enumerate(position):
                scopes.enter_context(body.inside(axis, index))
            body.compute(stores)
            for start, count in chunks:
                width, place = fitted_width(count, step), b.at(sums, element, b.minus(start, first))
                with body.inside(len(position), start, count, width):
                    body.values[self._product] = b.load(place, element, count, width)
                    body.compute(stores)
                    for store in stores:
                        body.store(store)
