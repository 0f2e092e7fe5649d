"""The functions of the C library that generated code may call. The linker refuses any other."""

import ctypes
import functools
import sys

STACK_PROBE = "__chkstk"
"""Windows only. LLVM calls it in a function whose stack frame is larger than a page."""
FUNCTIONS = frozenset({"memcpy", "memmove", "memset", STACK_PROBE})
"""LLVM may turn any copy or fill into one of these calls."""


@functools.cache
def address(name: str) -> int:
    if sys.platform != "win32":
        function = ctypes.CDLL(None)[name]
    else:
        function = ctypes.CDLL("ntdll" if name == STACK_PROBE else "ucrtbase")[name]
    return ctypes.cast(function, ctypes.c_void_p).value or 0
