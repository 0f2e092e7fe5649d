"""Models the reads of a call. Python functions are followed, and common builtins are modelled."""

from __future__ import annotations

import builtins
import contextvars
import datetime
import functools
import inspect
import io
import operator
import os
import sys
import types
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

from singe.core.errors import TraceError
from singe.tensor import shims
from singe.transforms.jit.flatten import Flattenable
from singe.transforms.jit.guards.access import AccessModel, is_key
from singe.transforms.jit.guards.kinds import (
    CONTAINERS,
    CodeKind,
    Kind,
    is_random_generator,
    kind_of,
    kind_of_class,
    native_base,
    users_line,
)
from singe.transforms.jit.guards.operands import (
    MISSING,
    UNKNOWN,
    Operand,
    Read,
    Unknown,
    Volatile,
    attempt,
    reads_of,
)
from singe.transforms.jit.guards.reads import WHOLE, ReadLog

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_PURE = (int, float, str, bool, abs, round, min, max, repr, format, divmod)
_APPENDING = ("append", "appendleft", "extend", "add", "update", "insert", "__iadd__")
_REPLACING = ("clear", "seed", "setstate", "set_state", "manual_seed")
_NOT_READING_ATTRIBUTES = {"builtins", "itertools", "functools", "collections", "_collections"}
_READING_ATTRIBUTES = {"format", "format_map", "__reduce_ex__", "__reduce__", "__getstate__"}
_REFLECTION = (getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller)
_NO_RECEIVER = (types.ModuleType, types.NoneType)
_CACHED = type(functools.cache(len))


class Observer(Protocol):
    """Is told of operations that could distinguish a learner's placeholder from a real value."""

    def on_type_test(self, value: Any) -> None:
        """The user's code may depend on this value's type, identity or text."""

    def on_operator(self, symbol: str, left: Any, right: Any) -> None: ...

    def on_error(self, error: BaseException) -> None:
        """An instruction raised. The user's code may go on to catch it."""


class PendingFrame(NamedTuple):
    """A Python frame that the current instruction will start, and whose result it will use."""

    code: types.CodeType | None
    """None for any frame."""
    result: Operand | None
    """None if the instruction consumes the result."""
    args: Sequence[Operand] = ()


