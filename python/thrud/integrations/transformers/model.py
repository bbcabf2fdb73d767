"""Switches a model to Thrud, or leaves it exactly as it was."""

import copy
import functools
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface, Cache, PreTrainedModel

import thrud
from thrud import UnsupportedError
from thrud._files import calibration_file
from thrud._files.reading import BadFileError
from thrud.integrations.common.config_layers import attention_layers
from thrud.integrations.common.layers import Feature
from thrud.integrations.common.swaps import HEAD_FORMATS
from thrud.integrations.transformers import hooks
from thrud.integrations.transformers.attention import STORAGE, paged_attention
from thrud.integrations.transformers.cache import PagedLayer
from thrud.integrations.transformers.calibration import (
    CALIBRATING,
    Findings,
    Recipe,
    calibrate,
    calibrating_attention,
    evaluating,
    identify,
    input_device,
    layer_key,
    local_tokenizer,
    sample,
)
from thrud.integrations.transformers.fallback import STOCK_ATTENTION, stock_attention
from thrud.integrations.transformers.hooks import IMPLEMENTATION, WITH_FALLBACK, Enabled
from thrud.integrations.transformers.prefill import choosing_routes
from thrud.integrations.transformers.step import describe_step
from thrud.integrations.transformers.weights import restore, swap

Model = TypeVar("Model", bound=torch.nn.Module)


def enable(
    model: Model,
    format: str = "fp6",
    *,
    tokenizer: Any = None,
    calibration: str | os.PathLike[str] | None = None,
    linear: bool = False,
    lm_head: str | None = None,
    fallback: bool = False,
) -> Model:
    """Makes a transformers model keep K and V in Thrud's pages, and returns it.

    A packed format is calibrated here, on built-in text spread over the positions that the model's
    config allows. `tokenizer` defaults to the one saved with the model; with none, random ids are
    used. Call it again to change the format, or after changing the weights.

    `calibration`, or else THRUD_CALIBRATION, names a file to load instead: one from
    `thrud calibrate`, or Mjolnir's scales. A damaged file, or another model's, is a `ValueError`.

    `linear=True` runs the unquantised linear layers through `thrud.linear`. `lm_head="fp8"`
    converts the output head and frees the original, or warns and keeps it if the error is large.

    With `fallback=True`, a layer that Thrud cannot serve keeps its stock cache, with one warning.

    Raises `UnsupportedError`, naming the reason, for a model that Thrud cannot serve, and leaves
    that model as it was.
    """
    pretrained = _require_model("enable", model)
    if format not in thrud.formats():
        raise ValueError(f"format {format!r} is not one of {', '.join(thrud.formats())}")
    if lm_head is not None and lm_head not in HEAD_FORMATS:
        choices = ", ".join(map(repr, HEAD_FORMATS))
        raise ValueError(f"lm_head is {lm_head!r}, but must be {choices} or None")
    for name, flag in (("linear", linear), ("fallback", fallback)):
        if flag not in (True, False):
            raise TypeError(f"{name} must be True or False, not {flag!r}")
    file = named_calibration(calibration, format)
    with _all_or_nothing(model) as undo:
        found = _switch(pretrained, format, tokenizer, undo, file=file, fallback=fallback)
        swap(pretrained, linear, lm_head, tokenizer, undo)
    if found.obstacles:
        message = f"{_share(found)} keep their stock cache, since they have {_reasons(found)}"
        warnings.warn(f"thrud.enable: {message}", stacklevel=2)
    return model


def disable(model: Model) -> Model:
    """Gives a model back the attention and linear layers that it had, and returns it.

    A head whose original `enable` freed gets its decoded values. Any other model is left alone.
    """
    pretrained = _require_model("disable", model)
    state = hooks.enabled(pretrained)
    if state is None:
        return model
    restore(pretrained)
    decoder = hooks.decoder_of(pretrained)
    if hooks.uses_thrud(decoder):
        decoder.config._attn_implementation = state.previous
    for handle in state.handles:
        handle.remove()
    for module in model.modules():
        for name in (hooks.STATE, hooks.STOCK_LAYERS, STORAGE, STOCK_ATTENTION):
            vars(module).pop(name, None)
    return model


def _require_model(function: str, model: object) -> PreTrainedModel:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "get_decoder"):
        raise TypeError(f"thrud.{function} takes a transformers model, not {type(model).__name__}")
    return cast(PreTrainedModel, model)


def fit_layers(
    model: PreTrainedModel, tokenizer: Any, own_tokens: Sequence[Sequence[int]] | None = None
) -> dict[str, thrud.Calibration]:
    """Calibrates afresh for a file, and leaves the model as it was."""
    with _all_or_nothing(model) as undo:
        storages = _switch(
            model, "fp6", tokenizer, undo, own_tokens=own_tokens, fallback=True
        ).served
        undo.close()
    return {layer_key(module): s.calibration for module, s in storages.items() if s.calibration}


