"""Whether Thrud can serve an attention layer: one answer for vLLM, transformers and the tools."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum

import thrud

Dims = tuple[int, int]  # The channels of a head's key, and of its value.


class Feature(Enum):
    """What a layer may do that Thrud's kernels do not. A value completes "Thrud cannot serve"."""

    LATENT = "multi-head latent attention"
    SPARSE = "sparse or compressed attention"
    ENCODER = "encoder attention, which looks both ways"
    CROSS = "cross-attention"


@dataclass(frozen=True)
class AttentionLayer:
    q_heads: int
    kv_heads: int
    head_dim: int
    value_dim: int | None = None  # Where it differs from head_dim.
    window: int | None = None  # A token sees this many, itself included.
    chunk: int | None = None  # A token sees only its own run of this many.
    shares_cache: bool = False  # It reads an earlier layer's K and V, and stores none.
    features: frozenset[Feature] = frozenset()

    @property
    def dims(self) -> Dims:
        return self.head_dim, self.value_dim or self.head_dim

    def on_one_of(self, gpus: int) -> "AttentionLayer":
        """One GPU's share under tensor parallelism, which repeats KV heads if they are too few."""
        if gpus < 1 or self.q_heads % gpus or max(self.kv_heads, gpus) % min(self.kv_heads, gpus):
            heads = f"{self.q_heads} query and {self.kv_heads} KV heads"
            raise ValueError(f"{heads} cannot be shared among {gpus} GPUs")
        return replace(self, q_heads=self.q_heads // gpus, kv_heads=max(1, self.kv_heads // gpus))

    def token_bytes(self, format: str) -> int:
        """What a token's K and V take in the layer's cache."""
        return self.kv_heads * head_bytes(format, self.head_dim, self.value_dim)


PAGE_UNIT = 16  # A page holds a multiple of this many tokens.


def head_bytes(format: str, head_dim: int, v_head_dim: int | None = None) -> int:
    """For one token of one KV head, K and V together."""
    return thrud.page_bytes(format, PAGE_UNIT, 1, head_dim, v_head_dim=v_head_dim) // PAGE_UNIT


def proportional_bytes(format: str, dims: Dims, others: Iterable[Dims]) -> int:
    """`head_bytes`, rounded up until it is proportional to the channels among all these heads."""
    heads = {dims, *others}
    unit = math.gcd(*map(sum, heads))
    served = (head for head in heads if set(head) <= set(thrud.head_dims(format)))
    unit_bytes = max(math.ceil(head_bytes(format, *head) * unit / sum(head)) for head in served)
    return unit_bytes * sum(dims) // unit


def obstacle(layer: AttentionLayer, format: str) -> str | None:
    """None if Thrud serves the layer. Otherwise words that complete "Thrud cannot serve"."""
    for feature in Feature:
        if feature in layer.features:
            return feature.value
    served = thrud.head_dims(format)  # The limits on shapes are the C library's.
    for name, size in ("head size", layer.head_dim), ("value head size", layer.value_dim):
        if size is not None and size not in served:
            return f"{name} {size} (only {', '.join(map(str, served))})"
    try:
        thrud.check_layer(
            format,
            q_heads=layer.q_heads,
            kv_heads=layer.kv_heads,
            head_dim=layer.head_dim,
            v_head_dim=layer.value_dim,
        )
    except ValueError as error:
        return f"these heads ({error})"
    return None
