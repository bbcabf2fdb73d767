"""Gives long prompts to PyTorch's own attention kernel, where that is the faster."""

import functools
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

import thrud
from thrud.integrations.common.prefill import (
    FEWEST_ROWS,
    LayerShape,
    Mode,
    Route,
    choose,
    parse_mode,
    torch_kernels,
)
from thrud.integrations.transformers.layout import Plan

_choosing = ContextVar("choosing", default=False)


@contextmanager
def choosing_routes() -> Iterator[None]:
    """Inside, even a short step settles each layer's route, so that no prompt waits for that."""
    token = _choosing.set(True)
    try:
        yield
    finally:
        _choosing.reset(token)


def attend_densely(
    q: torch.Tensor,
    pages: thrud.PagedCache,
    plan: Plan,
    appended: dict[str, Any],
    logits: dict[str, Any],
) -> torch.Tensor | None:
    """Appends and attends. Returns None, with nothing done, if the step is for Thrud's kernel."""
    if plan.new_tokens is None or plan.lengths is None:
        return None
    if max(plan.new_tokens) < FEWEST_ROWS and not _choosing.get():
        return None
    shape = LayerShape(
        format=pages.format,
        dtype=q.dtype,
        device=pages.device,
        q_heads=q.shape[1],
        kv_heads=pages.kv_heads,
        head_dim=pages.head_dim,
        page_size=pages.page_size,
        scale=pages.head_dim**-0.5 if logits["scale"] is None else logits["scale"],
        window=plan.window,
        softcap=logits["softcap"],
        has_sinks=logits["sinks"] is not None,
        v_head_dim=pages.v_head_dim,
        attention_chunk=plan.chunk,
        has_alibi=logits["alibi_slopes"] is not None,
    )
    route = _route(shape, parse_mode(os.environ.get("THRUD_PREFILL")))
    tensors = plan.page_table, plan.seq_lens, plan.q_starts
    if route is None or (calls := route.plan(plan.new_tokens, plan.lengths, *tensors)) is None:
        return None
    if appended:
        pages.append(**appended)
    out = q.new_empty(*q.shape[:2], pages.v_head_dim)
    route.attend(calls, q, pages, out, sinks=logits["sinks"])
    return out


@functools.cache
def _route(shape: LayerShape, mode: Mode) -> Route | None:
    route, reason = choose(shape, torch_kernels(shape.device), mode)
    logging.getLogger("thrud").info("Thrud: prompts run on %s", reason)
    return route
