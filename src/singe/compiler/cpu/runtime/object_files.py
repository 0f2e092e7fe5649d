"""Reads the object files that LLVM emits, in ELF, COFF and Mach-O, for x86-64 and AArch64."""

from __future__ import annotations

import enum
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from singe.core.errors import SingeError


class LinkError(SingeError):
    """LLVM emitted something that the linker does not support. This is a bug in singe."""


class Kind(enum.Enum):
    """The supported relocations. None changes when all sections move by a multiple of 4 KiB."""

    PC32 = enum.auto()  # x86-64: the distance from the field to the target
    BRANCH26 = enum.auto()  # AArch64's b and bl: the distance in instructions
    PAGE21 = enum.auto()  # AArch64's adrp: the distance in pages of 4 KiB
    LOW12 = enum.auto()  # the add or load after an adrp: the target's offset in its page


class Symbol(NamedTuple):
    name: str
    section: int | None
    """None for a function of the C library."""
    offset: int


class Relocation(NamedTuple):
    offset: int
    kind: Kind
    symbol: Symbol
    addend: int


class Section(NamedTuple):
    data: bytes
    alignment: int
    relocations: Iterator[Relocation]
    """Decoded on demand, since unwind tables have other kinds and are never loaded."""


class ObjectFile(NamedTuple):
    is_x86: bool
    sections: list[Section]
    exports: list[Symbol]


def read(data: bytes) -> ObjectFile:
    if data.startswith(b"\x7fELF"):
        return _read_elf(data)
    return _read_mach_o(data) if data.startswith(b"\xcf\xfa\xed\xfe") else _read_coff(data)


def page_offset_shift(instruction: int) -> int:
    """An AArch64 load counts its offset in units of its size, and an add counts in bytes."""
    if instruction & 0x3B000000 != 0x39000000:
        return 0
    return 4 if instruction & 0x04800000 == 0x04800000 else instruction >> 30


_ELF_KINDS = {
    **dict.fromkeys([2, 4], Kind.PC32),  # R_X86_64_PC32 and PLT32
    **dict.fromkeys([282, 283], Kind.BRANCH26),  # R_AARCH64_JUMP26 and CALL26
    275: Kind.PAGE21,  # R_AARCH64_ADR_PREL_PG_HI21
    **dict.fromkeys([277, 278, 284, 285, 286, 299], Kind.LOW12),  # ADD and LDST*_ABS_LO12_NC
}


