"""Values and derivatives of every function, beside PyTorch's."""

import math
import types

import numpy as np
import pytest
import torch

import singe

TORCH = types.SimpleNamespace(
    **vars(torch.linalg)
    | {
        "cross": lambda a, b, axis=-1: torch.linalg.cross(*torch.broadcast_tensors(a, b), dim=axis),
        "outer": torch.outer,
        "trace": lambda x, offset=0: torch.linalg.diagonal(x, offset=offset).sum(-1),
        "matrix_norm": lambda x, keepdims=False, ord="fro": torch.linalg.matrix_norm(
            x, ord, keepdim=keepdims
        ),
    }
)
ORDERS = ("fro", "nuc", 1, -1, 2, -2, math.inf, -math.inf)


def squares(results):
    """The signs of singular vectors and eigenvectors are arbitrary."""
    return [y * y for y in results]


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def definite(*shape):
    """With other numbers in each triangle, which shows the one that is read."""
    x = normal(*shape)
    return x @ x.mT / shape[-1] + 2 * np.eye(shape[-1]) + x / (4 * shape[-1])


def shuffled(*shape):
    """Well conditioned, but with a zero where elimination starts."""
    x = definite(*shape)[..., ::-1, :].copy()
    x[..., 0, 0] = 0
    return x


def factors_and_solves(la, a, m, b):
    return [
        la.cholesky(a),
        la.cholesky(a, upper=True),
        la.solve_triangular(a, b, upper=False),
        la.solve_triangular(a, b, upper=True),
        la.solve(m, b),
        la.inv(m),
        la.det(m / 2),
        *la.slogdet(m),
    ]


def decompositions(la, x):
    return [*squares(la.svd(x, full_matrices=False)), la.svdvals(x), *la.qr(x), la.pinv(x)]


CASES = {
    "small": (factors_and_solves, definite(2, 5, 5), shuffled(2, 5, 5), normal(2, 5, 3)),
    "large": (factors_and_solves, definite(67, 67), shuffled(67, 67), normal(67, 2)),
    "broadcast": (
        lambda la, a, b, v: [la.solve(a, b), la.solve_triangular(a, b, upper=True), la.solve(a, v)],
        definite(2, 1, 3, 3),
        normal(5, 1, 7, 3, 2),
        normal(3),
    ),
    "eigh": (lambda la, a: [*squares(la.eigh(a)), la.eigvalsh(a)], definite(2, 4, 4)),
    "tall": (decompositions, normal(2, 5, 3)),
    "wide": (decompositions, normal(2, 4)),
    "norms": (
        lambda la, x: [la.matrix_norm(x, ord=n, keepdims=n == 1) for n in ORDERS],
        normal(2, 3, 4),
    ),
    "products": (
        lambda la, a, v: [
            *(la.matrix_power(a, n) for n in (-3, 0, 1, 6)),
            *(la.diagonal(a[:, :2], offset=n) for n in (-1, 0, 2, 5)),
            la.trace(a, offset=1),
            la.cross(a, v),
            la.cross(a, a.mT, axis=1),
            la.outer(v, v[:2]),
        ],
        definite(2, 3, 3) / 3,
        normal(3),
    ),
}


def weighted(results, tensor):
    return sum((y * tensor(normal(*y.shape, 1)[..., 0])).sum() for y in results)


def in_pytorch(function, arrays, order=1):
    inputs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    found = latest = function(TORCH, *inputs)
    for _ in range(order):
        loss = weighted(latest, torch.tensor)
        latest = torch.autograd.grad(loss, inputs, create_graph=True, materialize_grads=True)
        found = [*found, *latest]
    return [y.detach().numpy() for y in found]


def in_singe(function, order=1):
    def run(*inputs):
        inputs = [x.require_grad() for x in inputs]
        found = latest = function(singe.linalg, *inputs)
        for left in reversed(range(order)):
            loss = weighted(latest, lambda w: singe.tensor(w, inputs[0].dtype))
            grads = loss.backward(create_graph=bool(left))
            latest = [grads.get(x, singe.zeros_like(x)) for x in inputs]
            found = [*found, *latest]
        return found

    return run


def assert_close(found, expected, dtype):
    tolerance = 2e-5 if dtype is singe.float32 else 1e-12
    for n, (y, wanted) in enumerate(zip(found, expected, strict=True)):
        assert y.dtype is dtype and y.shape == wanted.shape, n
        atol = tolerance * abs(wanted).max(initial=0)
        np.testing.assert_allclose(y.numpy(), wanted, 0, atol, equal_nan=False, err_msg=str(n))


