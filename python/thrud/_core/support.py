"""What this build serves. These questions need neither torch nor a device."""

import ctypes
import functools
import itertools
from pathlib import Path

import thrud
from thrud._core.native import UnsupportedError, library, structs
from thrud._core.scalars import int32, value_dim

__version__: str = library().thrud_version().decode()


def get_include() -> str:
    """The folder that holds thrud/thrud.h, for a compiler's -I. libthrud.so is in ../lib."""
    # An editable install keeps built files and sources in different folders of the package.
    places = [Path(folder, "include") for folder in thrud.__path__]
    for place in places:
        if (place / "thrud/thrud.h").is_file():
            return str(place)
    raise FileNotFoundError(f"{places[0]} is missing: install Thrud with pip, which fills it")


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


def head_dims(format: str) -> tuple[int, ...]:
    """The head dims that a format serves, for keys and for values, in rising order."""
    head_dim = functools.partial(library().thrud_format_head_dim, format_id(format))
    return tuple(itertools.takewhile(bool, map(head_dim, itertools.count())))


def check_layer(
    format: str,
    *,
    kv_heads: int,
    head_dim: int,
    q_heads: int = 0,
    v_head_dim: int | None = None,
    page_size: int = 0,
) -> None:
    """Raises a ValueError that names the limit, unless Thrud serves such an attention layer.

    A `q_heads` or `page_size` of 0 is not checked. `v_head_dim` is `head_dim` by default.
    """
    layer = structs.Layer(
        format=format_id(format),
        q_heads=int32("q_heads", q_heads),
        kv_heads=int32("kv_heads", kv_heads),
        head_dim=int32("head_dim", head_dim),
        v_head_dim=value_dim(head_dim, v_head_dim),
        page_size=int32("page_size", page_size),
    )
    library().thrud_check_layer(ctypes.byref(layer))


def page_bytes(
    format: str, page_size: int, kv_heads: int, head_dim: int, *, v_head_dim: int | None = None
) -> int:
    """The bytes of one page, K and V together. Raises, naming the limit, for an unserved shape."""
    size = ctypes.c_int64()
    layer = structs.Layer(
        format=format_id(format),
        page_size=int32("page_size", page_size),
        kv_heads=int32("kv_heads", kv_heads),
        head_dim=int32("head_dim", head_dim),
        v_head_dim=value_dim(head_dim, v_head_dim),
    )
    library().thrud_layer_page_bytes(ctypes.byref(layer), ctypes.byref(size))
    return size.value


def supports(
    format: str, page_size: int, kv_heads: int, head_dim: int, *, v_head_dim: int | None = None
) -> bool:
    """Whether a cache can have this format and shape. `page_bytes` says why not."""
    try:
        page_bytes(format, page_size, kv_heads, head_dim, v_head_dim=v_head_dim)
    except ValueError:
        return False
    return True


def cuda_architectures() -> tuple[str, ...]:
    """The architectures compiled in, such as ("80", "90a"). Empty in a CPU-only build."""
    return tuple(filter(None, library().thrud_cuda_architectures().decode().split(",")))


@functools.cache
def gpu_platforms() -> dict[str, int]:
    """The compute capability, such as 87, of each GPU that has tile settings of its own."""
    return {name: capability for capability, name in gpu_names().items()}


@functools.cache
def gpu_names() -> dict[int, str]:
    """By compute capability. Thor has two: it is 101 under CUDA 12, and 110 since."""
    name, capability = library().thrud_platform_name, library().thrud_platform_capability
    return {capability(i): name(i).decode() for i in range(library().thrud_platform_count())}


@functools.cache
def gpu_backends() -> dict[int, str]:
    """The matrix instruction of each GPU's widest kernels, by compute capability."""
    backend = library().thrud_platform_backend
    return {capability: backend(row).decode() for row, capability in enumerate(gpu_names())}
