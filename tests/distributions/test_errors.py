import math

import pytest

import singe
from singe import distributions as D

EYE = [[1, 0], [0, 1]]


def squashed(*transforms, **options):
    return D.TransformedDistribution(D.Normal(0, 1), list(transforms), **options)


# Each is given a tensor, whose values are the bad ones.
BAD_VALUES = [
    ("Normal: scale must be above 0, but element 1 is not", [1, 0], lambda x: D.Normal(0, x)),
    ("Normal: loc must be free of NaN, but it is not", math.nan, lambda x: D.Normal(x, 1)),
    (r"low must be below high, but element \(1, 0\)", [[0, 0], [1, 0]], lambda x: D.Uniform(x, 1)),
    ("Gamma: rate must be above 0", -1, lambda x: D.Gamma(1, x)),
    ("Beta: concentration0 must be above 0", 0, lambda x: D.Beta(1, x)),
    ("StudentT: df must be above 0", math.nan, D.StudentT),
    ("Poisson: rate must be at least 0", -1e-9, D.Poisson),
    ("Bernoulli: probs must be from 0 to 1", 1.1, D.Bernoulli),
    ("probs must be from 0 to 1, and below", 1, lambda x: D.NegativeBinomial(1, x)),
    ("probs must be finite, at least 0 and not all 0, but item 1", [[1, 0], [0, 0]], D.Categorical),
    ("probs must be finite, at least 0", [-1, -2], D.Categorical),
    ("logits must be .* not all -inf", [-math.inf] * 2, lambda x: D.Categorical(logits=x)),
    (
        "covariance_matrix must be .* symmetric",
        [[2, 1], [0, 2]],
        lambda x: D.MultivariateNormal([0, 0], x),
    ),
    ("positive.definite", [[1, 2], [2, 1]], lambda x: D.MultivariateNormal([0, 0], x)),
    (
        "scale_tril must be lower",
        [[1, 1], [1, 1]],
        lambda x: D.MultivariateNormal([0, 0], scale_tril=x),
    ),
    ("Gamma.log_prob: the value must be at least 0", -1, D.Gamma(1, 1).log_prob),
    ("Beta.log_prob: the value must be from 0 to 1", 1.5, D.Beta(1, 1).log_prob),
    ("Uniform.cdf: the value must be from the lower", 2, D.Uniform(0, 1).cdf),
    ("Normal.icdf: the value must be from 0 to 1", -0.1, D.Normal(0, 1).icdf),
    ("the value must be a whole number from 0 up", 0.5, D.Poisson(1).log_prob),
    ("the value must be a whole number from 0 up", -1, D.NegativeBinomial(1, 0.5).log_prob),
    ("the value must be 0 or 1", 0.5, D.Bernoulli(0.5).log_prob),
    ("the value must be a whole number from 0 to 1", -1, D.Categorical([1, 1]).log_prob),
    ("the value must be above 0", 0, squashed(D.ExpTransform()).log_prob),
    (
        "the value must be a possible result of TanhTransform",
        2.5,
        squashed(D.TanhTransform(), D.AffineTransform(0, 2)).log_prob,
    ),
]


@pytest.mark.parametrize(("message", "values", "call"), BAD_VALUES, ids=range(len(BAD_VALUES)))
def test_bad_values_are_named_compiled_or_not(message, values, call):
    for function in (call, singe.jit(lambda x: call(x))):
        with pytest.raises(ValueError, match=message) as caught:
            function(singe.tensor(values, singe.float32))
        assert isinstance(caught.value, singe.SingeError)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (ValueError, "exactly one of probs, logits, got none", D.Bernoulli),
        (ValueError, "got probs and logits", lambda: D.Categorical([1], [1])),
        (ValueError, r"Normal: shapes \(2,\) and \(3,\)", lambda: D.Normal([0, 0], [1, 1, 1])),
        (ValueError, "no axis of classes", lambda: D.Categorical(0.5)),
        (ValueError, r"got \(3,\) and \(2, 2\)", lambda: D.MultivariateNormal([0, 0, 0], EYE)),
        (
            ValueError,
            "must end with event_shape",
            lambda: D.MultivariateNormal([0, 0], EYE).log_prob([1]),
        ),
        (ValueError, "Normal.log_prob: shapes", lambda: D.Normal([0, 0], 1).log_prob([1, 2, 3])),
        (ValueError, "cannot take 2 axes", lambda: D.Independent(D.Normal([0, 0], 1), 2)),
        (ValueError, "doesn't broadcast to", lambda: D.Normal([0, 0], 1).expand((3,))),
        (ValueError, "negative size", lambda: D.Normal(0, 1).sample((-1,))),
        (ValueError, "cache_size must be 0 or 1", lambda: D.ExpTransform(2)),
        (ValueError, "event_dim=1", lambda: squashed(D.AffineTransform(0, 1, event_dim=1))),
        (
            ValueError,
            "p has 2 classes, and q 1",
            lambda: D.kl_divergence(*map(D.Categorical, [[1, 1], [1]])),
        ),
        (
            TypeError,
            "loc must be a tensor, an array or a number, got str",
            lambda: D.Normal("0", 1),
        ),
        (TypeError, "validate_args must be True or False", lambda: D.Normal(0, 1, 2.0)),
        (TypeError, "expected a list of transforms", lambda: squashed(D.ExpTransform)),
        (
            TypeError,
            "expected one of singe's distributions, got Tensor",
            lambda: D.kl_divergence(singe.ones(1), None),
        ),
        (NotImplementedError, r"Poisson has no .*\(rsample\)", D.Poisson(1).rsample),
        (NotImplementedError, "TransformedDistribution has no entropy", squashed().entropy),
        (
            NotImplementedError,
            "no formula for Normal and Poisson",
            lambda: D.kl_divergence(D.Normal(0, 1), D.Poisson(1)),
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_bad_arguments_are_named(error, message, call):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, singe.SingeError)


def test_the_place_is_named_under_vmap_and_with_free_axes():
    entropy = singe.jit(singe.vmap(lambda x: D.Normal(0, x).entropy()), free_axes={"x": ("n", "m")})
    entropy(singe.ones((2, 2)))
    with pytest.raises(ValueError, match=r"but element \(3, 4\) is not"):
        entropy(singe.ones((5, 6)).at[3, 4].set(0))


def test_a_divergence_needs_equal_transforms(mode):
    def divergence(a, b):
        p, q = (squashed(D.AffineTransform(0, x), D.TanhTransform(x is a)) for x in (a, b))
        return D.kl_divergence(p, q)

    divergence = mode.wrap(divergence)
    assert divergence(singe.ones(2), singe.ones(2)).tolist() == [0, 0]
    with pytest.raises(NotImplementedError, match="different transforms"):
        divergence(singe.ones(2), singe.tensor([1.0, 2.0]))
    assert D.AffineTransform(0, 1.0) == D.AffineTransform(0.0, singe.ones(1)) != D.ExpTransform()


def test_validation_can_be_turned_off(mode, monkeypatch):
    def grey(x):
        return D.Bernoulli(logits=0.0, validate_args=False).log_prob(x)

    assert mode.run(grey, singe.tensor(0.3)).item() == pytest.approx(-math.log(2))
    monkeypatch.setattr(D.Distribution, "_validate_args", True)
    D.Distribution.set_default_validate_args(False)
    assert D.Normal(0, -1).stddev.item() == -1
    with pytest.raises(ValueError, match="scale"):
        D.Normal(0, -1, validate_args=True)
