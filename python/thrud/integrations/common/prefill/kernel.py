"""What the route asks of a dense kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class LayerShape(NamedTuple):
    """All that a layer's route depends on. Layers of one shape share a route."""

    format: str
    dtype: torch.dtype  # Of q.
    device: torch.device
    q_heads: int
    kv_heads: int
    head_dim: int
    page_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False
    v_head_dim: int | None = None  # By default head_dim.
    attention_chunk: int | None = None
    has_alibi: bool = False

    @property
    def value_dim(self) -> int:
        return self.v_head_dim or self.head_dim


class Sequences(NamedTuple):
    """The sequences of one call of a dense kernel, laid end to end. Some may have no rows."""

    row_counts: list[int]
    key_counts: list[int]
    q_starts: Tensor  # int32 [sequences + 1], on the device.
    k_starts: Tensor | None  # The same for k and v, unless they are pages.
    causal: bool  # If so, a sequence's last row is at its last key, and the window applies.
    page_table: Tensor | None = None
    seq_lens: Tensor | None = None


Attend = Callable[[LayerShape, Sequences, Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


class DenseKernel(NamedTuple):
    """`attend(shape, sequences, q, k, v, out)` returns its output and the LSE as [rows, heads].

    It ignores sinks, and raises if it cannot compute the shape's other options.
    """

    name: str
    attend: Attend
    writes_out: bool = False  # Otherwise it returns memory of its own, so it gets fewer rows.
    reads_pages: bool = False  # k and v are then a 16-bit cache's own pages.
    square_mask: bool = False  # Its causal mask needs as many keys as rows.
