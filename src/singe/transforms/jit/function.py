"""`jit`, and the function object that caches one program per call signature."""

from __future__ import annotations

import functools
import inspect
import itertools
import os
import threading
import types
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar, overload

import numpy as np

from singe.backends import devices
from singe.core import dtypes, tree
from singe.core.backend import Backend
from singe.core.callsite import warn
from singe.core.errors import ArgumentError, ArgumentTypeError, DeviceError
from singe.core.frozen import FrozenDict
from singe.core.ids import ParamId
from singe.graph import tracing
from singe.graph.executable import CompilingBackend
from singe.graph.free_sizes import Assumptions
from singe.graph.node import gc_paused
from singe.tensor import precision, shims
from singe.tensor.autodiff import engine
from singe.tensor.base import Tensor
from singe.tensor.ops import creation
from singe.transforms.jit import recompiling
from singe.transforms.jit.donation import Donation
from singe.transforms.jit.fast_path import MISS, FastPaths, Signature
from singe.transforms.jit.flatten import Flattenable, Flattener, id_pattern
from singe.transforms.jit.free_axes import FreeArguments, FreeAxes, FreeCall, Spec, checked_spec
from singe.transforms.jit.guards.watcher import Watcher
from singe.transforms.jit.program import PROGRAMS_KEPT
from singe.transforms.jit.specialization import Specialization

P = ParamSpec("P")
R = TypeVar("R")
Names = str | Iterable[str]
Guesses = Mapping[object, str]
"""The programs whose guess of a value has failed in this call, and at which line."""

_NO_GUESSES: Guesses = FrozenDict()
_COMPILATIONS_BEFORE_WARNING = 8
_NOT_COMPILED = "Not compiled: the {!r} device runs one op at a time."


@overload
def jit(
    fn: Callable[P, R], *, donate: Names = (), static: Names = (), free_axes: Spec | None = None
) -> Compiled[P, R]: ...
@overload
def jit(
    *, donate: Names = (), static: Names = (), free_axes: Spec | None = None
) -> Callable[[Callable[P, R]], Compiled[P, R]]: ...
def jit(
    fn: Callable[..., Any] | None = None,
    *,
    donate: Names = (),
    static: Names = (),
    free_axes: Spec | None = None,
) -> Any:
    """Compile a function into native code, with one cached program per call signature.

    Tensors, NumPy arrays and Python floats are run-time inputs. A new shape, dtype or value of any
    other argument compiles a new program, and so does a new float in an argument named in `static`.
    Arguments named in `donate` give up their memory and cannot be read afterwards.
    `free_axes`, such as `{"ids": ("batch", "length")}`, names the axes whose sizes may change
    without a new program.

    Globals, closure variables and attributes that the function reads, at any depth of calls, work
    the same way: tensors and modules are inputs, and a change to any other value recompiles.

    The result's `compilations` attribute counts the programs built.
    """
    if fn is None:
        return functools.partial(jit, donate=donate, static=static, free_axes=free_axes)
    spec = checked_spec("jit", free_axes)
    return Compiled(fn, donate, static, FreeArguments(spec, fn) if spec and callable(fn) else None)


_uses = itertools.count()  # no attribute of a function, since Python 3.14 cannot pickle it


