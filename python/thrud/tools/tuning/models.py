"""The shapes of a model's linear layers on one GPU, from its config alone."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from thrud.tools.common.checkpoint import load_config
from thrud.tools.common.linear_shapes import Shape

# How vLLM shares and fuses layers, by the names that transformers gives them. Tensor parallelism
# divides N, unless a layer is listed here.
_DIVIDED_BY_K = {"o_proj", "out_proj", "down_proj", "c_proj", "dense", "dense_4h_to_h", "fc2", "w2"}
_REPLICATED = {"q_a_proj", "kv_a_proj_with_mqa", "gate", "router", "shared_expert_gate"}
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)
_VOCABULARY_PADDING = 64


def model_shapes(name: str, tensor_parallel: int = 1) -> list[Shape]:
    """As vLLM runs them, and on a single GPU as transformers does too. The head is also in fp8."""
    if tensor_parallel < 1:
        raise ValueError(f"the tensor-parallel size is {tensor_parallel} but must be at least 1")
    config = load_config(name)
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    text = config.get_text_config()
    if (heads := getattr(text, "num_attention_heads", tensor_parallel)) % tensor_parallel:
        raise ValueError(f"{name}'s {heads} heads cannot be shared among {tensor_parallel} GPUs")
    kv_shares = min(getattr(text, "num_key_value_heads", None) or heads, tensor_parallel)

    head = model.get_output_embeddings()
    shapes: list[Shape] = []
    for path, module in model.get_decoder().named_modules():
        if ".experts" not in path and module is not head:  # Experts have kernels of their own.
            shapes += _shapes_within(module, tensor_parallel, kv_shares)
    n, k = head.weight.shape
    padded = -(-n // _VOCABULARY_PADDING) * _VOCABULARY_PADDING
    for rows in [padded // tensor_parallel, *([n] if tensor_parallel == 1 else [])]:
        shapes += [Shape(rows, k), Shape(rows, k, "fp8")]
    return [shape for shape in dict.fromkeys(shapes) if shape.k % 8 == 0]


def _shapes_within(module: torch.nn.Module, shares: int, kv_shares: int) -> Iterator[Shape]:
    layers = {}
    for name, child in module.named_children():
        if isinstance(child, torch.nn.Linear):
            n, k = child.weight.shape
        elif isinstance(child, transformers.pytorch_utils.Conv1D):
            k, n = child.weight.shape
        else:
            continue
        if name in _DIVIDED_BY_K:
            k = _share(name, k, shares)
        elif name not in _REPLICATED:
            n = _share(name, n, kv_shares if name in ("k_proj", "v_proj") else shares)
        layers[name] = Shape(n, k)

    for names in _FUSED:
        if all(name in layers for name in names):
            parts = [layers[name] if shares == 1 else layers.pop(name) for name in names]
            yield Shape(sum(part.n for part in parts), parts[0].k)
    yield from layers.values()


def _share(name: str, size: int, shares: int) -> int:
    if size % shares:
        raise ValueError(f"{name}'s {size} features cannot be shared among {shares} GPUs")
    return size // shares
