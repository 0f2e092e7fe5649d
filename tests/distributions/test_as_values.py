"""Distributions under the transforms, in modules, in pickles and in ONNX."""

import pickle

import numpy as np
import pytest
from distributions.table import BY_NAME, ROWS
from export.onnx.exported import Exported
from support import loops
from support.modes import MODES

import singe
from singe import distributions as D
from singe import nn, optim
from singe.distributions import constraints


def built(row, dtype=singe.float32):
    return row.make(D, *(singe.tensor(x, dtype) for x in row.parameters))


def every_draw(x):
    """x has positive elements."""
    pair = singe.stack([x, 1 / x], axis=-1)
    return [
        D.Beta(x, 2).rsample(),
        D.StudentT(x).rsample(),
        D.NegativeBinomial(x, 0.9).sample(),
        D.Bernoulli(logits=x).sample(),
        D.Categorical(pair).sample(),
        D.Uniform(-x, x).rsample(),
    ]


def test_draws_are_the_same_everywhere_and_at_any_size():
    found = []
    for mode in MODES:
        singe.seed(1)
        draw = mode.wrap(every_draw, free_axes={"x": ("batch",)})
        xs = [singe.linspace(0.01, 30, size, device=mode.device) for size in (300, 1, 7)]
        found.append(np.concatenate([y.numpy() for x in xs for y in draw(x)]))
        found[-1] = np.append(found[-1], singe.random.state().draws)
        assert not mode.compiled or draw.compilations == 1
    np.testing.assert_allclose(found, [found[0]] * len(found), rtol=1e-6)


@pytest.mark.parametrize("mode", MODES[1:3], ids=str, indirect=True)
def test_draws_and_their_gradients_in_loops_branches_and_maps(mode):
    def run(xp, xs):
        def step(total, x):
            def draw():
                return D.Gamma(x, total).rsample()

            return total + xp.cond(x > 1, draw, lambda: x), None

        xs = xs.require_grad()
        each = xp.vmap(lambda row: xp.scan(step, row[0], row)[0], **draws(xp))
        totals = each(xs)
        return totals, singe.grad(totals.sum(), xs)

    def draws(xp):
        return {"draws": True} if xp is loops else {}

    loops.assert_as_in_python(mode, run, singe.tensor([[2, 0.5, 3], [2, 0.5, 3], [0.2, 9, 1.5]]))


def test_forward_derivatives_and_checkpoints_of_draws():
    a, found = singe.tensor([0.3, 5.0]), []

    def draw(a):
        return D.Beta(a, 2).rsample()

    for f in (draw, singe.checkpoint(draw)):
        singe.seed(0)
        found.append(singe.grad(f(x := a.require_grad()).sum(), x))
    singe.seed(0)
    found.append(singe.jvp(draw, [a], [singe.ones(2)])[1])
    np.testing.assert_allclose(found, [found[0]] * 3, rtol=1e-6)


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_it_stacks_unstacks_and_pickles(row):
    d, values = built(row), singe.tensor(row.values, singe.float32)
    wanted = d.log_prob(values).numpy()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(d)).log_prob(values), wanted)

    twice = [singe.tensor([x, x], singe.float32) for x in row.parameters]
    for stack in (
        singe.vmap(lambda *xs: row.make(D, *xs))(*twice),
        singe.scan(lambda last, xs: (row.make(D, *xs), last), d, twice)[1],
    ):
        assert (stack.batch_shape, stack.event_shape) == ((2, *d.batch_shape), d.event_shape)
        both = singe.vmap(lambda each: each.log_prob(values))(stack)
        np.testing.assert_allclose(both, [wanted] * 2, rtol=1e-6)
        axis = max(values.ndim - len(d.batch_shape + d.event_shape), 0)
        padded = singe.broadcast_to(values, values.shape[:axis] + d.batch_shape + d.event_shape)
        both = stack.log_prob(singe.expand_dims(padded, axis))
        np.testing.assert_allclose(singe.moveaxis(both, axis, 0), [wanted] * 2, rtol=1e-5)


@pytest.mark.parametrize("role", ["covariance_matrix", "precision_matrix", "scale_tril"])
def test_a_batch_that_shares_a_matrix_is_taken_apart(mode, role):
    loc, root = singe.arange(12.0).reshape((3, 2, 2)) / 9, singe.tensor([[2.0, 0], [0.5, 1]])

    def scored(method, root):
        root = root.require_grad()
        lower = singe.tril(root)
        d = D.MultivariateNormal(loc, **{role: lower if role == "scale_tril" else lower @ lower.mT})
        scores = method(D.TransformedDistribution(d, D.ExpTransform()))
        return scores.detach(), singe.grad(scores.sum(), root)

    def score(d):
        return d.log_prob([1.5, 0.5])

    wanted = scored(score, root)
    for method in (
        singe.vmap(score),
        singe.vmap(score, 1, 1),
        singe.vmap(singe.vmap(score)),
        lambda d: singe.scan(lambda _, each: (None, score(each)), None, d)[1],
    ):
        found = mode.wrap(lambda root, method=method: scored(method, root))(root)
        for x, y in zip(found, wanted, strict=True):
            np.testing.assert_allclose(x, y, rtol=1e-5, atol=1e-6)