def _read_elf(data: bytes) -> ObjectFile:
    machine, first, count = struct.unpack_from("<18xH20xQ12xH", data)
    headers = list(_records(data, "<4xI16xQQIIQ8x", first, count))
    symbols, exports, tables = list[Symbol](), list[Symbol](), {}
    for kind, start, size, link, info, _ in headers:
        if kind == 4:  # SHT_RELA
            tables[info] = start, size // 24
        elif kind == 2:  # SHT_SYMTAB, whose global symbols begin at `info`
            for name, section, value in _records(data, "<I2xHQ8x", start, size // 24):
                symbols.append(Symbol(_text(data, headers[link][1] + name), section or None, value))
            exports = [symbol for symbol in symbols[info:] if symbol.section is not None]

    def relocations(start: int, count: int) -> Iterator[Relocation]:
        for offset, kind, symbol, addend in _records(data, "<QIIq", start, count):
            yield Relocation(offset, _kind(_ELF_KINDS, kind, "ELF"), symbols[symbol], addend)

    sections = [
        Section(data[start : start + size], alignment or 1, relocations(*tables.get(n, (0, 0))))
        for n, (_, start, size, _, _, alignment) in enumerate(headers)
    ]
    return ObjectFile(machine == 62, sections, exports)


_COFF_X86_KINDS = {4: Kind.PC32}  # IMAGE_REL_AMD64_REL32
# IMAGE_REL_ARM64_BRANCH26, PAGEBASE_REL21, PAGEOFFSET_12A and PAGEOFFSET_12L
_COFF_ARM_KINDS = {3: Kind.BRANCH26, 4: Kind.PAGE21, 6: Kind.LOW12, 7: Kind.LOW12}


def _read_coff(data: bytes) -> ObjectFile:
    machine, count, table, entries = struct.unpack_from("<HH4xII", data)
    is_x86, strings = machine == 0x8664, table + 18 * entries
    symbols, exports, following = dict[int, Symbol](), [], 0
    for number, entry in enumerate(_records(data, "<8sIhHBB", table, entries)):
        if number == following:  # the others are auxiliary records
            name, value, section, kind, storage, auxiliary = entry
            place = strings + int.from_bytes(name[4:], "little")
            text = _text(name + b"\0", 0) if name[0] else _text(data, place)
            symbols[number] = Symbol(text, section - 1 if section > 0 else None, value)
            if section > 0 and (kind, storage) == (0x20, 2):  # an external function
                exports.append(symbols[number])
            following += 1 + auxiliary

    def relocations(body: int, start: int, count: int, flags: int) -> Iterator[Relocation]:
        if flags & 0x01000000:  # IMAGE_SCN_LNK_NRELOC_OVFL: the first record holds the count
            start, count = start + 10, _word(data, start) - 1
        for offset, symbol, number in _records(data, "<IIH", start, count):
            kind = _kind(_COFF_X86_KINDS if is_x86 else _COFF_ARM_KINDS, number, "COFF")
            addend = _coff_addend(kind, _word(data, body + offset))
            yield Relocation(offset, kind, symbols[symbol], addend)

    sections = [
        Section(
            data[body : body + size],
            1 << (flags >> 20 & 15 or 5) - 1,
            relocations(body, start, length, flags),
        )
        for size, body, start, length, flags in _records(data, "<16xIII4xH2xI", 20, count)
    ]
    return ObjectFile(is_x86, sections, exports)


def _coff_addend(kind: Kind, word: int) -> int:
    """COFF keeps an addend in the field that the relocation will overwrite."""
    match kind:
        case Kind.PC32:
            return _signed(word, 32) - 4
        case Kind.BRANCH26:
            return 4 * _signed(word, 26)
        case Kind.PAGE21:
            return _signed(word >> 3 & ~3 | word >> 29 & 3, 21)
        case Kind.LOW12:
            return (word >> 10 & 0xFFF) << page_offset_shift(word)


# X86_64_RELOC_SIGNED, BRANCH, and SIGNED_1, _2 and _4
_MACH_O_X86_KINDS = dict.fromkeys([1, 2, 6, 7, 8], Kind.PC32)
# ARM64_RELOC_BRANCH26, PAGE21 and PAGEOFF12
_MACH_O_ARM_KINDS = {2: Kind.BRANCH26, 3: Kind.PAGE21, 4: Kind.LOW12}
_MACH_O_ADDEND = 10  # ARM64_RELOC_ADDEND, which applies to the record after it


def _read_mach_o(data: bytes) -> ObjectFile:
    machine, count = struct.unpack_from("<4xI8xI", data)
    is_x86, commands, position = machine == 0x01000007, {}, 32
    for _ in range(count):
        commands[_word(data, position)] = position
        position += _word(data, position + 4)
    segment, table = commands[0x19], commands[0x2]  # LC_SEGMENT_64 and LC_SYMTAB
    headers = list(_records(data, "<32xQQIIII16x", segment + 72, _word(data, segment + 64)))
    first, entries, strings = struct.unpack_from("<8xIII", data, table)
    symbols, exports = [], []
    for name, kind, section, address in _records(data, "<IBB2xQ", first, entries):
        text = _text(data, strings + name).removeprefix("_")  # which C names have here
        place = (section - 1, address - headers[section - 1][0]) if section else (None, 0)
        symbols.append(Symbol(text, *place))
        if section and kind & 1:  # N_EXT
            exports.append(symbols[-1])

    def relocations(address: int, body: int, start: int, count: int) -> Iterator[Relocation]:
        addend = 0
        for offset, fields in _records(data, "<II", start, count):
            target, names_symbol, number = fields & 0xFFFFFF, fields >> 27 & 1, fields >> 28
            if number == _MACH_O_ADDEND:
                addend = _signed(target, 24)
                continue
            kind = _kind(_MACH_O_X86_KINDS if is_x86 else _MACH_O_ARM_KINDS, number, "Mach-O")
            if is_x86:
                addend = _signed(_word(data, body + offset), 32) - 4
            if names_symbol:
                yield Relocation(offset, kind, symbols[target], addend)
            else:  # the field holds the distance to the target in the file's own layout
                addend += address + offset + 4 - headers[target - 1][0]
                yield Relocation(offset, kind, Symbol("", target - 1, 0), addend)
            addend = 0

    sections = [
        Section(data[body : body + size], 1 << alignment, relocations(address, body, start, length))
        for address, size, body, alignment, start, length in headers
    ]
    return ObjectFile(is_x86, sections, exports)


def _kind(kinds: Mapping[int, Kind], number: int, format: str) -> Kind:
    if number not in kinds:
        raise LinkError(f"cannot link a kernel: it has a relocation of type {number} in {format}.")
    return kinds[number]


def _records(data: bytes, layout: str, start: int, count: int) -> Iterator[tuple[Any, ...]]:
    return struct.iter_unpack(layout, data[start : start + count * struct.calcsize(layout)])


def _text(data: bytes, start: int) -> str:
    return data[start : data.index(0, start)].decode()


def _word(data: bytes, start: int) -> int:
    return int.from_bytes(data[start : start + 4], "little")


def _signed(value: int, bits: int) -> int:
    """The low bits of a value, in two's complement."""
    half = 1 << bits - 1
    return (value + half) % (2 * half) - half
