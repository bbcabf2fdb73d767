"""Runs in an engine's own process: starts vLLM, and times its steps."""

import contextlib
import itertools
import json
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import vllm
from vllm.model_executor.model_loader import dummy_loader
from vllm.sampling_params import RequestOutputKind

from thrud.tools.bench.engine.plan import REPLY_TOKENS, Case, Plan
from thrud.tools.bench.engine.results import Kernel, Start, Timing
from thrud.tools.common.machine import describe_machine

_UNTIMED_STEPS, _PROFILED_STEPS = 4, 8
_WARM_UP_TOKENS = 9 * 1024  # More than vLLM prefills in one step.
_TRAINED_DEVIATION = 0.02
_SEEDS = itertools.count()


def measure(plan: Plan, name: str, folder: Path) -> Iterator[Start | Timing | Kernel]:
    if plan.profile and not torch.cuda.is_available():
        raise ValueError("--profile lists a GPU's kernels, and there is no GPU")
    (folder / "config.json").write_text(json.dumps(plan.config()))
    _draw_weights_as_if_trained()
    started = time.perf_counter()
    llm = vllm.LLM(str(folder), **plan.arguments(name))
    seconds, engine = time.perf_counter() - started, llm.llm_engine
    (swaps, *_) = llm.collective_rpc(lambda worker: getattr(worker, "thrud_swaps", {}))
    machine = describe_machine(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    yield Start(name, seconds, engine.vllm_config.cache_config.kv_cache_size_tokens, swaps, machine)

    longest = max(case.context for case in plan.cases)
    with _serving(engine, Case(2, min(longest, _WARM_UP_TOKENS))):
        pass
    for case in plan.cases:
        with _serving(engine, case) as prefill_seconds:
            steps = [_step(engine, case) for _ in range(_UNTIMED_STEPS + plan.steps)]
        milliseconds = 1000 * statistics.median(steps[_UNTIMED_STEPS:])
        yield Timing(name, str(case), milliseconds, prefill_seconds)
    if plan.profile:  # Last, since the profiler slows every later launch.
        with _serving(engine, plan.cases[0]):
            yield from _profile(engine, name, plan.cases[0])


def _draw_weights_as_if_trained() -> None:
    """With vLLM's tiny dummy weights an fp8 cache holds only zeros, which a GPU reads faster."""
    draw_tiny = dummy_loader.initialize_single_dummy_weight

    def draw(tensor: torch.Tensor, name: str = "", **options: Any) -> None:
        has_own_value = hasattr(tensor, "dummy_weight_value")
        if has_own_value or (name, tensor.dtype) != ("weight", torch.bfloat16):
            draw_tiny(tensor, name=name, **options)
        else:
            is_norm = tensor.dim() == 1
            tensor.data.normal_(*((1, 0) if is_norm else (0, _TRAINED_DEVIATION)))

    dummy_loader.initialize_single_dummy_weight = draw


@contextlib.contextmanager
def _serving(engine: Any, case: Case) -> Iterator[float]:
    """Prefills prompts that share no prefix, and gives the seconds until all have a first token."""
    seed = next(_SEEDS)
    generator, tokens = random.Random(seed), range(engine.model_config.get_vocab_size())
    prompts = {
        f"{seed}/{index}": generator.choices(tokens, k=case.context)
        for index in range(case.requests)
    }
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=REPLY_TOKENS, ignore_eos=True, output_kind=RequestOutputKind.DELTA
    )
    started, answered = time.perf_counter(), set[str]()
    for request, prompt in prompts.items():
        engine.add_request(request, {"prompt_token_ids": prompt}, sampling)
    while len(answered) < len(prompts):
        answered.update(output.request_id for output in engine.step())
    yield time.perf_counter() - started
    engine.abort_request(list(prompts))
    for _ in range(engine.vllm_config.max_concurrent_batches + 1):  # vLLM schedules ahead.
        engine.step()
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _step(engine: Any, case: Case) -> float:
    started = time.perf_counter()
    if (served := len(engine.step())) != case.requests:
        raise MemoryError(f"a step of {case} served {served} requests, so the cache is too small")
    return time.perf_counter() - started


def _profile(engine: Any, name: str, case: Case) -> Iterator[Kernel]:
    """Kernels overlap, so each is charged the time from the end of all earlier ones to its own."""
    for _ in range(_UNTIMED_STEPS):
        _step(engine, case)
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(_PROFILED_STEPS):
            _step(engine, case)
        torch.cuda.synchronize()
    launches = [x for x in profiler.events() if x.device_type.name == "CUDA"]
    launches.sort(key=lambda launch: launch.time_range.start)
    charges, busy_until = defaultdict(list), launches[0].time_range.start
    for launch in launches:
        charges[launch.name].append(max(launch.time_range.end - busy_until, 0))
        busy_until = max(busy_until, launch.time_range.end)
    for kernel, times in sorted(charges.items(), key=lambda item: -sum(item[1])):
        yield Kernel(name, kernel, len(times) / _PROFILED_STEPS, sum(times) / _PROFILED_STEPS)
