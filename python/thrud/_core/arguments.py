"""Checks tensors and describes them to the C library, which sees only addresses.

Every eager call passes through here, so the checks are ordered for the case that passes.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator
from typing import NoReturn

import torch
from torch import Tensor, get_num_threads, int32

from thrud._core.native import DEVICE_CPU, DEVICE_CUDA, DTYPE_BF16, DTYPE_FP16, DTYPE_FP32, structs

if torch.__version__ < "2.11.0.dev0":
    raise ImportError(f"Thrud needs torch 2.11 or later, and this is {torch.__version__}")

DTYPES = {torch.bfloat16: DTYPE_BF16, torch.float16: DTYPE_FP16, torch.float32: DTYPE_FP32}

_LARGEST_STORAGE = 1 << 40

# Every call needs these two structs, so they are packed, not filled field by field.
_CONTEXT = structs.packer(
    structs.Context(),
    """struct_size device_type device_index threads stream workspace workspace_bytes counters
    platform sm_count reserved""",
)
_TENSOR = structs.packer(
    structs.Tensor(), "struct_size dtype data tokens heads dim token_stride head_stride"
)
_CONTEXT_SIZE, _TENSOR_SIZE = _CONTEXT.size, _TENSOR.size
_pack_context, _pack_tensor = _CONTEXT.pack, _TENSOR.pack
# In CPython an id is an address, and a bytes object's content follows its header. Asking ctypes
# for that address takes longer than all of a tensor's checks.
_BYTES_HEADER = bytes.__basicsize__ - 1

_forced = (0, 0)  # The platform and sm_count of every context.
_platform_names: dict[str, ctypes.Array[ctypes.c_char]] = {}  # Kept: contexts point to them.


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


def context(device: torch.device, workspace: int = 0, size: int = 0) -> bytes:
    """A thrud_context for torch's current stream, or its thread count."""
    if (index := device.index) is None:
        kind, index, threads, stream = DEVICE_CPU, 0, get_num_threads(), 0
    else:
        # torch's own generated code asks for the stream so: current_stream() takes microseconds.
        kind, threads, stream = DEVICE_CUDA, 0, torch._C._cuda_getCurrentRawStream(index)
    platform, sm_count = _forced
    return _pack_context(
        _CONTEXT_SIZE, kind, index, threads, stream, workspace, size, 0, platform, sm_count, 0
    )


def sizing_context(device: torch.device) -> bytes:
    """A context with only the fields that a workspace's size depends on."""
    index = device.index
    return _sizing_context(index, get_num_threads() if index is None else 0, _forced)


@functools.cache
def _sizing_context(index: int | None, threads: int, forced: tuple[int, int]) -> bytes:
    kind = DEVICE_CPU if index is None else DEVICE_CUDA
    context = structs.Context(device_type=kind, device_index=index or 0, threads=threads)
    context.platform, context.sm_count = forced
    return bytes(context)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def refuse_dtype(name: str, tensor: Tensor) -> NoReturn:
    message = f"{name} has dtype {tensor.dtype}, not bfloat16, float16 or float32"
    raise ValueError(message) from None


def address_of(name: str, tensor: Tensor) -> int:
    """Refuses a tensor whose storage was freed, as offloading does. C would read near address 0."""
    address = tensor.data_ptr()
    # Such a tensor's address is only its offset, so a higher address needs no second look.
    if address < _LARGEST_STORAGE and not tensor.untyped_storage().data_ptr() and tensor.numel():
        raise ValueError(f"{name} has shape {list(tensor.shape)} but no memory: was it freed?")
    return address


class Arguments:
    """The arguments of one call, as addresses. It keeps alive the structs and copies there."""

    __slots__ = ("_device", "_kept", "_owner", "heads", "tokens")

    # Of the last tensor given to `rows`, because asking torch again is slow.
    tokens: int
    heads: int

    def __init__(self, device: torch.device, owner: str = "the cache") -> None:
        self._device = device
        self._owner = owner
        self._kept: list[bytes | Tensor] = []

    def rows(self, name: str, tensor: Tensor, written: bool = False) -> int:
        """A thrud_tensor for [tokens, heads, dim]."""
        if not isinstance(tensor, Tensor) or tensor.device != self._device:
            self._refuse_place(name, tensor)
        try:
            tokens, heads, dim = tensor.shape
            dtype = DTYPES[tensor.dtype]
        except ValueError:
            shape = list(tensor.shape)
            raise ValueError(f"{name} has shape {shape}, not [tokens, heads, head_dim]") from None
        except KeyError:
            refuse_dtype(name, tensor)
        if (data := tensor.data_ptr()) < _LARGEST_STORAGE:
            address_of(name, tensor)
        token_stride = head_stride = 0  # To C, a stride of 0 means contiguous.
        if not tensor.is_contiguous():
            token_stride, head_stride, last_stride = tensor.stride()
            if last_stride != 1:
                raise ValueError(
                    f"{name}'s last axis must be contiguous, but has stride {last_stride}"
                )
            if (token_stride == 0 and tokens > 1) or (head_stride == 0 and heads > 1):
                if written:
                    raise ValueError(f"{name} is an expanded tensor, whose rows share memory")
                return self.rows(name, self._copy(tensor))
            # torch leaves any number in the stride of an axis of length 1.
            token_stride = token_stride if tokens > 1 else 0
            head_stride = head_stride if heads > 1 else 0
        try:
            rows = _pack_tensor(
                _TENSOR_SIZE, dtype, data, tokens, heads, dim, token_stride, head_stride
            )
        except struct.error:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, which is too large") from None
        self.tokens, self.heads = tokens, heads
        self._kept.append(rows)
        return id(rows) + _BYTES_HEADER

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
        if table.dtype is not int32:
            raise ValueError(f"page_table has dtype {table.dtype}, not torch.int32")
        try:
            requests, width = table.shape
        except ValueError:
            shape = list(table.shape)
            raise ValueError(f"page_table has shape {shape}, not [requests, max_pages]") from None
        if (requests | width) >> 31:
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
        if (address := tensor.data_ptr()) < _LARGEST_STORAGE:
            address_of(name, tensor)
        return address, tensor.nbytes

    def _copy(self, tensor: Tensor) -> Tensor:
        self._kept.append(copy := tensor.contiguous())
        return copy

    def _refuse_place(self, name: str, tensor: Tensor) -> NoReturn:
        require_tensor(name, tensor)
        raise ValueError(
            f"{name} is on device {tensor.device}, but {self._owner} is on {self._device}"
        )
