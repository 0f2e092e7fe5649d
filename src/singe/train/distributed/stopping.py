"""Requests to stop or to save, which all processes must obey after the same batch."""

from __future__ import annotations

import math
import signal
import time

import numpy as np

from singe.core.backend import Array
from singe.train.distributed import collectives
from singe.train.distributed.group import ProcessGroup
from singe.train.signals import Interruption


class Stopping:
    """Tracks stop requests. With several processes, one takes effect when all have received it."""

    FLAGS = 4

    def __init__(
        self, group: ProcessGroup, interruption: Interruption, has_item_hooks: bool
    ) -> None:
        """`has_item_hooks` is whether any process has a callback for each training batch."""
        self.interruption = interruption
        self.group = group
        self._is_alone = group.size == 1
        self.synchronizes_batches = has_item_hooks and not self._is_alone
        """Whether to `synchronize` after a batch's callbacks, which run after its report."""
        self._was_asked = False
        self._agreed_signal: int | None = None
        self._agreed_stop = self._agreed_checkpoint = False
        self._checkpoint_time = math.inf

    @property
    def signal(self) -> int | None:
        return self.interruption.signal if self._is_alone else self._agreed_signal

    @property
    def is_stopped(self) -> bool:
        """Whether a callback or a signal has asked to stop."""
        if self._is_alone:
            return self._was_asked or self.interruption.signal is not None
        return self._agreed_stop or self._agreed_signal is not None

    @property
    def is_checkpoint_due(self) -> bool:
        """Whether the time given to `set_timer` has passed, by rank 0's clock."""
        return self._is_time() if self._is_alone else self._agreed_checkpoint

    def set_timer(self, seconds: float | None) -> None:
        self._checkpoint_time = math.inf if seconds is None else time.monotonic() + seconds
        self._agreed_checkpoint = False

    def stop(self) -> None:
        self._was_asked = True

    def flags(self) -> list[float]:
        """This process's requests. Their sum over all processes goes to `receive`."""
        received = self.interruption.signal
        signals = [received == signal.SIGINT, received == signal.SIGTERM]
        return [*signals, self._was_asked, self._is_time()]

    def receive(self, totals: Array) -> None:
        interrupts, terminations, stops, checkpoints = totals.tolist()
        if interrupts or terminations:
            self._agreed_signal = signal.SIGINT if interrupts else signal.SIGTERM
        self._agreed_stop, self._agreed_checkpoint = stops > 0, checkpoints > 0

    def synchronize(self) -> None:
        """Wait for the other processes, and exchange stop requests with them."""
        if not self._is_alone:
            self.receive(collectives.all_reduce(self.group, np.array(self.flags(), np.float64)))

    def _is_time(self) -> bool:
        return not self.group.rank and time.monotonic() >= self._checkpoint_time
