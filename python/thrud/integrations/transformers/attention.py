"""Thrud's attention function, in the form that transformers calls."""

from typing import Any, NoReturn

import torch

import thrud
from thrud import UnsupportedError
from thrud.integrations.transformers.cache import NewTokens, PagedLayer, Storage
from thrud.integrations.transformers.fallback import STOCK_ATTENTION, attend_as_stock
from thrud.integrations.transformers.layout import Plan, pack
from thrud.integrations.transformers.prefill import attend_densely
from thrud.integrations.transformers.spans import attend_runs
from thrud.integrations.transformers.step import Step

# The attribute under which each attention module of an enabled model holds its `Storage`.
STORAGE = "_thrud_storage"
_REFUSAL = (
    UnsupportedError,
    "Thrud's attention has no gradient; to train, call thrud.disable(model)",
)


def paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: Any,
    value: Any,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, Any]:
    """Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, v_head_dim]."""
    storage, stock = getattr(module, STORAGE, None), getattr(module, STOCK_ATTENTION, None)
    if storage is None and stock is None:
        raise ValueError(
            "this model was built from the config of one that uses Thrud; call thrud.enable on it"
        )
    step = require_step(attention_mask)
    if stock is not None:
        return attend_as_stock(stock, module, query, key, value, step, options)
    assert storage is not None
    if isinstance(key, NewTokens) and key.layer.is_compileable:
        return attend(key, storage, query, step, options), None
    return _attend_on_host(key, value, storage, query, step, options), None


def require_step(attention_mask: object) -> Step:
    if not isinstance(attention_mask, Step):
        raise UnsupportedError(
            "attention was given a ready-made mask, or none; Thrud takes only a 2-D attention_mask"
        )
    return attention_mask


# Traced, this bookkeeping would be compiled anew for every length.
@torch.compiler.disable(reason="Thrud compiles whole only on a static cache")  # type: ignore[untyped-decorator]
def _attend_on_host(key: Any, value: Any, *arguments: Any) -> torch.Tensor:
    if not isinstance(key, NewTokens):  # No cache was asked for, so these pages last for this call.
        key = NewTokens(PagedLayer(), key, value)
    return attend(key, *arguments)


def attend(
    new: NewTokens, storage: Storage, query: torch.Tensor, step: Step, options: dict[str, Any]
) -> torch.Tensor:
    """Appends the new tokens to their layer, and attends over all that it holds.

    `query` has the step's tokens, or only the last of them.
    """
    _check_options(options)
    if new.k.shape[2] != step.tokens or query.shape[2] > step.tokens:
        raise UnsupportedError("Thrud cannot attend to another sequence than the queries' own")
    dtype = _kernel_dtype(query, storage.format)
    sinks, slopes = options.get("s_aux"), step.alibi_slopes
    logits = {
        "scale": options.get("scaling"),
        "softcap": options.get("softcap"),
        "sinks": None if sinks is None else sinks.detach().float(),
        "alibi_slopes": None if slopes is None else slopes.to(query.device),
    }

    appended: dict[str, Any] = {}
    if new.stored is None:  # Or else an earlier layer shares these K and V, and has appended them.
        new.stored = _, plan = new.layer.make_room(step, storage, query.device)
        k, v = _real_rows(new.k, dtype, plan), _real_rows(new.v, dtype, plan)
        appended = {"k": k, "v": v, "slots": plan.slots}
    out = _attend_rows(query, dtype, *new.stored, step, appended, logits)
    if appended:
        new.layer.settle(step)
    if dtype != query.dtype:
        out = out.to(query.dtype)
    if torch.is_grad_enabled():
        out = NoGradient.apply(_REFUSAL, out, query, new.k, new.v, sinks)
    return out


def _attend_rows(
    query: torch.Tensor,
    dtype: torch.dtype,
    pages: thrud.PagedCache,
    plan: Plan,
    step: Step,
    appended: dict[str, Any],
    logits: dict[str, Any],
) -> torch.Tensor:
    batch, q_heads, tokens, _ = query.shape
    if tokens < step.tokens and step.spans is not None:  # Runs are laid over the whole step.
        query = torch.nn.functional.pad(query, (0, 0, step.tokens - tokens, 0))
        return _attend_rows(query, dtype, pages, plan, step, appended, logits)[:, -tokens:]
    if tokens < step.tokens:
        real_tokens, q_starts = pack(step.counts()[1][:, -tokens:].to(query.device))
        plan = plan._replace(real_tokens=real_tokens, q_starts=q_starts, new_tokens=None)

    q = _real_rows(query, dtype, plan)
    out: torch.Tensor
    if step.spans is not None:
        if appended:
            pages.append(**appended)
        out = attend_runs(q, pages, plan, step.spans, logits)
    elif (dense := attend_densely(q, pages, plan, appended, logits)) is not None:
        out = dense
    else:
        out = thrud.attention(
            q,
            pages,
            plan.page_table,
            plan.seq_lens,
            q_starts=plan.q_starts,
            max_q_len=tokens,
            window=plan.window,
            attention_chunk=plan.chunk,
            **appended,
            **logits,
        )
    if plan.real_tokens is not None:
        out = out.new_zeros(batch * tokens, *out.shape[1:]).index_copy_(0, plan.real_tokens, out)
    return out.view(batch, tokens, q_heads, pages.v_head_dim)


def _real_rows(states: torch.Tensor, dtype: torch.dtype, plan: Plan) -> torch.Tensor:
    rows = token_rows(states, dtype)
    return rows if plan.real_tokens is None else rows[plan.real_tokens]


def token_rows(states: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """[batch, heads, tokens, head_dim] as [batch * tokens, heads, head_dim]; usually a view."""
    if states.requires_grad:
        states = states.detach()
    if states.dtype != dtype:
        states = states.to(dtype)
    rows = states.transpose(1, 2).flatten(0, 1)
    return rows if rows.stride(2) == 1 else rows.contiguous()


def _kernel_dtype(query: torch.Tensor, format: str) -> torch.dtype:
    if not query.is_cuda:
        return query.dtype
    # Tensor cores take 16-bit inputs, and a 16-bit cache only its own type.
    if format == "fp16" or (format != "bf16" and query.dtype == torch.float16):
        return torch.float16
    return torch.bfloat16


def _check_options(options: dict[str, Any]) -> None:
    if options.get("dropout"):
        raise UnsupportedError("Thrud has no attention dropout; call model.eval()")
    if options.get("output_attentions"):
        raise UnsupportedError("Thrud never forms attention weights, so cannot output_attentions")
    if options.get("cu_seq_lens_q") is not None:
        raise UnsupportedError("several sequences packed into one row are not supported")


class NoGradient(torch.autograd.Function):
    """Lets a forward call run outside `no_grad`, but fails a backward one, which would be wrong."""

    @staticmethod
    def forward(context: Any, refusal: object, out: torch.Tensor, *inputs: object) -> torch.Tensor:
        context.refusal = refusal
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        kind, message = context.refusal
        raise kind(message)
