"""The only code that touches the C library. It knows addresses and numbers, not torch.

Each call builds its structs in memory of its own, so threads share nothing.
"""

import ctypes
import operator
from ctypes import addressof, byref, sizeof

from thrud._core.native import structs
from thrud._core.native.library import UnsupportedError, check, library
from thrud._core.native.structs import Cache, CalibrationSums

__all__ = ["Cache", "CalibrationSums", "UnsupportedError"]

DEVICE_CPU, DEVICE_CUDA = 0, 1
DTYPE_BF16, DTYPE_FP16, DTYPE_FP32 = 0, 1, 2
INT32_MAX = 2**31 - 1

CONTEXT_SIZE = sizeof(structs.Context)
TENSOR_SIZE = sizeof(structs.Tensor)

# The fields of a thrud_context or a thrud_tensor, in order, without the reserved ones.
Fields = tuple[int, ...]


def int32(name: str, value: int) -> int:
    """Checks a number that ctypes would silently truncate."""
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if abs(number) > INT32_MAX:
        raise ValueError(f"{name} is {number}, which does not fit 32 bits")
    return number


# ---- The build -----------------------------------------------------------------------------------


def version() -> str:
    return str(library().thrud_version().decode())


def cuda_architectures() -> str:
    return str(library().thrud_cuda_architectures().decode())


def gpu_platforms() -> dict[str, int]:
    name, capability = library().thrud_platform_name, library().thrud_platform_capability
    return {name(i).decode(): capability(i) for i in range(library().thrud_platform_count())}


def format_names() -> tuple[str, ...]:
    """A format's id is its index."""
    ids = range(library().thrud_format_count())
    return tuple(library().thrud_format_name(format_id).decode() for format_id in ids)


def format_is_packed(format_id: int) -> bool:
    return bool(library().thrud_format_is_packed(format_id))


def page_bytes(format_id: int, page_size: int, kv_heads: int, head_dim: int) -> int:
    size = ctypes.c_int64()
    shape = int32("page_size", page_size), int32("kv_heads", kv_heads), int32("head_dim", head_dim)
    check(library().thrud_page_bytes(format_id, *shape, byref(size)))
    return size.value


def check_context(context: Fields) -> None:
    check(library().thrud_check_context(byref(structs.Context(*context))))


# ---- Caches --------------------------------------------------------------------------------------


def new_cache(format_id: int, num_pages: int, page_size: int, heads: int, head_dim: int) -> Cache:
    return Cache(
        sizeof(Cache), format_id, int32("num_pages", num_pages), page_size, heads, head_dim
    )


def bind_cache(cache: Cache, data: int, page_stride: int) -> None:
    check(library().thrud_cache_bind(byref(cache), data, page_stride))


_PAIR = structs.Record(structs.Context, structs.Tensor, structs.Tensor)
_, _FIRST, _SECOND = _PAIR.offsets


def append(context: Fields, cache: Cache, k: Fields, v: Fields, slots: int) -> None:
    record = _PAIR.allocate()
    _PAIR.fill(record, 0, *context, *k, *v)
    at = addressof(record)
    check(library().thrud_append(at, addressof(cache), at + _FIRST, at + _SECOND, slots))


def read(context: Fields, cache: Cache, slots: int, k: Fields, v: Fields) -> None:
    record = _PAIR.allocate()
    _PAIR.fill(record, 0, *context, *k, *v)
    at = addressof(record)
    check(library().thrud_read(at, addressof(cache), slots, at + _FIRST, at + _SECOND))


# ---- Attention -----------------------------------------------------------------------------------

_ATTENTION = structs.Record(structs.Context, structs.AttentionArgs, structs.Tensor, structs.Tensor)
_, _ARGS, _Q, _OUT = _ATTENTION.offsets
_STEP = structs.Record(structs.Tensor, structs.Tensor)
_ARGS_SIZE = sizeof(structs.AttentionArgs)


