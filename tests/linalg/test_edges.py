"""Failures, singular determinants, empty shapes, other types and bad arguments."""

import itertools
import math

import numpy as np
import pytest
from support.gradients import assert_gradients
from support.processes import python

import singe
from singe import linalg
from singe.linalg import blas_threads, lapack

CHECKED = {
    "cholesky": (linalg.cholesky, "is not positive definite"),
    "solve": (lambda a: linalg.solve(a, a[..., :1]), "is singular"),
    "solve_triangular": (lambda a: linalg.solve_triangular(a, a, upper=False), "is singular"),
    "inv": (linalg.inv, "is singular"),
    "matrix_power": (lambda a: linalg.matrix_power(a, -1), "is singular"),
    **{name: (getattr(linalg, name), None) for name in ("eigh", "svd", "qr", "matrix_rank")},
}


def identities(*shape):
    return np.broadcast_to(np.eye(shape[-1], dtype=np.float32), (*shape, shape[-1])).copy()


@pytest.mark.parametrize(("name", "order"), [*((name, 3) for name in CHECKED), ("solve", 65)])
def test_a_failure_names_the_op_and_the_first_item(mode, name, order):
    function, problem = CHECKED[name]
    function = mode.wrap(function)
    for value, text in [(0, problem), (np.nan, "holds NaN"), (np.inf, "holds NaN or infinity")]:
        a = identities(2, 3, order)
        a[1, 1:, -1, -1] = value
        if text:
            with pytest.raises(np.linalg.LinAlgError, match=rf"^{name}: item \(1, 1\) .* {text}"):
                function(singe.tensor(a))


def test_one_matrix_and_a_shared_one_are_named_by_their_own_batch(mode):
    with pytest.raises(singe.SingeError, match=r"^cholesky: the matrix is not positive definite"):
        mode.run(linalg.cholesky, -singe.eye(2))
    a = singe.stack([singe.eye(2), singe.ones((2, 2))])
    with pytest.raises(ValueError, match=r"^solve: item 1 of the batch is singular"):
        mode.run(linalg.solve, a, singe.ones((4, 1, 2, 2)))


@pytest.mark.parametrize("order", [7, 70])
def test_a_pivot_that_is_only_rounding_counts_as_zero(mode, order):
    rng, inv = np.random.default_rng(0), mode.wrap(linalg.inv)
    for _ in range(10):
        a = rng.integers(-9, 10, (order, order)).astype(float)
        a[2] = a[0] - 3 * a[5]
        with pytest.raises(ValueError, match="singular"):
            inv(singe.tensor(a, singe.float64))


@pytest.mark.parametrize(("order", "jitter"), [(64, 1e-13), (400, 1e-12)])
def test_a_kernel_matrix_with_little_jitter_is_solved(mode, order, jitter):
    points = np.linspace(0, 5, order)
    a, b = np.exp(-((points[:, None] - points) ** 2) / 2) + jitter * np.eye(order), np.sin(points)
    x = mode.run(linalg.solve, *(singe.tensor(y, singe.float64) for y in (a, b))).numpy()
    assert abs(a @ x - b).max() < 1e-15 * (a @ abs(x)).max() < 1e-6  # backward stable


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16], ids=str)
def test_the_rounding_of_a_half_type_adds_no_rank(dtype):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((150, 2)) @ rng.standard_normal((2, 140))
    assert linalg.matrix_rank(singe.tensor(a, dtype)).item() == 2
    assert linalg.matrix_rank(singe.eye(150, dtype=dtype)).item() == 150
    found, wanted = linalg.pinv(singe.tensor(a, dtype)).astype(singe.float32), np.linalg.pinv(a)
    np.testing.assert_allclose(found.numpy(), wanted, atol=0.02 * abs(wanted).max())


def test_a_function_that_is_left_out_names_what_to_use():
    with pytest.raises(AttributeError, match="vector_norm or matrix_norm"):
        _ = linalg.norm


