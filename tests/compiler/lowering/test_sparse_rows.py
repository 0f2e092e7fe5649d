"""A scatter of a few rows into zeros gets no buffer of the table's size, and changes no bit."""

import math
from unittest import mock

import numpy as np
import pytest
from support import passes

import singe
from singe import nn, optim
from singe.compiler import pipeline
from singe.compiler.cpu.kernels import ScanKernel
from singe.tensor.ops import along_axis

ROWS = 3000


def lookups(times=1, padding_idx=None, sparse=False):
    def loss(table, ids):
        rows = (
            nn.embedding(ids // (n + 1), table, padding_idx, sparse=sparse) for n in range(times)
        )
        return sum(((x - n) ** 2).sum() for n, x in enumerate(rows))

    return loss


class Table(nn.Module):
    def __init__(self, weight):
        self.weight = nn.Param(weight)


def one_step(loss, rule):
    """From the table, its moments and the ids to the new table and moments."""

    def step(weight, mean, square, ids):
        model = Table(weight)
        fresh = rule.init(model)
        entry = fresh.state["weight"]
        state = {
            "weight": entry._replace(state=entry.state._replace(exp_avg=mean, exp_avg_sq=square))
        }
        optimizer = fresh._join(fresh._ties, {**fresh._split()[1], "state": state})
        model, optimizer = optimizer.step(model, loss(model.weight, ids).backward())
        return model.weight.detach(), *optimizer.state["weight"].state[:2]

    return step


def plan_of(step, rows, width=32):
    return passes.results(step, *[(rows, width)] * 3, ((40,), singe.int64))["plan memory"]


def whole_passes(plan, size):
    """The kernels that visit every element of a table, but for copies that donation skips."""
    calls = (x.kernel for x in plan.calls if not isinstance(x.kernel, ScanKernel))
    copy = ["load", "store"]
    return [
        x for x in calls if math.prod(x.sizes) >= size and [y.op for y in x.instructions] != copy
    ]


STEPS = {
    "plain": (lookups(), optim.Adam()),
    "three lookups": (lookups(3), optim.Adam()),
    "padding": (lookups(2, padding_idx=0), optim.Adam()),
    "decay": (lookups(), optim.Adam(weight_decay=0.1)),
    "clipped": (lookups(2), optim.Adam(clip_norm=0.1)),
    "mapped": (lambda w, ids: singe.vmap(lambda x: lookups()(w, x))(ids).sum(), optim.Adam()),
    "recomputed": (singe.checkpoint(lookups()), optim.Adam()),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_gradient_for_the_optimizer_is_not_stored(name):
    plan = plan_of(one_step(*STEPS[name]), 10**5)
    assert plan.arena.bytes < 10**5 * 32 * 4 / 4
    assert len(whole_passes(plan, 10**5 * 32)) == (3 if name == "clipped" else 1)
    assert len(plan.overwritable) == 3


def test_a_gradient_that_is_returned_is_made_once():
    def step(weight, ids):
        weight = weight.require_grad()
        grad = lookups()(weight, ids).backward()[weight]
        return grad, weight - grad

    plan = passes.results(step, (ROWS, 32), ((40,), singe.int64))["plan memory"]
    assert sum(isinstance(call.kernel, ScanKernel) for call in plan.calls) == 1


def compared_with_dense(step, *arguments, **options):
    """The listings of the step with and without the pass, whose results must be the same bits."""
    results, listings = [], []
    for change in (pipeline.compacted, lambda graph: graph):
        with (
            mock.patch.object(pipeline, "compacted", change),
            mock.patch("singe.compiler.program_image.load", return_value=None),
            mock.patch("singe.compiler.program_image.save"),
        ):
            compiled = singe.jit(step, **options)
            results.append(
                [y.astype(singe.float64).numpy().tobytes() for y in compiled(*arguments)]
            )
            listings.append(compiled.explain(*arguments))
    assert results[0] == results[1]
    return listings


@pytest.mark.parametrize(
    ("name", "width", "dtype", "is_compact"),
    [
        ("three lookups", 10, singe.float32, True),
        ("padding", 24, singe.bfloat16, True),
        ("clipped", 32, singe.float32, True),
        ("clipped", 96, singe.float64, True),
        ("clipped", 128, singe.float32, True),
        ("clipped", 20, singe.float32, False),  # its norm would be added up in another order
    ],
    ids=str,
)
def test_the_bits_are_those_of_a_dense_gradient(name, width, dtype, is_compact):
    weight, mean = (
        singe.random.normal((ROWS, width)).astype(dtype),
        singe.random.normal((ROWS, width)),
    )
    mean = mean.astype(singe.float64) if dtype is singe.float64 else mean
    ids = singe.tensor(np.random.default_rng(0).integers(0, ROWS, 400) // 7 * 7)
    compact, dense = compared_with_dense(one_step(*STEPS[name]), weight, mean, mean * mean, ids)
    assert (compact != dense) == is_compact


@pytest.mark.parametrize("sparse", [False, True])
def test_free_axes_may_outgrow_the_table(sparse):
    step = one_step(lookups(2, padding_idx=1, sparse=sparse), optim.Adam())
    compiled = singe.jit(step, free_axes={"ids": ("batch",)})
    weight, mean = singe.random.normal((600, 16)), singe.random.normal((600, 16))
    for count in (9, 2000, 1, 0):
        ids = singe.tensor(np.random.default_rng(count).integers(0, 600, count))
        for got, wanted in zip(
            *(f(weight, mean, mean * mean, ids) for f in (compiled, step)), strict=True
        ):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), rtol=1e-5, atol=1e-6)
    compact, dense = compared_with_dense(
        step, weight, mean, mean * mean, singe.arange(9), free_axes={"ids": ("batch",)}
    )
    assert compact != dense


SPARSE = lookups(2, padding_idx=0, sparse=True)


@pytest.mark.parametrize("clip_norm", [None, 0.1])
@pytest.mark.parametrize(
    "loss",
    [
        SPARSE,
        singe.checkpoint(SPARSE),
        lambda w, ids: singe.vmap(lambda x: SPARSE(w, x))(ids).sum(),
    ],
    ids=["plain", "recomputed", "mapped"],
)
def test_a_sparse_step_costs_by_the_batch(loss, clip_norm):
    step = one_step(loss, optim.Adam(clip_norm=clip_norm))
    small, large = (plan_of(step, rows, 12) for rows in (10**4, 10**7))
    assert small.arena.bytes == large.arena.bytes < 10**5
    assert not whole_passes(large, 10**4)
    assert large.overwritable == {0: 0, 1: 1, 2: 2}


def test_a_scatter_waits_for_the_other_readers_of_its_base():
    def step(table, ids):
        return along_axis.scatter(table, ids[:, None], singe.ones((40, 32)), 0), (
            table[ids + 1] * 2
        ).sum()

    plan = passes.results(step, (ROWS, 32), ((40,), singe.int64))["plan memory"]
    assert plan.overwritable == {0: 0}


@pytest.mark.parametrize("sparse", [False, True])
def test_steps_inside_a_loop(sparse):
    def steps(model, optimizer, batches):
        def step(carry, ids):
            return carry[1].step(carry[0], (carry[0](ids) ** 2).sum().backward()), None

        return [singe.scan(step, (model, optimizer), batches)[0][0].weight.detach()]

    model = nn.Embedding(ROWS, 16, sparse=sparse)
    arguments = model, optim.Adam(lr=0.1).init(model), singe.arange(24).reshape(3, 8) % 10
    compact, dense = compared_with_dense(steps, *arguments)
    assert compact != dense
    got, wanted = (f(*arguments)[0].numpy() for f in (singe.jit(steps), steps))
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
