"""Turns vLLM's ranges of image tokens, which see each other both ways, into a step's `spans`."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import CommonAttentionMetadata

_MOST_SPANS = 1024  # Of one request in one step, as `thrud.attention` allows.


def takes_spans(config: VllmConfig, layer: Any) -> bool:
    """In Gemma 4, only the layers that have a window look ahead in an image."""
    both_ways = getattr(config.model_config.hf_text_config, "use_bidirectional_attention", None)
    return both_ways != "vision" or layer.sliding_window is not None


class Spans:
    """One metadata builder's spans, each a tensor [requests, most spans, 2].

    A step that runs through Python gets spans only if it needs them, so text keeps the faster
    kernels. A graph that can replay a prompt always reads them, from a buffer that never moves.
    """

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        self._config = config
        self._device = device

    def of_step(self, batch: CommonAttentionMetadata) -> Tensor | None:
        """None if no row looks ahead. It also refills what this step's graph would read."""
        spans = None
        if table := _table(batch):
            spans = async_tensor_h2d(table, device=self._device, dtype=torch.int32)
        if (fixed := self.of_graph(batch)) is not None:
            fixed.zero_()
            if spans is not None:
                fixed[:, : spans.shape[1]] = spans
        return spans

    def of_graph(self, batch: CommonAttentionMetadata) -> Tensor | None:
        """The same memory for every batch of one size. None if its graph can meet no image."""
        # By default only decoding is captured whole, and vLLM runs other steps' attention eagerly.
        replays_prompts = (
            self._config.compilation_config.cudagraph_mode.mixed_mode() == CUDAGraphMode.FULL
        )
        if not replays_prompts or batch.mm_req_doc_ranges is None or batch.num_actual_tokens < 2:
            return None
        # A span that counts has two of the step's rows or more.
        shape = batch.num_reqs, min(batch.num_actual_tokens // 2, _MOST_SPANS), 2
        return self._buffer[: math.prod(shape)].view(shape)

    @functools.cached_property
    def _buffer(self) -> Tensor:
        size = self._config.scheduler_config.max_num_seqs * _MOST_SPANS * 2
        return torch.zeros(size, dtype=torch.int32, device=self._device)


def _table(batch: CommonAttentionMetadata) -> list[list[tuple[int, int]]] | None:
    ranges = batch.mm_req_doc_ranges
    if not ranges or not any(ranges.values()) or batch.max_query_len == 1:
        return None
    rows = batch.query_start_loc_cpu[: batch.num_reqs + 1].diff().tolist()
    lengths = batch.seq_lens_cpu_upper_bound.tolist()  # Exact for prompts, where all ranges lie.
    spans = [
        _in_step(ranges.get(request, []), lengths[request] - count, lengths[request])
        for request, count in enumerate(rows)
    ]
    most = max(map(len, spans))
    return [own + [(0, 0)] * (most - len(own)) for own in spans] if most else None


def _in_step(ranges: list[tuple[int, int]], begin: int, end: int) -> list[tuple[int, int]]:
    """The spans with two or more of the positions [begin, end). vLLM's ranges include their last.

    One row alone gains nothing from a span: no later token of it is in the cache, and vLLM drops
    or clamps a range that would reach behind a window.
    """
    return [(first, last + 1) for first, last in ranges if max(first, begin) < min(last, end - 1)]
