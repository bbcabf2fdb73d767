"""Checks tensors and describes them to the C library, which sees only addresses.

Every eager call passes through here, so the checks are ordered for the case that passes.
"""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor

from thrud._core.native import (
    CONTEXT_SIZE,
    DEVICE_CPU,
    DEVICE_CUDA,
    DTYPE_BF16,
    DTYPE_FP16,
    DTYPE_FP32,
    INT32_MAX,
    TENSOR_SIZE,
    Fields,
)

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"Thrud needs torch 2.11 or later, and this is {torch.__version__}")

_DTYPES = {torch.bfloat16: DTYPE_BF16, torch.float16: DTYPE_FP16, torch.float32: DTYPE_FP32}

_forced = (0, 0)  # The platform and sm_count of every context.
_platform_names: dict[str, ctypes.Array[ctypes.c_char]] = {}  # Never freed: addresses are keys.


@contextlib.contextmanager
def forced_platform(platform: str | None, sm_count: int = 0) -> Iterator[None]:
    """For tests and benchmarks: all threads use this instruction set, or this GPU's tiles."""
    global _forced
    address = 0
    if platform is not None:
        name = _platform_names.setdefault(platform, ctypes.create_string_buffer(platform.encode()))
        address = ctypes.addressof(name)
    previous, _forced = _forced, (address, sm_count)
    try:
        yield
    finally:
        _forced = previous


def sizing_context(device: torch.device) -> Fields:
    """A context with only the fields that a workspace's size depends on."""
    index = device.index
    if index is None:
        return CONTEXT_SIZE, DEVICE_CPU, 0, torch.get_num_threads(), 0, 0, 0, 0, *_forced
    return CONTEXT_SIZE, DEVICE_CUDA, index, 0, 0, 0, 0, 0, *_forced


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


class Arguments:
    """The arguments of one call. It keeps alive any copies that had to be made."""

    __slots__ = ("_copies", "_device", "_owner")

    def __init__(self, device: torch.device, owner: str = "the cache") -> None:
        self._device = device
        self._owner = owner
        self._copies: tuple[Tensor, ...] = ()

    def context(self, workspace: int = 0, size: int = 0) -> Fields:
        """torch's current stream, or its thread count."""
        index = self._device.index
        if index is None:
            threads = torch.get_num_threads()
            return CONTEXT_SIZE, DEVICE_CPU, 0, threads, 0, workspace, size, 0, *_forced
        # What torch's own generated code calls; torch.cuda.current_stream() takes microseconds.
        stream = torch._C._cuda_getCurrentRawStream(index)
        return CONTEXT_SIZE, DEVICE_CUDA, index, 0, stream, workspace, size, 0, *_forced

    def rows(self, name: str, tensor: Tensor, written: bool = False) -> Fields:
        """A [tokens, heads, dim] tensor."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        try:
            tokens, heads, dim = tensor.shape
            dtype = _DTYPES[tensor.dtype]
        except ValueError:
            shape = list(tensor.shape)
            raise ValueError(f"{name} has shape {shape}, not [tokens, heads, head_dim]") from None
        except KeyError:
            raise ValueError(
                f"{name} has dtype {tensor.dtype}, not bfloat16, float16 or float32"
            ) from None
        if heads > INT32_MAX or dim > INT32_MAX:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, which is too large")
        if tensor.is_contiguous():  # To C, a stride of 0 means contiguous.
            return TENSOR_SIZE, dtype, tensor.data_ptr(), tokens, heads, dim, 0, 0

        token_stride, head_stride, last_stride = tensor.stride()
        if last_stride != 1:
            raise ValueError(f"{name}'s last axis must be contiguous, but has stride {last_stride}")
        if (token_stride == 0 and tokens > 1) or (head_stride == 0 and heads > 1):
            if written:
                raise ValueError(f"{name} is an expanded tensor, whose rows share memory")
            return self.rows(name, self._copy(tensor))
        # torch leaves any number in the stride of an axis of length 1.
        strides = token_stride if tokens > 1 else 0, head_stride if heads > 1 else 0
        return TENSOR_SIZE, dtype, tensor.data_ptr(), tokens, heads, dim, *strides

    def array(
        self, name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], axes: str
    ) -> int:
        """The address of a contiguous input. `axes` names its shape in an error."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        if tensor.dtype is not dtype:
            raise ValueError(f"{name} has dtype {tensor.dtype}, not {dtype}")
        if tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, not [{axes}] = {list(shape)}")
        return (tensor if tensor.is_contiguous() else self._copy(tensor)).data_ptr()

    def page_table(self, table: Tensor) -> tuple[int, int, int, int]:
        """Its requests, address, row stride and width."""
        if not isinstance(table, Tensor) or table.device != self._device:
            self._refuse_place("page_table", table)
        if table.dtype is not torch.int32:
            raise ValueError(f"page_table has dtype {table.dtype}, not torch.int32")
        try:
            requests, width = table.shape
        except ValueError:
            shape = list(table.shape)
            raise ValueError(f"page_table has shape {shape}, not [requests, max_pages]") from None
        if requests > INT32_MAX or width > INT32_MAX:
            raise ValueError(f"page_table has shape {list(table.shape)}, which is too large")
        if table.is_contiguous():
            return requests, table.data_ptr(), 0, width
        row_stride, last_stride = table.stride()
        if last_stride != 1 or row_stride < width:
            return requests, self._copy(table).data_ptr(), 0, width
        return requests, table.data_ptr(), row_stride, width

    def scratch(self, name: str, tensor: Tensor) -> tuple[int, int]:
        """The address and bytes of a contiguous tensor of any type."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
        return tensor.data_ptr(), tensor.nbytes

    def _copy(self, tensor: Tensor) -> Tensor:
        copy = tensor.contiguous()
        self._copies += (copy,)
        return copy

    def _refuse_place(self, name: str, tensor: Tensor) -> NoReturn:
        require_tensor(name, tensor)
        raise ValueError(
            f"{name} is on device {tensor.device}, but {self._owner} is on {self._device}"
        )
