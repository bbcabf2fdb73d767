"""The bytes of a model's weights, from a copy of it that has shapes and no memory."""

import re
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from thrud._files.reading import first_line

_FOUR_BITS_WITH_SCALES = 4.5


@dataclass(frozen=True)
class Weights:
    stored: float
    always_read: float  # By every decode step.
    experts: float
    expert_share: float  # The part of `experts` that one token is routed to.

    def bytes_read(self, requests: int) -> float:
        """In one decode step, if tokens choose their experts independently."""
        return self.always_read + self.experts * (1 - (1 - self.expert_share) ** requests)


def count(config: Any) -> Weights:
    """Unquantised weights count 16 bits each, as vLLM loads them."""
    text = config.get_text_config(decoder=True)
    model = _build(config)
    quantization = getattr(config, "quantization_config", None) or {}
    bits, experts_only = _bits(quantization), quantization.get("quant_method") == "mxfp4"
    head = getattr(model.get_output_embeddings(), "weight", None)
    tables = {id(x.weight) for x in model.modules() if isinstance(x, torch.nn.Embedding)}
    decoder = {id(weight) for weight in model.get_decoder().parameters()}
    chosen = getattr(text, "num_experts_per_tok", None) or getattr(text, "top_k_experts", None)

    stored = always_read = experts = 0.0
    share = 1.0
    for weight in model.parameters():
        in_layers = id(weight) in decoder and id(weight) not in tables and weight is not head
        is_experts = in_layers and weight.ndim == 3 and weight.shape[1] > 1  # Not a convolution.
        quantised = is_experts or (in_layers and weight.ndim == 2 and not experts_only)
        size = weight.numel() * (bits if quantised else 16) / 8
        stored += size
        if is_experts and isinstance(chosen, int):
            experts, share = experts + size, min(1, chosen / len(weight))
        elif in_layers or weight is head:
            always_read += size
    return Weights(stored, always_read, experts, share)


def _build(config: Any) -> Any:
    with_images = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    auto: Any = transformers.AutoModelForImageTextToText
    if not with_images:
        auto, config = transformers.AutoModelForCausalLM, config.get_text_config(decoder=True)
    try:
        with torch.device("meta"):
            return auto.from_config(config, trust_remote_code=False, attn_implementation="eager")
    except Exception as error:  # Each model checks its settings in its own way.
        raise ValueError(f"transformers cannot build it: {first_line(error)}") from error


def _bits(quantization: dict[str, Any]) -> float:
    """Of a linear layer's weight. Layers that the checkpoint leaves out are not looked for."""
    groups = (quantization.get("config_groups") or {}).values()
    stated = [quantization.get("bits"), *((x.get("weights") or {}).get("num_bits") for x in groups)]
    method = f"{quantization.get('quant_method')} {quantization.get('quant_algo')}"
    if named := re.search("fp([48])", method, re.IGNORECASE):
        stated.append(int(named[1]))
    stated += [bits for bits in (4, 8) if quantization.get(f"load_in_{bits}bit")]
    bits = next(filter(None, stated), 16)
    return _FOUR_BITS_WITH_SCALES if bits == 4 else float(bits)
