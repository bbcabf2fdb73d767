"""A model's attention layers, as its transformers config describes them."""

from typing import Any

from transformers.cache_utils import get_layer_types_and_kwargs
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from thrud.integrations.common.layers import AttentionLayer, Feature

# transformers' names for the kinds of layer.
STATE_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}  # They keep a fixed state.
_KINDS_WITHOUT_ATTENTION = {"linear_attention", "conv", "moe", "mlp"}
_WINDOW_KINDS = {"sliding_attention", "hybrid_sliding"}
_PLAIN_KINDS = {"full_attention", "chunked_attention", "hybrid", *_WINDOW_KINDS}

# Only their images look both ways, whatever their configs say.
_MODELS_WITH_IMAGE_SPANS = {"gemma3", "paligemma", "shieldgemma2"}


def layer_kinds(config: Any) -> list[str]:
    """Such as "full_attention", for each layer of the text decoder."""
    text = config.get_text_config(decoder=True)
    return list(getattr(text, "layer_types", None) or get_layer_types_and_kwargs(text)[0])


def attention_layers(config: Any) -> dict[int, AttentionLayer]:
    """By their index among all the text decoder's layers."""
    text = config.get_text_config(decoder=True)
    kinds = layer_kinds(config)
    first_sharing = len(kinds) - (getattr(text, "num_kv_shared_layers", None) or 0)
    layers = {}
    for index, (kind, own) in enumerate(zip(kinds, text.per_layer_config, strict=True)):
        if kind in _KINDS_WITHOUT_ATTENTION:
            continue
        q_heads = own.num_attention_heads
        layers[index] = AttentionLayer(
            q_heads=q_heads,
            kv_heads=_kv_heads(own, kind),
            head_dim=getattr(own, "head_dim", None) or own.hidden_size // q_heads,
            value_dim=getattr(own, "v_head_dim", None),
            window=own.sliding_window if kind in _WINDOW_KINDS else None,
            chunk=own.attention_chunk_size if kind == "chunked_attention" else None,
            shares_cache=index >= first_sharing,
            features=_features(config, own, kind, index),
        )
    return layers


def _kv_heads(own: Any, kind: str) -> int:
    if own.model_type == "mimo_v2_flash" and kind in _WINDOW_KINDS:  # Only its code says so.
        return 2 * int(own.num_key_value_heads)
    if getattr(own, "new_decoder_architecture", False):  # Falcon 40B, which ignores multi_query.
        return int(own.num_kv_heads)
    if getattr(own, "multi_query", False):
        return 1
    return int(getattr(own, "num_key_value_heads", None) or own.num_attention_heads)


def _is_masked_model(own: Any) -> bool:
    """Such as BERT, which can also be set up as a decoder."""
    is_decoder = getattr(own, "is_decoder", False)
    return own.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not is_decoder


def _features(config: Any, own: Any, kind: str, index: int) -> frozenset[Feature]:
    bidirectional = getattr(own, "use_bidirectional_attention", None)
    image_spans = config.model_type in _MODELS_WITH_IMAGE_SPANS or (
        bidirectional == "vision" and hasattr(config, "vision_config")
    )
    has = {
        Feature.LATENT: getattr(own, "kv_lora_rank", None),
        Feature.SPARSE: kind not in _PLAIN_KINDS,
        Feature.ENCODER: _is_masked_model(own)
        or (bidirectional in (True, "all") and not image_spans),
        Feature.CROSS: config.is_encoder_decoder
        or getattr(own, "add_cross_attention", False)
        or index in (getattr(own, "cross_attention_layers", None) or ()),
    }
    return frozenset(feature for feature, present in has.items() if present)
