"""Gives `attn_implementation="thrud"` its meaning, and lets generate() allocate static pages.

An attention function alone cannot do either: Thrud calibrates on the loaded weights, and allocates
before a compiled call. transformers has no hook at those points, so four of its methods are
wrapped. Each passes straight through for a model that does not use Thrud.
"""

import functools
from collections.abc import Callable
from typing import Any

from transformers import GenerationMixin, PreTrainedModel

from thrud.integrations.transformers import hooks
from thrud.integrations.transformers.adoption import adopt
from thrud.integrations.transformers.hooks import IMPLEMENTATION
from thrud.integrations.transformers.model import enable


def wrap_methods() -> None:
    for name, wrapper in (("from_pretrained", _from_pretrained), ("_from_config", _build)):
        function = getattr(PreTrainedModel, name).__func__
        setattr(PreTrainedModel, name, classmethod(_wrapped(function, wrapper)))
    for owner, name, method in (
        (PreTrainedModel, "set_attn_implementation", _set_attn_implementation),
        (GenerationMixin, "_prepare_static_cache", _prepare_static_cache),
    ):
        setattr(owner, name, _wrapped(getattr(owner, name), method))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def _names_thrud(implementation: object) -> bool:
    """A multimodal model takes a dict, with a name for each of its parts."""
    names = implementation.values() if isinstance(implementation, dict) else [implementation]
    return any(name in (IMPLEMENTATION, hooks.WITH_FALLBACK) for name in names)


def _from_pretrained(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    config = kwargs.get("config")  # The Auto classes have moved the argument into it.
    if "attn_implementation" not in kwargs and hasattr(config, "get_text_config"):
        named = config.get_text_config(decoder=True)._attn_implementation  # type: ignore[union-attr]
        if _names_thrud(named):
            kwargs["attn_implementation"] = named
    return _build(original, *args, **kwargs)


def _build(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    asked = kwargs.get("attn_implementation")
    if not _names_thrud(asked):
        return original(*args, **kwargs)
    # The default serves until then, and goes on serving a vision tower.
    default = None
    if isinstance(asked, dict):
        default = {part: None if _names_thrud(name) else name for part, name in asked.items()}
    result = original(*args, **{**kwargs, "attn_implementation": default})
    model = result[0] if isinstance(result, tuple) else result  # Under output_loading_info.
    enable(model, fallback=asked == hooks.WITH_FALLBACK)
    return result


def _set_attn_implementation(
    original: Callable[..., Any], model: Any, attn_implementation: object, *args: Any, **kwargs: Any
) -> None:
    if not _names_thrud(attn_implementation):
        original(model, attn_implementation, *args, **kwargs)
    elif state := hooks.enabled(model):
        hooks.decoder_of(model).config._attn_implementation = state.implementation
    else:
        enable(model, fallback=attn_implementation == hooks.WITH_FALLBACK)


def _prepare_static_cache(
    original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any
) -> Any:
    state = hooks.in_use(model)
    if state is None or args:  # generate() names every argument.
        return original(model, *args, **kwargs)
    # Given a chunk size, transformers would allocate its own 16-bit cache here.
    cache = original(model, **{**kwargs, "prefill_chunk_size": None})
    adopt(cache, state.stock_layers)
    for layer, storage, device in hooks.static_layers(model, state, cache):
        layer.make_pages(storage, kwargs["batch_size"], kwargs["prefill_chunk_size"] or 1, device)
    return cache
