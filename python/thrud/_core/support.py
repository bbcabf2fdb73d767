"""What this build serves. These questions need neither torch nor a device."""

import functools

from thrud._core import native

__version__ = native.version()


@functools.cache
def formats() -> tuple[str, ...]:
    """The names of the cache formats."""
    return native.format_names()


def format_id(format: str) -> int:
    if format not in formats():
        raise native.UnsupportedError(
            f"format {format!r} is not supported ({', '.join(formats())})"
        )
    return formats().index(format)


def is_packed(format: str) -> bool:
    """Whether a format has a layout of its own, and takes a calibration."""
    return native.format_is_packed(format_id(format))


def page_bytes(format: str, page_size: int, kv_heads: int, head_dim: int) -> int:
    """The bytes of one page, K and V together. Raises, naming the limit, for an unserved shape."""
    return native.page_bytes(format_id(format), page_size, kv_heads, head_dim)


def supports(format: str, page_size: int, kv_heads: int, head_dim: int) -> bool:
    """Whether a cache can have this format and shape. `page_bytes` says why not."""
    try:
        page_bytes(format, page_size, kv_heads, head_dim)
    except ValueError:
        return False
    return True


def cuda_architectures() -> tuple[str, ...]:
    """The architectures compiled in, such as ("80", "90a"). Empty in a CPU-only build."""
    return tuple(filter(None, native.cuda_architectures().split(",")))


@functools.cache
def gpu_platforms() -> dict[str, int]:
    """The compute capability, such as 87, of each GPU that has tile settings of its own."""
    return native.gpu_platforms()
