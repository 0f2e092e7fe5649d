"""Arranging a run's progress on a screen of any size."""

from __future__ import annotations

import dataclasses
import itertools
import math

from singe.train.display.base import batches_in_pass, format_number
from singe.train.display.dashboard import lines, panels
from singe.train.display.dashboard.lines import (
    BAD,
    BOLD,
    FAINT,
    GOOD,
    TRAIN,
    WARNING,
    Line,
    Symbols,
)
from singe.train.display.dashboard.plot import Plot, Points
from singe.train.display.dashboard.tracker import PLOTTED_READINGS, Tracker

_PLOT_WIDTH, _PLOT_HEIGHT = 38, 7
"""The smallest useful size of a plot, including its border."""
_ROOMY_PLOT_HEIGHT = 11
_MOST_PLOTS_IN_A_ROW = 3
_METRICS_WIDTH = 62
_SUMMARY_PLOT_HEIGHT = 16


@dataclasses.dataclass
class Page:
    tracker: Tracker
    symbols: Symbols
    width: int
    height: int
    now: float

    def live(self) -> list[Line]:
        """The live frame. Small screens drop plots, readings, the heading, then metrics."""
        status, symbols = self.tracker.status, self.symbols
        top = [self._heading(self._state()), *self._bars()]
        table = panels.metrics_table(self.tracker, self.width - 1, symbols)
        pairs = panels.readings(self.tracker.readings, symbols)
        # Reserve the line from the start, so that the layout doesn't jump when readings arrive.
        foot = [_indented(line) for line in panels.flowed(pairs, self.width - 1, symbols)] or [[]]
        if self.height < len(top) + 2:
            return self._fitted(top[-self.height :] if self.height > 0 else [])
        room = self.height - len(top) - len(foot)
        if not status.epochs or self.width < _PLOT_WIDTH or room < _PLOT_HEIGHT + 5:
            return self._fitted([*top, *map(_indented, table), *foot])
        tables = self._tables(max(min(len(table) + 2, room - _PLOT_HEIGHT), room // 5))
        return self._fitted([*top, *tables, *self._plots(room - len(tables)), *foot])

    def summary(self, outcome: str) -> list[Line]:
        """The final frame, which stays on the screen. Empty if no batch was run."""
        tracker, symbols = self.tracker, self.symbols
        if not tracker.has_moved:
            return []
        status = tracker.status
        is_bad = outcome.startswith(("diverged", "failed"))
        colour = GOOD if outcome.startswith("finished") else BAD if is_bad else WARNING
        ending = [
            (symbols.text(outcome), f"{BOLD} {colour}"),
            (f" after {panels.duration(self.now - tracker.started)}", ""),
            (f", with {len(status.history)} of {status.epochs} epochs done", ""),
        ]
        frame = [self._heading([])]
        table = panels.metrics_table(tracker, self.width - 1, symbols)
        if self.width < _PLOT_WIDTH:
            frame += map(_indented, table)
        else:
            tables = self._tables(
                max(len(table) + 2, min(len(status.history) + 3, self.height // 5))
            )
            room = min(self.height - len(tables) - 3, _SUMMARY_PLOT_HEIGHT)
            frame += [*self._plots(room), *tables]
        frame.append(_indented(ending))
        if best := tracker.best.get(status.monitor):
            title = symbols.text(status.monitor.replace("/", " ", 1))
            value = (format_number(best.value), BOLD)
            frame.append([(f" best {title} ", ""), value, (f" at epoch {best.epoch}", "")])
        return [lines.fit(line, self.width) for line in frame]

    def _fitted(self, frame: list[Line]) -> list[Line]:
        return [lines.fit(line, self.width) for line in frame[: self.height]]

    def _state(self) -> Line:
        status, spinner = self.tracker.status, self.symbols.spinner
        word = "training" if status.split == "train" else "validating"
        word = "compiling" if status.is_compiling else word if status.epochs else "evaluating"
        colour = WARNING if status.is_compiling else panels.SPLIT_COLOURS[status.split]
        elapsed = self.now - self.tracker.started
        spin = spinner[int(elapsed * 8) % len(spinner)]
        return [(f"{spin} {word}", f"{BOLD} {colour}"), (f"  {panels.duration(elapsed)} ", FAINT)]

    def _heading(self, state: Line) -> Line:
        room = self.width - lines.length(state) - 10
        folder = self.symbols.text(self.tracker.status.directory)
        if lines.length([(folder, "")]) > room:  # the end of a path is its most useful part
            folder = self.symbols.shortened(folder[::-1], room)[::-1] if room > 5 else ""
        name = [(" singe", f"{BOLD} {TRAIN}"), (f"  {folder}", FAINT)]
        return lines.spread(name, state, self.width) if room >= -1 else _indented(state)

    def _bars(self) -> list[Line]:
        tracker, status = self.tracker, self.tracker.status
        batches, left = batches_in_pass(status), tracker.seconds_left() or (None, None)
        label = f"epoch {status.epoch}/{status.epochs}" if status.epochs else "batches"
        fraction = tracker.work_done / (tracker.total_work or 1)
        colour = panels.SPLIT_COLOURS[status.split]
        rows = [
            (label, status.done / max(batches, 1), colour, f"{status.done}/{batches}", left[0]),
            ("total", fraction, GOOD, f"{math.floor(100 * min(fraction, 1))}%", left[1]),
        ]
        # Widths come from the largest values, so that the bars keep their length.
        labels = max(len(f"epoch {status.epochs}/{status.epochs}"), len(label))
        counts = max(2 * len(str(max(status.train_batches, status.valid_batches))) + 1, 4)
        bars = []
        for label, fraction, colour, count, seconds in rows[: 2 if status.epochs else 1]:
            time = "" if seconds is None else f"{panels.duration(math.ceil(seconds))} left"
            start = [(f" {label:{labels}}  ", BOLD)]
            end = [(f"  {count:>{counts}}", ""), (f"{time:>14} ", FAINT)][: 1 + (self.width >= 50)]
            room = self.width - lines.length(start + end)
            bars.append([*start, *panels.bar(fraction, room, colour, self.symbols), *end])
        return bars

    def _tables(self, height: int) -> list[Line]:
        """The metrics, and the last epochs beside them if the screen is wide."""
        tracker, symbols = self.tracker, self.symbols
        is_wide = self.width >= 2 * _METRICS_WIDTH - 10
        width = max(self.width * 2 // 5, _METRICS_WIDTH) if is_wide else self.width
        table = panels.metrics_table(tracker, width - 4, symbols)
        rows = height - 2 if is_wide else min(height - 2, len(table))
        note = [(f"{len(table) - rows} more", FAINT)] if len(table) > rows else []
        blocks = [lines.boxed([("metrics", BOLD)], note, _padded(table, rows), width, symbols)]
        if is_wide:
            rest = self.width - width - 1
            table = _padded(panels.epochs_table(tracker, rest - 4, rows, symbols), rows)
            blocks.append(lines.boxed([("epochs", BOLD)], [], table, rest, symbols))
        return lines.beside(blocks, 1)

    def _plots(self, height: int) -> list[Line]:
        """The metrics in rows, and beneath them the readings if there is room left."""
        if height < _PLOT_HEIGHT:
            return []
        names = panels.metric_names(self.tracker)
        across = min((self.width + 1) // (_PLOT_WIDTH + 1), _MOST_PLOTS_IN_A_ROW)
        most_rows = max(height // _ROOMY_PLOT_HEIGHT, 1)
        count = min(math.ceil(len(names) / across), most_rows)
        across = min(math.ceil(len(names) / count), across)
        grid = [
            [self._metric_series(name) for name in names[row * across : (row + 1) * across]]
            for row in range(count)
        ]
        heights = _even_sizes(height, count)
        if count < most_rows and self.width > 2 * _PLOT_WIDTH:
            grid.append([self._reading_series(name) for name in PLOTTED_READINGS])
            small = max(height // (count + 2), _PLOT_HEIGHT + 1)
            heights = [*_even_sizes(height - small, count), small]
        return [line for row in zip(grid, heights, strict=True) for line in self._plot_row(*row)]

    def _metric_series(self, name: str) -> tuple[str, dict[str, Points]]:
        return name, {s: self._points(f"{s}/{name}") for s in panels.splits(self.tracker)}

    def _reading_series(self, name: str) -> tuple[str, dict[str, Points]]:
        return panels.READING_TITLES[name], {name: self._points(name)}

    def _points(self, key: str) -> Points:
        return curve.points if (curve := self.tracker.curves.get(key)) else []

    def _plot_row(self, row: list[tuple[str, dict[str, Points]]], height: int) -> list[Line]:
        symbols, boxes = self.symbols, []
        x_range = 0, min(_rounded_up(self.tracker.position), self.tracker.status.epochs)
        widths = _even_sizes(self.width - len(row) + 1, len(row))
        for (name, series), width in zip(row, widths, strict=True):
            plot = Plot(series, width, height, x_range=x_range)
            body = _padded(plot.body(symbols, width - 4, height - 2), height - 2)
            legend = plot.legend(symbols) if len(series) > 1 else []
            title = [(symbols.shortened(name, width - 6), BOLD)]
            boxes.append(lines.boxed(title, legend, body, width, symbols))
        return lines.beside(boxes, 1)


def _rounded_up(epochs: float) -> float:
    """Round the x axis's limit up, so that it rarely changes and the curves still fill it."""
    if epochs <= 0:
        return 1
    power = 10.0 ** math.floor(math.log10(epochs))
    return next(power * step for step in (1, 2, 3, 4, 6, 8, 10, 20) if power * step >= epochs)


def _even_sizes(total: int, count: int) -> list[int]:
    edges = [total * index // count for index in range(count + 1)]
    return [end - start for start, end in itertools.pairwise(edges)]


def _padded(block: list[Line], height: int) -> list[Line]:
    return block[:height] + [[]] * (height - len(block))


def _indented(line: Line) -> Line:
    return [(" ", ""), *line]