def check(mode, function, arrays, dtype, order=1):
    inputs = [singe.tensor(x, dtype) for x in arrays]
    expected = in_pytorch(function, [x.numpy() for x in inputs], order)
    assert_close(mode.run(in_singe(function, order), *inputs), expected, dtype)


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(mode, name, dtype):
    check(mode, CASES[name][0], CASES[name][1:], dtype)


@pytest.mark.parametrize("name", CASES)
def test_second_derivatives(name):
    function, *arrays = CASES[name]
    found = in_singe(function, 2)(*(singe.tensor(x, singe.float64) for x in arrays))
    assert_close(found, in_pytorch(function, arrays, 2), singe.float64)


@pytest.mark.parametrize("name", CASES)
def test_forward_derivatives(name):
    """The tangents are symmetric, as PyTorch takes those of `cholesky` and `eigh` to be."""
    function, *arrays = CASES[name]
    tangents = [np.cos(x + x.mT if x.shape[-2:] == x.shape[-1:] * 2 else x) for x in arrays]
    given = [tuple(map(torch.tensor, xs)) for xs in (arrays, tangents)]
    _, expected = torch.autograd.functional.jvp(lambda *xs: tuple(function(TORCH, *xs)), *given)
    given = [[singe.tensor(x, singe.float64) for x in xs] for xs in (arrays, tangents)]
    _, found = singe.jvp(lambda *xs: function(singe.linalg, *xs), *given)
    assert_close(found, [y.numpy() for y in expected], singe.float64)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        (singe.float32, 1e-15),
        (singe.float32, 1e15),
        (singe.float64, 1e-140),
        (singe.float64, 1e140),
    ],
    ids=str,
)
def test_extreme_scales(mode, dtype, scale):
    def function(la, a):
        solves = la.cholesky(a), la.inv(a), la.solve_triangular(a, a.mT, upper=False)
        return [*solves, la.slogdet(a)[1], *squares(la.eigh(a)), *decompositions(la, a)]

    a = singe.tensor(definite(3, 3) * scale, dtype)
    for n in range(len(function(singe.linalg, a))) if not mode.compiled else [slice(None)]:

        def part(la, a, n=n):
            return function(la, a)[n if mode.compiled else slice(n, n + 1)]

        check(mode, part, [a.numpy()], dtype)


def test_a_badly_scaled_or_ill_conditioned_matrix_is_solved(mode):
    scales = 10.0 ** np.arange(-60, 100, 20)
    hilbert = 1 / (np.arange(8) + np.arange(8)[:, None] + 1)
    a = np.stack([scales[:, None] * definite(8, 8) * scales[::-1], np.diag(scales), hilbert])
    found = mode.run(singe.linalg.inv, singe.tensor(a, singe.float64))
    np.testing.assert_allclose(found.numpy(), torch.linalg.inv(torch.tensor(a)), rtol=1e-5)


def test_equal_eigenvalues_and_singular_values_have_gradients(mode):
    def function(la, a):
        return [(la.eigvalsh(a) ** 2).sum(), (la.svd(a)[1] ** 3).sum(), la.pinv(a)]

    check(mode, function, [np.stack([np.eye(3), np.ones((3, 3))])], singe.float64)


def test_the_rank_and_a_cut_pseudo_inverse(mode):
    a = np.stack([np.diag([2, 1e-3, 1e-9]), normal(3, 1) * normal(1, 3), np.zeros((3, 3))])
    rtol = np.array([1e-2, 1e-4], np.float32)[:, None]

    def function(la, a, rtol):
        return [f(a, rtol=r) for r in (None, 0.01, rtol) for f in (la.matrix_rank, la.pinv)]

    given = torch.tensor(a, dtype=torch.float32)
    found = mode.run(lambda *xs: function(singe.linalg, *xs), singe.tensor(a), singe.tensor(rtol))
    expected = function(TORCH, given.expand(2, 3, 3, 3), torch.tensor(rtol))
    for y, wanted in zip(found, expected, strict=True):
        wanted = wanted.numpy() if y.ndim == wanted.ndim else wanted[0].numpy()
        np.testing.assert_allclose(y.numpy(), wanted, rtol=1e-5, atol=1e-6, strict=True)
