"""Runs a function under `sys.settrace`, to log its reads from external objects."""

from __future__ import annotations

import gc
import operator
import os
import random
import sys
from collections.abc import Callable, Mapping
from types import FrameType, FunctionType
from typing import Any, TypeVar

from singe.graph import tracing
from singe.transforms.jit.flatten import Flattener
from singe.transforms.jit.guards.calls import CallModel, Observer, PendingFrame, refuse_draw
from singe.transforms.jit.guards.check import Guards
from singe.transforms.jit.guards.frames import ShadowFrame, local_variables
from singe.transforms.jit.guards.functions import nested_code
from singe.transforms.jit.guards.kinds import CodeKind, Kind, kind_of, users_line
from singe.transforms.jit.guards.operands import Read, attempt
from singe.transforms.jit.guards.pausing import Pauser
from singe.transforms.jit.guards.reads import ReadLog
from singe.transforms.jit.static import Static

R = TypeVar("R")
Hook = Callable[[FrameType, str, Any], Any]

_IS_PYTHON_3_12 = sys.version_info[:2] == (3, 12)
"""There, a frame that asks for instructions crashes a thread that has no hook, if another thread
has one. So a frame asks only while it runs under this hook."""
_ENTROPY = [id(vars(random.SystemRandom)[name].__code__) for name in ("getrandbits", "random")]


