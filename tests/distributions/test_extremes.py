"""Where PyTorch gives NaN, inf or noise, and the exact answer is known."""

import math

import numpy as np
import pytest
from scipy import stats

import singe
from singe import distributions as D

inf = math.inf


def test_masked_classes_have_finite_values_and_gradients(mode):
    def results(logits):
        logits = logits.require_grad()
        p, q = D.Categorical(logits=logits), D.Categorical(logits=2 * logits)
        found = [p.entropy(), p.log_prob(0), D.kl_divergence(p, q)]
        return found, singe.grad(1e3 * sum(found), logits)

    found, grad = mode.run(results, singe.tensor([0.5, -inf, 2.0, -inf]))
    wanted, wanted_grad = results(singe.tensor([0.5, 2.0]))
    np.testing.assert_allclose(found, wanted, rtol=1e-5)
    np.testing.assert_allclose(grad.numpy()[::2], wanted_grad.numpy(), rtol=1e-5)
    assert grad.tolist()[1::2] == [0, 0]


def test_infinite_and_huge_logits():
    logits = singe.tensor([-inf, -200, 200, inf]).require_grad()
    d = D.Bernoulli(logits=logits)
    assert d.log_prob([[0], [1]]).tolist() == [[0, 0, -200, -inf], [-inf, -200, 0, 0]]
    own = d.log_prob(d.mode) + d.entropy() + D.kl_divergence(d, d)
    assert own.tolist() == singe.grad(own.sum(), logits).tolist() == [0] * 4
    assert D.kl_divergence(D.Bernoulli(0.5), d).tolist() == pytest.approx(
        [inf, 100 - math.log(2), 100 - math.log(2), inf]
    )
    rare = D.Categorical(logits=[[0, -200], [0, -inf]])
    assert D.kl_divergence(D.Categorical(logits=[0, -200]), rare).tolist() == [0, inf]


def test_the_ends_of_the_supports():
    rate = singe.tensor(0.0).require_grad()
    assert D.Poisson(rate).log_prob([0, 1, 20]).tolist() == [0, -inf, -inf]
    assert singe.grad(D.Poisson(rate).log_prob(0), rate).item() == -1
    assert D.kl_divergence(D.Poisson([0, 0, 1]), D.Poisson([0, 2, 0])).tolist() == [0, 2, inf]
    assert D.Gamma([0.5, 1, 2, 50], 1).log_prob(0).tolist() == [inf, 0, -inf, -inf]
    assert D.Beta([0.5, 1, 2], 1).log_prob(0).tolist() == pytest.approx([inf, 0, -inf], abs=1e-12)
    assert D.NegativeBinomial(0, 0.5).log_prob([0, 1]).tolist() == [0, -inf]
    assert D.NegativeBinomial(2, logits=-inf).log_prob([0, 1]).tolist() == pytest.approx([0, -inf])
    assert D.Uniform(0, 1).log_prob([0, 1]).tolist() == [0, -inf]
    assert D.Normal(0, 1).icdf([0, 1]).tolist() == [-inf, inf]


def test_limits_of_huge_parameters():
    singe.set_default_dtype(singe.float64)
    x, student, normal = [-3, 0.1, 5], D.StudentT([[1e16], [1e100], [inf]]), D.Normal(0, 1)
    np.testing.assert_allclose(student.log_prob(x), [normal.log_prob(x)] * 3, rtol=1e-13)
    np.testing.assert_allclose(student.entropy(), normal.entropy().item(), rtol=1e-13)
    np.testing.assert_allclose(student.variance, 1)
    np.testing.assert_allclose(
        D.NegativeBinomial(1e16, 3e-16).log_prob([0, 2, 9]), stats.poisson.logpmf([0, 2, 9], 3)
    )
    wide = D.Normal(1e20, 1e10)
    for d in (D.Gamma(1e20, 1), D.Poisson(1e20)):
        np.testing.assert_allclose(d.log_prob(1e20 + 2**34), wide.log_prob(1e20 + 2**34), rtol=1e-6)
    np.testing.assert_allclose(D.Gamma(1e20, 1).entropy(), wide.entropy())
    np.testing.assert_allclose(normal.cdf(-30), stats.norm.cdf(-30), rtol=1e-12)
    np.testing.assert_allclose(normal.icdf(1e-200), stats.norm.ppf(1e-200), rtol=1e-13)


