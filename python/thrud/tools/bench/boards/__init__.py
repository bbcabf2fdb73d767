"""Estimates speed on Orin, Thor and Spark, from their tiles run on as many SMs of a larger GPU.

It assumes that an SM does the same work in a clock on both. docs/platforms.md says what that hides.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

import thrud
from thrud._core.arguments import forced_platform
from thrud._core.linear_table import TILES, LinearPlan
from thrud.tools.bench.attention.cases import Batch, Case, Heads
from thrud.tools.bench.attention.contestant import Caches, bytes_read
from thrud.tools.bench.attention.problem import Arena, Problem
from thrud.tools.bench.attention.suites import PREALLOCATED
from thrud.tools.bench.boards.partition import Partition, clock_hertz
from thrud.tools.common.clocks import Call
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.linear_workload import Bench, Workload


class Board(NamedTuple):
    name: str
    code: str  # The nearest code to its own that an H100 runs: Blackwell has sm_90's bulk copies.
    sm_count: int
    hertz: float  # In its highest power mode.
    bus_bytes_per_second: float


BOARDS = (
    Board("orin", "sm_80", 16, 1.3e9, 205e9),
    Board("thor", "sm_90", 20, 1.57e9, 273e9),
    Board("spark", "sm_90", 48, 2.4e9, 273e9),
)

# Qwen3.8-27B.
_HEADS, _LAYERS, _HEAD = Heads(24, 4, 256), 16, Shape(248320, 5120, "fp8")
_STEPS = [Case(_HEADS, Batch.parse("2x128K"), q_len) for q_len in (1, 4, 6, 8)]
_CHUNK = Case(_HEADS, Batch.parse("1x32K:2048"), 1)
_PROMPT = Case(_HEADS, Batch.parse("1x128K:128K"), 1)
_TOLERANCE = 0.01


@dataclass(frozen=True)
class Estimate:
    board: str
    case: str
    unit: str  # Of work: "bytes" or "flops".
    per_sm_clock: float  # The work measured here.
    over_bus: float | None = None  # What the board's SMs could take, over what its bus can bring.
    seconds: float | None = None  # For a whole prompt's attention.


def bus_estimate(board: Board, case: str, bytes_per_sm_clock: float) -> Estimate:
    rate = bytes_per_sm_clock * board.sm_count * board.hertz
    return Estimate(
        board.name, case, "bytes", bytes_per_sm_clock, rate / board.bus_bytes_per_second
    )


def prompt_estimate(board: Board, flops_per_sm_clock: float) -> Estimate:
    seconds = _LAYERS * _PROMPT.flops / (flops_per_sm_clock * board.sm_count * board.hertz)
    return Estimate(board.name, "128K prompt", "flops", flops_per_sm_clock, seconds=seconds)


def boards_that_run(kernel_name: str) -> list[Board]:
    boards = [board for board in BOARDS if f"{board.code} mma.sync" in kernel_name]
    if not boards:
        raise ValueError(
            f"no board runs this build's kernel ({kernel_name}): build with "
            "THRUD_CUDA_ARCHS=80@90 for Orin, or 90@90 for Thor and Spark"
        )
    return boards


def run(device: torch.device) -> list[Estimate]:
    device = thrud.check_device(device)
    torch.cuda.set_device(device)
    with forced_platform(BOARDS[0].name):
        name = thrud.kernel_name(format="fp6", device=device, q_len=8, **_HEADS._asdict())
    estimates = list(_Estimator(device, boards_that_run(name)).estimates())
    return sorted(estimates, key=lambda each: [b.name for b in BOARDS].index(each.board))


class _Estimator:
    def __init__(self, device: torch.device, boards: list[Board]) -> None:
        self._device, self._arena, self._hertz = device, Arena(device), clock_hertz()
        self._partitions = {board: Partition(device, board.sm_count) for board in boards}

    def estimates(self) -> Iterator[Estimate]:
        for board, case, sm_clocks in self._attention(_STEPS):
            yield bus_estimate(board, f"q{case.q_len}", bytes_read(case, "fp6") / sm_clocks)
        head = Workload(Bench(str(self._device), "bf16"), _HEAD)
        for rows in 1, 8:
            head.set_rows(rows)
            for board, partition in self._partitions.items():
                with forced_platform(board.name, partition.sm_count):
                    sm_clocks = self._sm_clocks(board, head.thrud_call(True, LinearPlan(TILES)))
                yield bus_estimate(board, f"fp8 head, M = {rows}", _HEAD.n * _HEAD.k / sm_clocks)
        for board, case, sm_clocks in self._attention([_CHUNK]):
            yield prompt_estimate(board, case.flops / sm_clocks)

    def _attention(self, cases: list[Case]) -> Iterator[tuple[Board, Case, float]]:
        problem = Problem(cases[0], self._device, self._arena)
        caches = Caches(problem, cases, "fp6")
        for board, partition in self._partitions.items():
            for case in cases:
                with forced_platform(board.name, partition.sm_count):
                    attend = caches.attend(case, PREALLOCATED)
                    if (error := problem.error(case, "fp6", attend(0))) > _TOLERANCE:
                        raise ArithmeticError(f"{case} on {board.name}'s tiles is {error:.2%} off")
                    sm_clocks = self._sm_clocks(board, attend)
                yield board, case, sm_clocks

    def _sm_clocks(self, board: Board, call: Call) -> float:
        partition = self._partitions[board]
        return partition.seconds(call) * self._hertz * partition.sm_count
