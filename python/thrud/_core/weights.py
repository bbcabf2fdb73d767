"""Quantised weights for `thrud.linear`, one class a format. Each holds its tensors by reference."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from thrud._core.arguments import require_tensor
from thrud._core.native import UnsupportedError

_E4M3 = torch.float8_e4m3fn
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NVFP4_BLOCK = 16
_FP8_BLOCK = 128
_SWIZZLE_ROWS, _SWIZZLE_COLUMNS = 128, 4
_ALL = slice(None)

RowIndex = slice | Tensor
_Bytes = TypeVar("_Bytes", bound="_ScaledBytes")


class QuantizedWeight(ABC):
    """What all formats have. `format` is the C library's name."""

    format: ClassVar[str]
    data: Tensor
    scale: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], self.data.shape[1]

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scale.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32, *, rows: RowIndex = _ALL) -> Tensor:
        """The values of all rows, or of some."""
        return self._values(rows, torch.promote_types(dtype, torch.float32)).to(dtype)

    @abstractmethod
    def _values(self, rows: RowIndex, dtype: torch.dtype) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class _ScaledBytes(QuantizedWeight):
    code_dtype: ClassVar[torch.dtype]
    data: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_matrix("data", self.data, self.code_dtype)
        _check_depth(self.shape[1], 8)
        _check_scale(self.scale, self.data)

    def __getitem__(self: _Bytes, rows: RowIndex) -> _Bytes:
        """Some rows: a view for a slice, and a copy for a tensor of indices."""
        return type(self)(_rows_of_codes(self.data, rows), _rows_of_scale(self.scale, rows))

    def _values(self, rows: RowIndex, dtype: torch.dtype) -> Tensor:
        part = self[rows]
        return part.data.to(dtype).mul_(part.scale.view(-1, 1))


@dataclass(frozen=True, eq=False)
class Fp8Weight(_ScaledBytes):
    """e4m3 values times a scale.

    Attributes:
        data: float8_e4m3fn [N, K], with no NaN.
        scale: float32: one value, or one for each row.
    """

    format = "fp8"
    code_dtype = _E4M3


@dataclass(frozen=True, eq=False)
class Int8Weight(_ScaledBytes):
    """Integers times a scale.

    Attributes:
        data: int8 [N, K].
        scale: float32: one value, or one for each row.
    """

    format = "int8"
    code_dtype = torch.int8


