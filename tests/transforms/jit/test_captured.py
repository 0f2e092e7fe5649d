"""Tensors and modules that a compiled function reads from outside are inputs of its program."""

import dataclasses
import gc
import types
import weakref

import numpy as np
import pytest

import singe
from singe import nn, optim

X = np.float32([[1, 2], [3, 5], [-1, 0]])


class Holder:
    def __init__(self, **fields):
        vars(self).update(fields)


@dataclasses.dataclass(frozen=True)
class State:
    model: nn.Module


def close(found, expected):
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-6)


class Agent:
    def __init__(self):
        self.model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
        self.optimizer = optim.Adam(lr=0.1).init(self.model)
        self.fast = singe.jit(self.predict)

    def predict(self, x):
        return self.model(x)

    def learn(self, forward, x):
        grads = (forward(x) ** 2).mean().backward()
        return self.optimizer.step(self.model, grads)


def test_a_replaced_model_is_used_and_trained_without_compiling(mode):
    agent, x = Agent(), singe.tensor(X)
    fast = mode.wrap(agent.predict)
    for _ in range(3):
        close(fast(x), agent.predict(x))
        expected = agent.learn(agent.predict, x)[0]
        agent.model, agent.optimizer = agent.learn(fast, x)
        for path in ("2.weight", "1.running_mean", "1.num_batches_tracked"):
            close(agent.model.tensors()[path], expected.tensors()[path])
    agent.model = Agent().model  # with other ids
    assert set(fast(x).sum().backward()) == set(agent.model.param_ids())
    assert not mode.compiled or fast.compilations == 1


def test_a_whole_step_may_read_its_model_and_optimizer():
    agent, x = Agent(), singe.tensor(X)
    step = singe.jit(lambda x: agent.learn(agent.predict, x))
    for _ in range(4):
        expected = agent.learn(agent.predict, x)[0]
        agent.model, agent.optimizer = step(x)
        close(agent.model[2].weight, expected[2].weight)
        assert agent.model.param_ids() == expected.param_ids()
    assert step.compilations <= 2  # a new optimizer's zeros may share their memory
    agent.optimizer = optim.Adam(lr=0.5).init(agent.model)
    close(step(x)[0][2].weight, agent.learn(agent.predict, x)[0][2].weight)


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda m: m, lambda held: held),
        (lambda m: {"net": m}, lambda held: held["net"]),
        (lambda m: [None, m], lambda held: held[1]),
        (lambda m: [m], lambda held: next(iter(held))),
        (lambda m: (m,), lambda held: held[0]),
        (lambda m: Holder(inner=Holder(net=m)), lambda held: held.inner.net),
        (lambda m: types.SimpleNamespace(net=m), lambda held: held.net),
        (State, lambda held: held.model),
    ],
)
@pytest.mark.parametrize("as_argument", [False, True])
def test_any_path_to_a_model_may_be_built_anew(wrap, unwrap, as_argument):
    x, held = singe.tensor(X), None
    compiled = singe.jit(lambda x, given=None: unwrap(given if as_argument else held)(x))
    for _ in range(3):
        held = wrap(model := nn.Linear(2, 2))
        close(compiled(x, held) if as_argument else compiled(x), model(x))
    assert compiled.compilations == 1


def test_an_argument_that_holds_a_tensor_is_read_at_each_call():
    holder, compiled = Holder(), singe.jit(lambda h: h.w * h.k)
    for holder.w, holder.k, programs in [
        (singe.ones(2), 2, 1),
        (singe.zeros(2), 2, 1),
        (singe.ones(3), 2, 2),
        (singe.ones(2), 3, 3),
        (singe.ones(2, dtype=singe.int32), 3, 4),
    ]:
        found = compiled(holder)
        assert (found.tolist(), found.dtype) == ((holder.w * holder.k).tolist(), holder.w.dtype)
        assert compiled.compilations == programs


def test_equal_objects_are_not_taken_for_each_other():
    class Named(Holder):
        def __eq__(self, other):
            return True

        def __hash__(self):
            return 0

    class Net(nn.Module):
        def __init__(self, settings):
            self.settings = settings

        def forward(self, x):
            return x * self.settings.k

    by_argument, by_module = singe.jit(lambda s, x: x * s.k), singe.jit(lambda net, x: net(x))
    for k in (2, 3):
        assert by_argument(Named(k=k), singe.ones(1)).item() == k
        assert by_module(Net(Named(k=k)), singe.ones(1)).item() == k


def test_a_target_network_that_starts_as_the_model_parts_from_it():
    nets, x = Holder(online=nn.Linear(2, 1)), singe.tensor(X)
    nets.target = nets.online.valid()
    gap = singe.jit(lambda x: nets.online(x) - nets.target(x))
    for step in range(6):
        close(gap(x), nets.online(x) - nets.target(x))
        nets.online = nets.online.map(lambda _, p: p + 1)
        if step == 3:
            nets.target = nets.online.valid()
    assert gap.compilations == 2


