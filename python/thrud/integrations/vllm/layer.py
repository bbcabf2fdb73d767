"""One attention layer at run time."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

import thrud
from thrud.integrations.common.prefill import Plan, Route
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
    host_q_starts: Tensor
    host_seq_lens: Tensor | None  # Exact for prompts, and otherwise a bound.
    spans: Tensor | None = None  # Thrud's own.
    _plans: dict[Route, Plan | None] = field(default_factory=dict)

    def plan(self, route: Route) -> Plan | None:
        """Made by the first layer to ask. None leaves the step to Thrud's kernel."""
        # A graph must serve other lengths than these.
        capturing = self.seq_lens.is_cuda and torch.cuda.is_current_stream_capturing()
        if capturing or self.causal is not True or self.host_seq_lens is None:
            return None
        if route not in self._plans:
            requests = len(self.seq_lens)
            rows = self.host_q_starts[: requests + 1].diff().tolist()
            lengths = self.host_seq_lens[:requests].tolist()
            tensors = self.page_table, self.seq_lens, self.q_starts
            self._plans[route] = route.plan(rows, lengths, *tensors)
        return self._plans[route]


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
                v_head_dim=self.layer.head_size_v,
                format=self.format,
                calibration=self.calibration,
            )
        scales = {}
        if self.format == "fp8":
            memory = memory.view(torch.float8_e4m3fn)
            scales = {"k_scale": self.layer._k_scale.data, "v_scale": self.layer._v_scale.data}
        return thrud.PagedCache.wrap(*self.keys_and_values(memory), **scales)

    def keys_and_values(self, memory: Tensor) -> tuple[Tensor, ...]:
        """A standard cache's two sides, each [pages, tokens, heads, channels]."""
        return memory.transpose(1, 2).tensor_split([self.layer.head_size], dim=-1)


class ThrudImpl(AttentionImpl[Step]):  # type: ignore[misc]
    # The worker's hooks provide these once the model is loaded.
    cache: LayerCache
    workspace: Tensor
    alibi_slopes: Tensor | None = None
    takes_spans = True
    route: Route | None = None  # For long chunks, if a dense kernel is faster.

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
        if reason := unsupported_option(**options):
            raise thrud.UnsupportedError(f"Thrud cannot serve {reason}")
        self.num_heads = num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.num_kv_heads = num_kv_heads or num_heads
        self.kv_cache_dtype = kv_cache_dtype
        self.window = sliding_window
        self.softcap = logits_soft_cap
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self._model_slopes = alibi_slopes
        self._model_sinks = sinks
        self.sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)

    @property
    def shape(self) -> dict[str, Any]:
        """As `thrud.kernel_name` and `thrud.workspace_size` take it."""
        heads = {"q_heads": self.num_heads, "kv_heads": self.num_kv_heads}
        options = {"format": self.cache.format, "batch_invariant": self.batch_invariant}
        dims = {"head_dim": self.head_size, "v_head_dim": self.cache.layer.head_size_v}
        return {**heads, **dims, **options}

    def place_slopes(self, device: torch.device) -> None:
        """Not while the model is built, since sleep mode discards what is allocated then."""
        if self._model_slopes is not None:
            self.alibi_slopes = torch.tensor(self._model_slopes, dtype=torch.float32, device=device)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        if self.sinks is not None and self._model_sinks is not None:
            self.sinks.copy_(self._model_sinks.data)  # In place: graphs outlive a weight reload.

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
        step, route = attn_metadata, self.route
        if step is None:  # vLLM is measuring memory, and has no cache yet.
            if route:  # It counts the peak, so it then leaves room for the route's.
                query.new_empty(route.most_bytes, dtype=torch.uint8)
            return output.zero_()
        spans = step.spans if self.takes_spans else None
        if self.cache.recorder is None:
            route = route if spans is None else None  # The dense kernels have no spans.
            if route and step.max_q_len >= route.min_rows and (plan := step.plan(route)):
                self.attend_by(route, plan, query, kv_cache, output)
                return output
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
            sinks=self.sinks,
            spans=spans,
            spans_in_window=spans is not None and layer.mm_prefix_clamp_sliding_window,
            alibi_slopes=self.alibi_slopes,
            batch_invariant=self.batch_invariant,
            out=output,
            workspace=None if self.cache.recorder else self.workspace,
        )
        return output

    def attend_by(self, route: Route, plan: Plan, q: Tensor, memory: Tensor, out: Tensor) -> None:
        cache = self.cache.view(memory)
        pages = self.cache.keys_and_values(memory) if route.kernel.reads_pages else None
        route.attend(plan, q, cache, out, sinks=self.sinks, workspace=self.workspace, pages=pages)


def unsupported_option(
    *, use_alibi_sqrt: bool | None = None, chunk_lookback: int = -1, **others: object
) -> str | None:
    """Names a layer's option that Thrud would otherwise ignore."""
    if use_alibi_sqrt:
        return "ALiBi that grows with the square root of the distance"
    if chunk_lookback >= 0:
        return "chunked attention with look-back"
    unknown = [name for name, value in others.items() if value is not None]
    return f"the attention option {unknown[0]}" if unknown else None
