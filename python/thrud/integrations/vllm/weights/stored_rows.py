"""Copies a quantised head's kept rows as the checkpoint has them, before vLLM repacks them."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import thrud
from thrud.integrations.vllm.weights.layouts import is_unquantized

_ATTRIBUTE = "_thrud_kept_rows"
_NVFP4_BLOCK = 16

Quantized = thrud.Fp8Weight | thrud.Nvfp4Weight


def local_rows(head: Any, tokens: Sequence[int], device: torch.device) -> torch.Tensor:
    """This rank's rows for those of the tokens that lie in its shard, in ascending order."""
    shard = head.shard_indices
    first, end = shard.org_vocab_start_index, shard.org_vocab_end_index
    rows = sorted(token - first for token in tokens if first <= token < end)
    return torch.tensor(rows, dtype=torch.int64, device=device)


@contextlib.contextmanager
def keeping(tokens: Sequence[int]) -> Iterator[None]:
    """Every quantised head built and loaded in this context has its rows ready for `take`."""
    build = ParallelLMHead.__init__

    @functools.wraps(build)
    def build_and_watch(head: Any, *args: Any, **kwargs: Any) -> None:
        build(head, *args, **kwargs)
        if not is_unquantized(head):
            _watch(head.quant_method, tokens)

    ParallelLMHead.__init__ = build_and_watch
    try:
        yield
    finally:
        ParallelLMHead.__init__ = build


def take(head: Any) -> Quantized | None:
    rows: Quantized | None = vars(head).pop(_ATTRIBUTE, None)
    return rows


def _watch(method: Any, tokens: Sequence[int]) -> None:
    repack = method.process_weights_after_loading

    def keep_and_repack(head: Any) -> None:
        del method.process_weights_after_loading
        if (weight := _stored_weight(head)) is not None:
            setattr(head, _ATTRIBUTE, weight[local_rows(head, tokens, weight.device)])
        repack(head)

    method.process_weights_after_loading = keep_and_repack


def _stored_weight(head: Any) -> Quantized | None:
    """Knows the layouts of ModelOpt and compressed-tensors. None for any other."""
    parts = {name: part.data for name, part in head.named_parameters(recurse=False)}
    data, scale = parts.get("weight_packed", parts.get("weight")), parts.get("weight_scale")
    if data is None or scale is None:
        return None
    n, k = head.num_embeddings_per_partition, head.embedding_dim
    if data.dtype == torch.float8_e4m3fn and data.shape == (n, k) and scale.numel() in (1, n):
        return thrud.Fp8Weight(data, scale.float().flatten())
    layout = data.dtype, data.shape, scale.dtype, scale.shape
    if layout != (torch.uint8, (n, k // 2), torch.float8_e4m3fn, (n, k // _NVFP4_BLOCK)):
        return None
    if "weight_scale_2" in parts:
        return thrud.Nvfp4Weight(data, scale, parts["weight_scale_2"].float().flatten().clone())
    if "weight_global_scale" in parts:  # compressed-tensors stores a divisor.
        return thrud.Nvfp4Weight(data, scale, 1 / parts["weight_global_scale"].float().flatten())
    return None
