"""Links an object file into one block of code and constants that runs from any page.

LLVM's JIT linker maps each section separately, and aborts the process if the system puts two of
them further apart than an instruction can reach. Here every relocation is resolved inside the
block, before it has an address. A call to the C library goes to a stub in the block, which jumps
through a full 64-bit address.
"""

from __future__ import annotations

import json
import struct
from typing import NamedTuple

from singe.compiler.cpu.runtime import c_library, object_files
from singe.compiler.cpu.runtime.object_files import Kind, LinkError

# Each is followed by the address that it jumps to. A call may overwrite x16 in every Arm ABI.
_X86_STUB = bytes.fromhex("ff2502000000 cccc")  # jmp [rip + 2]
_ARM_STUB = struct.pack("<II", 0x58000050, 0xD61F0200)  # ldr x16, .+8; br x16


class Image(NamedTuple):
    code: bytes
    exports: dict[str, int]
    """The offset of each function."""
    imports: dict[str, int]
    """For each C function, the offset of the 8 bytes that must hold its address."""

    def to_bytes(self) -> bytes:
        return json.dumps([self.exports, self.imports]).encode() + b"\n" + self.code

    @classmethod
    def from_bytes(cls, data: bytes) -> Image:
        header, _, code = data.partition(b"\n")
        return cls(code, *json.loads(header))


def link(object_code: bytes) -> Image:
    """Only the sections that the functions refer to are kept, which leaves out unwind tables."""
    file = object_files.read(object_code)
    code, starts, stubs, pending = bytearray(), dict[int, int](), dict[str, int](), list[int]()

    def append(data: bytes, alignment: int) -> int:
        code.extend(bytes(-len(code) % alignment) + data)
        return len(code) - len(data)

    def offset_of(symbol: object_files.Symbol) -> int:
        name, section, offset = symbol
        if section is None:
            if name not in c_library.FUNCTIONS:
                raise LinkError(f"cannot link a kernel: it calls the unknown function {name}.")
            if name not in stubs:
                stubs[name] = append((_X86_STUB if file.is_x86 else _ARM_STUB) + bytes(8), 16)
            return stubs[name]
        if section not in starts:
            starts[section] = append(file.sections[section].data, file.sections[section].alignment)
            pending.append(section)
        return starts[section] + offset

    exports = {symbol.name: offset_of(symbol) for symbol in file.exports}
    for section in pending:
        for offset, kind, symbol, addend in file.sections[section].relocations:
            _patch(code, starts[section] + offset, kind, offset_of(symbol) + addend)
    return Image(bytes(code), exports, {name: start + 8 for name, start in stubs.items()})


def _patch(code: bytearray, place: int, kind: Kind, target: int) -> None:
    (word,) = struct.unpack_from("<I", code, place)
    match kind:
        case Kind.PC32:
            word = _field(target - place, 32)
        case Kind.BRANCH26:
            word = word & 0xFC000000 | _field(target - place >> 2, 26)
        case Kind.PAGE21:
            pages = _field((target >> 12) - (place >> 12), 21)
            word = word & 0x9F00001F | (pages & 3) << 29 | pages >> 2 << 5
        case Kind.LOW12:
            word = (
                word & 0xFFC003FF | (target & 0xFFF) >> object_files.page_offset_shift(word) << 10
            )
    struct.pack_into("<I", code, place, word)


def _field(distance: int, bits: int) -> int:
    if not -(1 << bits - 1) <= distance < 1 << bits - 1:
        raise LinkError(f"cannot link a kernel: it is too large for an offset of {bits} bits.")
    return distance % (1 << bits)
