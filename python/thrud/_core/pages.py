"""A cache as the C library and the compiler see it: a few tensors, and numbers."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from thrud._core import native

_address = Tensor.data_ptr


class Pages:
    """A cache's checked tensors, and the C struct that points into them.

    `layout` is the format's id, num_pages, page_size, kv_heads and head_dim. In Thrud's own layout
    that is all, and `memory` is uint8 [pages, bytes]. For an engine's tensors, K's offset and three
    strides follow, and then V's, in bytes. K lies in `memory`; so does V if there is no `v_memory`.
    """

    def __init__(
        self,
        memory: Tensor,
        v_memory: Tensor | None,
        k_scale: Tensor | None,
        v_scale: Tensor | None,
        key_offset: Tensor | None,
        key_gain: Tensor | None,
        layout: Sequence[int],
    ) -> None:
        self.operands = memory, v_memory, k_scale, v_scale, key_offset, key_gain, layout
        self.memory, self.key_offset, self.key_gain = memory, key_offset, key_gain
        self.device = memory.device
        self.format_id, _, _, self.kv_heads, self.head_dim, *places = layout
        self.wrapped = bool(places)
        self._tensors = [tensor for tensor in self.operands if isinstance(tensor, Tensor)]
        self._struct = [*map(_address, self._tensors)], self._describe()

        # Or torch.compile's CUDA graphs would copy the cache in at every replay. The public
        # mark_static_address sets just this, but importing it takes seconds.
        for tensor in self._tensors:
            tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]

    def struct(self) -> native.Cache:
        # torch moves a storage under its tensors, for instance to share it with another process.
        addresses, cache = self._struct
        if (current := [*map(_address, self._tensors)]) != addresses:
            cache = self._describe()
            self._struct = current, cache
        return cache

    def _describe(self) -> native.Cache:
        memory, v_memory, k_scale, v_scale, key_offset, key_gain, layout = self.operands
        cache = native.new_cache(*layout[:5])
        if self.wrapped:
            k_at, cache.k_page_stride, cache.k_token_stride, cache.k_head_stride = layout[5:9]
            v_at, cache.v_page_stride, cache.v_token_stride, cache.v_head_stride = layout[9:]
            cache.k = memory.data_ptr() + k_at
            cache.v = (memory if v_memory is None else v_memory).data_ptr() + v_at
        else:
            page_stride = memory.stride(0) if cache.num_pages > 1 else 0
            native.bind_cache(cache, memory.data_ptr(), page_stride)
        if k_scale is not None:
            cache.k_scale, cache.k_scale_per_head = k_scale.data_ptr(), k_scale.numel() > 1
        if v_scale is not None:
            cache.v_scale, cache.v_scale_per_head = v_scale.data_ptr(), v_scale.numel() > 1
        if key_offset is not None and key_gain is not None:
            cache.key_offset, cache.key_gain = key_offset.data_ptr(), key_gain.data_ptr()
        return cache

    def __reduce__(self) -> tuple[Any, ...]:
        return Pages, self.operands  # A copy needs a struct that points to its own tensors.


def wrapped_pages(
    k: Tensor, v: Tensor, k_scale: Tensor | None, v_scale: Tensor | None, shape: Sequence[int]
) -> Pages:
    # Inductor copies one of two tensors that an operator writes, if they share a storage.
    shared = k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr()
    k_memory = _covering(k, v) if shared else _covering(k)
    v_memory = k_memory if shared else _covering(v)
    layout = [*shape]
    for side, memory in ((k, k_memory), (v, v_memory)):
        layout += [side.data_ptr() - memory.data_ptr(), *byte_strides(side)]
    return Pages(k_memory, None if shared else v_memory, k_scale, v_scale, None, None, layout)


def byte_strides(side: Tensor) -> list[int]:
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
