"""Switches a model to Thrud, or leaves it exactly as it was."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
import transformers
from packaging.version import Version
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

import thrud
from thrud import UnsupportedError
from thrud._files import calibration_file
from thrud._files.reading import BadFileError
from thrud.integrations.common.swaps import HEAD_FORMATS
from thrud.integrations.transformers.attention import STORAGE, paged_attention
from thrud.integrations.transformers.cache import PagedLayer, Storage, adopt
from thrud.integrations.transformers.calibration import (
    CALIBRATING,
    calibrate,
    calibrating_attention,
    identify,
    input_device,
    layer_key,
    local_tokenizer,
)
from thrud.integrations.transformers.step import describe_step
from thrud.integrations.transformers.weights import swap

Model = TypeVar("Model", bound=torch.nn.Module)

_IMPLEMENTATION = "thrud"
_OLDEST_TRANSFORMERS = "5.17"
_REFUSED_SETTINGS = {
    "is_encoder_decoder": "it is an encoder-decoder model",
    "add_cross_attention": "it has cross-attention",
    "attention_chunk_size": "its attention is chunked",
    "kv_lora_rank": "it caches a latent in place of K and V",
    "num_kv_shared_layers": "its layers share K and V",
    "alibi": "it uses ALiBi",
}


def enable(
    model: Model,
    format: str = "fp6",
    *,
    tokenizer: Any = None,
    calibration: str | os.PathLike[str] | None = None,
    linear: bool = False,
    lm_head: str | None = None,
) -> Model:
    """Makes a transformers model keep K and V in Thrud's pages, and returns it.

    A packed format is calibrated here, on built-in text spread over the positions that the model's
    config allows. `tokenizer` defaults to the one saved with the model; with none, random ids are
    used. Call it again to change the format, or after changing the weights.

    `calibration`, or else THRUD_CALIBRATION, names a file to load instead: one from
    `thrud calibrate`, or Mjolnir's scales. A damaged file, or another model's, is a `ValueError`.

    `linear=True` runs the unquantised linear layers through `thrud.linear`. `lm_head="fp8"`
    converts the output head and frees the original, or warns and keeps it if the error is large.

    Raises `UnsupportedError`, naming the reason, for a model that Thrud cannot serve, and leaves
    that model as it was.
    """
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "get_decoder"):
        raise TypeError(f"thrud.enable takes a transformers model, not {type(model).__name__}")
    if format not in thrud.formats():
        raise ValueError(f"format {format!r} is not one of {', '.join(thrud.formats())}")
    if lm_head is not None and lm_head not in HEAD_FORMATS:
        raise ValueError(f"lm_head is {lm_head!r}, but must be 'fp8' or None")
    file = _named_file(calibration, format)
    with _all_or_nothing(model) as undo:
        _switch(cast(PreTrainedModel, model), format, tokenizer, undo, file=file)
        swap(cast(PreTrainedModel, model), linear, lm_head, tokenizer, undo)
    return model


def fit_layers(
    model: PreTrainedModel, tokenizer: Any, own_tokens: Sequence[Sequence[int]] | None = None
) -> dict[str, thrud.Calibration]:
    """Calibrates afresh for a file, and leaves the model as it was."""
    with _all_or_nothing(model) as undo:
        storages = _switch(model, "fp6", tokenizer, undo, own_tokens=own_tokens)
        undo.close()
    return {layer_key(module): s.calibration for module, s in storages.items() if s.calibration}


def _named_file(path: str | os.PathLike[str] | None, format: str) -> calibration_file.Source | None:
    if not thrud.is_packed(format):
        if path is not None:
            raise ValueError(f"format {format} takes no calibration: only packed formats do")
        return None
    if path is None:
        path = os.environ.get(calibration_file.VARIABLE, "").strip() or None
    return None if path is None else calibration_file.open_file(path)


@contextmanager
def _all_or_nothing(model: torch.nn.Module) -> Iterator[ExitStack]:
    _register()
    with ExitStack() as undo:
        try:
            yield undo
        except (BadFileError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            # A model that does something unforeseen with K, V or its mask fails in its own way.
            reason = error if isinstance(error, ValueError) else f"a trial run failed: {error!r}"
            raise UnsupportedError(
                f"Thrud cannot serve {type(model).__name__}: {reason}"
            ) from error
        undo.pop_all()


def _register() -> None:
    if Version(transformers.__version__) < Version(_OLDEST_TRANSFORMERS):
        raise ImportError(
            f"thrud.enable needs transformers {_OLDEST_TRANSFORMERS} or later, "
            f"not {transformers.__version__}"
        )
    # The bookkeeping is host code, which torch.compile would trace anew for every length.
    mask_function = torch.compiler.disable(describe_step)
    for name, attention in (
        (_IMPLEMENTATION, paged_attention),
        (CALIBRATING, calibrating_attention),
    ):
        AttentionInterface.register(name, torch.compiler.disable(attention))
        AttentionMaskInterface.register(name, mask_function)


def _switch(
    model: PreTrainedModel,
    format: str,
    tokenizer: Any,
    undo: ExitStack,
    *,
    file: calibration_file.Source | None = None,
    own_tokens: Sequence[Sequence[int]] | None = None,
) -> dict[torch.nn.Module, Storage]:
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):
        decoder = model
    _check(model, decoder)
    if tokenizer is None and file is None and thrud.is_packed(format):
        tokenizer = local_tokenizer(model)
    _copy_configs(model, undo)

    with torch.no_grad(), ExitStack() as modes:
        for module in decoder.modules():
            _set(module, "training", False, modes)
        storages = calibrate(decoder, format, tokenizer, file=file, own_tokens=own_tokens)
        if not storages:
            raise UnsupportedError("it has no attention layer that keeps K and V")
        if file is not None:
            file.expect_model(identify(model))
        for module, storage in storages.items():
            _set(module, STORAGE, storage, undo)
        first = next(iter(storages))
        if _adopt_cache not in first._forward_pre_hooks.values():
            undo.callback(first.register_forward_pre_hook(_adopt_cache, with_kwargs=True).remove)
        decoder.config._attn_implementation = _IMPLEMENTATION
        _try_a_cache(decoder, len(storages))
    return storages


def _check(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    for setting, reason in _REFUSED_SETTINGS.items():
        if getattr(model.config, setting, None) or getattr(decoder.config, setting, None):
            raise UnsupportedError(reason)
    if not decoder._can_set_attn_implementation():
        raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
    if not hasattr(model, "hf_device_map"):
        thrud.check_device(decoder.device)


def _copy_configs(model: PreTrainedModel, undo: ExitStack) -> None:
    """The config names the attention function, and other models may have been built from it."""
    copies: dict[int, Any] = {}
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, transformers.PreTrainedConfig):
                _set(module, name, copy.deepcopy(value, copies), undo)


def _set(module: torch.nn.Module, name: str, value: object, undo: ExitStack) -> None:
    if name in vars(module):
        undo.callback(setattr, module, name, getattr(module, name))
    else:
        undo.callback(delattr, module, name)
    setattr(module, name, value)


def _adopt_cache(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Runs before the first attention module, so it sees every cache, whoever made it."""
    if module.config._attn_implementation == _IMPLEMENTATION:
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Cache):
                adopt(argument)


def _try_a_cache(decoder: PreTrainedModel, attention_layers: int) -> None:
    token_ids = torch.tensor([[1, 2]], device=input_device(decoder))
    outputs = decoder(input_ids=token_ids, use_cache=True)
    paged = [
        layer
        for cache in outputs.values()
        if isinstance(cache, Cache)
        for layer in cache.layers
        if isinstance(layer, PagedLayer) and layer.pages is not None
    ]
    if len(paged) != attention_layers:
        raise UnsupportedError("it does not keep each layer's K and V in a transformers Cache")
