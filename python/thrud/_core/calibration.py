"""The transform that a packed cache applies to keys and values, and how it is fitted."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from ctypes import byref

import torch
from torch import Tensor

from thrud._core.arguments import Arguments, context, require_tensor
from thrud._core.device import Device, check_device
from thrud._core.native import Struct, library, structs
from thrud._core.scalars import int32, value_dim
from thrud._core.support import check_layer

# Kept outside CalibrationSums, which could otherwise be neither copied nor pickled.
_SUMS_LOCK = threading.Lock()
_last_streams: weakref.WeakKeyDictionary[object, torch.cuda.Stream] = weakref.WeakKeyDictionary()


class Calibration:
    """One layer's `offset` and `gain`: float32 [kv_heads, head_dim], on the CPU.

    A packed cache stores `(k - offset) / gain`, rotated, and attention undoes that exactly. So a
    calibration changes only how much rounding costs, never what attention means.

    Values are stored as `v / value_gain`, which is [kv_heads, v_head_dim], or None if all are 1.
    """

    value_gain: Tensor | None = None

    def __init__(self, offset: Tensor, gain: Tensor, value_gain: Tensor | None = None) -> None:
        self.offset, self.gain = _channels("offset", offset), _gains("gain", gain)
        if self.gain.shape != self.offset.shape:
            raise ValueError(f"gain has shape {list(gain.shape)}, but offset {list(offset.shape)}")
        if value_gain is not None:
            value_gain = _gains("value_gain", value_gain)
            if len(value_gain) != len(gain):
                raise ValueError(f"value_gain has {len(value_gain)} KV heads, but gain {len(gain)}")
            self.value_gain = None if (value_gain == 1).all() else value_gain

    @classmethod
    def fit(cls, q: Tensor, k: Tensor, v: Tensor | None = None) -> Calibration:
        """Fits to one layer's samples, each [tokens, heads, head_dim], taken after RoPE.

        A few hundred tokens are enough, if their positions spread over those to be served.
        Without `v`, there is no value gain.
        """
        kv_heads, head_dim = _head_shape("k", k)
        v_head_dim = None if v is None else _head_shape("v", v)[1]
        sums = CalibrationSums(kv_heads, head_dim, v_head_dim=v_head_dim, device=k.device)
        sums.add(q, k, v)
        return sums.fit()

    def share(self, heads: slice) -> Calibration:
        """The part for these KV heads, as one GPU has under tensor parallelism."""
        value_gain = None if self.value_gain is None else self.value_gain[heads]
        return Calibration(self.offset[heads], self.gain[heads], value_gain)

    @classmethod
    def join(cls, shares: Sequence[Calibration]) -> Calibration:
        """The heads of all these, in order."""
        gains = [share.value_gain for share in shares]
        value_gain = None
        if widths := [gain.shape[1] for gain in gains if gain is not None]:
            ones = [share.gain.new_ones(len(share.gain), widths[0]) for share in shares]
            pairs = zip(gains, ones, strict=True)
            value_gain = torch.cat([one if gain is None else gain for gain, one in pairs])
        offset = torch.cat([share.offset for share in shares])
        return cls(offset, torch.cat([share.gain for share in shares]), value_gain)

    def __repr__(self) -> str:
        heads, channels = self.offset.shape
        values = "" if self.value_gain is None else ", with a value gain"
        return f"<Calibration of {heads} KV heads x {channels} channels{values}>"


class CalibrationSums:
    """Running sums over one layer's samples, to fit a calibration without keeping them."""

    def __init__(
        self, kv_heads: int, head_dim: int, *, v_head_dim: int | None = None, device: Device = "cpu"
    ) -> None:
        shape = int32("kv_heads", kv_heads), int32("head_dim", head_dim)
        if min(shape) < 1:
            raise ValueError(f"kv_heads and head_dim must be positive, but are {shape}")
        if (v_head_dim := value_dim(head_dim, v_head_dim)) < 1:
            raise ValueError(f"v_head_dim must be positive, but is {v_head_dim}")
        self._sums = torch.empty(3, *shape, dtype=torch.float64, device=check_device(device))
        self._value_sums = self._sums.new_empty(3, shape[0], v_head_dim)
        self._key_count = self._query_count = self._value_count = 0
        with self._in_turn():
            self._sums.zero_()
            self._value_sums.zero_()

    @property
    def tokens(self) -> int:
        """How many tokens' keys have been added."""
        return self._key_count

    def add(
        self, q: Tensor | None = None, k: Tensor | None = None, v: Tensor | None = None
    ) -> None:
        """Adds samples of any of q, k and v: [tokens, heads, head_dim], taken after RoPE."""
        device = self._sums.device
        call = Arguments(device, "the calibration")
        nothing = self._sums.new_empty(0, *self._sums.shape[1:], dtype=torch.bfloat16)
        queries = call.rows("q", nothing if q is None else q)
        keys = call.rows("k", nothing if k is None else k)
        if v is not None:
            values, heads = call.rows("v", v), self._value_sums.shape[1:]
            if v.shape[1:] != heads:  # C would call it k.
                raise ValueError(
                    f"v has shape {list(v.shape)}, but [kv_heads, v_head_dim] is {list(heads)}"
                )
            # Here, so that a refusal names v and comes before k is added.
            check_layer("fp6", kv_heads=heads[0], head_dim=self._sums.shape[2], v_head_dim=heads[1])
        with self._in_turn():
            sums = _struct(self._sums, self._key_count, self._query_count)
            library().thrud_calibration_add(context(device), byref(sums), queries, keys)
            self._key_count, self._query_count = sums.key_count, sums.query_count
            if v is not None:
                sums = _struct(self._value_sums, self._value_count)
                library().thrud_calibration_add(context(device), byref(sums), None, values)
                self._value_count = sums.key_count

    def fit(self) -> Calibration:
        """The calibration for all samples so far, which must be two tokens at least."""
        with self._in_turn():
            keys, values = (x.to("cpu", copy=True) for x in (self._sums, self._value_sums))
            key_sums = _struct(keys, self._key_count, self._query_count)
            value_sums = _struct(values, self._value_count)
        offset, gain = torch.empty_like(keys[:2], dtype=torch.float32)
        library().thrud_calibration_fit(byref(key_sums), offset.data_ptr(), gain.data_ptr())
        value_gain = torch.ones_like(values[0], dtype=torch.float32)
        if value_sums.key_count:
            library().thrud_calibration_fit_values(byref(value_sums), value_gain.data_ptr())
        return Calibration(offset, gain, value_gain)

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[None]:
        """Orders uses of the sums: between threads, and on a GPU between streams."""
        with _SUMS_LOCK:
            if self._sums.is_cuda:
                stream = torch.cuda.current_stream(self._sums.device)
                last = _last_streams.get(self, stream)
                if last != stream:
                    stream.wait_stream(last)
                _last_streams[self] = stream
            yield


