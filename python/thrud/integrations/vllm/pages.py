"""The size that vLLM is told a packed page has.

vLLM gives every kind of layer (full attention, each window, a recurrent state) pages of one size.
Where one layer's bytes a token are not a whole multiple of another's, it pads the smaller page or
takes the least common multiple, which can cost the capacity and the prefix cache. fp8's bytes are
proportional to the head size, but a packed row has a scale too: 388 bytes at 256 against 2 x 196.
So in such a model Thrud reports sizes that are in the same ratios as fp8's, and leaves the spare
bytes at the end of each page.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.v1.kv_cache_interface import AttentionSpec, KVQuantMode

import thrud
from thrud.integrations.common.layers import PAGE_UNIT, Dims, head_bytes, proportional_bytes
from thrud.integrations.vllm.settings import PACKED_DTYPES, cache_format, packed_dtype

_FORMAT_BY_STORAGE = {getattr(torch, d.storage): d.format for d in PACKED_DTYPES.values()}
_ANY_SERVED_SIZE = 128


class Heads(NamedTuple):
    """The KV heads of a layer on one rank."""

    number: int
    dims: Dims
    format: str
    window: int | None = None

    @property
    def token_bytes(self) -> float:
        """Roughly, and for any head size, since a stock backend may serve this layer."""
        return self.number * sum(self.dims) * _bytes_a_channel(self.format)


def customize(spec: AttentionSpec) -> AttentionSpec:
    config = get_current_vllm_config_or_none()
    # vLLM sizes every layer's pages through the first layer's backend, packed or not.
    if spec.kv_quant_mode == KVQuantMode.CUSTOM:
        dims = spec.head_size, spec.head_size_v
        size = _reported_bytes(config, _FORMAT_BY_STORAGE[spec.dtype], dims)
        return replace(spec, state_content_bytes=size)
    if config is not None and packed_dtype(config) and spec.page_size_padded:
        return replace(spec, block_size=_dividing(config.cache_config.block_size, spec.block_size))
    return spec


def target_heads(config: VllmConfig) -> Heads:
    """Those of the model's widest layer."""
    return max(_target_layers(config), key=lambda heads: heads.token_bytes)


def drafter_heads(config: VllmConfig) -> Heads | None:
    return max(_drafter_layers(config), key=lambda heads: heads.token_bytes, default=None)


def filled_out_heads(config: VllmConfig) -> list[Heads]:
    """Packed heads that are stored with so many zeros that fp8's are no larger."""
    return sorted(
        (
            heads
            for heads in _built_heads(config)
            if thrud.is_packed(heads.format)
            and head_bytes(heads.format, *heads.dims) >= head_bytes("fp8", *heads.dims)
        ),
        key=lambda heads: heads.dims,
    )


def _target_layers(config: VllmConfig) -> list[Heads]:
    return _model_heads(config, config.model_config, config.cache_config.cache_dtype)


def _drafter_layers(config: VllmConfig) -> list[Heads]:
    speculation = config.speculative_config
    if speculation is None or speculation.draft_model_config is None:
        return []
    dtype = speculation.kv_cache_dtype or config.cache_config.cache_dtype
    return _model_heads(config, speculation.draft_model_config, dtype)


def _reported_bytes(config: VllmConfig | None, format: str, dims: Dims) -> int:
    needed = head_bytes(format, *dims)
    if config is None or not _evens_out_pages(config):
        return needed
    others = {heads.dims for heads in _all_heads(config)}
    # At a few head sizes, a packed head takes more than fp8's bytes.
    return max(needed, proportional_bytes(_sizing_format(config, format), dims, others))


def _sizing_format(config: VllmConfig, format: str) -> str:
    """The format whose bytes a page of `format` takes: its own, unless vLLM would pad it anyway."""
    target = target_heads(config)
    layers = _all_heads(config)
    if config.cache_config.kv_cache_dtype_skip_layers and any(heads.window for heads in layers):
        return format  # vLLM then fits the windows' pages to the packed ones.
    wider = (heads.format for heads in layers if heads.token_bytes > target.token_bytes)
    widest = max(format, target.format, *wider, key=_bytes_a_channel)
    return widest if thrud.is_packed(widest) else "fp8"


def _dividing(block_size: int, most: int) -> int:
    """Prefix hits land on multiples of both block sizes, so the smaller should divide the larger.

    That is worth up to half of its page.
    """
    sizes = range(most - most % PAGE_UNIT, (most - 1) // 2, -PAGE_UNIT)
    return next((size for size in sizes if block_size % size == 0), most)


def _evens_out_pages(config: VllmConfig) -> bool:
    if config.model_config.is_hybrid:
        return True
    windows = {heads.window for heads in _built_heads(config)}
    return len(windows) > 1 and not config.scheduler_config.disable_hybrid_kv_cache_manager


def _all_heads(config: VllmConfig) -> set[Heads]:
    """A pipeline stage builds only its own layers, but must agree with the others on sizes."""
    return {*_built_heads(config), *_target_layers(config), *_drafter_layers(config)}


def _built_heads(config: VllmConfig) -> set[Heads]:
    return {
        Heads(
            layer.num_kv_heads,
            (layer.head_size, getattr(layer, "head_size_v", layer.head_size)),
            _format(config, layer.kv_cache_dtype),
            getattr(layer, "sliding_window", None),
        )
        for layer in config.compilation_config.static_forward_context.values()
        if hasattr(layer, "kv_cache_dtype") and hasattr(layer, "num_kv_heads")
    }


def _model_heads(config: VllmConfig, model: Any, dtype: str) -> list[Heads]:
    """One for each layer if they differ, as Gemma 4's do."""
    whole, parallel, format = (
        model.model_arch_config,
        config.parallel_config,
        _format(config, dtype),
    )
    value_dim = None if model.use_mla else getattr(model.hf_text_config, "v_head_dim", None)
    if not getattr(whole, "per_layer_overrides", None):
        sizes = [(model.get_num_kv_heads(parallel), model.get_head_size())]
    else:
        layers = (whole[index] for index in range(whole.total_num_hidden_layers))
        sizes = [(model.get_num_kv_heads(parallel, layer), layer.head_size) for layer in layers]
    return [Heads(number, (size, value_dim or size), format) for number, size in sizes]


def _format(config: VllmConfig, dtype: str) -> str:
    """vLLM's other quantised dtypes count as fp8."""
    return cache_format(dtype, config.model_config.dtype) or "fp8"


def _bytes_a_channel(format: str) -> float:
    return head_bytes(format, _ANY_SERVED_SIZE) / (2 * _ANY_SERVED_SIZE)
