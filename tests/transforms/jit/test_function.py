"""What picks a program, and what a call returns."""

import collections
import dataclasses
import math
import random
import threading

import numpy as np
import pytest

import singe
from singe import nn, optim

Pair = collections.namedtuple("Pair", "first second")
factor = 2


@dataclasses.dataclass
class Batch:
    x: singe.Tensor
    name: str


def test_results_belong_to_the_caller(mode):
    triple = mode.wrap(lambda x: 3 * x)
    results = [triple(singe.tensor([float(n)])) for n in (1, 2, 3, 4)]
    assert [y.item() for y in results] == [3, 6, 9, 12]


def test_closure_variables_and_globals_are_never_stale(mode, monkeypatch):
    k = 2
    closure, global_ = mode.wrap(lambda x: k * x), mode.wrap(lambda x: factor * x)
    x = singe.tensor([3.0])
    assert (closure(x).item(), global_(x).item()) == (6, 6)
    k = 5
    monkeypatch.setitem(globals(), "factor", 5)
    assert (closure(x).item(), global_(x).item()) == (15, 15)
    k = singe.tensor([7.0])
    assert closure(x).item() == 21


@pytest.mark.parametrize("in_thread", [False, True])
def test_dropout_draws_the_uncompiled_masks(mode, in_thread):
    def four_masks(function):
        masks = []

        def draw():
            masks.extend(tuple(function(singe.ones(50)).tolist()) for _ in range(4))

        singe.seed(3)
        thread = threading.Thread(target=draw)
        (thread.start if in_thread else thread.run)()
        if in_thread:
            thread.join()
        return masks

    masks = four_masks(mode.wrap(nn.Dropout()))
    singe.set_default_device("numpy")
    assert masks == four_masks(nn.Dropout())
    assert len(set(masks)) == 4


@pytest.mark.parametrize("source", ["argument", "rule"])
def test_a_changing_rate_compiles_once(mode, source):
    class Scalar(nn.Module):
        def __init__(self):
            self.w = nn.Param(singe.tensor(1.0))

    @mode.wrap
    def step(model, optimizer, lr):
        return optimizer.step(model, model.w.sum().backward(), lr)[0]

    model = Scalar()
    for k in range(1, 33):
        rule, lr = (
            (optim.SGD(), k / 1024) if source == "argument" else (optim.SGD(lr=k / 1024), None)
        )
        model = step(model, rule.init(model), lr)
    assert model.w.item() == 0.484375
    assert not mode.compiled or step.compilations == 1


def test_no_algebra_that_floats_do_not_obey(mode):
    def identities(x, y):
        return singe.isnan(x), x * 0, x - x, nn.relu(x), (1 + y) - y

    results = mode.run(identities, singe.tensor([math.nan, math.inf, 1]), singe.tensor(1e8))
    nan = math.nan
    expected = [[True, False, False], [nan, nan, 0], [nan, nan, 0], [nan, math.inf, 1], 0]
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), values)


def test_any_nesting_goes_in_and_comes_out():
    def function(batch, *, extra):
        return {
            "pair": Pair(batch.x + extra[0], None),
            "batch": batch,
            "floats": [extra[1] * 2, 0.5],
        }

    result = singe.jit(function)(Batch(singe.tensor([1.0]), "a"), extra=(np.array([2.0]), 1.25))
    assert result["pair"].first.tolist() == [3.0]
    assert result["pair"].first.dtype is singe.float32
    assert (result["batch"].name, result["batch"].x.item()) == ("a", 1)
    assert result["floats"] == [2.5, 0.5]


def test_a_float_argument_widens_nothing():
    scale = singe.jit(lambda x, k: x * (k / 2 + 1))
    assert scale(singe.ones(2, dtype=singe.float16), 3.0).dtype is singe.float16
    assert scale(singe.arange(2), 3.0).dtype is singe.float32
    assert scale(singe.ones(1, dtype=singe.float64), 0.2).item() == 0.2 / 2 + 1


def test_static_floats_and_other_values_pick_the_program():
    function = singe.jit(lambda x, p, n: x * n if p > 0 else -x, static="p")
    x = singe.tensor(2.0)
    results = [function(x, *args).item() for args in [(1.0, 3), (-1.0, 3), (1.0, 4), (1.0, 3)]]
    assert (results, function.compilations) == ([6, -2, 8, 6], 3)


def test_ids_do_not_pick_the_program():
    gradient = singe.jit(lambda model, x: (model, model(x).sum().backward()))
    for _ in range(3):
        model = nn.Linear(2, 1)
        returned, grads = gradient(model, singe.tensor([[3.0, 4.0]]))
        assert returned.param_ids() == model.param_ids()
        assert grads[model.weight].tolist() == [[3, 4]]
    assert gradient.compilations == 1


def test_which_ids_are_equal_does():
    step = singe.jit(lambda m, o, x: o.step(m, m(x).sum().backward()))
    model, x = nn.Linear(2, 1), singe.ones((1, 2))
    step(model, optim.SGD().init(model), x)
    with pytest.raises(singe.SingeError, match="no state for weight"):
        step(model, optim.SGD().init(nn.Linear(2, 1)), x)


def test_a_model_built_inside_gets_new_ids_at_each_call():
    build = singe.jit(lambda: nn.Linear(3, 2))
    first, second = build(), build()
    assert not set(first.param_ids()) & set(second.param_ids())
    assert first.weight.tolist() != second.weight.tolist()


def test_a_parameter_shared_between_arguments_has_one_gradient(mode):
    gradient = mode.wrap(lambda a, b, x: (a(x) + b(x)).sum().backward())
    model, x = nn.Linear(1, 1), singe.tensor([[3.0]])
    assert gradient(model, model, x)[model.weight].item() == 6
    with pytest.raises(singe.SingeError, match="two different values"):
        gradient(model, model.map(lambda _, p: p + 1), x)


