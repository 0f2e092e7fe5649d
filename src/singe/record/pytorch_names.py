"""Which classes and functions in a PyTorch file's pickle are read, left out, or refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from singe.record.limits import Unreadable, quoted
from singe.record.pickles import Call, Name, Reference

STORAGE = re.compile(r"torch\.(?:cuda\.|storage\.)?(\w+)Storage")
ELEMENT_TYPE = re.compile(r"torch\.(bool|(?:u?int|b?float|complex)\d\w*)")
TENSORS = {"torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"}
TENSOR_WITH_TYPE = "torch._utils._rebuild_tensor_v3"
TENSOR_WITH_ATTRIBUTES = "torch._tensor._rebuild_from_type_v2"
DICTS = {"collections.OrderedDict", "collections.Counter"}
DEFAULT_DICT = "collections.defaultdict"
NUMPY_SCALARS = {"numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"}
BYTES = "_codecs.encode"
# Their first argument is all that matters of them.
WRAPPERS = {
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch.nn.parameter.Parameter",
    "torch.Size",
    "builtins.set",
    "__builtin__.set",
    BYTES,
}
_READ = {
    *(TENSORS | DICTS | NUMPY_SCALARS | WRAPPERS),
    *(TENSOR_WITH_TYPE, TENSOR_WITH_ATTRIBUTES, DEFAULT_DICT, "torch.device", "numpy.dtype"),
}
_NUMPY_ARRAY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
# Plain data that is pickled as a call, and not as an instance with attributes.
_DATA = re.compile(
    r"pathlib\.[\w.]*Path|datetime\.\w+|collections\.deque|types\.SimpleNamespace"
    r"|(builtins|__builtin__)\.(x?range|slice|complex|bytes|bytearray|frozenset)"
)


def check(name: str) -> None:
    """Refuse early what is sure to hold weights that cannot be read."""
    if name.startswith("torch.nn.modules."):
        raise _needs(name)
    if name not in _READ and re.match(r"torch\.(_utils\._rebuild|serialization\._get_lay)", name):
        raise Unreadable(
            f"holds a sparse, quantized or other special tensor ({quoted(name)}). singe reads "
            "dense ones."
        )


class LeftOut:
    """The objects beside the weights, such as a program's arguments. None holds a tensor."""

    def __init__(self) -> None:
        self.kinds: dict[str, str] = {}
        """By path."""
        self._seen: set[int] = set()

    def add(self, path: str, item: Name | Call) -> None:
        """Raises for the whole file's value, for what holds tensors, and for a function's call."""
        name = item.text if isinstance(item, Name) else item.name
        is_array = _NUMPY_ARRAY.fullmatch(name)
        is_data = isinstance(item, Name) or item.is_instance or is_array or _DATA.fullmatch(name)
        if not path or not is_data or self._holds_storage(item):
            raise _needs(name)
        self.kinds[path] = "numpy.ndarray" if is_array else name

    def refuse_other_calls(self, calls: Iterable[Call]) -> None:
        """Even where nothing is read, since such a file is more than data."""
        for call in calls:
            is_data = call.is_instance or call.name in _READ or id(call) in self._seen
            if not is_data:
                raise _needs(call.name)

    def _holds_storage(self, item: Any) -> bool:
        """Each part is looked at once in all, so neither cycles nor repeats cost anything."""
        waiting = [item]
        while waiting:
            part = waiting.pop()
            if isinstance(part, Reference):
                return True
            if isinstance(part, Call | dict | list | tuple) and id(part) not in self._seen:
                self._seen.add(id(part))
                if isinstance(part, Call):
                    waiting += [part.arguments, part.entries, part.items, part.state]
                else:
                    waiting += part.values() if isinstance(part, dict) else part
        return False


def _needs(name: str) -> Unreadable:
    return Unreadable(
        f"needs {quoted(name)}, and singe runs no code from a file. It reads tensors, numbers and "
        "strings in dicts and lists. If you trust the file, load it in PyTorch and write it again "
        "with torch.save(model.state_dict(), path)."
    )
