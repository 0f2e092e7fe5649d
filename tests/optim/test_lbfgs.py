import copy
import itertools
import math
import pickle

import numpy as np
import pytest
from support.optional import torch

import singe
from singe import nn, optim
from singe.optim.lbfgs.history import History
from singe.optim.lbfgs.objective import Objective
from singe.random import normal


class Point(nn.Module):
    def __init__(self, values, dtype=singe.float64):
        self.x = nn.Param(singe.tensor(values, dtype))


def rosenbrock(x):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def solve(function, start, dtype=singe.float64, **settings):
    """The point that was found, and the result, after checking that the result is true of it."""
    model, result = optim.LBFGS(**settings).minimize(lambda m: function(m.x), Point(start, dtype))
    loss = function(model.x)
    assert model.x.dtype is dtype
    assert result.loss == pytest.approx(loss.item(), rel=1e-5, abs=1e-20)
    assert loss <= function(Point(start, dtype).x)
    steepness = abs(singe.grad(loss, model.x)).max().item()
    assert result.converged == (steepness <= settings.get("tolerance_grad", 1e-7))
    return model.x.numpy(), result


@pytest.fixture
def uncompiled():
    """For tests of the method, which is the same on every device."""
    singe.set_default_device("numpy")


def test_it_solves_rosenbrocks_problem(mode):
    x, result = solve(rosenbrock, [-1.2, 1], tolerance_grad=1e-9)
    np.testing.assert_allclose(x, 1, atol=1e-8)
    assert result.converged and result.iterations <= 40 and result.evaluations <= 55


@pytest.mark.parametrize(("size", "history"), [(2, 100), (10, 5), (30, 20)])
def test_it_needs_about_as_many_evaluations_as_pytorch(uncompiled, size, history):
    start = [-1.2, 1] * (size // 2)
    x, calls = torch.tensor(start, dtype=torch.float64, requires_grad=True), []
    theirs = torch.optim.LBFGS(
        [x], 1, 1000, None, 1e-5, 0, history_size=history, line_search_fn="strong_wolfe"
    )

    def closure():
        theirs.zero_grad()
        calls.append(rosenbrock(x))
        calls[-1].backward()
        return calls[-1]

    theirs.step(closure)
    _, result = solve(rosenbrock, start, history_size=history, tolerance_grad=1e-5)
    assert result.converged and result.evaluations <= 1.15 * len(calls)


@pytest.mark.parametrize("capacity", [1, 3, 20])
def test_the_direction_is_that_of_bfgs_over_the_last_pairs(capacity):
    rng, history, pairs = np.random.default_rng(0), History(capacity, 6, singe.float64), []
    for count in range(24):
        step = rng.normal(size=6) * 3.0**-count
        history.add(step, -step)  # no minimum has such a curvature
        pairs.append((step, step * rng.uniform(0.5, 20, 6)))
        history.add(*pairs[-1])
        s, y = pairs[-1]
        inverse = np.eye(6) * (s @ y) / (y @ y)
        for s, y in pairs[-capacity:]:
            v = np.eye(6) - np.outer(y, s) / (s @ y)
            inverse = v.T @ inverse @ v + np.outer(s, s) / (s @ y)
        gradient = rng.normal(size=6)
        np.testing.assert_allclose(history.direction(gradient), -inverse @ gradient, rtol=1e-10)


@pytest.mark.parametrize("scale", [1e-6, 0.03, 1, 40, 1e7])
@pytest.mark.parametrize(
    "shape",
    [lambda x: (x - 1) ** 4 - x, lambda x: -x / (x * x + 2), lambda x: x * x / 50 - singe.sin(x)],
    ids=["quartic", "flattening", "waves"],
)
def test_a_step_meets_the_strong_wolfe_conditions(uncompiled, shape, scale):
    def at(value):
        x = singe.tensor(value, singe.float64).require_grad()
        y = shape(x / scale)
        return y.item(), singe.grad(y, x).item()

    step, result = solve(lambda x: shape(x / scale), 0.0, max_iter=1, tolerance_grad=0)
    (before, first), (after, last) = at(0.0), at(step)
    assert result.iterations == 1
    assert after <= before + 1e-4 * step * first and abs(last) <= 0.9 * abs(first)


@pytest.mark.parametrize("factor", [2.0**-300, 2.0**300])
def test_the_scale_of_the_loss_changes_nothing(uncompiled, factor):
    x, plain = solve(rosenbrock, [-1.2, 1], tolerance_grad=1e-7)
    y, scaled = solve(lambda x: factor * rosenbrock(x), [-1.2, 1], tolerance_grad=factor * 1e-7)
    assert (x.tolist(), plain.evaluations) == (y.tolist(), scaled.evaluations)


def test_it_stops_at_max_iter_and_more_is_never_worse(uncompiled):
    results = [solve(rosenbrock, [-1.2, 1], max_iter=n)[1] for n in range(6)]
    assert [r.iterations for r in results] == list(range(6))
    assert all(not r.converged and "max_iter" in r.message for r in results)
    assert all(a.loss > b.loss for a, b in itertools.pairwise(results))


def test_a_model_at_its_minimum_takes_no_step(uncompiled):
    x, result = solve(rosenbrock, [1, 1], tolerance_grad=0)
    assert x.tolist() == [1, 1] and result[:4] == (0, 0, True, 1)


def test_it_converges_where_rounding_hides_the_decrease(uncompiled):
    x, result = solve(lambda x: 1e6 + rosenbrock(x), [-1.2, 1], tolerance_grad=1e-10)
    assert result.converged and abs(x - 1).max() < 1e-9


@pytest.mark.parametrize("dtype", [singe.float32, singe.float16, singe.bfloat16], ids=str)
def test_a_narrow_type_stalls_early_near_the_minimum(uncompiled, dtype):
    rng = np.random.default_rng(0)
    a, b = (singe.tensor(rng.normal(size=shape), dtype) for shape in [(40, 8), (40,)])
    x, result = solve(lambda x: ((a @ x - b) ** 2).mean(), [0] * 8, dtype, tolerance_grad=0)
    best = np.linalg.lstsq(*(y.astype(singe.float64).numpy() for y in (a, b)))[0]
    assert not result.converged and "No step" in result.message and result.evaluations < 200
    assert abs(x - best).max() < 4 * singe.finfo(dtype).eps


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (100 * x - singe.log(x)).sum(),
        lambda x: singe.where(x > 0, 100 * x - singe.log(abs(x)), math.inf).sum(),
        lambda x: singe.where(x > 0, 100 * x - singe.log(abs(x)), -math.inf).sum(),
        lambda x: singe.where(x > 0, 100 * x - singe.log(x.sqrt() ** 2), -1e9).sum(),
    ],
    ids=["nan", "inf", "minus-inf", "nan-gradient"],
)
def test_it_backs_off_where_the_loss_is_not_finite(function):
    x, result = solve(function, [0.3, 0.02, 5])
    assert result.converged
    np.testing.assert_allclose(x, 0.01, rtol=1e-8)


