"""Linear algebra in loops, branches and maps, and what of it returns to Python."""

import numpy as np
import pytest

import singe
from singe import export, linalg, nn
from singe.compiler.host_rows import HostRow
from singe.random import normal


@pytest.fixture
def host_calls(monkeypatch):
    """Gains an entry whenever a native program returns to Python for one."""
    calls, run = [], HostRow.run
    monkeypatch.setattr(HostRow, "run", lambda *args: calls.append(run(*args)))
    return calls


def definite(*shape):
    x = normal(shape, dtype=singe.float64)
    return x @ x.mT + singe.eye(shape[-1])


def assert_same(found, expected):
    for y, wanted in zip(found, expected, strict=True):
        np.testing.assert_allclose(y.numpy(), wanted.numpy(), rtol=1e-9, atol=1e-12, strict=True)


def with_gradients(function):
    def run(*inputs):
        inputs = [x.require_grad() for x in inputs]
        y = function(*inputs)
        grads = y.sin().sum().backward()
        return [y, *(grads[x] for x in inputs)]

    return run


def kalman_filter(noise, observations):
    def step(state, observed):
        mean, covariance = state
        total, surprise = covariance + noise, observed - mean
        white = linalg.solve_triangular(linalg.cholesky(total), surprise, upper=False)
        gain = linalg.solve(total, covariance).mT
        state = mean + gain @ surprise, linalg.inv(linalg.inv(covariance) + noise) + noise
        return state, white @ white + linalg.slogdet(total).logabsdet + linalg.det(gain)

    return singe.scan(step, (observations[0], noise), observations)[1]


def test_a_kalman_filter_and_its_gradient_never_return_to_python(host_calls):
    given, function = (
        (definite(3, 3), normal((20, 3), dtype=singe.float64)),
        with_gradients(kalman_filter),
    )
    assert_same(singe.jit(function)(*given), function(*given))
    assert not host_calls


def test_other_factorisations_return_once_for_each_step(host_calls):
    def function(a, steps):
        def step(x, scale):
            return x * scale + linalg.svdvals(a).sum(), linalg.eigvalsh(x)

        return singe.scan(step, a, steps)[1]

    given, function = (definite(2, 2), normal((5,), dtype=singe.float64)), with_gradients(function)
    compiled = singe.jit(function)
    assert_same(compiled(*given), function(*given))
    assert len(host_calls) == 1 + 5  # the SVD is the same in every step
    assert "host call: linalg.eigvalsh" in compiled.explain(*given)


@pytest.mark.parametrize("order", [1, 2, 4, 9, 64])
def test_kernels_of_any_order_agree_with_lapack(order, host_calls):
    def function(a, m, b):
        solves = [linalg.solve_triangular(a, b, upper=upper) for upper in (False, True)]
        m = m.require_grad()
        cofactors = singe.grad(linalg.det(m).sum(), m)
        return [linalg.cholesky(a), linalg.solve(m, b), *solves, *linalg.slogdet(m), cofactors]

    m, b = (normal((3, order, n), dtype=singe.float64) / 4 for n in (order, 70))
    given = definite(3, order, order), m, b
    assert_same(singe.jit(function)(*given), function(*given))
    assert not host_calls


def several(a, b):
    solves = linalg.solve(a, b), linalg.solve_triangular(linalg.cholesky(a), b, upper=False)
    return sum(solves) * linalg.slogdet(a)[1] + linalg.eigvalsh(a)[..., None] + linalg.qr(b).Q


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)], ids=str)
def test_vmap_equals_a_loop(mode, axes):
    def looped(a, b):
        items = (x if axis == 0 else [x] * 4 for x, axis in zip((a, b), axes, strict=True))
        return singe.stack(list(map(several, *items)))

    both = definite(4, 3, 3), normal((4, 3, 2), dtype=singe.float64)
    given = [x if axis == 0 else x[0] for x, axis in zip(both, axes, strict=True)]
    mapped = with_gradients(singe.vmap(several, axes))
    assert_same(mode.run(mapped, *given), with_gradients(looped)(*given))


def test_a_matrix_that_items_share_is_factored_once():
    a, b = singe.eye(3), singe.ones((50, 3, 1))
    for function in (linalg.solve, singe.vmap(linalg.solve, (None, 0))):
        assert "solve 1x[3x3] for 50 columns" in singe.jit(function).explain(a, b)


