"""Parsing a pickle without running it.

Nothing is imported or called: a name becomes a `Name`, and a call a `Call`, for the caller to
interpret. Python's own unpickler won't do even with `find_class` restricted, since a memo index or
a length can make it allocate gigabytes, and hashing a nested key can overflow its stack.
"""

from __future__ import annotations

import dataclasses
import pickle as opcodes  # only for the names of its instructions
import struct
from collections.abc import Callable
from typing import IO, Any

from singe.record import limits
from singe.record.limits import damaged, quoted

_LONGEST_NAME = 1000
_LONGEST_KEY = 16  # items of a tuple


@dataclasses.dataclass(frozen=True, slots=True)
class Name:
    """A class or function, with its module."""

    text: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Call:
    name: str
    arguments: tuple[Any, ...]
    is_instance: bool = False
    """Whether this only makes an empty object of a class, for `state` to fill."""
    entries: dict[str, Any] | None = None
    """What the pickle put into the result, as into a dict."""
    items: list[Any] | None = None
    """What it appended, as to a list."""
    state: Any = None

    def __repr__(self) -> str:
        return f"{self.name}(...)"


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Reference:
    """A persistent id: something that is stored outside the pickle."""

    key: Any

    def __repr__(self) -> str:
        return "a bare storage"


_CONSTANTS = {opcodes.NONE: None, opcodes.NEWTRUE: True, opcodes.NEWFALSE: False}
_NUMBERS = {
    opcodes.BININT1: "<B",
    opcodes.BININT2: "<H",
    opcodes.BININT: "<i",
    opcodes.BINFLOAT: ">d",
}
# These map to the format of a length or an index.
_STRINGS = {opcodes.SHORT_BINUNICODE: "<B", opcodes.BINUNICODE: "<I", opcodes.BINUNICODE8: "<Q"}
_OLD_STRINGS = {opcodes.SHORT_BINSTRING: "<B", opcodes.BINSTRING: "<I"}
_BYTES = {
    opcodes.SHORT_BINBYTES: "<B",
    opcodes.BINBYTES: "<I",
    opcodes.BINBYTES8: "<Q",
    opcodes.BYTEARRAY8: "<Q",
}
_PUTS = {opcodes.BINPUT: "<B", opcodes.LONG_BINPUT: "<I"}
_GETS = {opcodes.BINGET: "<B", opcodes.LONG_BINGET: "<I"}
_TUPLES = {opcodes.EMPTY_TUPLE: 0, opcodes.TUPLE1: 1, opcodes.TUPLE2: 2, opcodes.TUPLE3: 3}


