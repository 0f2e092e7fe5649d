"""Snapshots of an object's whole state, taken when tracing and compared before each call."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from singe.core import tree
from singe.core.errors import DonatedError
from singe.graph.node import Node
from singe.graph.tracing import Trace
from singe.tensor.base import Tensor
from singe.transforms.jit.flatten import Flattenable
from singe.transforms.jit.guards.kinds import (
    PYTORCH_GENERATOR,
    Kind,
    derives_from,
    kind_of_class,
    native_base,
)
from singe.transforms.jit.guards.operands import MISSING, attempt

Fetch = tuple[Callable[..., Any], tuple[Any, ...]]

LARGEST_PICKLE = 64 * 1024
"""Larger pickles, such as a tokenizer's, would take longer to compare than a step takes to run."""


def fetches(value: Any) -> list[Fetch]:
    """The functions that together read all of a container, an array or an opaque object."""
    kind, base = kind_of_class(type(value)), native_base(type(value))
    if kind is Kind.MAPPING:
        return [(_listed, (base.keys,)), (_listed, (base.values,))]
    if kind in (Kind.SEQUENCE, Kind.COLLECTION):
        return [(_listed, (base.__iter__,))]
    if kind is Kind.ARRAY:
        return [(_elements, ())]
    if derives_from(base, PYTORCH_GENERATOR):
        return [(_generator_state, ())]  # no two of its pickles are equal
    if kind is Kind.OPAQUE and (state := attempt(value, pickle.dumps)) is not MISSING:
        is_checked = len(state) <= LARGEST_PICKLE or hasattr(type(value), "__array__")
        return [(pickle.dumps, ())] if is_checked else []
    return []


def _generator_state(generator: Any) -> tuple[Any, ...]:
    with sys.modules["torch"]._C._DisableTorchDispatch():  # an imported model may be running
        return _elements(generator.get_state())


def _listed(container: Any, iterate: Callable[[Any], Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(iterate(container))


def _elements(buffer: Any) -> tuple[Any, ...]:
    values = np.asarray(buffer)
    elements = values.flat if values.dtype == object else [values.tobytes()]
    return values.shape, values.dtype, *elements


def has_values(holder: Any) -> bool:
    """False for a tensor or a module that was donated, or that escaped from a trace."""
    try:
        if isinstance(holder, Tensor):
            return type(holder._backend) is not Trace and holder._data is not None
        if isinstance(holder, Flattenable):
            return Node not in map(type, (holder._cached_flat_form or holder._flat_form()).values)
        return all(has_values(x) for _, x in tree.walk(holder) if isinstance(x, Tensor))
    except DonatedError:
        return False
