"""The fast path for a call with the same signature as the previous one.

With a small model, Python's overhead is a large part of each step. So the arguments are compared
directly with the last call's tokens, without building or hashing new ones.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from singe.core import tree
from singe.core.backend import Backend
from singe.graph.sizes import Point
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Flattener, Mark, Structure, TensorToken
from singe.transforms.jit.specialization import Specialization
from singe.transforms.jit.static import Static


class FastPath(NamedTuple):
    specialization: Specialization
    donated: list[int]
    precisions: Hashable
    """The default float type, and the state of `autocast`."""
    backend: Backend
    arity: int
    """The number of arguments, which are all positional."""
    tokens: list[Any]
    ids: list[Any]
    classes: list[type]
    """The classes of the mutable arguments."""
    point: Point | None

    @staticmethod
    def applies_to(arguments: Flattener) -> bool:
        """Whether an argument fixes the device, and `flatten` handles every argument."""
        return bool(arguments.devices) and all(map(_is_simple, arguments.tokens))

    def flatten(self, args: Sequence[Any]) -> Flattener | None:
        """The flattened arguments, or None if this call needs another program."""
        if len(args) != self.arity:
            return None
        flattener, pending = Flattener(), list(reversed(args))
        values, holders = flattener.values, flattener.holders
        for token in self.tokens:
            value, kind = pending.pop(), type(token)
            if kind is Static:
                if value is not token.value:
                    return None
            elif token is Mark.FLOAT:
                if type(value) is not float:
                    return None
                values.append(value)
            elif token is Mark.OBJECT:
                if type(value) is not self.classes[len(flattener.objects)]:
                    return None
                flattener.objects.append(value)
            elif type(value) is not token.type:
                return None
            elif kind is Structure:
                flat = value._cached_flat_form
                if flat is None or flat.structure is not token:
                    return None
                if token.values:
                    holders[len(values)] = value
                values += flat.values
                flattener.ids += flat.ids
            elif kind is TensorToken:
                is_alike = value._shape == token.shape and value._dtype is token.dtype
                if not is_alike or value._backend is not self.backend or value._node is not None:
                    return None
                holders[len(values)] = value
                values.append(value._data)
            elif token.type is dict:
                if tuple(value) != token.keys:
                    return None
                pending += reversed(value.values())
            elif len(value) == len(token.keys):
                pending += reversed(value)
            else:
                return None
        flattener.point = self.point
        is_same = flattener.ids == self.ids and self.specialization.accept(flattener)
        return flattener if is_same else None


def _is_simple(token: Any) -> bool:
    if isinstance(token, TensorToken):
        return token.type is Tensor and token.device is not None and not token.settings
    if isinstance(token, tree.Form):
        return token.type in (tuple, list, dict)
    return isinstance(token, Structure | Static) or token in (Mark.FLOAT, Mark.OBJECT)