def test_a_tensor_that_is_also_held_elsewhere_is_not_replaced_there():
    holder = Holder(w=singe.ones(1))
    compiled = singe.jit(lambda first=holder.w: first + 10 * holder.w)
    assert compiled().item() == 11
    holder.w = singe.zeros(1)
    assert compiled().item() == 1


def test_a_tensor_whose_values_are_read_picks_the_program():
    holder = Holder(flag=singe.tensor(True))
    compiled = singe.jit(lambda x: x * holder.w if holder.flag else -x)
    for holder.w in (singe.tensor(2.0), singe.tensor(3.0)):
        assert compiled(singe.ones(1)).item() == holder.w.item()
    assert compiled.compilations == 1
    holder.flag = singe.tensor(False)
    assert compiled(singe.ones(1)).item() == -1


def test_a_tensor_on_another_device_picks_the_program():
    holder = Holder()
    compiled = singe.jit(lambda x: x * (holder.w + 1).to(x.device))
    for k in (2.0, 3.0):
        holder.w = singe.tensor(k, device="numpy")
        assert compiled(singe.ones(1)).item() == k + 1


def test_a_result_that_is_or_holds_an_outside_value_is_the_present_one():
    holder = Holder()
    functions = [
        (lambda: holder.model, lambda found: found),
        (lambda: holder.settings, lambda found: found.model),
        (lambda: Holder(model=holder.model), lambda found: found.model),
    ]
    for function, model_of in functions:
        compiled = singe.jit(function)
        for _ in range(2):
            holder.model = nn.Linear(1, 1)
            holder.settings = types.SimpleNamespace(model=holder.model)
            found = model_of(compiled())
            assert found.param_ids() == holder.model.param_ids()
            assert found.weight.item() == holder.model.weight.item()


@pytest.mark.parametrize("inside", [False, True])
def test_gradients_follow_an_outside_tensors_history(inside):
    holder, x = Holder(), singe.tensor(X)

    def loss(x):
        y = (holder.h * x).sum()
        return y.backward() if inside else y

    compiled = singe.jit(loss)
    for _ in range(2):
        encoder = nn.Linear(2, 2)
        holder.h = encoder(x).tanh()
        found, expected = (f(x) if inside else f(x).backward() for f in (compiled, loss))
        close(found[encoder.weight], expected[encoder.weight])
    assert inside or compiled.compilations == 1


def test_outside_gradients_are_inputs():
    model, holder = nn.Linear(2, 1), Holder()
    compiled = singe.jit(lambda model: holder.grads[model.weight] * 2)
    for scale in (1.0, 2.0):
        holder.grads = model(singe.tensor(X) * scale).sum().backward()
        close(compiled(model), holder.grads[model.weight] * 2)
    assert compiled.compilations == 1


def test_a_pullback_that_runs_later_reads_present_values():
    holder = Holder(k=2, w=singe.tensor(1.0))
    scaled = singe.custom_gradient(lambda x: (x, lambda grad: grad * holder.k * holder.w))
    compiled, x = singe.jit(lambda x: scaled(x).sum()), singe.ones(1).require_grad()
    one = holder.w
    for holder.k, holder.w in [(2, one), (3, one), (3, singe.tensor(2.0))]:
        assert compiled(x).backward()[x].item() == holder.k * holder.w.item()


def test_a_replaced_model_is_freed():
    holder = Holder(model=nn.Linear(2, 2).valid())
    compiled = singe.jit(lambda x: holder.model(x))
    compiled(singe.tensor(X))
    weights = weakref.ref(holder.model.weight._data)
    holder.model = None
    gc.collect()
    assert weights() is None


def test_an_outside_model_that_was_donated_is_an_error():
    holder = Holder(model=nn.Linear(2, 2))
    compiled = singe.jit(lambda x: holder.model(x))
    compiled(singe.tensor(X))
    kept = singe.jit(lambda m: m.map(lambda _, p: p + 1), donate="m")(holder.model)
    with pytest.raises(singe.SingeError, match="donated"):
        compiled(singe.tensor(X))
    holder.model = kept
    close(compiled(singe.tensor(X)), kept(singe.tensor(X)))


def test_a_model_that_a_function_stores_outside_is_an_error_at_the_next_call():
    holder = Holder(model=nn.Linear(2, 2))

    @singe.jit
    def step(x):
        holder.model = holder.model.map(lambda _, p: p + 1)
        return holder.model(x)

    step(singe.tensor(X))
    with pytest.raises(singe.SingeError, match="escaped"):
        step(singe.tensor(X))


@pytest.mark.parametrize("outside", [False, True])
def test_gradients_reach_a_model_whose_mode_is_set_inside(outside):
    holder, x = Holder(), singe.tensor(X)
    compiled = singe.jit(lambda x, m: (holder.model if outside else m).train()(x).sum())
    for _ in range(2):
        model = holder.model = nn.Linear(2, 1)
        grads = compiled(x, None if outside else model).backward()
        close(grads[model.weight], model(x).sum().backward()[model.weight])
