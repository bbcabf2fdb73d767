"""What this build serves. These questions need neither torch nor a device."""

import ctypes
import functools

from thrud._core.native import UnsupportedError, library
from thrud._core.scalars import int32

__version__: str = library().thrud_version().decode()


@functools.cache
def formats() -> tuple[str, ...]:
    """The names of the cache formats."""
    ids = range(library().thrud_format_count())
    return tuple(library().thrud_format_name(format_id).decode() for format_id in ids)


def format_id(format: str) -> int:
    if format not in formats():
        raise UnsupportedError(f"format {format!r} is not supported ({', '.join(formats())})")
    return formats().index(format)


def is_packed(format: str) -> bool:
    """Whether a format has a layout of its own, and takes a calibration."""
    return bool(library().thrud_format_is_packed(format_id(format)))


def page_bytes(format: str, page_size: int, kv_heads: int, head_dim: int) -> int:
    """The bytes of one page, K and V together. Raises, naming the limit, for an unserved shape."""
    size = ctypes.c_int64()
    shape = int32("page_size", page_size), int32("kv_heads", kv_heads), int32("head_dim", head_dim)
    library().thrud_page_bytes(format_id(format), *shape, ctypes.byref(size))
    return size.value


def supports(format: str, page_size: int, kv_heads: int, head_dim: int) -> bool:
    """Whether a cache can have this format and shape. `page_bytes` says why not."""
    try:
        page_bytes(format, page_size, kv_heads, head_dim)
    except ValueError:
        return False
    return True


def cuda_architectures() -> tuple[str, ...]:
    """The architectures compiled in, such as ("80", "90a"). Empty in a CPU-only build."""
    return tuple(filter(None, library().thrud_cuda_architectures().decode().split(",")))


@functools.cache
def gpu_platforms() -> dict[str, int]:
    """The compute capability, such as 87, of each GPU that has tile settings of its own."""
    name, capability = library().thrud_platform_name, library().thrud_platform_capability
    return {name(i).decode(): capability(i) for i in range(library().thrud_platform_count())}