def test_the_other_triangle_is_not_read(mode):
    def function(a):
        return (
            linalg.cholesky(a),
            linalg.solve_triangular(a.mT, a[1], upper=True),
            linalg.eigvalsh(a),
        )

    factor, x, values = mode.run(function, singe.tensor([[4, math.nan], [0, 9]]))
    assert (factor.tolist(), x.tolist(), values.tolist()) == ([[2, 0], [0, 3]], [0, 1], [4, 9])


def polynomial_det(a):
    rows = list(range(a.shape[-1]))
    signs = {p: round(np.linalg.det(np.eye(len(p))[list(p)])) for p in itertools.permutations(rows)}
    return sum(s * math.prod(a[..., i, p[i]] for i in rows) for p, s in signs.items())


def test_a_determinant_has_two_derivatives_at_any_rank_and_three_at_full_rank(mode):
    ranks = [np.eye(3), np.arange(1, 10).reshape(3, 3), np.diag([0, 2, 3]), np.ones((3, 3)), 0]
    a = singe.tensor(np.stack(np.broadcast_arrays(*ranks)), singe.float64)
    weights = np.random.default_rng(0).standard_normal((3, *a.shape))

    def derivatives(det, a):
        a = a.require_grad()
        found = [det(a)]
        for w in [1, *singe.tensor(weights[:2], a.dtype)]:
            found.append(singe.grad((found[-1] * w).sum(), a, create_graph=True))
        return [*found[:3], found[3][0]]

    found = mode.run(derivatives, linalg.det, a)
    for y, wanted in zip(found, derivatives(polynomial_det, a), strict=True):
        np.testing.assert_allclose(y.numpy(), wanted.numpy(), atol=1e-12)


def test_singular_and_not_finite_determinants_raise_nothing(mode):
    a = singe.tensor([[[1, 2], [2, 4]], [[0, math.nan], [0, 1]], [[0, 1], [1, 0]]])
    (sign, logarithm), det = mode.run(lambda a: (linalg.slogdet(a), linalg.det(a)), a)
    expected = [[0, math.nan, -1], [-math.inf, math.nan, 0], [0, math.nan, -1]]
    np.testing.assert_array_equal([sign.numpy(), logarithm.numpy(), det.numpy()], expected)


@pytest.mark.parametrize("shape", [(5, 2), (2, 5)])
def test_a_full_svd_and_a_complete_qr(shape):
    rng = np.random.default_rng(0)

    def projections(x):
        u, s, vh = linalg.svd(x)
        parts = u[:, 2:] @ u[:, 2:].mT, vh[2:].mT @ vh[2:], u[:, :2] * s @ vh[:2]
        return singe.concat([*parts, linalg.qr(x, mode="complete").R], axis=None)

    assert_gradients(projections, [rng.standard_normal(shape)], rng)
    x = singe.tensor(rng.standard_normal((5, 2))).require_grad()
    q, r = linalg.qr(x, mode="complete")
    assert q.shape == (5, 5) and abs(q @ r - x).max() < 1e-6
    with pytest.raises(ValueError, match="mode='reduced'"):
        q.sum().backward()


@pytest.mark.parametrize("shape", [(0, 2, 2), (2, 0, 0), (2, 3, 0), (0, 3)], ids=str)
def test_empty_shapes_give_what_numpy_does(mode, shape):
    def function(la, x):
        found = [*la.svd(x), la.svdvals(x), *la.qr(x), *la.qr(x, mode="complete"), la.pinv(x)]
        found += [la.trace(x), la.matrix_norm(x), la.matrix_norm(x, ord="nuc")]
        if shape[-1] == shape[-2]:
            found += [la.cholesky(x), la.inv(x), la.solve(x, x), la.det(x), *la.slogdet(x)]
            found += la.eigh(x)
        return found

    def with_gradient(x):
        x = x.require_grad()
        found = function(linalg, x)
        return [*found, singe.grad(sum(y.sum() for y in found[:6] + found[7:]), x)]

    x = np.ones(shape, np.float32)
    found = mode.run(with_gradient, singe.tensor(x))
    for y, wanted in zip(found, [*function(np.linalg, x), x], strict=True):
        np.testing.assert_array_equal(y.numpy(), wanted, strict=True)


