"""The start-up banner."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from vllm.logger import init_logger

import thrud
from thrud.integrations.vllm.capacity import Comparison
from thrud.integrations.vllm.settings import switch

logger = init_logger("vllm.thrud")

_NAMES_SHOWN = 4


def log(worker: Any, rows: Callable[[], Iterable[tuple[str, str]]], *, rank: int = 0) -> None:
    """Logs from one worker alone, and never raises."""
    try:
        replica = worker.vllm_config.parallel_config.data_parallel_index
        if worker.rank == rank and replica == 0 and switch("THRUD_BANNER", default=True):
            lines = "".join(f"\n  {label:<12}{text}" for label, text in rows())
            logger.info("Thrud %s%s", thrud.__version__, lines)
    except Exception as error:
        logger.warning("Thrud could not show its banner: %r", error)


def attention_rows(
    worker: Any,
    served: Sequence[Any],
    fallen_back: Sequence[Any],
    calibration: str | None,
    plans: Comparison | None,
    routes: Sequence[str],
) -> Iterator[tuple[str, str]]:
    device = worker.device
    if config := os.environ.get("THRUD_CONFIG"):
        yield "config", config
    yield "device", torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    if served:
        formats = Counter(layer.impl.cache.format for layer in served)
        typical = (x for x in served if x.impl.cache.format == formats.most_common(1)[0][0])
        kernels = (thrud.kernel_name(device=device, **layer.impl.shape) for layer in typical)
        yield from (("kernel", name) for name in dict.fromkeys(kernels))
        yield from (("prefill", route) for route in routes)
        yield "format", ", ".join(f"{name} in {_layers(n)}" for name, n in formats.items())
        yield "cache", _capacity(worker, plans)
        if plans and worker.vllm_config.cache_config.enable_prefix_caching:
            yield "prefixes", f"hits land every {plans.own.hit_tokens:,} tokens"
    yield "calibration", (calibration or "none needed") + _value_gains(served)
    yield "fallback", _fallbacks(fallen_back)
    yield from (getattr(worker, "thrud_swaps", None) or {"weights": "nothing was swapped"}).items()


def _capacity(worker: Any, plans: Comparison | None) -> str:
    from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity

    tokens, _ = get_kv_cache_capacity(worker.vllm_config, worker.model_runner.kv_cache_config)
    if plans is None:
        return f"{tokens:,} tokens"
    fp8, bf16 = plans.gain(plans.fp8), plans.gain(plans.bf16)
    return f"{tokens:,} tokens; for their bytes, {fp8:.2f} times fp8's and {bf16:.2f} times bf16's"


def _value_gains(layers: Sequence[Any]) -> str:
    calibrations = filter(None, (layer.impl.cache.calibration for layer in layers))
    count = sum(calibration.value_gain is not None for calibration in calibrations)
    return f", with a value gain in {_layers(count)}" if count else ""


def _fallbacks(layers: Sequence[Any]) -> str:
    names = defaultdict(list)
    for layer in layers:
        names[layer.get_attn_backend().get_name()].append(layer.layer_name)
    return (
        "; ".join(
            f"{backend} in {_layers(len(group))} ({', '.join(group[:_NAMES_SHOWN])}"
            f"{', ...' if len(group) > _NAMES_SHOWN else ''})"
            for backend, group in names.items()
        )
        or "none"
    )


def _layers(count: int) -> str:
    return f"{count} layer" if count == 1 else f"{count} layers"