def test_it_backs_off_from_a_failed_check(mode):
    def bounded(x):  # the index is out of range for x < 0
        return (100 * x - singe.log(abs(x)) + singe.zeros(1)[(x < 0).astype(singe.int64)]).sum()

    x, result = solve(bounded, [0.3, 0.02])
    assert result.converged and x == pytest.approx([0.01, 0.01])


def test_a_minimum_beyond_the_domain_is_reported(uncompiled):
    x, result = solve(lambda x: x + singe.zeros(1)[(x < 1).astype(singe.int64)], 3.0)
    assert 1 <= x < 1.001 and not result.converged and "index 1 is out of range" in result.message


@pytest.mark.parametrize("dtype", [singe.float32, singe.float64], ids=str)
@pytest.mark.parametrize("function", [lambda x: x, lambda x: -singe.exp(x)], ids=["line", "exp"])
def test_a_loss_without_a_minimum_leaves_a_finite_model(uncompiled, function, dtype):
    x, result = solve(function, 0.5, dtype, max_iter=10)
    assert np.isfinite(x) and -math.inf < result.loss < -1e30 and not result.converged


def test_it_finds_a_kink(uncompiled):
    x, _ = solve(lambda x: abs(x - 0.3).sum() + (x * x).sum() / 4, [2, -1])
    np.testing.assert_allclose(x, 0.3, atol=1e-6)


class Parts(nn.Module):
    def __init__(self):
        self.wide = nn.Param(singe.zeros((2, 2), dtype=singe.float64))
        self.narrow = self.twin = nn.Param(singe.zeros(()))
        self.fixed, self.unused = nn.Param(singe.ones(2)), nn.Param(singe.full((3,), -0.0))
        self.empty = nn.Param(singe.zeros((0, 2)))
        self.table = nn.Embedding(5, 2, sparse=True)


