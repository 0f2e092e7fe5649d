"""Gauges: how busy the machine is."""

from __future__ import annotations

import abc
import contextlib
import ctypes
import logging
import os
import sys
import time
from pathlib import Path
from typing import Any

from singe.core import extras
from singe.tensor import checks

_STATM = Path("/proc/self/statm")


class Gauge(abc.ABC):
    """Measures the machine, not the model, so its values never enter the history."""

    notice: str | None = None
    """The reason why the gauge is unavailable, set by `read`."""

    @abc.abstractmethod
    def read(self) -> dict[str, float]:
        """The current values by name, or an empty dict if they are unavailable. Must be cheap."""


class CpuUsage(Gauge):
    """`cpu_percent`: this process's CPU time since the last reading. One busy core gives 100."""

    _LEAST_SECONDS = 0.1  # the CPU clock may tick only every 16 ms

    def __init__(self) -> None:
        self._since = time.monotonic(), time.process_time()
        self._last: dict[str, float] = {}

    def read(self) -> dict[str, float]:
        now = time.monotonic(), time.process_time()
        passed, used = now[0] - self._since[0], now[1] - self._since[1]
        if passed >= self._LEAST_SECONDS:
            self._since, self._last = now, {"cpu_percent": 100 * used / passed}
        return dict(self._last)


class MemoryUsage(Gauge):
    """`memory_bytes`: this process's resident memory; on macOS, its peak."""

    def read(self) -> dict[str, float]:
        if sys.platform == "win32":
            # PROCESS_MEMORY_COUNTERS, whose third word is WorkingSetSize, of the current process.
            counters, process = (ctypes.c_uint64 * 9)(), ctypes.c_void_p(-1)
            query = ctypes.WinDLL("kernel32").K32GetProcessMemoryInfo
            is_known = query(process, counters, ctypes.sizeof(counters))
            return {"memory_bytes": counters[2]} if is_known else {}
        try:
            pages = int(_STATM.read_bytes().split()[1])
        except OSError:
            import resource

            unit = 1 if sys.platform == "darwin" else 1024
            return {"memory_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit}
        return {"memory_bytes": pages * os.sysconf("SC_PAGE_SIZE")}


class GpuUsage(Gauge):
    """`gpu_percent`, `gpu_memory_bytes` and `gpu_memory_total_bytes` of one NVIDIA GPU.

    `index` counts as `nvidia-smi` does, and the values cover every process on that GPU. Without
    a GPU or the `nvidia` extra there are no values, and the reason is logged once at INFO level.
    """

    def __init__(self, index: int = 0) -> None:
        self.index = checks.integer("GpuUsage", "index", index, least=0)
        self._nvml: Any = None
        self._handle: Any = None

    def read(self) -> dict[str, float]:
        """The current values by name, or an empty dict if they are unavailable."""
        if self._nvml is None and self.notice is None:
            self._connect()
        if self.notice is not None:
            return {}
        nvml, readings = self._nvml, {}
        # Each query can fail alone: a GPU split by MIG reports no utilisation.
        with contextlib.suppress(nvml.NVMLError):
            readings["gpu_percent"] = float(nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu)
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(self._handle)
        except nvml.NVMLError as error:
            if not readings:
                self._give_up(f"GPU {self.index} does not answer ({error}).")
            return readings
        return readings | {"gpu_memory_bytes": memory.used, "gpu_memory_total_bytes": memory.total}

    def _connect(self) -> None:
        try:
            nvml = extras.require(
                "pynvml", package="nvidia-ml-py", extra="nvidia", needed_for="GpuUsage"
            )
        except extras.MissingExtraError as error:
            self._give_up(str(error))
            return
        try:
            nvml.nvmlInit()
            self._handle, self._nvml = nvml.nvmlDeviceGetHandleByIndex(self.index), nvml
        except nvml.NVMLError as error:
            self._give_up(f"NVIDIA GPU {self.index} was not found ({error}).")

    def _give_up(self, reason: str) -> None:
        self.notice = f"No GPU readings: {reason}"
        logging.getLogger("singe").info(self.notice)
