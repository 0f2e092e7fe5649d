import math

import numpy as np
import pytest
import torch
from optim.twins import assert_trains_alike
from torch.optim import lr_scheduler as theirs

import singe
from singe import data, nn, optim, train

STEPS = 40


def warmup_cosine(optimizer):
    parts = [theirs.LinearLR(optimizer, 0.1, 1, 7), theirs.CosineAnnealingLR(optimizer, 33, 0.01)]
    return theirs.SequentialLR(optimizer, parts, [7])


def noam(step):
    return 2 * 64**-0.5 * min((step + 1) ** -0.5, (step + 1) * 9**-1.5)


def one_cycle(**settings):
    def twin(optimizer):
        return theirs.OneCycleLR(optimizer, 0.5, STEPS, cycle_momentum=False, **settings)

    return optim.OneCycle(peak=0.5, total=STEPS, **settings), twin


# PyTorch's schedulers start from their optimizer's rate, which is 0.5.
TWINS = [
    (optim.Constant(value=0.5), lambda o: theirs.ConstantLR(o, 1)),
    (optim.Linear(initial=0.5, final=0.1, total=25), lambda o: theirs.LinearLR(o, 1, 0.2, 25)),
    (optim.StepDecay(initial=0.5, every=7), lambda o: theirs.StepLR(o, 7)),
    (optim.Exponential(initial=0.5, factor=0.9), lambda o: theirs.ExponentialLR(o, 0.9)),
    (
        optim.Cosine(initial=0.5, total=40, final=0.1),
        lambda o: theirs.CosineAnnealingLR(o, 40, 0.1),
    ),
    (optim.WarmupCosine(peak=0.5, warmup=7, total=40, initial=0.05, final=0.01), warmup_cosine),
    (optim.Noam(d_model=64, warmup=9, factor=1), lambda o: theirs.LambdaLR(o, noam)),
    one_cycle(),
    one_cycle(pct_start=0.22, anneal_strategy="linear", three_phase=True, div_factor=10.0),
    one_cycle(pct_start=0.0, final_div_factor=5.0),
]


@pytest.mark.parametrize(("schedule", "twin"), TWINS, ids=[type(s).__name__ for s, _ in TWINS])
def test_schedule_follows_pytorch(schedule, twin, mode):
    reference = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, rate = twin(reference), mode.wrap(lambda step: schedule(step))
    for step in range(STEPS):
        expected = pytest.approx(scheduler.get_last_lr()[0], rel=1e-10)
        assert rate(singe.tensor(step)).item() == expected
        assert schedule(step) == expected
        reference.step()
        scheduler.step()


def test_training_under_a_schedule_follows_pytorch(mode):
    twin = torch.nn.Linear(7, 5)
    reference = torch.optim.AdamW(twin.parameters(), lr=0.05, weight_decay=0.2)
    rule = optim.AdamW(lr=optim.Cosine(initial=0.05, total=60), weight_decay=0.2)
    references = [reference, theirs.CosineAnnealingLR(reference, 60)]
    assert_trains_alike(nn.Linear(7, 5), rule, twin, references, mode)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (optim.WarmupCosine(peak=1, warmup=2, total=4), [0, 0.5, 1, 0.5, 0, 0]),
        (optim.WarmupCosine(peak=1, warmup=0, total=2), [1, 0.5, 0, 0]),
        (optim.WarmupCosine(peak=1, warmup=2, total=2), [0, 0.5, 0, 0]),
        (optim.Cosine(initial=1, total=2), [1, 0.5, 0, 0, 0]),
        (optim.StepDecay(initial=1, every=2, factor=0), [1, 1, 0, 0]),
        (optim.OneCycle(peak=1, total=2, pct_start=0.5), [1, 4e-6, 4e-6]),
    ],
)
def test_ends_and_phases_of_no_length(schedule, rates):
    np.testing.assert_allclose(schedule(singe.arange(len(rates))).numpy(), rates, rtol=1e-12)


class Inverse(optim.Schedule):
    def rate(self, step):
        return 1 / (step + 1)


class PlainInverse(singe.Config):
    def __call__(self, step):
        return 1 / (step + 1)


@pytest.mark.parametrize("schedule", [Inverse(), PlainInverse()], ids=repr)
def test_a_users_schedule_counts_the_optimizers_updates(schedule, mode):
    model = nn.Linear(1, 1).map(lambda _, x: singe.zeros_like(x)).freeze("bias")
    step = mode.wrap(lambda m, o, lr: o.step(m, (m.weight + m.bias).sum().backward(), lr))
    model, optimizer = step(model, optim.SGD(lr=schedule).init(model), 10.0)
    model = model.unfreeze()
    model, optimizer = step(model, optimizer.sync(model), None)
    assert (model.weight.item(), model.bias.item()) == (-10.5, -0.5)


def test_a_resumed_run_goes_on_with_its_schedule(tmp_path):
    rule = optim.SGD(lr=optim.StepDecay(initial=0.8, every=3, factor=0.5), groups={"bias": {}})
    loader = data.DataLoader(data.ArrayDataset(np.zeros(3)))

    def bias_after(epochs):
        model = nn.Linear(1, 1).map(lambda _, x: singe.zeros_like(x))
        options = {"epochs": epochs, "directory": tmp_path, "display": "none"}
        learner = train.Learner(
            model, rule, step=lambda m, _: train.Output(m.bias.sum()), **options
        )
        return learner.fit(loader).bias.item()

    assert bias_after(2) == pytest.approx(-3 * (0.8 + 0.4))
    assert bias_after(4) == pytest.approx(-3 * (0.8 + 0.4 + 0.2 + 0.1))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: optim.StepDecay(initial=1, every=0), "every must be from 1"),
        (lambda: optim.Exponential(initial=math.nan, factor=1), "initial must be from 0"),
        (lambda: optim.WarmupCosine(peak=1, warmup=5, total=4), "includes the warm-up"),
        (lambda: optim.OneCycle(peak=1, total=9, pct_start=0.6, three_phase=True), "0 to 0.5"),
        (lambda: optim.OneCycle(peak=1, total=9, div_factor=0), "must be above 0"),
        (lambda: optim.Constant(value=1)(-1), "at least 0"),
        (lambda: optim.Constant(value=1)(0.5), "must be an int"),
        (lambda: optim.Schedule()(0), "defines no rate"),
    ],
)
def test_bad_schedules(call, message):
    with pytest.raises(singe.SingeError, match=message):
        call()
