"""One run of the calibration sample, which also finds a model's attention modules."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer, PreTrainedModel

import thrud
from thrud import UnsupportedError
from thrud._files.calibration_file import Source
from thrud._files.calibration_sample import Piece, calibration_sample
from thrud._files.identity import Identity, sketch
from thrud._files.own_sample import spread
from thrud.integrations.common.positions import model_positions
from thrud.integrations.transformers.attention import attend, token_rows
from thrud.integrations.transformers.cache import PagedLayer, Storage
from thrud.integrations.transformers.layout import PAGE_SIZE

CALIBRATING = "thrud_calibration"

# Any other tensor that a model gives its attention function, such as a bias, would be ignored.
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
_DEFAULT_POSITIONS = 4096


class _Run(NamedTuple):
    format: str
    file: Source | None
    found: dict[torch.nn.Module, Storage]


_run: ContextVar[_Run] = ContextVar("thrud_calibration")


def calibrate(
    decoder: PreTrainedModel,
    format: str,
    tokenizer: Any,
    *,
    file: Source | None = None,
    own_tokens: Sequence[Sequence[int]] | None = None,
) -> dict[torch.nn.Module, Storage]:
    """Returns the storage of each attention module, in the order that they run."""
    pieces = sample(decoder, tokenizer, own_tokens)
    if file is not None or not thrud.is_packed(format):
        pieces = pieces[:1]  # Nothing to fit: the run only finds the modules.
    run = _Run(format, file, {})
    decoder.config._attn_implementation = CALIBRATING
    token = _run.set(run)
    try:
        decoder(**as_batch(pieces, input_device(decoder)), use_cache=False)
    finally:
        _run.reset(token)
    return run.found


def sample(
    decoder: PreTrainedModel, tokenizer: Any, own_tokens: Sequence[Sequence[int]] | None = None
) -> list[Piece]:
    positions = max_positions(decoder.config)
    if own_tokens is not None:
        return spread(own_tokens, positions)
    return calibration_sample(
        vocab_size=decoder.config.vocab_size,
        max_positions=positions,
        encode=None if tokenizer is None else tokenizer.encode,
    )


def max_positions(config: Any) -> int:
    return model_positions(config) or _DEFAULT_POSITIONS


def as_batch(pieces: Sequence[Piece], device: torch.device) -> dict[str, torch.Tensor]:
    token_ids = torch.tensor([piece.token_ids for piece in pieces], device=device)
    starts = torch.tensor([[piece.start] for piece in pieces], device=device)
    positions = starts + torch.arange(token_ids.shape[1], device=device)
    return {"input_ids": token_ids, "position_ids": positions}


def layer_key(module: torch.nn.Module) -> str:
    """An attention module's name in a calibration file."""
    return f"layers.{module.layer_idx}"


def identify(model: PreTrainedModel) -> Identity:
    layers = model.config.get_text_config(decoder=True).num_hidden_layers
    return Identity(model.name_or_path or "", layers, sketch(model.named_parameters()))


def input_device(decoder: PreTrainedModel) -> torch.device:
    # Offloaded weights are on "meta", and their hooks fetch inputs from wherever they are.
    return torch.device("cpu") if decoder.device.type == "meta" else decoder.device


def local_tokenizer(model: PreTrainedModel) -> Any:
    """The tokenizer saved beside the model, if it is on this machine and has no code to run."""
    if not model.name_or_path:
        return None
    try:
        return AutoTokenizer.from_pretrained(
            model.name_or_path, local_files_only=True, trust_remote_code=False
        )
    except Exception:  # Each tokenizer class reports missing files in its own way.
        return None


def calibrating_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Fits the module's storage to its q and k, then attends as it will from now on."""
    format, file, found = _run.get()
    _, kv_heads, _, head_dim = key.shape
    if module in found:
        raise UnsupportedError("a layer attends more than once in a forward call")
    if value.shape != key.shape:
        raise UnsupportedError(f"V's head_dim ({value.shape[3]}) differs from K's ({head_dim})")
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS:
            raise UnsupportedError(f"its attention takes {name}, which Thrud's does not")
    thrud.page_bytes(format, PAGE_SIZE, kv_heads, head_dim)  # Refuses a shape, naming the limit.

    calibration = None
    if file is not None:
        calibration = file.layer(layer_key(module), kv_heads=kv_heads, head_dim=head_dim)
    elif thrud.is_packed(format):
        calibration = thrud.Calibration.fit(
            token_rows(query, torch.float32), token_rows(key, torch.float32)
        )
    found[module] = Storage(format, kv_heads, head_dim, calibration)
    return attend(PagedLayer(), found[module], query, key, value, attention_mask, options), None
