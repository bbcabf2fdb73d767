"""The linear layer's calls, which choose their kernel each time they run, and their operators.

A weight is passed as three tensors: its values, and its scales and block scales if it has them.
"""

from typing import NoReturn

import torch
from torch import Tensor

from thrud._core.arguments import _DTYPES, Arguments, require_tensor
from thrud._core.linear_table import PLAIN_FORMATS, SETTINGS, TORCH, LinearPlan, choose
from thrud._core.native import INT32_MAX, Fields, UnsupportedError, int32
from thrud._core.native import linear as native
from thrud._core.operators import _define

_ABSENT = 0, 0
_NO_SETTINGS = (0,) * len(SETTINGS)


def dtype_id(name: str, tensor: Tensor) -> int:
    if tensor.dtype not in _DTYPES:
        raise ValueError(f"{name} has dtype {tensor.dtype}, not bfloat16, float16 or float32")
    if not (tensor.is_cuda or tensor.is_cpu):
        raise UnsupportedError(f"device {tensor.device} is not supported (cpu or cuda)")
    return _DTYPES[tensor.dtype]


def _refuse(name: str, tensor: Tensor, x: Tensor, shape: object = None) -> NoReturn:
    require_tensor(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {x.device}")
    if tensor.dtype is not x.dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but x has {x.dtype}")
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}")


