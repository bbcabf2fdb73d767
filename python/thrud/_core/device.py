"""Questions whose answers depend on the device."""

import ctypes
import functools
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

from thrud._core import support
from thrud._core.arguments import Arguments, context, sizing_context
from thrud._core.native import UnsupportedError, library, structs
from thrud._core.reinstall import reinstall_command
from thrud._core.scalars import flag, int32, value_dim

Device = torch.device | str | int


class Sizes(NamedTuple):
    """Of an attention call."""

    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int | None
    requests: int
    tokens: int


# Present with an NVIDIA driver, on a server or a Jetson, even where torch is built without CUDA.
_DRIVER_FILES = ("/dev/nvidiactl", "/dev/nvhost-gpu")


def check_device(device: Device) -> torch.device:
    """Returns the device, a GPU with its index, or raises if this build cannot run on it."""
    device = torch.device(device)
    if device.type == "cpu":
        _warn_of_unused_gpu()
        return torch.device("cpu")
    if device.type != "cuda":
        raise UnsupportedError(f"device {device} is not supported (cpu or cuda)")
    if not support.cuda_architectures():
        raise UnsupportedError(
            f"device {device} cannot be used: this build of Thrud is CPU-only. {_remedy(device)}"
        )
    if not torch.cuda.is_available():
        raise UnsupportedError(f"device {device} cannot be used: torch finds no GPU")
    if device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    try:
        library().thrud_check_context(sizing_context(device))
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}. {_remedy(device)}") from None
    return device


@functools.cache
def _warn_of_unused_gpu() -> None:
    if support.cuda_architectures():
        return
    if torch.cuda.is_available() or any(Path(file).exists() for file in _DRIVER_FILES):
        message = "This machine has a GPU, but this build of Thrud is CPU-only."
        warnings.warn(f"{message} {_remedy(None)}", RuntimeWarning, stacklevel=3)


def _remedy(device: torch.device | None) -> str:
    architecture = None
    if device is not None and (device.index or 0) < torch.cuda.device_count():
        major, minor = torch.cuda.get_device_capability(device)
        architecture = f"{major}{minor}{'a' if major == 9 else ''}"
    return f"With CUDA's nvcc on PATH, reinstall it:\n  {reinstall_command(architecture)}"


def workspace_size(
    *,
    format: str,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int | None = None,
    max_requests: int,
    max_tokens: int,
    device: Device,
    batch_invariant: bool = False,
) -> int:
    """The bytes of a workspace for `attention` calls of up to these many requests and rows of q.

    Context length plays no part. On the CPU the size holds for torch's current thread count.
    """
    sizes = Sizes(q_heads, kv_heads, head_dim, v_head_dim, max_requests, max_tokens)
    return workspace_bytes(sizing_context(check_device(device)), format, sizes, batch_invariant)


def workspace_bytes(where: bytes, format: str, sizes: Sizes, batch_invariant: bool) -> int:
    size, shape = ctypes.c_int64(), _attention_shape(format, sizes, batch_invariant)
    library().thrud_attention_workspace_size(where, shape, ctypes.byref(size))
    return size.value


def kernel_name(
    *,
    format: str,
    q_heads: int,
    kv_heads: int,
    head_dim: int,
    v_head_dim: int | None = None,
    device: Device,
    requests: int = 1,
    q_len: int = 1,
    batch_invariant: bool = False,
) -> str:
    """Describes, for people, the kernel that serves `requests` requests of `q_len` rows each."""
    where = sizing_context(check_device(device))
    tokens = int32("requests", requests) * int32("q_len", q_len)
    sizes = Sizes(q_heads, kv_heads, head_dim, v_head_dim, requests, tokens)
    shape = _attention_shape(format, sizes, batch_invariant)
    name = ctypes.create_string_buffer(128)
    library().thrud_attention_kernel_name(where, shape, name, len(name))
    return name.value.decode()


def _attention_shape(format: str, sizes: Sizes, batch_invariant: bool) -> object:
    shape = structs.AttentionShape(
        format=support.format_id(format),
        q_heads=int32("q_heads", sizes.q_heads),
        kv_heads=int32("kv_heads", sizes.kv_heads),
        head_dim=int32("head_dim", sizes.head_dim),
        v_head_dim=value_dim(sizes.head_dim, sizes.v_head_dim),
        max_requests=int32("the number of requests", sizes.requests),
        max_tokens=int32("the number of tokens", sizes.tokens),
        batch_invariant=flag("batch_invariant", batch_invariant),
    )
    return ctypes.byref(shape)


def plain_read(data: torch.Tensor) -> None:
    """Reads the tensor and does nothing else: the time to compare a memory-bound kernel with."""
    library().thrud_plain_read(context(data.device), *Arguments(data.device).scratch("data", data))
