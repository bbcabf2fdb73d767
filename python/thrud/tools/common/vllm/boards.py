"""What vLLM needs on Orin, Thor and Spark, where its own defaults would fail."""

from collections.abc import Collection
from typing import NamedTuple

_MEMORY_OPTIONS = "gpu-memory-utilization", "device-memory-utilization", "kv-cache-memory"


class Default(NamedTuple):
    name: str  # One of vLLM's options, or in upper case a variable.
    value: str | float
    reason: str


_MEMORY = Default(_MEMORY_OPTIONS[0], 0.8, "the system shares this memory, and needs a fifth")
# Orin loads FlashAttention-2's sm_80 code. Later GPUs need its PTX, which their drivers may refuse.
_NO_FLASH_ATTENTION = "vLLM's FlashAttention-2 may have no code for this GPU"
_OTHER_BACKENDS = (
    Default("THRUD_FALLBACK", "TRITON_ATTN", _NO_FLASH_ATTENTION),
    Default("mm-encoder-attn-backend", "TORCH_SDPA", _NO_FLASH_ATTENTION),
)
_DEFAULTS = {
    "orin": (_MEMORY,),
    "thor": (_MEMORY, *_OTHER_BACKENDS),
    "spark": (_MEMORY, *_OTHER_BACKENDS),
}
# Only on Thor: elsewhere asking for it would switch off FlashInfer's kernel, which vLLM prefers.
_PRESET_DEFAULTS = {
    "thor": (Default("gdn-prefill-backend", "cutedsl", "its linear-attention prefill is opt-in"),)
}


def board_defaults(platform: str, given: Collection[str], *, preset: bool = False) -> list[Default]:
    """Those for which the user set nothing. `given` has the names of options and variables."""
    if any(name.startswith(_MEMORY_OPTIONS) for name in given):
        given = {*given, _MEMORY.name}
    defaults = _DEFAULTS.get(platform, ()) + (_PRESET_DEFAULTS.get(platform, ()) if preset else ())
    return [default for default in defaults if default.name not in given]
