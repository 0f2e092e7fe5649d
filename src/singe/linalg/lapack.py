"""The host functions of `singe.linalg`, which call LAPACK through NumPy.

They compute in float64 and never raise, since a program may run one for an item that doesn't need
it. A matrix that fails gets NaN for its results, and its `MatrixStatus` in the last result.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.backends.numpy.backend import quiet_context
from singe.core.backend import Array
from singe.core.ops import SINGULAR_CONDITION, MatrixStatus
from singe.graph.node import HostFunction
from singe.linalg.blas_threads import one_thread

_SUSPECT_GROWTH = 2.0**30  # far less than rounding gives the solution for a singular matrix
_TRIANGLE_BLOCK = 32


def _host_function(compute: Callable[..., None]) -> HostFunction:
    """`compute` takes the operands in float64, and then the results."""

    @functools.wraps(compute)
    def function(operands: list[Array], results: list[Array]) -> None:
        with one_thread():
            wide = (x.astype(np.float64, copy=False) for x in operands)
            quiet_context().run(compute, *wide, *results)

    return function


def _fill(
    compute: Callable[..., Any],
    operands: Sequence[Array],
    results: Sequence[Array],
    status: Array,
    failure: MatrixStatus,
) -> None:
    """Store what a function of `np.linalg` gives, and find the matrices for which it fails."""
    if np.isfinite(operands[0]).all():
        try:
            values = compute(*operands)
        except np.linalg.LinAlgError:
            pass
        else:
            for y, value in zip(results, values if len(results) > 1 else [values], strict=True):
                y[...] = value
            return
    elif not status.ndim:
        failure = MatrixStatus.NOT_FINITE
    if not status.ndim:
        status[...] = failure
        for y in results:
            y[...] = np.nan
        return
    # By halves, so that a few failures in a large batch take few calls.
    middle = len(status) // 2
    for part in (np.s_[:middle], np.s_[middle:]) if middle else [np.s_[0, ...]]:
        given, wanted = ([x[part] for x in arrays] for arrays in (operands, results))
        _fill(compute, given, wanted, status[part], failure)


def _lower(a: Array) -> Array:
    """LAPACK reads only the lower triangle, so a NaN in the other is no failure."""
    return a if np.isfinite(a).all() else np.tril(a)


def _no_status(a: Array) -> Array:
    return np.zeros(a.shape[:-2], np.int64)


# Factors and solves.


@_host_function
def cholesky(a: Array, factor: Array, status: Array) -> None:
    _fill(_finite_factor, [_lower(a)], [factor], status, MatrixStatus.NOT_POSITIVE_DEFINITE)


def _finite_factor(a: Array) -> Array:
    factor = np.linalg.cholesky(a)
    if not np.isfinite(factor.diagonal(0, -2, -1)).all():  # OpenBLAS takes a NaN for positive
        raise np.linalg.LinAlgError
    return factor


@_host_function
def solve(a: Array, b: Array, x: Array, status: Array) -> None:
    _solve(a, b, x, status)


def _solve(a: Array, b: Array, x: Array, status: Array) -> None:
    """One more column, with no pattern, shows which matrices need their condition computed."""
    both = np.empty((*b.shape[:-1], b.shape[-1] + 1))
    both[..., :-1], both[..., -1] = b, np.cos(np.arange(a.shape[-1]) ** 2)
    solutions = np.empty_like(both)
    _fill(np.linalg.solve, [a, both], [solutions], status, MatrixStatus.SINGULAR)
    x[...] = solutions[..., :-1]
    growth = abs(solutions[..., -1]).max(-1, initial=0) * abs(a).max((-2, -1), initial=0)
    if (suspects := ~(growth < _SUSPECT_GROWTH) & (status == MatrixStatus.OK)).any():
        few = a[suspects]
        inverses = np.empty_like(few)
        _fill(np.linalg.inv, [few], [inverses], _no_status(few), MatrixStatus.SINGULAR)
        is_regular = np.linalg.norm(abs(few * inverses.mT).sum(-1), axis=-1) < SINGULAR_CONDITION
        status[suspects] = np.where(is_regular, MatrixStatus.OK, MatrixStatus.SINGULAR)


@_host_function
def solve_upper(a: Array, b: Array, x: Array, status: Array) -> None:
    _fill(_substituted, [np.triu(a), b], [x], status, MatrixStatus.SINGULAR)


@_host_function
def solve_lower(a: Array, b: Array, x: Array, status: Array) -> None:
    """With its rows and columns reversed, a lower triangle is an upper one."""
    upper, rows = np.triu(a[..., ::-1, ::-1]), np.s_[..., ::-1, :]
    _fill(_substituted, [upper, b[rows]], [x[rows]], status, MatrixStatus.SINGULAR)


def _substituted(upper: Array, b: Array) -> Array:
    x = np.array(b, order="C")
    _substitute(upper, x)
    return x


def _substitute(upper: Array, x: Array) -> None:
    """NumPy has no triangular solve. Its general one leaves an upper triangle as it is, but takes
    cubic time to find that out, and so gets only the blocks on the diagonal.
    """
    if upper.shape[-1] <= _TRIANGLE_BLOCK:
        x[...] = np.linalg.solve(upper, x)
        return
    half = upper.shape[-1] // 2
    top, bottom = x[..., :half, :], x[..., half:, :]
    _substitute(upper[..., half:, half:], bottom)
    top -= upper[..., :half, half:] @ bottom
    _substitute(upper[..., :half, :half], top)


# Determinants.


@_host_function
def slogdet(a: Array, sign: Array, logarithm: Array) -> None:
    _fill(np.linalg.slogdet, [a], [sign, logarithm], _no_status(a), MatrixStatus.SINGULAR)


@_host_function
def cofactors(a: Array, result: Array) -> None:
    inverse, status = np.empty(a.shape), _no_status(a)
    _solve(a, np.broadcast_to(np.eye(a.shape[-1]), a.shape), inverse, status)
    sign, logarithm = (np.asarray(x)[..., None, None] for x in np.linalg.slogdet(a))
    root = np.exp(logarithm / 2)  # the determinant itself may be out of range
    result[...] = sign * root * inverse.mT * root
    if (singular := status == MatrixStatus.SINGULAR).any():
        u, values, vh, signs = _rotations(a[singular])
        result[singular] = signs * u * _products_of_others(values)[..., None, :] @ vh


@_host_function
def singular_hessian(a: Array, direction: Array, status: Array, result: Array) -> None:
    """The derivative of the cofactors in a direction, for the matrices that are singular."""
    if (singular := status == MatrixStatus.SINGULAR).any():
        u, values, vh, signs = _rotations(a[singular])
        rotated, eye = u.mT @ direction[singular] @ vh.mT, np.eye(a.shape[-1])
        # At (i, j), the product of all the singular values but those two.
        others = _products_of_others(np.where(eye, 1, values[..., None, :])) * (1 - eye)
        on_diagonal = others @ rotated.diagonal(0, -2, -1)[..., None]
        result[singular] = signs * u @ (eye * on_diagonal - others * rotated.mT) @ vh


def _rotations(a: Array) -> tuple[Array, Array, Array, Array]:
    """The SVD of a stack of square matrices, and the determinant of `u @ vh`."""
    u, values, vh = np.empty_like(a), np.empty(a.shape[:-1]), np.empty_like(a)
    _fill(np.linalg.svd, [a], [u, values, vh], _no_status(a), MatrixStatus.NOT_CONVERGED)
    return u, values, vh, np.sign(np.linalg.det(u @ vh))[..., None, None]


def _products_of_others(x: Array) -> Array:
    """For each element, that of the others along the last axis. Any of them may be zero."""
    before, after = np.ones_like(x), np.ones_like(x)
    before[..., 1:], after[..., :-1] = x[..., :-1].cumprod(-1), x[..., :0:-1].cumprod(-1)[..., ::-1]
    product: Array = before * after
    return product


# Decompositions. The shapes of their results say which form is wanted.


@_host_function
def eigh(a: Array, *results: Array) -> None:
    *wanted, status = results
    compute = np.linalg.eigh if len(wanted) > 1 else np.linalg.eigvalsh
    _fill(compute, [_lower(a)], wanted, status, MatrixStatus.NOT_CONVERGED)


@_host_function
def svd(a: Array, *results: Array) -> None:
    *wanted, status = results
    is_full = wanted[0].shape[-1:] != wanted[-1].shape[-2:-1]
    compute = functools.partial(np.linalg.svd, full_matrices=is_full, compute_uv=len(wanted) > 1)
    _fill(compute, [a], wanted, status, MatrixStatus.NOT_CONVERGED)


@_host_function
def qr(a: Array, q: Array, r: Array, status: Array) -> None:
    compute = functools.partial(np.linalg.qr, mode="complete" if r.shape == a.shape else "reduced")
    _fill(compute, [a], [q, r], status, MatrixStatus.NOT_CONVERGED)
