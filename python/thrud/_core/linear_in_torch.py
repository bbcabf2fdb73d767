"""A linear layer by PyTorch's kernels, which are faster for many rows."""

import torch
from torch import Tensor

from thrud._core.native import UnsupportedError

_BLOCK_ELEMENTS = 1 << 22  # The CPU widens this much of a weight to float32 at a time.


def run_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    """Takes matrices. It refuses what Thrud's kernel would, and likewise rounds once."""
    if torch.is_grad_enabled():
        with torch.no_grad():
            return run_in_torch(x, weight, bias, residual, out)
    if (k := weight.shape[1]) % 8 or not k:
        raise UnsupportedError(f"the weight has K = {k}, which is not a positive multiple of 8")
    if out.numel() and out.data_ptr() in (x.data_ptr(), weight.data_ptr()):
        raise ValueError("out must not overlap x or the weight")

    # Given a matrix to add, cuBLAS may round the product first.
    if residual is not None and (bias is not None or x.is_cuda):
        sums = residual.to(torch.float32, copy=True)
        out.copy_(_in_float32(x, weight, sums if bias is None else sums.add_(bias)))
        return None
    added = bias if residual is None else residual
    # torch does not notice every overlap, so an out that shares an input's storage is filled last.
    shares = torch._C._is_alias_of  # type: ignore[attr-defined]
    shared = shares(out, x) or shares(out, weight)
    shared = shared or (added is not None and added is not out and shares(out, added))
    into = torch.empty_like(out) if shared else out
    if added is None:
        torch.mm(x, weight.t(), out=into)
    else:
        torch.addmm(added, x, weight.t(), out=into)
    if shared:
        out.copy_(into)
    return None


@torch.no_grad()
def run_gated_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    """As in a stock model, the two halves are rounded before they are multiplied."""
    both = x.new_empty(len(x), len(weight))
    run_in_torch(x, weight, bias, None, both)
    gate, up = both.tensor_split(2, dim=1)
    gated = torch.nn.functional.silu(gate)
    if residual is None:
        torch.mul(gated, up, out=out)
    else:
        torch.addcmul(residual, gated, up, out=out)


def _in_float32(x: Tensor, weight: Tensor, sums: Tensor) -> Tensor:
    """sums + x @ weight.T. Rounding bias + residual to 16 bits first could lose the bias."""
    if x.is_cuda:
        return sums.add_(torch.mm(x, weight.t(), out_dtype=torch.float32))
    x, rows = x.float(), max(_BLOCK_ELEMENTS // weight.shape[1], 1)
    for block, columns in zip(weight.split(rows), sums.split(rows, 1), strict=True):
        columns.addmm_(x, block.float().t())
    return sums
