"""The functions of the C library that generated code may call. The linker refuses any other."""

import ctypes
import functools
import sys

from singe.core.ops import ELEMENTWISE

_MATH = (
    *(row.c for row in ELEMENTWISE.values() if row.c),
    "fmod",
    *("floor", "rint"),  # LLVM calls these on an x86 without SSE4.1
)
STACK_PROBE = "__chkstk"
"""Windows only. LLVM calls it in a function whose stack frame is larger than a page."""
FUNCTIONS = frozenset(
    {
        *_MATH,
        *(f"{name}f" for name in _MATH),
        *("memcpy", "memmove", "memset"),  # LLVM assumes these on every platform
        STACK_PROBE,
    }
)


@functools.cache
def address(name: str) -> int:
    if sys.platform != "win32":
        function = ctypes.CDLL(None)[name]
    elif name == STACK_PROBE:
        function = ctypes.CDLL("ntdll")[name]
    else:  # hypotf is an inline function of Microsoft's math.h
        function = ctypes.CDLL("ucrtbase")["_hypotf" if name == "hypotf" else name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
