"""Checks a linear layer's tensors, and describes them to the C library."""

from typing import NoReturn

from torch import Tensor

from thrud._core.arguments import DTYPES, address_of, refuse_dtype, require_tensor
from thrud._core.native import WEIGHT_FORMATS, Struct, UnsupportedError, structs
from thrud._core.scalars import INT32_MAX


def dtype_id(name: str, tensor: Tensor) -> int:
    if (dtype := DTYPES.get(tensor.dtype)) is None:
        refuse_dtype(name, tensor)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise UnsupportedError(f"device {tensor.device} is not supported (cpu or cuda)")
    return dtype


def refuse(name: str, tensor: Tensor, x: Tensor, shape: object = None) -> NoReturn:
    require_tensor(name, tensor)
    if tensor.device != x.device:
        raise ValueError(f"{name} is on device {tensor.device}, but x is on {x.device}")
    if tensor.dtype is not x.dtype:
        raise ValueError(f"{name} has dtype {tensor.dtype}, but x has {x.dtype}")
    raise ValueError(f"{name} has shape {tuple(tensor.shape)}, not {shape}")


def check_like(name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...]) -> None:
    if (
        not isinstance(tensor, Tensor)
        or tensor.dtype is not x.dtype
        or tensor.shape != shape
        or tensor.device != x.device
    ):
        refuse(name, tensor, x, shape)


def _has_rows(matrix: Tensor) -> bool:
    if matrix.is_contiguous():
        return True
    (rows, width), (row_stride, last_stride) = matrix.shape, matrix.stride()
    return (last_stride == 1 or width == 1) and (row_stride >= width or rows == 1)


def place(name: str, matrix: Tensor) -> tuple[int, int]:
    """The address and row stride of a matrix that must not be copied."""
    if matrix.is_contiguous():
        return address_of(name, matrix), 0  # To C, a stride of 0 means no gaps.
    if not _has_rows(matrix):
        raise ValueError(
            f"{name} must have separate, contiguous rows, but has strides {matrix.stride()}"
        )
    return address_of(name, matrix), matrix.stride(0)


def input_rows(name: str, tensor: Tensor) -> Tensor:
    """The tensor as a matrix that C can read, copied if need be."""
    if tensor.dim() == 2 and tensor.is_contiguous():
        return tensor
    address_of(name, tensor)  # Copying freed memory would crash too.
    tensor = tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])
    return tensor if _has_rows(tensor) else tensor.contiguous()


def output_rows(out: Tensor) -> Tensor:
    try:
        return out if out.dim() == 2 else out.view(out.shape[:-1].numel(), out.shape[-1])
    except RuntimeError:
        raise ValueError(
            f"out has strides {out.stride()}, so its rows are not evenly spaced"
        ) from None


def weight_struct(
    name: str,
    values: Tensor,
    format: str = "plain",
    scale: Tensor | None = None,
    block_scales: Tensor | None = None,
) -> Struct:
    if values.dim() != 2:
        raise ValueError(f"{name} has shape {tuple(values.shape)}, not (N, K)")
    n, k = values.shape
    if format in ("nvfp4", "nvfp4_swizzled"):
        k *= 2
    if n > INT32_MAX or k > INT32_MAX:
        raise ValueError(f"{name} has shape {(n, k)}, which is too large")
    weight = structs.Weight()
    weight.format, weight.n, weight.k = WEIGHT_FORMATS[format], n, k
    weight.data, weight.row_stride = place(name, values)
    if scale is not None and format == "fp8_blocks":
        weight.scales, weight.scale_stride = place("scale", scale)
    elif scale is not None:
        weight.scales, weight.scale_per_row = address_of("scale", scale), scale.numel() != 1
    if block_scales is not None:
        weight.block_scales, weight.block_scale_stride = place("block_scales", block_scales)
    return weight
