"""How a module prints: its tree, with settings, sizes and what is frozen."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING

from singe.module.tensors import Param
from singe.module.traversal import children
from singe.tensor.base import Tensor

if TYPE_CHECKING:
    from singe.module.module import Module


def describe(module: Module) -> str:
    params = module.parameters().values()
    settings = [
        f"{name}={value!r}"
        for name, value in module._split()[1].items()
        if _is_setting(value) and not name.startswith("_")
    ]
    all_frozen = bool(params) and all(param.frozen for param in params)
    notes = [f"{module.num_params():,} parameters"] if params else []
    notes += ["frozen"] if all_frozen else []
    lines = [f"{type(module).__name__}({', '.join(settings)})  {', '.join(notes)}".rstrip()]
    for path, child in children(module):
        if isinstance(child, Param):
            frozen = "  frozen" if child.frozen and not all_frozen else ""
            lines.append(f"  {path}: {child.dtype}{list(child.shape)}{frozen}")
        elif not isinstance(child, Tensor) and hasattr(child, "forward"):
            lines.append(textwrap.indent(f"{path}: {child!r}", "  "))
    return "\n".join(lines)


def _is_setting(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_setting, value))
    return isinstance(value, int | float | str)
