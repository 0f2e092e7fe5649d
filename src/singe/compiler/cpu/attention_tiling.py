"""Choosing attention's register tile, blocks and tasks, from its shape and the CPU."""

from __future__ import annotations

import math

from singe.compiler.cpu.kernels import AttentionTiling
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div, round_up
from singe.compiler.ir.lowered_ops import Attention
from singe.core.dtypes import DType
from singe.core.ops import Rounding
from singe.graph.sizes import is_static, typical

_KEYS = 192
_MOST_KEYS = 288
_FORWARD_QUERIES = 384  # each task packs all the keys again
_QUEUED_QUERIES = 48
_TASKS = 16
_ROUNDED_WIDTH = 16  # a narrower head uses each weight too little to repay its rounding
_FEWEST_QUERIES = 48


def plan(attention: Attention, dtype: DType, target: Target) -> AttentionTiling:
    lanes, rows = target.lanes * 4 // dtype.itemsize, 6 if target.registers <= 16 else 8
    keys, queries = _KEYS, _QUEUED_QUERIES if attention.parts else _FORWARD_QUERIES // 2
    if is_static(attention.keys):
        blocks = round_up(ceil_div(attention.keys, _MOST_KEYS), attention.parts or 1)
        keys = round_up(ceil_div(attention.keys, blocks), math.lcm(rows, 2 * lanes))
    if not attention.parts and is_static(attention.queries):
        wanted = ceil_div(_TASKS, typical(math.prod(attention.batch)))
        tasks = min(wanted, attention.queries // _FEWEST_QUERIES)
        tasks = max(tasks, ceil_div(attention.queries, _FORWARD_QUERIES))
        queries = round_up(ceil_div(attention.queries, tasks), rows)
    is_faster = target.is_fast_at_bfloat16 and min(attention.width, attention.out) >= _ROUNDED_WIDTH
    bfloat16 = attention.rounding is Rounding.ALWAYS or (bool(attention.rounding) and is_faster)
    return AttentionTiling(rows, lanes, queries, keys, bfloat16)
