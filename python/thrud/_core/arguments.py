"""Checks tensors and describes them to the C library, which sees only addresses.

Every eager call passes through here, so the checks are ordered for the case that passes.
"""

import contextlib
import ctypes
import functools
from collections.abc import Iterator
from ctypes import addressof
from typing import NoReturn

import torch
from torch import Tensor

from thrud._core import native
from thrud._core.native import Struct, structs
from thrud._core.scalars import INT32_MAX

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"Thrud needs torch 2.11 or later, and this is {torch.__version__}")

DTYPES = {
    torch.bfloat16: native.DTYPE_BF16,
    torch.float16: native.DTYPE_FP16,
    torch.float32: native.DTYPE_FP32,
}

_LARGEST_STORAGE = 1 << 40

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


# Filling a struct takes three times as long as finding it again, and torch's allocator hands out
# the same addresses step after step. So contexts and tensors are remembered, and never changed.
_remembered = functools.lru_cache(maxsize=4096)


@_remembered
def _context(
    index: int | None, threads_or_stream: int, workspace: int, size: int, forced: tuple[int, int]
) -> bytes:
    context = structs.Context(workspace=workspace, workspace_bytes=size)
    context.platform, context.sm_count = forced
    if index is None:
        context.device_type, context.threads = native.DEVICE_CPU, threads_or_stream
    else:
        context.device_type, context.device_index = native.DEVICE_CUDA, index
        context.stream = threads_or_stream
    return bytes(context)


def context(device: torch.device, workspace: int = 0, size: int = 0) -> bytes:
    """A thrud_context for torch's current stream, or its thread count."""
    index = device.index
    # torch's own generated code asks for the stream so: current_stream() takes microseconds.
    on = torch.get_num_threads() if index is None else torch._C._cuda_getCurrentRawStream(index)
    return _context(index, on, workspace, size, _forced)


def sizing_context(device: torch.device) -> bytes:
    """A context with only the fields that a workspace's size depends on."""
    index = device.index
    return _context(index, torch.get_num_threads() if index is None else 0, 0, 0, _forced)


@_remembered
def _rows(
    name: str, data: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...] | None
) -> Struct | None:
    """A thrud_tensor. None if rows share memory, since to C a stride of 0 means contiguous."""
    if len(shape) != 3:
        raise ValueError(f"{name} has shape {list(shape)}, not [tokens, heads, head_dim]")
    if dtype not in DTYPES:
        raise ValueError(f"{name} has dtype {dtype}, not bfloat16, float16 or float32")
    tokens, heads, dim = shape
    if heads > INT32_MAX or dim > INT32_MAX:
        raise ValueError(f"{name} has shape {list(shape)}, which is too large")
    rows = structs.Tensor(dtype=DTYPES[dtype], data=data, tokens=tokens, heads=heads, dim=dim)
    if strides is None:
        return rows
    token_stride, head_stride, last_stride = strides
    if last_stride != 1:
        raise ValueError(f"{name}'s last axis must be contiguous, but has stride {last_stride}")
    if (token_stride == 0 and tokens > 1) or (head_stride == 0 and heads > 1):
        return None
    # torch leaves any number in the stride of an axis of length 1.
    rows.token_stride = token_stride if tokens > 1 else 0
    rows.head_stride = head_stride if heads > 1 else 0
    return rows


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def address_of(name: str, tensor: Tensor) -> int:
    """Refuses a tensor whose storage was freed, as offloading does. C would read near address 0."""
    address = tensor.data_ptr()
    # Such a tensor's address is only its offset, so a higher address needs no second look.
    if address < _LARGEST_STORAGE and not tensor.untyped_storage().data_ptr() and tensor.numel():
        raise ValueError(f"{name} has shape {list(tensor.shape)} but no memory: was it freed?")
    return address


class Arguments:
    """The arguments of one call, as addresses. It keeps alive the structs and copies there."""

    __slots__ = ("_device", "_kept", "_owner")

    def __init__(self, device: torch.device, owner: str = "the cache") -> None:
        self._device = device
        self._owner = owner
        self._kept: list[Struct | Tensor] = []

    def rows(self, name: str, tensor: Tensor, written: bool = False) -> int:
        """A thrud_tensor for [tokens, heads, dim]."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        if (data := tensor.data_ptr()) < _LARGEST_STORAGE:
            address_of(name, tensor)
        strides = None if tensor.is_contiguous() else tensor.stride()
        rows = _rows(name, data, tensor.dtype, tensor.shape, strides)
        if rows is None:
            if written:
                raise ValueError(f"{name} is an expanded tensor, whose rows share memory")
            return self.rows(name, self._copy(tensor))
        self._kept.append(rows)
        return addressof(rows)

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
        if (address := tensor.data_ptr()) < _LARGEST_STORAGE:
            address_of(name, tensor)
        return address if tensor.is_contiguous() else self._copy(tensor).data_ptr()

    def page_table(self, table: Tensor) -> tuple[int, int, int, int]:
        """Returns the number of requests, the address, the row stride and the width."""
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
        if (address := table.data_ptr()) < _LARGEST_STORAGE:
            address_of("page_table", table)
        if table.is_contiguous():
            return requests, address, 0, width
        row_stride, last_stride = table.stride()
        if last_stride != 1 or row_stride < width:
            return requests, self._copy(table).data_ptr(), 0, width
        return requests, address, row_stride, width

    def scratch(self, name: str, tensor: Tensor) -> tuple[int, int]:
        """The address and bytes of a contiguous tensor of any type."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has strides {tensor.stride()}")
        return address_of(name, tensor), tensor.nbytes

    def _copy(self, tensor: Tensor) -> Tensor:
        self._kept.append(copy := tensor.contiguous())
        return copy

    def _refuse_place(self, name: str, tensor: Tensor) -> NoReturn:
        require_tensor(name, tensor)
        raise ValueError(
            f"{name} is on device {tensor.device}, but {self._owner} is on {self._device}"
        )
