"""What the dashboard's plots and pages show. test_display.py puts them on screens."""

import itertools
import math

import pytest
from rich.cells import cell_len
from rich.console import Console

from singe.train.display.dashboard import lines, panels
from singe.train.display.dashboard.layout import Page
from singe.train.display.dashboard.plot import Plot
from singe.train.display.dashboard.tracker import Curve, Tracker
from singe.train.display.status import Status

UNICODE, ASCII = lines.symbols_for("utf-8"), lines.symbols_for("ascii")
NAN, INF = math.nan, math.inf
READINGS = {
    "lr": 0.003,
    "items_per_second": 12345.6,
    "cpu_percent": 187.2,
    "memory_bytes": 300 * 2**20,
}


def status_of(losses=(0.7, 0.2, 0.5), names=("loss", "accuracy"), **fields):
    """In the middle of the epoch after `losses`, which are the validation losses."""
    keys = {f"{s}/{name}": name != "loss" for s in ("train", "valid") for name in names}
    history = [
        {"epoch": epoch} | dict.fromkeys(keys, epoch / 10) | {"valid/loss": loss}
        for epoch, loss in enumerate(losses, 1)
    ]
    defaults = {
        "epochs": 2 * len(losses) + 1,
        "directory": "runs/mlp",
        "epoch": len(losses) + 1,
        "done": 45,
        "results": lambda: {"train/loss": 0.1234},
        "recent": lambda: {"train/loss": 0.125},
        "readings": lambda: READINGS,
    }
    given = {
        "train_batches": 90,
        "valid_batches": 30,
        "monitor": "valid/loss",
        **defaults,
        **fields,
    }
    return Status(higher_is_better=keys, history=history, **given)


def followed(status):
    tracker = Tracker(status, 0.0)
    status.done += 1
    tracker.sample(1.0)
    tracker.read_values()
    return tracker


def page(status, width=79, height=20, symbols=UNICODE):
    return Page(followed(status), symbols, width, height, now=75.0)


def words(frame):
    return " ".join(lines.plain_text(frame).split())


def drawn(series, width=15, height=6, symbols=UNICODE):
    return lines.plain_text(Plot(series, width, height).body(symbols, width, height)).split("\n")


def test_a_plot_joins_its_points_and_marks_later_series():
    assert drawn({"a": [(0, 0), (2, 3)], "b": [(1, 3)]}) == [
        "  3.0 ┤    ● ⡠⠊",
        "      │    ⡠⠊",
        "      │  ⡠⠊",
        "  0.0 ┤⡠⠊",
        "      └┬───┬──┬",
        "       0   1  2",
    ]


def test_values_that_are_not_finite_leave_gaps():
    points = [(0, 1), (1, 1), (2, NAN), (3, INF), (4, -INF), (5, 1), (6, 1)]
    (row,) = [row[7:] for row in drawn({"a": points}, 27, 5, ASCII)[:3] if row[7:]]
    assert row.split() == ["....", "...."]


