"""The plugin's names and options. Imports neither torch nor vLLM."""

import logging
import os
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from vllm.config import VllmConfig

BACKEND_NAME = "THRUD"

# Each is a key of --additional-config and, in upper case, an environment variable.
CALIBRATION_FILE = "thrud_calibration"
FALLBACK_BACKEND = "thrud_fallback"
PREFILL = "thrud_prefill"
LINEAR = "thrud_linear"
LM_HEAD = "thrud_lm_head"
DRAFT_VOCAB = "thrud_draft_vocab"
DRAFT_VOCAB_SIZE = "thrud_draft_vocab_size"
WEIGHT_OPTIONS = LINEAR, LM_HEAD, DRAFT_VOCAB, DRAFT_VOCAB_SIZE

# How `thrud calibrate` hands a user's text to the workers. Not for users.
OWN_TOKENS = "_thrud_calibration_tokens"


class PackedDtype(NamedTuple):
    name: str  # For --kv-cache-dtype.
    format: str  # Thrud's name.
    storage: str  # A one-byte torch dtype. vLLM's cache specs have no name, so each needs its own.


PACKED_DTYPES = {
    dtype.name: dtype
    for dtype in [
        PackedDtype("fp6_e2m3", "fp6", "uint8"),
        PackedDtype("thrud_k6v4", "k6v4", "int8"),
        PackedDtype("thrud_int4", "int4", "float8_e5m2"),
    ]
}

STANDARD_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "fp8": "fp8", "fp8_e4m3": "fp8"}
DTYPE_OF_FORMAT = {format: name for name, format in reversed(STANDARD_DTYPES.items())}
DTYPE_OF_FORMAT |= {dtype.format: name for name, dtype in PACKED_DTYPES.items()}

ON = "1", "true", "yes", "on"
OFF = "", "0", "false", "no", "off", "none"


def cache_format(cache_dtype: str | None, model_dtype: object) -> str | None:
    """Thrud's format for one of vLLM's cache dtypes, or None if it has none."""
    if cache_dtype in (None, "auto"):
        cache_dtype = str(model_dtype).removeprefix("torch.")
    if cache_dtype in PACKED_DTYPES:
        return PACKED_DTYPES[cache_dtype].format
    return STANDARD_DTYPES.get(str(cache_dtype))


def packed_dtype(config: "VllmConfig") -> str | None:
    """The packed cache dtype of the model or its drafter, if either has one."""
    names = [
        config.cache_config.cache_dtype,
        getattr(config.speculative_config, "kv_cache_dtype", None),
    ]
    return next((name for name in names if name in PACKED_DTYPES), None)


def fits_calibration(config: "VllmConfig") -> bool:
    return packed_dtype(config) is not None and option(config, CALIBRATION_FILE) is None


def is_thrud(backend: object) -> bool:
    return getattr(backend, "name", None) == BACKEND_NAME


def selects_thrud(config: "VllmConfig") -> bool:
    backends = [
        config.attention_config.backend,
        getattr(config.speculative_config, "attention_backend", None),
        *(config.attention_config.backend_per_kind or {}).values(),
    ]
    return any(map(is_thrud, backends)) or packed_dtype(config) is not None


def option(config: "VllmConfig", key: str) -> str | None:
    """A key in the configuration, even an empty one, overrides the variable."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    return str(extra.get(key, os.environ.get(key.upper())) or "").strip() or None


def weight_option(config: "VllmConfig", key: str) -> str | None:
    """None if it is unset or off. A false or 0 in the configuration overrides the variable."""
    extra = config.additional_config if isinstance(config.additional_config, dict) else {}
    value = str(extra.get(key, os.environ.get(key.upper(), ""))).strip()
    off = ("", "none") if key == DRAFT_VOCAB_SIZE else OFF
    return None if value.casefold() in off else value


def swaps_weights(config: "VllmConfig") -> bool:
    return any(weight_option(config, key) for key in WEIGHT_OPTIONS)


def switch(variable: str, *, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().casefold()
    if value in ON:
        return True
    if value in ("0", "false", "no", "off"):
        return False
    if value:
        message = "%s is %r, which is neither 0 nor 1, so it is ignored"
        logging.getLogger("vllm.thrud").warning(message, variable, value)
    return default
