"""Whether an x86 CPU has the instructions that a standalone program was compiled for."""

from __future__ import annotations

from llvmlite import ir

from singe.compiler.cpu.codegen.scalars import I32, I64, Value, Variable, index
from singe.compiler.cpu.codegen.words import WordBuilder

_EBX = 32
"""`cpuid` below gives ECX in the low half of a word, and EBX in the high half."""


def _mask(*bits: int, shift: int = 0) -> int:
    return sum(1 << bit + shift for bit in bits)


# SSE3, SSSE3, FMA, CMPXCHG16B, SSE4.1, SSE4.2, MOVBE, POPCNT, XSAVE, OSXSAVE, AVX and F16C.
_LEAF_1 = _mask(0, 9, 12, 13, 19, 20, 22, 23, 26, 27, 28, 29)
_LEAF_80000001 = _mask(0, 5)  # LAHF and LZCNT
_LEAF_7 = {
    "x86-64-v3": _mask(3, 5, 8, shift=_EBX),  # BMI1, AVX2 and BMI2
    "x86-64-v4": _mask(3, 5, 8, 16, 17, 28, 30, 31, shift=_EBX),  # AVX-512 F, DQ, CD, BW and VL
}
_SAVED_REGISTERS = {"x86-64-v3": _mask(1, 2), "x86-64-v4": _mask(1, 2, 5, 6, 7)}
"""The bits of XCR0 with which the operating system says that it keeps the wide registers."""

# LLVM has no intrinsic for this, and llvmlite can assemble text only for the CPU that it runs on.
_CPUID = (
    "53"  # push rbx
    "89F8"  # mov eax, edi
    "31C9"  # xor ecx, ecx
    "0FA2"  # cpuid
    "4889D8"  # mov rax, rbx
    "48C1E020"  # shl rax, 32
    "4809C8"  # or rax, rcx
    "5B"  # pop rbx
    "C3"  # ret
)


class _Cpuid(ir.Function):  # type: ignore[misc]
    def __init__(self, module: ir.Module) -> None:
        super().__init__(module, ir.FunctionType(I64, [I32]), "cpuid")
        self.calling_convention = "x86_64_sysvcc"

    def descr(self, buf: list[str]) -> None:
        code = bytes.fromhex(_CPUID)
        prologue = ir.Constant(ir.ArrayType(ir.IntType(8), len(code)), bytearray(code))
        # Without the `ret`, which is never reached, LLVM might take it not to return.
        buf.append(
            f"define x86_64_sysvcc i64 @cpuid(i32) naked noinline nounwind prologue {prologue} "
            "{ ret i64 0 }\n"
        )


def is_needed(cpu: str) -> bool:
    return cpu in _LEAF_7


def is_supported(f: WordBuilder) -> Value:
    """This makes `f` a function that any x86-64 CPU can run."""
    f.function.attributes.update({'"target-cpu"="x86-64"', '"target-features"="+xsave"'})
    module, cpu = f.function.module, f.target.cpu
    cpuid = _Cpuid(module)
    # In a virtual machine `cpuid` takes microseconds, so a yes is remembered.
    known = ir.GlobalVariable(module, I64, "is_supported")
    known.linkage, known.initializer, known.align = "internal", index(0), 8

    def has(bits: Value, wanted: int) -> Value:
        return f.compare("==", f.ir.and_(bits, index(wanted)), wanted)

    def leaf(number: int) -> Value:
        return f.ir.call(cpuid, [I32(number)])

    answer = Variable(f, f.is_set(f.read(known, 0)))
    # Leaf 1 goes first, since only a CPU with XSAVE has leaf 7 and `xgetbv`.
    with f.ir.if_then(f.ir.not_(answer.get()), likely=False), f.ir.if_then(has(leaf(1), _LEAF_1)):
        is_saved = has(f.call("llvm.x86.xgetbv", I64, I32(0)), _SAVED_REGISTERS[cpu])
        has_rest = f.ir.and_(has(leaf(7), _LEAF_7[cpu]), has(leaf(0x80000001), _LEAF_80000001))
        answer.set(f.ir.and_(is_saved, has_rest))
        f.publish(known, 0, f.ir.zext(answer.get(), I64))
    return answer.get()
