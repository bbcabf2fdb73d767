"""Scales the work of one SM in one clock, measured on an H100, to another GPU.

docs/platforms.md says what that assumes.
"""

from dataclasses import dataclass
from typing import NamedTuple

# An SM's peak with mma.sync, in flops a clock, for fp16 products with float32 sums.
H100_TENSOR_RATE = 2731


class Board(NamedTuple):
    name: str
    platform: str  # Whose tiles it uses.
    code: str  # The nearest code to its own that an H100 runs, by how it copies tiles.
    sm_count: int
    hertz: float  # In its highest power mode.
    bus_bytes_per_second: float
    tensor_rate: int


BOARDS = (
    Board("orin", "orin", "sm_80", 16, 1.3e9, 205e9, 2048),
    Board("thor", "thor", "sm_90", 20, 1.57e9, 273e9, 2048),
    Board("spark", "spark", "sm_120", 48, 2.4e9, 273e9, 1024),
    Board("a100", "a100", "sm_80", 108, 1.41e9, 2039e9, 2048),
    Board("rtx4090", "ada", "sm_80", 128, 2.52e9, 1008e9, 512),
    Board("rtx5090", "rtx50", "sm_120", 170, 2.41e9, 1792e9, 512),
    Board("b200", "b200", "sm_90", 148, 1.965e9, 8000e9, 2048),
)


class Sample(NamedTuple):
    """One call on the H100."""

    sm_clocks: float  # Its clocks, times the SMs that it had.
    flops: int  # Of its tensor cores.

    def seconds_on(self, board: Board) -> float:
        """Slower tensor cores add all their extra time, as if none hid behind other work."""
        extra = self.flops * (1 / board.tensor_rate - 1 / H100_TENSOR_RATE)
        return (self.sm_clocks + extra) / (board.sm_count * board.hertz)


@dataclass(frozen=True)
class Estimate:
    board: str
    case: str
    unit: str  # Of work: "bytes" or "flops".
    per_sm_clock: float  # The work measured here.
    over_bus: float | None = None  # What the board's SMs could take, over what its bus can bring.
    seconds: float | None = None  # For a whole prompt's attention.


def bus_estimate(board: Board, case: str, sample: Sample, bytes_read: int) -> Estimate:
    over_bus = bytes_read / sample.seconds_on(board) / board.bus_bytes_per_second
    return Estimate(board.name, case, "bytes", bytes_read / sample.sm_clocks, over_bus)


def prompt_estimate(board: Board, case: str, sample: Sample, prompt_flops: int) -> Estimate:
    seconds = sample.seconds_on(board) * prompt_flops / sample.flops
    return Estimate(board.name, case, "flops", sample.flops / sample.sm_clocks, seconds=seconds)


def boards_that_run(kernel_name: str) -> list[Board]:
    boards = [board for board in BOARDS if f"{board.code} mma.sync" in kernel_name]
    if not boards:
        raise ValueError(
            f"no board runs this build's kernel ({kernel_name}): build with THRUD_CUDA_ARCHS=80@90 "
            "for Orin, A100 and RTX 4090, 90@90 for Thor and B200, or 120@90 for Spark and RTX 5090"
        )
    return boards
