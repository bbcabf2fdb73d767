"""What an enabled model remembers, and what runs before each of its forward calls."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from transformers import Cache, PreTrainedModel

from thrud.integrations.transformers.adoption import adopt
from thrud.integrations.transformers.attention import STORAGE
from thrud.integrations.transformers.cache import Storage
from thrud.integrations.transformers.calibration import Recipe, calibrate, identify, input_device
from thrud.integrations.transformers.static import StaticPagedLayer

# The names that a config's `_attn_implementation` takes.
IMPLEMENTATION = "thrud"
WITH_FALLBACK = "thrud_with_fallback"

STATE = "_thrud"  # The attribute under which the model holds its `Enabled`.
STOCK_LAYERS = "_thrud_stock_layers"  # And its first attention module, their `stock_layers`.


@dataclass
class Enabled:
    recipe: Recipe
    previous: str  # The attention implementation to go back to.
    implementation: str
    modules: list[Any]  # The attention modules that Thrud serves.
    stock_layers: frozenset[int]  # The cache layers that it does not.
    handles: list[RemovableHandle]
    has_new_weights: bool = False


def enabled(model: torch.nn.Module) -> Enabled | None:
    return getattr(model, STATE, None)


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, PreTrainedModel) else model


def uses_thrud(module: Any) -> bool:
    return module.config._attn_implementation in (IMPLEMENTATION, WITH_FALLBACK)


def in_use(model: torch.nn.Module) -> Enabled | None:
    """The state of a model whose attention is Thrud's now, calibrated for its present weights."""
    state = enabled(model)
    if state is None or not uses_thrud(state.modules[0]):
        return None
    if state.has_new_weights:
        _calibrate_again(model, state)
    return state


def attach(
    model: PreTrainedModel, first: torch.nn.Module, undo: ExitStack
) -> list[RemovableHandle]:
    """The hooks are plain functions, so that a copy of the model has working ones."""
    handles = [
        model.register_forward_pre_hook(_before_model, with_kwargs=True),
        first.register_forward_pre_hook(_before_attention, with_kwargs=True),
        model.register_load_state_dict_post_hook(_after_loading),
    ]
    for handle in handles:
        undo.callback(handle.remove)
    return handles


def _before_model(model: PreTrainedModel, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Where `model.forward` is compiled this still runs eagerly, so it can allocate pages."""
    if (state := in_use(model)) is None:
        return
    for cache in _caches(args, kwargs):
        adopt(cache, state.stock_layers)
        inputs = kwargs.get("inputs_embeds")
        if inputs is None:
            inputs = args[0] if args else kwargs.get("input_ids")
        if inputs is None or torch.compiler.is_compiling():
            continue
        rows, tokens = inputs.shape[:2]
        if any(
            isinstance(each, StaticPagedLayer) and each.lacks_room(tokens) for each in cache.layers
        ):
            for layer, storage, device in static_layers(model, state, cache):
                layer.reserve(storage, rows, tokens, device)


def _before_attention(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Runs before the first attention module, so it sees a cache that the model itself made."""
    if uses_thrud(module):
        for cache in _caches(args, kwargs):
            adopt(cache, getattr(module, STOCK_LAYERS))


def _after_loading(model: PreTrainedModel, incompatible_keys: object) -> None:
    """Only marks the model, since a checkpoint may arrive in many parts."""
    getattr(model, STATE).has_new_weights = True


@torch.compiler.disable(  # type: ignore[untyped-decorator]
    reason="Thrud calibrates for new weights outside the graph: call the uncompiled model once"
)
def _calibrate_again(model: PreTrainedModel, state: Enabled) -> None:
    if state.recipe.file is not None:
        state.recipe.file.expect_model(identify(model))
    else:
        for module, storage in calibrate(decoder_of(model), state.recipe).served.items():
            setattr(module, STORAGE, storage)
    state.has_new_weights = False


def _caches(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Cache]:
    return [argument for argument in (*args, *kwargs.values()) if isinstance(argument, Cache)]


def storages(state: Enabled) -> dict[int, Storage]:
    """By the index of each layer."""
    return {module.layer_idx: getattr(module, STORAGE) for module in state.modules}


def layer_devices(model: PreTrainedModel) -> dict[int, torch.device]:
    devices = {}
    for module in decoder_of(model).modules():
        index, weight = getattr(module, "layer_idx", None), next(module.parameters(), None)
        if index is not None and weight is not None:
            devices[index] = input_device(model) if weight.is_meta else weight.device
    return devices


def static_layers(
    model: PreTrainedModel, state: Enabled, cache: Cache
) -> list[tuple[StaticPagedLayer, Storage, torch.device]]:
    by_index, devices = storages(state), layer_devices(model)
    return [
        (layer, by_index[index], devices[index])
        for index, layer in enumerate(cache.layers)
        # A decoder taken from BART gets as many cache layers as its encoder had.
        if isinstance(layer, StaticPagedLayer) and index in by_index
    ]