def test_each_kind_of_parameter(mode):
    def loss_fn(m):
        rows = m.table(singe.tensor([1, 3]))
        errors = [m.wide - 0.1, m.narrow + m.twin - 3 * m.fixed, rows - 2, m.empty]
        return sum((error**2).sum() for error in errors)

    start = Parts().freeze("fixed")
    before = {path: x.numpy() for path, x in start.tensors().items()}
    model, result = optim.LBFGS(tolerance_grad=1e-12).minimize(loss_fn, start)
    assert result.converged and model.narrow is model.twin and model.narrow.item() == 1.5
    np.testing.assert_allclose(model.wide.numpy(), 0.1, atol=1e-12)
    before["table.weight"][[1, 3]], rows = 2, before["table.weight"][[1, 3]]
    for path in ("fixed", "unused", "empty", "table.weight"):
        np.testing.assert_array_equal(model.tensors()[path].numpy(), before[path], strict=True)
    assert model.param_ids() == start.param_ids() and model.fixed.frozen and model.wide.tracked
    assert model.devices() == start.devices() and model.narrow.dtype is singe.float32
    assert not start.wide.any() and start.table.weight[[1, 3]].tolist() == rows.tolist()


def test_the_loss_may_use_the_given_model_as_a_constant(mode):
    start = Point([2, 4])
    model, _ = optim.LBFGS().minimize(lambda m: (m.x**2 + (m.x - start.x) ** 2).sum(), start)
    assert model.x.tolist() == pytest.approx([1, 2])


def test_the_loss_may_hold_derivatives(mode):
    def loss_fn(m):  # fits m.x[0] * exp(m.x[1] * t) to y' = -2 y, y(0) = 3
        t = singe.linspace(0, 1, 5, dtype=singe.float64).require_grad()
        y = m.x[0] * singe.exp(m.x[1] * t)
        return ((singe.grad(y.sum(), t, create_graph=True) + 2 * y) ** 2).sum() + (y[0] - 3) ** 2

    model, result = optim.LBFGS().minimize(loss_fn, Point([1, 0]))
    assert result.converged and model.x.tolist() == pytest.approx([3, -2])


def test_every_evaluation_has_the_same_draws(mode):
    def loss_fn(m):
        return ((m.x - normal((4,), dtype=singe.float64)) ** 2).sum()

    target, following = normal((4,), dtype=singe.float64).tolist(), singe.random.state()
    singe.seed(0)
    model, result = optim.LBFGS().minimize(loss_fn, Point([0] * 4))
    assert result.converged and model.x.tolist() == pytest.approx(target)
    assert singe.random.state() == following


def test_running_state_is_updated_once_for_each_iteration(mode):
    x, y = normal((16, 2)) + 5, normal((16, 1))
    start = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    model, result = optim.LBFGS(max_iter=3).minimize(lambda m: nn.mse_loss(m(x), y), start)
    assert result.iterations == model[0].num_batches_tracked.item() == 3
    np.testing.assert_allclose(model[0].running_mean, (1 - 0.9**3) * x.mean(0), rtol=1e-5)
    assert not start[0].running_mean.any()


def test_the_loss_is_compiled_once_and_sees_new_data():
    traces, data = [], {"target": singe.ones(2)}

    def loss_fn(m):
        traces.append(None)
        return (singe.cosh(m.x - data["target"])).sum()

    first, _ = optim.LBFGS().minimize(loss_fn, Point([0, 0]))
    data["target"] = singe.tensor([2.0, 3.0])
    second, _ = optim.LBFGS(history_size=3).minimize(loss_fn, Point([5, 5]))
    assert first.x.tolist() == pytest.approx([1, 1]) and second.x.tolist() == pytest.approx([2, 3])
    assert len(traces) == 1


def test_autocast_does_not_round_the_history(monkeypatch):
    monkeypatch.setenv("SINGE_BFLOAT16", "always")
    plain = solve(rosenbrock, [-1.2, 1] * 4, singe.float32, max_iter=30)
    with singe.autocast(singe.bfloat16):
        rounded = solve(rosenbrock, [-1.2, 1] * 4, singe.float32, max_iter=30)
    assert (plain[0].tolist(), plain[1]) == (rounded[0].tolist(), rounded[1])


