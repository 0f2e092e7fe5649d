"""Kernels as plain data. They hold no addresses, so equal ones are compiled once.

In a template from `parameters`, any size or stride may be a polynomial in place of an int.
"""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from singe.compiler.cpu.abi import ALIGNMENT
from singe.compiler.cpu.tasks import ceil_div, round_up, task_count
from singe.compiler.ir.lowered_ops import Attention, Scan
from singe.compiler.ir.stage import Buffer, Instruction, Opcode
from singe.compiler.ir.strided import Dim
from singe.core.dtypes import DType, float32
from singe.core.ops import MatrixOp, Op, Shape
from singe.graph.node import Origin

SCRATCH = -1
"""The operand number of the memory that each thread has to itself."""
POINTS = 16
"""Of a patch or a filter, after Winograd's transform."""
MATRIX_LANES = 4
"""Of a `MatrixKernel`'s vectors. Its rows are too short for wider ones."""


class Address(NamedTuple):
    """The attr of a kernel's LOAD, STORE and INDEX instructions. Strides are in elements."""

    operand: int | None
    strides: tuple[int, ...]
    offset: int = 0
    block_strides: tuple[int, ...] = ()
    """For partial results: added for each block, not each element, of a dimension."""


class LoopKernel(NamedTuple):
    """Loops over the kept dimensions; inside them, one loop over the reduced ones for each phase.

    Vectors run along the last dimension, whether it is kept or reduced.
    """

    sizes: Shape
    blocks: Shape
    reduced: tuple[bool, ...]
    instructions: tuple[Instruction, ...]
    phases: tuple[tuple[int, ...], ...]
    """The REDUCE and STORE instructions of each pass over the reduced dimensions."""
    finals: tuple[int, ...]
    """The STORE instructions that run once for each row."""
    width: int
    """Lanes in a vector, which may span several registers."""
    scratch: int


class Packing(enum.StrEnum):
    """How a block of the right operand gets into the shape that register tiles read."""

    NONE = enum.auto()
    COPY = enum.auto()
    TRANSPOSE = enum.auto()
    SHARED = enum.auto()  # a PackKernel has done it, for several products


class Tiling(NamedTuple):
    row_axis: int | None
    rows: int
    vectors: int
    lanes: int
    summed_blocks: Shape
    sums_in_blocks: int
    """1 if the sum takes several blocks, so that every row's total must wait in between, or 0."""
    packing: Packing
    dense: tuple[int, ...]
    """To transpose a block: 1 for each summed axis that is part of one contiguous run, or 0."""
    slab: int
    """How many rows of the left operand are packed at a time, or 0 if it is read in place."""
    prefetches: tuple[bool, bool, bool]
    """Whether to prefetch the left operand, the right one, and the epilogue's operands."""
    bfloat16: bool
    """Whether packing rounds both operands into pairs, along the last summed axis."""
    by_row: bool
    """Whether a packed slab keeps each row's terms together, and not each term's rows."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


class ProductKernel(NamedTuple):
    """A contraction of operands 0 and 1, with elementwise code that runs on each finished strip."""

    sizes: Shape
    blocks: Shape
    left: tuple[int, ...]
    right: tuple[int, ...]
    summed: tuple[Dim, ...]
    dtype: DType
    tiling: Tiling
    instructions: tuple[Instruction, ...]
    stores: tuple[int, ...]
    has_margins: bool
    """Whether the terms in which operand 0 is `MARGIN` are left out."""

    @property
    def block_rows(self) -> list[int]:
        """The row dimensions of a task's block, rounded up to whole tiles."""
        axis, rows = self.tiling.row_axis, self.tiling.rows
        return [round_up(n, rows) if k == axis else n for k, n in enumerate(self.blocks[:-1])]

    @property
    def block_columns(self) -> int:
        return round_up(self.blocks[-1], self.tiling.columns)

    def scratch_parts(self) -> tuple[int, int, int]:
        """The bytes of the packed right block, the packed left slab, and the sums."""
        tiling, (*outer, last) = self.tiling, self.tiling.summed_blocks
        depth = math.prod(outer) * (ceil_div(last, 2) if tiling.bfloat16 else last)
        rows = tiling.rows + tiling.sums_in_blocks * (math.prod(self.block_rows) - tiling.rows)
        right = depth * self.block_columns * (tiling.packing in (Packing.COPY, Packing.TRANSPOSE))
        left = depth * tiling.slab
        right, left, sums = (
            round_up(count * self.dtype.itemsize, ALIGNMENT)
            for count in (right, left, rows * self.block_columns)
        )
        return right, left, sums

    @property
    def scratch(self) -> int:
        return sum(self.scratch_parts())