def test_a_returned_module_is_whole():
    class Scale(nn.Module):
        gain = 1

        def __init__(self):
            self.gain = 5
            self.a = self.b = nn.Param(singe.ones(2))

    for module in (Scale(), nn.Linear(1, 1)):
        returned = singe.jit(lambda m: m.map(lambda _, p: p * 2))(module)
        assert type(returned) is type(module)
        assert vars(returned).keys() == vars(module).keys()
    scale = singe.jit(lambda m: m.map(lambda _, p: p * 2))(Scale())
    assert scale.gain == 5
    assert scale.a is scale.b
    assert scale.a.tolist() == [2, 2]


def test_methods_and_nested_functions_compile():
    class Net(nn.Module):
        def __init__(self):
            self.w = nn.Param(singe.tensor(2.0))

        @singe.jit
        def forward(self, x):
            return x * self.w

    outer = singe.jit(lambda net, x: net(net(x)))
    assert outer(Net(), singe.tensor(3.0)).item() == 12
    assert Net()(singe.tensor(3.0)).item() == 6


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values"),
        (lambda x: x.numpy(), "reads a tensor's values"),
        (lambda x: x * random.random(), "global generator"),
        (lambda x: x * np.random.rand(), "global generator"),
        (lambda x: singe.seed(1), "sets the random state"),
        (lambda x: x.to("numpy"), "moves a tensor"),
    ],
)
def test_what_cannot_be_compiled_names_the_line(function, message):
    line = function.__code__.co_firstlineno
    with pytest.raises(singe.SingeError, match=rf"test_function.py:{line} .*{message}"):
        singe.jit(function)(singe.ones(2))


def test_a_tensor_that_escapes_cannot_be_used():
    escaped = []
    singe.jit(lambda x: escaped.append(x + 1))(singe.ones(2))
    with pytest.raises(singe.SingeError, match="escaped"):
        escaped[0] + 1


def test_a_huge_graph_is_refused_naming_the_line():
    def endless(x):
        while True:
            x = -x

    with pytest.raises(
        singe.SingeError, match=rf"200,000 ops at .*:{endless.__code__.co_firstlineno + 2}\."
    ):
        singe.jit(endless)(singe.ones(2))


def test_the_eighth_compilation_warns_once_and_old_programs_go():
    function = singe.jit(lambda x, n: x + n)
    for size in range(1, 8):
        function(singe.ones(size), 1)
    with pytest.warns(singe.SingeWarning, match="8 times. What changed last: the shape of x"):
        function(singe.ones(8), 1)
    for n in range(2, 59):
        function(singe.ones(8), n)
    function(singe.ones(2), 1)
    assert function.compilations == 65
    function(singe.ones(1), 1)
    assert function.compilations == 66


def test_bad_options_and_mixed_devices():
    with pytest.raises(ValueError, match=r"\(x\), not 'y'"):
        singe.jit(lambda x: x, donate="y")
    with pytest.raises(ValueError, match="different devices"):
        singe.jit(lambda a, b: a)(singe.ones(1), singe.ones(1, device="numpy"))


def test_a_captured_model_is_not_taken_for_an_argument(mode):
    nets, other, x = {"head": nn.Linear(2, 2)}, nn.Linear(2, 2), singe.ones((1, 2))
    gradient = mode.wrap(lambda model: nets["head"](model(x)).sum().backward())
    captured = mode.wrap(lambda model: nets["head"])
    for model in (nets["head"].valid(), other.valid()):
        assert list(gradient(model)) == list(nets["head"](x).sum().backward())
        assert captured(model).param_ids() == nets["head"].param_ids()


def test_one_model_as_an_argument_and_in_the_closure(mode):
    model, x = nn.Linear(1, 1), singe.tensor([[3.0]])
    gradient = mode.wrap(lambda given: (given(x) + model(x)).sum().backward())
    assert gradient(model)[model.weight].item() == 6
    with pytest.raises(singe.SingeError, match="two different values"):
        gradient(model.map(lambda _, p: p + 1))


def test_a_function_that_changes_a_variable_it_reads_is_not_stale():
    scale, traces = 1.0, 0

    @singe.jit
    def halving(x):
        nonlocal scale
        y, scale = x * scale, scale / 2
        return y

    @singe.jit
    def counting(x):
        nonlocal traces
        traces += 1
        return -x

    x = singe.tensor(8.0)
    assert [halving(x).item() for _ in range(3)] == [8, 4, 2]
    assert ([counting(x).item() for _ in range(3)], traces) == ([-8] * 3, 1)


def test_equal_settings_of_different_types_are_different_programs():
    frozen = dataclasses.make_dataclass("Frozen", ["k"], frozen=True)
    settings = frozen(2)
    scale = singe.jit(lambda x: x * settings.k)
    assert scale(singe.arange(2)).dtype is singe.int64
    settings = frozen(2.0)
    assert scale(singe.arange(2)).dtype is singe.float32


def test_static_covers_the_keywords_that_a_name_collects():
    function = singe.jit(lambda x, **options: x if options["a"] > 0 else -x, static="options")
    assert function(singe.tensor(2), a=-1.0).item() == -2


def test_an_array_made_inside_belongs_to_the_caller():
    function = singe.jit(lambda: np.zeros(2))
    function()[0] = 5
    assert function().tolist() == [0, 0]


@pytest.mark.parametrize("function", [singe.maximum, singe.hypot, singe.logaddexp, singe.atan2])
def test_a_function_of_floats_gives_float32_either_way(function, mode):
    assert mode.run(lambda a: function(a, 0.1), 0.3).dtype is singe.float32
