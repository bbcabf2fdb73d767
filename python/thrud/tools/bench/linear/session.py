"""Runs the cases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import thrud
from thrud.tools.common.linear_shapes import (
    FORMATS,
    KDA_FIRST,
    KDA_SECOND,
    KDA_SPLIT,
    Shape,
    parse_shapes,
)
from thrud.tools.common.linear_workload import Bench, Workload, check_product, check_rows, read_call

KDA = "kda"

_GPU_CASES = ("kimi-k3", "qwen3-8b", KDA, "head", *(f"qwen3.5-27b:{x}" for x in FORMATS))
_CPU_CASES = ("smollm2", "4096x4096", "4096x12288", *(f"32768x4096:{x}" for x in FORMATS))
_ROWS = (1, 2, 4, 8, 16)
_QUANTIZED_ROWS = (*_ROWS, 32, 64)


@dataclass(frozen=True)
class Measurement:
    """Times are microseconds a call."""

    case: str
    rows: int
    weight_bytes: int
    kernel: str
    thrud_us: float  # With constant=True.
    unmarked_us: float  # Without.
    torch_us: float
    read_us: float


def run(bench: Bench, cases: Sequence[str] = (), rows: Sequence[int] = ()) -> Iterator[Measurement]:
    """`cases` are shapes, names of lists of shapes, or "kda". Bad ones are refused at once."""
    cases = cases or (_GPU_CASES if bench.gpu else _CPU_CASES)
    shapes = parse_shapes(case for case in cases if case != KDA)
    check_rows(rows)

    def measurements() -> Iterator[Measurement]:
        for shape in shapes:
            yield from _measure(bench, shape, rows or (_QUANTIZED_ROWS if shape.format else _ROWS))
        if KDA in cases:
            yield from _measure_kda(bench, rows or _ROWS)

    return measurements()


def _kernel(bench: Bench, shape: Shape, rows: int) -> str:
    plan = thrud.linear_plan(
        shape.n, shape.k, rows=rows, device=bench.device, dtype=bench.dtype, constant=True
    )
    return "thrud" if shape.format or plan.wins else "torch"


def _measure(bench: Bench, shape: Shape, counts: Sequence[int]) -> Iterator[Measurement]:
    work, time = Workload(bench, shape), bench.clock.time
    read_us = time(work.read_call())
    size = work.weight_bytes
    for rows in counts:
        work.set_rows(rows)
        marked = time(work.thrud_call(constant=True))
        unmarked = time(work.thrud_call(constant=False)) if bench.gpu else marked
        times = marked, unmarked, time(work.torch_call()), read_us
        yield Measurement(str(shape), rows, size, _kernel(bench, shape, rows), *times)


def _measure_kda(bench: Bench, counts: Sequence[int]) -> Iterator[Measurement]:
    # Each pair of weights is one buffer, so that the plain read of both is one launch.
    sizes = [shape.n * shape.k for shape in (KDA_FIRST, KDA_SECOND)]
    buffers = bench.copies(Shape(sum(sizes) // KDA_SECOND.k, KDA_SECOND.k))
    pairs = [
        (first.view(KDA_FIRST[:2]), second.view(KDA_SECOND[:2]))
        for first, second in (buffer.view(-1).split(sizes) for buffer in buffers)
    ]
    fed = slice(KDA_SPLIT, KDA_SPLIT + KDA_SECOND.k)
    time = bench.clock.time
    read_us = time(read_call(buffers))

    def measure(x: Tensor) -> Measurement:
        def overlapped(index: int, constant: bool = True) -> tuple[Tensor, Tensor]:
            weights = pairs[index % len(pairs)]
            return thrud.linear_overlapped(x, *weights, split=KDA_SPLIT, constant=constant)

        def in_torch(index: int) -> Tensor:
            first, second = pairs[index % len(pairs)]
            return torch.mm(torch.mm(x, first.T)[:, fed], second.T)

        y, z = overlapped(0)
        check_product("Thrud's first KDA projection", y, x, pairs[0][0])
        check_product("Thrud's second KDA projection", z, y[:, fed], pairs[0][1])
        times = time(overlapped), time(lambda index: overlapped(index, False)), time(in_torch)
        kernel = _kernel(bench, KDA_FIRST, len(x))
        return Measurement(KDA, len(x), buffers[0].nbytes, kernel, *times, read_us)

    for rows in counts:
        yield measure(bench.normal(rows, KDA_FIRST.k))
