"""The driver's functions, made callable from Python."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from singe.compiler.cpu import abi, target
from singe.compiler.cpu.runtime import buffers, linking
from singe.core.backend import Array

_METH_FASTCALL = 0x80
_POINTER, _OBJECT = ctypes.c_void_p, ctypes.py_object


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", _POINTER),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class Functions(NamedTuple):
    """`codegen.entry` and `codegen.driver` describe them."""

    claim: Callable[..., int]
    call: Callable[..., int]
    work: Callable[[int, int], None]


def functions(board: Array) -> Functions:
    """Those for one board, which the caller keeps alive."""
    objects = {"board": board, "getrefcount": _getrefcount, "ndarray": np.ndarray}
    words = [
        id(objects[name]) if name in objects else address(getattr(ctypes.pythonapi, name))
        for name in abi.PYTHON_API
    ]
    signature = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, _OBJECT, _POINTER)
    new = signature(("PyCFunction_NewEx", ctypes.pythonapi))
    (*methods, work), own = _loaded(), np.array(words, np.uint64)
    claim, call = (new(ctypes.addressof(method), own, None) for method in methods)
    # The GIL makes a claim atomic. A lock besides it would have threads queue up at every call.
    has_gil = getattr(sys, "_is_gil_enabled", lambda: True)()
    return Functions(claim if has_gil else functools.partial(buffers.locked, claim), call, work)


def address(function: Any) -> int:
    return ctypes.cast(function, _POINTER).value or 0


_getrefcount = sys.getrefcount


@functools.cache
def _loaded() -> tuple[Any, ...]:
    library = linking.driver_library(target.host())
    methods = [
        _MethodDef(name.encode(), library.addresses[name], _METH_FASTCALL)
        for name in ("claim", "call")
    ]
    keep_for_ever((library, methods, _getrefcount))
    return *methods, ctypes.CFUNCTYPE(None, _POINTER, ctypes.c_int64)(library.addresses["work"])


def keep_for_ever(value: object) -> None:
    """Threads may still be in native code while the interpreter tears its modules down."""
    ctypes.pythonapi.Py_IncRef(_OBJECT(value))
