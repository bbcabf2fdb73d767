"""One run of the calibration sample, which also finds a model's attention modules."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AutoTokenizer, PreTrainedModel
from transformers.utils import logging

import thrud
from thrud import UnsupportedError
from thrud._files.calibration_file import Source
from thrud._files.calibration_sample import Snippet, calibration_sample
from thrud._files.identity import Identity, sketch
from thrud.integrations.common.layers import AttentionLayer, obstacle
from thrud.integrations.common.positions import model_positions
from thrud.integrations.transformers.attention import attend, require_step, token_rows
from thrud.integrations.transformers.cache import NewTokens, PagedLayer, Storage
from thrud.integrations.transformers.fallback import attend_as_stock, stock_attention

CALIBRATING = "thrud_calibration"

# Any other tensor that a model gives its attention function, such as a bias, would be ignored.
_KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")
_DEFAULT_POSITIONS = 4096
_SECONDS_BEFORE_PROGRESS = 2


@dataclass(frozen=True)
class Recipe:
    """All that a calibration needs, so that it can be repeated when the weights change."""

    format: str
    snippets: list[Snippet]
    file: Source | None
    stock: str  # "sdpa" or "eager", for the layers that Thrud cannot serve.


@dataclass
class Findings:
    """The attention modules, in the order that they run."""

    served: dict[torch.nn.Module, Storage] = field(default_factory=dict)
    obstacles: dict[Any, str] = field(default_factory=dict)


@dataclass
class _Run:
    recipe: Recipe
    found: Findings
    progress: Any
    layers_done: int = 0
    keys: list[tuple[torch.Tensor, Storage]] = field(default_factory=list)


_run: ContextVar[_Run] = ContextVar("thrud_calibration")


@torch.no_grad()
def calibrate(decoder: PreTrainedModel, recipe: Recipe) -> Findings:
    snippets = recipe.snippets
    if recipe.file is not None or not thrud.is_packed(recipe.format):
        snippets = snippets[:1]  # Nothing to fit: the run only finds the modules.
    inputs = as_batch(snippets, input_device(decoder))
    inputs["input_ids"] %= decoder.config.vocab_size  # It may have shrunk since the sample was cut.
    with ExitStack() as after:
        after.enter_context(evaluating(decoder))
        progress = logging.tqdm(
            desc="Calibrating Thrud's cache",
            total=decoder.config.num_hidden_layers,
            unit="layer",
            delay=_SECONDS_BEFORE_PROGRESS,
            leave=False,
        )
        run = _Run(recipe, Findings(), after.enter_context(progress))
        after.callback(_run.reset, _run.set(run))
        config = decoder.config
        after.callback(setattr, config, "_attn_implementation", config._attn_implementation)
        config._attn_implementation = CALIBRATING
        decoder(**inputs, use_cache=False)
    return run.found


@contextmanager
def evaluating(model: torch.nn.Module) -> Iterator[None]:
    """As `model.eval()`, but each module gets its own mode back."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True


def sample(
    decoder: PreTrainedModel, tokenizer: Any, own_tokens: Sequence[Sequence[int]] | None = None
) -> list[Snippet]:
    return calibration_sample(
        vocab_size=decoder.config.vocab_size,
        max_positions=max_positions(decoder.config),
        encode=None if tokenizer is None else tokenizer.encode,
        own_tokens=own_tokens,
    )


def max_positions(config: Any) -> int:
    return model_positions(config) or _DEFAULT_POSITIONS


def as_batch(snippets: Sequence[Snippet], device: torch.device) -> dict[str, torch.Tensor]:
    token_ids = torch.tensor([snippet.token_ids for snippet in snippets], device=device)
    starts = torch.tensor([[snippet.start] for snippet in snippets], device=device)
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
    """Fits the module's storage to its q, k and v, then attends as it will from now on."""
    run, step = _run.get(), require_step(attention_mask)
    if module in run.found.served or module in run.found.obstacles:
        raise UnsupportedError("a layer attends more than once in a forward call")
    if step.spans is not None:
        raise UnsupportedError("its attention over text is not causal")
    done = (getattr(module, "layer_idx", None) or 0) + 1
    run.progress.update(done - run.layers_done)
    run.layers_done = done

    if reason := _obstacle(query, key, value, options, run.recipe.format):
        run.found.obstacles[module] = reason
        attention = stock_attention(module, run.recipe.stock)
        return attend_as_stock(attention, module, query, key, value, step, options)
    # A layer that shares an earlier one's K and V is given the very same tensor.
    storage = next((shared for earlier, shared in run.keys if earlier is key), None)
    if storage is None:
        storage = _fit(module, query, key, value, run.recipe)
        run.keys.append((key, storage))
    run.found.served[module] = storage
    return attend(NewTokens(PagedLayer(), key, value), storage, query, step, options), None


def _obstacle(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    options: dict[str, Any],
    format: str,
) -> str | None:
    """Words that complete "Thrud cannot serve", judged by what the layer really passes."""
    for name, option in options.items():
        if isinstance(option, torch.Tensor) and name not in _KNOWN_TENSORS:
            return f"attention that takes {name}"
    layer = AttentionLayer(query.shape[1], key.shape[1], key.shape[3], value.shape[3])
    return obstacle(layer, format)


def _fit(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    recipe: Recipe,
) -> Storage:
    kv_heads, head_dim, v_head_dim = key.shape[1], key.shape[3], value.shape[3]
    calibration = None
    if recipe.file is not None:
        calibration = recipe.file.layer(
            layer_key(module), kv_heads=kv_heads, head_dim=head_dim, v_head_dim=v_head_dim
        )
    elif thrud.is_packed(recipe.format):
        q, k, v = (token_rows(states, torch.float32) for states in (query, key, value))
        calibration = thrud.Calibration.fit(q, k, v)
    return Storage(recipe.format, kv_heads, head_dim, v_head_dim, calibration)