class Compiled(Generic[P, R]):
    """What `jit` returns. `compilations` counts the programs built."""

    def __init__(
        self,
        function: Callable[P, R],
        donate: Names,
        static: Names,
        free_axes: FreeAxes | None = None,
    ) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"jit: expected a function, got {type(function).__name__}.")
        functools.update_wrapper(self, function, updated=())
        self.compilations = 0
        self._function = function
        self._positional, self._known = _parameter_names(function)
        self._donate = _checked_names("donate", donate, self._known)
        self._static = _checked_names("static", static, self._known)
        self._free_axes = free_axes
        self._programs: dict[Hashable, list[Specialization]] = {}
        """Programs with the same key differ in the external values that they read, or in the free
        sizes that they serve."""
        self._last_used: dict[Specialization, int] = {}
        self._newest: Specialization | None = None
        self._last_pattern: tuple[list[ParamId], str] = ([], "()")
        self._fast_paths = FastPaths()
        self._last_traced: dict[str, Hashable] = {}
        self._locks: dict[int, threading.RLock] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R
        if tracing.thread.trace is not None or engine.thread.is_differentiating:
            result = self._call_uncompiled(args, kwargs, None, renew=False)
            return result
        precisions, wrong = _precisions(), _NO_GUESSES
        try:
            for signature, fast_path in self._fast_paths.latest:
                if signature.precisions == precisions:
                    result = fast_path(args, kwargs)
                    if result is not MISS:
                        return result
        except tracing.WrongGuess as guess:
            wrong = {guess.program: guess.line}
        result = self._call_generally(args, kwargs, wrong)
        return result

    def _call_generally(self, args: Sequence[Any], kwargs: dict[str, Any], wrong: Guesses) -> Any:
        """Try programs until one has guessed right, or else call the function itself."""
        arguments, donated = self._flatten(args, kwargs)
        backend, compilations = _backend_of(arguments), self.compilations
        # A new program can be wrong even about its own call, since it rounds differently.
        while _compiles(backend) and self.compilations == compilations:
            found = self._specialize(arguments, backend, args, kwargs, wrong)
            if not found.unrepeatable:
                self._fast_paths.note(_signature(found, arguments, donated, len(args), kwargs))
            try:
                return found(arguments, donated)
            except tracing.WrongGuess as guess:
                wrong = {**wrong, guess.program: guess.line}
            arguments, donated = self._flatten(args, kwargs)
        self._free_call(arguments, args, kwargs)  # for its errors
        result = self._call_uncompiled(args, kwargs, backend, renew=bool(donated))
        Donation.of(arguments, donated).take()
        return result

    def explain(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Describe the kernels and memory of the program for these arguments. It is not run."""
        arguments, _ = self._flatten(args, kwargs)
        backend = _backend_of(arguments)
        if not _compiles(backend):
            return _NOT_COMPILED.format(backend.device)
        program = self._specialize(arguments, backend, args, kwargs).program
        return program.executable_at(arguments.point).explain()

    def profile(self, *args: P.args, **kwargs: P.kwargs) -> str:
        """Profile the program: time, GFLOP/s and bytes per kernel, and time per layer.

        It runs for about a second. Nothing is donated, and the random stream does not advance.
        """
        arguments, donated = self._flatten(args, kwargs)
        backend = _backend_of(arguments)
        if not _compiles(backend):
            return _NOT_COMPILED.format(backend.device)
        return self._specialize(arguments, backend, args, kwargs).profile(arguments, donated)

    def _named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[tuple[str, Any]]:
        names, extra = self._positional[:-1], self._positional[-1:] * len(args)
        keywords = ((k if k in self._known else self._known[-1], v) for k, v in kwargs.items())
        return [*zip(names + extra, args, strict=False), *keywords]

    def _flatten(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Flattener, list[int]]:
        """The arguments, and the positions of the donated values among them."""
        flattener, donated = Flattener(), list[int]()
        is_usual = not kwargs and len(args) < len(self._positional)
        named = zip(self._positional, args, strict=False) if is_usual else self._named(args, kwargs)
        for name, value in named:
            start = len(flattener.values)
            flattener.static_floats = name in self._static
            flattener.add(value)
            if name in self._donate:
                donated += range(start, len(flattener.values))
        return flattener, donated

    def _free_call(
        self, arguments: Flattener, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> FreeCall | None:
        if self._free_axes is None:
            return None
        return self._free_axes.of_call(tuple(arguments.tokens), len(args), tuple(kwargs))

    def _key(
        self, arguments: Flattener, free: FreeCall | None, backend: Backend, keywords: Iterable[str]
    ) -> Hashable:
        ids, pattern = self._last_pattern
        if ids != arguments.ids:
            pattern = repr(id_pattern(arguments.ids))  # unlike a tuple, it keeps its hash
            self._last_pattern = arguments.ids, pattern
        return *(free or arguments).tokens, *keywords, pattern, _precisions(), backend

    def _specialize(
        self,
        arguments: Flattener,
        backend: Backend,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        wrong: Guesses = _NO_GUESSES,
    ) -> Specialization:
        """Find or trace the program for this call, and add its captured inputs to `arguments`."""
        if free := self._free_call(arguments, args, kwargs):
            arguments.point = free.point
        key = self._key(arguments, free, backend, kwargs)
        if found := self._find(key, arguments, wrong):
            return found
        # One lock per process, since a fork may copy a lock that another thread holds.
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            if found := self._find(key, arguments, wrong):
                return found
            changed = self._newest.changed_read(arguments) if self._newest else None
            trace = functools.partial(self._trace, arguments, backend, args, kwargs)
            found, obstacle = None, None
            if free:
                found, obstacle = self._trace_free(trace, arguments, free)
                alike = self._programs.get(key)
                if alike and (guard := alike[0].program.broken_guard(free.point)):
                    obstacle = recompiling.of_guard(guard)
            found = self._newest = found or trace(self._watcher(), None)
            found.program.executable_at(arguments.point)
            if not found.unrepeatable:
                self._keep(key, found)
            cause = recompiling.cause(found.unrepeatable, changed, obstacle, [*wrong.values()])
            self._count(self._named(args, kwargs), cause)
            return found

    def _trace_free(
        self, trace: Callable[..., Specialization], arguments: Flattener, free: FreeCall
    ) -> tuple[Specialization | None, str | None]:
        """The program for any sizes, or why the exact ones must give the result or the error."""
        watcher, known = self._watcher(), Assumptions(free.point)
        given = len(arguments.values), arguments.ids
        try:
            with shims.keeping_sizes_free():
                return trace(watcher, (free.tokens, known)), None
        except Exception as error:
            arguments.drop_captured(*given)
            return None, recompiling.of_error(error)
        finally:
            known.is_open = False

    def _trace(
        self,
        arguments: Flattener,
        backend: Backend,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        watcher: Watcher,
        free: tuple[Sequence[Any], Assumptions] | None,
    ) -> Specialization:
        leaves = (tree.walk(value, Flattenable, name) for name, value in self._named(args, kwargs))
        paths = {id(leaf): path for path, leaf in itertools.chain(*leaves)}
        watcher.add_arguments(arguments, paths)
        with gc_paused():
            return Specialization(
                self._function, arguments, len(args), tuple(kwargs), backend, watcher, free
            )

    def _watcher(self) -> Watcher:
        return Watcher()

    def _find(self, key: Hashable, arguments: Flattener, wrong: Guesses) -> Specialization | None:
        for found in self._programs.get(key, ()):
            if found not in wrong and found.accept(arguments):
                self._last_used[found] = next(_uses)
                return found
        return None

    def _keep(self, key: Hashable, new: Specialization) -> None:
        """Add a program to the cache. The tables are replaced, since other threads read them."""
        programs = {**self._programs, key: [new, *self._programs.get(key, ())]}
        fast = [signature.specialization for signature, _ in self._fast_paths.latest[::-1]]
        used = {program: next(_uses) for program in (*fast, new)}
        used, self._fast_paths = self._last_used | used, FastPaths()
        kept = set(sorted(used, key=used.__getitem__)[-PROGRAMS_KEPT:])
        programs = {key: [p for p in alike if p in kept] for key, alike in programs.items()}
        self._programs = {key: alike for key, alike in programs.items() if alike}
        self._last_used = {program: used[program] for program in kept}

    def _count(self, named: list[tuple[str, Any]], cause: recompiling.Cause) -> None:
        self.compilations += 1
        if self.compilations == _COMPILATIONS_BEFORE_WARNING - 1:
            self._last_traced = recompiling.traits(named, self._static)
        elif self.compilations == _COMPILATIONS_BEFORE_WARNING:
            name = getattr(self, "__name__", type(self._function).__name__)
            traits = recompiling.traits(named, self._static)
            warn(recompiling.message(name, self.compilations, self._last_traced, traits, cause))

    def _call_uncompiled(
        self, args: Sequence[Any], kwargs: dict[str, Any], backend: Backend | None, *, renew: bool
    ) -> Any:
        """Call the Python function, converting arguments and results as a program would."""
        device = backend.device if backend else None

        def convert(_: str, leaf: Any) -> Any:
            return (
                precision.array_argument(creation.tensor(leaf, device=device))
                if isinstance(leaf, np.ndarray)
                else leaf
            )

        def finish(_: str, leaf: Any) -> Any:
            if type(leaf) is Tensor:
                return leaf.detach() if called_backward else leaf._alias()
            if (
                renew
                and isinstance(leaf, Flattenable)
                and not leaf._flat_form().structure.holds_history
            ):
                return Flattenable._from_flat_form(
                    leaf._flat_form()
                )  # it may be a donated argument itself
            return leaf

        backward_calls = engine.thread.backward_calls
        function: Callable[..., R] = self._function
        outer, tracing.thread.home = tracing.thread.home, backend
        try:
            with precision.uncompiled_call((args, kwargs), Flattenable):
                args, kwargs = tree.map_leaves((args, kwargs), convert, Flattenable)
                result = function(*args, **kwargs)
        finally:
            tracing.thread.home = outer
        called_backward = engine.thread.backward_calls != backward_calls
        return tree.map_leaves(result, finish, Flattenable)


def _signature(
    found: Specialization,
    arguments: Flattener,
    donated: list[int],
    arity: int,
    keywords: Iterable[str],
) -> Signature:
    form = arity, tuple(keywords), arguments.tokens, arguments.ids
    classes, has_no_device = list(map(type, arguments.objects)), not arguments.devices
    return Signature(found, arguments.point, *form, classes, donated, has_no_device, _precisions())


def _precisions() -> Hashable:
    return dtypes.default_float(), tracing.thread.autocast


def _backend_of(arguments: Flattener) -> Backend:
    if len(arguments.devices) > 1:
        raise DeviceError(
            f"jit: the arguments are on different devices, {sorted(arguments.devices)}. "
            "Move them to one with .to(device)."
        )
    return devices.backend_of(next(iter(arguments.devices), None))


@functools.cache
def _compiles(backend: Backend) -> bool:
    return isinstance(backend, CompilingBackend) and backend.can_compile()


def _parameter_names(function: Callable[..., Any]) -> tuple[list[str], list[str]]:
    """The positional parameter names, and all the parameter names.

    The last name of each list is used for any extra positional or keyword arguments.
    """
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except ValueError:  # a builtin
        parameters = []
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "args")
    return [*positional, rest], [p.name for p in parameters] or ["args"]


def _checked_names(option: str, names: Names, known: list[str]) -> frozenset[str]:
    chosen = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    for name in chosen:
        if name not in known:
            raise ArgumentError(
                f"jit: {option} takes names of the function's arguments ({', '.join(known)}), "
                f"not {name!r}."
            )
    return frozenset(map(str, chosen))
