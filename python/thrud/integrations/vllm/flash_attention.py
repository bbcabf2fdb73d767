"""vLLM's own FlashAttention, as a dense kernel."""

import functools
from collections.abc import Callable

from torch import Tensor

from thrud.integrations.common.prefill import DenseKernel, LayerShape, Sequences

# FlashAttention-4 compiles other kernels for 256 rows or fewer. Its row count is only a bound, so
# a higher one keeps every call on the kernels that start-up compiled.
_LEAST_ROW_BOUND = 512


def version_for(capability: tuple[int, int]) -> int:
    """vLLM's own default on Thor is 2, which leaves most of its tensor cores' rate unused."""
    return {9: 3, 10: 4, 11: 4}.get(capability[0], 2)


def flash_kernels(version: int, format: str) -> list[DenseKernel]:
    """It reads fp8 pages too, but only with q rounded to fp8, so those are expanded."""
    attend = functools.partial(_attend, version)
    on_slabs = DenseKernel(f"FlashAttention-{version}", attend, writes_out=True)
    if format not in ("bf16", "fp16"):
        return [on_slabs]
    return [on_slabs._replace(name=f"{on_slabs.name} on the pages", reads_pages=True), on_slabs]


def _attend(
    version: int,
    shape: LayerShape,
    sequences: Sequences,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    _, lse = _function(version)(
        q,
        k,
        v,
        max_seqlen_q=max(_LEAST_ROW_BOUND, *sequences.row_counts),
        cu_seqlens_q=sequences.q_starts,
        max_seqlen_k=max(sequences.key_counts),
        cu_seqlens_k=sequences.k_starts,
        seqused_k=sequences.seq_lens,
        block_table=sequences.page_table,
        softmax_scale=shape.scale,
        causal=sequences.causal,
        window_size=None if shape.window is None else [shape.window - 1, 0],
        softcap=shape.softcap or 0.0,
        return_softmax_lse=True,
        out=out,
        num_splits=1,  # Splitting the keys would take memory that grows with the rows.
        fa_version=version,
    )
    return out, lse.T


@functools.cache
def _function(version: int) -> Callable[..., tuple[Tensor, Tensor]]:
    """Imported at the first call, so that a missing kernel is passed over like a failing one."""
    from vllm import vllm_flash_attn

    if reason := vllm_flash_attn.fa_version_unsupported_reason(version):
        raise ImportError(reason)
    function: Callable[..., tuple[Tensor, Tensor]] = vllm_flash_attn.flash_attn_varlen_func
    return function
