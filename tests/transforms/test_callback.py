import concurrent.futures
import functools
import multiprocessing
import signal
import threading
import traceback

import numpy as np
import pytest

import singe
from singe import callback, nn


def doubled(x):
    return callback(lambda x: 2 * x, x, x)


def test_arguments_and_results_are_nested(mode):
    def function(pair, word, count, scale):
        assert (type(pair["x"]), type(word), type(count), type(scale)) == (
            np.ndarray,
            str,
            int,
            float,
        )
        return [pair["x"].sum(0) * scale, {"count": count + len(word), "same": pair["y"]}]

    def run(x, y, scale):
        like = x[0], {"same": y, "count": np.zeros((), np.int32)}
        return callback(function, like, {"x": x, "y": y}, "four", 3, scale)

    half = singe.ones((0, 2), dtype=singe.bfloat16)
    total, rest = mode.run(run, singe.arange(6.0).reshape(3, 2).T, half, 0.5)
    assert total.tolist() == [0.5, 2.5, 4.5] and total.device == mode.device
    assert rest["count"].item() == 7 and rest["count"].dtype is singe.int32
    assert (rest["same"].shape, rest["same"].dtype) == (half.shape, half.dtype)


def test_it_runs_at_every_call_and_step_and_only_in_the_chosen_branch(mode):
    seen = []

    def note(x):
        seen.append(x.item())
        return x

    @mode.wrap
    def run(x, steps):
        def step(carry):
            n, total = carry
            odd = singe.cond(n % 2 == 1, lambda: callback(note, n, n), lambda: n * 0)
            return n + 1, total + odd + callback(note, x, x)

        return singe.while_loop(lambda carry: carry[0] < steps, step, (0, x))[1]

    for steps, total, calls in [(4, 504, [1, 3, *[100] * 4]), (0, 100, []), (1, 200, [100])]:
        seen.clear()
        assert run(singe.tensor(100), singe.tensor(steps)).item() == total
        assert sorted(seen) == calls
    assert not mode.compiled or run.compilations == 1


def test_one_without_results_is_kept_and_in_order(mode):
    seen = []

    def step(total, x):
        callback(seen.append, None, x)
        callback(seen.append, None, -x)
        return total + x, None

    mode.run(lambda xs: singe.scan(step, 0, xs)[0], singe.arange(1, 3))
    assert seen == [1, -1, 2, -2]


def test_vmap_calls_it_for_each_item_that_needs_it(mode):
    def root(x, shared):
        assert x.shape == () and shared.shape == (2,) and x > 0
        return np.sqrt(x) * shared

    def item(x, shared):
        return singe.cond(x > 0, lambda: callback(root, shared, x, shared), lambda: -shared)

    mapped = singe.vmap(singe.vmap(item, (0, None)), (0, None))
    found = mode.run(mapped, singe.tensor([[4.0, -1], [-1, 9]]), singe.ones(2))
    assert found[..., 0].tolist() == [[2, -1], [-1, 3]]
    assert mode.run(singe.vmap(doubled), singe.ones((0, 3))).shape == (0, 3)


def test_it_is_not_given_what_follows_a_failed_check(mode):
    def positive(x):
        assert (x > 0).all()
        return x

    def step(a, _):
        factor = singe.linalg.cholesky(a)
        return a - 1, callback(positive, factor, factor)

    with pytest.raises(ValueError, match="not positive definite"):
        mode.run(lambda a: singe.scan(step, a, length=4), singe.full((1, 1), 1.5))


def test_a_gradient_needs_custom_gradient(mode):
    @singe.custom_gradient
    def sine(x):
        return callback(np.sin, x, x), lambda grad: grad * callback(np.cos, x, x)

    def gradient(function, x):
        x = x.require_grad()
        y, _ = singe.scan(lambda y, _: (singe.vmap(function)(y), None), x, length=2)
        return singe.grad(y.sum(), x)

    x = singe.tensor([0.5, 2])
    expected = gradient(singe.sin, x)
    for function in (sine, singe.checkpoint(sine)):
        np.testing.assert_allclose(mode.run(gradient, function, x), expected, rtol=1e-6)
    with pytest.raises(singe.SingeError, match=r"no gradient. .*singe.custom_gradient"):
        mode.run(gradient, doubled, x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x, x[:1]), r"result.1 has shape \(1,\), but like has \(2,\)"),
        (lambda x: (x.astype(float), x), "result.0 is float64, but like is float32"),
        (lambda x: (x, None), "result.1 is None, but like has an array"),
        (lambda x: x, "result is one ndarray, but like has a tuple of 2"),
        (lambda x: [x] * 3, "result is a list of 3, but like has a tuple of 2"),
    ],
)
def test_a_result_must_be_like_like(mode, function, message):
    with pytest.raises(singe.SingeError, match=message):
        mode.run(lambda x: callback(function, (x, x), x), singe.ones(2))


