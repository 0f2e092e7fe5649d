"""Results as Markdown tables, with each target beside its result."""

import sys
from collections.abc import Sequence
from typing import NamedTuple

failures = []


class Failure(Exception):
    """A measurement that could not be made, or whose figure would mean nothing."""


class Ratio(NamedTuple):
    value: float
    rounds: Sequence[float] = ()

    def __str__(self):
        if len(self.rounds) < 2:
            return f"{self.value:.2f}x"
        return f"{self.value:.2f}x ({min(self.rounds):.2f} to {max(self.rounds):.2f})"


class Target(NamedTuple):
    bound: float
    at_least: bool = False
    unit: str = "x"

    def holds(self, value):
        return value >= self.bound if self.at_least else value <= self.bound

    def judge(self, value, rounds=()):
        verdict = "met" if self.holds(value) else "MISSED"
        if 0 < (count := sum(map(self.holds, rounds))) < len(rounds):
            verdict += f" (holds in {count} of {len(rounds)} rounds)"
        return f"{'>=' if self.at_least else '<='} {self.bound:g}{self.unit}: {verdict}"


def duration(seconds):
    return rounded(seconds, "s") if seconds >= 1 else rounded(seconds * 1e3, "ms")


def microseconds(seconds):
    return rounded(seconds * 1e6, "µs")


def rounded(value, unit):
    digits = 3 if abs(value) < 1 else 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
    return f"{value:,.{digits}f} {unit}"


def kilobytes(size):
    return rounded(size / 1e3, "kB")


def mebibytes(size):
    return f"{size / 2**20:.0f} MiB"


def heading(title, method):
    print(f"\n## {title}\n\n{method}", flush=True)


def table(header, rows):
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    if len(lines) == 1:
        return
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print()
    for line in lines:
        print(f"| {' | '.join(map(str.ljust, line, widths))} |", flush=True)


def each(names, measure):
    """What `measure` gives for each workload. One that fails is reported, and the rest go on."""
    results = {}
    for name in names:
        show_progress(f"measuring {name}...")
        try:
            results[name] = measure(name)
        except Failure as failure:
            failures.append(f"{name}: {failure}")
            print(f"\nFAILED: {failures[-1]}", flush=True)
    show_progress("")
    return results


def show_progress(text):
    if sys.stderr.isatty():
        print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)
