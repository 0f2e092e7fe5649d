"""Object files for every platform, their relocations, and the code that is linked from them."""

import ctypes
import functools
import math
import mmap
import sys
import types

import numpy as np
import pytest
from llvmlite import binding, ir
from support import maths, random_graphs, single_kernels

import singe
from singe import nn
from singe.backends import devices
from singe.backends.numpy import NumpyBackend
from singe.compiler import single_ops
from singe.compiler.cpu import target
from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.scalars import F32, I8, I64, POINTER, VOID
from singe.compiler.cpu.runtime import (
    c_library,
    code_memory,
    emitting,
    linker,
    linking,
    object_files,
)
from singe.compiler.cpu.runtime.object_files import Kind, LinkError
from singe.core.ops import Op

X86 = {
    "ELF": "x86_64-unknown-linux-gnu",
    "COFF": "x86_64-pc-windows-msvc",
    "Mach-O": "x86_64-apple-darwin24.0.0",
}
ARM = {
    "ELF": "aarch64-unknown-linux-gnu",
    "COFF": "aarch64-pc-windows-msvc",
    "Mach-O": "arm64-apple-darwin24.0.0",
}
# The oldest x86 has no rounding instructions, for which LLVM would call the C library.
TARGETS = {
    "x86-ELF": target.Target(X86["ELF"], "skylake-avx512", "", 16, 32, True),
    "x86-COFF": target.Target(X86["COFF"], "haswell", "+avx2", 8, 16, True),
    "x86-Mach-O": target.Target(X86["Mach-O"], "haswell", "+avx2", 8, 16, True),
    "oldest-x86-COFF": target.Target(X86["COFF"], "x86-64", "", 4, 16, False),
    "Arm-ELF": target.Target(ARM["ELF"], "generic", "+neon", 4, 32, True),
    "Arm-COFF": target.Target(ARM["COFF"], "neoverse-n1", "", 4, 32, True),
    "Arm-Mach-O": target.Target(ARM["Mach-O"], "apple-m1", "", 4, 32, True),
}
BINARY = [*sorted(maths.BINARY), "copysign"]
UNARY = [name for name in (*maths.BOUNDS, *maths.EXACT) if name not in BINARY]
FILL = """
define void @kernel(ptr %start, i64 %count) nounwind {
  call void @llvm.memset.p0.i64(ptr %start, i8 7, i64 %count, i1 false)
  ret void
}
"""


def float_functions(x):
    """Constant operands too, for which LLVM knows other functions to call."""
    return [
        *(getattr(singe, name)(x + 1 if name == "acosh" else x) for name in UNARY),
        *(getattr(singe, name)(x, 1 - x) for name in BINARY),
        *(2**x, 10**x, x**-1, x**0.5, x ** singe.full_like(x, 2.0)),
    ]


def fractions(dtype, device="cpu"):
    return singe.tensor(np.linspace(0.05, 0.9, 19), dtype, device)