@pytest.mark.parametrize("cache_size", [0, 1])
def test_a_squashed_policy_knows_the_density_of_its_saturated_draws(mode, cache_size):
    def results(loc, scale):
        loc, scale = loc.require_grad(), scale.require_grad()
        transforms = [D.TanhTransform(cache_size), D.AffineTransform(1, 3, cache_size=cache_size)]
        policy = D.TransformedDistribution(D.Normal(loc, scale), transforms)
        action = policy.rsample()
        log_prob = policy.log_prob(action)
        grads = (log_prob + action).sum().backward()
        score = singe.grad(policy.log_prob(action.detach()).sum(), loc)
        return log_prob, grads[loc], grads[scale], score

    loc, scale = np.array([-200, -12, 0.3, 6, 30]), np.array([2, 1, 0.5, 0.1, 1])
    z = singe.random.normal(loc.shape).numpy().astype(float)
    singe.seed(0)
    found = mode.run(results, singe.tensor(loc), singe.tensor(scale))
    x = loc + scale * z
    pull = 2 * np.tanh(x) + 3 / np.cosh(x) ** 2
    density = stats.norm.logpdf(x, loc, scale) - np.log(3) + 2 * np.log(np.cosh(x))
    wanted = density, pull, pull * z - 1 / scale, z / scale
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-4)


def test_a_draw_of_sample_has_the_gradients_of_any_other_value():
    for cache_size in (0, 1):
        loc = singe.tensor([0.5, -1.0]).require_grad()
        d = D.TransformedDistribution(D.Normal(0, 1), D.AffineTransform(loc, 2, 0, cache_size))
        x = d.sample()
        np.testing.assert_allclose(singe.grad(d.log_prob(x).sum(), loc), (x - loc) / 4, rtol=1e-5)


def test_the_gradient_for_a_remembered_draw_itself():
    for transform in (D.TanhTransform(), D.SigmoidTransform(), D.ExpTransform()):
        base = D.Normal(singe.zeros(4).require_grad(), 0.5)
        d = D.TransformedDistribution(base, transform)
        x = d.rsample()
        copy = singe.tensor(x.numpy()).require_grad()
        own, other = (singe.grad(d.log_prob(y).sum(), y) for y in (x, copy))
        np.testing.assert_allclose(own, other, rtol=1e-4)


def test_a_saturated_value_from_elsewhere_has_a_finite_density():
    loc = singe.zeros(2).require_grad()
    for transform, ends in [(D.TanhTransform(), [-1, 1]), (D.SigmoidTransform(), [0, 1])]:
        log_prob = D.TransformedDistribution(D.Normal(loc, 1), transform).log_prob(ends)
        assert singe.isfinite(log_prob + singe.grad(log_prob.sum(), loc)).all()
        assert singe.isnan(transform.inv(singe.tensor(1.01)))


def test_a_program_keeps_no_draw_that_was_made_outside_it():
    d = D.TransformedDistribution(D.Normal(singe.zeros(3), 1), D.TanhTransform())
    density = singe.jit(lambda: d.log_prob(x))
    for _ in range(2):
        x = d.sample()
        np.testing.assert_allclose(density(), d.log_prob(x), rtol=1e-4)
    assert density.compilations == 1


@pytest.mark.parametrize("total", [1e-13, 1e-20, 1e-200])
def test_a_tiny_total_count_has_the_right_gradient(mode, total):
    def gradient(n):
        n = n.require_grad()
        return singe.grad(D.NegativeBinomial(n, logits=0).log_prob(singe.arange(2)).sum(), n)

    found = mode.wrap(gradient)(singe.full((2,), total, dtype=singe.float64))
    np.testing.assert_allclose(found, np.log(0.5) + np.array([0, 1 / total]), rtol=1e-12)