def point_step(rows: int, columns: int) -> int:
    """From one point's matrix to the next: an odd number of cache lines, so that few compete."""
    return round_up(rows * columns, 32) + 16


class _OfPoints(ProductKernel):
    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The rows and columns of those that each point has in scratch memory."""
        raise NotImplementedError

    @property
    def scratch(self) -> int:
        """The matrices, and then a square of up to 3x3 results for a tile's columns."""
        count = POINTS * sum(point_step(*shape) for shape in self.matrices)
        return round_up(4 * (count + 9 * self.tiling.columns), ALIGNMENT)


class WinogradKernel(_OfPoints):
    """A 3x3 convolution. A tile's rows are patches, of which a slab is transformed at a time."""

    @property
    def filters_operand(self) -> int:
        """The last one, which a `FilterKernel` has written."""
        addresses = (x.attr for x in self.instructions if isinstance(x.attr, Address))
        return 1 + max(address.operand or 1 for address in addresses)

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The slab's inputs, and their products with one tile of filters."""
        slab, channels = self.tiling.slab, round_up(self.summed[-1].size, self.tiling.lanes)
        return [(slab, channels), (slab, self.tiling.columns)]


class WinogradGradientKernel(_OfPoints):
    """Its weight's gradient. A tile's rows are channels, and its terms are a slab of patches."""

    @property
    def matrices(self) -> list[tuple[int, int]]:
        """The slab's inputs and gradients, and the totals."""
        slab, channels = self.tiling.slab, round_up(self.blocks[-2], self.tiling.lanes)
        return [(slab, channels), (slab, self.block_columns), (channels, self.block_columns)]


class FilterKernel(NamedTuple):
    """Transforms the filters in operand 1, to [tile, point, channel, filter in the tile]."""

    sizes: Shape
    """The filters."""
    blocks: Shape
    channels: int
    at_a_time: int
    """How many channels are packed before they are transformed."""
    strides: tuple[int, ...]
    """Of the taps' rows and columns, and of the channels."""
    across: int
    dense: tuple[int, ...]
    width: int
    lanes: int

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """Tells the memory planner that operand 0 is written."""
        return (Instruction(Opcode.STORE, (), float32, Address(0, ())),)

    @property
    def scratch(self) -> int:
        return round_up(4 * 9 * self.at_a_time * self.width, ALIGNMENT)


class ScanKernel(NamedTuple):
    scan: Scan
    blocks: Shape

    @property
    def sizes(self) -> Shape:
        return self.scan.outer, self.scan.inner

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """Tells the memory planner that operand 0 is written."""
        return (Instruction(Opcode.STORE, (), self.scan.dtype, Address(0, ())),)

    @property
    def scratch(self) -> int:
        return round_up(2 * 8 * self.scan.length, ALIGNMENT) if self.scan.op is Op.ARGSORT else 0


class MatrixKernel(NamedTuple):
    """Works on small square matrices. Its operands are its inputs, then its results: all dense."""

    op: MatrixOp
    dtype: DType
    order: int
    sizes: Shape
    """The matrices, and the columns of a right-hand side or else 1."""
    blocks: Shape

    @property
    def inputs(self) -> int:
        return 1 + self.op.solves

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """Tells the memory planner which operands are read and written."""
        results = 1 if self.op is MatrixOp.COFACTORS else 2
        steps = enumerate([Opcode.LOAD] * self.inputs + [Opcode.STORE] * results)
        return tuple(Instruction(step, (), self.dtype, Address(n, ())) for n, step in steps)

    @property
    def total_work(self) -> int:
        """Roughly its multiply-adds."""
        return self.sizes[0] * self.order**2 * (self.order + self.sizes[1])

    @property
    def row_length(self) -> int:
        """In scratch memory: a row of the matrix, and then one of the columns or of an inverse."""
        widths = self.order, max(self.order, self.blocks[1])
        return sum(round_up(n, MATRIX_LANES) for n in widths)

    @property
    def scratch(self) -> int:
        return round_up(8 * self.order * self.row_length, ALIGNMENT)


