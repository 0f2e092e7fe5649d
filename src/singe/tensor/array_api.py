"""What the array API standard lets a library ask about singe: its version, devices and types."""

from __future__ import annotations

import sys
from types import ModuleType

from singe.backends import devices
from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError
from singe.graph import tracing
from singe.tensor.ops import typeinfo

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
VERSION = VERSIONS[-1]


def namespace(api_version: str | None) -> ModuleType:
    if api_version is not None and api_version not in VERSIONS:
        raise ArgumentError(
            f"__array_namespace__: unknown api_version {api_version!r}. "
            f"Use one of: {', '.join(VERSIONS)}."
        )
    return sys.modules["singe"]


class NamespaceInfo:
    """The array API standard's queries about capabilities, devices and element types."""

    def capabilities(self) -> dict[str, bool | int]:
        """What works here. Inside a traced function, no shape can depend on values."""
        has_values = tracing.thread.trace is None
        return {
            "boolean indexing": has_values,
            "data-dependent shapes": has_values,
            "max dimensions": 64,  # NumPy's limit
        }

    def default_device(self) -> str:
        """The device of a tensor that is made here without naming one."""
        return devices.backend_for_new(None).device

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType]:
        """The types for "real floating", "integral" and "indexing", the same on every device."""
        devices.backend_of(device)  # for its error
        ints = dtypes.int64
        return {"real floating": dtypes.default_float(), "integral": ints, "indexing": ints}

    def dtypes(
        self, *, device: str | None = None, kind: str | tuple[str, ...] | None = None
    ) -> dict[str, DType]:
        """The types of a `kind` as in `isdtype`, by name. The standard has no half types."""
        devices.backend_of(device)  # for its error
        return {
            name: dtype
            for name, dtype in dtypes.DTYPES.items()
            if not dtype.is_half and (kind is None or typeinfo.isdtype(dtype, kind))
        }

    def devices(self) -> tuple[str, ...]:
        """As `singe.devices`."""
        return tuple(devices.devices())
