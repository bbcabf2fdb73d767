"""Gives the microseconds of one call on a GPU, with its L2 cache cold."""

import math
import statistics
from collections.abc import Callable

import torch

CALLS = 16  # In a graph. Call i works on copy i of its data, as far as memory allows.

Call = Callable[[int], object]


class GraphClock:
    """The median replay of a CUDA graph of `calls` calls, so every launch counts but Python not."""

    _FLUSH_BYTES = 256 << 20
    _ENOUGH_MS = 20

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._flush = torch.zeros(self._FLUSH_BYTES // 8, dtype=torch.int64, device="cuda")
        self._graph: torch.cuda.CUDAGraph | None = None

    def time(self, call: Call, rough: bool = False, calls: int = CALLS) -> float:
        graph = self._capture(call, calls)
        (first,) = self._replay(graph, 1)  # It also uploads the graph.
        count = 2 if rough else min(max(math.ceil(self._ENOUGH_MS / first), 3), 15)
        times = self._replay(graph, count)
        return (min(times) if rough else statistics.median(times)) * 1000 / calls

    def _capture(self, call: Call, calls: int) -> torch.cuda.CUDAGraph:
        # torch.cuda.graph would collect garbage and empty the allocator, which takes longer than
        # the replays. Each graph takes over the memory of the one before.
        previous, self._graph = self._graph, None
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            call(0)
            graph.capture_begin(pool=previous.pool() if previous is not None else None)
            try:
                for index in range(calls):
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
