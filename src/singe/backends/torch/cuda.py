"""Capturing CUDA graphs: every call to `torch.cuda` that replaying a program as one needs."""

import contextlib
import threading
import weakref
from collections.abc import Callable

import torch

_capturing = threading.Lock()
"""PyTorch allows one capture at a time in a process, and no graph may be destroyed during it."""
_retired: list[torch.cuda.CUDAGraph] = []


class Recorder:
    """The graphs of a GPU share one pool for their intermediates, so they must take turns.

    Warm-up and capture have a stream each. cuBLAS keeps a workspace for each stream, and PyTorch
    frees that of the capturing stream whenever any graph is destroyed. Had a warm-up allocated it,
    the other graphs would go on writing to memory that is no longer theirs. Allocated during a
    capture, it lies in the pool, which lasts as long as any of them.
    """

    def __init__(self, place: torch.device) -> None:
        self._place = place
        self._streams: tuple[torch.cuda.Stream, torch.cuda.Stream] | None = None
        self._graphs = weakref.WeakSet[torch.cuda.CUDAGraph]()

    def memory(self) -> int:
        return int(torch.cuda.get_device_properties(self._place).total_memory)

    def is_usable(self) -> bool:
        """Only on the default stream, whose order keeps one launch from overlapping the next."""
        current = torch.cuda.current_stream(self._place)
        return bool(current == torch.cuda.default_stream(self._place))

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """Run `work` once, then capture it. The result launches the same kernels again.

        They keep the addresses and numbers that they were given, but keep no tensor alive.
        """
        owner: list[torch.cuda.CUDAGraph] = []

        def launch() -> None:
            owner[0].replay()

        weakref.finalize(launch, _retire, owner).atexit = False
        try:
            with _capturing, torch.cuda.device(self._place):
                self._streams = self._streams or (torch.cuda.Stream(), torch.cuda.Stream())
                _warm_up(work, self._streams[0])
                owner.append(self._capture(work, self._streams[1]))
        finally:
            _retire([])
        return launch

    def _capture(self, work: Callable[[], None], stream: torch.cuda.Stream) -> torch.cuda.CUDAGraph:
        # A pool cannot be named again once its last graph has gone, so a living one is asked.
        sibling = next(iter(self._graphs), None)
        pool = None if sibling is None else sibling.pool()
        graph = torch.cuda.CUDAGraph()
        # Not `torch.cuda.graph`, which leaves its stream current if ending the capture fails.
        with torch.cuda.stream(stream):
            try:
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                work()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # which would hide what spoilt the capture
                    graph.capture_end()
                raise
            graph.capture_end()
        self._graphs.add(graph)
        return graph


def _warm_up(work: Callable[[], None], stream: torch.cuda.Stream) -> None:
    """Libraries make this thread's handles and pick their kernels now, as a capture forbids it."""
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            work()
    finally:
        stream.synchronize()
    torch.cuda.empty_cache()  # during a capture, the allocator cannot give back what it caches


def _retire(graphs: list[torch.cuda.CUDAGraph]) -> None:
    """Destroy these and any that are waiting, unless some thread is capturing."""
    while graphs:
        _retired.append(graphs.pop())
    if _capturing.acquire(blocking=False):
        try:
            _retired.clear()
        finally:
            _capturing.release()
