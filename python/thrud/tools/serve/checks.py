"""Refuses a start that would fail, and notes each setting that would have no effect."""

import json
from collections.abc import Mapping
from typing import Any

from thrud._files.draft_vocab_file import DraftVocabFile
from thrud._files.reading import reading, user_path
from thrud.integrations.vllm.settings import (
    BACKEND_NAME,
    DTYPE_OF_FORMAT,
    OFF,
    ON,
    PACKED_DTYPES,
    STANDARD_DTYPES,
)
from thrud.tools.common.vllm.config import DRAFT_VOCAB, Config, presets
from thrud.tools.common.vllm.options import lookup
from thrud.tools.serve.variables import check_variables

_EXTRA = "additional-config"


def backend(options: Mapping[str, Any]) -> str | None:
    name = options.get("attention-backend") or lookup(options, "attention-config", "backend")
    return str(name) if name else None


def check_attention(config: Config, options: Mapping[str, Any]) -> bool:
    """Whether the model's attention runs on Thrud."""
    if draft_dtype := lookup(options, "speculative-config", "kv_cache_dtype"):
        _thrud_reads(config, "speculative-config", str(draft_dtype))
    name, dtype = backend(options), str(options.get("kv-cache-dtype", "auto"))
    if name == BACKEND_NAME:
        return _thrud_reads(config, "kv-cache-dtype", dtype)
    if dtype in PACKED_DTYPES and str(name).lower() != "auto":
        place = config.place("kv-cache-dtype")
        raise ValueError(f"{place}: only Thrud reads {dtype}, but the backend is {name!r:.60}")
    if dtype not in PACKED_DTYPES:
        config.notes.append(f"attention runs on the backend {name}, as asked, not on Thrud")
    return dtype in PACKED_DTYPES


def _thrud_reads(config: Config, option: str, dtype: str) -> bool:
    known = "auto", *STANDARD_DTYPES, *PACKED_DTYPES
    if dtype in known:
        return True
    if name := DTYPE_OF_FORMAT.get(dtype):
        raise ValueError(f"{config.place(option)}: vLLM's name for {dtype} is {name}")
    config.notes.append(
        f"{config.place(option)}: Thrud reads {', '.join(known)}, but not {dtype!r:.60}, so that "
        "attention runs on one of vLLM's own backends, if vLLM knows the dtype"
    )
    return False


def check_settings(
    config: Config, options: Mapping[str, Any], variables: Mapping[str, str], *, dry_run: bool
) -> None:
    """Thrud's variables, the keys of --additional-config that win over them, and their files."""
    keys = _additional_keys(config, options)
    config.places |= dict.fromkeys(keys, config.place(_EXTRA))
    settings = {name: value.strip() for name, value in {**variables, **keys}.items()}
    config.notes += check_variables(settings, config.places)
    if settings.get("THRUD_DISABLE", "").casefold() in ON:
        place = config.place("THRUD_DISABLE")
        raise ValueError(f"{place} switches Thrud off: unset it, or run `vllm serve`")

    template = str(options.get("chat-template") or "")
    # vLLM also takes a template's own text, and the name of one that it ships.
    if "/" in template and not set(template) & set("{}\n"):
        _require_file(config.place("chat-template"), template)
    for name in "THRUD_CALIBRATION", "THRUD_LINEAR_TABLE":
        if settings.get(name):
            _require_file(config.place(name), settings[name])
    _check_calibration(config, options, bool(settings.get("THRUD_CALIBRATION")))
    _check_draft_vocab(config, options, settings, dry_run)


def _additional_keys(config: Config, options: Mapping[str, Any]) -> dict[str, str]:
    """Each under the name of its variable."""
    with reading(config.place(_EXTRA)):
        given = options.get(_EXTRA) or {}
        extra = json.loads(given) if isinstance(given, str) else given
        if not isinstance(extra, dict):
            raise ValueError(f"{_EXTRA} must be a map of settings")
    dotted = {k.partition(".")[2]: v for k, v in options.items() if k.startswith(f"{_EXTRA}.")}
    return {
        key.upper() if key.islower() else f"{key} (keys are in lower case)": str(value)
        for key, value in (extra | dotted).items()
        if str(key).lower().startswith("thrud_") and value is not None
    }


def _check_calibration(config: Config, options: Mapping[str, Any], has_file: bool) -> None:
    dtypes = options.get("kv-cache-dtype"), lookup(options, "speculative-config", "kv_cache_dtype")
    packed = any(str(dtype) in PACKED_DTYPES for dtype in dtypes)
    if has_file and not packed:
        config.notes.append("THRUD_CALIBRATION has no effect, as the cache is not a packed one")
    if config.unused_scales:
        instead = "uses THRUD_CALIBRATION" if has_file else "calibrates afresh"
        reason = f"Thrud {instead}" if packed else "the cache is not a packed one"
        scales = ", ".join(config.unused_scales)
        config.notes.append(f"Mjolnir's scales went unused, as {reason}: {scales}")


def _check_draft_vocab(
    config: Config, options: Mapping[str, Any], settings: Mapping[str, str], dry_run: bool
) -> None:
    vocab, size = settings.get(DRAFT_VOCAB, ""), f"{DRAFT_VOCAB}_SIZE"
    if vocab.casefold() in OFF:
        if settings.get(size, "").casefold() not in OFF:
            raise ValueError(f"{config.place(size)} gives a size, but {DRAFT_VOCAB} names no file")
    elif not any(name.startswith(("speculative", "spec-")) for name in options if options[name]):
        config.notes.append(f"{DRAFT_VOCAB} has no effect, as there is no drafter")
    elif config.is_preset and not user_path(vocab).exists():
        remedy = f"thrud draft-vocab --config {next(iter(presets()))} --out {vocab}"
        missing = f"the preset needs {vocab}: run `{remedy}`, or name a file in {DRAFT_VOCAB}"
        if not dry_run:
            raise ValueError(missing)
        config.notes.append(missing)
    else:
        _require_file(config.place(DRAFT_VOCAB), vocab)
        DraftVocabFile(user_path(vocab))


def _require_file(place: str, path: str) -> None:
    with reading(place):
        if not user_path(path).is_file():
            raise ValueError(f"there is no file {path}")