def conversions(x):
    kinds = (singe.float16, singe.bfloat16, singe.float64, singe.int8, singe.int64, singe.uint8)
    return [(x.astype(kind) // x[::-1].astype(kind)).astype(x.dtype) for kind in kinds]


def layers(images, weight, labels):
    features = nn.gelu(nn.conv2d(images, weight)).mean((2, 3))
    kept = singe.random.bernoulli(features.shape, 0.5)
    loss = nn.cross_entropy(singe.where(kept, features, 0) @ features.T, labels)
    return (
        loss,
        singe.argsort(features),
        singe.cumulative_sum(features, axis=0),
        features.at[labels].set(0),
    )


@pytest.mark.parametrize("name", TARGETS)
def test_no_relocation_depends_on_where_code_is_mapped(name, monkeypatch, tmp_path):
    """The code is generated and read, and is not run."""
    chosen, objects, link = TARGETS[name], [], linker.link
    monkeypatch.setenv("SINGE_CACHE", str(tmp_path))
    monkeypatch.setattr(devices.backend_of("cpu"), "target", chosen)
    monkeypatch.setattr(linker, "link", lambda code: objects.append(code) or link(code))
    monkeypatch.setattr(c_library, "address", lambda name: 0)
    monkeypatch.setattr(single_ops.SingleOp, "__call__", lambda *arrays: [True])

    linking.driver_library(chosen)
    for dtype in (singe.float32, singe.float64):
        singe.jit(float_functions).explain(fractions(dtype))
    singe.jit(conversions).explain(fractions(singe.float32))
    singe.jit(layers).explain(singe.ones((2, 3, 9, 9)), singe.ones((8, 3, 3, 3)), singe.arange(2))
    x = np.ones(100, np.float32)
    calls = [kind(np.random.default_rng(0)) for kind in single_kernels.KINDS]
    calls += [(Op.ERF, [x], x.shape, singe.float32, None)]
    for call in calls:
        assert single_ops.run(chosen, NumpyBackend(), *call)

    kinds, called = set(), set()
    for code in objects:
        file = object_files.read(code)
        (text,) = {symbol.section for symbol in file.exports}
        for _, kind, symbol, _ in file.sections[text].relocations:
            kinds.add(kind)
            if symbol.section is None:  # it is far away, so only a stub can reach it
                assert kind in (Kind.PC32, Kind.BRANCH26)
                called.add(symbol.name)
            elif symbol.section != text:  # constants hold no addresses
                assert not list(file.sections[symbol.section].relocations)
    assert kinds == ({Kind.PC32} if chosen.is_x86 else {Kind.BRANCH26, Kind.PAGE21, Kind.LOW12})
    assert called <= {"memcpy", "memmove", "memset", c_library.STACK_PROBE}
    assert len(objects) > 15


def object_of(text, chosen, **options):
    module = binding.parse_assembly(text)
    emitting.target_machine(chosen)
    machine = binding.Target.from_triple(chosen.triple).create_target_machine(**options)
    return machine.emit_object(module)


@pytest.mark.parametrize("name", TARGETS)
def test_an_absolute_address_is_refused(name):
    text = """
    @number = internal constant i64 7
    @pointer = internal constant ptr @number
    define ptr @kernel() { ret ptr @pointer }
    """
    with pytest.raises(LinkError, match="relocation of type"):
        linker.link(object_of(text, TARGETS[name], reloc="pic", codemodel="small"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_function_outside_the_table_is_refused(name):
    text = "declare void @exp10f()\n define void @kernel() { call void @exp10f()\n ret void }"
    with pytest.raises(LinkError, match="unknown function exp10f"):
        linker.link(object_of(text, TARGETS[name], reloc="pic", codemodel="small"))


def test_every_function_in_the_table_exists_here():
    names = c_library.FUNCTIONS - (set() if sys.platform == "win32" else {c_library.STACK_PROBE})
    assert all(c_library.address(name) for name in names)


@pytest.mark.parametrize("name", TARGETS)
def test_a_call_to_the_c_library_goes_through_a_stub(name):
    image = linker.link(object_of(FILL, TARGETS[name], reloc="pic", codemodel="small"))
    assert list(image.imports) == ["memset"]


def formats_that_run_here():
    """Those whose calling convention is this system's, as far as kernels use it."""
    if not target.host().is_x86:
        return list(ARM.values())
    return [X86["COFF"]] if sys.platform == "win32" else [X86["ELF"], X86["Mach-O"]]


@functools.cache
def arm_return():
    return code_memory.CodeMemory(bytes.fromhex("c0035fd6"))  # ret


@pytest.fixture(params=formats_that_run_here())
def runnable(request, monkeypatch):
    chosen = target.host()._replace(triple=request.param)
    if chosen.triple == ARM["COFF"]:  # other systems have no stack probe, and need none
        probes, address = {c_library.STACK_PROBE: arm_return().address}, c_library.address
        monkeypatch.setattr(c_library, "address", lambda name: probes.get(name) or address(name))
    monkeypatch.setattr(devices.backend_of("cpu"), "target", chosen)
    return chosen


@pytest.mark.parametrize(("dtype", "tolerance"), [(singe.float32, 1e-6), (singe.float64, 1e-14)])
def test_every_float_function_runs(runnable, dtype, tolerance):
    found = singe.jit(float_functions)(fractions(dtype))
    expected = float_functions(fractions(dtype, "numpy"))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=tolerance, strict=True)


def test_a_call_to_the_c_library_runs(runnable):
    code = object_of(FILL, runnable, reloc="pic", codemodel="small")
    library, x = linking.Library(linker.link(code)), np.zeros(5, np.uint8)
    kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    kind(library.addresses["kernel"])(x.ctypes.data, 3)
    assert x.tolist() == [7, 7, 7, 0, 0]


def test_random_programs_run(runnable):
    for seed in range(3):
        random_graphs.check(seed)


def load(builder):
    builder.ir.ret_void()
    (code,) = emitting.object_codes([lambda: builder.function.module], builder.target)
    return linking.Library(linker.link(code))


def test_constants_on_later_pages_are_found(runnable):
    b, values = Builder(ir.Module(), "kernel", VOID, [POINTER], runnable), np.sqrt(np.arange(1600))
    for start in range(0, len(values), 4):
        place = b.at(b.function.args[0], F32, start)
        constant = ir.Constant(ir.VectorType(F32, 4), values[start : start + 4].tolist())
        b.store(place, b.ir.fadd(b.load(place, F32, 4, 4), constant), 4)
    library, sums = load(b), np.zeros(len(values), np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.addresses["kernel"])(sums.ctypes.data)
    np.testing.assert_array_equal(sums, values.astype(np.float32))


def test_a_stack_frame_of_many_pages_runs():
    """Windows probes the stack, through a call that must leave every register alone."""
    b = Builder(ir.Module(), "kernel", VOID, [POINTER, I64], target.host())
    frame, (output, count) = b.entry.alloca(I8, 100_000), b.function.args
    b.call("memset", POINTER, frame, ir.IntType(32)(7), count)
    b.call("memcpy", POINTER, output, frame, count)
    library, sevens = load(b), np.zeros(100_000, np.uint8)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library.addresses["kernel"])
    run(sevens.ctypes.data, len(sevens))
    assert (sevens == 7).all()


@pytest.mark.skipif(sys.platform == "win32", reason="has no mprotect")
@pytest.mark.parametrize("system", ["darwin", "linux"])
def test_on_arm_code_is_written_then_protected_then_flushed(system, monkeypatch):
    """With a mock of the C library, since neither x86 nor an emulator needs the flush."""
    calls = []

    class Library:
        def __getitem__(self, name):
            def call(start, *rest):
                assert ctypes.string_at(start, 4) == b"code"
                calls.append((name, *(getattr(x, "value", x) for x in rest)))

            return call

        __getattr__ = __getitem__

    monkeypatch.setattr(code_memory, "sys", types.SimpleNamespace(platform=system))
    monkeypatch.setattr(code_memory.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(code_memory, "_library", lambda name: Library())
    address = code_memory.CodeMemory(b"code").address
    flush = ("sys_icache_invalidate", 4) if system == "darwin" else ("__clear_cache", address + 4)
    assert calls == [("mprotect", 4, mmap.PROT_READ | mmap.PROT_EXEC), flush]
    assert address % 4096 == 0


def test_compiling_beside_huge_arrays():
    """Each array pushes the next mapping gigabytes away. Their pages are never touched."""
    held = []
    for n in range(3):
        held.append(np.empty(3 << 30, np.uint8))
        y = singe.jit(lambda x, n=n: singe.sin(x) * (n + 0.37))(singe.tensor(1.0))
        assert y.item() == pytest.approx(math.sin(1) * (n + 0.37))
