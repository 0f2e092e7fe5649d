"""Line plots drawn with braille dots."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.measure import Measurement
from rich.segment import Segment
from rich.style import Style

from singe.train.display.dashboard import lines
from singe.train.display.dashboard.lines import BOLD, FAINT, TRACK, Line, Symbols

Points = Sequence[tuple[float, float]]
Floats = NDArray[np.float64]

# A braille character is 2 dots wide and 4 high, and each dot is one bit of its code.
_BITS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_BRAILLE = np.array([ord(" "), *range(0x2801, 0x2900)], dtype="<u4")
_LEAST_COLUMNS = 4
_MARGIN = 5  # a minimum, so that the curves don't shift when the labels change
_CELLS_BETWEEN_MARKS = 4
_LARGEST = 1e300  # so that differences stay finite


@dataclasses.dataclass
class Plot:
    """A rich renderable of `width` by `height` cells, with axes and a legend.

    Each series is (x, y) points in rising x. Points that aren't finite leave gaps.
    """

    series: Mapping[str, Points]
    width: int
    height: int
    title: str = ""
    x_range: tuple[float, float] | None = None

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(min(self.width, 20), self.width)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        fitted = dataclasses.replace(self, width=min(self.width, options.max_width))
        for line in fitted.draw(lines.symbols_for(options.encoding)):
            yield from (Segment(text, Style.parse(style or "none")) for text, style in line)
            yield Segment.line()

    def draw(self, symbols: Symbols) -> list[Line]:
        """Exactly `height` lines, each `width` cells wide."""
        heading = lines.spread([(symbols.text(self.title), BOLD)], self.legend(symbols), self.width)
        drawn = [heading, *self.body(symbols, self.width, self.height - 1)]
        drawn += [[]] * (self.height - len(drawn))
        return [lines.fit(line, self.width) for line in drawn[: max(self.height, 0)]]

    def legend(self, symbols: Symbols) -> Line:
        legend: Line = []
        for index, name in enumerate(self.series):
            key = "⠒⠒" if symbols.has_braille and not index else symbols.mark(index)
            legend += [("  ", ""), (key, lines.colour(index)), (f" {symbols.text(name)}", FAINT)]
        return legend[1:]

    def body(self, symbols: Symbols, width: int, height: int) -> list[Line]:
        """The curves and their axes in `height` lines, or no lines if they don't fit."""
        rows = height - 2
        if rows < 2 or width < _MARGIN + 2 + _LEAST_COLUMNS:
            return []
        curves = [np.array(points, np.float64).reshape(-1, 2) for points in self.series.values()]
        curves = [np.where(np.isfinite(c), c.clip(-_LARGEST, _LARGEST), np.nan) for c in curves]
        curves = [curve[~np.isnan(curve[:, 0])] for curve in curves]
        x_axis = _Axis(*_widened(*(self.x_range or _extent(_joined(c[:, 0] for c in curves)))))
        curves = [_thinned(c, x_axis.place(c[:, 0]) * (width - _MARGIN - 2)) for c in curves]
        every = _joined(curve[:, 1] for curve in curves)
        y_axis = _Axis.for_values(every, _joined(map(_settled, curves)))
        labels = y_axis.row_labels(rows) if len(every) else {}
        margin = max([_MARGIN, *map(len, labels.values())])
        columns = width - margin - 2
        if columns < _LEAST_COLUMNS:
            return []

        sizes = 4 * rows - 1, 2 * columns - 1
        dots = [
            np.stack([1 - y_axis.place(c[:, 1]), x_axis.place(c[:, 0])], axis=1) * sizes
            for c in curves
        ]
        body = []
        for row, cells in enumerate(_paint(dots, columns, rows, symbols)):
            edge = symbols.y_tick if row in labels else symbols.y_axis
            body.append([(f"{labels.get(row, ''):>{margin}} ", FAINT), (edge, TRACK), *cells])
        axis, numbers = x_axis.ruler(columns, symbols)
        indent = " " * (margin + 1)
        return [*body, [(indent + symbols.corner + axis, TRACK)], [(f"{indent} {numbers}", FAINT)]]


