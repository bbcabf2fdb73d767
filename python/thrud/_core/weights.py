"""Quantised weights for `thrud.linear`. Each holds its tensors by reference."""

from ctypes import byref
from dataclasses import dataclass

import torch
from torch import Tensor

from thrud._core import operators
from thrud._core.arguments import context, require_tensor
from thrud._core.device import check_device
from thrud._core.matrices import dtype_id, weight_struct
from thrud._core.native import UnsupportedError, library

_E4M3 = torch.float8_e4m3fn
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NVFP4_BLOCK = 16

RowIndex = slice | Tensor


def _check_matrix(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    require_tensor(name, tensor)
    if tensor.dtype != dtype or tensor.dim() != 2:
        found = f"{tensor.dtype} {tuple(tensor.shape)}"
        raise ValueError(f"{name} must be a matrix of {dtype}, but is {found}")


def _check_scale(scale: Tensor, data: Tensor) -> None:
    require_tensor("scale", scale)
    n = data.shape[0]
    if scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape not in ((n,), (n, 1))):
        found = f"{scale.dtype} {tuple(scale.shape)}"
        raise ValueError(f"scale must be 1 or {n} values of float32, but is {found}")
    if not scale.is_contiguous():
        raise ValueError(f"scale must be contiguous, but has strides {scale.stride()}")
    if scale.device != data.device:
        raise ValueError(f"scale is on device {scale.device}, but data is on {data.device}")


def _check_depth(k: int, multiple: int) -> None:
    if k % multiple:
        raise UnsupportedError(f"the weight has K = {k}, which is not a multiple of {multiple}")


def _rows_of_codes(codes: Tensor, rows: RowIndex) -> Tensor:
    return codes.view(torch.uint8)[rows].view(codes.dtype)


def _rows_of_scale(scale: Tensor, rows: RowIndex) -> Tensor:
    return scale if scale.numel() == 1 else scale[rows].contiguous()


@dataclass(frozen=True, eq=False)
class Fp8Weight:
    """e4m3 values times a scale.

    Attributes:
        data: float8_e4m3fn [N, K], with no NaN.
        scale: float32: one value, or one for each row.
    """

    data: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_matrix("data", self.data, _E4M3)
        _check_depth(self.shape[1], 8)
        _check_scale(self.scale, self.data)

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def __getitem__(self, rows: RowIndex) -> "Fp8Weight":
        """Some rows: a view for a slice, and a copy for a tensor of indices."""
        return Fp8Weight(_rows_of_codes(self.data, rows), _rows_of_scale(self.scale, rows))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        return self.data.to(wide).mul_(self.scale.view(-1, 1)).to(dtype)


@dataclass(frozen=True, eq=False)
class Nvfp4Weight:
    """e2m1 values, times an e4m3 scale for each 16, times a scale.

    Attributes:
        data: uint8 [N, K / 2]. The low half of a byte is the earlier value.
        block_scales: float8_e4m3fn [N, K / 16], not swizzled, with no NaN.
        scale: float32: one value, or one for each row.
    """

    data: Tensor
    block_scales: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_matrix("data", self.data, torch.uint8)
        _check_matrix("block_scales", self.block_scales, _E4M3)
        n, k = self.shape
        _check_depth(k, _NVFP4_BLOCK)
        wanted = n, k // _NVFP4_BLOCK
        if self.block_scales.shape != wanted or self.block_scales.device != self.device:
            found = f"{tuple(self.block_scales.shape)} on {self.block_scales.device}"
            raise ValueError(f"block_scales must be {wanted} on {self.device}, but is {found}")
        _check_scale(self.scale, self.data)

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], 2 * self.data.shape[1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.block_scales.nbytes + self.scale.nbytes

    def __getitem__(self, rows: RowIndex) -> "Nvfp4Weight":
        """Some rows: a view for a slice, and a copy for a tensor of indices."""
        block_scales = _rows_of_codes(self.block_scales, rows)
        return Nvfp4Weight(self.data[rows], block_scales, _rows_of_scale(self.scale, rows))

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        wide = torch.promote_types(dtype, torch.float32)
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=wide, device=self.device)
        codes = torch.stack([self.data & 15, self.data >> 4], dim=-1).int()
        blocks = torch.cat([magnitudes, -magnitudes])[codes].view(
            *self.block_scales.shape, _NVFP4_BLOCK
        )
        values = blocks.mul_(self.block_scales.to(wide)[..., None]).view(self.shape)
        return values.mul_(self.scale.view(-1, 1)).to(dtype)


Weight = Tensor | Fp8Weight | Nvfp4Weight


def operands(weight: Weight) -> tuple[Tensor, str, Tensor | None, Tensor | None]:
    """A weight as operators take it: its values, format, scale and block scales."""
    if isinstance(weight, Tensor):
        return weight, "plain", None, None
    if isinstance(weight, Fp8Weight):
        return weight.data, "fp8", weight.scale, None
    if isinstance(weight, Nvfp4Weight):
        return weight.data, "nvfp4", weight.scale, weight.block_scales
    raise TypeError(
        f"weight must be a tensor, an Fp8Weight or an Nvfp4Weight, not {type(weight).__name__}"
    )


def quantize_weight(weight: Tensor) -> Fp8Weight:
    """Rounds [N, K] to e4m3 with a scale for each row, on its own device and with no temporaries.

    A row that is not finite gets a NaN scale, and so gives NaN.
    """
    require_tensor("weight", weight)
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scale = weight.new_empty(weight.shape[:1], dtype=torch.float32)
    (_quantize_operator if operators.is_traced() else _quantize)(weight, codes, scale)
    return Fp8Weight(codes.view(_E4M3), scale)


def _quantize(weight: Tensor, codes: Tensor, scale: Tensor) -> None:
    where, dtype = context(check_device(weight.device)), dtype_id("weight", weight)
    source = byref(weight_struct("weight", weight))
    library().thrud_quantize_weight(where, source, dtype, codes.data_ptr(), scale.data_ptr())


_quantize_operator = operators.define("_quantize_weight", _quantize, writes=("codes", "scale"))
