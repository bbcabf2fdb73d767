"""The transform that a packed cache applies to keys, and how it is fitted."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator
from ctypes import byref

import torch
from torch import Tensor

from thrud._core.arguments import Arguments, context, require_tensor
from thrud._core.device import Device, check_device
from thrud._core.native import Struct, library, structs
from thrud._core.scalars import int32

# Kept outside CalibrationSums, which could otherwise be neither copied nor pickled.
_SUMS_LOCK = threading.Lock()
_last_streams: weakref.WeakKeyDictionary[object, torch.cuda.Stream] = weakref.WeakKeyDictionary()


class Calibration:
    """One layer's `offset` and `gain`: float32 [kv_heads, head_dim], on the CPU.

    A packed cache stores `(k - offset) / gain`, rotated, and attention undoes that exactly. So a
    calibration changes only how much rounding costs, never what attention means.
    """

    def __init__(self, offset: Tensor, gain: Tensor) -> None:
        self.offset, self.gain = _channels("offset", offset), _channels("gain", gain)
        if self.gain.shape != self.offset.shape:
            raise ValueError(f"gain has shape {list(gain.shape)}, but offset {list(offset.shape)}")
        if (least := self.gain.min().item()) < torch.finfo(torch.float32).tiny:
            raise ValueError(f"every gain must be positive, but one is {least}")

    @classmethod
    def fit(cls, q: Tensor, k: Tensor) -> Calibration:
        """Fits to one layer's samples, each [tokens, heads, head_dim], taken after RoPE.

        A few hundred tokens are enough, if their positions spread over those to be served.
        """
        require_tensor("k", k)
        if k.ndim != 3:
            raise ValueError(f"k has shape {list(k.shape)}, not [tokens, kv_heads, head_dim]")
        sums = CalibrationSums(k.shape[1], k.shape[2], device=k.device)
        sums.add(q, k)
        return sums.fit()

    def __repr__(self) -> str:
        return f"<Calibration of {self.offset.shape[0]} KV heads x {self.offset.shape[1]} channels>"


class CalibrationSums:
    """Running sums over one layer's samples, to fit a calibration without keeping them."""

    def __init__(self, kv_heads: int, head_dim: int, *, device: Device = "cpu") -> None:
        self._shape = int32("kv_heads", kv_heads), int32("head_dim", head_dim)
        if min(self._shape) < 1:
            raise ValueError(f"kv_heads and head_dim must be positive, but are {self._shape}")
        self._sums = torch.empty(3, *self._shape, dtype=torch.float64, device=check_device(device))
        self._key_count = self._query_count = 0
        with self._in_turn():
            self._sums.zero_()

    @property
    def tokens(self) -> int:
        """How many tokens' keys have been added."""
        return self._key_count

    def add(self, q: Tensor | None = None, k: Tensor | None = None) -> None:
        """Adds samples of q, of k or of both: [tokens, heads, head_dim], taken after RoPE."""
        call = Arguments(self._sums.device, "the calibration")
        nothing = self._sums.new_empty(0, *self._shape, dtype=torch.bfloat16)
        queries = call.rows("q", nothing if q is None else q)
        keys = call.rows("k", nothing if k is None else k)
        with self._in_turn():
            sums = self._struct(self._sums)
            library().thrud_calibration_add(context(self._sums.device), byref(sums), queries, keys)
            self._key_count, self._query_count = sums.key_count, sums.query_count

    def fit(self) -> Calibration:
        """The calibration for all samples so far, which must be two tokens at least."""
        with self._in_turn():
            host = self._sums.to("cpu", copy=True)
            sums = self._struct(host)
        offset, gain = torch.empty(2, *self._shape, dtype=torch.float32, device="cpu")
        library().thrud_calibration_fit(byref(sums), offset.data_ptr(), gain.data_ptr())
        return Calibration(offset, gain)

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

    def _struct(self, sums: Tensor) -> Struct:
        kv_heads, head_dim = self._shape
        return structs.CalibrationSums(
            kv_heads=kv_heads,
            head_dim=head_dim,
            key_count=self._key_count,
            query_count=self._query_count,
            sums=sums.data_ptr(),
        )


def _channels(name: str, values: Tensor) -> Tensor:
    require_tensor(name, values)
    if values.ndim != 2 or values.numel() == 0:
        raise ValueError(f"{name} has shape {list(values.shape)}, not [kv_heads, head_dim]")
    values = values.detach().to("cpu", torch.float32).clone(memory_format=torch.contiguous_format)
    if not values.isfinite().all():
        raise ValueError(f"{name} must be finite in float32, but holds NaN or infinity")
    return values