class Parser:
    """Reads the pickles of protocols 2 to 5 that follow one another in a file.

    Sets become lists; bytes and the keys of dicts become text. `check_name` raises for a name the
    caller refuses.
    """

    def __init__(self, file: IO[bytes], check_name: Callable[[str], None]) -> None:
        self._file = file
        self._check_name = check_name
        self._size = 0
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.instructions = 0
        self.calls: list[Call] = []

    def parse(self) -> Any:
        self._stack, self._marked, self._memo = [], [], {}
        try:
            while (code := self._read(1)) != opcodes.STOP:
                self.instructions += 1
                if not self._push(code) and not self._arrange(code):
                    raise limits.Unreadable(
                        f"is damaged, or has a pickle of a protocol below 2 or of more than data: "
                        f"singe cannot read the instruction {code!r}."
                    )
            return self._stack.pop()
        except (LookupError, ValueError) as error:
            raise damaged(f"its pickle is malformed at byte {self._size}") from error

    def _push(self, code: bytes) -> bool:
        """The instructions that make a value."""
        value: Any
        if code in _GETS:
            value = self._memo[self._number(_GETS[code])]
        elif code in _NUMBERS:
            value = self._number(_NUMBERS[code])
        elif code in _STRINGS:
            value = self._read(self._number(_STRINGS[code])).decode(errors="surrogatepass")
        elif code in _TUPLES:
            value = tuple(self._pop(_TUPLES[code]))
        elif code == opcodes.TUPLE:
            value = tuple(self._pop_marked())
        elif code in _CONSTANTS:
            value = _CONSTANTS[code]
        elif code in (opcodes.REDUCE, opcodes.NEWOBJ):
            name, arguments = self._pop(2)
            text = _callee(name)
            value = Call(text, _as(tuple, arguments), is_instance=code == opcodes.NEWOBJ)
            self.calls.append(value)
        elif code == opcodes.BINPERSID:
            value = Reference(self._stack.pop())
        elif code == opcodes.EMPTY_DICT:
            value = {}
        elif code in (opcodes.EMPTY_LIST, opcodes.EMPTY_SET):
            value = []
        elif code == opcodes.FROZENSET:
            value = self._pop_marked()
        elif code == opcodes.GLOBAL:
            value = self._name(self._line(), self._line())
        elif code == opcodes.STACK_GLOBAL:
            value = self._name(*(_as(str, part) for part in self._pop(2)))
        elif code == opcodes.LONG1:
            value = int.from_bytes(self._read(self._number("<B")), "little", signed=True)
        elif code in _BYTES:
            value = self._read(self._number(_BYTES[code])).decode("latin-1")
        elif code in _OLD_STRINGS:
            value = _old_string(self._read(self._number(_OLD_STRINGS[code])))
        else:
            return False
        self._stack.append(value)
        return True

    def _arrange(self, code: bytes) -> bool:
        """The instructions that move values, or put them into others."""
        if code in _PUTS:
            self._memo[self._number(_PUTS[code])] = self._stack[-1]
        elif code == opcodes.MEMOIZE:
            self._memo[len(self._memo)] = self._stack[-1]
        elif code == opcodes.MARK:
            self._marked.append(self._stack)
            self._stack = []
        elif code in (opcodes.SETITEM, opcodes.SETITEMS):
            items = self._pop(2) if code == opcodes.SETITEM else self._pop_marked()
            self._set_items(self._stack[-1], items)
        elif code in (opcodes.APPEND, opcodes.APPENDS, opcodes.ADDITEMS):
            items = self._pop(1) if code == opcodes.APPEND else self._pop_marked()
            target = self._stack[-1]
            if isinstance(target, Call):
                target.items = target.items or []
                target = target.items
            _as(list, target).extend(items)
        elif code == opcodes.BUILD:
            state = self._stack.pop()
            _as(Call, self._stack[-1]).state = state
        elif code in (opcodes.PROTO, opcodes.FRAME):
            self._read(1 if code == opcodes.PROTO else 8)
        else:
            return False
        return True

    def _set_items(self, target: Any, items: list[Any]) -> None:
        if isinstance(target, Call):
            target.entries = target = target.entries or {}
        entries = _as(dict, target)
        for key, item in zip(items[::2], items[1::2], strict=True):
            text = key_text(key)
            if text is not key:
                self._count(len(text))
            if text in entries:
                raise damaged(f"a dict has the key {quoted(text)} twice")
            entries[text] = item

    def _name(self, module: str, name: str) -> Name:
        text = f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}"
        self._check_name(text)
        return Name(text)

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self._stack = self._stack, self._marked.pop()
        return items

    def _number(self, layout: str) -> Any:
        return struct.unpack(layout, self._read(struct.calcsize(layout)))[0]

    def _line(self) -> str:
        line = self._file.readline(_LONGEST_NAME)
        self._count(len(line))
        if not line.endswith(b"\n"):
            raise ValueError("a name has no end")
        return line[:-1].decode()

    def _read(self, size: int) -> bytes:
        self._count(size)
        data = self._file.read(size)
        if len(data) < size:
            raise damaged("it ends inside its pickle")
        return data

    def _count(self, size: int) -> None:
        self._size += size
        limits.check_header(self._size, self.instructions)


def key_text(key: Any) -> str:
    """A dict's key as a part of a path."""
    if isinstance(key, str):
        return key
    parts = key if isinstance(key, tuple) and len(key) <= _LONGEST_KEY else [key]
    if all(map(_is_short, parts)):
        return str(key)
    raise limits.Unreadable(f"has a dict with the key {quoted(key)}, which cannot be in a path.")


def _is_short(part: Any) -> bool:
    if isinstance(part, str):
        return len(part) <= _LONGEST_NAME
    return part is None or isinstance(part, int | float)


def _callee(item: Any) -> str:
    match item:
        case Name(text) | Reference(("module", Name(text), *_)):  # as PyTorch before 1.6 has it
            return text
        case Call(name):  # a method, which getattr gives
            return f"a result of {name[:_LONGEST_NAME]}"
    raise ValueError("expected something to call")


def _as(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected a {kind.__name__}")
    return value


def _old_string(data: bytes) -> str:
    """Python 2 wrote text and bytes alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")
