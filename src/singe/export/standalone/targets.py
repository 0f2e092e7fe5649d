"""The machines that a model can be exported for."""

from __future__ import annotations

from singe.compiler.cpu import target as cpu_target
from singe.compiler.cpu.target import Target
from singe.core.errors import ArgumentError

WASM = Target(
    "wasm32-unknown-unknown",
    "mvp",
    "+simd128,+bulk-memory,+nontrapping-fptoint,+sign-ext",
    lanes=4,
    registers=16,
    has_fma=False,
    keeps_denormals=True,
)
_CPUS = {
    "x86-64": Target("x86_64", "x86-64", "", lanes=4, registers=16, has_fma=False),
    "avx2": Target("x86_64", "x86-64-v3", "", lanes=8, registers=16, has_fma=True),
    "avx512": Target("x86_64", "x86-64-v4", "", lanes=16, registers=32, has_fma=True),
    "aarch64": Target("aarch64", "generic", "+neon", lanes=4, registers=32, has_fma=True),
}
_ALIASES = {"x86_64": "x86-64", "baseline": "x86-64", "avx-512": "avx512", "arm64": "aarch64"}
_SYSTEMS = {
    "linux": "unknown-linux-gnu",
    "macos": "apple-macosx11.0",
    "windows": "pc-windows-itanium",  # as msvc, without its symbol _fltused, which MinGW lacks
}


def named(name: str | None) -> tuple[str, Target]:
    """The target's full name, such as avx2-linux, and the target."""
    host = cpu_target.host()
    system = (
        "macos" if "apple" in host.triple else "windows" if "windows" in host.triple else "linux"
    )
    cpu = ("avx2" if host.is_x86 else "aarch64") if name is None else str(name).lower()
    if (parts := cpu.rpartition("-"))[2] in _SYSTEMS:
        cpu, _, system = parts
    cpu = _ALIASES.get(cpu, cpu)
    if cpu not in _CPUS:
        raise ArgumentError(
            f"export.c: target must be one of {', '.join(_CPUS)}, got {name!r}. For another "
            f"system than this one, add {', '.join('-' + x for x in _SYSTEMS)}, as in "
            "'aarch64-linux'."
        )
    target = _CPUS[cpu]
    return f"{cpu}-{system}", target._replace(triple=f"{target.triple}-{_SYSTEMS[system]}")
