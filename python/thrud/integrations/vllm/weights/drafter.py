"""Gives a drafter heads that compute only the draft vocabulary."""

from typing import Any

import torch

from thrud.integrations.common import swaps
from thrud.integrations.vllm.weights import stored_rows
from thrud.integrations.vllm.weights.head import HeadMethod, bypass, heads, processors, twin
from thrud.integrations.vllm.weights.layouts import is_unquantized
from thrud.integrations.vllm.weights.options import DraftVocab, cannot_trim


def trim(drafter: Any, vocab: DraftVocab, speculator: Any = None) -> None:
    """Replaces each head and never changes one, since most drafters hold the target's own."""
    named = heads(drafter)
    if not named:
        raise cannot_trim(type(drafter).__name__, "it has no lm_head")
    trimmed = {}
    for head in dict.fromkeys(named.values()):
        if reason := _own_vocabulary(drafter, vocab) or bypass(drafter, head, speculator):
            raise cannot_trim(type(drafter).__name__, reason)
        trimmed[head] = _trimmed(type(drafter).__name__, head, vocab)
    for name, head in named.items():
        drafter.set_submodule(name, trimmed[head])
    for processor in processors(drafter):
        if processor.soft_cap is not None:
            processor.register_forward_hook(_uncap_dropped)


def _own_vocabulary(drafter: Any, vocab: DraftVocab) -> str | None:
    offsets = getattr(drafter, "draft_id_to_target_id", None)
    if offsets is not None and (len(offsets) < vocab.vocab_size or offsets.any()):
        return f"it already has a reduced vocabulary of its own, of {len(offsets):,} tokens"
    return None


def _trimmed(drafter: str, head: Any, vocab: DraftVocab) -> Any:
    rows = stored_rows.local_rows(head, vocab.tokens, next(head.parameters()).device)
    if is_unquantized(head):
        if reason := swaps.obstacle(head.weight):
            raise cannot_trim(drafter, f"its head is of no use to Thrud, as {reason}")
        method = HeadMethod(head.weight.data[rows], rows)
    elif (stored := stored_rows.take(head)) is not None:
        method = HeadMethod(stored, rows)
    else:
        raise cannot_trim(
            drafter,
            f"its head is quantised by {type(head.quant_method).__name__}, and not stored as NVFP4 "
            "or as fp8 with a scale for each row or for the whole",
        )
    trimmed = twin(head, method)
    for parts in (trimmed._parameters, trimmed._buffers):
        for name in set(parts) - {"bias"}:
            del parts[name]
    like = rows.new_empty(0, head.embedding_dim, dtype=head.params_dtype)
    trimmed.weight = swaps.placeholder(like)
    return trimmed


def _uncap_dropped(processor: Any, arguments: Any, logits: torch.Tensor | None) -> None:
    """A soft cap turns -inf into minus the cap."""
    if logits is not None and isinstance(arguments[0].quant_method, HeadMethod):
        floor = logits.new_full((), -processor.soft_cap) * processor.scale
        logits.masked_fill_(logits <= floor, -torch.inf)
