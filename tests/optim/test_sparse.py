"""`Embedding(sparse=True)`: an update touches only the rows that the batch used."""

import pickle

import numpy as np
import pytest
from support import training

import singe
from singe import data, nn, optim, train

ROWS = 40
TABLE = np.random.default_rng(0).standard_normal((ROWS, 3)).astype(np.float32)
BATCHES = np.array([[5, 6, 7, 8], [1, 2, 2, 0], [3, 2, 5, 5], [7, 0, 1, 39]])
"""Row 0 is padding. In `loss_of`, the third batch uses row 5 but gives it a gradient of zero."""


def table(sparse=True, dtype=None):
    return nn.Embedding.from_pretrained(singe.tensor(TABLE, dtype), False, 0, sparse=sparse)


def loss_of(model, ids):
    is_masked = (ids == 5) & (ids.sum() == 15)
    return (model(ids) ** 2 * ~is_masked[..., None]).sum()


def trained(gradients, rule, wrap=lambda step: step, model=None):
    model = model or table()
    optimizer = rule.init(model)
    step = wrap(lambda model, optimizer, ids: optimizer.step(model, gradients(model, ids)))
    for ids in BATCHES:
        model, optimizer = step(model, optimizer, singe.tensor(ids))
    return model.weight.astype(singe.float32).numpy(), optimizer


def plain(model, ids):
    return loss_of(model, ids).backward()


def by_hand(gradients, rule, dtype=None):
    """Dense steps, of which only the used rows are kept."""
    model = table(sparse=False, dtype=dtype)
    weight = model.weight.detach()
    state = rule.init_state(weight.astype(singe.float32))
    for step, ids in enumerate(BATCHES, 1):
        current = model.replace({"weight": nn.Param(weight)})
        grads = gradients(current, singe.tensor(ids))
        grad = grads[current.weight].astype(singe.float32)
        if rule.clip_norm:
            grad = grad * min(1, rule.clip_norm / (grads.norm().item() + 1e-6))
        settings = {"lr": singe.tensor(rule.lr), "step": singe.tensor(step)}
        new = rule.update(weight.astype(singe.float32), grad, state, **settings)
        used = singe.tensor(np.isin(np.arange(ROWS), ids[ids != 0])[:, None])

        def kept(new, old, used=used):
            if isinstance(new, tuple):
                return type(new)(*map(kept, new, old))
            return (
                singe.where(used, new.astype(old.dtype), old)
                if new is not None and new.ndim
                else new
            )

        weight, state = kept(new[0], weight), kept(new[1], state)
    return weight.astype(singe.float32).numpy()


def close(got, wanted):
    np.testing.assert_allclose(got, wanted, rtol=2e-5, atol=2e-6)


def test_adam_is_sparse_adam(mode):
    torch = pytest.importorskip("torch")
    twin = torch.nn.Embedding.from_pretrained(torch.tensor(TABLE), False, 0, sparse=True)
    optimizer = torch.optim.SparseAdam(twin.parameters(), lr=0.1)
    for ids in torch.tensor(BATCHES):
        optimizer.zero_grad()
        loss_of(twin, ids).backward()
        optimizer.step()
    weight, ours = trained(plain, optim.Adam(lr=0.1), mode.wrap)
    close(weight, twin.weight.detach().numpy())
    for name in ("exp_avg", "exp_avg_sq"):
        close(getattr(ours.state["weight"].state, name).numpy(), optimizer.state[twin.weight][name])
    unused = np.setdiff1d(np.arange(ROWS), BATCHES[BATCHES != 0])
    np.testing.assert_array_equal(weight[unused], TABLE[unused])


class Decaying(optim.Rule):
    """Keeps a number beside its velocity."""

    def init_state(self, param):
        return optim.adam.Moments(singe.zeros_like(param), singe.ones(()))

    def update(self, param, grad, state, *, lr, step):
        velocity, share = 0.5 * state[0] + singe.sigmoid(grad), 0.9 * state[1]
        return param - lr * share * velocity, type(state)(velocity, share)


RULES = [
    optim.SGD(lr=0.1),
    optim.SGD(lr=0.1, momentum=0.9, weight_decay=0.1, clip_norm=1.0),
    optim.AdamW(lr=0.1, amsgrad=True),
    optim.Adagrad(lr=0.1),
    optim.RMSprop(lr=0.1, momentum=0.5, centered=True),
    optim.Muon(lr=0.1, adamw=True),
    Decaying(lr=0.1),
]


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize("wrap", [lambda step: step, singe.jit], ids=["eager", "jit"])
def test_every_elementwise_rule(rule, wrap):
    close(trained(plain, rule, wrap)[0], by_hand(plain, rule))


