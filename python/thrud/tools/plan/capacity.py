"""The tokens that fit in a cache, counted as vLLM 0.35 counts them on a GPU with its defaults.

vLLM deals out blocks of one size. A block holds a page for each layer of one group, and a group's
layers are all of one kind: full attention, one window, or a recurrent state. Its count of tokens is
the context times the number of requests of that length whose blocks fit.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from thrud.integrations.common.layers import AttentionLayer, proportional_bytes

_BLOCK_TOKENS = 64
_STATES_A_REQUEST = 3  # With prefix caching: the last step's, this step's and a checkpoint.
_STEPS_IN_FLIGHT = 2


@dataclass(frozen=True)
class Cache:
    """What one GPU stores for a request."""

    layers: Sequence[AttentionLayer]  # Those with K and V of their own.
    state_layers: int
    state_bytes: int  # Of one such layer.

    def tokens_that_fit(self, format: str, *, memory: int, context: int, step_tokens: int) -> int:
        def blocks(window: int | None, block_tokens: int) -> int:
            if window is None:
                return math.ceil(context / block_tokens)
            held = min(window - 1 + _STEPS_IN_FLIGHT * step_tokens, context)
            return math.ceil(held / block_tokens) + 1  # A window may start inside a block.

        # vLLM keeps every token of a model with chunked attention.
        chunked = any(layer.chunk for layer in self.layers)
        windows = [None if chunked else layer.window for layer in self.layers]
        if len(set(windows)) == 1 and not self.state_layers:
            block_bytes = _BLOCK_TOKENS * sum(layer.token_bytes(format) for layer in self.layers)
            return memory // block_bytes * context // blocks(windows[0], _BLOCK_TOKENS)

        dims = {layer.dims for layer in self.layers}
        sizes = [x.kv_heads * proportional_bytes(format, x.dims, dims) for x in self.layers]
        page = _BLOCK_TOKENS * max(sizes)
        page *= max(1, math.ceil(self.state_bytes / page))  # It grows until it holds a state.
        # A narrower layer gets more tokens to a page if they fill it exactly, or else padding.
        kinds = Counter(
            (window, page // (size if max(sizes) % size == 0 else max(sizes)))
            for window, size in zip(windows, sizes, strict=True)
        )
        group = _group_size([*kinds.values(), *filter(None, [self.state_layers])])
        request_blocks = _STATES_A_REQUEST * math.ceil(self.state_layers / group)
        request_blocks += sum(math.ceil(n / group) * blocks(*kind) for kind, n in kinds.items())
        return memory // (group * page) * context // request_blocks

    def bytes_read(self, format: str, context: int) -> int:
        """By one request in a decode step. Each state is read, and written back."""
        return 2 * self.state_layers * self.state_bytes + sum(
            layer.token_bytes(format) * min(context, layer.window or layer.chunk or context)
            for layer in self.layers
        )


def _group_size(layer_counts: Sequence[int]) -> int:
    fewest, most = min(layer_counts), max(layer_counts)
    return most if most < 1.5 * fewest else fewest
