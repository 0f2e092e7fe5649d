"""Classifies objects by how they can change, and code by where it comes from."""

from __future__ import annotations

import array
import collections
import enum
import functools
import os
import pathlib
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, MappingView
from typing import Any, TypeVar

import numpy as np

from singe.core import tree
from singe.core.callsite import PACKAGE
from singe.core.dtypes import DType
from singe.core.ids import ParamId
from singe.graph.free_sizes import FreeNumber
from singe.tensor.base import Tensor

R = TypeVar("R")


class Kind(enum.Enum):
    VALUE = "immutable, and compared by value"
    CONSTANT = "a function, class or Python module: compared by identity"
    INPUT = "a tensor, or an immutable container of tensors"
    MAPPING = "a dict"
    SEQUENCE = "a list, tuple or deque"
    COLLECTION = "a set, or a view of a dict"
    ARRAY = "a block of memory"
    RECORD = "an object whose whole state is in its attributes"
    OPAQUE = "an object whose state is hidden in native code"


CONTAINERS = (Kind.MAPPING, Kind.SEQUENCE, Kind.COLLECTION)

_VALUES = (int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType)
_LIBRARY_VALUES = (np.generic, np.dtype, DType, pathlib.PurePath, tree.Opaque, types.CodeType)
_KINDS: list[tuple[Any, Kind]] = [
    (ParamId, Kind.INPUT),
    (FreeNumber, Kind.CONSTANT),  # not a value, since using it as one would pin it
    ((enum.Enum, type, types.ModuleType), Kind.CONSTANT),
    (_VALUES + _LIBRARY_VALUES, Kind.VALUE),
    ((Tensor, tree.Branch), Kind.INPUT),
    ((property, classmethod, staticmethod, functools.partial), Kind.CONSTANT),
    ((dict, types.MappingProxyType), Kind.MAPPING),
    ((list, tuple, collections.deque), Kind.SEQUENCE),
    ((set, frozenset), Kind.COLLECTION),
    ((np.ndarray, bytearray, memoryview, array.array), Kind.ARRAY),
]
_RECORD_BASES = (object, types.SimpleNamespace, threading.local, types.CellType, super)
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def _by_class(function: Callable[[type], R]) -> Callable[[type], R]:
    return functools.lru_cache(maxsize=1024)(function)


def kind_of(value: Any) -> Kind:
    cls = type(value)
    kind = kind_of_class(cls)
    if (kind is Kind.VALUE or issubclass(cls, tuple)) and _has_own_attributes(value):
        return Kind.OPAQUE if kind is Kind.VALUE else kind
    is_frozen = kind in CONTAINERS and issubclass(cls, tuple | frozenset)
    if is_frozen and all(kind_of(item) is Kind.VALUE for item in native_base(cls).__iter__(value)):
        return Kind.VALUE
    return kind


def _has_own_attributes(value: Any) -> bool:
    """Whether an instance of the user's subclass of, say, `float` holds more than its value."""
    cls = type(value)
    if is_native(cls) or not issubclass(cls, (*_VALUES, tuple)):
        return False
    return bool(getattr(value, "__dict__", None))


@_by_class
def kind_of_class(cls: type) -> Kind:
    for classes, kind in _KINDS:
        if issubclass(cls, classes):
            return kind
    if getattr(cls, "_stands_in_for_a_tensor", False):
        return Kind.INPUT
    base = native_base(cls)
    if base in _RECORD_BASES:
        return Kind.RECORD
    if issubclass(base, MappingView):
        return Kind.COLLECTION
    return Kind.CONSTANT if any("__call__" in vars(c) for c in base.__mro__) else Kind.OPAQUE


def is_native(cls: type) -> bool:
    """Whether the class is written in C: it is immutable, or has its own native `__new__`."""
    if cls.__flags__ & _IMMUTABLE_TYPE or not cls.__flags__ & _HEAP_TYPE:
        return True
    return getattr(vars(cls).get("__new__"), "__self__", None) is cls


@_by_class
def native_base(cls: type) -> Any:
    """The C class that gives instances their memory layout."""
    while not is_native(cls):
        cls = cls.__base__ or object
    return cls


def is_ours(cls: type) -> bool:
    return str(cls.__module__).partition(".")[0] == "singe"


def derives_from(cls: type, *classes: tuple[str, str]) -> bool:
    """Each is named by its package and its own name, since the package may not be imported."""
    return any((str(x.__module__).partition(".")[0], x.__name__) in classes for x in cls.__mro__)


def is_random_generator(value: object) -> bool:
    return derives_from(type(value), *_GENERATORS)


PYTORCH_TENSOR, PYTORCH_GENERATOR = ("torch", "Tensor"), ("torch", "Generator")
_GENERATORS = [
    ("_random", "Random"),
    ("numpy", "Generator"),
    ("numpy", "BitGenerator"),
    ("numpy", "RandomState"),
    PYTORCH_GENERATOR,
]


class CodeKind(enum.Enum):
    USER = "everything that it reads is guarded"
    LIBRARY = "followed for the user's objects that it is given; its own globals are not guarded"
    OPAQUE = "not followed, so whatever it is given escapes; it may call code that is followed"
    OUTPUT = "logs or imports: neither it nor anything that it calls can affect a result"


_STANDARD = (sysconfig.get_path("stdlib"), str(pathlib.Path(pathlib.__file__).parent), "<frozen ")
INSTALLED = (sysconfig.get_path("purelib"), sysconfig.get_path("platlib"))
_OPAQUE = (PACKAGE, str(pathlib.Path(np.__file__).parent) + os.sep)
_OUTPUT = {"logging", "warnings", "_py_warnings", "importlib", "traceback", "pdb", "bdb"}
_DRAWING_NAMES = {"tempfile", "multiprocessing.synchronize"}
"""These draw random names for files and locks, which no result depends on."""
_LOGGING_QUERIES = {"isEnabledFor", "getEffectiveLevel"}


def kind_of_code(code: types.CodeType, namespace: dict[str, Any]) -> CodeKind:
    """`namespace` is the code's globals."""
    package = str(namespace.get("__name__")).partition(".")[0]
    # The second test finds the constructors that dataclasses and named tuples generate.
    if code.co_filename.startswith(_OPAQUE) or (
        code.co_filename == "<string>" and package.partition("_")[0] in ("singe", "namedtuple")
    ):
        return CodeKind.OPAQUE
    if code.co_filename.startswith("<frozen importlib"):
        return CodeKind.OUTPUT
    if package in sys.stdlib_module_names and code.co_filename.startswith(_STANDARD):
        is_output = package in _OUTPUT and code.co_name not in _LOGGING_QUERIES
        if is_output or namespace.get("__name__") in _DRAWING_NAMES:
            return CodeKind.OUTPUT
        return CodeKind.LIBRARY
    return CodeKind.USER


def users_line() -> str:
    """`file:line` of the nearest caller outside singe, NumPy and the standard library."""
    frame = sys._getframe(1)
    while frame.f_back and kind_of_code(frame.f_code, frame.f_globals) is not CodeKind.USER:
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