class CallModel(AccessModel):
    """Models calls. Its fields describe the current instruction, and its frame collects them."""

    def __init__(self, reads: ReadLog, observer: Observer | None) -> None:
        super().__init__(reads)
        self.pending: PendingFrame | None = None
        self.provisional: tuple[Read, ...] = ()
        """Reads to commit if the instruction turns out to run Python code, or raises."""
        self.is_output = False
        """Whether the call only produces output, such as logging, and cannot affect a result."""
        self.observer = observer

    def call(self, callee: Any, args: Sequence[Operand], others: Sequence[Operand] = ()) -> Operand:
        """Model a call. `others` are the arguments of unknown position, such as keywords."""
        callee = shims.original(callee)
        cls = type(callee)
        if cls is Unknown:
            return self.escape(Operand(callee), *args, *others)
        if cls is types.MethodType and not _is_compiled_function(callee.__func__):
            return self.call(callee.__func__, [Operand(callee.__self__), *args], others)
        if cls is functools.partial:
            self.reads.escape(self.reads.use(self.attribute(Operand(callee), "keywords")))
            given = [*map(Operand, callee.args), *args]
            return self.call(callee.func, given, [*others, *map(Operand, callee.keywords.values())])
        if cls is types.FunctionType:
            return self._python(callee, args, others)
        if issubclass(cls, Flattenable) and self._is_followed(getattr(cls, "forward", None)):
            for operand in (*args, *others):  # `__call__` only hands them to `forward`
                self.reads.use(operand)
            return self._expect_frame(cls.__call__.__code__)
        if hook := self.python_method(callee, "__call__"):
            return self._python(hook, [Operand(callee), *args], others)
        if issubclass(cls, type) and (init := self._python_init(callee)):
            return self._python(init, [Operand(), *args], others)
        return self._native(callee, list(args), list(others))

    def derive(self, operands: Sequence[Operand], compute: Any = None) -> Operand:
        """Model arithmetic or formatting. Reads of immutable operands stay uncommitted."""
        values = [operand.value for operand in operands]
        if all(kind_of(value) is Kind.VALUE for value in values):
            found = attempt(values[0], compute, *values[1:]) if compute and values else MISSING
            result = UNKNOWN if found is MISSING else found
        elif all(value is UNKNOWN or kind_of(value) is Kind.VALUE for value in values):
            result = UNKNOWN
        else:
            self.escape(*operands)
            is_tensor = any(kind_of(value) is Kind.INPUT for value in values)
            return self._expect_frame(None) if is_tensor and compute else Operand()
        self.provisional = reads_of(operands)
        return Operand(result, self.provisional)

    def test_type(self, operand: Operand) -> None:
        if self.observer and self.is_users_code:
            known = operand.is_known
            for value in [operand.value] if known else [*operand.value.parts, *self.reads.escaped]:
                self.observer.on_type_test(value)

    def test_identity(self, operands: Sequence[Operand]) -> Operand:
        values = [self.reads.use(operand) for operand in operands]
        if not any(value is None or type(value) is bool for value in values):
            for operand in operands:
                self.test_type(operand)
                self.reads.pin(operand.value)
        return Operand()

    # Functions in Python.

    def _python(
        self, function: types.FunctionType, args: Sequence[Operand], others: Sequence[Operand]
    ) -> Operand:
        code = function.__code__
        code_kind = self.reads.functions.code_kind(code, function.__globals__)
        if code_kind is CodeKind.OUTPUT or (args and _writes_to_file(args[0].value, code.co_name)):
            self.is_output = True
            return self._expect_frame(code)
        if code_kind is CodeKind.OPAQUE:
            if str(function.__module__).startswith("numpy"):  # such as `isscalar`
                for operand in filter(operator.attrgetter("is_known"), args):
                    self.test_type(operand)
            if getattr(function, "_calls_later", False) and args and args[0].is_known:
                self.reads.pin_reachable(self.reads.use(args[0]))
                args = args[1:]
            self.escape(*args, *others)
            return self._expect_frame(code)
        for operand in others:
            self.reads.use(operand)
        return self._expect_frame(code, args)

    def _expect_frame(self, code: types.CodeType | None, args: Sequence[Operand] = ()) -> Operand:
        result = Operand()
        if self.pending:
            self.reads.commit(reads_of(self.pending.args))
        if code is not None and code.co_flags & _SUSPENDS:
            self.reads.commit(reads_of(args))
        else:
            self.pending = PendingFrame(code, result, args)
        return result

    def _is_followed(self, function: Any) -> bool:
        if type(function) is not types.FunctionType:
            return False
        return (
            self.reads.functions.code_kind(function.__code__, function.__globals__) is CodeKind.USER
        )

    def _python_init(self, cls: type) -> Any:
        """The class's `__init__`, if it is in Python and no `__new__` sees the arguments."""
        new: object = cls.__new__
        if native_base(cls) is not object or new is not object.__new__:
            return None
        init = self.reads.use(self.reads.class_attribute(cls, "__init__"))
        return init if type(init) is types.FunctionType else None

    # Native functions.

    def _native(self, callee: Any, args: list[Operand], others: list[Operand]) -> Operand:
        name = attempt(callee, getattr, "__name__")
        is_class, given = issubclass(type(callee), type), args
        owner = MISSING if is_class else attempt(callee, getattr, "__self__")
        if hasattr(type(callee), "__objclass__") and owner is MISSING and args:
            owner, given = self.reads.use(args[0]), args[1:]
        is_method = owner is not MISSING and not issubclass(type(owner), _NO_RECEIVER)
        if _writes_to_file(owner, name) or callee is builtins.print:
            self.is_output = True
            return Operand()
        if _is_volatile(callee, owner, name):
            return Operand(UNKNOWN, (Volatile(UNKNOWN, f"{name}() at {users_line()}"),))
        if not others:
            found = None
            if type(callee) in (_CACHED, weakref.ref):
                found = self._repeatable(callee, operator.call, args)
            elif is_method:
                found = self._method(owner, name, given)
            elif shims.original(getattr(builtins, str(name), None)) is callee:
                found = self._builtin(callee, args)
            if found:
                return found
        operands = [*args, *others]
        home = callee
        if is_method:
            home = owner if issubclass(type(owner), type) else type(owner)
        module = str(attempt(home, getattr, "__module__"))
        self._note_randomness(name, module, operands, is_method=is_method)
        if any(x.value is f for x in (Operand(callee), *operands) for f in _REFLECTION):
            self.reads.escape_all_deeply()
        if issubclass(type(home), type):  # a user's subclass adds only Python code
            module = native_base(home).__module__
        is_plain = module in _NOT_READING_ATTRIBUTES and name not in _READING_ATTRIBUTES
        self.escape(Operand(callee), *operands, deeply=not is_plain)
        if any(x.value is f for x in operands for f in (type, isinstance, id, callable)):
            self.test_type(Operand())
        return Operand()

    def _builtin(self, callee: Any, args: list[Operand]) -> Operand | None:
        if any(callee is function for function in _PURE):
            for operand in args if callee in (str, repr, format) else ():
                if operand.is_known:
                    self.test_type(operand)
            return self.derive(args)
        if not args:
            return None
        first, rest = args[0], args[1:]
        if callee is shims.original(len):
            return self.length(first)
        if callee is id:
            return self.test_identity(args)
        if callee in (isinstance, issubclass, callable) or (callee is type and not rest):
            self.reads.commit(reads_of(args))
            self.test_type(first)
            return Operand(type(first.value)) if callee is type and first.is_known else Operand()
        if callee is super and all(x.is_known for x in args):
            found = attempt(first.value, super, *(x.value for x in rest))
            return None if found is MISSING else Operand(found)
        if callee is next and (source := self.reads.sources.get(id(first.value))):
            self.escape(*rest)
            if not self.python_method(first.value, "__next__"):
                return Operand(UNKNOWN, (Volatile(UNKNOWN, source.name),))
        if callee is vars and first.is_known:
            return self.attribute(first, "__dict__")
        if callee in (getattr, hasattr, setattr) and rest:
            return self._by_name(callee.__name__, first, rest)
        return None

    def _by_name(self, action: str, owner: Operand, rest: list[Operand]) -> Operand | None:
        """Model `getattr`, `hasattr` and `setattr`. `object`'s methods skip a class's own hooks."""
        name, is_plain = self.reads.use(rest[0]), action.startswith("__")
        if type(name) is not str:
            if not owner.is_known:
                return None
            self.reads.all_attributes(self.reads.use(owner))
            return self.escape(*rest)
        if "set" in action:
            for new in rest[1:]:
                self.set_attribute(owner, name, new, plain=is_plain)
            return Operand()
        found = self.attribute(owner, name, plain=is_plain)
        if action == "hasattr":
            self.reads.use(found)
            return Operand()
        return self._or_default(found, rest[1:])

    def _or_default(self, found: Operand, default: list[Operand]) -> Operand:
        if found.value is MISSING:
            return Operand(default[0].value if default else None, reads_of([found, *default]))
        if not found.is_known:
            self.escape(*default)
        return found

    def _method(self, owner: Any, name: str, args: list[Operand]) -> Operand | None:
        cls, receiver = type(owner), Operand(owner)
        kind = kind_of_class(cls)
        if name in ("__getattribute__", "__setattr__") and args:
            return self._by_name(name, receiver, args)
        if cls is contextvars.ContextVar and name == "get":
            return self._repeatable(owner, cls.get, args)
        if name in _REPLACING and (kind in CONTAINERS or (args and is_random_generator(owner))):
            if args and args[0].value is None:
                refuse_draw()
            self.reads.replace_state(owner)
            return self.escape(*args)
        if kind not in CONTAINERS:
            return None
        if name in _APPENDING:
            self.append(owner, args, spread=name in ("extend", "update", "__iadd__"))
            return Operand()
        if name == "__getitem__" and len(args) == 1:
            return self.item(receiver, args[0], plain=True)
        if name == "__setitem__" and len(args) == 2:
            self.set_item(receiver, *args, plain=True)
            return Operand()
        if (
            name in ("get", "setdefault")
            and args
            and isinstance(owner, dict)
            and is_key(args[0].value)
        ):
            found = self.reads.item(owner, self.reads.use(args[0]), f"[{args[0].value!r:.40}]")
            if name == "get" or found.value is not MISSING:
                return self._or_default(found, args[1:])
        return None

    def append(self, container: Any, operands: list[Operand], *, spread: bool) -> None:
        """Model adding to a container. With `spread`, the operands' items are read and added."""
        for operand in operands if spread else ():
            self.reads.escape(operand.value)
        self.reads.write(container, WHOLE, operands)

    def _repeatable(self, owner: Any, fetch: Any, args: list[Operand]) -> Operand | None:
        """Model a call that returns the same object each time, which a guard can repeat."""
        if not all(is_key(x.value) for x in args):
            return None
        values = [self.reads.use(x) for x in args]
        result = Operand()
        self.afterwards = result, lambda: self.reads.read(owner, "()", fetch, *values)
        return result

    def _note_randomness(
        self, name: Any, module: str, args: list[Operand], *, is_method: bool
    ) -> None:
        """Log the global generator that some native functions use implicitly."""
        generator, has_seed = None, any(x.value is not None for x in args)
        if module.partition(".")[0] == "torch":
            generator = sys.modules["torch"].default_generator
        elif module.startswith("numpy.random") and name in ("ranf", "sample") and not is_method:
            generator = sys.modules["numpy.random.mtrand"]._rand
        elif module.startswith("numpy.random") and name == "seed" and not is_method and has_seed:
            self.reads.replace_state(sys.modules["numpy.random.mtrand"]._rand)
        if generator is not None:
            self.reads.root(generator, "the global generator")
            self.reads.escape(generator)
        if name == "RandomState":  # it reads system entropy even when it is given a seed
            self.is_output = has_seed


def _is_compiled_function(function: Any) -> bool:
    """Whether this is a Cython function, which binds to an instance like a Python one."""
    return type(function).__name__ == "cython_function_or_method"


def refuse_draw(line: str | None = None, source: str = "a generator that has no seed") -> NoReturn:
    raise TraceError(
        f"jit: {line or users_line()} draws from {source}, so every call would get the same "
        "numbers. Use singe.random, or pass the numbers in."
    )


def _writes_to_file(owner: Any, name: Any) -> bool:
    return name in ("write", "flush") and issubclass(type(owner), io.IOBase)


def _is_volatile(callee: Any, owner: Any, name: Any) -> bool:
    if owner is datetime.datetime or owner is datetime.date:
        return name in ("now", "utcnow", "today")
    return callee is os.urandom or owner is sys.modules["time"]
