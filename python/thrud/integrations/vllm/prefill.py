"""Chooses, in each worker, the kernel for the long chunks of each layer."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.attention.backend import max_decode_query_len

from thrud.integrations.common.prefill import (
    FEWEST_ROWS,
    Choice,
    DenseKernel,
    LayerShape,
    choose,
    parse_mode,
    torch_kernels,
)
from thrud.integrations.vllm.flash_attention import flash_kernels, version_for
from thrud.integrations.vllm.settings import PREFILL, option


def choose_routes(config: VllmConfig, layers: Sequence[Any], device: torch.device) -> list[str]:
    """Gives each layer its route. Returns the banner's text: a line for each shape of layer."""
    by_shape = defaultdict(list)
    for layer in layers:
        by_shape[_shape_of(config, layer, device), layer.impl.batch_invariant].append(layer)
    lines = []
    for (shape, batch_invariant), alike in by_shape.items():
        if batch_invariant:
            choice = Choice(None, "Thrud's kernel, for batch invariance")
        else:
            choice = _choose(config, shape)
        for layer in alike:
            layer.impl.route = choice.route
        share = f" ({len(alike)} of {len(layers)} layers)" if len(by_shape) > 1 else ""
        lines.append(choice.reason + share)
    return lines


def warm_up(layers: Sequence[Any]) -> None:
    """A kernel that reads pages may compile anew for the size that vLLM has given them."""
    kinds = {(x.impl.route, x.kv_cache.shape[1:]): x for x in layers if x.impl.route}
    for (route, _), layer in kinds.items():
        if route.kernel.reads_pages:
            shape = route.shape
            table = torch.zeros(1, 1, dtype=torch.int32, device=shape.device)  # The null page.
            one_token = dataclasses.replace(route, min_rows=1, min_scores=0)
            plan = one_token.plan([1], [1], table, table[0] + 1, None)
            q = table.new_zeros(1, shape.q_heads, shape.head_dim, dtype=shape.dtype)
            out = q.new_empty(1, shape.q_heads, shape.value_dim)
            layer.impl.attend_by(one_token, plan, q, layer.kv_cache, out)


def _choose(config: VllmConfig, shape: LayerShape) -> Choice:
    return choose(
        shape,
        _kernels(config, shape),
        parse_mode(option(config, PREFILL)),
        max_length=config.model_config.max_model_len,
        max_rows=config.scheduler_config.max_num_batched_tokens,
        # The host knows the length of a request only once it has more rows than a decoding one.
        fewest_rows=max(FEWEST_ROWS, max_decode_query_len(config) + 1),
    )


def _kernels(config: VllmConfig, shape: LayerShape) -> list[DenseKernel]:
    if shape.device.type != "cuda":
        return torch_kernels(shape.device)
    default = version_for(torch.cuda.get_device_capability(shape.device))
    return flash_kernels(config.attention_config.flash_attn_version or default, shape.format)


def _shape_of(config: VllmConfig, layer: Any, device: torch.device) -> LayerShape:
    impl = layer.impl
    return LayerShape(
        format=impl.cache.format,
        dtype=layer.dtype,
        device=device,
        q_heads=impl.num_heads,
        kv_heads=impl.num_kv_heads,
        head_dim=impl.head_size,
        page_size=config.cache_config.block_size,
        scale=impl.scale,
        window=impl.window if (impl.window or 0) < config.model_config.max_model_len else None,
        softcap=impl.softcap,
        has_sinks=impl.sinks is not None,
        v_head_dim=layer.head_size_v,
        has_alibi=impl.alibi_slopes is not None,
    )
