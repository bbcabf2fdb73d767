"""The structs of thrud.h. Each is called with its fields by name, and the rest stay zero.

ctypes cuts off a number that is too large for its field, so callers check any that could be.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

TYPES = {
    "u32": ctypes.c_uint32,
    "i32": ctypes.c_int32,
    "i64": ctypes.c_int64,
    "f32": ctypes.c_float,
    "ptr": ctypes.c_void_p,
    "str": ctypes.c_char_p,
}


class Struct(ctypes.Structure):
    __slots__ = ()  # So that a misspelt field is an error.


def _struct(declaration: str) -> Callable[..., Struct]:
    """`declaration` is groups of "type name name ...;", for the fields after struct_size."""
    groups = map(str.split, f"u32 struct_size; {declaration}".split(";"))
    fields = [(name, TYPES[kind]) for kind, *names in groups for name in names]
    made = type("Struct", (Struct,), {"__slots__": (), "_fields_": fields})
    return functools.partial(made, ctypes.sizeof(made))


Context = _struct(
    """i32 device_type device_index threads; ptr stream workspace; i64 workspace_bytes;
    ptr counters platform; i32 sm_count reserved"""
)
Tensor = _struct("i32 dtype; ptr data; i64 tokens; i32 heads dim; i64 token_stride head_stride")
Layer = _struct("i32 format q_heads kv_heads head_dim v_head_dim page_size reserved")
Cache = _struct(
    """i32 format num_pages page_size kv_heads head_dim v_head_dim reserved;
    ptr k; i64 k_page_stride k_token_stride k_head_stride;
    ptr v; i64 v_page_stride v_token_stride v_head_stride;
    ptr k_scale v_scale; i32 k_scale_per_head v_scale_per_head;
    ptr key_offset key_gain value_gain"""
)
ExpandArgs = _struct(
    """i32 span_count; ptr cache spans page_table; i64 page_table_stride; i32 requests max_pages;
    ptr k v"""
)
AttentionArgs = _struct(
    """i32 requests; ptr cache q out lse page_table; i64 page_table_stride;
    i32 max_pages max_q_len; ptr seq_lens q_starts k v slots; f32 scale softcap;
    i32 non_causal window; ptr causal sinks tree_mask; i32 batch_invariant reserved;
    i32 window_ahead attention_chunk; ptr spans; i32 max_spans spans_in_window; ptr alibi_slopes"""
)
AttentionShape = _struct(
    """i32 format q_heads kv_heads head_dim max_requests; i64 max_tokens;
    i32 batch_invariant reserved; i64 v_head_dim"""
)
MergeArgs = _struct("i32 reserved; ptr out_a lse_a out_b lse_b out lse")
CalibrationSums = _struct("i32 kv_heads head_dim reserved; i64 key_count query_count; ptr sums")

Weight = _struct(
    """i32 format n k; ptr data; i64 row_stride; ptr block_scales; i64 block_scale_stride;
    ptr scales; i32 scale_per_row constant; i64 scale_stride"""
)
LinearArgs = _struct(
    """i32 dtype; i64 rows; ptr weight x; i64 x_stride; ptr bias residual; i64 residual_stride;
    ptr out; i64 out_stride; i32 blocks tile_rows tile_depth stages row_invariant reserved;
    i64 activation"""
)
QuantizeArgs = _struct("i32 dtype; ptr weight; i32 format reserved; ptr codes scales")
ChainArgs = _struct("i32 split; ptr weight out; i64 out_stride")


def packer(blank: Struct, fields: str) -> struct.Struct:
    """Fills a whole struct from values in the order of `fields`, five times as fast as ctypes."""
    if fields.split() != [field[0] for field in blank._fields_]:
        raise TypeError(f"these are not the struct's fields, in order: {fields}")
    return struct.Struct("".join(vars(field[1])["_type_"] for field in blank._fields_))