@dataclass(frozen=True, eq=False)
class Fp8BlockWeight(QuantizedWeight):
    """e4m3 values times a scale for each block of 128 x 128.

    Attributes:
        data: float8_e4m3fn [N, K], with no NaN.
        scale: float32 [N / 128, K / 128], each rounded up, with contiguous rows.
    """

    format = "fp8_blocks"
    data: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_matrix("data", self.data, _E4M3)
        n, k = self.shape
        _check_depth(k, 8)
        blocks = -(-n // _FP8_BLOCK), -(-k // _FP8_BLOCK)
        _check_grid("scale", self.scale, torch.float32, blocks, self.data, "one for each 128 x 128")

    def _values(self, rows: RowIndex, dtype: torch.dtype) -> Tensor:
        n, k = self.shape
        scales = self.scale[torch.arange(n, device=self.device)[rows] // _FP8_BLOCK]
        values = _rows_of_codes(self.data, rows).to(dtype)
        return values.mul_(scales.repeat_interleave(_FP8_BLOCK, dim=1)[:, :k])


@dataclass(frozen=True, eq=False)
class _Nvfp4(QuantizedWeight):
    data: Tensor
    block_scales: Tensor
    scale: Tensor

    def __post_init__(self) -> None:
        _check_matrix("data", self.data, torch.uint8)
        _check_depth(self.shape[1], _NVFP4_BLOCK)
        self._check_block_scales(self.shape[0], self.shape[1] // _NVFP4_BLOCK)
        _check_scale(self.scale, self.data)

    @property
    def shape(self) -> tuple[int, int]:
        return self.data.shape[0], 2 * self.data.shape[1]

    @property
    def nbytes(self) -> int:
        return super().nbytes + self.block_scales.nbytes

    def __getitem__(self, rows: RowIndex) -> "Nvfp4Weight":
        """Some rows, with plain block scales. A slice copies no data."""
        block_scales = _rows_of_codes(self._plain_block_scales(), rows)
        return Nvfp4Weight(self.data[rows], block_scales, _rows_of_scale(self.scale, rows))

    def _values(self, rows: RowIndex, dtype: torch.dtype) -> Tensor:
        part = self[rows]
        magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=dtype, device=self.device)
        codes = torch.stack([part.data & 15, part.data >> 4], dim=-1).int()
        blocks = torch.cat([magnitudes, -magnitudes])[codes].view(
            *part.block_scales.shape, _NVFP4_BLOCK
        )
        values = blocks.mul_(part.block_scales.to(dtype)[..., None]).view(part.shape)
        return values.mul_(part.scale.view(-1, 1))

    @abstractmethod
    def _check_block_scales(self, rows: int, columns: int) -> None: ...

    @abstractmethod
    def _plain_block_scales(self) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Nvfp4Weight(_Nvfp4):
    """e2m1 values, times an e4m3 scale for each 16, times a scale.

    Attributes:
        data: uint8 [N, K / 2]. The low half of a byte is the earlier value.
        block_scales: float8_e4m3fn [N, K / 16], not swizzled, with no NaN.
        scale: float32: one value, or one for each row.
    """

    format = "nvfp4"

    def _check_block_scales(self, rows: int, columns: int) -> None:
        layout = "not padded or swizzled as for a SwizzledNvfp4Weight"
        _check_grid("block_scales", self.block_scales, _E4M3, (rows, columns), self.data, layout)

    def _plain_block_scales(self) -> Tensor:
        return self.block_scales


@dataclass(frozen=True, eq=False)
class SwizzledNvfp4Weight(_Nvfp4):
    """An `Nvfp4Weight` whose block scales are in the order that Blackwell's tensor cores read.

    They are padded to whole tiles of 128 rows and 4 columns, and stored tile after tile along K.
    In a tile, row r and column c lie at byte 16 (r % 32) + 4 (r // 32) + c.
    """

    format = "nvfp4_swizzled"

    def _check_block_scales(self, rows: int, columns: int) -> None:
        padded = rows + -rows % _SWIZZLE_ROWS, columns + -columns % _SWIZZLE_COLUMNS
        layout = "swizzled, and padded to 128 rows and 4 columns"
        _check_grid("block_scales", self.block_scales, _E4M3, padded, self.data, layout)
        if not self.block_scales.is_contiguous():
            strides = self.block_scales.stride()
            raise ValueError(
                f"swizzled block_scales must be contiguous, but have strides {strides}"
            )

    def _plain_block_scales(self) -> Tensor:
        (rows, columns), (n, k) = self.block_scales.shape, self.shape
        tiles = self.block_scales.view(torch.uint8).view(
            rows // _SWIZZLE_ROWS, columns // _SWIZZLE_COLUMNS, 32, 4, _SWIZZLE_COLUMNS
        )
        plain = tiles.transpose(1, 3).reshape(rows, columns)
        return plain[:n, : k // _NVFP4_BLOCK].view(_E4M3)


Weight = Tensor | QuantizedWeight


def operands(weight: Weight) -> tuple[Tensor, str, Tensor | None, Tensor | None]:
    """A weight as operators take it: its values, format, scale and block scales."""
    if isinstance(weight, Tensor):
        return weight, "plain", None, None
    if not isinstance(weight, QuantizedWeight):
        kind = type(weight).__name__
        raise TypeError(f"weight must be a tensor, or quantised such as an Fp8Weight, not {kind}")
    block_scales = weight.block_scales if isinstance(weight, _Nvfp4) else None
    return weight.data, weight.format, weight.scale, block_scales


def _describe(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)}"


def _check_matrix(name: str, tensor: Tensor, dtype: torch.dtype) -> None:
    require_tensor(name, tensor)
    if tensor.dtype != dtype or tensor.dim() != 2:
        raise ValueError(f"{name} must be a matrix of {dtype}, but is {_describe(tensor)}")


def _check_device(name: str, tensor: Tensor, data: Tensor) -> None:
    if tensor.device != data.device:
        raise ValueError(f"{name} is on device {tensor.device}, but data is on {data.device}")


def _check_scale(scale: Tensor, data: Tensor) -> None:
    require_tensor("scale", scale)
    n = data.shape[0]
    if scale.dtype != torch.float32 or (scale.numel() != 1 and scale.shape not in ((n,), (n, 1))):
        raise ValueError(f"scale must be 1 or {n} values of float32, but is {_describe(scale)}")
    if not scale.is_contiguous():
        raise ValueError(f"scale must be contiguous, but has strides {scale.stride()}")
    _check_device("scale", scale, data)


def _check_grid(
    name: str, scales: Tensor, dtype: torch.dtype, shape: tuple[int, int], data: Tensor, layout: str
) -> None:
    _check_matrix(name, scales, dtype)
    if scales.shape != shape:
        raise ValueError(f"{name} must be {shape}, {layout}, but is {tuple(scales.shape)}")
    if scales.stride(1) != 1 and shape[1] > 1:
        raise ValueError(f"{name} must have contiguous rows, but has strides {scales.stride()}")
    _check_device(name, scales, data)


def _check_depth(k: int, multiple: int) -> None:
    if k % multiple:
        raise UnsupportedError(f"the weight has K = {k}, which is not a multiple of {multiple}")


def _rows_of_codes(codes: Tensor, rows: RowIndex) -> Tensor:
    return codes.view(torch.uint8)[rows].view(codes.dtype)


def _rows_of_scale(scale: Tensor, rows: RowIndex) -> Tensor:
    return scale if scale.numel() == 1 else scale[rows].contiguous()
