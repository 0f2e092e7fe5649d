"""The displays on a pipe, a small terminal emulator and a notebook."""

import collections
import io
import logging
import re
import sys
import threading
from types import SimpleNamespace

import IPython
import IPython.display
import numpy as np
import pytest

import singe
from singe import data, nn, optim, train
from singe.train.display import base
from singe.train.display.dashboard import board, terminal
from singe.train.display.status import Status

CODE = re.compile(r"\x1b\[([?\d;]*)(\w)|\x1b(.)|(.)", re.DOTALL)


class Emulator(io.TextIOBase):
    """As much of a VT100 as the dashboard may use. Any other code fails the test."""

    encoding = "utf-8"

    def __init__(self, rows):
        self.height, self.raw = rows, ""
        self.cells = collections.defaultdict(list)
        self.top = self.row = self.column = 0
        self.modes = {"?25": "h", "?7": "h"}
        self.changed = threading.Condition()

    def isatty(self):
        return True

    def write(self, text):
        text.encode(self.encoding)
        with self.changed:
            self.raw += text
            for argument, command, escape, character in CODE.findall(text):
                if character:
                    self._put(character)
                else:
                    self._obey(command or f"esc {escape}", argument)
            self.changed.notify_all()
        return len(text)

    def _put(self, character):
        if character in "\r\n":
            self.column = 0
            self._move_down(character == "\n")
        else:
            assert character.isprintable()
            line = self.cells[self.row]
            line += " " * (self.column + 1 - len(line))
            line[self.column] = character
            self.column += 1

    def _obey(self, command, argument):
        if command in ("K", "J"):
            del self.cells[self.row][self.column :]
            for row in [row for row in self.cells if row > self.row and command == "J"]:
                del self.cells[row]
        elif command == "A":
            self.row = max(self.row - int(argument), self.top)
        elif command == "esc D":
            self._move_down(1)
        elif command == "esc 7":
            self.saved = self.row - self.top, self.column
        elif command == "esc 8":
            self.row, self.column = self.saved[0] + self.top, self.saved[1]
        elif command in ("h", "l"):
            self.modes[argument] = command
        else:
            assert command == "m"

    def _move_down(self, rows):
        self.row += rows
        self.top = max(self.top, self.row - self.height + 1)

    @property
    def lines(self):
        """With those that have scrolled away."""
        with self.changed:
            rows = ("".join(self.cells[row]) for row in range(max(self.cells, default=0) + 1))
            return "\n".join(rows).rstrip().split("\n")

    def shows(self, text):
        return any(text in line for line in self.lines)


@pytest.fixture
def clock(monkeypatch):
    """It moves only when a test moves it, so nothing is drawn in between."""
    clock = SimpleNamespace(now=0.0)
    for module in (base, board):
        monkeypatch.setattr(module, "monotonic", lambda: clock.now)
    return clock