def test_pytorchs_modules_of_transforms_and_divergences_have_the_same_names():
    transforms = [name for name in D.__all__ if name.endswith("Transform")]
    assert [getattr(D.transforms, x) for x in transforms] == [getattr(D, x) for x in transforms]
    assert (D.kl.kl_divergence, D.kl.register_kl) == (D.kl_divergence, D.register_kl)


class Policy(nn.Module):
    def __init__(self):
        self.mean, self.scale = nn.Linear(3, 2), nn.Param(singe.ones(2))
        self.prior = D.Normal(singe.zeros(2), 3)

    def forward(self, x):
        return D.Normal(self.mean(x), self.scale)


def test_a_module_holds_and_returns_them_through_jit(mode):
    model, x = Policy(), singe.ones(3)

    def loss(d, prior):
        return D.kl_divergence(d, prior).sum()

    wanted = loss(model(x), model.prior).backward()
    forward, compiled_loss = mode.wrap(lambda model, x: model(x)), mode.wrap(loss)
    for _ in range(3):
        grads = compiled_loss(forward(model, x), model.prior).backward()
        for parameter in (model.scale, model.mean.weight):
            np.testing.assert_allclose(grads[parameter], wanted[parameter], rtol=1e-5)
    assert not mode.compiled or forward.compilations == compiled_loss.compilations == 1
    stepped, _ = optim.SGD(lr=0.1).init(model).step(model, grads)
    assert stepped.astype(singe.float64).prior.scale.dtype is singe.float64
    assert singe.loads(singe.dumps(model), Policy()).prior.scale.tolist() == [3, 3]


@pytest.mark.parametrize("name", BY_NAME)
def test_densities_and_means_export(name, tmp_path):
    row = BY_NAME[name]

    def model(*xs):
        d = row.make(D, *xs[1:])
        return d.log_prob(xs[0]), d.base_dist.mean if hasattr(d, "base_dist") else d.mean

    xs = [singe.tensor(x, singe.float32) for x in (row.values, *row.parameters)]
    Exported(model, tmp_path / "model.onnx", *xs, free_axes={"xs": ()}).assert_matches(*xs)


def test_a_model_that_returns_one_exports_its_parameters(tmp_path):
    graph = Exported(Policy(), tmp_path / "policy.onnx", singe.ones((1, 3)))
    assert graph.outputs == {"loc": ["batch", 2], "scale": ["batch", 2]}


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16], ids=str)
@pytest.mark.parametrize("make", [D.Normal, D.Gamma, D.Beta, D.StudentT, D.NegativeBinomial])
def test_half_types_are_rounded_once(make, dtype):
    half = make(singe.tensor([0.5, 300], dtype), 0.5)
    x = half.sample((20,))
    wanted = make(singe.tensor([0.5, 300]), 0.5).log_prob(x.astype(singe.float32))
    assert x.dtype is half.log_prob(x).dtype is dtype
    np.testing.assert_allclose(
        half.log_prob(x).astype(singe.float32), wanted, singe.finfo(dtype).eps
    )


class Exponential(D.Distribution):
    arg_constraints = {"rate": constraints.positive}  # noqa: RUF012
    support = constraints.nonnegative

    def __init__(self, rate, validate_args=None):
        self.rate = rate
        super().__init__(rate.shape, validate_args=validate_args)

    def log_prob(self, value):
        self._validate_sample(value)
        return self.rate.log() - self.rate * value


class Cube(D.Transform):
    def _call(self, x):
        return x**3

    def _inverse(self, y):
        return y ** (1 / 3)

    def log_abs_det_jacobian(self, x, y):
        return (3 * x * x).log()


def test_classes_that_are_written_as_for_pytorch():
    class Standard(D.Normal):
        def __init__(self):
            super().__init__(0, 1)

    d = D.TransformedDistribution(Exponential(singe.ones(1)), Cube()).expand((3,))
    found = singe.jit(lambda d: d.log_prob(8.0))(d)
    np.testing.assert_allclose(found, [-2 - np.log(12)] * 3, rtol=1e-6)
    with pytest.raises(ValueError, match="Exponential: rate must be above 0"):
        Exponential(singe.zeros(1))
    assert D.kl_divergence(Standard(), D.Normal(2, 1)).item() == 2
    D.register_kl(Standard, D.Distribution)(lambda p, q: q.mean * 7)
    assert D.kl_divergence(Standard(), D.Normal(2, 1)).item() == 14
