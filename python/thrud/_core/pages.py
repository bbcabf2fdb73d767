"""A cache as the C library and the compiler see it: a few tensors, and their layout."""

import json
from ctypes import byref
from typing import NamedTuple

from torch import Tensor

from thrud._core.arguments import address_of
from thrud._core.native import Struct, library, structs

_MOST_STRUCTS = 1 << 14

# A struct never changes, and a call holds on to its own, so any thread may empty this.
_structs: dict[tuple[object, ...], Struct] = {}

# Packed caches that no call has used, by the address of their key gain. A cache's first call finds
# no struct, and takes it off this list, so later calls pay nothing for it.
_unused: set[int] = set()


class Pages(NamedTuple):
    """A cache's checked tensors. An operator is given them as a plain tuple.

    In Thrud's own layout, `memory` is uint8 [pages, bytes]. Of an engine's tensors, K lies in
    `memory`, and so does V if there is no `v_memory`.
    """

    memory: Tensor
    v_memory: Tensor | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    key_offset: Tensor | None
    key_gain: Tensor | None
    value_gain: Tensor | None
    # The numbers of a thrud_cache, as JSON, which the dispatcher passes quicker than a list.
    # `k` and `v` are offsets in bytes, and only an engine's layout has them.
    layout: str


def cache_struct(pages: Pages, forget: bool = False) -> Struct:
    """The thrud_cache. It is found by address, since torch may move or replace any tensor.

    With `forget`, the next call has to make it again.
    """
    memory, v_memory, k_scale, v_scale, key_offset, key_gain, value_gain, layout = pages
    key = (
        layout,
        memory.numel(),  # With the layout's row_bytes, this fixes the number of pages.
        memory.data_ptr(),
        v_memory is None or v_memory.data_ptr(),
        k_scale is None or k_scale.data_ptr(),
        v_scale is None or v_scale.data_ptr(),
        key_offset is None or key_offset.data_ptr(),
        key_gain is None or key_gain.data_ptr(),
        value_gain is None or value_gain.data_ptr(),
    )
    if (cache := _structs.get(key)) is None:
        if len(_structs) >= _MOST_STRUCTS:
            _structs.clear()
        cache = _structs[key] = _describe(Pages(*pages))
        _unused.discard(cache.key_gain)
    if forget:
        _structs.pop(key, None)
    return cache


def is_unused(pages: Pages) -> bool:
    """Whether no call has had this packed cache, so that no graph can hold its addresses."""
    return pages.key_gain is not None and pages.key_gain.data_ptr() in _unused


def with_value_gain(pages: Pages, value_gain: Tensor) -> Pages:
    return _checked(pages._replace(value_gain=value_gain))


def _describe(pages: Pages) -> Struct:
    layout = json.loads(pages.layout)
    layout.pop("row_bytes", None)
    cache = structs.Cache(**layout)
    memory = address_of("the cache", pages.memory)
    if "k" in layout:
        v_memory = memory if pages.v_memory is None else address_of("the cache", pages.v_memory)
        cache.k, cache.v = memory + layout["k"], v_memory + layout["v"]
    else:
        cache.num_pages = len(pages.memory)
        library().thrud_cache_bind(byref(cache), memory, cache.k_page_stride)
    for name in "k_scale", "v_scale", "key_offset", "key_gain", "value_gain":
        if (tensor := getattr(pages, name)) is not None:
            setattr(cache, name, address_of(name, tensor))
    return cache


def own_pages(
    data: Tensor, key_offset: Tensor | None, key_gain: Tensor | None, shape: dict[str, int]
) -> Pages:
    """The layout leaves out the number of pages, so that compiled code serves any number."""
    stride = data.stride(0) if len(data) > 1 else 0
    layout = shape | {"k_page_stride": stride, "row_bytes": data.shape[1]}
    pages = _checked(Pages(data, None, None, None, key_offset, key_gain, None, json.dumps(layout)))
    if key_gain is not None:
        cache_struct(pages, forget=True)
        _unused.add(key_gain.data_ptr())
    return pages


def wrapped_pages(
    k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, shape: dict[str, int]
) -> Pages:
    # Inductor copies one of two tensors that an operator writes, if they share a storage.
    shared = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    k_memory = _covering(k, v) if shared else _covering(k)
    v_memory = k_memory if shared else _covering(v)
    layout = shape | {"num_pages": len(k)}
    for name, side, memory, scale in ("k", k, k_memory, k_scale), ("v", v, v_memory, v_scale):
        layout[name] = side.data_ptr() - memory.data_ptr()
        for axis, stride in zip(("page", "token", "head"), _byte_strides(side), strict=True):
            layout[f"{name}_{axis}_stride"] = stride
        layout[f"{name}_scale_per_head"] = scale is not None and scale.numel() > 1
    tensors = k_memory, None if shared else v_memory, k_scale, v_scale
    return _checked(Pages(*tensors, None, None, None, json.dumps(layout)))


def _checked(pages: Pages) -> Pages:
    # An append of no tokens has C check the strides, alignment and scales before first use.
    cache = cache_struct(pages)
    no_keys = byref(structs.Tensor(heads=cache.kv_heads, dim=cache.head_dim))
    no_values = byref(structs.Tensor(heads=cache.kv_heads, dim=cache.v_head_dim))
    library().thrud_append(byref(structs.Context()), byref(cache), no_keys, no_values, None)

    # Without this mark, torch.compile's CUDA graphs copy the cache in at every replay. The public
    # mark_static_address sets the same attribute, but importing it takes seconds.
    for tensor in pages:
        if isinstance(tensor, Tensor):
            vars(tensor)["_dynamo_static_input_type"] = "unguarded"
    return pages


def _byte_strides(side: Tensor) -> list[int]:
    """The outer strides of K or V. An axis of length 1 may have any stride, so it gets a row's."""
    *outer, row = side.shape
    strides = (side.stride(axis) if size > 1 else row for axis, size in enumerate(outer))
    return [stride * side.element_size() for stride in strides]


def _covering(*views: Tensor) -> Tensor:
    """The flat view from the first element of any of these to the last."""
    first = min(view.storage_offset() for view in views)
    last = max(
        view.storage_offset()
        + sum((size - 1) * view.stride(i) for i, size in enumerate(view.shape))
        for view in views
    )
    return views[0].as_strided((last - first + 1,), (1,), first)
