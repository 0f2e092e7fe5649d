"""The `cpu` device: NumPy arrays, with functions under `jit` compiled to native programs."""

from __future__ import annotations

from typing import TYPE_CHECKING

from singe.backends.reference import NumpyBackend
from singe.core.backend import Executable
from singe.core.callsite import warn
from singe.core.graph import Graph

if TYPE_CHECKING:
    from singe.compiler.target import Target


class CpuBackend(NumpyBackend):
    device = "cpu"
    target: Target | None = None
    """The CPU to generate code for, if not this one with its widest vectors."""

    def can_compile(self) -> bool:
        try:
            import llvmlite.binding  # noqa: F401
        except (ImportError, OSError) as error:
            warn(f"the cpu device runs uncompiled, and slowly, without llvmlite: {error}")
            return False
        return True

    def compile(self, graph: Graph) -> Executable:
        from singe.compiler import target
        from singe.compiler.runtime.program import NativeProgram

        return NativeProgram(graph, self.target or target.host(), self)
