"""Seeded tests of fit, and the gradients of draws against the derivative of the exact CDF."""

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import singe
from singe import distributions as D

COUNT, CHANCE = 8000, 1e-4
TYPES = [singe.float32, singe.float64]


def columns(*rows, dtype=singe.float64):
    return [singe.tensor(column, dtype) for column in np.array(rows).reshape(len(rows), -1).T]


def assert_fits(x, cdf):
    """Kolmogorov and Smirnov's test. A float stands for all that is rounded or clipped to it."""
    info = np.finfo(x.dtype)
    below, above = (
        (x + np.nextafter(x, end).astype(np.longdouble)) / 2 for end in (-info.max, info.max)
    )
    below = np.where(x == info.smallest_normal, 0, below)
    above = np.where(x == 1 - info.epsneg, 1, np.where(x == info.max, np.inf, above))
    low, high = cdf(below.astype(float)), cdf(above.astype(float))
    ranks = low + (high - low) * np.random.default_rng(0).random(x.shape)
    assert stats.kstest(ranks, "uniform").pvalue > CHANCE


CONTINUOUS = {
    "Normal": (stats.norm, [(0, 1), (1e3, 1e-2)]),
    "Uniform": (lambda a, b: stats.uniform(a, b - a), [(0, 1), (-1e4, 3)]),
    "Gamma": (
        lambda a, rate: stats.gamma(a, scale=1 / rate),
        [(1e-3, 1), (1e-2, 1e-9), (0.5, 2), (0.999, 1), (1, 1), (2.5, 1e3), (1e3, 1), (1e6, 7)],
    ),
    "Beta": (stats.beta, [(1e-3, 1e-3), (0.5, 0.5), (1e-2, 5), (2, 0.05), (3, 8), (1e6, 2e6)]),
    "StudentT": (stats.t, [(0.1, 0, 1), (1, 0, 1), (4, -3, 2), (1e12, 0, 1), (np.inf, 0, 1)]),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", CONTINUOUS)
def test_continuous_draws_fit(name, dtype):
    reference, rows = CONTINUOUS[name]
    d = getattr(D, name)(*columns(*rows, dtype=dtype))
    draws = d.sample((COUNT,))
    assert draws.dtype is dtype and singe.isfinite(d.log_prob(draws)).all()
    for row, x in zip(rows, draws.numpy().T, strict=True):
        assert_fits(x, reference(*row).cdf)


def assert_counts_fit(x, reference):
    """The chi-square test, on bins of about equal chance."""
    edges = np.unique(reference.ppf([*np.linspace(0.02, 0.98, 30), 0.999]))
    expected = np.diff([0, *reference.cdf(edges), 1]) * len(x)
    found = np.bincount(np.searchsorted(edges, x), minlength=len(expected))
    is_possible = expected > 0
    assert (x == np.floor(x)).all() and not found[~is_possible].any()
    assert stats.chisquare(found[is_possible], expected[is_possible]).pvalue > CHANCE


COUNTS = {
    "Poisson": (stats.poisson, [(x,) for x in (1e-3, 0.7, 9.99, 10, 31, 1e4, 1e9)]),
    "NegativeBinomial": (
        lambda n, p: stats.nbinom(n, 1 - p),
        [(1e-2, 0.9), (1, 0.5), (7.5, 0.99), (1e6, 1e-5)],
    ),
    "Bernoulli": (stats.bernoulli, [(0.01,), (0.5,), (0.9,)]),
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("name", COUNTS)
def test_counts_fit(name, dtype):
    reference, rows = COUNTS[name]
    draws = getattr(D, name)(*columns(*rows, dtype=dtype)).sample((COUNT,))
    assert draws.dtype is dtype
    for row, x in zip(rows, draws.numpy().T, strict=True):
        assert_counts_fit(x, reference(*row))


def test_a_rate_at_which_the_plain_density_is_all_rounding():
    x = D.Poisson(*columns(1e20)).sample((COUNT,)).numpy()[:, 0]
    assert_fits((x - 1e20) / 1e10, stats.norm.cdf)


@pytest.mark.parametrize("given", ["probs", "logits"])
def test_classes_fit(given):
    probs = np.array([0.5, 0, 0.01, 0.29, 0.2])
    weights = singe.tensor(probs * 7)
    x = D.Categorical(**{given: weights if given == "probs" else weights.log()}).sample((COUNT,))
    found = np.bincount(x.numpy())
    assert (
        not found[1] and stats.chisquare(found[probs > 0], probs[probs > 0] * COUNT).pvalue > CHANCE
    )


def test_vectors_fit():
    covariance, loc = np.array([[4, 1.9, 0], [1.9, 1, 0.1], [0, 0.1, 9]]), np.array([1.0, -2, 0])
    x = D.MultivariateNormal(loc, precision_matrix=np.linalg.inv(covariance)).sample((COUNT,))
    for direction in np.random.default_rng(0).normal(size=(6, 3)):
        spread = np.sqrt(direction @ covariance @ direction)
        assert_fits(x.numpy() @ direction, stats.norm(loc @ direction, spread).cdf)


def test_certain_outcomes():
    inf = np.inf
    for d, wanted in [
        (D.Bernoulli([0, 1]), [0, 1]),
        (D.Bernoulli(logits=[-inf, -100, 100, inf]), [0, 0, 1, 1]),
        (D.Categorical(logits=[[-inf, 0, -inf], [-100, 0, 100]]), [1, 2]),
        (D.Poisson([0, inf]), [0, inf]),
        (D.NegativeBinomial([0, 1e9], [0.5, 0]), [0, 0]),
    ]:
        assert (d.sample((1000,)).numpy() == wanted).all()


def test_a_uniform_draw_never_rounds_up_to_high():
    x = D.Uniform(2.0**23, 2.0**23 + 4).sample((COUNT,)).numpy() - 2.0**23
    assert stats.chisquare(np.bincount(x.astype(int))).pvalue > CHANCE and x.max() == 3


def test_beta_draws_reach_each_of_the_floats_below_1():
    x = D.Beta(*columns((2, 0.05))).sample((COUNT,)).numpy()
    assert np.unique((1 - x) * 2**53)[:5].tolist() == [1, 2, 3, 4, 5]


def test_unchecked_bad_parameters_end_the_loops_with_nan(mode):
    def draws(x):
        return D.Gamma(x, 1, False).sample(), D.Poisson(x, False).sample()

    for x in mode.run(draws, singe.tensor([np.nan, -0.5, -3, -np.inf])):
        assert singe.isnan(x).all()


# Both tails, since differences of the CDF keep their digits only in the smaller one.
GRADIENTS = {
    "Gamma": (
        lambda x, a: (special.gammainc(a, 3 * x), special.gammaincc(a, 3 * x)),
        [(1e-3,), (0.02,), (0.5,), (1,), (2.5,), (40,), (1e3,), (1e5,)],
        lambda a: D.Gamma(a, 3),
    ),
    "Beta": (
        lambda x, a, b: (special.betainc(a, b, x), special.betaincc(a, b, x)),
        [(1e-3, 1e-3), (0.5, 0.5), (1e-2, 5), (2, 0.05), (3, 8), (1e3, 0.1), (1, 1e3), (1e4, 3e4)],
        D.Beta,
    ),
    "StudentT": (
        lambda x, df: (special.stdtr(df, x), special.stdtr(df, -x)),
        [(0.3,), (1,), (4,), (30,)],
        D.StudentT,
    ),
}


@pytest.mark.parametrize("name", GRADIENTS)
def test_a_draw_keeps_its_rank_as_a_parameter_moves(name):
    tails, rows, make = GRADIENTS[name]
    arrays = list(np.repeat(rows, 100, axis=0).T.astype(float))
    parameters = [singe.tensor(x, singe.float64).require_grad() for x in arrays]
    d = make(*parameters)
    draws = d.rsample()
    x, grads, density = draws.numpy(), draws.sum().backward(), d.log_prob(draws).exp().numpy()
    is_left, is_usable = tails(x, *arrays)[0] < 0.5, abs(x) > 1e-300
    for n, parameter in enumerate(parameters):
        step = 1e-3 * np.minimum(arrays[n], arrays[n] ** 0.5)

        def cdf(steps, n=n, step=step):
            left, right = tails(x, *arrays[:n], arrays[n] + steps * step, *arrays[n + 1 :])
            return np.where(is_left, left, -right)

        change = (8 * (cdf(1) - cdf(-1)) - (cdf(2) - cdf(-2))) / (12 * step)
        found = grads[parameter].numpy()
        np.testing.assert_allclose(found[is_usable], (-change / density)[is_usable], rtol=1e-6)


def test_a_draw_moves_with_its_place_and_scale():
    a, b = (singe.tensor(x).require_grad() for x in ([0.5, 2.0], [3.0, 7.0]))
    for d, wanted in [
        (D.Normal(a, b), lambda x: [singe.ones(2), (x - a) / b]),
        (D.StudentT(3, a, b), lambda x: [singe.ones(2), (x - a) / b]),
        (D.Uniform(a, b), lambda x: [(b - x) / (b - a), (x - a) / (b - a)]),
        (D.Gamma(2, a * b), lambda x: [-x / a, -x / b]),
    ]:
        grads = (x := d.rsample()).sum().backward()
        np.testing.assert_allclose([grads[a], grads[b]], wanted(x), rtol=1e-5)
        assert not d.sample().tracked


def test_second_derivatives_of_draws(mode):
    """Against second differences of the quantile function, at the rank of each draw."""

    def curvatures(a):
        a = a.require_grad()
        draws = D.Gamma(a, 1).rsample(), D.Beta(a, 2).rsample()
        slopes = (singe.grad(x.sum(), a, create_graph=True) for x in draws)
        return draws, [singe.grad(slope.sum(), a) for slope in slopes]

    a, step = np.array([0.4, 1, 3, 20] * 4), 1e-4
    draws, found = mode.run(curvatures, singe.tensor(a, singe.float64))
    for x, curvature, at in zip(
        draws, found, [stats.gamma, lambda a: stats.beta(a, 2)], strict=True
    ):
        below, above = (at(a + side * step).ppf(at(a).cdf(x.numpy())) for side in (-1, 1))
        wanted = (below + above - 2 * x.numpy()) / step**2
        np.testing.assert_allclose(curvature.numpy(), wanted, rtol=1e-5, atol=1e-5)


def test_the_gamma_cdf_and_its_gradient_in_both_tails():
    pairs = [(1e-3, 1e-200), (1e-3, 0.9), (0.5, 1.6), (1, 2), (3, 1e-5), (7, 30), (3e3, 2.7e3)]
    a, x = (column.require_grad() for column in columns(*pairs))
    found = D.Gamma(a, 1).cdf(x)
    with mpmath.workdps(40):
        cdf = lambda a, x: mpmath.gammainc(a, 0, x, regularized=True)  # noqa: E731
        wanted = [[cdf(*pair), mpmath.diff(cdf, pair, (1, 0))] for pair in pairs]
    both = np.stack([found.numpy(), singe.grad(found.sum(), a).numpy()], axis=1)
    np.testing.assert_allclose(both, np.array(wanted, float), rtol=1e-11)
    assert D.Gamma(2.5, 1).cdf([0, np.inf]).tolist() == [0, 1]
