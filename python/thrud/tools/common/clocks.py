"""Clocks. Each gives the microseconds of one call, with the processor's caches cold."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Protocol

import torch

from thrud.integrations.common.graph_clock import CALLS, Call, GraphClock

__all__ = ["CALLS", "Call", "Clock", "GraphClock", "HostClock", "WallClock"]


class Clock(Protocol):
    def time(self, call: Call, rough: bool = False) -> float: ...


class WallClock:
    """The median of calls on the CPU, which take the copies in turn."""

    _ENOUGH_SECONDS = 1.0

    def time(self, call: Call, rough: bool = False) -> float:
        return self.time_in_turn([call], rough)[0]

    def time_in_turn(self, calls: Sequence[Call], rough: bool = False) -> list[float]:
        """Alternates the calls, so that other work on the machine slows them all alike."""
        least, most = (1, 4) if rough else (3, 4 * CALLS)
        times: list[list[float]] = [[] for _ in calls]
        for turn in range(most):
            if turn >= least and sum(map(sum, times)) >= self._ENOUGH_SECONDS * len(calls):
                break
            for call, own in zip(calls, times, strict=True):
                start = time.perf_counter()
                call(turn + 1)  # Copy 0 is warm from the check of the result.
                own.append(time.perf_counter() - start)
        return [(min(own) if rough else statistics.median(own)) * 1e6 for own in times]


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
