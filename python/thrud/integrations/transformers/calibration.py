"""One run of the calibration sample, which also finds a model's attention modules."""

from contextvars import ContextVar
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel

import thrud
from thrud import UnsupportedError
from thrud.integrations.calibration_sample import calibration_sample
from thrud.integrations.transformers.attention import attend, token_rows
from thrud.integrations.transformers.cache import PagedLayer, Storage
from thrud.integrations.transformers.layout import PAGE_SIZE

CALIBRATING = "thrud_calibration"

# Any other tensor that a model gives its attention function, such as a bias, would be ignored.
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
_DEFAULT_POSITIONS = 4096

_run: ContextVar[tuple[str, dict[torch.nn.Module, Storage]]] = ContextVar("thrud_calibration")


def calibrate(
    decoder: PreTrainedModel, format: str, tokenizer: Any
) -> dict[torch.nn.Module, Storage]:
    """Returns the storage of each attention module, in the order that they run."""
    pieces = calibration_sample(
        vocab_size=decoder.config.vocab_size,
        max_positions=getattr(decoder.config, "max_position_embeddings", _DEFAULT_POSITIONS),
        encode=None if tokenizer is None else tokenizer.encode,
    )
    if not thrud.is_packed(format):
        pieces = pieces[:1]  # Nothing to fit: the run only finds the modules.
    device = input_device(decoder)
    token_ids = torch.tensor([piece.token_ids for piece in pieces], device=device)
    starts = torch.tensor([[piece.start] for piece in pieces], device=device)
    positions = starts + torch.arange(token_ids.shape[1], device=device)

    found: dict[torch.nn.Module, Storage] = {}
    decoder.config._attn_implementation = CALIBRATING
    token = _run.set((format, found))
    try:
        decoder(input_ids=token_ids, position_ids=positions, use_cache=False)
    finally:
        _run.reset(token)
    return found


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
    format, found = _run.get()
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
    if thrud.is_packed(format):
        calibration = thrud.Calibration.fit(
            token_rows(query, torch.float32), token_rows(key, torch.float32)
        )
    found[module] = Storage(format, kv_heads, head_dim, calibration)
    return attend(PagedLayer(), found[module], query, key, value, attention_mask, options), None