def named_calibration(
    path: str | os.PathLike[str] | None, format: str
) -> calibration_file.Source | None:
    """Opens the file that `path`, or else THRUD_CALIBRATION, names."""
    if not thrud.is_packed(format):
        if path is not None:
            raise ValueError(f"format {format} takes no calibration: only packed formats do")
        return None
    if path is None:
        path = os.environ.get(calibration_file.VARIABLE, "").strip() or None
    file = None if path is None else calibration_file.open_file(path)
    if isinstance(file, calibration_file.CalibrationFile):
        file.layers("layers.")  # Bad numbers show without a model.
    return file


@contextmanager
def _all_or_nothing(model: torch.nn.Module) -> Iterator[ExitStack]:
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


def register() -> None:
    for name, attention, mask in (
        (IMPLEMENTATION, paged_attention, describe_step),
        (WITH_FALLBACK, paged_attention, functools.partial(describe_step, with_stock_mask=True)),
        (CALIBRATING, torch.compiler.disable(calibrating_attention), describe_step),
    ):
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, mask)


def _switch(
    model: PreTrainedModel,
    format: str,
    tokenizer: Any,
    undo: ExitStack,
    *,
    file: calibration_file.Source | None = None,
    own_tokens: Sequence[Sequence[int]] | None = None,
    fallback: bool = False,
) -> Findings:
    decoder = hooks.decoder_of(model)
    _check(model, decoder)
    if tokenizer is None and file is None and thrud.is_packed(format):
        tokenizer = local_tokenizer(model)
    _copy_configs(model, undo)
    before = hooks.enabled(model)
    previous = decoder.config._attn_implementation
    if hooks.uses_thrud(decoder):
        previous = before.previous if before else None
    can_sdpa = decoder._supports_sdpa and previous != "eager"
    snippets = sample(decoder, tokenizer, own_tokens)
    recipe = Recipe(format, snippets, file, "sdpa" if can_sdpa else "eager")

    found = calibrate(decoder, recipe)
    _check_findings(found, fallback)
    if file is not None:
        file.expect_model(identify(model))
    for module, storage in found.served.items():
        _set(module, STORAGE, storage, undo)
    for module in found.obstacles:
        _set(module, STOCK_ATTENTION, stock_attention(module, recipe.stock), undo)
    state = Enabled(
        recipe=recipe,
        previous=previous or recipe.stock,
        implementation=WITH_FALLBACK if found.obstacles else IMPLEMENTATION,
        modules=list(found.served),
        stock_layers=frozenset(module.layer_idx for module in found.obstacles),
        handles=before.handles if before else hooks.attach(model, next(iter(found.served)), undo),
    )
    _set(model, hooks.STATE, state, undo)
    _set(state.modules[0], hooks.STOCK_LAYERS, state.stock_layers, undo)
    decoder.config._attn_implementation = state.implementation
    # Layers that share K and V have the same storage.
    _try_a_cache(decoder, len({id(storage) for storage in found.served.values()}))
    return found


def _check(model: PreTrainedModel, decoder: PreTrainedModel) -> None:
    if model.config.is_encoder_decoder:
        raise UnsupportedError("it is an encoder-decoder model")
    if not decoder._can_set_attn_implementation():
        raise UnsupportedError("its attention does not go through transformers' AttentionInterface")
    if not hasattr(decoder.config, "num_attention_heads"):
        raise UnsupportedError("it has no attention layer that keeps K and V")
    features = {f for layer in attention_layers(model.config).values() for f in layer.features}
    for feature in (Feature.LATENT, Feature.SPARSE, Feature.ENCODER, Feature.CROSS):
        if feature in features:
            raise UnsupportedError(f"it has {feature.value}")
    if not hasattr(model, "hf_device_map"):
        thrud.check_device(decoder.device)


def _check_findings(found: Findings, fallback: bool) -> None:
    if not found.served and not found.obstacles:
        raise UnsupportedError("it has no attention layer that keeps K and V")
    if not found.served:
        raise UnsupportedError(f"every layer has {_reasons(found)}")
    if found.obstacles and not fallback:
        raise UnsupportedError(
            f"{_share(found)} have {_reasons(found)}; with thrud.enable(model, fallback=True) "
            "they keep their stock cache"
        )


def _share(found: Findings) -> str:
    return f"{len(found.obstacles)} of {len(found.obstacles) + len(found.served)} attention layers"


def _reasons(found: Findings) -> str:
    return " or ".join(dict.fromkeys(found.obstacles.values()))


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


def _try_a_cache(decoder: PreTrainedModel, paged_layers: int) -> None:
    token_ids = torch.tensor([[1, 2]], device=input_device(decoder))
    with torch.no_grad(), evaluating(decoder), choosing_routes():
        outputs = decoder(input_ids=token_ids, use_cache=True)
    paged = [
        layer
        for cache in outputs.values()
        if isinstance(cache, Cache)
        for layer in cache.layers
        if isinstance(layer, PagedLayer) and layer.pages is not None
    ]
    if len(paged) != paged_layers:
        raise UnsupportedError("it does not keep each layer's K and V in a transformers Cache")