def test_bad_arguments_are_named():
    x = singe.ones(2)
    with pytest.raises(TypeError, match=r"like.0 is a int.* singe.zeros"):
        callback(np.sin, (2,), x)
    with pytest.raises(TypeError, match="expected a function"):
        callback(x, x)
    with pytest.raises(TypeError, match="a Linear cannot become NumPy arrays"):
        callback(np.sin, x, nn.Linear(2, 2))


def test_its_arrays_are_its_own(mode):
    kept, buffer = [], np.zeros(3, np.float32)

    def spoil(x):
        kept.append(x)
        buffer[:] = x
        x += 100
        return buffer

    run, x = mode.wrap(lambda x: (callback(spoil, x, x), x * 1)), singe.ones(3)
    results = [run(x * n) for n in (1, 2, 3)]
    assert [[y[0].item() for y in pair] for pair in results] == [[1, 1], [2, 2], [3, 3]]
    assert [y[0] for y in kept] == [101, 102, 103]


def test_free_sizes_reach_it_as_they_are():
    def tail(x):
        return callback(lambda x, n: x[1:] * n, x[1:], x, len(x))

    run = singe.jit(tail, free_axes={"x": ("length",)})
    assert [run(singe.ones(n)).tolist() for n in (3, 2)] == [[3, 3], [2]] and run.compilations == 1


def test_programs_that_share_their_code_call_their_own_functions():
    x = singe.ones(2)
    for f, g in [(np.sin, np.cos), (np.cos, np.sin), (np.exp, np.exp)]:
        found = singe.jit(lambda x, f=f, g=g: callback(f, x, x) - 2 * callback(g, x, x))(x)
        np.testing.assert_allclose(found, f(x.numpy()) - 2 * g(x.numpy()))


def test_a_variable_has_the_value_that_it_had_at_the_call(mode):
    calls = 0

    def run(x, scale):
        for n in range(1, 4):

            def power(x, times):
                nonlocal calls
                calls += 1
                return power(x * n, times - 1) if times else x  # noqa: B023

            x = callback(lambda x: x * n * scale, x, x)  # noqa: B023
            x = callback(functools.partial(lambda x, times: power(x, times), times=2), x, x)
        n = scale = None
        return x

    assert [mode.run(run, singe.ones(()), scale).item() for scale in (1.0, 2.0)] == [216, 1728]
    assert calls == 18


def test_a_closure_sees_each_call_s_float_and_an_outer_loop_s_counter():
    @singe.jit
    def run(xs, scale):
        for n in range(1, 4):
            xs = singe.vmap(lambda x: callback(lambda x: x * n + scale, x, x))(xs)  # noqa: B023
        return xs

    assert [run(singe.ones(2), scale).tolist() for scale in (0.5, 2.0)] == [[11, 11], [26, 26]]
    assert run.compilations == 1


def test_a_traced_tensor_in_the_closure_is_named():
    run = singe.jit(lambda x, weight: callback(lambda x: x * weight, x, x))
    with pytest.raises(singe.SingeError, match=r"no values: weight\. Pass them as arguments"):
        run(np.ones(2), np.ones(2))


def test_a_changed_function_or_closure_is_seen():
    settings = {"function": np.negative, "scale": 2}

    @singe.jit
    def run(x):
        scale = settings["scale"]
        return callback(settings["function"], x, x) + callback(lambda x: x * scale, x, x)

    for change, expected in [({}, 1), ({}, 1), ({"function": np.abs}, 3), ({"scale": 5}, 6)]:
        settings |= change
        assert run(singe.ones(())).item() == expected


