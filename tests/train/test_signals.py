import concurrent.futures
import os
import signal
import threading

import pytest
from support import killing
from support.training import (
    at,
    callback,
    checkpoint_epochs,
    contents,
    count_steps,
    counter,
    learner,
    loaders,
    numbers,
    values,
)

import singe
from singe.train.run.checkpoints import Checkpoints


def send(*numbers):
    def action(_event):
        for number in numbers:
            signal.raise_signal(number)

    return action


@pytest.fixture(autouse=True)
def usual_handlers():
    """A test runner that was started in the background ignores SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def fit(folder="run", *callbacks):
    options = {"epochs": 3, "accumulate": 2, "jit": True, "keep": 1}
    return learner(directory=folder, callbacks=callbacks, **options).fit(*loaders())


@pytest.mark.parametrize(
    ("hook", "iteration", "place"),
    [
        ("on_train_item", 1, "batch 1 of epoch 2"),
        ("on_train_item", 2, "batch 2 of epoch 2"),
        ("on_train_item", 3, "batch 3 of epoch 2"),
        ("on_valid_item", 1, "batch 3 of epoch 2"),
        ("on_valid_item", 2, "epoch 2"),
        ("on_valid_epoch_end", 2, "epoch 2"),
    ],
)
def test_ctrl_c_saves_and_says_how_to_continue(hook, iteration, place):
    ends = []
    counting = callback(on_train_epoch_end=lambda event: ends.append(event.epoch))
    with pytest.raises(KeyboardInterrupt, match=f"saved after {place}. To continue, run the same"):
        fit("run", at(2, iteration, send(signal.SIGINT), hook), counting)
    fit("run", counting)
    fit("unbroken")
    assert contents() == contents("unbroken")
    assert ends == [1, 2, 3]


def test_a_signal_inside_the_step_lets_it_finish():
    def step(model, batch):
        signal.raise_signal(signal.SIGINT)
        return count_steps(model, batch)

    trainer = counter(step=step, directory=None)
    with pytest.raises(KeyboardInterrupt, match="fit with directory='runs"):
        trainer.fit(numbers([0, 0]))
    assert singe.load(trainer.directory / "model.safetensors")["w"].item() == 1


def test_sigterm_saves_and_exits_even_if_it_is_repeated(capsys):
    with pytest.raises(SystemExit) as caught:
        fit("run", at(1, 2, send(signal.SIGTERM, signal.SIGTERM)))
    assert caught.value.code == 143
    assert "saved after batch 2 of epoch 1. To continue" in capsys.readouterr().err
    assert checkpoint_epochs() == [1]


def test_a_second_ctrl_c_does_not_wait_and_the_folder_stays_locked_for_the_writer(monkeypatch):
    is_writing, may_write, write = threading.Event(), threading.Event(), Checkpoints.write
    writers = []

    def slow_write(*arguments):
        writers.append(threading.current_thread())
        is_writing.set()
        may_write.wait()
        write(*arguments)

    def twice(event):
        is_writing.wait()
        send(signal.SIGINT, signal.SIGINT)(event)

    monkeypatch.setattr(Checkpoints, "write", slow_write)
    try:
        with pytest.raises(KeyboardInterrupt, match=r"^$"):
            fit("run", at(2, 1, twice))
        with pytest.raises(singe.SingeError, match="in use"):
            fit()
    finally:
        may_write.set()
    writers[0].join()
    assert checkpoint_epochs() == [1]
    fit()


def test_a_loader_that_the_signal_has_broken_is_no_error():
    class Dying(list):
        def __iter__(self):
            yield self[0]
            signal.raise_signal(signal.SIGINT)
            raise RuntimeError("a worker has died")

    with pytest.raises(KeyboardInterrupt, match="batch 1 of epoch 1"):
        counter().fit(Dying([(singe.ones(1),)] * 2))


def test_a_handler_of_the_program_is_left_alone():
    received = []
    before = signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        fit("run", at(1, 1, send(signal.SIGTERM)))
    finally:
        signal.signal(signal.SIGTERM, before)
    assert (received, checkpoint_epochs()[-1]) == ([signal.SIGTERM], 3)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_still_be_terminated():
    code = """
import os, signal
from support import killing
from support.training import *
def fork(event):
    if (child := os.fork()) == 0:
        signal.raise_signal(signal.SIGTERM)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
counter(callbacks=[at(1, 1, fork)]).fit(numbers([0]))
"""
    assert killing.start(code).stdout == f"{-signal.SIGTERM}\n"


def test_fit_works_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert values(pool.submit(fit).result()) == values(fit("main"))


def test_the_advice_after_a_restart_does_not_lead_to_another():
    with pytest.raises(KeyboardInterrupt, match="again, without restart=True"):
        counter(callbacks=[at(1, 1, send(signal.SIGINT))]).fit(numbers([1, 2]), restart=True)