def test_it_backs_off_from_a_matrix_that_is_not_positive_definite(mode):
    def loss_fn(m):  # the negative log-likelihood of a correlation, for a sample's 0.99
        covariance = singe.eye(2, dtype=singe.float64) * (1 - m.x) + m.x
        factor = singe.linalg.cholesky(covariance)
        sample = singe.tensor([[1, 0.99], [0.99, 1]], singe.float64)
        fit = singe.linalg.trace(singe.linalg.solve(covariance, sample))
        return fit / 2 + singe.log(factor[0, 0] * factor[1, 1])

    model, result = optim.LBFGS().minimize(loss_fn, Point(0.5))
    assert result.converged and model.x.item() == pytest.approx(0.99)


def test_many_different_losses_cause_no_warning():
    for target in range(9):
        x, _ = solve(lambda x, target=singe.tensor(target): (x - target) ** 2, 0.5)  # noqa: B008
        assert x == pytest.approx(target)


@pytest.mark.parametrize("count", [0, 12])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_ctrl_c_or_an_error_keeps_the_progress(uncompiled, monkeypatch, count, error):
    evaluate, start = Objective.evaluate, Point([-1.2, 1])

    def interrupted(self, x):
        if self.evaluations == count:
            raise error
        return evaluate(self, x)

    with monkeypatch.context() as patch, pytest.raises(error) as caught:
        patch.setattr(Objective, "evaluate", interrupted)
        _ = optim.LBFGS().minimize(lambda m: rosenbrock(m.x), start)
    model, result = caught.value.model, caught.value.result
    x, _ = solve(rosenbrock, [-1.2, 1], max_iter=result.iterations)
    assert model.x.tolist() == x.tolist() and start.x.tolist() == [-1.2, 1]
    assert not result.converged and (result.iterations > 5) == bool(count)


def test_the_settings_are_a_config():
    settings = optim.LBFGS(max_iter=5, tolerance_grad=0)
    assert pickle.loads(pickle.dumps(settings)) == copy.deepcopy(settings) == settings
    assert optim.LBFGS.from_dict(settings.to_dict()) == settings


def minimize(loss_fn, model=None):
    return optim.LBFGS().minimize(loss_fn, Point([0, 2]) if model is None else model)


BAD_CALLS = {
    "max_iter must be at least 0": lambda: optim.LBFGS(max_iter=-1),
    "history_size must be at least 1": lambda: optim.LBFGS(history_size=0),
    "tolerance_grad must be from 0": lambda: optim.LBFGS(tolerance_grad=math.nan),
    "tolerance_change": lambda: optim.LBFGS(tolerance_change=1e-9),
    "no attribute 'init'. Use model, result": lambda: optim.LBFGS().init(Point([0])),
    "a function and a module, got function and Tensor": lambda: minimize(rosenbrock, singe.ones(2)),
    "no trainable parameters": lambda: minimize(lambda m: m.x.sum(), Point([0]).freeze()),
    r"valid\(\) with train\(\)": lambda: minimize(lambda m: m.x.sum(), Point([0]).valid()),
    "must return one tensor, got tuple": lambda: minimize(lambda m: (m.x.sum(), 0)),
    r"the loss has shape \(2,\)": lambda: minimize(lambda m: m.x),
    "not computed from any trainable": lambda: minimize(lambda m: m.x.detach().sum()),
    "not a model from outside": lambda: minimize(lambda _: Point([1]).x.sum()),
    "x holds NaN or infinity": lambda: minimize(lambda m: m.x[0], Point([0, -math.inf])),
    "given model is -inf": lambda: minimize(lambda m: m.x.log().sum()),
    "gradient .* is not finite": lambda: minimize(lambda m: m.x.sqrt().sum()),
    "index 2 is out of range": lambda: minimize(lambda m: m.x[m.x.astype(singe.int64)].sum()),
    "test_lbfgs.py:.* calls minimize": lambda: singe.jit(lambda: minimize(lambda m: m.x.sum()))(),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named(message):
    with pytest.raises(singe.SingeError, match=message):
        BAD_CALLS[message]()


def test_a_discarded_result_warns(uncompiled):
    with pytest.warns(singe.SingeWarning, match="model, result = "):
        optim.LBFGS(max_iter=0).minimize(lambda m: m.x.sum(), Point([0]))
