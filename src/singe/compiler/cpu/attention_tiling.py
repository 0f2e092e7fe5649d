"""Choosing attention's register tile, blocks and tasks, from its shape and the CPU."""

from __future__ import annotations

import math

from singe.compiler.cpu.kernels import AttentionTiling
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div, round_up
from singe.compiler.ir.lowered_ops import Attention
from singe.core.dtypes import DType
from singe.graph.sizes import is_static, typical

_FORWARD_KEYS = 384
_BACKWARD_KEYS = 192
_FORWARD_QUERIES = 384  # each task packs all the keys again
_QUEUED_QUERIES = 48
_TASKS = 16
_FEWEST_QUERIES = 48


def plan(attention: Attention, dtype: DType, target: Target) -> AttentionTiling:
    lanes, rows = target.lanes * 4 // dtype.itemsize, 6 if target.registers <= 16 else 8
    keys = _BACKWARD_KEYS if attention.parts else _FORWARD_KEYS
    if is_static(attention.keys):
        keys = min(keys, round_up(attention.keys, math.lcm(rows, 2 * lanes)))
    queries = _QUEUED_QUERIES
    if not attention.parts:
        queries = _FORWARD_QUERIES // 2
    if not attention.parts and is_static(attention.queries):
        wanted = ceil_div(_TASKS, typical(math.prod(attention.batch)))
        tasks = min(wanted, attention.queries // _FEWEST_QUERIES)
        tasks = max(tasks, ceil_div(attention.queries, _FORWARD_QUERIES))
        queries = round_up(ceil_div(attention.queries, tasks), rows)
    return AttentionTiling(rows, lanes, queries, keys)
