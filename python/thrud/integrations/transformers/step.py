"""Thrud's mask function, whose result transformers hands to the attention of each layer."""

from typing import Any

import torch
from transformers import masking_utils

from thrud import UnsupportedError
from thrud.integrations.transformers.layout import Layout, Plan, plan_step


class Step:
    """The padding and window of one forward call."""

    def __init__(self, real: tuple[bytes, ...], window: int | None) -> None:
        self.real = real
        self.columns = len(real[0])
        self.window = window
        self._plans: dict[tuple[Layout, bool, torch.device], Plan] = {}

    def plan(self, before: Layout, *, may_drop: bool, device: torch.device) -> Plan:
        key = (before, may_drop, device)
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = plan_step(
                before, self.real, window=self.window, may_drop=may_drop, device=device
            )
        return plan


def describe_step(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    attention_mask: torch.Tensor | None = None,
    local_size: int | None = None,
    allow_is_causal_skip: bool = False,
    **pattern: Any,
) -> Step:
    """Stands where transformers would build a mask, and takes the same arguments."""
    columns = int(q_offset) + q_length
    if attention_mask is not None and attention_mask.shape != (batch_size, columns):
        raise ValueError(
            f"attention_mask has shape {list(attention_mask.shape)}, but {int(q_offset)} cached "
            f"and {q_length} new tokens need {[batch_size, columns]}"
        )
    if kv_offset + kv_length != columns:
        raise UnsupportedError(
            "Thrud keeps K and V in its own pages, so it cannot use a static cache or attend to "
            "another sequence; leave cache_implementation unset, or pass a DynamicCache"
        )
    # transformers clears this flag whenever something was laid over the causal pattern.
    if not allow_is_causal_skip:
        _check_causal(batch_size, q_length, columns, local_size, pattern)
    if attention_mask is None:
        return Step((b"\1" * columns,) * batch_size, local_size)
    return Step(tuple(row.tobytes() for row in attention_mask.bool().cpu().numpy()), local_size)


def _check_causal(
    batch_size: int, q_length: int, columns: int, window: int | None, pattern: dict[str, Any]
) -> None:
    wanted = masking_utils.sdpa_mask(
        batch_size=batch_size,
        q_length=q_length,
        kv_length=columns,
        q_offset=columns - q_length,
        allow_is_causal_skip=False,
        **{**pattern, "allow_is_bidirectional_skip": False},
    )
    assert wanted is not None
    served = wanted.new_ones(q_length, columns).tril(columns - q_length)
    if window is not None:
        served = served.triu(columns - q_length - window + 1)
    if (wanted != served).any():
        raise UnsupportedError(
            "the attention pattern is not causal: bidirectional spans, and several sequences "
            "packed into one row by position_ids, are not supported"
        )