@dataclasses.dataclass
class _Axis:
    low: float
    high: float
    is_log: bool = False

    @classmethod
    def for_values(cls, values: Floats, settled: Floats) -> _Axis:
        """A y axis for `values`.

        If most points would crowd at one edge, it is logarithmic or covers only `settled`.
        """
        low, high = _extent(values)
        if low > 0 and high > 10 * low and np.mean(values < low + (high - low) / 5) > 0.7:
            return cls(math.log10(low), math.log10(high), is_log=True)
        least, most = _extent(settled)
        # Don't zoom in on a flat tail, such as a rate after warm-up: it has only rounding noise.
        if len(settled) and (high - low) / 1e6 < most - least < (high - low) / 3:
            low, high = max(low, least - (most - least) / 2), min(high, most + (most - least) / 2)
        return cls(*_widened(low, high))

    def place(self, values: Floats) -> Floats:
        """Map the axis's range to [0, 1], and clip the result to [-1, 2]."""
        if self.is_log:
            values = np.log10(np.where(values > 0, values, np.nan))
        extent = self.high - self.low
        return np.asarray((values - self.low).clip(-extent, 2 * extent) / extent)

    def row_labels(self, rows: int) -> dict[int, str]:
        """Labels for the top, the bottom and some rows between, with the fewest digits needed."""
        gaps = max((rows - 1) // 3, 1)
        chosen = [round(k * (rows - 1) / gaps) for k in range(gaps + 1)]
        heights = [1 - row / (rows - 1) for row in chosen]
        values = [self.low * (1 - height) + self.high * height for height in heights]
        if self.is_log:
            return {row: _significant(10**v) for row, v in zip(chosen, values, strict=True)}
        return dict(zip(chosen, _aligned(values, (self.high - self.low) / gaps), strict=True))

    def ruler(self, columns: int, symbols: Symbols) -> tuple[str, str]:
        """A horizontal axis with ticks at round values, and the line of their numbers."""
        least = (self.high - self.low) / max(columns // 8, 2)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(power * k for k in (1, 2, 5, 10, 20) if power * k >= least)
        if self.high - self.low >= 1:
            step = max(step, 1)  # epochs and steps are whole
        axis, numbers = [symbols.x_axis] * columns, ""
        for k in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1):
            column = round((k * step - self.low) / (self.high - self.low) * (2 * columns - 1)) // 2
            label = f"{k * step:.7g}"
            start = max(min(column - (len(label) - 1) // 2, columns - len(label)), 0)
            if 0 <= column < columns and (not numbers or start > cell_len(numbers)):
                axis[column] = symbols.x_tick
                numbers = numbers.ljust(start) + label
        return "".join(axis), numbers


def _joined(parts: Iterable[Floats]) -> Floats:
    """Concatenate the parts and drop NaN."""
    values = np.concatenate([np.empty(0), *parts])
    return np.extract(~np.isnan(values), values)


def _thinned(curve: Floats, columns: Floats) -> Floats:
    """Average the points in each column, since drawing them all would give a smear."""
    owners = np.unique(columns.round(), return_inverse=True)[1]
    present = ~np.isnan(curve[:, 1])
    counts = np.bincount(owners, present)
    xs = np.bincount(owners, curve[:, 0]) / np.bincount(owners)
    ys = np.bincount(owners, np.where(present, curve[:, 1], 0)) / np.where(counts, counts, np.nan)
    return np.stack([xs, ys], axis=1)


def _settled(curve: Floats) -> Floats:
    """The y values of a long curve without its first eighth, where they change steeply."""
    return curve[len(curve) // 8 if len(curve) >= 16 else 0 :, 1]


def _extent(values: Floats) -> tuple[float, float]:
    return (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)


def _widened(low: float, high: float) -> tuple[float, float]:
    """A range with some width, so that a constant is drawn in the middle."""
    if high - low > max(1e-9 * abs(high), 1 / _LARGEST):
        return low, high
    room = abs(high) / 10 if abs(high) > 1e10 / _LARGEST else 1.0
    return low - room, high + room


def _significant(value: float) -> str:
    if not 1e-3 <= value < 1e5:
        return f"{value:.1e}"
    return f"{value:.{max(1 - math.floor(math.log10(value)), 0)}f}"


def _aligned(values: list[float], gap: float) -> list[str]:
    largest = max(map(abs, values))
    decimals = max(1 - math.floor(math.log10(gap)), 0)
    if 1e-3 <= largest < 1e6:
        return [f"{round(value, decimals) + 0.0:.{decimals}f}" for value in values]
    digits = max(math.ceil(math.log10(largest / gap)), 1)
    return [f"{value:.{digits}e}" for value in values]


def _trace(points: Floats, columns: int, rows: int) -> NDArray[np.bool_]:
    """Rasterize the polyline through `points`, which are (row, column) in dots. NaN is a gap."""
    dots = np.zeros((4 * rows, 2 * columns), np.bool_)
    moves = np.diff(points, axis=0, append=points[-1:])
    present = ~np.isnan(points[:, 0])
    moves[np.isnan(moves[:, 0])] = 0
    points, moves = points[present], moves[present]
    lengths = np.abs(moves).max(axis=1).clip(min=1).astype(np.int64)
    owner = np.repeat(np.arange(len(points)), lengths)
    along = (np.arange(len(owner)) - (lengths.cumsum() - lengths)[owner]) / lengths[owner]
    row, column = (points[owner] + moves[owner] * along[:, None]).round().astype(np.int64).T
    inside = (row >= 0) & (row < 4 * rows) & (column >= 0) & (column < 2 * columns)
    dots[row[inside], column[inside]] = True
    return dots


def _paint(curves: list[Floats], columns: int, rows: int, symbols: Symbols) -> Iterator[Line]:
    """Draw the curves. A cell has one colour, so earlier curves hide all but later markers."""
    codes = np.full((rows, columns), ord(" "), "<u4")
    owners = np.zeros((rows, columns), np.int64)
    for index, curve in reversed(list(enumerate(curves))):
        cells = _trace(curve.round(), columns, rows).reshape(rows, 4, columns, 2)
        bits = np.einsum("ryck,yk->rc", cells, _BITS)
        drawn = _BRAILLE[bits] if symbols.has_braille else ord(symbols.mark(index))
        codes, owners = np.where(bits, drawn, codes), np.where(bits, index, owners)
    # Marks tell the curves apart without colour, and make a lone point easy to see.
    for index, curve in enumerate(curves[1:], 1):
        marked = curve.round() // (4, 2)
        marked = marked[((marked >= 0) & (marked < (rows, columns))).all(axis=1)].astype(np.int64)
        first_in_stretch = np.unique(marked[:, 1] // _CELLS_BETWEEN_MARKS, return_index=True)[1]
        row, column = marked[first_in_stretch].T
        codes[row, column], owners[row, column] = ord(symbols.mark(index)), index
    text = codes.astype("<u4").tobytes().decode("utf-32-le")
    for row, row_owners in enumerate(owners):
        cuts = [0, *((row_owners[1:] != row_owners[:-1]).nonzero()[0] + 1).tolist(), columns]
        line = text[row * columns : (row + 1) * columns]
        yield [
            (line[start:end], lines.colour(int(row_owners[start])))
            for start, end in itertools.pairwise(cuts)
        ]
