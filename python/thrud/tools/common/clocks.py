"""Clocks. Each gives the microseconds of one call, with the processor's caches cold."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Protocol

import torch

CALLS = 16  # In a graph. Call i works on copy i of its data, as far as memory allows.

Call = Callable[[int], object]


class Clock(Protocol):
    def time(self, call: Call, rough: bool = False) -> float: ...


class GraphClock:
    """The median replay of a CUDA graph of CALLS calls, so every launch counts but Python not."""

    _FLUSH_BYTES = 256 << 20
    _ENOUGH_MS = 20

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._flush = torch.zeros(self._FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")
        self._graph: torch.cuda.CUDAGraph | None = None

    def time(self, call: Call, rough: bool = False) -> float:
        graph = self._capture(call)
        (first,) = self._replay(graph, 1)  # It also uploads the graph.
        count = 2 if rough else min(max(math.ceil(self._ENOUGH_MS / first), 3), 15)
        times = self._replay(graph, count)
        return (min(times) if rough else statistics.median(times)) * 1000 / CALLS

    def _capture(self, call: Call) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would collect garbage and empty the allocator, which takes longer than
        # the replays. Each graph takes over the memory of the one before.
        previous, self._graph = self._graph, None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call(0)
            graph.capture_begin(pool=previous.pool() if previous is not None else None)
            try:
                for index in range(CALLS):
                    call(index)
            finally:
                graph.capture_end()
        torch.cuda.synchronize()
        self._graph = graph
        return graph

    def _replay(self, graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
        spans = []
        for _ in range(count):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._flush.sum()  # Reading empties L2 without leaving lines to write back.
            start.record()
            graph.replay()
            end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in spans]


class WallClock:
    """The median of calls on the CPU, which take the copies in turn."""

    _ENOUGH_SECONDS = 1.0

    def time(self, call: Call, rough: bool = False) -> float:
        least, most = (1, 4) if rough else (3, 4 * CALLS)
        times: list[float] = []
        while len(times) < least or (len(times) < most and sum(times) < self._ENOUGH_SECONDS):
            start = time.perf_counter()
            call(len(times) + 1)  # The check has just read copy 0.
            times.append(time.perf_counter() - start)
        return (min(times) if rough else statistics.median(times)) * 1e6


class HostClock:
    """How long an eager call keeps Python waiting. On the CPU, that includes the work itself."""

    _BURSTS = 21
    _BURST_CALLS = 100  # Few enough never to fill the GPU's launch queue.

    def __init__(self, gpu: bool) -> None:
        self._drain: Callable[[], None] = torch.cuda.synchronize if gpu else lambda: None

    def time(self, call: Call, rough: bool = False) -> float:
        times = []
        for _ in range(self._BURSTS):
            self._drain()
            start = time.perf_counter()
            for index in range(self._BURST_CALLS):
                call(index)
            times.append(time.perf_counter() - start)
        self._drain()
        return statistics.median(times) * 1e6 / self._BURST_CALLS
