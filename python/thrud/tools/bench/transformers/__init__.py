"""Times compiled decoding in transformers, on Thrud's static cache and on SDPA's.

Compiling takes a minute, so each contestant has a process of its own, and they compile together.
They share one set of weights, and take turns to be timed.
"""

import statistics
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
import torch.multiprocessing

_ROUNDS = 3
_LARGEST_DIFFERENCE = 0.5  # Unrelated logits differ by 1.4.

_contestant: Any = None  # In a contestant's process.


@dataclass(frozen=True)
class Result:
    context: int
    cache: str  # "sdpa", or one of Thrud's formats.
    ms_a_token: float
    cache_bytes: int
    graphs_a_token: float
    logit_difference: float  # From SDPA's, in relative L2.


def run(
    shape: dict[str, int], contexts: Sequence[int], format: str, device: torch.device
) -> list[Result]:
    """`shape` has the settings of a Qwen3 model, which gets random weights."""
    cases = [(context, cache) for context in contexts for cache in ("sdpa", format)]
    spawn = torch.multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        workers = {case: stack.enter_context(ProcessPoolExecutor(1, spawn)) for case in cases}
        for worker in workers.values():
            worker.submit(_import_contestant)
        model = _import_contestant().random_model(shape, device)
        starts = {case: workers[case].submit(_start, model, *case) for case in cases}
        first_runs = {case: start.result() for case, start in starts.items()}

        differences = {}
        for context, cache in cases:
            ours, stock = first_runs[context, cache].logits, first_runs[context, "sdpa"].logits
            difference = differences[context, cache] = ((ours - stock).norm() / stock.norm()).item()
            if not difference < _LARGEST_DIFFERENCE:
                raise ValueError(f"at {context} tokens, {cache}'s logits are off by {difference}")
        seconds: dict[tuple[int, str], list[float]] = {case: [] for case in cases}
        for _ in range(_ROUNDS):
            for case, worker in workers.items():
                seconds[case] += worker.submit(_time_tokens).result()
    return [
        Result(
            *case,
            ms_a_token=1000 * statistics.median(seconds[case]),
            cache_bytes=first_runs[case].cache_bytes,
            graphs_a_token=first_runs[case].graphs_a_token,
            logit_difference=differences[case],
        )
        for case in cases
    ]


def _import_contestant() -> Any:
    """transformers takes seconds to import, which all the processes can spend at once."""
    from thrud.tools.bench.transformers import contestant

    return contestant.Contestant


def _start(model: Any, context: int, cache: str) -> Any:
    global _contestant
    _contestant = _import_contestant()(model, context, cache)
    return _contestant.first_run()


def _time_tokens() -> Any:
    return _contestant.time_tokens()
