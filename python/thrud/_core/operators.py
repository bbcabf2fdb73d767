"""Private torch operators, through which torch.compile sees the calls of `calls`.

Each is one C call that writes its outputs in place. Eager code skips them, because the dispatcher
would double its host time.
"""

from collections.abc import Callable
from typing import Any

import torch

from thrud._core import calls
from thrud._core.pages import Pages

_LIBRARY = torch.library.Library("thrud", "FRAGMENT")

# The arguments of `Pages`.
_CONSTANTS = "Tensor? k_scale, Tensor? v_scale, Tensor? offset, Tensor? gain, SymInt[] layout"
_READ_PAGES = f"Tensor memory, Tensor? v_memory, {_CONSTANTS}"
_WRITTEN_PAGES = f"Tensor(a!) memory, Tensor(b!)? v_memory, {_CONSTANTS}"
_PAGES_ARGUMENTS = len(_READ_PAGES.split(","))

_ATTENTION = (
    "Tensor q, Tensor page_table, Tensor seq_lens, Tensor? q_starts, SymInt? max_q_len, "
    "Tensor? k, Tensor? v, Tensor? slots, float? scale, bool causal, Tensor? causal_flags, "
    "SymInt? window, float? softcap, Tensor? sinks, Tensor? tree_mask, bool batch_invariant, "
    "Tensor(c!) out, Tensor(d!)? lse, Tensor(e!)? workspace"
)


def _define(name: str, arguments: str, call: Callable[..., None]) -> Callable[..., None]:
    _LIBRARY.define(f"{name}({arguments}) -> ()", tags=(torch.Tag.needs_exact_strides,))
    _LIBRARY.impl(name, call, "CompositeExplicitAutograd")
    torch.library.register_fake(f"thrud::{name}", lambda *arguments: None, lib=_LIBRARY)
    operator: Callable[..., None] = getattr(torch.ops.thrud, name).default
    return operator


def _on_pages(call: Callable[..., None]) -> Callable[..., None]:
    # The struct is built from the tensors that arrive, which the compiler may have replaced.
    def run(*arguments: Any) -> None:
        call(Pages(*arguments[:_PAGES_ARGUMENTS]), *arguments[_PAGES_ARGUMENTS:])

    return run


append = _define(
    "_append", f"{_WRITTEN_PAGES}, Tensor k, Tensor v, Tensor slots", _on_pages(calls.append)
)
read = _define(
    "_read", f"{_READ_PAGES}, Tensor slots, Tensor(a!) k, Tensor(b!) v", _on_pages(calls.read)
)
attention = _define("_attention", f"{_READ_PAGES}, {_ATTENTION}", _on_pages(calls.attention))
append_and_attend = _define(
    "_append_and_attend", f"{_WRITTEN_PAGES}, {_ATTENTION}", _on_pages(calls.attention)
)
merge = _define(
    "_merge",
    "Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b, Tensor(a!) out, Tensor(b!) lse",
    calls.merge,
)
