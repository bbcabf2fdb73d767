"""Holds work to some of a GPU's SMs. A small grid would not: its blocks would get an SM each."""

import ctypes
import time
from ctypes import byref, c_uint, c_void_p

import torch

from thrud.tools.common.clocks import Call

_CALLS, _ROUNDS = 8, 3

# From cuda.h.
_RESOURCE_BYTES, _SM_COUNT_OFFSET = 512, 96  # Room for a CUdevResource, and its sm.smCount.
_RESOURCE_TYPE_SM = _IGNORE_SM_COSCHEDULING = _GREEN_CTX_DEFAULT_STREAM = _STREAM_NON_BLOCKING = 1


class Partition:
    """A stream in a CUDA green context, which lasts as long as the process."""

    def __init__(self, device: torch.device, sm_count: int) -> None:
        torch.cuda.synchronize(device)
        whole, part = ((ctypes.c_uint64 * (_RESOURCE_BYTES // 8))() for _ in range(2))
        handle, groups = ctypes.c_int(), c_uint(1)
        description, context, stream = c_void_p(), c_void_p(), c_void_p()
        _call("cuDeviceGet", byref(handle), device.index)
        _call("cuDeviceGetDevResource", handle, whole, _RESOURCE_TYPE_SM)
        split = whole, None, _IGNORE_SM_COSCHEDULING, sm_count
        _call("cuDevSmResourceSplitByCount", part, byref(groups), *split)
        _call("cuDevResourceGenerateDesc", byref(description), part, 1)
        _call("cuGreenCtxCreate", byref(context), description, handle, _GREEN_CTX_DEFAULT_STREAM)
        _call("cuGreenCtxStreamCreate", byref(stream), context, _STREAM_NON_BLOCKING, 0)
        self.sm_count = c_uint.from_buffer(part, _SM_COUNT_OFFSET).value  # It may be rounded up.
        self._stream = torch.cuda.ExternalStream(stream.value or 0, device)
        self._fence = torch.empty(1, device=device)

    def seconds(self, call: Call) -> float:
        """Of one call, which must be long enough to hide its launch."""
        torch.cuda.synchronize()
        rounds = []
        with torch.cuda.stream(self._stream):
            for _ in range(_ROUNDS):
                start = time.perf_counter()
                for index in range(_CALLS):
                    call(index)
                    # Blocks that start early could pair up on an SM that is larger than a board's.
                    self._fence.zero_()
                self._stream.synchronize()
                rounds.append(time.perf_counter() - start)
        return min(rounds) / _CALLS


def clock_hertz() -> float:
    """The current GPU's SM clock, from a kernel that spins for a known count."""
    cycles, times = 10**8, []
    for _ in range(3):
        torch.cuda.synchronize()
        start = time.perf_counter()
        torch.cuda._sleep(cycles)
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return cycles / min(times)


def _call(name: str, *arguments: object) -> None:
    function = getattr(ctypes.CDLL("libcuda.so.1"), name, None)
    if function is None:
        raise OSError("holding work to some SMs needs a driver for CUDA 12.5 or later")
    if status := function(*arguments):
        raise OSError(f"cannot hold work to some of this GPU's SMs: {name} gave error {status}")
