import collections
import dataclasses
import enum
import math
import signal
from typing import NamedTuple

import numpy as np
import pytest
from support.training import Diary, at, callback, checkpoints, counter, learner, network, numbers

import singe
from singe import nn, optim, train
from singe.core import tree

PAIR = numbers([0, 0]), numbers([0, 0])


class Holder:
    def __init__(self, held=None, later=None):
        self.held, self.later = held, later

    def on_train_item(self, event):
        self.held = self.later(event) if self.later else self.held

    def state(self):
        return self.held

    def load_state(self, state):
        self.held = state


def reloaded(make, make_learner=counter, start=None):
    """What a new program gets for a state that `make(event)` gave in the first."""
    make_learner(callbacks=[first := Holder(None, make)]).fit(PAIR[0])
    with pytest.warns(singe.SingeWarning, match="already finished"):
        make_learner(callbacks=[second := Holder(start)]).fit(PAIR[0])
    return first.held, second.held


def outline(value):
    if isinstance(value, singe.Tensor):
        return type(value), value.dtype, value.device, value.tolist(), value._metadata()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable
    parts = tree.split(value)
    return (type(value), repr(value)) if parts is None else (parts[0], list(map(outline, parts[1])))


def doubled(x):
    return 2 * x


class Applied(nn.Module):
    def __init__(self, function):
        self.function, self.w = function, nn.Param(singe.ones(()))

    def forward(self, x):
        return self.function(x * self.w)


def test_a_state_comes_back_with_its_nesting_and_types():
    class Point(NamedTuple):
        x: float

    @dataclasses.dataclass(frozen=True, slots=True)
    class Box:
        items: list

    class Colour(enum.Enum):
        RED = 1

    def make(event):
        model = network().freeze("0.bias").valid()
        tied = nn.Param(singe.ones(2))
        return {
            "plain": [None, True, 1, 2**80, 1.0, math.nan, -math.inf, "text", "", [], (), {}],
            (1, "key"): {2: Point(0.5), 2.5: Box([Box([])]), None: Colour.RED},
            "numpy": [
                np.float32(0.1),
                np.float64(1),
                np.int8(3),
                np.str_("a"),
                np.eye(2),
                np.array(1),
            ],
            "tensors": [singe.ones(2, dtype=singe.bfloat16), singe.arange(3, device="numpy")],
            "dicts": [collections.Counter("aab"), collections.defaultdict(list, a=[1])],
            "models": [event.model, model, Applied(doubled), Applied(nn.relu), nn.LSTM(2, 2)],
            "training": [
                optim.Adam(lr=optim.Constant(value=0.1)).init(model),
                singe.random.state(),
            ],
            "table": nn.RotaryPositions(2, max_len=2),
            "gradients": tied.sum().backward(),
            "tied": (tied, tied),
        }

    saved, loaded = reloaded(make)
    assert outline(loaded) == outline(saved)
    assert loaded["tied"][0] is loaded["tied"][1]


def test_a_modules_lambdas_come_from_the_program():
    def make_learner(**options):
        model = nn.Sequential(Applied(lambda x: x + 1), Applied(lambda x: x * 10))
        return learner(model, step=lambda m, batch: train.Output(m(batch[0]).sum()), **options)

    saved, loaded = reloaded(lambda event: [event.model, event.model], make_learner)
    assert loaded[1](singe.ones(())).item() == saved[1](singe.ones(())).item()


def test_a_function_that_the_program_lacks_is_named_and_nothing_is_lost():
    def probe(*_):
        return Applied(lambda x: -x)

    counter(callbacks=[Holder(None, probe)]).fit(PAIR[0])
    with pytest.raises(
        singe.SingeError, match=r"(?s)'function' needs the object .*Holder.load_state"
    ):
        counter(epochs=2, callbacks=[Holder()]).fit(PAIR[0])
    counter(epochs=2, callbacks=[holder := Holder(probe())]).fit(PAIR[0])
    assert holder.held(singe.ones(())).item() == -1