def test_half_precision(mode):
    rule = optim.SGD(lr=0.125, momentum=0.5)
    weight, _ = trained(plain, rule, mode.wrap, table(dtype=singe.bfloat16))
    np.testing.assert_array_equal(weight, by_hand(plain, rule, singe.bfloat16))


class Normalized(optim.Rule):
    def update(self, param, grad, state, *, lr, step):
        return param - lr * grad / (grad * grad).sum(), None


@pytest.mark.parametrize("rule", [optim.Muon(), Normalized()], ids=["Muon", "own"])
def test_other_rules_are_refused(rule, mode):
    with pytest.raises(ValueError, match=r"weight has a sparse gradient.*elementwise"):
        trained(plain, rule, mode.wrap)


def square(model, ids):
    return (model(ids) ** 2).sum()


def summed_in_a_loop(model, ids):
    start = square(model, ids[0]).backward()
    return singe.scan(lambda total, x: (total + square(model, x).backward(), None), start, ids[1:])[
        0
    ]


def delayed(model, ids):
    """Each step uses the lookup of the one before, so the last lookup is never used."""
    rest = singe.concat([ids[1:], ids[:1] + 1])
    return (
        singe.scan(lambda x, i: (model(i), (x**2).sum()), model(ids[0]), rest)[1].sum().backward()
    )


def branching(model, ids):
    def term(i):
        return singe.cond(i > 2, lambda: square(model, i), lambda: square(model, i) + 1)

    return sum(term(ids[n]) for n in range(4)).backward()


compiled_terms = singe.jit(lambda model, ids: (square(model, ids), model.weight.sum()))
WAYS = {
    "two lookups": lambda m, ids: (square(m, ids[:2]) + square(m, ids[2:])).backward(),
    "added": lambda m, ids: square(m, ids[:2]).backward() + square(m, ids[2:]).backward(),
    "scaled": lambda m, ids: (square(m, ids).backward() * 4).map(lambda g: g / 2).only(m) / 2,
    "vmap": lambda m, ids: singe.vmap(lambda i: square(m, i))(ids).sum().backward(),
    "each item": lambda m, ids: singe.vmap(lambda i: square(m, i).backward())(ids).map(
        lambda g: g.sum(0)
    ),
    "scan": lambda m, ids: singe.scan(lambda s, i: (s + square(m, i), None), 0.0, ids)[
        0
    ].backward(),
    "summed in a loop": summed_in_a_loop,
    "delayed": delayed,
    "cond": branching,
    "checkpoint": lambda m, ids: square(singe.checkpoint(m), ids).backward(),
    "through jit": lambda m, ids: compiled_terms(m, ids)[0].backward(),
}
MOMENTUM = optim.SGD(lr=0.1, momentum=0.9)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("wrap", [lambda step: step, singe.jit], ids=["eager", "jit"])
def test_the_same_rows_count_however_they_are_reached(way, wrap):
    wanted = by_hand(lambda model, ids: square(model, ids).backward(), MOMENTUM)
    close(trained(WAYS[way], MOMENTUM, wrap)[0], wanted)


def first_rows(model):
    return (model.weight[:2] ** 2).sum()


def penalty(model, ids):
    """Only the gradient of the first lookup is used."""
    x = singe.ones(3).require_grad()
    y = singe.checkpoint(lambda x: ((model(ids) * x) ** 2).sum())(x)
    return (0.01 * singe.grad(y, x, create_graph=True).sum() + square(model, ids[0])).backward()


DENSE = {
    "beside": lambda m, ids: (square(m, ids) + first_rows(m)).backward(),
    "added": lambda m, ids: square(m, ids).backward() + first_rows(m).backward(),
    "checkpoint": lambda m, ids: singe.checkpoint(
        lambda: square(m, ids) + first_rows(m)
    )().backward(),
    "vmap": lambda m, ids: (
        singe.vmap(lambda i: square(m, i) + first_rows(m))(ids).mean().backward()
    ),
    "through jit": lambda m, ids: sum(compiled_terms(m, ids)).backward(),
    "computed": lambda m, ids: nn.embedding(ids, m.weight * 2, sparse=m.sparse).sum().backward(),
    "penalty": penalty,
}


@pytest.mark.parametrize("way", DENSE)
@pytest.mark.parametrize("wrap", [lambda step: step, singe.jit], ids=["eager", "jit"])
def test_any_other_use_makes_the_gradient_dense(way, wrap):
    wanted, _ = trained(DENSE[way], MOMENTUM, model=table(sparse=False))
    close(trained(DENSE[way], MOMENTUM, wrap)[0], wanted)


