"""What a packed cache gains, as vLLM's own planner counts it.

Bytes a token overstate the gain where requests also hold windows or recurrent states, or pages are
padded. So the planner is run again on copies of the layers, with another cache dtype.
"""

import contextlib
import copy
import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.platforms import current_platform
from vllm.utils.torch_utils import kv_cache_dtype_str_to_dtype
from vllm.v1.core import kv_cache_utils

from thrud.integrations.vllm import pages

_MOST_COARSENING = 4  # Beyond the twofold that int4's longer blocks cause in a hybrid.


class Plan(NamedTuple):
    request_bytes: int  # What one request of the greatest length holds.
    hit_tokens: int  # Prefix hits land on multiples of this.


class Comparison(NamedTuple):
    own: Plan
    fp8: Plan
    bf16: Plan

    def gain(self, other: Plan) -> float:
        return other.request_bytes / self.own.request_bytes


def compare(config: VllmConfig, unsized: CacheConfig) -> Comparison | None:
    """`unsized` is the cache's settings from before vLLM chose a block size.

    None before vLLM 0.35, whose planner cannot be run apart from an engine.
    """
    from vllm.v1.worker.gpu import attn_utils

    if not hasattr(attn_utils, "get_kv_cache_layer_configs"):
        return None
    with _unlogged():
        others = (_plan(_with_dtype(config, unsized, dtype)) for dtype in ("fp8", "auto"))
        return Comparison(_plan(_with_dtype(config, unsized, None)), *others)


def shortfalls(config: VllmConfig, plans: Comparison) -> Iterator[str]:
    """Why a packed cache does no better than fp8, and what to do."""
    if (gain := plans.gain(plans.fp8)) <= 1:
        yield f"The packed cache holds {gain:.2f} times the tokens of plain fp8. {_cause(config)}"
    hits = plans.own.hit_tokens, plans.fp8.hit_tokens
    if config.cache_config.enable_prefix_caching and hits[0] > _MOST_COARSENING * hits[1]:
        yield (
            f"Prefix hits land only every {hits[0]:,} tokens, against {hits[1]:,} with fp8, since "
            "the layers have unlike block sizes. Use a --block-size that 64 divides, and one "
            "backend and cache dtype for the model and its drafter."
        )


def _cause(config: VllmConfig) -> str:
    target, drafter = pages.target_heads(config), pages.drafter_heads(config)
    if drafter is not None and drafter.format != target.format:
        return (
            f"The model's cache is {target.format} and its drafter's {drafter.format}, and vLLM "
            'sizes pages for the wider. Drop "kv_cache_dtype" from --speculative-config.'
        )
    if config.cache_config.kv_cache_dtype_skip_layers:
        return "Its unquantised layers take the gain. Drop --kv-cache-dtype-skip-layers."
    for heads in pages.filled_out_heads(config):
        size = "/".join(map(str, dict.fromkeys(heads.dims)))
        return (
            f"{heads.format} stores head size {size} at a greater width. "
            "Use --kv-cache-dtype fp8, or a narrower packed dtype."
        )
    return (
        f"A request of {config.model_config.max_model_len:,} tokens is mostly recurrent state, "
        "which no cache dtype shrinks. The gain grows with --max-model-len."
    )


def _with_dtype(config: VllmConfig, unsized: CacheConfig, dtype: str | None) -> VllmConfig:
    """A copy that the planner may change. A `dtype` replaces that of the model and its drafter."""
    other = copy.copy(config)
    other.cache_config = cache = copy.copy(unsized)
    cache.kv_cache_layout = config.cache_config.kv_cache_layout
    if dtype is None:
        return other
    cache.cache_dtype = dtype
    if config.speculative_config is not None:
        other.speculative_config = copy.copy(config.speculative_config)
        other.speculative_config.kv_cache_dtype = None

    def retyped(layer: Any) -> Any:
        old = getattr(layer, "kv_cache_dtype", None)
        if old is None or (old == "auto" and cache.kv_cache_dtype_skip_layers):
            return layer
        layer = copy.copy(layer)
        layer.kv_cache_dtype = dtype
        layer.kv_cache_torch_dtype = kv_cache_dtype_str_to_dtype(dtype, config.model_config)
        return layer

    other.compilation_config = copy.copy(config.compilation_config)
    layers = config.compilation_config.static_forward_context
    other.compilation_config.static_forward_context = {n: retyped(x) for n, x in layers.items()}
    return other


def _plan(config: VllmConfig) -> Plan:
    from vllm.v1.core import kv_cache_planning as planning
    from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

    current_platform.update_block_size_for_backend(config)
    with set_current_vllm_config(config):
        groups = planning.get_global_kv_cache_groups(config, [get_kv_cache_layer_configs(config)])
    one_block = planning.get_kv_cache_config_from_groups(config, groups, num_blocks=1)
    blocks = sum(group.max_allocated_blocks_per_request(config) for group in groups)
    sizes = kv_cache_utils.resolve_kv_cache_block_sizes(one_block, config)
    hit_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(one_block, config, *sizes)
    return Plan(blocks * one_block.kv_cache_tensors[0].size, hit_tokens)


@contextlib.contextmanager
def _unlogged() -> Iterator[None]:
    """The planner would announce block sizes that the engine does not use."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