def attention(
    context: Fields,
    cache: Cache,
    q: Fields,
    out: Fields,
    lse: int,
    requests: int,
    batch: Fields,
    step: tuple[Fields, Fields, int] | None,
    options: tuple[float, ...],
    reference_out: int | None = None,
) -> None:
    """Runs thrud_attention, or the float64 reference if `reference_out` is given.

    `batch` is the fields of thrud_attention_args from page_table to q_starts, `step` its k, v and
    slots, and `options` those from scale on.
    """
    record = _ATTENTION.allocate()
    at = addressof(record)
    appended = 0, 0, 0
    if step:
        k, v, slots = step
        tensors = _STEP.allocate()
        _STEP.fill(tensors, 0, *k, *v)
        appended = addressof(tensors), addressof(tensors) + TENSOR_SIZE, slots
    head = _ARGS_SIZE, requests, addressof(cache), at + _Q, at + _OUT, lse
    _ATTENTION.fill(record, 0, *context, *head, *batch, *appended, *options, *q, *out)
    if reference_out is None:
        check(library().thrud_attention(at, at + _ARGS))
    else:
        check(library().thrud_attention_reference(at + _ARGS, reference_out, lse))


def _shape(format_id: int, batch_invariant: bool, sizes: Fields) -> structs.AttentionShape:
    names = "q_heads", "kv_heads", "head_dim", "the number of requests", "the number of tokens"
    size = sizeof(structs.AttentionShape)
    return structs.AttentionShape(size, format_id, *map(int32, names, sizes), batch_invariant)


def workspace_size(context: Fields, format_id: int, batch_invariant: bool, *sizes: int) -> int:
    """`sizes` are q_heads, kv_heads, head_dim, max_requests and max_tokens."""
    where, shape = structs.Context(*context), _shape(format_id, batch_invariant, sizes)
    size = ctypes.c_int64()
    check(library().thrud_attention_workspace_size(byref(where), byref(shape), byref(size)))
    return size.value


def kernel_name(context: Fields, format_id: int, batch_invariant: bool, *sizes: int) -> str:
    where, shape = structs.Context(*context), _shape(format_id, batch_invariant, sizes)
    name = ctypes.create_string_buffer(128)
    check(library().thrud_attention_kernel_name(byref(where), byref(shape), name, len(name)))
    return name.value.decode()


_MERGE = structs.Record(structs.Context, structs.MergeArgs, *[structs.Tensor] * 3)


def merge(
    context: Fields, out_a: Fields, lse_a: int, out_b: Fields, lse_b: int, out: Fields, lse: int
) -> None:
    record = _MERGE.allocate()
    at, at_args, at_a, at_b, at_out = (addressof(record) + offset for offset in _MERGE.offsets)
    args = sizeof(structs.MergeArgs), at_a, lse_a, at_b, lse_b, at_out, lse
    _MERGE.fill(record, 0, *context, *args, *out_a, *out_b, *out)
    check(library().thrud_merge(at, at_args))


# ---- Calibration ---------------------------------------------------------------------------------


def new_sums(kv_heads: int, head_dim: int, counts: tuple[int, int], sums: int) -> CalibrationSums:
    return CalibrationSums(sizeof(CalibrationSums), kv_heads, head_dim, 0, *counts, sums)


def add_to_sums(context: Fields, sums: CalibrationSums, q: Fields, k: Fields) -> None:
    record = _PAIR.allocate()
    _PAIR.fill(record, 0, *context, *q, *k)
    at = addressof(record)
    check(library().thrud_calibration_add(at, byref(sums), at + _FIRST, at + _SECOND))


def fit_calibration(sums: CalibrationSums, offset: int, gain: int) -> None:
    check(library().thrud_calibration_fit(byref(sums), offset, gain))


# ---- Measuring -----------------------------------------------------------------------------------


def plain_read(context: Fields, data: int, size: int) -> None:
    check(library().thrud_plain_read(byref(structs.Context(*context)), data, size))
