"""Swaps the linear layers that Thrud can read, at the row counts where it is the faster."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.config import CompilationMode
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from thrud.integrations.vllm.weights import gates, winners
from thrud.integrations.vllm.weights.head import HeadMethod
from thrud.integrations.vllm.weights.layouts import UnreadableError
from thrud.integrations.vllm.weights.products import Product
from thrud.integrations.vllm.weights.race import Race
from thrud.integrations.vllm.weights.routing import Route, keep_inputs_unquantized

_CHECKED_ROWS = 4
_FINGERPRINT = "thrud_linear_winners"
_ALWAYS_FASTER = [(0.0, 1.0)] * len(winners.ROW_COUNTS)


def swap(models: Sequence[Any], config: Any, device: torch.device, *, timed: bool) -> str:
    """Returns the banner's line. Every rank must call it."""
    modules = list(dict.fromkeys(module for model in models for module in model.modules()))
    kept: Counter[str] = Counter()
    kinds = defaultdict(list)
    for product in _products(modules, config, device, kept):
        kinds[product.kind].append(product)
    race = Race(config, device)
    times = race.times(kinds) if timed else dict.fromkeys(kinds, _ALWAYS_FASTER)

    compilation = config.compilation_config
    by_range = (compilation.mode, compilation.backend) == (CompilationMode.VLLM_COMPILE, "inductor")
    routes: list[Route] = []
    for kind, products in kinds.items():
        if (measured := times[kind]) is None:
            kept["that could not be timed"] += len(products)
        elif winning := winners.winning_counts(measured):
            routes += [Route(product, winning, by_range=by_range) for product in products]
        else:
            kept["where it is faster"] += len(products)
    for route in routes:
        route.install()
    layers = [(len(kinds[x]), each) for x in kinds if (each := times[x]) is not None]
    ends = winners.range_ends(layers) if by_range else ()
    for model in models:
        if compiled := _compiled_parts(model):
            _tell_compiler([config, *(part.vllm_config for part in compiled)], routes, ends)
        else:
            keep_inputs_unquantized(model, routes)

    source = f"timed in {race.seconds:.1f} s" if race.seconds else "times remembered"
    notes = [f"{source} ({race.path})"] if timed and kinds else []
    if ends:
        notes.append(f"compiled apart for up to {' and '.join(map(str, ends))} tokens")
    if not by_range and compilation.mode != CompilationMode.NONE:
        notes.append("quantised layers stay with vLLM in code that is compiled without ranges")
    return _summary(routes, kept, any(hasattr(x, "moe_config") for x in modules), notes)


def _products(
    modules: Sequence[Any], config: Any, device: torch.device, kept: Counter[str]
) -> Iterator[Product]:
    """Those that Thrud reads as vLLM does. `kept` counts the other layers by their reason."""
    # Prefetch offloading writes a layer's weight just before it is used.
    constant = config.offload_config.prefetch.offload_group_size <= 0
    mlps = {x.gate_up_proj: x for x in modules if gates.is_gated(x, device)}
    for layer in modules:
        if not isinstance(layer, LinearBase | ParallelLMHead):
            continue
        if isinstance(layer.quant_method, HeadMethod):
            continue
        try:
            product = Product(layer, mlps.get(layer), constant=constant)
        except UnreadableError as reason:
            kept[str(reason)] += 1
            continue
        if product.weight.device.type != device.type:
            kept["offloaded to the host"] += 1
        elif product.agrees(_CHECKED_ROWS):
            yield product
        else:
            kept["whose result Thrud does not match"] += 1


def _compiled_parts(model: Any) -> list[Any]:
    return [x for x in model.modules() if getattr(x, "do_not_compile", True) is False]


def _tell_compiler(configs: Sequence[Any], routes: Sequence[Route], ends: Sequence[int]) -> None:
    """Adds the ranges, and puts the winners in the compile cache's key."""
    choices = sorted({(route.product.kind, *route.winning) for route in routes})
    fingerprint = hashlib.sha256(repr((choices, len(routes))).encode()).hexdigest()[:12]
    for config in configs:
        config.additional_config = config.additional_config | {_FINGERPRINT: fingerprint}
        known = config.compilation_config.compile_ranges_endpoints
        added = {end for end in ends if end < max(known)}
        config.compilation_config.compile_ranges_endpoints = sorted({*known, *added})


def _summary(
    routes: Sequence[Route], kept: Counter[str], has_experts: bool, notes: Sequence[str]
) -> str:
    parts = ["nothing was swapped"]
    if routes:
        formats = ", ".join(dict.fromkeys(route.product.format for route in routes))
        fewest, most = (f(max(route.winning) for route in routes) for f in (min, max))
        rows = f"{fewest} to {most}" if fewest < most else most
        total = len(routes) + kept.total()
        parts = [f"{len(routes)} of {total} layers swapped ({formats}), for up to {rows} rows"]
        if gated := sum(route.product.mlp is not None for route in routes):
            parts[0] += f", {gated} with their SiLU"
    others = [f"{count} {reason}" for reason, count in kept.items()] + ["the experts"] * has_experts
    if others:
        parts.append(f"vLLM keeps {', '.join(others)}")
    return "; ".join([*parts, *notes])
