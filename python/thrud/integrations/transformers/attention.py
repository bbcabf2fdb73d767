"""Thrud's attention function, in the form that transformers calls."""

from typing import Any, NoReturn

import torch

import thrud
from thrud import UnsupportedError
from thrud.integrations.transformers.cache import NewTokens, PagedLayer, Storage
from thrud.integrations.transformers.step import Step

# The attribute under which each attention module of an enabled model holds its `Storage`.
STORAGE = "_thrud_storage"


def paged_attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: torch.Tensor | NewTokens,
    value: torch.Tensor | NewTokens,
    attention_mask: object,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [batch, heads, tokens, head_dim], and returns [batch, tokens, heads, head_dim]."""
    storage = getattr(module, STORAGE, None)
    if storage is None:
        raise ValueError(
            "this model was built from the config of one that uses Thrud; call thrud.enable on it"
        )
    if isinstance(key, NewTokens):
        layer, value, key = key.layer, key.v, key.k
    else:
        layer = PagedLayer()  # No cache was asked for, so these pages last for this call.
    assert isinstance(value, torch.Tensor)
    return attend(layer, storage, query, key, value, attention_mask, options), None


def attend(
    layer: PagedLayer,
    storage: Storage,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    step: object,
    options: dict[str, Any],
) -> torch.Tensor:
    """Appends `key` and `value` to the layer, and attends over all that it holds."""
    if not isinstance(step, Step):
        raise UnsupportedError(
            "attention was given a ready-made mask, or none; Thrud takes only a 2-D attention_mask"
        )
    _check_options(options)
    batch, q_heads, tokens, head_dim = query.shape
    if layer.get_seq_length() + tokens != step.columns or key.shape[2] != tokens:
        raise UnsupportedError(
            "the cache's layers are out of step: they share K and V, or an earlier call was "
            "interrupted and a new cache is needed"
        )

    dtype = _kernel_dtype(query, storage.format)
    q, k, v = (token_rows(states, dtype) for states in (query, key, value))
    pages, plan = layer.make_room(step, storage, query.device)
    if plan.real_tokens is not None:
        q, k, v = q[plan.real_tokens], k[plan.real_tokens], v[plan.real_tokens]
    sinks = options.get("s_aux")
    out = thrud.attention(
        q,
        pages,
        plan.page_table,
        plan.seq_lens,
        q_starts=plan.q_starts,
        max_q_len=tokens,
        k=k,
        v=v,
        slots=plan.slots,
        scale=options.get("scaling"),
        window=step.window,
        softcap=options.get("softcap"),
        sinks=None if sinks is None else sinks.detach().float(),
    )
    if plan.real_tokens is not None:
        out = out.new_zeros(batch * tokens, q_heads, head_dim).index_copy_(0, plan.real_tokens, out)
    out = out.view(batch, tokens, q_heads, head_dim)
    if dtype != query.dtype:
        out = out.to(query.dtype)
    if torch.is_grad_enabled():
        out = _NoGradient.apply(out, query, key, value, sinks)
    return out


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


class _NoGradient(torch.autograd.Function):
    """Lets a forward call run outside `no_grad`, but fails a backward one, which would be wrong."""

    @staticmethod
    def forward(context: Any, out: torch.Tensor, *inputs: torch.Tensor | None) -> torch.Tensor:
        return out.clone()

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> NoReturn:
        raise UnsupportedError(
            'Thrud\'s attention has no gradient; to train, call set_attn_implementation("sdpa")'
        )
