"""Parsing a pickle without running it.

Nothing is imported or called: a name becomes a `GlobalName` and a call a `PickledCall`, for the
caller to interpret. Python's unpickler is unsafe even with `find_class` restricted: a memo index
or a length can make it allocate gigabytes, and hashing a nested key can overflow its stack.
"""

from __future__ import annotations

import dataclasses
import pickle as opcodes  # only for the names of its instructions
import struct
from collections.abc import Callable, Iterator
from typing import IO, Any

from singe.record import limits
from singe.record.limits import damaged

_LONGEST_NAME = 1000
_LONGEST_INT = 1700  # bytes. Python refuses to print an int that is much longer.
_SHORT = 1000  # bytes of a string that is always kept
_BLOCK = 1 << 20


@dataclasses.dataclass(frozen=True, slots=True)
class GlobalName:
    """A class or function, with its module."""

    text: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class PickledDict:
    """A dict as a list, since a key may be any object and must not be hashed."""

    keys_and_values: list[Any] = dataclasses.field(default_factory=list)

    def items(self) -> Iterator[tuple[Any, Any]]:
        flat = iter(self.keys_and_values)
        return zip(flat, flat, strict=True)


@dataclasses.dataclass(frozen=True, slots=True)
class Skipped:
    """A value that is too large to keep."""

    description: str


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class PickledCall:
    name: str
    arguments: tuple[Any, ...]
    entries: PickledDict | None = None
    """The dict entries that the pickle sets on the result."""
    items: list[Any] | None = None
    """The list items that the pickle appends to the result."""
    state: Any = None

    def __repr__(self) -> str:
        return f"{self.name}(...)"


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class PersistentId:
    """A reference to data that is stored outside the pickle, such as a tensor's storage."""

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
_LONGS = {opcodes.LONG1: "<B", opcodes.LONG4: "<I"}
_EXTENSIONS = {opcodes.EXT1: "<B", opcodes.EXT2: "<H", opcodes.EXT4: "<I"}
_PUTS = {opcodes.BINPUT: "<B", opcodes.LONG_BINPUT: "<I"}
_GETS = {opcodes.BINGET: "<B", opcodes.LONG_BINGET: "<I"}
_TUPLES = {opcodes.EMPTY_TUPLE: 0, opcodes.TUPLE1: 1, opcodes.TUPLE2: 2, opcodes.TUPLE3: 3}