def test_a_branch_that_is_not_taken_uses_no_row(mode):
    def gradients(model, ids):
        return singe.cond(
            ids[0] == 5, lambda: square(model, ids), lambda: singe.zeros(())
        ).backward()

    weight, _ = trained(gradients, MOMENTUM, mode.wrap)
    used = np.isin(np.arange(ROWS), BATCHES[0])[:, None]
    close(weight, np.where(used, 0.8 * TABLE, TABLE))


def test_a_stack_of_tables(mode):
    def gradients(stack, ids):
        return singe.vmap(square)(stack, singe.stack([ids, ids * 0])).sum().backward()

    weight, _ = trained(gradients, MOMENTUM, mode.wrap, nn.stack_modules([table(), table()]))
    close(weight[0], by_hand(lambda model, ids: square(model, ids).backward(), MOMENTUM))
    np.testing.assert_array_equal(weight[1], TABLE)


def test_gradients_look_dense(mode):
    def look(model, ids):
        grads = plain(model, ids)
        return grads[model.weight], grads.norm(), grads.clip_norm(0.5)[model.weight]

    ids = singe.tensor(BATCHES[1])
    for got, wanted in zip(mode.run(look, table(), ids), look(table(False), ids), strict=True):
        close(got.numpy(), wanted.numpy())


def test_gradients_stay_sparse_between_programs_and_in_pickles():
    def gradients(model, ids):
        return pickle.loads(pickle.dumps(singe.jit(plain)(model, ids).to("numpy"))).to("cpu")

    close(trained(gradients, MOMENTUM)[0], by_hand(plain, MOMENTUM))


def test_a_donated_table_is_updated_in_place_unless_a_check_fails():
    @singe.jit(donate=("model", "optimizer"))
    def step(model, optimizer, ids, later):
        result = optimizer.step(model, plain(model, ids))
        return *result, result[0](later).detach()

    def address(model):
        return model.weight._data.ctypes.data

    model, good, bad = table(), singe.tensor(BATCHES[1]), singe.tensor([1, 2, 3, ROWS])
    model, optimizer, _ = step(model, optim.Adam().init(model), good, good)
    before, place = model.weight.numpy().copy(), address(model)
    for ids in ((bad, good), (good, bad)):
        with pytest.raises(IndexError, match="out of range"):
            step(model, optimizer, *ids)
        np.testing.assert_array_equal(model.weight.numpy(), before)
    model, optimizer, _ = step(model, optimizer, good, good)
    assert address(model) == place
    assert (model.weight.numpy() != before).any(1).nonzero()[0].tolist() == [1, 2]


def test_the_setting_is_kept():
    assert pickle.loads(pickle.dumps(nn.Embedding(3, 2, sparse=True))).sparse
    assert not pickle.loads(pickle.dumps(nn.Embedding(3, 2))).sparse


def mean_square(model, batch):
    return train.Output((model(batch[0]) ** 2).mean())


def fitted(folder, batch_size=4, step=mean_square, **options):
    loader = data.DataLoader(data.ArrayDataset(BATCHES.reshape(-1)), batch_size)
    learner = training.learner(table(), MOMENTUM, step=step, directory=folder, **options)
    return learner.fit(loader).weight.numpy()


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize(
    ("batch_size", "options"),
    [
        (4, {}),
        (1, {"accumulate": 4}),
        (4, {"devices": ["cpu", "numpy", "cpu"]}),
        (2, {"devices": ["cpu"] * 3, "accumulate": 2}),
    ],
    ids=str,
)
def test_a_learner_uses_the_same_rows_however_it_divides_a_batch(
    tmp_path, batch_size, options, jit
):
    wanted = by_hand(lambda model, ids: mean_square(model, [ids]).loss.backward(), MOMENTUM)
    close(fitted(tmp_path, batch_size, jit=jit, epochs=1, **options), wanted)


def test_one_dense_shard_makes_the_gradient_dense(tmp_path):
    def step(model, batch):
        extra = first_rows(model) * 0 if (batch[0] == 39).any() else 0
        return train.Output(mean_square(model, batch).loss + extra)

    whole = fitted(tmp_path / "whole", step=step, epochs=1)
    close(fitted(tmp_path / "shards", step=step, epochs=1, devices=["cpu", "cpu"]), whole)
    assert not np.allclose(whole, fitted(tmp_path / "sparse", epochs=1))


def test_a_run_resumes_exactly_between_accumulated_batches(tmp_path):
    options = {"batch_size": 1, "accumulate": 4, "epochs": 2, "jit": True}
    fitted(tmp_path / "broken", callbacks=[training.at(1, 6)], **options)
    assert "window.uses.weight" in singe.load(training.checkpoints(tmp_path / "broken")[-1])
    resumed = fitted(tmp_path / "broken", **options)
    np.testing.assert_array_equal(resumed, fitted(tmp_path / "whole", **options))
