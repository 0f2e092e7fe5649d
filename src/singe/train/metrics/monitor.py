"""The history of epochs, and ranking them by a metric."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Entry = dict[str, Any]
"""The number and the metrics of a finished epoch."""
History = list[Entry]


def numbers_of(entry: Mapping[str, Any]) -> Entry:
    """The entry without its confusion matrices."""
    return {key: value for key, value in entry.items() if not isinstance(value, list)}


def copied(entry: Mapping[str, Any]) -> Entry:
    return {k: list(map(list, x)) if isinstance(x, list) else x for k, x in entry.items()}


class Monitor(NamedTuple):
    """The history key that decides which epoch is best."""

    key: str
    higher_is_better: bool

    def best(self, entries: Iterable[Entry]) -> Entry:
        """The best entry, or the earliest of equally good ones. NaN is worse than any number."""
        return min(entries, key=self.badness)

    def improves(self, entry: Entry, best: Entry | None) -> bool:
        """Whether `entry` is the best, given the best one before it."""
        return best is None or entry is best or self.badness(entry) < self.badness(best)

    def ranked(self, history: History) -> History:
        """The best first."""
        return sorted(history, key=self.badness)

    def badness(self, entry: Mapping[str, Any]) -> float:
        # entries inherited through `resume_from` may lack it
        value = float(entry.get(self.key, math.nan))
        return math.inf if math.isnan(value) else -value if self.higher_is_better else value