class PackKernel(NamedTuple):
    """Copies the matrix that is operand 1 to operand 0, as [tile, term, column in the tile]."""

    sizes: Shape
    """The columns."""
    blocks: Shape
    depth: int
    along: int
    """The stride from term to term."""
    across: int
    width: int
    lanes: int
    dtype: DType
    bfloat16: bool

    @property
    def packed_depth(self) -> int:
        return ceil_div(self.depth, 2) if self.bfloat16 else self.depth

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """Tells the memory planner that operand 0 is written."""
        return (Instruction(Opcode.STORE, (), self.dtype, Address(0, ())),)

    @property
    def scratch(self) -> int:
        return 0


class AttentionTiling(NamedTuple):
    rows: int
    lanes: int
    queries: int
    """In a task of the forward pass, or in the gradient's queue."""
    keys: int
    """In a block: whole tiles, as rows and as columns."""
    bfloat16: bool

    @property
    def columns(self) -> int:
        return 2 * self.lanes


class AttentionKernel(NamedTuple):
    attention: Attention
    dtype: DType
    tiling: AttentionTiling
    matrices: tuple[Address, ...]
    results: tuple[Address, ...]
    code: tuple[Instruction, ...]
    terms: tuple[int, ...]
    """For each of the attention's terms, the instruction whose argument it is."""

    @property
    def sizes(self) -> Shape:
        return *self.attention.batch, self.attention.queries, self.attention.parts or 1

    @property
    def blocks(self) -> Shape:
        queries = self.attention.queries if self.attention.parts else self.tiling.queries
        return *[1] * len(self.attention.batch), queries, 1

    @property
    def instructions(self) -> tuple[Instruction, ...]:
        """With the matrices, for the memory planner."""
        loads = (Instruction(Opcode.LOAD, (), self.dtype, x) for x in self.matrices)
        stores = (Instruction(Opcode.STORE, (), self.dtype, x) for x in self.results)
        return *self.code, *loads, *stores

    def scratch_parts(self) -> dict[str, tuple[int, int, int]]:
        """The rows, the columns and the row stride of each matrix in scratch memory."""
        (rows, lanes, queries, keys, bfloat16), attention = self.tiling, self.attention
        width, out = ((n, round_up(n, self.tiling.columns)) for n in attention[3:5])
        line, longest = ALIGNMENT // self.dtype.itemsize, max(keys, width[1], out[1])
        # An odd number of lines, so that a column of scores doesn't fall into a few cache sets.
        scores = keys, (ceil_div(keys, line) | 1) * line
        shapes = {"queries": (queries, *width), "keys^T": (keys, *width), "factors": (2, 8, 8)}
        shapes["rounded left"] = (
            max(rows, queries * bool(attention.parts)) * bfloat16,
            longest,
            longest,
        )
        if attention.parts:
            shapes |= dict.fromkeys(("keys", "key gradients"), (keys, *width))
            shapes |= dict.fromkeys(("values^T", "value gradients"), (keys, *out))
            shapes |= dict.fromkeys(("weights", "scores"), (queries, *scores))
            shapes["rounded right"] = shapes["rounded left"]
            return shapes | {"gradients": (queries, *out)}
        shapes |= {"values": (keys, *out), "outputs": (queries, *out), "scores": (rows, *scores)}
        return shapes | {"totals": (queries, lanes, lanes), "peaks": (1, queries, queries + 8)}

    def scratch_sizes(self) -> list[int]:
        sizes = (rows * stride for rows, _, stride in self.scratch_parts().values())
        return [round_up(size * self.dtype.itemsize, ALIGNMENT) for size in sizes]

    @property
    def scratch(self) -> int:
        return sum(self.scratch_sizes())


Kernel = (
    LoopKernel
    | ProductKernel
    | ScanKernel
    | MatrixKernel
    | PackKernel
    | FilterKernel
    | AttentionKernel
)


class Operand(NamedTuple):
    buffer: Buffer
    offset: int
    """In elements."""


class KernelCall(NamedTuple):
    kernel: Kernel
    operands: tuple[Operand, ...]
    origins: tuple[Origin, ...] = ()

    @property
    def tasks(self) -> int:
        return task_count(self.kernel.sizes, self.kernel.blocks)

    def buffers(self, step: Opcode) -> dict[Buffer, set[tuple[int, Address]]]:
        """What the kernel's LOADs or STOREs touch: each buffer's offsets and addresses."""
        found: dict[Buffer, set[tuple[int, Address]]] = {}
        for instruction in self.kernel.instructions:
            if instruction.op is step and instruction.attr.operand != SCRATCH:
                buffer, offset = self.operands[instruction.attr.operand]
                strides = (
                    () if step is Opcode.LOAD and instruction.args else instruction.attr.strides
                )
                found.setdefault(buffer, set()).add((offset, Address(None, strides)))
        return found
