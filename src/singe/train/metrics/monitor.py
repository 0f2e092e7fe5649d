"""The history of epochs, and ranking them by a metric."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

Entry = dict[str, Any]
"""The number and the metrics of a finished epoch."""
History = list[Entry]


class Monitor(NamedTuple):
    """The history key that decides which epoch is best."""

    key: str
    higher_is_better: bool

    def best(self, entries: Iterable[Entry]) -> Entry:
        """The best entry, or the earliest of equally good ones. NaN is worse than any number."""
        return min(entries, key=self._badness)

    def ranked(self, history: History) -> History:
        """The best first."""
        return sorted(history, key=self._badness)

    def _badness(self, entry: Mapping[str, Any]) -> float:
        # entries inherited through `resume_from` may lack it
        value = float(entry.get(self.key, math.nan))
        return math.inf if math.isnan(value) else -value if self.higher_is_better else value
