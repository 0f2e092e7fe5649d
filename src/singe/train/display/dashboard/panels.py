"""The dashboard's tables and bars, as lines of text."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from singe.train.display.base import format_number
from singe.train.display.dashboard import lines
from singe.train.display.dashboard.lines import (
    BAD,
    BOLD,
    FAINT,
    GOOD,
    TRACK,
    TRAIN,
    VALID,
    Line,
    Symbols,
)
from singe.train.display.dashboard.tracker import Tracker, results_of

SPLIT_COLOURS = {"train": TRAIN, "valid": VALID}
READING_TITLES = {"lr": "learning rate", "items_per_second": "items/s"}
_NUMBER_WIDTH = 11
_LEAST_NAME_WIDTH = 14


def metric_names(tracker: Tracker) -> list[str]:
    """The loss and the monitored metric first, since the rest may not fit."""
    status = tracker.status
    names = [key.partition("/")[2] for key in status.higher_is_better]
    return list(dict.fromkeys([*names[:1], status.monitor.partition("/")[2], *names]))


def splits(tracker: Tracker) -> list[str]:
    batches = {"train": tracker.status.train_batches, "valid": tracker.status.valid_batches}
    return [split for split, count in batches.items() if count]


def bar(fraction: float, width: int, colour: str, symbols: Symbols) -> Line:
    full, half = divmod(int(2 * max(width, 0) * min(max(fraction, 0), 1)), 2)
    empty = symbols.empty * (width - full - half)
    return [(symbols.full * full + symbols.half * half, colour), (empty, TRACK)]


def metrics_table(tracker: Tracker, width: int, symbols: Symbols) -> list[Line]:
    """A heading, then each metric's latest values and its best epoch."""
    shown, names = splits(tracker), metric_names(tracker)
    room = max(width - _NUMBER_WIDTH * (len(shown) + 1) - len(" epoch 99"), _LEAST_NAME_WIDTH)
    titles = [symbols.shortened(name, room) for name in names]
    margin = max(lines.length([(title, "")]) for title in titles)
    heading: Line = [(" " * margin, ""), *(_cell(s, SPLIT_COLOURS[s]) for s in shown)]
    table = [[*heading, _cell("best", GOOD)] if tracker.status.epochs else heading]
    for name, title in zip(names, titles, strict=True):
        row = lines.fit([(title, "")], margin)
        row += [_number(tracker.latest.get(f"{split}/{name}"), BOLD) for split in shown]
        monitor = tracker.status.monitor
        key = monitor if monitor.partition("/")[2] == name else f"{shown[-1]}/{name}"
        if tracker.status.epochs and (best := tracker.best.get(key)):
            row += [_number(best.value, ""), (f" epoch {best.epoch}", FAINT)]
        table.append(_whole_pieces(row, width))
    return [_whole_pieces(table[0], width), *table[1:]]


def epochs_table(tracker: Tracker, width: int, height: int, symbols: Symbols) -> list[Line]:
    """A heading, then the last epochs, with a star at the best."""
    status = tracker.status
    keys = [f"{split}/{name}" for name in metric_names(tracker) for split in splits(tracker)]
    titles = [symbols.shortened(key.replace("/", " ", 1), 20) for key in keys]
    widths = [max(lines.length([(title, "")]) + 2, _NUMBER_WIDTH) for title in titles]
    table: list[Line] = [[("epoch  ", FAINT)]]
    for key, title, size in zip(keys, titles, widths, strict=True):
        table[0].append(_cell(title, SPLIT_COLOURS[key.partition("/")[0]], size))
    best = tracker.best.get(status.monitor)
    for entry in status.history[-max(height - 1, 1) :]:
        is_best, values = best and best.epoch == entry["epoch"], results_of(entry, status)
        style = GOOD if is_best else ""
        label = f"{entry['epoch']:>5} {symbols.star if is_best else ' '}"
        cells = (_number(values.get(k), style, n) for k, n in zip(keys, widths, strict=True))
        table.append([(label, style or FAINT), *cells])
    return [_whole_pieces(row, width) for row in table]


def readings(values: Mapping[str, float], symbols: Symbols) -> list[tuple[str, str]]:
    """The title and formatted value of each reading. Custom gauges keep their own names."""
    rest, shown = dict(values), []
    if "lr" in rest:
        shown.append(("lr", f"{rest.pop('lr'):.3g}"))
    if "items_per_second" in rest:
        speed = rest.pop("items_per_second")
        shown.append(("items/s", f"{speed:,.0f}" if speed >= 100 else f"{speed:.3g}"))
    for title, prefix in (("cpu", ""), ("gpu", "gpu_")):
        if f"{title}_percent" in rest:
            shown.append((title, f"{rest.pop(f'{title}_percent'):.0f}%"))
        if f"{prefix}memory_bytes" in rest:
            used = _bytes(rest.pop(f"{prefix}memory_bytes"))
            if total := rest.pop(f"{prefix}memory_total_bytes", None):
                used += f" of {_bytes(total)}"
            shown.append((f"{prefix}memory".replace("_", " "), used))
    return shown + [(symbols.text(name), f"{value:.4g}") for name, value in rest.items()]


def flowed(pairs: Sequence[tuple[str, str]], width: int, symbols: Symbols) -> list[Line]:
    """Titles and values side by side, on as many lines as they need."""
    flow: list[Line] = []
    for title, value in pairs:
        item = [(f"{title} ", FAINT), (value, "")]
        joined = [*flow[-1], (f"  {symbols.dot}  ", TRACK), *item] if flow else item
        if flow and lines.length(joined) <= width:
            flow[-1] = joined
        else:
            flow.append(item)
    return flow


def duration(seconds: float) -> str:
    minutes, second = divmod(int(seconds), 60)
    hours, minute = divmod(minutes, 60)
    if hours >= 24:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"


def _bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _cell(text: str, style: str, width: int = _NUMBER_WIDTH) -> tuple[str, str]:
    return " " * max(width - lines.length([(text, "")]), 1) + text, style


def _number(value: float | None, style: str, width: int = _NUMBER_WIDTH) -> tuple[str, str]:
    if value is None:
        return _cell("-", FAINT, width)
    return _cell(format_number(value), style if math.isfinite(value) else BAD, width)


def _whole_pieces(line: Line, width: int) -> Line:
    """Drop the pieces that don't fit, since a truncated number would be misleading."""
    while len(line) > 1 and lines.length(line) > width:
        line = line[:-1]
    return line