class Parser:
    """Reads the pickles of protocols 2 to 5 that follow one another in a file.

    Sets become lists, and bytes become text.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._room_for_long_strings = limits.HEADER_BYTES
        self._size = 0
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self.instructions = 0
        self.persistent_ids: list[PersistentId] = []

    def parse(self) -> Any:
        self._stack, self._marked, self._memo = [], [], {}
        try:
            while (code := self._read(1)) != opcodes.STOP:
                self.instructions += 1
                if not self._push(code) and not self._arrange(code):
                    raise limits.Unreadable(
                        "is damaged, or has a pickle of a protocol below 2: singe cannot read "
                        f"the instruction {code!r}."
                    )
            return self._stack.pop()
        except (LookupError, ValueError) as error:
            raise damaged(f"its pickle is malformed at byte {self._size}") from error

    def _push(self, code: bytes) -> bool:
        """Run an instruction that pushes a value. False if `code` is not one."""
        value: Any
        if code in _GETS:
            value = self._memo[self._number(_GETS[code])]
        elif code in _NUMBERS:
            value = self._number(_NUMBERS[code])
        elif code in _STRINGS:
            value = self._string(_STRINGS[code], _utf8)
        elif code in _TUPLES:
            value = tuple(self._pop(_TUPLES[code]))
        elif code == opcodes.TUPLE:
            value = tuple(self._pop_marked())
        elif code in _CONSTANTS:
            value = _CONSTANTS[code]
        elif code in (opcodes.REDUCE, opcodes.NEWOBJ):
            name, arguments = self._pop(2)
            value = PickledCall(_callee(name), _as(tuple, arguments))
        elif code == opcodes.NEWOBJ_EX:
            name, *arguments = self._pop(3)
            value = PickledCall(_callee(name), tuple(arguments))
        elif code == opcodes.OBJ:  # an instance of a classic class of Python 2
            name, *arguments = self._pop_marked()
            value = PickledCall(_callee(name), tuple(arguments))
        elif code == opcodes.BINPERSID:
            value = PersistentId(self._stack.pop())
            self.persistent_ids.append(value)
        elif code == opcodes.EMPTY_DICT:
            value = PickledDict()
        elif code in (opcodes.EMPTY_LIST, opcodes.EMPTY_SET):
            value = []
        elif code == opcodes.FROZENSET:
            value = self._pop_marked()
        elif code == opcodes.GLOBAL:
            value = _name(self._line(), self._line())
        elif code == opcodes.STACK_GLOBAL:
            value = _name(*(_as(str, part) for part in self._pop(2)))
        elif code in _EXTENSIONS:
            value = GlobalName(
                f"the class of extension instruction {self._number(_EXTENSIONS[code])}"
            )
        elif code in _LONGS:
            value = self._long(self._number(_LONGS[code]))
        elif code == opcodes.INT:  # Python 2 wrote ints of 33 to 64 bits as text
            value = int(self._line())
        elif code in _BYTES:
            value = self._string(_BYTES[code], _latin1)
        elif code in _OLD_STRINGS:
            value = self._string(_OLD_STRINGS[code], _old_string)
        else:
            return False
        self._stack.append(value)
        return True

    def _arrange(self, code: bytes) -> bool:
        """Run an instruction that moves values or fills a container. False if it is not one."""
        if code in _PUTS:
            self._memo[self._number(_PUTS[code])] = self._stack[-1]
        elif code == opcodes.MEMOIZE:
            self._memo[len(self._memo)] = self._stack[-1]
        elif code == opcodes.MARK:
            self._marked.append(self._stack)
            self._stack = []
        elif code in (opcodes.SETITEM, opcodes.SETITEMS):
            items = self._pop(2) if code == opcodes.SETITEM else self._pop_marked()
            target = self._stack[-1]
            if isinstance(target, PickledCall):
                target.entries = target.entries or PickledDict()
                target = target.entries
            if len(items) % 2:
                raise ValueError("a key has no value")
            _as(PickledDict, target).keys_and_values += items
        elif code in (opcodes.APPEND, opcodes.APPENDS, opcodes.ADDITEMS):
            items = self._pop(1) if code == opcodes.APPEND else self._pop_marked()
            target = self._stack[-1]
            if isinstance(target, PickledCall):
                target.items = target.items or []
                target = target.items
            _as(list, target).extend(items)
        elif code == opcodes.BUILD:
            state = self._stack.pop()
            _as(PickledCall, self._stack[-1]).state = state
        elif code == opcodes.POP:  # after a tuple that holds itself, or a call that sets state
            self._pop(1) if self._stack else self._pop_marked()
        elif code == opcodes.POP_MARK:
            self._pop_marked()
        elif code in (opcodes.PROTO, opcodes.FRAME):
            self._read(1 if code == opcodes.PROTO else 8)
        else:
            return False
        return True

    def _string(self, layout: str, decode: Callable[[bytes], str]) -> str | Skipped:
        """The elements of a NumPy array are a string too, and may take gigabytes."""
        size = self._number(layout)
        if size <= _SHORT:
            return decode(self._read(size))
        if size > self._room_for_long_strings:
            return self._skip(size, f"a string beyond the limit of {limits.HEADER_BYTES >> 20} MiB")
        self._room_for_long_strings -= size
        return decode(self._take(size))

    def _long(self, size: int) -> int | Skipped:
        if size > _LONGEST_INT:
            return self._skip(size, f"an int of {size:,} bytes")
        return int.from_bytes(self._read(size), "little", signed=True)

    def _skip(self, size: int, description: str) -> Skipped:
        for start in range(0, size, _BLOCK):
            if not self._file.read(min(_BLOCK, size - start)):
                raise damaged(f"it ends inside {description}")
        return Skipped(description)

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
        return self._take(size)

    def _take(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise damaged("it ends inside its pickle")
        return data

    def _count(self, size: int) -> None:
        self._size += size
        limits.check_header(self._size, self.instructions)


def _name(module: str, name: str) -> GlobalName:
    return GlobalName(f"{module[:_LONGEST_NAME]}.{name[:_LONGEST_NAME]}")


def _callee(item: Any) -> str:
    match item:
        case GlobalName(text) | PersistentId(
            ("module", GlobalName(text), *_)
        ):  # as PyTorch before 1.6 has it
            return text
        case PickledCall(name):  # a method, which getattr gives
            return f"a result of {name[:_LONGEST_NAME]}"
    raise ValueError("expected something to call")


def _as(kind: type, value: Any) -> Any:
    if not isinstance(value, kind):
        raise ValueError(f"expected a {kind.__name__}")
    return value


def _utf8(data: bytes) -> str:
    return data.decode(errors="surrogatepass")


def _latin1(data: bytes) -> str:
    return data.decode("latin-1")


def _old_string(data: bytes) -> str:
    """Python 2 wrote text and bytes alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")