def test_a_system_without_columns_is_still_checked(mode):
    assert mode.run(linalg.solve, singe.eye(2), singe.ones((2, 0))).shape == (2, 0)
    with pytest.raises(ValueError, match="singular"):
        mode.run(linalg.solve, singe.ones((2, 2)), singe.ones((2, 0)))


def test_types_and_the_names_of_results():
    ints = singe.tensor([[4, 0], [0, 1]], singe.int16)
    half = ints.astype(singe.bfloat16)
    assert linalg.inv(ints).dtype is singe.float32 and linalg.cholesky(half).dtype is half.dtype
    assert linalg.solve(half, singe.ones(2, dtype=singe.float64)).dtype is singe.float64
    assert linalg.matrix_power(ints, 3).tolist() == [[64, 0], [0, 1]]
    assert [linalg.trace(ints, dtype=t).dtype for t in (None, singe.int8)] == [
        singe.int64,
        singe.int8,
    ]
    for name in ("eigh", "qr", "slogdet", "svd"):
        assert getattr(linalg, name)(ints)._fields == getattr(np.linalg, name)(np.eye(2))._fields


def test_autocast_rounds_no_gradient(monkeypatch):
    monkeypatch.setenv("SINGE_BFLOAT16", "always")
    a = (singe.eye(4) + singe.random.normal((4, 4)) / 9).require_grad()

    def gradient():
        return singe.grad(linalg.inv(a).sum() + linalg.pinv(a).sum(), a).tolist()

    assert singe.autocast(singe.bfloat16)(gradient)() == gradient()


def test_a_float64_array_that_meets_float64_keeps_its_precision(mode):
    a, one = np.array([[1 / 3]]), singe.ones((), dtype=singe.float64)
    found = singe.jit(lambda a, one: linalg.cholesky(a) * one)(a, one)
    assert found.item() == math.sqrt(1 / 3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: linalg.det(x), r"det: the matrices of shape \(2, 3\) are not square"),
        (lambda x: linalg.svd(x[0]), r"svd: shape \(3,\) is no matrix"),
        (lambda x: linalg.inv(x.numpy()), "inv: expected a tensor"),
        (lambda x: linalg.solve(singe.eye(3), x), r"3 rows, got shape \(2, 3\). .* b\[..., None\]"),
        (lambda x: linalg.solve(singe.ones((2, 1, 1)), singe.ones((3, 1, 1))), "solve: shapes"),
        (lambda x: linalg.cholesky(x, upper="L"), "upper must be True or False"),
        (lambda x: linalg.qr(x, mode="r"), "mode must be"),
        (lambda x: linalg.matrix_norm(x, ord=3), "ord must be one of"),
        (lambda x: linalg.matrix_norm(x, keepdim=True), "Use keepdims="),
        (lambda x: linalg.matrix_norm(x[:0], ord=-2), "has none"),
        (lambda x: linalg.pinv(x, rtol=-1), "rtol must be from 0"),
        (lambda x: linalg.matrix_power(singe.eye(2), 0.5), "n must be an int"),
        (lambda x: linalg.cross(x, x, axis=0), "must have 3 along axis 0"),
        (lambda x: linalg.outer(x, x), "two vectors"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call(singe.ones((2, 3)))


def test_no_thread_count_changes_a_bit():
    source = (
        "import hashlib, singe; from singe import linalg; singe.seed(0); "
        "a = singe.random.normal((300, 300), dtype=singe.float64); "
        "f = singe.jit(lambda a: (linalg.inv(a), *linalg.svd(a), linalg.solve(a[:9, :9], a[:9]))); "
        "print([hashlib.sha256(y.numpy()).hexdigest() for y in f(a)])"
    )
    assert len({python(source, SINGE_THREADS=n, OPENBLAS_NUM_THREADS=n) for n in "12"}) == 1


def test_numpy_gets_its_threads_back(monkeypatch):
    get_count, _ = blas_threads.controls()
    usual, seen = get_count(), []
    monkeypatch.setattr(lapack, "_finite_factor", lambda a: seen.append(get_count()) or a)
    linalg.cholesky(singe.eye(2))
    assert seen == [1] and get_count() == usual
