"""Sends each call of a swapped product to Thrud or to vLLM, by its number of rows.

Eager code, and so the capture of a CUDA graph, just looks at x. torch.compile traces a model once
for all sizes, so there both ways are traced and joined by the operator `_either`. vLLM then
compiles the trace for each range of token counts. In each, the operator dissolves into one of its
inputs and the other is dead code, before any of vLLM's fusions looks at the graph.
"""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.passes.inductor_pass import get_pass_context

from thrud.integrations.vllm.weights.products import Product
from thrud.integrations.vllm.weights.winners import ROW_COUNTS, wins_throughout


def _choose_while_compiling(ours: Tensor, theirs: Tensor, winning: list[int]) -> Tensor:
    rows: Any = math.prod(ours.shape[:-1])
    if isinstance(rows, int):
        return ours if wins_throughout(winning, rows, rows) else theirs
    # An expression, such as tokens times heads, is not what the range counts.
    if rows.node.expr.is_Symbol:
        with contextlib.suppress(AssertionError):  # While tracing there is no range yet.
            tokens = get_pass_context().compile_range
            return ours if wins_throughout(winning, tokens.start, tokens.end) else theirs
    return theirs


_LIBRARY = torch.library.Library("thrud", "FRAGMENT")
_LIBRARY.define("_either(Tensor ours, Tensor theirs, int[] winning) -> Tensor")
_LIBRARY.impl("_either", _choose_while_compiling, "CompositeImplicitAutograd")


class Route:
    """Stands in for a function of x. `by_range` says that vLLM compiles range by range."""

    def __init__(self, product: Product, winning: Sequence[int], *, by_range: bool) -> None:
        self.product = product
        self.winning = list(winning)
        counts = range(1, ROW_COUNTS[-1] + 1)
        self.rows = frozenset(n for n in counts if wins_throughout(winning, n, n))
        self.by_range = by_range
        # For an unquantised weight `thrud.linear` itself leaves many rows to PyTorch.
        plain = isinstance(product.weight, Tensor) and product.mlp is None
        self.for_any_rows = plain and wins_throughout(winning, 1, 16)

    def run(self, x: Any, ours: Callable[[], Tensor], theirs: Callable[[], Tensor]) -> Tensor:
        if not isinstance(x, Tensor):  # The kernel before has quantised it.
            return theirs()
        if not torch.compiler.is_compiling():
            return ours() if x.shape[:-1].numel() in self.rows else theirs()
        if self.by_range:
            chosen: Tensor = torch.ops.thrud._either(ours(), theirs(), self.winning)
            return chosen
        return ours() if self.for_any_rows else theirs()

    def install(self) -> None:
        layer, mlp = self.product.layer, self.product.mlp
        if mlp is None:
            # A copy keeps the class and the other methods, which models and reloading look for.
            layer.quant_method = copy.copy(layer.quant_method)
            layer.quant_method.apply = self._apply
        else:
            self._stock_forward = mlp.forward
            mlp.forward = self._forward

    def _apply(self, layer: Any, x: Any, bias: Tensor | None = None) -> Tensor:
        product = self.product
        return self.run(
            x, lambda: product.in_thrud(x, bias), lambda: product.stock_apply(layer, x, bias)
        )

    def _forward(self, *arguments: Any, **options: Any) -> Any:
        if options or len(arguments) != 1:
            return self._stock_forward(*arguments, **options)
        (x,), product = arguments, self.product

        def ours() -> Tensor:
            down = product.mlp.down_proj
            y = down(product.in_thrud(x, product.bias))
            return y[0] if down.return_bias else y  # type: ignore[no-any-return]

        return self.run(x, ours, lambda: self._stock_forward(x))


def keep_inputs_unquantized(model: Any, routes: Sequence[Route]) -> None:
    """Before each step of an uncompiled model, marks the layers whose rows will go to Thrud.

    A norm or an activation that finds no such mark quantises its output for the next layer.
    """
    layers = set(model.modules())
    routes = [x for x in routes if x.product.layer in layers and _takes_quantized(x.product.layer)]
    if not routes:
        return
    forward, marked_for = model.forward, None

    @functools.wraps(forward)
    def mark_and_forward(*arguments: Any, **options: Any) -> Any:
        nonlocal marked_for
        positions = options.get("positions")
        rows = 0 if positions is None else min(positions.shape[-1], ROW_COUNTS[-1] + 1)
        if rows != marked_for:
            marked_for = rows
            for route in routes:
                vars(route.product.layer)["requires_unquantized_input"] = rows in route.rows
        return forward(*arguments, **options)

    model.forward = mark_and_forward


def _takes_quantized(layer: Any) -> bool:
    offered = getattr(layer, "_input_quant_key", None) is not None
    return offered and not getattr(layer, "requires_unquantized_input", False)