def test_a_checkpoint_and_a_while_loop(mode):
    def root(a):
        def step(x):
            return (x + linalg.solve(x, a)) / 2

        def is_rough(x):
            return linalg.matrix_norm(x @ x - a, ord=2) > 1e-13

        return singe.while_loop(is_rough, step, a, max_steps=30)

    def by_eigenvalues(a):
        values, vectors = linalg.eigh(a)
        return vectors * values.sqrt() @ vectors.mT

    a = singe.tensor([[2, 0.5], [0.5, 1]], singe.float64)
    found = mode.run(with_gradients(lambda a: root((a + a.mT) / 2)), a)
    assert_same(found, mode.run(with_gradients(singe.checkpoint(by_eigenvalues)), a))


def test_free_axes_share_one_program(host_calls):
    def function(a, b):
        return linalg.solve(a, b) + linalg.diagonal(linalg.cholesky(a))[..., None]

    function = with_gradients(function)
    for names, orders in [((None, None), (3, 3, 3)), (("order", "order"), (2, 5, 3))]:
        axes = {"inputs.0": ("batch", *names), "inputs.1": ("batch", names[0], "columns")}
        compiled = singe.jit(lambda inputs: function(*inputs), free_axes=axes)
        for batch, order, columns in zip((4, 1, 300), orders, (2, 70, 1), strict=True):
            given = (
                definite(batch, order, order),
                normal((batch, order, columns), dtype=singe.float64),
            )
            assert_same(compiled(given), function(*given))
        with pytest.raises(ValueError, match="solve: item 7 of"):
            compiled((given[0] * (singe.arange(300) != 7)[:, None, None], given[1]))
        assert compiled.compilations == 1 and bool(host_calls) == bool(names[0])


def test_a_free_axis_may_make_a_matrix_square_tall_or_wide():
    @with_gradients
    def function(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        return u * s.sqrt() @ vh + linalg.qr(a).Q.sum()

    compiled = singe.jit(lambda a: function(a), free_axes={"a": ("rows",)})
    for rows in (2, 3, 4, 1):
        a = normal((rows, 2), dtype=singe.float64)
        assert_same(compiled(a), function(a))
    assert compiled.compilations == 3


def test_a_factor_of_weights_is_kept_and_still_checked():
    model, x = nn.Linear(40, 40).valid(), singe.ones(40)
    run = singe.jit(lambda model, x: linalg.solve(model.weight, singe.eye(40)) @ x)
    assert "solve" not in run.explain(model, x).split("at every call")[1]
    np.testing.assert_allclose(model.weight @ run(model, x), x, atol=1e-3)
    singular = model.map(lambda _, p: p * 0)
    for _ in range(2):
        with pytest.raises(ValueError, match="singular"):
            run(singular, x)


def test_a_failure_names_the_items_of_vmap_through_a_loop(mode):
    def chain(a):
        return singe.scan(lambda x, _: (x - singe.eye(2), linalg.cholesky(x)), a, length=3)[1]

    scales = singe.full((3, 2, 4, 1, 1), 9.0).at[1:, 1, 2].set(1.5)
    with pytest.raises(
        ValueError, match=r"cholesky: item \(1, 1, 2\) of the batch is not positive"
    ):
        mode.run(singe.vmap(singe.vmap(chain)), scales * singe.eye(2))


@pytest.mark.parametrize("function", [linalg.cholesky, linalg.inv, lambda a: linalg.svd(1 / a)[0]])
def test_a_branch_that_is_not_chosen_raises_nothing(mode, function):
    def careful(a):
        return singe.cond(a[0, 0] > 0, function, lambda a: a, a)

    a = singe.tensor([[[2, 1], [1, 3]], [[0, 0], [0, 0]]], singe.float64)
    expected = [with_gradients(f)(x) for f, x in zip((function, singe.positive), a, strict=True)]
    assert_same(mode.run(with_gradients(careful), a[1]), expected[1])
    found = mode.run(with_gradients(singe.vmap(careful)), a)
    assert_same(found, list(map(singe.stack, zip(*expected, strict=True))))


def test_a_failure_leaves_donated_arguments_intact():
    step = singe.jit(lambda x, a: (x + 1, linalg.inv(a)), donate="x")
    x, _ = step(singe.zeros(4), singe.eye(2))
    with pytest.raises(ValueError, match="singular"):
        step(x, singe.ones((2, 2)))
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("name", ["linalg.cholesky", r"callback\(sin\)"])
def test_export_refuses_a_host_call_and_names_the_line(tmp_path, name):
    pytest.importorskip("onnx")

    def model(x):
        return linalg.cholesky(x) if "linalg" in name else singe.callback(np.sin, x, x)

    line = f"test_transforms.py:{model.__code__.co_firstlineno + 1}"
    with pytest.raises(export.ExportError, match=rf"{line} calls {name}, for which ONNX has no op"):
        export.onnx(
            lambda x: singe.scan(lambda c, a: (c, model(a)), 0, x)[1],
            tmp_path / "m",
            singe.ones((3, 2, 2)),
        )
