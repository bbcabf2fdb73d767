"""Finds the fastest plan for one shape."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from thrud._linear_table import PLAIN_FORMATS, TILES, TORCH, Key, LinearPlan
from thrud.bench.linear.shapes import Shape
from thrud.bench.linear.workload import Bench, Workload

# Settings must beat the heuristic by more than the clock's noise.
_MARGIN = 1.005
_FINALISTS = 2
_KIB = 1024


class Finding(NamedTuple):
    key: Key
    plan: LinearPlan
    thrud_us: float
    torch_us: float


def candidates(shape: Shape, rows: int, multiprocessors: int) -> Iterator[tuple[int, ...]]:
    """Settings whose stages are neither too small to pay for their barriers nor too large."""
    value_bytes = 1 if shape.fp8 else 2
    most = min(multiprocessors, shape.n)
    for blocks in dict.fromkeys([most, min(most, -(-shape.n // 16))]):
        each = -(-shape.n // blocks)
        passes = {-(-each // limit) for limit in (32, 64, 128, 256)}
        for tile_rows in sorted({-(-each // count) for count in passes}):
            for depth in 128, 256, 512, 1024, 2048:
                stage = depth * (tile_rows * value_bytes + 2 * min(rows, 64))
                if depth < 2 * shape.k and 12 * _KIB <= stage <= (110 if rows > 16 else 54) * _KIB:
                    yield blocks, tile_rows, depth, 0


def _best_settings(bench: Bench, work: Workload, rows: int) -> LinearPlan:
    best = LinearPlan(TILES)
    if not bench.gpu:
        return best

    def time(plan: LinearPlan, constant: bool = True) -> float:
        return bench.clock.time(work.thrud_call(constant, plan, check=False), rough=True)

    multiprocessors = torch.cuda.get_device_properties(bench.device).multi_processor_count
    plans = [LinearPlan(TILES, each) for each in candidates(work.shape, rows, multiprocessors)]
    marked = {plan: time(plan) for plan in [best, *plans]}

    # One entry serves weights that are marked constant and those that are not.
    def score(plan: LinearPlan) -> float:
        return (marked[plan] + time(plan, constant=False)) / (_MARGIN if plan == best else 1)

    return min([best, *sorted(plans, key=marked.__getitem__)[:_FINALISTS]], key=score)


def search(bench: Bench, shape: Shape, counts: Sequence[int]) -> Iterator[Finding]:
    """One finding for each count of rows, and one with a residual wherever that matters."""
    work = Workload(bench, shape)
    format = "fp8" if shape.fp8 else PLAIN_FORMATS[bench.dtype]

    def judge(plan: LinearPlan, rows: int, residual: bool) -> Finding:
        # Unmarked weights are the slower case, so a kernel that wins here wins for every caller.
        work.set_rows(rows, residual)
        ours = bench.clock.time(work.thrud_call(False, plan), rough=shape.fp8)
        theirs = bench.clock.time(work.torch_call(), rough=shape.fp8)
        chosen = plan if ours < theirs or shape.fp8 else LinearPlan(TORCH)
        return Finding(Key(format, shape.n, shape.k, residual, rows), chosen, ours, theirs)

    for rows in counts:
        work.set_rows(rows)
        plan = _best_settings(bench, work, rows)
        bare = judge(plan, rows, residual=False)
        yield bare
        # Thrud adds a residual for nothing, and PyTorch does not.
        if not bare.plan.wins and (added := judge(plan, rows, residual=True)).plan.wins:
            yield added