def _struct(sums: Tensor, key_count: int, query_count: int = 0) -> Struct:
    _, kv_heads, head_dim = sums.shape
    return structs.CalibrationSums(
        kv_heads=kv_heads,
        head_dim=head_dim,
        key_count=key_count,
        query_count=query_count,
        sums=sums.data_ptr(),
    )


def _head_shape(name: str, samples: Tensor) -> tuple[int, int]:
    require_tensor(name, samples)
    if samples.ndim != 3:
        raise ValueError(
            f"{name} has shape {list(samples.shape)}, not [tokens, kv_heads, head_dim]"
        )
    return samples.shape[1], samples.shape[2]


def _gains(name: str, values: Tensor) -> Tensor:
    gains = _channels(name, values)
    if (least := gains.min().item()) < torch.finfo(torch.float32).tiny:
        raise ValueError(f"every {name} must be positive, but one is {least}")
    return gains


def _channels(name: str, values: Tensor) -> Tensor:
    require_tensor(name, values)
    if values.ndim != 2 or values.numel() == 0:
        raise ValueError(f"{name} has shape {list(values.shape)}, not [kv_heads, head_dim]")
    values = values.detach().to("cpu", torch.float32).clone(memory_format=torch.contiguous_format)
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite in float32, but holds NaN or infinity")
    return values
