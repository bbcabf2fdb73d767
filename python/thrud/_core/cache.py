"""A paged KV cache."""

from __future__ import annotations

import functools
import logging
from ctypes import addressof

import torch
from torch import Tensor, int64

from thrud._core import operators, support
from thrud._core.arguments import Arguments, context, require_tensor
from thrud._core.calibration import Calibration
from thrud._core.device import Device, check_device
from thrud._core.native import UnsupportedError, library, structs
from thrud._core.operators import is_traced, prepare_out
from thrud._core.pages import (
    Pages,
    cache_struct,
    is_unused,
    own_pages,
    with_value_gain,
    wrapped_pages,
)
from thrud._core.scalars import int32, real, value_dim

_WRAPPED_FORMATS = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float8_e4m3fn: "fp8"}


@functools.cache
def _announce_int4() -> None:
    """Once a process. Logged, because a warnings filter could turn a valid choice into an error."""
    logging.getLogger("thrud").warning(
        "Thrud: int4 costs accuracy. On SmolLM2-135M its KL divergence from the unquantised model "
        "is 4 to 5 times fp8's, and 15 times fp6's. `thrud accuracy MODEL` measures your model."
    )


class PagedCache:
    """One layer's keys and values, in pages of `page_size` tokens.

    A token's slot is `page * page_size + offset`. The caller decides which request has which
    pages, and tells `thrud.attention` through its page table.
    """

    format: str
    device: torch.device
    num_pages: int
    page_size: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    _pages: Pages

    def __init__(
        self,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        *,
        v_head_dim: int | None = None,
        format: str = "fp6",
        device: Device = "cpu",
        calibration: Calibration | None = None,
    ) -> None:
        """Allocates a zeroed cache. Give a packed format a calibration wherever you can."""
        self._describe(format, device, num_pages, page_size, kv_heads, head_dim, v_head_dim)
        self._check_calibration(calibration)
        shape = self.num_pages, self._page_bytes
        self._bind(torch.zeros(shape, dtype=torch.uint8, device=self.device), calibration)

    @classmethod
    def from_buffer(
        cls,
        data: Tensor,
        *,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None = None,
        format: str,
        calibration: Calibration | None = None,
    ) -> PagedCache:
        """Lays Thrud's pages over an engine's memory, without copying or clearing it.

        `data`, of any dtype, is either flat or has pages on its first axis, at any stride. Each
        page must be one stretch of at least `thrud.page_bytes(...)` bytes.
        """
        require_tensor("data", data)
        page = support.page_bytes(format, page_size, kv_heads, head_dim, v_head_dim=v_head_dim)
        data = _as_pages(data.detach(), page)
        cache = cls.__new__(cls)
        cache._describe(format, data.device, len(data), page_size, kv_heads, head_dim, v_head_dim)
        cache._check_calibration(calibration)
        cache._bind(data, calibration)
        return cache

    @classmethod
    def wrap(
        cls,
        k: Tensor,
        v: Tensor,
        *,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
    ) -> PagedCache:
        """Uses an engine's bfloat16, float16 or float8_e4m3fn cache, without copying it.

        `k` and `v` are views shaped [pages, page_size, kv_heads, head_dim], with any outer
        strides. Their head dims may differ. An fp8 value is its stored number times its scale. A
        scale that is a float32 tensor, of 1 or kv_heads elements, is read at every call, so later
        changes take effect.
        """
        _check_side("k", k)
        _check_side("v", v)
        if k.shape[:3] != v.shape[:3] or not v.shape[3]:
            raise ValueError(f"v has shape {v.shape}, but k {k.shape}")
        for trait in ("dtype", "device"):
            if getattr(k, trait) != getattr(v, trait):
                raise ValueError(f"v has {trait} {getattr(v, trait)}, but k {getattr(k, trait)}")
        cache = cls.__new__(cls)
        pages, page_size, kv_heads, head_dim = k.shape
        format = _WRAPPED_FORMATS[k.dtype]
        cache._describe(format, k.device, pages, page_size, kv_heads, head_dim, v.shape[3])
        scales = cache._scale("k_scale", k_scale), cache._scale("v_scale", v_scale)
        cache._pages = wrapped_pages(k, v, *scales, cache._shape)
        return cache

    @property
    def data(self) -> Tensor:
        """The storage, as uint8 [num_pages, page bytes]. Copy rows of it to copy pages."""
        if self._pages.memory.dtype is not torch.uint8:
            raise AttributeError("a wrapped cache has no data of its own: use its k and v")
        return self._pages.memory

    @property
    def nbytes(self) -> int:
        """The bytes of all pages."""
        return self.num_pages * self._page_bytes

    @property
    def calibration(self) -> Calibration | None:
        """A copy of the calibration in use. None if the format is not packed."""
        offset, gain = self._pages.key_offset, self._pages.key_gain
        if offset is None or gain is None:
            return None
        return Calibration(offset, gain, self._pages.value_gain)

    @property
    def key_offset(self) -> Tensor | None:
        """The calibration's offset itself, on the device. Change it only by `set_calibration`."""
        return self._pages.key_offset

    @property
    def has_value_gain(self) -> bool:
        """Whether calls read a value gain, so that `set_calibration` can always change it."""
        return self._pages.value_gain is not None

    def append(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Stores k and v, each [tokens, kv_heads, its dim], at int64 `slots`. -1 is skipped."""
        (_append_operator if is_traced() else _append)(self._pages, k, v, slots)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values that attention sees at `slots`, in float32. Slot -1 gives 0."""
        require_tensor("slots", slots)
        shape = slots.numel(), self.kv_heads, self.head_dim
        k = torch.empty(shape, dtype=torch.float32, device=self.device)
        v = k.new_empty(*shape[:2], self.v_head_dim)
        (_read_operator if is_traced() else _read)(self._pages, slots, k, v)
        return k, v

    def expand(self, page_table: Tensor, spans: Tensor, k: Tensor, v: Tensor) -> None:
        """Fills k and v with runs of tokens, fast, for another attention kernel to read.

        The keys lack `key_offset`. Each row of `spans`, int32 [count, 4], is a request, its first
        position to copy, the row that this goes to and the number of tokens. Other rows become 0.
        """
        prepare_out(k)
        prepare_out(v)
        (_expand_operator if is_traced() else _expand)(self._pages, page_table, spans, k, v)

    def set_calibration(self, calibration: Calibration | None) -> None:
        """Changes the calibration in place, so captured graphs see it. Stored tokens become void.

        None means offset 0 and gains of 1. A cache that has been used without a value gain takes
        one only after `enable_value_gain`.
        """
        self._check_calibration(calibration)
        offset, gain = self._pages.key_offset, self._pages.key_gain
        if offset is None or gain is None:
            return
        new_value_gain = None if calibration is None else calibration.value_gain
        if new_value_gain is not None and not self.has_value_gain:
            if not is_unused(self._pages):
                raise ValueError(
                    "the calibration has a value gain, which a graph already captured over this "
                    "cache would not read: call enable_value_gain() first, before any capture"
                )
            self.enable_value_gain()
        with torch.inference_mode():  # The only mode that may change a cache made in it.
            if calibration is None:
                offset.zero_()
                gain.fill_(1)
            else:
                offset.copy_(calibration.offset)
                gain.copy_(calibration.gain)
            if (value_gain := self._pages.value_gain) is not None:
                value_gain[:] = 1 if new_value_gain is None else new_value_gain

    def enable_value_gain(self) -> None:
        """Makes later calls read a value gain, even one of 1. On a GPU that costs a launch.

        A graph captured before this must be captured again.
        """
        if not support.is_packed(self.format):
            raise ValueError(f"format {self.format} takes no value gain: only packed formats do")
        if not self.has_value_gain:
            shape = self.kv_heads, self.v_head_dim
            ones = torch.ones(shape, dtype=torch.float32, device=self.device)
            self._pages = with_value_gain(self._pages, ones)

    def __repr__(self) -> str:
        values = "" if self.v_head_dim == self.head_dim else f"v_head_dim={self.v_head_dim}, "
        return (
            f"PagedCache(num_pages={self.num_pages}, page_size={self.page_size}, "
            f"kv_heads={self.kv_heads}, head_dim={self.head_dim}, {values}"
            f"format={self.format!r}, device={str(self.device)!r})"
        )

    def _describe(
        self,
        format: str,
        device: Device,
        num_pages: int,
        page_size: int,
        kv_heads: int,
        head_dim: int,
        v_head_dim: int | None,
    ) -> None:
        page_shape = page_size, kv_heads, head_dim
        self._page_bytes = support.page_bytes(format, *page_shape, v_head_dim=v_head_dim)
        self.num_pages = int32("num_pages", num_pages)
        if self.num_pages < 1:
            raise ValueError(f"num_pages is {num_pages}, but a cache needs at least 1")
        self.format, self.device = format, check_device(device)
        self.page_size, self.kv_heads, self.head_dim = map(int, page_shape)
        self.v_head_dim = value_dim(head_dim, v_head_dim)
        self._shape = {
            "format": support.format_id(format),
            "page_size": self.page_size,
            "kv_heads": self.kv_heads,
            "head_dim": self.head_dim,
            "v_head_dim": self.v_head_dim,
        }

    def _bind(self, data: Tensor, calibration: Calibration | None) -> None:
        offset = gain = None
        if support.is_packed(self.format):
            shape = self.kv_heads, self.head_dim
            offset = torch.empty(shape, dtype=torch.float32, device=self.device)
            gain = torch.empty_like(offset)
        self._pages = own_pages(data, offset, gain, self._shape)
        self.set_calibration(calibration)
        if self.format == "int4":
            _announce_int4()

    def _check_calibration(self, calibration: Calibration | None) -> None:
        if calibration is None:
            return
        if not isinstance(calibration, Calibration):
            raise TypeError(f"calibration must be a Calibration, not {type(calibration).__name__}")
        if not support.is_packed(self.format):
            raise ValueError(f"format {self.format} takes no calibration: only packed formats do")
        if calibration.offset.shape != (self.kv_heads, self.head_dim):
            raise ValueError(
                f"the calibration has shape {list(calibration.offset.shape)}, but the cache has "
                f"[kv_heads, head_dim] = {[self.kv_heads, self.head_dim]}"
            )
        value_gain = calibration.value_gain
        if value_gain is not None and value_gain.shape != (self.kv_heads, self.v_head_dim):
            raise ValueError(
                f"the calibration's value_gain has shape {list(value_gain.shape)}, but the cache "
                f"has [kv_heads, v_head_dim] = {[self.kv_heads, self.v_head_dim]}"
            )

    def _scale(self, name: str, scale: Tensor | float | None) -> Tensor | None:
        if scale is None:
            return None
        if not isinstance(scale, Tensor):
            limits = torch.finfo(torch.float32)
            if not limits.tiny <= real(name, scale) <= limits.max:
                raise ValueError(f"{name} is {scale}, but must be a positive float32")
            return torch.full((1,), scale, dtype=torch.float32, device=self.device)

        # A converted copy would miss later changes, so the tensor must be usable as it is.
        if scale.dtype != torch.float32:
            raise ValueError(f"{name} has dtype {scale.dtype}, not torch.float32")
        if scale.device != self.device:
            raise ValueError(f"{name} is on device {scale.device}, but k is on {self.device}")
        if scale.numel() not in (1, self.kv_heads):
            raise ValueError(
                f"{name} has shape {list(scale.shape)}, but needs 1 element or one for each of "
                f"{self.kv_heads} KV heads"
            )
        scale = scale.detach().squeeze()
        if scale.stride() == (0,):
            return scale[0]
        if not scale.is_contiguous():
            raise ValueError(f"{name} must be contiguous, but has strides {scale.stride()}")
        return scale


def _append(pages: Pages, k: Tensor, v: Tensor, slots: Tensor) -> None:
    device, cache = pages[0].device, cache_struct(pages)
    call = Arguments(device)
    keys, tokens = call.rows("k", k), call.tokens
    values = call.rows("v", v)
    at = call.array("slots", slots, int64, (tokens,), "tokens")
    library().thrud_append(context(device), addressof(cache), keys, values, at)


def _read(pages: Pages, slots: Tensor, k: Tensor, v: Tensor) -> None:
    device, cache = pages[0].device, cache_struct(pages)
    call = Arguments(device)
    at = call.array("slots", slots, int64, k.shape[:1], "tokens")
    library().thrud_read(
        context(device), addressof(cache), at, call.rows("k", k), call.rows("v", v)
    )


def _expand(pages: Pages, page_table: Tensor, spans: Tensor, k: Tensor, v: Tensor) -> None:
    call, cache = Arguments(pages[0].device), cache_struct(pages)
    requests, table, table_stride, max_pages = call.page_table(page_table)
    require_tensor("spans", spans)
    args = structs.ExpandArgs(
        spans=call.array("spans", spans, torch.int32, (*spans.shape[:1], 4), "count, 4"),
        span_count=int32("the number of spans", spans.numel() // 4),
        cache=addressof(cache),
        page_table=table,
        page_table_stride=table_stride,
        requests=requests,
        max_pages=max_pages,
        k=call.rows("k", k, True),
        v=call.rows("v", v, True),
    )
    library().thrud_expand(context(pages[0].device), addressof(args))


_append_operator = operators.define("_append", _append, writes=("memory", "v_memory"))
_read_operator = operators.define("_read", _read, writes=("k", "v"))
_expand_operator = operators.define("_expand", _expand, writes=("k", "v"))


def _as_pages(data: Tensor, page_bytes: int) -> Tensor:
    """`data` as uint8 [pages, bytes]."""
    if data.ndim == 0 or data.numel() == 0:
        raise ValueError(f"data has shape {list(data.shape)}, which holds no pages")
    if data.ndim == 1:
        if data.nbytes % page_bytes or not data.is_contiguous():
            raise ValueError(
                f"flat data must be contiguous whole pages of {page_bytes} bytes, "
                f"but has {data.nbytes} bytes and stride {data.stride(0)}"
            )
        data = data.view(-1, page_bytes // data.element_size())

    # The order of the engine's axes inside a page does not matter, but gaps between them would.
    data = data.permute(0, *sorted(range(1, data.ndim), key=data.stride, reverse=True))
    if not data[0].is_contiguous():
        raise ValueError(
            f"each page of data must be contiguous, but its strides are {data.stride()}"
        )
    data = data.view(len(data), -1).view(torch.uint8)
    if data.shape[1] < page_bytes:
        raise ValueError(f"a page of data has {data.shape[1]} bytes, but needs {page_bytes}")
    if len(data) > 1 and data.stride(0) < page_bytes:
        raise ValueError(f"the pages of data overlap: their stride is {data.stride(0)} bytes")
    return data


def _check_side(name: str, side: Tensor) -> None:
    require_tensor(name, side)
    if side.ndim != 4:
        raise ValueError(
            f"{name} has shape {list(side.shape)}, not [pages, page_size, kv_heads, head_dim]"
        )
    if side.dtype not in _WRAPPED_FORMATS:
        raise UnsupportedError(
            f"{name} has dtype {side.dtype}, not bfloat16, float16 or float8_e4m3fn"
        )
    if side.stride(3) != 1:
        raise ValueError(f"{name}'s last axis must be contiguous, but has stride {side.stride(3)}")