@pytest.mark.parametrize(
    "wrap",
    [
        lambda a: lambda: a.sum(),
        lambda a: lambda held=[a]: held[0].sum(),
        lambda a: functools.partial(np.sum, a),
        lambda a: a.sum,
    ],
    ids=["closure", "default", "partial", "method"],
)
def test_an_object_that_it_holds_is_never_stale(wrap):
    outside = {}
    run = singe.jit(lambda x: callback(wrap(outside["array"]), x))
    for value in (2, 3):
        outside["array"] = np.ones(1, np.float32)
        assert run(singe.ones(())).item() == 1
        outside["array"][0] = value
        assert run(singe.ones(())).item() == value


def test_what_it_is_bound_to_picks_the_program_but_not_that_object_s_contents():
    first, second = logs = [], []
    chosen = {"log": first}
    run = singe.jit(lambda x: callback(chosen["log"].append, None, x))
    for log in (second, first, first, second):
        chosen["log"] = log
        run(singe.tensor(len(first) + len(second)))
    assert logs == ([1, 2], [0, 3]) and run.compilations == 2


def test_weights_alone_are_given_to_it_at_every_call():
    calls, model = [], nn.Linear(300, 300).valid()

    def noted(w):
        calls.append(None)
        return w

    run = singe.jit(lambda model, x: x @ callback(noted, model.weight, model.weight.exp()))
    x = singe.ones((8, 300))
    for _ in range(3):
        np.testing.assert_allclose(run(model, x), x @ model.weight.exp(), rtol=1e-5)
    assert len(calls) == 3 and "when the weights have changed" in run.explain(model, x)


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
@pytest.mark.parametrize("in_loop", [False, True])
def test_its_exception_arrives_whole_and_spares_donated_arguments(error, in_loop):
    def fragile(n):
        if n > 2:
            signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0
        return n + 1

    @singe.jit(donate="x")
    def step(x, n):
        x = x + 1
        if in_loop:
            return x, singe.scan(lambda n, _: (callback(fragile, n, n), None), n, length=1)[0]
        return x, callback(fragile, n, n)

    x, n, addresses = singe.zeros(1000), singe.tensor(0), []
    for _ in range(3):
        x, n = step(x, n)
        addresses.append(x._data.ctypes.data)
    with pytest.raises(error) as caught:
        step(x, n)
    assert traceback.extract_tb(caught.tb)[-1].name == "fragile"
    assert set(x.tolist()) == {3} and len(set(addresses)) == 1


def test_it_may_call_singe_and_its_own_program():
    def smaller(n):
        return factorial(singe.tensor(n - 1))

    @singe.jit
    def factorial(n):
        return singe.cond(n > 0, lambda: (n * 3) * callback(smaller, n, n) // 3, lambda: n + 1)

    assert factorial(singe.tensor(6)).item() == 720


def test_its_own_backward_leaves_the_caller_s_gradients_alone(mode):
    def slope(x):
        x = singe.tensor(x).require_grad()
        return singe.grad(x * x, x)

    w = singe.tensor(3.0).require_grad()
    assert singe.grad(mode.run(lambda w: w * callback(slope, w, w.detach()), w), w).item() == 6


def test_callers_overlap():
    barrier = threading.Barrier(3, timeout=60)

    def meet(x):
        barrier.wait()
        return x

    run = singe.jit(lambda x: (x * 2).sum() + callback(meet, x, x + 1))
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda n: run(singe.full((4,), n)).tolist(), range(3)))
    assert found == [[1] * 4, [10] * 4, [19] * 4]


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_may_fork_a_child_that_runs_programs():
    invert, a = singe.jit(singe.linalg.pinv), singe.eye(2) * 2

    def child():
        assert invert(a).tolist() == [[0.5, 0], [0, 0.5]]

    def in_a_child():
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        process.join()
        return process.exitcode

    child()
    assert singe.jit(lambda n: callback(in_a_child, n) + n)(singe.tensor(7)).item() == 7


def test_denormals_count_in_it():
    tiny = singe.tensor(1e-300, singe.float64)
    run = singe.jit(lambda x: callback(lambda x: x * 1e-20 * 1e20, x, x * 2))
    assert run(tiny).item() == pytest.approx(2e-300, rel=1e-3, abs=0)


def test_a_profile_counts_it_apart(monkeypatch):
    monkeypatch.setattr("singe.compiler.program._PROFILE_SECONDS", 0)
    run = singe.jit(lambda x: singe.scan(lambda y, _: (doubled(y + 1), None), x, length=3)[0])
    assert "ms more in 3 host calls" in run.profile(singe.ones(2))