@pytest.fixture
def attach(monkeypatch, tmp_path):
    """Called by the test itself, since pytest puts its own streams back after the fixtures."""
    monkeypatch.chdir(tmp_path)
    for name in ("NO_COLOR", "FORCE_COLOR", "COLORTERM", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("rich.console.WINDOWS", False)  # or rich asks the real console instead

    def attach(encoding="utf-8", **environment):
        defaults = {"TERM": "xterm-256color", "COLUMNS": "80", "LINES": "24"}
        for name, value in (defaults | environment).items():
            monkeypatch.setenv(name, value)
        screen = Emulator(24)
        screen.encoding = encoding
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setattr(sys, "stderr", screen)
        return screen

    return attach


class Run:
    """Plays the learner."""

    def __init__(self, clock, choice="auto", directory="run"):
        self.clock, self.display = clock, base.choose(choice)
        keys = {"train/loss": False}
        self.status = Status(2, 10, 0, keys, "train/loss", [], directory)
        self.status.results = self.status.recent = lambda: {"train/loss": 1 / self.status.done}
        self.status.readings = lambda: {"lr": 0.1}

    def __enter__(self):
        self.display.start(self.status)
        return self

    def __exit__(self, *_error):
        self.display.close("finished")

    def step(self, seconds=1.0):
        with getattr(self.display, "_lock", threading.Lock()):  # or the ticker may draw first
            self.clock.now += seconds
            self.status.done += 1
            self.display.update()

    def end_epoch(self):
        self.status.history.append({"epoch": self.status.epoch, "train/loss": 0.25})
        self.display.epoch_ended("the epoch's line")


def fit(step=train.classify, **options):
    points = np.random.default_rng(0).standard_normal((24, 2))
    loader = data.DataLoader(data.ArrayDataset(points, (points[:, 0] > 0) * 1), 8)
    options = {"epochs": 2, "jit": False, "directory": "[red]run"} | options
    learner = train.Learner(nn.Linear(2, 2), optim.SGD(lr=0.1), step=step, **options)
    learner.fit(loader, loader)
    return learner, loader


def test_a_pipe_gets_a_line_each_epoch_and_each_half_minute(clock, capsys):
    with Run(clock) as run:
        run.display.say("a\x1b[2Jb")
        for _ in range(5):
            run.step(10)
        run.end_epoch()
    expected = ["a\\x1b[2Jb", "epoch 1/2  batch 3/10  train loss 0.3333", "the epoch's line"]
    assert capsys.readouterr().out.splitlines() == expected


def test_a_pipe_gets_the_summary_too_if_the_dashboard_is_asked_for(clock, capsys):
    with Run(clock, "dashboard") as run:
        run.step()
        run.end_epoch()
    shown = capsys.readouterr().out.splitlines()
    assert (shown[0], shown[-1]) == ("the epoch's line", " best train loss 0.2500 at epoch 1")
    assert all(line.isprintable() for line in shown)


@pytest.mark.parametrize(("choice", "term"), [("plain", "xterm"), ("auto", "dumb")])
def test_a_terminal_can_have_plain_lines(choice, term, clock, attach):
    screen = attach(TERM=term)
    with Run(clock, choice) as run:
        run.step()
        run.end_epoch()
    assert screen.raw == "the epoch's line\n"


def test_an_unknown_display_is_refused():
    with pytest.raises(singe.SingeError, match="'auto', 'dashboard', 'plain', 'none'"):
        base.check_choice("loud")


def test_frames_replace_each_other_and_leave_no_mode_behind(clock, attach):
    screen = attach()
    print("before\n" * 30, end="")
    with Run(clock) as run:
        for done in range(1, 6):
            run.step()
            assert screen.shows(f" {done}/10") and not screen.shows(f" {done - 1}/10")
            assert set(screen.modes.values()) == {"h"}
        assert len(screen.lines) == 30 + 1 + 20
        run.end_epoch()
    assert screen.lines[:31] == ["before"] * 30 + [" singe  run"]
    assert screen.shows("finished after 0:05") and not screen.shows("5/10")
    assert "write" not in vars(screen)


def test_what_the_program_writes_stays_above(clock, attach):
    screen = attach()
    handler = logging.StreamHandler()  # which holds the stream from before the dashboard
    with Run(clock) as run:
        print("[bold]one", "two", sep="\n")
        assert screen.shows("epoch 1/2")
        for _ in range(3):
            print(".", end="")
            run.step()
            assert screen.shows("epoch 1/2")
        run.display.say("said\x07")
        handler.emit(logging.makeLogRecord({"msg": "logged"}))
        print("warned", file=sys.stderr, end="")
    expected = ["[bold]one", "two", "...", "said\\x07", "logged", "warned", " singe  run"]
    assert screen.lines[:7] == expected
    assert sum("singe" in line for line in screen.lines) == 1


def test_the_frame_follows_the_size(clock, attach, monkeypatch):
    screen = attach()
    with Run(clock) as run:
        for columns, rows, height in [(40, 6, 5), (160, 50, 42), (80, 24, 20), (20, 2, 1)]:
            monkeypatch.setenv("COLUMNS", str(columns))
            monkeypatch.setenv("LINES", str(rows))
            screen.height = rows
            run.step()
            assert columns - 3 < max(map(len, screen.lines)) < columns
            assert len(screen.lines) == 1 + height


def test_compiling_shows_while_the_training_thread_is_busy(clock, attach):
    screen = attach()
    with Run(clock) as run:
        run.status.results = run.status.recent = run.status.readings = None  # not for other threads
        run.status.is_compiling = True
        clock.now = 7.0
        with screen.changed:
            assert screen.changed.wait_for(lambda: screen.shows("compiling  0:07"), timeout=60)
    assert "singe-dashboard" not in [thread.name for thread in threading.enumerate()]


def test_most_batches_cost_nothing(clock, attach):
    screen, calls = attach(), []
    with Run(clock) as run:
        run.status.train_batches = 10_000
        run.status.recent = lambda: calls.append(1) or {}
        for _ in range(3000):
            run.step(350e-6)
        assert 40 < len(calls) < 60 and 5 < screen.raw.count("training") < 15


def test_slow_drawing_is_done_seldom(clock, attach):
    screen = attach()
    screen.flush = lambda: setattr(clock, "now", clock.now + 0.03)
    with Run(clock) as run:
        for _ in range(1000):
            run.step(0.01)
        assert 0.01 < 0.03 * screen.raw.count("training") / clock.now < 0.03


@pytest.mark.parametrize(
    ("environment", "colour"),
    [({}, "38;5;208"), ({"TERM": "vt100"}, "91"), ({"NO_COLOR": "1"}, None)],
)
def test_colours_are_those_that_the_terminal_allows(environment, colour, clock, attach):
    screen = attach(**environment)
    with Run(clock) as run:
        run.step()
    codes = set(re.findall(r"\x1b\[(?:1;)?([\d;]+)m", screen.raw)) - {"0", "1"}
    assert colour in codes if colour else not codes


@pytest.mark.parametrize("encoding", ["ascii", "cp1252", "cp437"])
def test_a_terminal_without_braille_gets_ascii(encoding, clock, attach):
    screen = attach(encoding)
    with Run(clock, directory="深") as run:
        for _ in range(5):
            run.step()
        assert screen.shows("\\u6df1") and screen.shows("####----") and screen.shows("....")


def test_a_terminal_that_is_gone_does_not_end_the_run(clock, attach):
    screen = attach()
    with Run(clock) as run:
        screen.flush = lambda: (_ for _ in ()).throw(OSError(5, "Input/output error"))
        run.step()
    del screen.flush
    assert terminal.is_free() and "write" not in vars(screen)


def test_a_run_inside_a_run_writes_lines(clock, attach):
    screen = attach()
    with Run(clock) as outer:
        with Run(clock) as inner:
            inner.end_epoch()
        outer.step()
        assert screen.lines[0] == "the epoch's line" and screen.shows("1/10")


def test_a_notebook_has_one_output_that_is_updated(clock, monkeypatch, capsys):
    shown, updates = [], []

    def show(bundle, *, raw, display_id):
        shown.append(bundle)
        return SimpleNamespace(update=lambda bundle, *, raw: updates.append(bundle))

    monkeypatch.setattr(IPython, "get_ipython", lambda: SimpleNamespace(kernel=None))
    monkeypatch.setattr(IPython.display, "display", show)
    with Run(clock, directory="<b>&") as run:
        run.step()
        run.end_epoch()
    assert len(shown) == 1 and "1/10" in updates[0]["text/plain"]
    assert "finished" in updates[-1]["text/html"] and "&lt;b&gt;&amp;" in updates[-1]["text/html"]
    assert capsys.readouterr().out == ""


def test_a_learner_leaves_a_summary_and_evaluating_leaves_nothing(attach):
    screen = attach()
    learner, loader = fit(metrics=[train.Accuracy()], jit=True)
    assert "compiling" in screen.raw and "memory" in screen.raw
    best = min(entry["valid/loss"] for entry in learner.history)
    assert screen.lines[-1] == f" best valid loss {best:.4f} at epoch 2"
    assert screen.shows("singe  [red]run") and screen.shows("2 of 2 epochs")
    before = screen.lines
    learner.evaluate(loader)
    assert "evaluating" in screen.raw and screen.lines == before


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_learner_that_fails_gives_the_terminal_back(error, attach):
    screen, steps = attach(), iter(range(9))

    def step(model, batch):
        if next(steps) == 2:
            raise error
        return train.classify(model, batch)

    with pytest.raises(error):
        fit(step)
    assert screen.shows("0 of 2 epochs") and not screen.shows("epoch 1/2")
    assert terminal.is_free() and set(screen.modes.values()) == {"h"}
