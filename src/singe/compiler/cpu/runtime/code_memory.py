"""Executable memory. It is written first and then protected, so it is never both at once.

LLVM's own JIT does the same on every system. On macOS that needs no MAP_JIT, which is for pages
that are writable and executable together.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import platform
import sys
import weakref
from ctypes import c_size_t, c_void_p

if sys.platform == "win32":
    _COMMIT_AND_RESERVE, _RELEASE, _READ_WRITE, _EXECUTE_READ = 0x3000, 0x8000, 0x04, 0x20
    _kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
    _kernel32.VirtualAlloc.restype = _kernel32.GetCurrentProcess.restype = c_void_p

    class CodeMemory:
        """A copy of some code at the start of a page, which is unmapped with this object."""

        def __init__(self, code: bytes | bytearray) -> None:
            size, previous = c_size_t(len(code)), ctypes.byref(ctypes.c_uint32())
            self.address: int = _kernel32.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _READ_WRITE)
            if not self.address:
                raise ctypes.WinError(ctypes.get_last_error())
            start = c_void_p(self.address)
            weakref.finalize(self, _kernel32.VirtualFree, start, None, _RELEASE).atexit = False
            ctypes.memmove(start, bytes(code), len(code))
            if not _kernel32.VirtualProtect(start, size, _EXECUTE_READ, previous):
                raise ctypes.WinError(ctypes.get_last_error())
            _kernel32.FlushInstructionCache(c_void_p(_kernel32.GetCurrentProcess()), start, size)

else:

    class CodeMemory:
        """A copy of some code at the start of a page, which is unmapped with this object."""

        def __init__(self, code: bytes | bytearray) -> None:
            self._pages = mmap.mmap(-1, len(code), mmap.MAP_PRIVATE)
            self._pages.write(code)
            self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
            start, size = c_void_p(self.address), c_size_t(len(code))
            if _library(None).mprotect(start, size, mmap.PROT_READ | mmap.PROT_EXEC):
                raise OSError(ctypes.get_errno(), "cannot make compiled code executable")
            # An Arm core's instruction cache does not see what was written as data.
            if sys.platform == "darwin":
                _library(None).sys_icache_invalidate(start, size)
            elif platform.machine() == "aarch64":
                _library("libgcc_s.so.1")["__clear_cache"](
                    start, c_void_p(self.address + len(code))
                )

    @functools.cache
    def _library(name: str | None) -> ctypes.CDLL:
        return ctypes.CDLL(name, use_errno=True)
