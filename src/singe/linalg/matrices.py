"""What the matrix functions share: checking operands, calling LAPACK, and stating gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

import numpy as np

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ArgumentTypeError, ShapeError, SingeError
from singe.core.keywords import explain_keywords
from singe.core.ops import MatrixOp, MatrixStatus, Shape
from singe.graph import tracing
from singe.graph.node import HostCall, HostFunction
from singe.tensor import autocast, checks, dispatch, precision
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, grids, logic, movement
from singe.tensor.ops.along_axis import ItemError
from singe.tensor.tape import JointNode, PartialGradients

P = ParamSpec("P")
R = TypeVar("R")

_PROBLEMS = {
    MatrixStatus.NOT_FINITE: "holds NaN or infinity.",
    MatrixStatus.SINGULAR: "is singular.",
    MatrixStatus.NOT_POSITIVE_DEFINITE: (
        "is not positive definite. If rounding is the cause, add a small multiple of the identity, "
        "or work in float64."
    ),
    MatrixStatus.NOT_CONVERGED: "kept LAPACK from converging.",
}


class LinAlgError(SingeError, np.linalg.LinAlgError):
    """A matrix cannot be factored. Like NumPy's error, it is a `ValueError`."""


def matrix_function(function: Callable[P, R]) -> Callable[P, R]:
    """Decorate a public function, whose products and gradients `autocast` then leaves alone."""

    @functools.wraps(function)
    def unrounded(*args: P.args, **kwargs: P.kwargs) -> R:
        if tracing.thread.autocast is None:
            return function(*args, **kwargs)
        with autocast.using(None):
            return function(*args, **kwargs)

    return explain_keywords(unrounded)


# Operands.


def require_matrices(name: str, x: Tensor, *, square: bool = False) -> None:
    checks.tensors(name, x)
    if x.ndim < 2:
        raise ShapeError(f"{name}: shape {x.shape} is no matrix, nor a stack of them.")
    if square and x.shape[-2] != x.shape[-1]:
        raise ShapeError(f"{name}: the matrices of shape {x.shape} are not square.")


def require_flag(name: str, role: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"{name}: {role} must be True or False, got {value!r}.")


def float_matrices(name: str, x: Tensor, *, square: bool = False) -> tuple[Tensor, DType]:
    """The matrices in float32 or float64, and the type of the op's results."""
    require_matrices(name, x, square=square)
    x = conversion.as_float(name, x)
    return conversion.widen(x), x.dtype


def identity_like(a: Tensor) -> Tensor:
    eye = grids.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return movement.broadcast_to(eye, a.shape)


def with_diagonal(a: Tensor, diagonal: Tensor | float) -> Tensor:
    """Square matrices whose diagonals are replaced by those of other matrices, or by a number."""
    return logic.where(grids.eye(a.shape[-1], dtype=dtypes.bool_, device=a.device), diagonal, a)


# LAPACK.


def call(
    name: str,
    function: HostFunction,
    operands: Sequence[Tensor],
    results: Sequence[tuple[Shape, DType]],
    native: MatrixOp | None = None,
) -> list[Tensor]:
    """The untracked results of a function of `lapack`."""
    shapes = tuple(x.shape for x in operands)
    host_call = HostCall(f"linalg.{name}", function, shapes, tuple(results), native)
    found = dispatch.call_host(host_call, operands)
    if (recipes := precision.thread.recipes) is not None:
        wide = [(s, dtypes.float64 if dtype.is_float else dtype) for s, dtype in results]
        recipes.note_call(lambda *xs: call(name, function, xs, wide, native), operands, found)
    return found


def status_of(a: Tensor) -> tuple[Shape, DType]:
    """The shape and type of the result that has a `MatrixStatus` for each matrix."""
    return a.shape[:-2], dtypes.int64


def require_ok(name: str, status: Tensor) -> None:
    """Raise for the first matrix that has failed, now or when the program runs."""
    if tracing.thread.trace is not None or status._read().any():
        error = ItemError(functools.partial(_error, name), (len(MatrixStatus),))
        error.require_none(status != 0, -status)


def _error(name: str, index: list[int]) -> LinAlgError:
    *item, status = index
    place = item[0] if len(item) == 1 else tuple(item)
    subject = f"item {place} of the batch" if item else "the matrix"
    return LinAlgError(f"{name}: {subject} {_PROBLEMS[MatrixStatus(status)]}")


# Gradients.


def jointly_taped(
    forward: Callable[..., Sequence[Tensor]],
    rule: Callable[..., Sequence[Tensor | None]],
    *inputs: Tensor,
) -> list[Tensor]:
    """`forward(*inputs)`, whose inputs have the gradients `rule(grads, *inputs, *results)`.

    `grads` has those of the results that were used, by position. For a second derivative the rule
    needs tracked results. It gets them from a new call, since its own would make a reference cycle.
    """
    results = list(forward(*inputs))
    if not any(x.tracked for x in inputs):
        return results
    tracked = [x._alias() for x in inputs]  # the caller may donate its own objects

    def joint_rule(grads: PartialGradients, create_graph: bool) -> Sequence[Tensor | None]:
        if create_graph:
            return rule(grads, *tracked, *jointly_taped(forward, rule, *tracked))
        return rule(grads, *(x.detach() for x in tracked), *results)

    joint = JointNode(results[0], [x._node for x in tracked], joint_rule)
    return [joint.output(n, y) if y.dtype.is_float else y for n, y in enumerate(results)]
