"""The switches, checked before anything is loaded."""

import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from vllm.config import VllmConfig

import thrud
from thrud._files.draft_vocab_file import DEFAULT_SIZE, DraftVocabFile
from thrud._files.reading import user_path
from thrud.integrations.common.swaps import HEAD_FORMATS
from thrud.integrations.vllm.settings import (
    DRAFT_VOCAB,
    DRAFT_VOCAB_SIZE,
    LINEAR,
    LM_HEAD,
    WEIGHT_OPTIONS,
    weight_option,
)

_FINGERPRINT = "thrud_draft_vocab_fingerprint"
_ALWAYS = "always"
_HEADLESS_METHODS = ("ngram", "ngram_gpu", "suffix", "extract_hidden_states")


class DraftVocab(NamedTuple):
    path: Path
    tokens: list[int]
    vocab_size: int
    default_size: bool


class Options(NamedTuple):
    linear: bool
    timed: bool  # Whether a layer is swapped only where it is measured to be faster.
    head_format: str | None
    draft_vocab: DraftVocab | None  # None without a drafter, whatever was asked.


def configure(config: VllmConfig) -> Options:
    """Safe to repeat: the front end calls it to fail early, and each worker to be sure."""
    linear = _choice(config, LINEAR, ("1", _ALWAYS), synonyms=("true", "yes", "on"))
    options = Options(
        linear=linear is not None,
        timed=linear != _ALWAYS,
        head_format=_choice(config, LM_HEAD, HEAD_FORMATS),
        draft_vocab=_draft_vocab(config),
    )
    if (options.head_format or options.draft_vocab) and config.weight_transfer_config is not None:
        raise stale_copy("--weight-transfer-config")
    _record(config, options)
    return options


def cannot_trim(drafter: str, reason: str) -> thrud.UnsupportedError:
    return thrud.UnsupportedError(
        f"Thrud cannot trim the vocabulary of the drafter {drafter}: {reason}. "
        "Unset THRUD_DRAFT_VOCAB."
    )


def stale_copy(feature: str) -> thrud.UnsupportedError:
    return thrud.UnsupportedError(
        f"Thrud's copy of the lm_head is made once, so it cannot follow {feature}. "
        "Unset THRUD_LM_HEAD and THRUD_DRAFT_VOCAB."
    )


def _choice(
    config: VllmConfig, key: str, values: tuple[str, ...], synonyms: tuple[str, ...] = ()
) -> str | None:
    value = weight_option(config, key)
    if value is not None and value.casefold() not in (*values, *synonyms):
        raise ValueError(f"{key.upper()} is {value!r}, but must be {', '.join(values)} or 0")
    return value and value.casefold()


def _draft_vocab(config: VllmConfig) -> DraftVocab | None:
    path, speculation = weight_option(config, DRAFT_VOCAB), config.speculative_config
    size = _size(config)
    if path is None and size:
        raise ValueError("THRUD_DRAFT_VOCAB_SIZE is set, but THRUD_DRAFT_VOCAB names no file")
    if path is None or speculation is None:
        return None
    if speculation.method in _HEADLESS_METHODS:
        raise cannot_trim(speculation.method, "it has no lm_head")
    if getattr(speculation, "draft_lm_head_quantization", None):
        reason = "draft_lm_head_quantization repacks its head (THRUD_LM_HEAD does not)"
        raise cannot_trim(speculation.method, reason)
    file, model = DraftVocabFile(user_path(path).absolute()), config.model_config
    file.expect_model(model.model, model.served_model_name)
    vocab_size = model.get_vocab_size()
    tokens = file.keep(DEFAULT_SIZE if size is None else size, vocab_size=vocab_size)
    return DraftVocab(file.path, tokens, vocab_size, default_size=size is None)


def _size(config: VllmConfig) -> int | None:
    text = weight_option(config, DRAFT_VOCAB_SIZE)
    if text is None:
        return None
    match = re.fullmatch(r"(\d{1,9})(k?)", text.casefold())
    if not match:
        raise ValueError(
            f"THRUD_DRAFT_VOCAB_SIZE is {text!r}, but must be a number of tokens such as 32768 or "
            "32K, or 0 for the whole file"
        )
    return int(match[1]) * (1024 if match[2] else 1)


def _record(config: VllmConfig, options: Options) -> None:
    """additional_config is in the compile cache's key, and reaches workers on other machines."""
    if not isinstance(config.additional_config, dict):
        raise thrud.UnsupportedError("Thrud needs vLLM's additional_config to be a dict")
    chosen: dict[str, Any] = {key: weight_option(config, key) for key in WEIGHT_OPTIONS}
    if vocab := options.draft_vocab:
        chosen[DRAFT_VOCAB] = str(vocab.path)
        chosen[_FINGERPRINT] = hashlib.sha256(str(sorted(vocab.tokens)).encode()).hexdigest()[:12]
    config.additional_config = config.additional_config | {k: v for k, v in chosen.items() if v}
