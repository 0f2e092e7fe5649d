"""Runs PyTorch code with singe computing each operator.

A dispatch mode receives the operators, with PyTorch's autograd switched off so that large ones such
as attention arrive whole. An operator is looked up in the table, or reduced to ones that are there:
an in-place or `out=` form to its pure form and a write, and any other by PyTorch's decomposition.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from singe.core import dtypes
from singe.core.backend import Backend
from singe.core.errors import ShapeError
from singe.graph import tracing
from singe.graph.free_sizes import is_free, pinned
from singe.interop.pytorch import metadata, sizes, values, variants
from singe.interop.pytorch.aliases import DETACHED, Cell, View, ViewCell, with_history
from singe.interop.pytorch.buffer_updates import AffineForms
from singe.interop.pytorch.errors import UnsupportedError
from singe.interop.pytorch.metadata import as_lists, map_arguments
from singe.interop.pytorch.ops import table
from singe.interop.pytorch.ops.table import Entry, Role
from singe.interop.pytorch.proxy import Proxy, proxy_of, row_major, unwrapped
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement

Args = Sequence[Any]
Kwargs = Mapping[str, Any]
_PLACEMENT = ("device", "layout", "pin_memory", "memory_format", "non_blocking", "generator")


class _Current(threading.local):
    interception: Interception | None = None


current = _Current()


class Interception(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, backend: Backend, caller: str = "from_torch") -> None:
        super().__init__()
        self.backend, self._caller = backend, caller
        self.path = ""
        """Of the module that is running."""
        self.forms = AffineForms()
        self._unsupported: dict[str, dict[str, None]] = {}
        """The paths at which each was met."""
        self._foreign: dict[int, tuple[Any, Proxy]] = {}
        self._decomposing: list[Any] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import Dynamo, and add to the time of every op

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Unsupported ops give zeros, so that one error at the end can list them all."""
        outer = current.interception, tracing.thread.home
        current.interception, tracing.thread.home = self, self.backend
        try:
            with torch._C._AutoDispatchBelowAutograd(), torch.enable_grad(), self:
                yield
        except Exception:
            if not self._unsupported:
                raise
        finally:
            current.interception, tracing.thread.home = outer
        if self._unsupported:
            raise self._unsupported_error()
        if any(proxy.cell.writes for _, proxy in self._foreign.values()):
            raise UnsupportedError(
                "from_torch: the model changes a tensor in place that is neither its own result "
                "nor a buffer. Register that tensor with register_buffer."
            )

    def _unsupported_error(self) -> UnsupportedError:
        lines = [
            f"\n  {what}, in {', '.join(path or 'the model itself' for path in paths)}"
            for what, paths in self._unsupported.items()
        ]
        return UnsupportedError(f"{self._caller}: singe does not support:{''.join(lines)}")

    def adopted(self, value: Any) -> Any:
        """A proxy for a real tensor, such as a global or a plain attribute."""
        if not isinstance(value, torch.Tensor) or isinstance(value, Proxy):
            return value
        if id(value) not in self._foreign:
            if value.requires_grad:
                raise UnsupportedError(
                    "a tensor that requires grad but is not one of the model's parameters (a "
                    "lambda or a hook may refer to the original module)"
                )
            self._foreign[id(value)] = value, proxy_of(values.copy_from_torch(value))
        return self._foreign[id(value)][1]

    def __torch_dispatch__(self, op: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        return tracing.unwatched(lambda: self._reported(op, args, kwargs or {}), ())

    def _reported(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        try:
            with torch._C.DisableTorchFunctionSubclass():
                return self._run(op, args, kwargs)
        except UnsupportedError as error:
            if self._decomposing:  # report the op that the model called
                raise
            name, reason = str(op.overloadpacket), str(error)
            what = name if reason == name else f"{name} (it needs {reason})"
            self._unsupported.setdefault(what, {})[self.path] = None
            return self._zeros_for(op, args, kwargs)

    def _zeros_for(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        def zeros(meta: Any) -> Any:
            if not isinstance(meta, torch.Tensor):
                return meta
            try:
                zero = creation.zeros((), dtype=values.singe_dtype(meta.dtype))
            except UnsupportedError:
                zero = creation.zeros((), dtype=dtypes.float32)
            return Proxy(Cell(movement.broadcast_to(zero, tuple(meta.shape)), meta))

        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        results = metadata.guess(op, map_arguments(self.adopted, args), kwargs)
        return _like(results, map_arguments(zeros, results))

    def _run(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        if op.namespace == "profiler":  # which has nothing to do with tensors
            return op(*args, **kwargs)
        if op is torch.ops.aten.lift_fresh.default:  # the result of torch.tensor(...)
            return proxy_of(values.copy_from_torch(args[0]))
        args = [as_lists(map_arguments(self.adopted, x)) for x in args]
        kwargs = {name: as_lists(map_arguments(self.adopted, x)) for name, x in kwargs.items()}
        if kwargs.get("generator") is not None:
            raise UnsupportedError("a torch.Generator")
        if kwargs.get("layout") not in (None, torch.strided):
            raise UnsupportedError(f"the layout {kwargs['layout']}")
        if op is torch.ops.aten.as_strided.default and self._decomposing and _has_symbols(args, {}):
            # C++ code takes such proxies to be contiguous. `_decomposed` tries again.
            raise RuntimeError("as_strided needs plain sizes")
        if rewrite := table.rewrite_for(op):
            with self:
                result = rewrite(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if entry := table.entry_for(op):
            return self._computed(op, entry, args, kwargs)
        if op._schema.is_mutable and (pure := variants.pure_form(op)):
            return self._mutated(op, pure, args, kwargs)
        return self._decomposed(op, args, kwargs)

    def _computed(self, op: Any, entry: Entry, args: Args, kwargs: Kwargs) -> Any:
        inferred = entry.infers(op, args, kwargs) if entry.infers else None
        metas: Any = inferred.results if inferred else None
        given = map_arguments(unwrapped, args)
        options = {k: map_arguments(unwrapped, x) for k, x in kwargs.items() if k not in _PLACEMENT}
        if isinstance(metas, torch.Tensor) and variants.takes_dtype(op):
            options["dtype"] = values.singe_dtype(metas.dtype)
        if entry.role is Role.VIEW:
            assert inferred is not None
            return self._viewed(args[0], entry.function(*given, **options), inferred)
        function = entry.function
        if entry.role is Role.POINTWISE:
            function = functools.partial(function, values.singe_dtype(metas.dtype))
        results = function(*given, **options)
        if not isinstance(results, list | tuple):
            proxy = _wrapped(op, results, metas)
            if isinstance(proxy, Proxy):
                self.forms.follow(op._opname, function, given, options, proxy.cell.read())
            return proxy
        pairs = zip(results, [None] * len(results) if metas is None else metas, strict=True)
        return type(results)(_wrapped(op, y, meta) for y, meta in pairs)

    def _viewed(self, x: Proxy, views: View | list[View], inferred: metadata.Inferred) -> Any:
        base = x.cell if torch.is_grad_enabled() else ViewCell(x.cell, DETACHED, x.cell.meta)
        # Whether a reshape can be a view depends on the strides, and an axis of size 1 has any.
        sizes_of_one = [n for n in base.read().shape if is_free(n) and sizes.present(n) == 1]
        base.root.sizes_relied_on += sizes_of_one

        def proxy(view: View, meta: Any) -> Proxy:
            if inferred.is_view:
                return Proxy(ViewCell(base, view, meta))
            return Proxy(Cell(view.read(base.read()), meta))

        if isinstance(views, View):
            return proxy(views, inferred.results)
        return [proxy(*pair) for pair in zip(views, inferred.results, strict=True)]

    def _mutated(self, op: Any, pure: Any, args: Args, kwargs: Kwargs) -> Any:
        outs = variants.out_names(op)
        targets = [kwargs[name] for name in outs] or [args[0]]
        options = {name: x for name, x in kwargs.items() if name not in outs}
        if torch.Tag.inplace_view in op.tags:
            before = Proxy(args[0].cell)
            args[0].become(self._run(pure, [before, *args[1:]], options))
            return args[0]
        if outs and variants.takes_dtype(pure) and not variants.takes_dtype(op):
            options["dtype"] = targets[0].dtype
            if variants.takes_device(pure):
                options["device"] = targets[0].device
        results = self._run(pure, args, options)
        for target, new in zip(targets, results if len(outs) > 1 else [results], strict=True):
            _write(op, target, new, resizes=bool(outs))
        return tuple(targets) if len(outs) > 1 else targets[0]

    def _decomposed(self, op: Any, args: Args, kwargs: Kwargs) -> Any:
        function = variants.decomposition(op)
        if function is None or self._decomposing.count(op) > 2:  # the ops call each other
            raise UnsupportedError(str(op.overloadpacket))
        writes = _writes(args, kwargs)
        self._decomposing.append(op)
        try:
            with self:
                try:
                    return function(*args, **kwargs)
                except (RuntimeError, TypeError, AttributeError, AssertionError) as error:
                    if isinstance(error, UnsupportedError) or not _has_symbols(args, kwargs):
                        raise
                    if _writes(args, kwargs) != writes:  # a second try would repeat them
                        raise
                # Not all of PyTorch's code takes symbolic sizes.
                options = {name: as_lists(map_arguments(_static, x)) for name, x in kwargs.items()}
                return function(*as_lists(map_arguments(_static, args)), **options)
        finally:
            self._decomposing.pop()


def _like(model: Any, value: Any) -> Any:
    return list(value) if isinstance(model, list) else value


def _wrapped(op: Any, y: Any, meta: Any) -> Any:
    if not isinstance(y, Tensor):
        return sizes.symbol(y)
    if meta is None:
        return proxy_of(y)
    shape = tuple(map(sizes.present, y.shape))
    if shape != meta.shape:
        raise ShapeError(f"{op}: singe computed shape {shape}, and PyTorch {tuple(meta.shape)}.")
    return Proxy(Cell(y.astype(values.singe_dtype(meta.dtype)), meta))


def _write(op: Any, target: Proxy, new: Proxy, *, resizes: bool) -> None:
    if not torch.can_cast(new.dtype, target.dtype):
        raise RuntimeError(f"{op}: a result of type {new.dtype} can't be cast to {target.dtype}.")
    old, value = target.cell.read(), new.cell.read()
    value = value.astype(old.dtype)
    if value.shape == old.shape:
        target.cell.write(value if torch.is_grad_enabled() else with_history(old, value))
    elif resizes:
        target.become(Proxy(Cell(value, row_major(value.shape, target.dtype))))
    else:
        raise ShapeError(f"{op}: a result of shape {value.shape} doesn't fit {old.shape} in place.")


def _writes(args: Args, kwargs: Kwargs) -> Any:
    """How often each argument's memory has been written."""
    given = (args, tuple(kwargs.values()))
    return map_arguments(lambda x: x.cell.root.writes if isinstance(x, Proxy) else 0, given)


def _has_symbols(args: Args, kwargs: Kwargs) -> bool:
    found: list[bool] = []

    def look(value: Any) -> None:
        numbers = value.shape if isinstance(value, Proxy) else [value]
        found.extend(isinstance(number, sizes.SYMBOLS) for number in numbers)

    map_arguments(look, (args, tuple(kwargs.values())))
    return any(found)


def _static(value: Any) -> Any:
    if isinstance(value, Proxy):
        return Proxy(value.cell, tuple(map(pinned, value.cell.read().shape)))
    return pinned(sizes.number(value)) if isinstance(value, sizes.SYMBOLS) else value