@pytest.mark.parametrize("seconds", [None, 99])
@pytest.mark.parametrize(
    ("hook", "iteration", "error"),
    [
        ("on_train_item", 1, KeyboardInterrupt),
        ("on_train_item", 2, KeyboardInterrupt),
        ("on_valid_item", 1, KeyboardInterrupt),
        ("on_valid_epoch_end", 2, KeyboardInterrupt),
        ("on_train_item", 2, ZeroDivisionError),
        ("on_valid_item", 1, ZeroDivisionError),
        ("on_valid_epoch_end", 2, ZeroDivisionError),
    ],
)
def test_each_hook_counts_once_wherever_the_run_is_broken(hook, iteration, error, seconds):
    def fit(*others, directory="run"):
        options = {"epochs": 3, "directory": directory, "checkpoint_seconds": seconds}
        trainer = counter(callbacks=[diary := Diary(), *others], **options)
        trainer.fit(*PAIR)
        return diary.notes, trainer.history

    def fail(_event):
        return signal.raise_signal(signal.SIGINT) if error is KeyboardInterrupt else 1 / 0

    with pytest.raises(error):
        fit(at(2, iteration, fail, hook))
    assert fit() == fit(directory=False)


def test_the_last_hook_sees_its_epoch_and_cannot_lose_the_training():
    def look(event):
        seen.append((len(trainer.history), trainer.best().w.item()))
        assert event.epoch < 2

    seen, trainer = [], counter(epochs=2, callbacks=[Diary(), callback(on_valid_epoch_end=look)])
    with pytest.raises(AssertionError):
        trainer.fit(*PAIR)
    assert seen == [(1, 2), (2, 4)]
    assert checkpoints()[-1].stem == "epoch-0002-step-00000004-batch-000002"
    assert (len(trainer.history), trainer.best().w.item()) == (1, 2)


def test_states_are_matched_by_class_and_absent_ones_are_skipped():
    counter(callbacks=[Holder("a"), Diary(), Holder("b")]).fit(PAIR[0])
    loaded = []
    without_hooks = callback(state=[].copy, load_state=loaded.append)
    not_a_method = callback(on_train_item=id, state={1, 2}, load_state=loaded.append)
    holders = [Holder(), Holder(), Holder("new")]
    counter(epochs=2, callbacks=[without_hooks, not_a_method, *holders]).fit(PAIR[0])
    assert ([holder.held for holder in holders], loaded) == (["a", "b", "new"], [])
    counter(epochs=3, callbacks=[without_hooks]).fit(PAIR[0])
    assert loaded == [[]]
    assert counter(epochs=4).fit(PAIR[0]).w.item() == 8


def test_a_checkpoint_is_not_changed_by_later_hooks():
    def count(event):
        holder.held += 1

    holder = Holder(np.zeros(1))
    trainer = counter(directory=False, epochs=2, callbacks=[holder, callback(on_train_item=count)])
    trainer.fit(PAIR[0])
    holder.held += 100
    with pytest.warns(singe.SingeWarning, match="already finished"):
        trainer.fit(PAIR[0])
    assert holder.held == 4


def test_a_state_that_cannot_be_saved_is_refused_before_training():
    hooks = [Holder({"seen": {1}}), callback(on_train_item=lambda _: 1 / 0)]
    with pytest.raises(singe.SingeError, match=r"(?s)'seen', which is a set.*Holder.state"):
        counter(callbacks=hooks).fit(PAIR[0])


class Tagged(nn.Module):
    def __init__(self):
        self.tags, self.steps, self.magic, self.norm = {"a"}, range(1, 7, 2), b"x", nn.LayerNorm


def test_plain_attributes_and_classes_need_no_example():
    factories = [collections.Counter, set, np.float32]
    _, loaded = reloaded(lambda _: [Tagged(), *map(collections.defaultdict, factories)])
    module, *tables = loaded
    assert (module.tags, module.steps, module.magic) == ({"a"}, range(1, 7, 2), b"x")
    assert module.norm is nn.LayerNorm
    assert [table.default_factory for table in tables] == factories


@pytest.mark.parametrize("directory", ["run", False])
@pytest.mark.parametrize("hook", ["on_train_item", "on_valid_item"])
def test_batches_that_are_repeated_before_the_first_checkpoint_count_once(directory, hook):
    whole, diary, errors, loader = Diary(), Diary(), [KeyError()], numbers([1, 2, 3])

    def fail_once(event):
        if errors:
            raise errors.pop()

    counter(callbacks=[whole], directory=False).fit(loader, loader)
    trainer = counter(callbacks=[diary, at(1, 2, fail_once, hook)], directory=directory)
    with pytest.raises(KeyError):
        trainer.fit(loader, loader)
    trainer.fit(loader, loader)
    assert diary.notes == whole.notes
    trainer.fit(loader, loader, restart=True)
    assert diary.notes == 2 * whole.notes
