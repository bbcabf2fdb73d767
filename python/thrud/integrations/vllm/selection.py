"""Decides, layer by layer, between Thrud, a stock backend and stopping with a reason.

vLLM either stops when a named backend declines a layer (CUDA) or ignores the name (CPU), and its
selector never hears of a layer's options. So the selector and the layer's constructor are wrapped.
"""

import functools
import inspect
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention
from vllm.platforms import current_platform
from vllm.v1.attention import selector
from vllm.v1.attention.backend import AttentionType

import thrud
from thrud.integrations.common.layers import PAGE_UNIT, AttentionLayer, Feature, obstacle
from thrud.integrations.vllm.backend import PackedThrudBackend, ThrudBackend
from thrud.integrations.vllm.configuration import STANDARD_REMEDY, fallback_backend
from thrud.integrations.vllm.layer import unsupported_option
from thrud.integrations.vllm.settings import PACKED_DTYPES, cache_format, is_thrud

logger = init_logger("vllm.thrud")


@dataclass
class Obstacle:
    layers: str  # Completes "Thrud cannot serve".
    remedy: str = STANDARD_REMEDY


# The arguments of the layer that is being built.
_arguments: ContextVar[dict[str, Any]] = ContextVar("thrud_layer_arguments")


@functools.cache
def install() -> None:
    """Both wrappers pass straight through for a layer that does not name Thrud."""
    choose_stock, construct = selector._cached_get_attn_backend, Attention.__init__
    signature = inspect.signature(construct)

    @functools.wraps(construct)
    def construct_layer(*args: Any, **kwargs: Any) -> None:
        bound = signature.bind(*args, **kwargs)
        token = _arguments.set(dict(bound.arguments))
        if _names_thrud(bound.arguments):  # It must pass the same checks as any other layer.
            bound.arguments["attn_backend"] = None
        try:
            construct(*bound.args, **bound.kwargs)
        finally:
            _arguments.reset(token)

    Attention.__init__ = construct_layer
    selector._cached_get_attn_backend = functools.partial(_choose, choose_stock)
    selector._cached_get_attn_backend.cache_clear = choose_stock.cache_clear


def _names_thrud(arguments: dict[str, Any]) -> bool:
    """A model such as MiMo asks the backend about its heads, and then bypasses the selector."""
    return arguments.get("attn_backend") is ThrudBackend


def _choose(choose_stock: Any, backend: Any, attn_selector_config: Any, **options: Any) -> Any:
    layer = attn_selector_config
    packed = layer.kv_cache_dtype in PACKED_DTYPES
    named = _names_thrud(_arguments.get({}))
    if not (named or is_thrud(backend)):
        if packed:
            name = getattr(backend, "name", "vLLM's own backend")
            reason = f"{name} cannot read the cache dtype {layer.kv_cache_dtype}"
            raise _refusal(reason, "Use --attention-backend THRUD, or --kv-cache-dtype fp8")
        return choose_stock(backend=backend, attn_selector_config=layer, **options)
    found = _find_obstacle(layer)
    if found is None:
        return PackedThrudBackend if packed else ThrudBackend
    if named:  # vLLM's selector would choose a stock backend without regard to those heads.
        remedy = "This model has no fallback: drop --attention-backend and --kv-cache-dtype"
        raise _refusal(f"Thrud cannot serve {found.layers}", remedy)
    if packed:
        reason = f"Thrud cannot serve {found.layers}, and only it reads {layer.kv_cache_dtype}"
        raise _refusal(reason, found.remedy)
    fallback = fallback_backend(get_current_vllm_config())
    if fallback is not None and ("MLA" in fallback.name) != layer.use_mla:
        fallback = None  # A backend serves either latent attention or the other kinds.
    stock = choose_stock(backend=fallback, attn_selector_config=layer, **options)
    logger.warning_once(
        "Thrud cannot serve %s, so those layers use %s.", found.layers, stock.get_name()
    )
    return stock


def _refusal(reason: str, remedy: str) -> thrud.UnsupportedError:
    if get_current_vllm_config().speculative_config is not None:
        remedy += ' (for a drafter alone, set "kv_cache_dtype" in --speculative-config)'
    return thrud.UnsupportedError(f"{reason}. {remedy}.")


def _describe(layer: Any, arguments: dict[str, Any]) -> AttentionLayer:
    has = {
        Feature.LATENT: layer.use_mla,
        Feature.SPARSE: layer.use_sparse,
        Feature.CROSS: layer.attn_type == AttentionType.ENCODER_DECODER,
        Feature.ENCODER: layer.attn_type in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY),
    }
    q_heads = arguments.get("num_heads", 1)
    return AttentionLayer(
        q_heads=q_heads,
        kv_heads=arguments.get("num_kv_heads") or q_heads,
        head_dim=layer.head_size,
        value_dim=arguments.get("head_size_v"),
        features=frozenset(feature for feature, present in has.items() if present),
    )


def _find_obstacle(layer: Any) -> Obstacle | None:
    arguments = _arguments.get({})
    format = cache_format(layer.kv_cache_dtype, layer.dtype) or "bf16"
    reason = obstacle(_describe(layer, arguments), format)
    options = {k: v for k, v in arguments.get("extra_impl_args", {}).items() if k != "sinks"}
    options["use_alibi_sqrt"] = arguments.get("use_alibi_sqrt")
    if reason := reason or unsupported_option(**options):
        return Obstacle(reason)
    if not ThrudBackend.supports_block_size(layer.block_size):
        remedy = f"Use a --block-size that {PAGE_UNIT} divides"
        return Obstacle(f"block size {layer.block_size}", remedy)
    if not _takes_dtypes(layer.kv_cache_dtype, layer.dtype):
        layers = f"a {layer.dtype} model with the cache dtype {layer.kv_cache_dtype}"
        return Obstacle(layers, "Use --dtype bfloat16 or float16")
    # What later releases of vLLM learn to ask of a backend.
    reasons = ThrudBackend.validate_configuration(device_capability=None, **layer._asdict())
    return Obstacle(f"this attention ({', '.join(reasons)})") if reasons else None


def _takes_dtypes(cache_dtype: str | None, model_dtype: torch.dtype) -> bool:
    format, own_format = cache_format(cache_dtype, model_dtype), cache_format("auto", model_dtype)
    if format is None or current_platform.is_cpu():
        return format is not None
    return own_format is not None and (format == own_format or format not in ("bf16", "fp16"))