def test_the_axis_suits_the_curve():
    def ends(values):
        rows = drawn({"a": list(enumerate(values))}, 60, 10)
        labels = [float(row.split("┤")[0]) for row in rows if "┤" in row]
        return labels[0], labels[len(labels) // 2], labels[-1]

    top, middle, bottom = ends([10 ** (-k / 10) for k in range(41)])
    assert (top, bottom) == (1, 1e-4) and middle < 0.02  # logarithmic
    top, _, bottom = ends([0.1, 0.6, *(0.9 + k / 400 for k in range(39))])
    assert 0.8 < bottom < 0.9 < top <= 1  # without the start
    assert ends([0, 0.5, *(1 + k % 2 * 1e-12 for k in range(39))])[::2] == (1, 0)
    assert ends([k / 40 for k in range(41)])[::2] == (1, 0)


EXTREMES = [[], [NAN], [0.0], [5.0, 5.0], [1e308, -1e308], [5e-324, 0], [1, 1 + 1e-15], [1e-30, 1]]


@pytest.mark.parametrize("values", EXTREMES, ids=str)
def test_a_plot_has_its_size_whatever_it_holds(values):
    series = {"a": list(enumerate(values * 9)), "b": [(x, x) for x in values], "empty": []}
    for width, height in itertools.product((0, 1, 11, 12, 40), (0, 1, 5, 12)):
        frame = Plot(series, width, height).draw(UNICODE)
        assert [lines.length(line) for line in frame] == [width] * height


def test_rich_prints_a_plot_and_its_names_as_text():
    console = Console(width=50)
    with console.capture() as captured:
        console.print(Plot({"[red]x\x1b": [(0, 0), (1, 1)]}, 200, 8))
    assert "[red]x\\x1b" in captured.get()
    assert [cell_len(row) for row in captured.get().splitlines()] == [50] * 8


def test_a_curve_stays_small_and_keeps_its_shape():
    curve = Curve()
    for step in range(20_000):
        curve.add(step, NAN if step == 0 or 5000 <= step < 6000 else 3 * step)
    finite = [(x, y) for x, y in curve.points if not math.isnan(y)]
    assert Curve.LIMIT / 4 < len(finite) < len(curve.points) <= Curve.LIMIT
    assert all(y == pytest.approx(3 * x) for x, y in finite)
    assert max(b[0] - a[0] for a, b in itertools.pairwise(curve.points)) < 200
    assert finite[0][0] < 100 and finite[-1][0] > 19_900


def test_the_page_tells_where_the_run_is():
    shown = words(page(status_of()).live())
    for part in (
        "singe runs/mlp",
        "training 1:15",
        "epoch 4/7",
        "46/90",
        "49%",
        "loss 0.1234 0.5000 0.2000 epoch 2",
        "accuracy 0.3000 0.3000 0.3000 epoch 3",
        "lr 0.003 · items/s 12,346 · cpu 187% · memory 300 MiB",
    ):
        assert part in shown


def test_a_large_page_adds_the_epochs_and_the_readings():
    shown = words(page(status_of(), 159, 42).live())
    assert "2 ★ 0.2000 0.2000" in shown and "learning rate" in shown


@pytest.mark.parametrize(
    ("fields", "state"),
    [
        ({"is_compiling": True}, "compiling"),
        ({"split": "valid", "done": 3}, "validating"),
        ({"split": "valid", "done": 3, "epochs": 0, "train_batches": 0}, "evaluating"),
    ],
)
def test_the_state_is_named(fields, state):
    assert state in words(page(status_of(losses=(), **fields)).live())


def test_a_resumed_run_plots_its_earlier_epochs():
    curves = followed(status_of()).curves
    assert curves["valid/loss"].points == [(1, 0.7), (2, 0.2), (3, 0.5)]
    assert curves["train/loss"].points == [(1, 0.1), (2, 0.2), (3, 0.3), (3 + 46 / 90, 0.125)]


def test_a_point_waits_for_enough_batches():
    status = status_of(losses=(), done=0)
    tracker = Tracker(status, 0.0)
    for status.epoch, status.done in [(1, 1), (1, 41), (1, 81), (2, 1), (2, 36)]:
        tracker.sample(1.0)
    assert [round(x * 90) for x, _ in tracker.curves["train/loss"].points] == [1, 41, 81, 126]


def test_validation_leaves_the_speed_of_training_on_show():
    tracker = followed(status := status_of())
    status.split, status.readings = "valid", lambda: {"items_per_second": 1.0, "cpu_percent": 2.0}
    tracker.read_values()
    assert tracker.readings == READINGS | {"cpu_percent": 2.0}


def test_the_best_is_the_earliest_and_never_nan():
    assert followed(status_of((NAN, 0.4, None, 0.4, INF))).best["valid/loss"] == (0.4, 2)


def test_time_left_counts_neither_compiling_nor_earlier_processes():
    status = status_of(epochs=5, done=40)
    tracker = Tracker(status, 0.0)
    for now, done, is_compiling in [(1, 40, True), (60, 41, False)]:
        status.done, status.is_compiling = done, is_compiling
        tracker.sample(now)
        assert tracker.seconds_left() is None
    for now, done, is_compiling in [(64, 43, False), (64, 43, True), (99, 44, False)]:
        status.done, status.is_compiling = done, is_compiling
        tracker.sample(now)
    assert tracker.seconds_left() == pytest.approx((2 * 46, 2 * (46 + 10 + 100)))


def test_the_summary_says_how_the_run_ended():
    shown = words(page(status_of()).summary("interrupted"))
    assert "interrupted after 1:15, with 3 of 7 epochs done" in shown
    assert shown.endswith("best valid loss 0.2000 at epoch 2")


def test_a_run_that_did_nothing_has_no_summary():
    assert Page(Tracker(status_of(), 0.0), UNICODE, 79, 20, 1.0).summary("failed") == []


AWKWARD = {
    "new": {"losses": (), "done": 0},
    "not finite": {"losses": (NAN, INF, -INF), "readings": lambda: dict.fromkeys(READINGS, NAN)},
    "many metrics": {"names": ["loss", *(f"准确率{'é' * k}" for k in range(0, 60, 5))]},
    "long": {"losses": [1 / k for k in range(1, 700)], "directory": "深/" * 99},
    "no validation": {"valid_batches": 0, "monitor": "train/loss"},
}


@pytest.mark.parametrize("symbols", [UNICODE, ASCII], ids=["utf-8", "ascii"])
@pytest.mark.parametrize("run", AWKWARD)
def test_a_page_fits_any_screen(run, symbols):
    tracker = followed(status_of(**AWKWARD[run]))
    for width, height in itertools.product((0, 9, 37, 38, 79, 114, 240), (0, 1, 4, 5, 16, 20, 56)):
        shown = Page(tracker, symbols, width, height, 1.0)
        live, summary = shown.live(), shown.summary("finished")
        assert min(height, 1) <= len(live) <= height
        for row in lines.plain_text(live + summary).split("\n"):
            assert cell_len(row) <= width
            assert row.isprintable() and (symbols is UNICODE or row.isascii())


def test_a_users_text_is_only_text():
    name = "[bold]\x1b[2J\n"
    status = status_of(names=("loss", name), directory="a\x07b", readings=lambda: {"\r": 1.0})
    shown = words(page(status, 159, 42).live())
    assert shown.count("[bold]\\x1b[2J\\n") == 2 and "a\\x07b" in shown and "\\r 1" in shown


def test_the_gpu_is_shown_when_it_is_read():
    gpu = {"gpu_percent": 93.0, "gpu_memory_bytes": 3 * 2**29, "gpu_memory_total_bytes": 2**33}
    assert panels.readings(gpu, UNICODE) == [("gpu", "93%"), ("gpu memory", "1.5 GiB of 8.0 GiB")]


def test_durations():
    times = [panels.duration(seconds) for seconds in (0, 59.9, 600, 3661, 200_000)]
    assert times == ["0:00", "0:59", "10:00", "1:01:01", "2d 7h"]
