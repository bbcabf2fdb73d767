"""Finds a model's output heads, and computes the logits of those that Thrud has taken over."""

import contextlib
import copy
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import thrud
from thrud.integrations.common import swaps


class HeadMethod(QuantizeMethodBase):  # type: ignore[misc]
    """Gives one rank's logits. With `rows`, the weight has only those, and the rest are -inf.

    The logits keep their shape, so vLLM's gathers, argmax reductions and samplers need no change.
    """

    def __init__(
        self, weight: torch.Tensor | thrud.QuantizedWeight, rows: torch.Tensor | None = None
    ) -> None:
        self.weight = weight
        self.rows = rows
        self.rounding_bias: torch.Tensor | None = None
        self.row_invariant = bool(envs.VLLM_BATCH_INVARIANT)
        self.inputs: list[torch.Tensor] | None = None  # Recorded while it is a list.

    def create_weights(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError("this method takes over a head that has been loaded")

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.inputs is not None:
            self.inputs.append(x.flatten(0, -2).clone())
        if self.rows is None:
            return self.project(x, bias)
        logits = x.new_full((*x.shape[:-1], layer.num_embeddings_per_partition), -torch.inf)
        if len(self.rows):  # A rank's share may be empty.
            kept = self.project(x, None if bias is None else bias[self.rows])
            logits.index_copy_(x.ndim - 1, self.rows, kept)
        return logits

    def project(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        bias = swaps.summed(bias, self.rounding_bias)
        return thrud.linear(x, self.weight, bias, constant=True, row_invariant=self.row_invariant)


def heads(model: torch.nn.Module) -> dict[str, Any]:
    """By every name that each goes under. DSpark's Markov head only adds a bias to the logits."""
    modules = model.named_modules(remove_duplicate=False)
    return {n: x for n, x in modules if isinstance(x, ParallelLMHead) and "markov" not in n}


def processors(model: torch.nn.Module) -> list[Any]:
    found = (getattr(module, "base_layer", module) for module in model.modules())  # LoRA wraps it.
    return list(dict.fromkeys(x for x in found if isinstance(x, LogitsProcessor)))


def twin(head: Any, method: HeadMethod) -> Any:
    """A head with the same shards and bias, which can be changed without changing `head`."""
    other = copy.copy(head)
    for name in ("_parameters", "_buffers", "_modules"):
        vars(other)[name] = dict(vars(head)[name])
    other.quant_method = method
    return other


def bypass(model: Any, head: Any, speculator: Any = None) -> str | None:
    """How the model would get around a swapped method of its head, if it would."""
    if any(x.head_dtype not in (None, head.params_dtype) for x in processors(model)):
        return "head_dtype differs from the model's dtype"
    lineage = {kind.__name__ for kind in type(speculator).__mro__}
    if lineage & {"DFlash2Speculator", "XPressSpeculator"} or any(
        hasattr(model, name) for name in ("sample_sequential", "sample_markov_chain")
    ):
        return "the drafter picks its tokens with kernels of its own"
    if _skips_methods(model, head):
        return "the model reads its head's weight directly"
    return None


class _Reached(Exception):
    pass


class _Tripwire(HeadMethod):
    def project(self, x: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        raise _Reached


def _skips_methods(model: Any, head: Any) -> bool:
    compute = getattr(model, "compute_draft_logits", None) or model.compute_logits
    device = next(head.parameters()).device
    hidden = torch.zeros(1, head.embedding_dim, dtype=head.params_dtype, device=device)
    # Any other error means that the model takes hidden states of another shape: no verdict.
    with _tripwires(model, hidden), torch.no_grad(), contextlib.suppress(Exception):
        compute(hidden)
        return True
    return False


@contextlib.contextmanager
def _tripwires(model: Any, weight: torch.Tensor) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for head in heads(model).values():
            undo.callback(setattr, head, "quant_method", head.quant_method)
            head.quant_method = _Tripwire(weight)
        yield
