import json
import pathlib
import sys
import threading

import pytest
from support.training import at, contents, counter, numbers, rows
from tensorboardX.proto import event_pb2

from singe import optim, train
from singe.train.display import base
from singe.train.metrics.gauges import Gauge
from singe.train.run.logs import RunLogs


@pytest.fixture(autouse=True)
def a_row_every_other_update(monkeypatch):
    monkeypatch.setattr("singe.train.loop.UPDATES_PER_ROW", 2)


def test_rows_describe_recent_batches_and_whole_epochs():
    counter().fit(numbers([0] * 5), numbers([0]))
    assert rows() == [
        {"epoch": 1, "batch": 2, "step": 2, "train/loss": -0.5, "lr": 1},
        {"epoch": 1, "batch": 4, "step": 4, "train/loss": -2.5, "lr": 1},
        {"epoch": 1, "step": 5, "train/loss": -2, "valid/loss": -5, "lr": 1},
    ]
    last = json.loads(pathlib.Path("run/metrics.jsonl").read_text().splitlines()[-1])
    assert last["items_per_second"] > 0


@pytest.mark.parametrize("crash", [(1, 3), (2, 4)])
def test_rows_after_the_checkpoint_and_torn_ones_are_replaced(crash):
    with pytest.raises(ZeroDivisionError):
        counter(epochs=2, callbacks=[at(*crash, lambda _: 1 / 0)]).fit(numbers([0] * 5))
    with pathlib.Path("run/metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff\n[]\n{"epoch": 1, "ba')
    for folder in ("run", "unbroken"):
        counter(epochs=2, directory=folder).fit(numbers([0] * 5))
    assert contents() == contents("unbroken")


def test_a_stalled_disk_drops_rows_but_neither_blocks_training_nor_loses_an_epoch(monkeypatch):
    is_stalled, may_write, add = threading.Event(), threading.Event(), RunLogs.add

    def stalled(*arguments):
        is_stalled.set()
        assert may_write.wait(60)
        add(*arguments)

    monkeypatch.setattr(RunLogs, "add", stalled)
    monkeypatch.setattr("singe.train.run.background.QUEUE_LIMIT", 5)
    hooks = [at(1, 2, lambda _: is_stalled.wait()), at(1, 41, lambda _: may_write.set())]
    counter(callbacks=hooks).fit(numbers([0] * 41))
    assert [row["step"] for row in rows()] == [2, 4, 6, 8, 10, 12, 41]
    assert "14 lines of the logs were left out" in pathlib.Path("run/train.log").read_text()


def test_a_gauge_is_logged_but_stays_out_of_the_history(capsys):
    class Fan(Gauge):
        def read(self):
            return {"fan": 3}

    trainer = counter(metrics=[Fan(), train.GpuUsage(999)], epochs=2, display="plain")
    trainer.fit(numbers([0]))
    assert [row["fan"] for row in rows()] == [3, 3, 3]
    assert list(trainer.history[0]) == ["epoch", "train/loss"]
    assert capsys.readouterr().out.count("No GPU readings") == 1


def test_the_display_is_told_where_the_run_is(monkeypatch):
    told = []

    class Spy(base.Display):
        def start(self, status):
            self.status = status

        def update(self):
            s = self.status
            place = s.epoch, s.split, s.done
            told.append("compiling" if s.is_compiling else (*place, s.results(), s.recent()))
            assert s.readings()["lr"] == 1

        def epoch_ended(self, line):
            told.append(len(self.status.history))

        def close(self, outcome):
            told.append(outcome)

    def losses(split, *numbers):
        return [{f"{split}/loss": number} for number in numbers]

    monkeypatch.setattr(base, "choose", lambda _: Spy())
    trainer = counter(optim.SGD(lr=optim.Constant(value=1)), jit=True, callbacks=[at(1, 1)])
    for _ in range(2):
        trainer.fit(numbers([0] * 3), numbers([0]))
    assert told == [
        *("compiling", (1, "train", 1, *losses("train", 0, 0)), "stopped"),
        *("compiling", (1, "train", 2, *losses("train", -0.5, -1))),
        (1, "train", 3, *losses("train", -1, -2)),
        *("compiling", (1, "valid", 1, *losses("valid", -3, -3)), 1, "finished"),
    ]


def curves(folder):
    """As TensorBoard reads them: a restart hides what had been written for later steps."""
    points = []
    for path in sorted(pathlib.Path(folder).glob("*tfevents*")):
        raw = path.read_bytes()
        while raw:
            size = int.from_bytes(raw[:8], "little")
            event, raw = event_pb2.Event.FromString(raw[12 : 12 + size]), raw[16 + size :]
            if event.session_log.status == event_pb2.SessionLog.START:
                points = [point for point in points if point[1] < event.step]
            points += [(x.tag, event.step, x.simple_value) for x in event.summary.value]
    return {tag: [point[1:] for point in points if point[0] == tag] for tag, _, _ in points}


def test_tensorboard_gets_each_point_once():
    def fit(*callbacks):
        boards = [train.TensorBoard(), train.TensorBoard("elsewhere")]
        counter(epochs=2, callbacks=[*boards, *callbacks]).fit(numbers([0] * 3), numbers([0]))

    with pytest.raises(ZeroDivisionError):
        fit(at(2, 2, lambda _: 1 / 0))
    fit()
    found = curves("run/tensorboard")
    assert found["train/loss"] == [(3, -1), (6, -4)]
    assert found["valid/loss"] == [(3, -3), (6, -6)]
    assert found["recent/loss"] == [(2, -0.5), (4, -3), (6, -4.5)]
    assert dict(found["run/lr"]) == {2: 1, 3: 1, 4: 1, 6: 1}
    assert curves("elsewhere") == found


def test_tensorboard_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboardX", None)
    with pytest.raises(ImportError, match="tensorboard extra"):
        train.TensorBoard()
