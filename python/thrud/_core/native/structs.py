"""The structs of thrud.h. A test holds them to the header's offsets."""

import ctypes
import struct
from collections.abc import Iterator
from typing import Any

_TYPES = {
    "u32": ctypes.c_uint32,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "f32": ctypes.c_float,
    "ptr": ctypes.c_void_p,
}


def _fields(declaration: str) -> list[tuple[str, Any]]:
    """Fields from groups of "type name name ...;", after the size that begins every struct."""
    groups = map(str.split, f"u32 struct_size; {declaration}".split(";"))
    return [(name, _TYPES[kind]) for kind, *names in groups for name in names]


class Context(ctypes.Structure):
    _fields_ = _fields(
        """i32 device_type device_index threads; ptr stream workspace; i64 workspace_bytes;
        ptr counters platform; i32 sm_count reserved"""
    )


class Tensor(ctypes.Structure):
    _fields_ = _fields(
        "i32 dtype; ptr data; i64 tokens; i32 heads dim; i64 token_stride head_stride"
    )


class Cache(ctypes.Structure):
    _fields_ = _fields(
        """i32 format num_pages page_size kv_heads head_dim v_head_dim reserved;
        ptr k; i64 k_page_stride k_token_stride k_head_stride;
        ptr v; i64 v_page_stride v_token_stride v_head_stride;
        ptr k_scale v_scale; i32 k_scale_per_head v_scale_per_head; ptr key_offset key_gain"""
    )


class AttentionArgs(ctypes.Structure):
    _fields_ = _fields(
        """i32 requests; ptr cache q out lse page_table; i64 page_table_stride;
        i32 max_pages max_q_len; ptr seq_lens q_starts k v slots; f32 scale softcap;
        i32 non_causal window; ptr causal sinks tree_mask; i32 batch_invariant reserved"""
    )


class AttentionShape(ctypes.Structure):
    _fields_ = _fields(
        """i32 format q_heads kv_heads head_dim max_requests; i64 max_tokens;
        i32 batch_invariant reserved"""
    )


class MergeArgs(ctypes.Structure):
    _fields_ = _fields("i32 reserved; ptr out_a lse_a out_b lse_b out lse")


class CalibrationSums(ctypes.Structure):
    _fields_ = _fields("i32 kv_heads head_dim reserved; i64 key_count query_count; ptr sums")


class Weight(ctypes.Structure):
    _fields_ = _fields(
        """i32 format n k; ptr data; i64 row_stride; ptr block_scales; i64 block_scale_stride;
        ptr scales; i32 scale_per_row constant"""
    )


class LinearArgs(ctypes.Structure):
    _fields_ = _fields(
        """i32 dtype; i64 rows; ptr weight x; i64 x_stride; ptr bias residual; i64 residual_stride;
        ptr out; i64 out_stride; i32 blocks tile_rows tile_depth stages row_invariant reserved"""
    )


class ChainArgs(ctypes.Structure):
    _fields_ = _fields("i32 split; ptr weight out; i64 out_stride")


class Record:
    """Structs laid end to end, and filled by one call: ctypes takes 0.1 us for every field."""

    def __init__(self, *members: type[ctypes.Structure]) -> None:
        sizes = [ctypes.sizeof(member) for member in members]
        self.offsets = [sum(sizes[:index]) for index in range(len(sizes))]
        self.allocate = ctypes.c_uint64 * (sum(sizes) // 8)
        self.fill = struct.Struct("".join(_codes(members))).pack_into


def _codes(members: tuple[type[ctypes.Structure], ...]) -> Iterator[str]:
    """A format for `struct`. Reserved fields take no value, and are zeroed."""
    for member in members:
        for name, kind, *_ in member._fields_:
            yield f"{ctypes.sizeof(kind)}x" if name == "reserved" else vars(kind)["_type_"]
