"""Linear layers for a few rows, where the time goes to reading the weight."""

import torch
from torch import Tensor
from torch.compiler import is_compiling

from thrud._core import linear_calls, linear_table
from thrud._core.arguments import require_tensor
from thrud._core.device import Device, check_device
from thrud._core.linear_table import LinearPlan
from thrud._core.weights import Fp8Weight, Nvfp4Weight

Weight = Tensor | Fp8Weight | Nvfp4Weight


def _tensors_of(weight: Weight) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if isinstance(weight, Tensor):
        return weight, None, None
    if isinstance(weight, Fp8Weight):
        return weight.data, weight.scale, None
    if isinstance(weight, Nvfp4Weight):
        return weight.data, weight.scale, weight.block_scales
    raise TypeError(
        f"weight must be a tensor, an Fp8Weight or an Nvfp4Weight, not {type(weight).__name__}"
    )


def _new_output(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], *weight.shape[:1]))


def _check_input(x: Tensor) -> None:
    require_tensor("x", x)
    if x.dim() == 0:
        raise ValueError("x has shape (), not (..., K)")


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    *,
    constant: bool = False,
    row_invariant: bool = False,
) -> Tensor:
    """x @ weight.T + bias + residual, on the current stream. No gradients.

    Each call runs Thrud's kernel or PyTorch's, as `linear_plan` says. So does compiled code.

    Args:
        x: [..., K]; bfloat16 or float16, or float32 on the CPU. K is a multiple of 8.
        weight: [N, K] of x's dtype, or quantised. It is read as stored, and its rows may have gaps.
        bias: [N].
        residual: [..., N].
        out: Where to write the result. It may be the residual, and must overlap no other input.
        constant: A promise that no work still queued on the GPU writes the weight, which may then
            be read before the previous kernel ends.
        row_invariant: Makes a row's bits independent of the other rows and of their number.
    """
    _check_input(x)
    tensors = _tensors_of(weight)
    if out is None:
        out = _new_output(x, tensors[0])
    arguments = x, *tensors, bias, residual, out, bool(constant), bool(row_invariant)
    if is_compiling():
        with torch.no_grad():
            linear_calls.linear_operator(*arguments)
    else:
        linear_calls.linear(*arguments)
    return out


def linear_overlapped(
    x: Tensor, weight: Tensor, second_weight: Tensor, *, split: int, constant: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns y = x @ weight.T, and y[..., split : split + K2] @ second_weight.T.

    For up to 16 rows on a GPU this is one launch, in which the weight's rows from `split` on, which
    should be few, and second_weight [N2, K2] run beside the rows before it.
    """
    _check_input(x)
    require_tensor("weight", weight)
    require_tensor("second_weight", second_weight)
    y, z = _new_output(x, weight), _new_output(x, second_weight)
    arguments = x, weight, second_weight, split, y, z, bool(constant)
    if is_compiling():
        with torch.no_grad():
            linear_calls.overlapped_operator(*arguments)
    else:
        linear_calls.linear_overlapped(*arguments)
    return y, z


def linear_plan(
    n: int,
    k: int,
    *,
    rows: int,
    device: Device,
    dtype: torch.dtype = torch.bfloat16,
    residual: bool = False,
    constant: bool = False,
) -> LinearPlan:
    """What `linear` runs for `rows` rows and an aligned [n, k] weight of this dtype.

    Its `wins` says whether that is Thrud's kernel, and `measured` whether a table chose it.
    """
    device = check_device(device)
    if dtype not in linear_table.PLAIN_FORMATS:
        raise ValueError(f"dtype is {dtype}, not bfloat16, float16 or float32")
    if k % 8 or (device.type == "cuda" and dtype == torch.float32):
        return LinearPlan(linear_table.TORCH)
    format = linear_table.PLAIN_FORMATS[dtype]
    return linear_table.choose(device, format, n, k, bool(residual), rows, bool(constant))
