"""Running compiled graphs on PyTorch's own memory, as one node of its autograd."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from singe.core.backend import Array
from singe.core.errors import ArgumentError
from singe.graph import tracing
from singe.graph.node import gc_paused
from singe.graph.sizes import Point
from singe.interop.pytorch.compile.partition import partitioned
from singe.interop.pytorch.compile.tracing import Alias, Computed, Names, traced
from singe.interop.pytorch.values import shared_array, shared_tensor
from singe.tensor.random.stream import RandomState
from singe.transforms.jit.program import NO_DRAWS, PROGRAMS_KEPT


def compile_graph(graph: Any, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    """Dynamo has guarded all but the dynamic sizes, and any floats that it passes as tensors."""
    if settings:
        raise ArgumentError(f'torch.compile: the backend "singe" takes no {" or ".join(settings)}.')
    placeholders = graph.graph.find_nodes(op="placeholder")
    names = _free_sizes([node.meta.get("example_value") for node in placeholders])
    sources = {name: source for source, name in names.items()}
    floats = [place for place, node in enumerate(placeholders) if _is_float(node)]
    for place in floats:
        for user in list(placeholders[place].users):
            user.replace_all_uses_with(placeholders[place])
            graph.graph.erase_node(user)
    programs: list[_Compiled] = []

    def run(*args: Any) -> list[Any]:
        point = {
            name: args[place] if axis is None else args[place].shape[axis]
            for name, (place, axis) in sources.items()
        }
        compiled = next((x for x in programs if x.serves(args, point)), None)
        if compiled is None:
            compiled = _compiled(graph, args, names, point, floats)
            programs[:] = [compiled, *programs][:PROGRAMS_KEPT]
        if compiled.changes_shared_memory(args):  # which only PyTorch's own ops can follow
            return list(graph(*(x.item() if n in floats else x for n, x in enumerate(args))))
        return compiled(args, point)

    return run


def _is_float(placeholder: Any) -> bool:
    """Dynamo passes a float that has changed as a tensor, and only reads its value."""
    example = placeholder.meta.get("example_value")
    is_scalar = torch.is_tensor(example) and example.dtype is torch.float64 and not example.ndim
    is_read = bool(placeholder.users) and all(user.target == "item" for user in placeholder.users)
    return is_scalar and is_read and not example.requires_grad


def _free_sizes(examples: Sequence[Any]) -> Names:
    found: dict[Any, str] = {}
    names: dict[tuple[int, int | None], str] = {}
    for place, x in enumerate(examples):
        for axis, size in enumerate(x.shape if torch.is_tensor(x) else ()):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                names[place, axis] = found.setdefault(size.node.expr, f"size{len(found)}")
    for place, x in enumerate(examples):
        if isinstance(x, torch.SymInt):
            names[place, None] = found.setdefault(x.node.expr, f"size{len(found)}")
    return names


def _compiled(
    graph: Any, args: Sequence[Any], names: Names, point: Point, floats: Sequence[int]
) -> _Compiled:
    """The most general program that can be traced. The last attempt gives the real error."""
    are_free = [True, False] if point and min(point.values()) > 0 else [False]
    *attempts, last = itertools.product(are_free, [[], floats] if floats else [[]])
    with gc_paused():
        for is_free, fixed in attempts:
            with contextlib.suppress(Exception):
                return _Compiled(graph, args, names, point, is_free, fixed)
        return _Compiled(graph, args, names, point, *last)


class _Compiled:
    def __init__(
        self,
        graph: Any,
        args: Sequence[Any],
        names: Names,
        point: Point,
        is_free: bool,
        fixed: Sequence[int],
    ) -> None:
        """The floats at the `fixed` places are constants, and any others stay tensors."""
        self._autocast = tracing.thread.autocast
        self._numbers = {place: args[place].item() for place in fixed}
        given = [self._numbers.get(place, x) for place, x in enumerate(args)]
        trace, inputs, outputs, self._results, self._mutations, self._ends_with_grad = traced(
            graph, given, names if is_free else {}, point if is_free else {}
        )
        self.programs = partitioned(trace, list(inputs.values()), outputs)
        if trace.assumptions:
            trace.assumptions.is_open = False
        self._only_at, self._places = None if is_free else point, list(inputs)
        self.tracked = [y.tracked for y in outputs]
        self.mutated = [self._places.index(place) for place in self._mutations]
        self.has_drawn = trace.has_drawn

    def serves(self, args: Sequence[Any], point: Point) -> bool:
        if tracing.thread.autocast is not self._autocast:
            return False
        if any(args[place].item() != number for place, number in self._numbers.items()):
            return False
        if self._only_at is not None:
            return bool(point == self._only_at)
        return min(point.values()) > 0 and self.programs.forward.broken_guard(point) is None

    def changes_shared_memory(self, args: Sequence[Any]) -> bool:
        places = self._places if self.mutated else ()
        storages = [args[place].untyped_storage().data_ptr() for place in places]
        return any(storages.count(storages[position]) > 1 for position in self.mutated)

    def __call__(self, args: Sequence[Any], point: Point) -> list[Any]:
        tensors = [args[place] for place in self._places]
        outputs = _Node.apply(self, point if self._only_at is None else None, *tensors)

        def result(described: Any) -> Any:
            if type(described) is Computed:
                y = outputs[described.position]
                return y if described.order is None else y.permute(described.order)
            if type(described) is Alias:
                base, meta = described.base, described.meta
                x = args[base] if isinstance(base, int) else result(base)
                start = x.storage_offset() + meta.storage_offset()
                x = x if described.is_tracked else x.detach()
                return x.as_strided(meta.shape, meta.stride(), start)
            return described(point) if callable(described) else described

        for place, new in self._mutations.items():
            # A leaf that requires grad can only have been changed under no_grad.
            with torch.set_grad_enabled(not (args[place].is_leaf and args[place].requires_grad)):
                args[place].copy_(result(new))
        results = list(map(result, self._results))
        torch._C._set_grad_enabled(self._ends_with_grad)
        return results


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, compiled: _Compiled, point: Point | None, *tensors: Any) -> Any:
        forward, _, reads, _ = compiled.programs
        # From PyTorch's generator, so that torch.manual_seed repeats a run.
        state = RandomState(int(torch.randint(2**62, ())), 0) if compiled.has_drawn else NO_DRAWS
        arrays = list(map(shared_array, tensors))
        results, count = forward.run(list(arrays), (), state, point), len(compiled.tracked)
        outputs = _unshared(results[:count], [*arrays, *results[count:]])
        saved = [tensors[n].clone() if n in compiled.mutated else tensors[n] for n in reads]
        context.save_for_backward(*saved, *map(shared_tensor, results[count:]))
        context.call, context.count = (compiled, point, state), len(tensors)
        pairs = zip(outputs, compiled.tracked, strict=True)
        context.mark_non_differentiable(*(y for y, is_tracked in pairs if not is_tracked))
        return tuple(outputs)

    @staticmethod
    @torch.autograd.function.once_differentiable  # type: ignore[untyped-decorator]
    def backward(context: Any, *grads: Any) -> tuple[Any, ...]:
        compiled, point, state = context.call
        _, backward, _, reached = compiled.programs
        upstream = (g for g, is_tracked in zip(grads, compiled.tracked, strict=True) if is_tracked)
        arrays = list(map(shared_array, (*context.saved_tensors, *upstream)))
        results = _unshared(backward.run(list(arrays), (), state, point), arrays)
        found = dict(zip(reached, results, strict=True))
        return None, None, *map(found.get, range(context.count))


def _unshared(arrays: Sequence[Array], others: Sequence[Array]) -> list[Any]:
    """PyTorch may write to a result, which therefore must have its memory to itself."""
    seen, tensors = set(map(id, others)), []
    for array in arrays:
        is_own = id(array) not in seen and array.flags.writeable
        tensors.append(shared_tensor(array if is_own else array.copy()))
        seen.add(id(array))
    return tensors
