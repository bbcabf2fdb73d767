"""PyTorch's dense kernels: those behind its SDPA, called directly because SDPA drops the LSE."""

import torch
from torch import Tensor

from thrud.integrations.common.prefill.kernel import DenseKernel, LayerShape, Sequences


def torch_kernels(device: torch.device) -> list[DenseKernel]:
    """cuDNN's is left out, because it builds a plan for every new length of prompt."""
    if device.type == "cuda":
        return [DenseKernel("PyTorch's FlashAttention", _attend_on_gpu)]
    return [DenseKernel("PyTorch's CPU attention", _attend_on_cpu, square_mask=True)]


def _attend_on_gpu(
    shape: LayerShape, sequences: Sequences, q: Tensor, k: Tensor, v: Tensor, out: Tensor
) -> tuple[Tensor, Tensor]:
    if shape.softcap:
        raise NotImplementedError("it has no softcap")
    result, lse, *_ = torch.ops.aten._flash_attention_forward(
        q,
        k,
        v,
        sequences.q_starts,
        sequences.k_starts,
        max(sequences.row_counts),
        max(sequences.key_counts),
        dropout_p=0.0,
        is_causal=sequences.causal,
        return_debug_mask=False,
        scale=shape.scale,
        window_size_left=None if shape.window is None else shape.window - 1,
        window_size_right=None if shape.window is None else 0,
    )
    return result, lse.T


def _attend_on_cpu(
    shape: LayerShape, sequences: Sequences, q: Tensor, k: Tensor, v: Tensor, out: Tensor
) -> tuple[Tensor, Tensor]:
    if shape.softcap or shape.window:
        raise NotImplementedError("it has no softcap or window")
    outputs, lses = [], []
    keys, values = k.split(sequences.key_counts), v.split(sequences.key_counts)
    for sequence in zip(q.split(sequences.row_counts), keys, values, strict=True):
        if len(sequence[0]) > 0:
            result, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                *(x.transpose(0, 1)[None] for x in sequence),
                is_causal=sequences.causal,
                scale=shape.scale,
            )
            outputs.append(result[0].transpose(0, 1))
            lses.append(lse[0].T)
    return torch.cat(outputs), torch.cat(lses)
