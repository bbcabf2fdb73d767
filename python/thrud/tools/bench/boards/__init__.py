"""Estimates speed on GPUs other than Hopper, from their tiles run on a few SMs of an H100."""

from collections.abc import Iterator

import torch

import thrud
from thrud._core.arguments import forced_platform
from thrud._core.linear_table import TILES, LinearPlan
from thrud.tools.bench.attention.cases import Batch, Case, Heads
from thrud.tools.bench.attention.contestant import Caches, bytes_read
from thrud.tools.bench.attention.problem import Arena, Problem
from thrud.tools.bench.attention.suites import PREALLOCATED
from thrud.tools.bench.boards.partition import Partition, clock_hertz
from thrud.tools.bench.boards.scaling import (
    BOARDS,
    Board,
    Estimate,
    Sample,
    boards_that_run,
    bus_estimate,
    prompt_estimate,
)
from thrud.tools.common.clocks import Call
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.linear_workload import Bench, Workload

# Qwen3.8-27B.
_HEADS, _LAYERS, _HEAD = Heads(24, 4, 256), 16, Shape(248320, 5120, "fp8")
_STEPS = [Case(_HEADS, Batch.parse("2x128K"), q_len) for q_len in (1, 4, 6, 8)]
_CHUNK = Case(_HEADS, Batch.parse("1x32K:2048"), 1)
_PROMPT = Case(_HEADS, Batch.parse("1x128K:128K"), 1)
_TOLERANCE = 0.01


_MOST_SMS, _SMS_FOR_A_LARGE_GPU = 48, 16
_MMA_ROWS = 8  # The tensor cores take rows of q or x in eights.


def run(device: torch.device) -> list[Estimate]:
    device = thrud.check_device(device)
    torch.cuda.set_device(device)
    with forced_platform(BOARDS[0].platform):
        name = thrud.kernel_name(format="fp6", device=device, q_len=8, **_HEADS._asdict())
    estimates = list(_Estimator(device, boards_that_run(name)).estimates())
    return sorted(estimates, key=lambda each: [b.name for b in BOARDS].index(each.board))


def _measured_sms(board: Board) -> int:
    """A large GPU's tiles run on few SMs, or the H100's bus would limit them."""
    return board.sm_count if board.sm_count <= _MOST_SMS else _SMS_FOR_A_LARGE_GPU


def _padded(rows: int) -> int:
    return -(-rows // _MMA_ROWS) * _MMA_ROWS


class _Estimator:
    def __init__(self, device: torch.device, boards: list[Board]) -> None:
        self._device, self._arena, self._hertz = device, Arena(device), clock_hertz()
        counts = {board: _measured_sms(board) for board in boards}
        partitions = {count: Partition(device, count) for count in set(counts.values())}
        self._partitions = {board: partitions[count] for board, count in counts.items()}

    def estimates(self) -> Iterator[Estimate]:
        for board, case, sm_clocks in self._attention(_STEPS):
            rows = case.q_len * _HEADS.group
            sample = Sample(sm_clocks, case.flops * _padded(rows) // rows)
            yield bus_estimate(board, f"q{case.q_len}", sample, bytes_read(case, "fp6"))
        head = Workload(Bench(str(self._device), "bf16"), _HEAD)
        for rows in 1, 8:
            head.set_rows(rows)
            for board, partition in self._partitions.items():
                with forced_platform(board.platform, partition.sm_count):
                    sm_clocks = self._sm_clocks(board, head.thrud_call(True, LinearPlan(TILES)))
                sample = Sample(sm_clocks, 2 * _padded(rows) * _HEAD.n * _HEAD.k)
                yield bus_estimate(board, f"fp8 head, M = {rows}", sample, _HEAD.n * _HEAD.k)
        for board, case, sm_clocks in self._attention([_CHUNK]):
            sample = Sample(sm_clocks, case.flops)
            yield prompt_estimate(board, "128K prompt", sample, _LAYERS * _PROMPT.flops)

    def _attention(self, cases: list[Case]) -> Iterator[tuple[Board, Case, float]]:
        problem = Problem(cases[0], self._device, self._arena)
        caches = Caches(problem, cases, "fp6")
        for board, partition in self._partitions.items():
            for case in cases:
                with forced_platform(board.platform, partition.sm_count):
                    attend = caches.attend(case, PREALLOCATED)
                    if (error := problem.error(case, "fp6", attend(0))) > _TOLERANCE:
                        raise ArithmeticError(f"{case} on {board.name}'s tiles is {error:.2%} off")
                    sm_clocks = self._sm_clocks(board, attend)
                yield board, case, sm_clocks

    def _sm_clocks(self, board: Board, call: Call) -> float:
        partition = self._partitions[board]
        return partition.seconds(call) * self._hertz * partition.sm_count
