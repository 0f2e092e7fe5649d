"""`torch.compile(module, backend="singe")`, which finds this package through an entry point."""

from singe.interop.pytorch.compile.runtime import compile_graph

__all__ = ["compile_graph"]