def _check_like(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    if (
        not isinstance(tensor, Tensor)
        or tensor.dtype is not x.dtype
        or tensor.shape != shape
        or tensor.device != x.device
    ):
        _refuse(name, tensor, x, shape)


def _has_rows(matrix: Tensor) -> bool:
    if matrix.is_contiguous():
        return True
    (rows, width), (row_stride, last_stride) = matrix.shape, matrix.stride()
    return (last_stride == 1 or width == 1) and (row_stride >= width or rows == 1)


def _place(name: str, matrix: Tensor) -> tuple[int, int]:
    """The address and row stride of a matrix that must not be copied."""
    if not _has_rows(matrix):
        raise ValueError(
            f"{name} must have separate, contiguous rows, but has strides {matrix.stride()}"
        )
    return matrix.data_ptr(), matrix.stride(0)


def _input_rows(tensor: Tensor) -> Tensor:
    if tensor.dim() != 2:
        tensor = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    return tensor if _has_rows(tensor) else tensor.contiguous()


def _output_rows(out: Tensor) -> Tensor:
    try:
        return out if out.dim() == 2 else out.view(out.shape[:-1].numel(), out.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"out has strides {out.stride()}, so its rows are not evenly spaced"
        ) from None


def weight_fields(
    values: Tensor, scale: Tensor | None, block_scales: Tensor | None, constant: bool
) -> Fields:
    if values.dim() != 2:
        raise ValueError(f"weight has shape {tuple(values.shape)}, not (N, K)")
    n, k = values.shape
    format_id, blocks, scales = native.WEIGHT_PLAIN, _ABSENT, _ABSENT
    if scale is not None:
        format_id, scales = native.WEIGHT_FORMATS["fp8"], (scale.data_ptr(), scale.numel() != 1)
    if block_scales is not None:
        format_id, blocks = native.WEIGHT_FORMATS["nvfp4"], _place("block_scales", block_scales)
        k *= 2
    if n > INT32_MAX or k > INT32_MAX:
        raise ValueError(f"weight has shape {(n, k)}, which is too large")
    if k % 8 or not k:
        raise UnsupportedError(f"the weight has K = {k}, which is not a positive multiple of 8")
    return format_id, n, k, *_place("weight", values), *blocks, *scales, constant


def _checked_weight(
    x: Tensor, values: Tensor, scale: Tensor | None, block_scales: Tensor | None, constant: bool
) -> Fields:
    if values.device != x.device or (scale is None and values.dtype is not x.dtype):
        _refuse("weight", values, x)
    fields = weight_fields(values, scale, block_scales, constant)
    if x.shape[-1] != fields[2]:
        raise ValueError(f"x has {x.shape[-1]} columns, but the weight has K = {fields[2]}")
    return fields


def _plan(x: Tensor, weight: Tensor, fields: Fields, residual: bool) -> LinearPlan:
    format_id, n, k, address, stride = fields[:5]
    if format_id != native.WEIGHT_PLAIN:
        format = "fp8" if format_id == native.WEIGHT_FORMATS["fp8"] else "nvfp4"
    elif x.is_cuda and (address | x.data_ptr() | 2 * stride | 2 * x.stride(0)) % 16:
        return LinearPlan(TORCH)  # The kernel would copy such rows byte by byte.
    else:
        format = PLAIN_FORMATS[weight.dtype]
    return choose(x.device, format, n, k, residual, x.shape[0], bool(fields[-1]))


def _run_in_torch(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, out: Tensor
) -> None:
    if torch.is_grad_enabled():
        with torch.no_grad():
            return _run_in_torch(x, weight, bias, residual, out)
    if out.numel() and out.data_ptr() in (x.data_ptr(), weight.data_ptr()):
        raise ValueError("out must not overlap x or the weight")
    if residual is not None:
        torch.addmm(residual if bias is None else residual + bias, x, weight.t(), out=out)
    elif bias is not None:
        torch.addmm(bias, x, weight.t(), out=out)
    else:
        torch.mm(x, weight.t(), out=out)
    return None


def linear(
    x: Tensor,
    values: Tensor,
    scale: Tensor | None,
    block_scales: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    out: Tensor,
    constant: bool,
    row_invariant: bool,
    plan: LinearPlan | None = None,
) -> None:
    """`plan`, for tuning and tests, takes the place of the table's."""
    dtype = dtype_id("x", x)
    if x.is_cuda and x.dtype is torch.float32:
        raise UnsupportedError("x has dtype float32, but on CUDA it must be bfloat16 or float16")
    weight = _checked_weight(x, values, scale, block_scales, constant)
    shape = *x.shape[:-1], weight[1]
    _check_like("out", out, x, shape)
    if bias is not None:
        _check_like("bias", bias, x, shape[-1:])
        bias = bias.contiguous()
    if residual is not None:
        _check_like("residual", residual, x, shape)
        residual = _input_rows(residual)
    x, out = _input_rows(x), _output_rows(out)
    out_place = _place("out", out)

    plan = plan or _plan(x, values, weight, residual is not None)
    if plan.kernel == TORCH and not row_invariant:
        return _run_in_torch(x, values, bias, residual, out)
    arguments = (
        *(x.data_ptr(), x.stride(0), 0 if bias is None else bias.data_ptr()),
        *(_ABSENT if residual is None else (residual.data_ptr(), residual.stride(0))),
        *(*out_place, *plan.settings, row_invariant),
    )
    return native.linear(Arguments(x.device).context(), weight, dtype, x.shape[0], arguments)


def linear_overlapped(
    x: Tensor, weight: Tensor, second: Tensor, split: int, y: Tensor, z: Tensor, constant: bool
) -> None:
    """y and z are new, contiguous tensors."""
    dtype = dtype_id("x", x)
    fields = _checked_weight(x, weight, None, None, constant)
    if second.device != x.device or second.dtype is not x.dtype:
        _refuse("second_weight", second, x)
    second_fields = weight_fields(second, None, None, constant)
    n, width = fields[1], second_fields[2]
    if not 0 <= int32("split", split) <= n - width:
        raise ValueError(
            f"split is {split}, but second_weight reads {width} columns from there "
            f"and weight gives {n}"
        )
    x = _input_rows(x)
    if not _plan(x, weight, fields, False).wins:
        y, z = _output_rows(y), _output_rows(z)
        _run_in_torch(x, weight, None, None, y)
        return _run_in_torch(y[:, split : split + width], second, None, None, z)
    flags = x.new_empty(native.CHAIN_WORKSPACE_BYTES, dtype=torch.uint8)
    context = Arguments(x.device).context(flags.data_ptr(), flags.nbytes)
    arguments = x.data_ptr(), x.stride(0), 0, *_ABSENT, y.data_ptr(), 0, *_NO_SETTINGS, False
    return native.linear_overlapped(
        context, fields, dtype, x.shape[0], arguments, split, second_fields, (z.data_ptr(), 0)
    )


def quantize(weight: Tensor, codes: Tensor, scale: Tensor) -> None:
    dtype, fields = dtype_id("weight", weight), weight_fields(weight, None, None, False)
    context = Arguments(weight.device).context()
    native.quantize_weight(context, fields, dtype, codes.data_ptr(), scale.data_ptr())


linear_operator = _define(
    "_linear",
    "Tensor x, Tensor values, Tensor? scale, Tensor? block_scales, Tensor? bias, "
    "Tensor? residual, Tensor(a!) out, bool constant, bool row_invariant",
    linear,
)
overlapped_operator = _define(
    "_linear_overlapped",
    "Tensor x, Tensor weight, Tensor second, SymInt split, Tensor(a!) y, Tensor(b!) z, "
    "bool constant",
    linear_overlapped,
)
