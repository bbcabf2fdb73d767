"""Finds the fastest plan for one shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from thrud._core.linear_table import PLAIN_FORMATS, TILES, TORCH, Key, LinearPlan
from thrud.tools.common.linear_shapes import Shape
from thrud.tools.common.linear_workload import Bench, Workload

# Settings must beat the heuristic by more than the clock's noise.
_MARGIN = 1.005
_FINALISTS = 3
_KIB = 1024
_TILE_ROWS = 256


class Finding(NamedTuple):
    key: Key
    plan: LinearPlan
    thrud_us: float
    torch_us: float


def candidates(shape: Shape, rows: int, gpu: torch.device) -> Iterator[tuple[int, ...]]:
    """Settings whose stages are neither too small to pay for their barriers nor too large."""
    properties = torch.cuda.get_device_properties(gpu)
    most = min(properties.multi_processor_count, shape.n)
    half = properties.shared_memory_per_multiprocessor // 2 - 2 * _KIB
    fewer = [count for count in (shape.n // 16, shape.n // 32, shape.n // 64) if 0 < count < most]
    for blocks in [0, *fewer] if rows > 16 or shape.k <= 2048 else [0]:
        each = -(-shape.n // (blocks or most))
        for depth in 128, 256, 512, 1024, 2048:
            stage = int(depth * (min(each, _TILE_ROWS) * shape.value_bytes + 2 * min(rows, 64)))
            steps = -(-shape.k // depth) * -(-each // _TILE_ROWS)
            if depth >= 2 * max(shape.k, 128) or stage > half:
                continue
            if stage >= 12 * _KIB or steps == 1:
                yield blocks, 0, depth, 0
                # A short kernel may gain by leaving room for the next one's blocks.
                if 2 * stage <= half < steps * stage <= 3 * half:
                    yield blocks, 0, depth, half // stage


def _best_settings(bench: Bench, work: Workload, rows: int) -> LinearPlan:
    best = LinearPlan(TILES)
    if not bench.gpu:
        return best

    def time(plan: LinearPlan, constant: bool = True) -> float:
        return bench.clock.time(work.thrud_call(constant, plan, check=False), rough=True)

    plans = [LinearPlan(TILES, each) for each in candidates(work.shape, rows, bench.device)]
    marked = {plan: time(plan) for plan in [best, *plans]}

    # One entry serves weights that are marked constant and those that are not.
    def score(plan: LinearPlan) -> float:
        return (marked[plan] + time(plan) + time(plan, constant=False)) / (
            _MARGIN if plan == best else 1
        )

    return min([best, *sorted(plans, key=marked.__getitem__)[:_FINALISTS]], key=score)


def search(bench: Bench, shape: Shape, counts: Sequence[int]) -> Iterator[Finding]:
    """One finding for each count of rows, and one with a residual wherever that matters."""
    work = Workload(bench, shape)
    format, quantized = shape.format or PLAIN_FORMATS[bench.dtype], bool(shape.format)

    def judge(plan: LinearPlan, rows: int, residual: bool) -> Finding:
        work.set_rows(rows, residual)
        ours = bench.clock.time(work.thrud_call(False, plan), rough=quantized)
        theirs = bench.clock.time(work.torch_call(), rough=quantized)
        if ours >= theirs and bench.gpu and not quantized:
            plan = plan._replace(needs_constant=True)
            ours = bench.clock.time(work.thrud_call(True, plan))
        chosen = plan if ours < theirs or quantized else LinearPlan(TORCH)
        return Finding(Key(format, shape.n, shape.k, residual, rows), chosen, ours, theirs)

    for rows in counts:
        work.set_rows(rows)
        plan = _best_settings(bench, work, rows)
        bare = judge(plan, rows, residual=False)
        yield bare
        # Thrud adds a residual for nothing, and PyTorch does not.
        if not bare.plan.wins and (added := judge(plan, rows, residual=True)).plan.wins:
            yield added