class Watcher:
    """Watches one trace. It forwards events to an existing hook, such as a debugger's."""

    def __init__(self, observer: Observer | None = None) -> None:
        self.reads = ReadLog()
        self._calls = CallModel(self.reads, observer)
        self._arguments = Read((), "")
        self._outer: Any = None
        self._ignores_calls = False
        self._inner_code: set[int] = set()
        """The `id`s of the code objects nested in the frames seen so far."""
        self.reads.root(os.environ, "os.environ")  # `os.getenv` is not the user's code

    def add_arguments(self, arguments: Flattener, names: Mapping[int, str]) -> None:
        """Register the mutable arguments, which `Guards.check` will get. `names` are by `id`."""
        self.reads.add_module_contents(arguments.tokens)
        self._arguments.value = arguments.objects
        for place, value in enumerate(arguments.objects):
            name = names.get(id(value), "an argument")
            self.reads.commit([Read(value, name, self._arguments, operator.getitem, (place,))])

    def add_results(self, result: Flattener) -> bool:
        """Register the results. Returns whether any is a new opaque object, such as a closure."""
        hides_values = False
        for value in (token.value for token in result.tokens if type(token) is Static):
            self.reads.pin(value)
            is_new = id(value) not in self.reads.sources and not isinstance(value, type)
            hides_values |= is_new and kind_of(value) not in (Kind.VALUE, Kind.ARRAY)
        return hides_values

    def call(self, function: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
        self.reads.root(function, getattr(function, "__name__", type(function).__name__))
        self.reads.functions.follow(_call)
        self._outer, hook = sys.gettrace(), self._on_call
        self._hook = hook
        if _IS_PYTHON_3_12:  # it reports instructions only if a frame asked before the hook was set
            idle: Any = (None for _ in ())
            idle.gi_frame.f_trace_opcodes = True
        outer_pause = tracing.thread.pause
        tracing.thread.pause = None if self._outer else Pauser()
        sys.settrace(hook)
        try:
            # Not a plain call, since hooks are off at a debugger's prompt.
            result: R = sys.call_tracing(_call, (function, args, kwargs))
        finally:
            tracing.thread.pause = outer_pause
            if sys.gettrace() is hook:
                sys.settrace(self._outer)
            else:
                self.reads.volatile = "the trace hook, which a debugger took over"
            del self._hook
        return result

    def refuse_draws(self) -> None:
        """Raise if the call drew from a generator that existed before it."""
        for read, line in self.reads.generators.items():
            assert read.owner is not None
            assert read.fetch is not None
            if read.fetch(read.owner.value) != read.value:
                refuse_draw(line, _generator_name(read.owner))

    def guards(self) -> tuple[Guards, list[Any], str | None]:
        """The guards, the inputs, and the reason why the program cannot be reused, if any."""
        self.refuse_draws()
        reads = self.reads
        reads.finish()
        guards, inputs = Guards(reads, self._arguments), [read.value for read in reads.inputs]
        # Programs don't repeat side effects, so code that changed what it read cannot be cached.
        found = guards.check(self._arguments.value)
        if isinstance(found, int):
            return guards, inputs, guards.name(found)
        pairs = zip(guards.input_names, found, inputs, strict=True)
        return guards, inputs, next((n for n, a, b in pairs if a is not b), reads.volatile)

    def unchanged(self) -> Callable[[], bool]:
        """A function that tests whether everything read is unchanged, including tensors."""
        guards, inputs, unrepeatable = self.guards()

        def holds() -> bool:
            found = guards.check(())
            return not isinstance(found, int) and all(map(operator.is_, found, inputs))

        return bool if unrepeatable else holds

    def _on_call(self, frame: FrameType, event: str, arg: Any) -> Hook | None:
        try:
            return self._hook_for(frame, event, arg)
        except BaseException:
            _before_unhooking(frame)
            raise

    def _hook_for(self, frame: FrameType, event: str, arg: Any) -> Hook | None:
        """The hook for a new frame. It returns early for singe's own, which are most frames."""
        outer = self._outer and self._forward_call(frame, event, arg)
        if self._ignores_calls:
            return outer
        code, parent = frame.f_code, frame.f_back and frame.f_back.f_trace
        code_kind = self.reads.functions.code_kinds.get(id(code))
        if code_kind is CodeKind.OPAQUE and type(parent) is not _FrameHook:
            return outer
        if type(frame.f_trace) is _FrameHook:  # a generator that is resuming
            frame.f_trace_opcodes = frame.f_trace.shadow is not None
            return frame.f_trace
        caller = parent.shadow if type(parent) is _FrameHook else None
        if caller and caller.is_output:
            code_kind = CodeKind.OUTPUT
        elif id(code) in _ENTROPY:
            refuse_draw(users_line())
        if code_kind is None or code_kind is CodeKind.USER:
            code_kind = self.reads.functions.code_kind(code, frame.f_globals)
        if code_kind is CodeKind.LIBRARY and not caller and not self._is_method_of_external(frame):
            return outer  # singe's own use of a library
        return self._start(frame, code_kind, caller, outer)

    def _is_method_of_external(self, frame: FrameType) -> bool:
        code = frame.f_code
        first = local_variables(frame).get(code.co_varnames[0]) if code.co_argcount else None
        is_external = id(first) in self.reads.sources and kind_of(first) is not Kind.CONSTANT
        return is_external or code is _call.__code__

    def _forward_call(self, frame: FrameType, event: str, arg: Any) -> Hook | None:
        own = frame.f_trace
        local: Hook | None = self._outer(frame, event, arg)
        if sys.gettrace() is self._outer:  # coverage.py's hook installs itself when it is called
            sys.settrace(self._hook)
        if type(own) is _FrameHook:
            frame.f_trace, own.outer = own, local
        return local

    def _start(
        self, frame: FrameType, code_kind: CodeKind, caller: ShadowFrame | None, outer: Hook | None
    ) -> Hook | None:
        pending = caller.pending if caller else None
        if pending and pending.code is not None and pending.code is not frame.f_code:
            pending = None
        if caller:
            self.reads.commit(caller.provisional)
        if code_kind is CodeKind.OPAQUE and pending is None:
            return outer
        events = _FrameHook(self, pending, outer)
        if code_kind is CodeKind.OUTPUT:
            self._ignores_calls = events.ends_ignoring = True
        elif code_kind is not CodeKind.OPAQUE:
            events.shadow = ShadowFrame(
                self._calls, frame, is_users_code=code_kind is CodeKind.USER
            )
            self._enter(frame, events.shadow, code_kind)
            if caller and pending:
                self._pass_arguments(frame, events.shadow, pending)
                caller.pending = pending._replace(args=())
        if pending and pending.args and frame.f_code.co_name == "__init__":
            events.instance = local_variables(frame).get(frame.f_code.co_varnames[0])
        frame.f_trace, frame.f_trace_lines = events, outer is not None
        if events.shadow:
            frame.f_trace_opcodes = True
        return events

    def _pass_arguments(self, frame: FrameType, shadow: ShadowFrame, pending: PendingFrame) -> None:
        code = frame.f_code
        for place, operand in enumerate(pending.args):
            if place < code.co_argcount and code.co_varnames[place] not in code.co_cellvars:
                shadow.variables[code.co_varnames[place]] = operand.reads
            else:
                self.reads.use(operand)

    def _enter(self, frame: FrameType, shadow: ShadowFrame, code_kind: CodeKind) -> None:
        """Find the external functions that the frame may belong to, and guard their closures."""
        code, reads, variables = frame.f_code, self.reads, local_variables(frame)
        functions = reads.functions
        is_new = id(code) not in functions.by_code and id(code) not in self._inner_code
        if code.co_argcount and code_kind is CodeKind.USER:
            # Native code and singe call methods without an instruction that looks them up.
            cls = type(variables.get(code.co_varnames[0]))
            if any(code.co_name in vars(base) for base in cls.__mro__):
                reads.use(reads.class_attribute(cls, code.co_name))
        if is_new and id(code) not in functions.by_code and set(code.co_freevars) - {"__class__"}:
            if code_kind is CodeKind.LIBRARY and all(
                functions.is_opaque(variables.get(name)) for name in code.co_freevars
            ):
                return  # a standard decorator on a function of singe's own has nothing to guard
            for function in gc.get_referrers(code):  # slow, and seldom needed
                if type(function) is FunctionType:
                    reads.root(function, code.co_name)
        if is_new or id(code) in functions.by_code:
            self._inner_code.update(map(id, nested_code(code)))

        for cells in functions.closures.get(id(code), ()):
            shared = [name for name in code.co_freevars if name in cells and name in variables]
            contents = [attempt(cells[name], getattr, "cell_contents") for name in shared]
            if all(value is variables[name] for name, value in zip(shared, contents, strict=True)):
                shadow.closures.append(cells)
        for function in functions.by_code.get(id(code), ()) if code_kind is CodeKind.USER else ():
            for name in ("__code__", "__defaults__", "__kwdefaults__"):
                if getattr(function, name) is not None:
                    found = reads.use(reads.read(function, f".{name}", getattr, name, key=name))
                    reads.read_contents(found)


class _FrameHook:
    """The local trace function of one frame."""

    def __init__(self, watcher: Watcher, pending: PendingFrame | None, outer: Hook | None) -> None:
        self.shadow: ShadowFrame | None = None
        self.instance: Any = None
        """The new object, if the frame is an `__init__`."""
        self.ends_ignoring = False
        self.outer = outer
        self._watcher = watcher
        self._pending = pending

    def __call__(self, frame: FrameType, event: str, arg: Any) -> Hook:
        try:
            if event == "opcode":
                if self.shadow:
                    self.shadow.step(frame)
                return self
            if event == "return":
                self._on_return(arg)
                if _IS_PYTHON_3_12:  # a generator may go on after the trace
                    frame.f_trace_opcodes = False
            elif event == "exception" and self.shadow:
                self.shadow.unwind(arg[1])
            if self.outer:
                self.outer = self.outer(frame, event, arg) or self.outer
        except BaseException:
            _before_unhooking(frame)
            raise
        return self

    def _on_return(self, value: Any) -> None:
        reads = self.shadow.returned if self.shadow else ()
        if self.ends_ignoring:
            self._watcher._ignores_calls = False
        value = value if self.instance is None else self.instance
        # A frame that raises also reports None as its return value.
        result = self._pending and self._pending.result
        if result and value is not None and value is not NotImplemented:
            result.value, result.reads = value, reads
        elif self.shadow:
            self._watcher.reads.commit(reads)
            self._watcher.reads.escape(value)


def _before_unhooking(frame: FrameType | None) -> None:
    """Turn off opcode events, since Python is about to remove the hook for raising."""
    while frame is not None and _IS_PYTHON_3_12:
        if type(frame.f_trace) is _FrameHook:
            frame.f_trace_opcodes = False
        frame = frame.f_back


def _call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """This frame is followed like user code, so the outermost call needs no special case."""
    return function(*args, **kwargs)


def _generator_name(source: Read) -> str:
    numpy = sys.modules.get("numpy.random.mtrand")
    if source.value is vars(random)["_inst"] or (numpy and source.value is numpy._rand):
        return "Python's or NumPy's global generator"
    if (torch := sys.modules.get("torch")) and source.value is torch.default_generator:
        return "PyTorch's global generator"
    return f"{source.name}, a generator that lives outside the function"
