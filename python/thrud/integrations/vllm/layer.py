"""One attention layer at run time."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import thrud
from thrud.integrations.common.recorder import Recorder


@dataclass
class Step:
    """A batch's metadata. The tensors are vLLM's own, which it refills before a graph replays."""

    page_table: Tensor
    seq_lens: Tensor
    q_starts: Tensor
    max_q_len: int
    causal: bool | Tensor
    slot_mapping: Tensor  # For KV connectors, which look for it by this name.


class LayerCache:
    """Thrud's view of the memory that vLLM gave a layer. Layers that share a cache share this."""

    def __init__(self, layer: Any, format: str) -> None:
        self.layer = layer
        self.format = format
        self.calibration: thrud.Calibration | None = None
        self.recorder: Recorder | None = None  # While set, it stands in for the cache.
        self._view: thrud.PagedCache | None = None
        self._address = 0

    def view(self, memory: Tensor) -> thrud.PagedCache:
        """`memory` is [pages, heads, tokens, content].

        vLLM trims its tensors after it has captured graphs, and those hold the address of the
        view's calibration. So the view lasts for as long as the memory stays in place.
        """
        if self._view is None or memory.data_ptr() != self._address:
            self._view, self._address = self._make_view(memory), memory.data_ptr()
        return self._view

    def release(self) -> None:
        """Lets go of memory that vLLM means to free."""
        self._view = None

    def _make_view(self, memory: Tensor) -> thrud.PagedCache:
        if thrud.is_packed(self.format):
            return thrud.PagedCache.from_buffer(
                memory,
                page_size=memory.shape[2],
                kv_heads=memory.shape[1],
                head_dim=self.layer.head_size,
                format=self.format,
                calibration=self.calibration,
            )
        scales = {}
        if self.format == "fp8":
            memory = memory.view(torch.float8_e4m3fn)
            scales = {"k_scale": self.layer._k_scale.data, "v_scale": self.layer._v_scale.data}
        k, v = memory.transpose(1, 2).chunk(2, dim=-1)
        return thrud.PagedCache.wrap(k, v, **scales)


class ThrudImpl(AttentionImpl[Step]):  # type: ignore[misc]
    # The worker's hooks provide these once the model is loaded.
    cache: LayerCache
    workspace: Tensor

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> None:
        if reason := unsupported_option(alibi_slopes=alibi_slopes, **options):
            raise thrud.UnsupportedError(f"Thrud cannot serve {reason}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.softcap = logits_soft_cap
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._model_sinks = sinks
        self._sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self._sinks is not None and self._model_sinks is not None:
            self._sinks.copy_(self._model_sinks.data)  # In place: graphs outlive a weight reload.

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if len(key) != len(slot_mapping):  # Either may be the padded one.
            tokens = min(len(key), len(slot_mapping))
            key, value, slot_mapping = key[:tokens], value[:tokens], slot_mapping[:tokens]
        (self.cache.recorder or self.cache.view(kv_cache)).append(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Step | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        step = attn_metadata
        if step is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        if self.cache.recorder is None:
            context = self.cache.view(kv_cache), step.page_table, step.seq_lens
        else:
            context = self.cache.recorder.context_for(query, step.q_starts, step.page_table)
        thrud.attention(
            query,
            *context,
            q_starts=step.q_starts,
            max_q_len=step.max_q_len,
            scale=self.scale,
            causal=step.causal,
            window=self.window,
            softcap=self.softcap,
            sinks=self._sinks,
            batch_invariant=self.batch_invariant,
            out=output,
            workspace=None if self.cache.recorder else self.workspace,
        )
        return output


def unsupported_option(
    *, alibi_slopes: object = None, chunk_lookback: int = -1, **others: object
) -> str | None:
    """Names a layer's option that Thrud would otherwise ignore."""
    if alibi_slopes is not None:
        return "ALiBi"
    if chunk_lookback >= 0:
        return "chunked attention with look-back"
    unknown = [name for name, value in others.items() if value is not None]
    return f"the attention option {unknown[0]}" if unknown else None
