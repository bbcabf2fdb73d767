"""Runs a model's linear layers through `thrud.linear`, and its output head in 8 bits.

A swapped layer stays the same object and only changes class, so its name, its hooks and whatever
refers to it remain valid.
"""

import functools
import statistics
import warnings
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

import thrud
from thrud._files.calibration_sample import SNIPPET_TOKENS, calibration_sample
from thrud.integrations.common import swaps
from thrud.integrations.transformers.attention import NoGradient
from thrud.integrations.transformers.calibration import evaluating, input_device, local_tokenizer

_CHECKED_SNIPPETS = 8
_SNIPPETS_A_CALL = 2  # Bounds the logits.
_ROWS_A_SLICE = 1024
_REFUSAL = RuntimeError, "Thrud's 8-bit lm_head has no gradient; train without lm_head="


class ThrudLinear(nn.Linear):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if _needs_pytorch(input, self.weight):
            return super().forward(input)
        return thrud.linear(input, self.weight, self.bias, constant=True)


class QuantizedHead(nn.Linear):
    """`weight` is the embedding's if the two are tied, and otherwise empty.

    The 8-bit copy follows what is loaded into the head, assigned to it or done to a tied weight.
    """

    # Held as integers, which `model.to(dtype)` leaves alone.
    code_bits: torch.Tensor
    scale_bits: torch.Tensor
    mean_bits: torch.Tensor | None  # The mean hidden state, for a format with a rounding bias.
    rounding_bias: torch.Tensor | None
    format: str
    _made_from: tuple[int, ...] = ()  # The `_stamp` of the weight that was last quantised.

    @property
    def quantized(self) -> "thrud.QuantizedWeight":
        scale = self.scale_bits.view(torch.float32)
        if self.format == "int8":
            return thrud.Int8Weight(self.code_bits.view(torch.int8), scale)
        return thrud.Fp8Weight(self.code_bits.view(torch.float8_e4m3fn), scale)

    @property
    def mean_state(self) -> torch.Tensor | None:
        return None if self.mean_bits is None else self.mean_bits.view(torch.float32)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        stale = not torch.compiler.is_compiling() and self._is_stale()
        if stale:
            self._store(self.weight)
        bias = swaps.summed(_detached(self.bias), self.rounding_bias)
        logits = thrud.linear(input.detach(), self.quantized, bias, constant=not stale)
        return NoGradient.apply(_REFUSAL, logits, input) if input.requires_grad else logits

    def decoded(self) -> torch.Tensor:
        weight = self.weight.new_empty(self.quantized.shape)
        for first in range(0, len(weight), _ROWS_A_SLICE):
            rows = slice(first, first + _ROWS_A_SLICE)
            weight[rows] = self.quantized.dequantize(rows=rows)
        return weight

    def _is_stale(self) -> bool:
        return len(self.weight) > 0 and _stamp(self.weight) != self._made_from

    def _store(self, weight: torch.Tensor) -> None:
        for name, bits in _buffers(weight, self.format, self.mean_state).items():
            if bits is None:
                continue
            old = self.get_buffer(name)
            if (old.shape, old.device) != (bits.shape, bits.device):
                self.register_buffer(name, bits, persistent=False)
                continue
            with torch.inference_mode():  # The only mode that may change a buffer made in it.
                old.copy_(bits)  # In place, so that captured graphs see it.
        self._made_from = _stamp(weight)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        weight = state_dict.get(f"{prefix}weight")
        if not len(self.weight) and weight is not None and weight.shape == self.quantized.shape:
            self._store(weight.to(self.weight).contiguous())
            state_dict[f"{prefix}weight"] = self.weight  # PyTorch gave us a copy of the dict.
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if len(self.weight):
            self._store(self.weight)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not len(self.weight):  # A saved model must not lose its head.
            destination[f"{prefix}weight"] = self.decoded()


def swap(
    model: PreTrainedModel, linear: bool, lm_head: str | None, tokenizer: Any, undo: ExitStack
) -> None:
    """Also undoes what an earlier call swapped and this one does not ask for."""
    head = model.get_output_embeddings()
    if isinstance(head, QuantizedHead) and len(head.weight):
        _make_plain(model, head, undo)
    layers = [module for module in model.modules() if _obstacle(module) is None]
    for layer in layers:
        _set_class(layer, ThrudLinear if linear else nn.Linear, undo)
        if linear:
            _align(layer)
    if linear and not layers:
        _warn("linear=True swapped nothing: the model has no plain nn.Linear that Thrud can take")
    if isinstance(head, QuantizedHead):
        if lm_head != head.format:
            _warn(f"the lm_head stays in {head.format}, since its original weight was freed")
    elif lm_head is not None and (reason := _convert(model, head, lm_head, tokenizer, undo)):
        _warn(f"the lm_head stays as it is: {reason}")


def restore(model: PreTrainedModel) -> None:
    """Undoes every swap. A head whose original was freed gets its decoded values."""
    head = model.get_output_embeddings()
    if isinstance(head, QuantizedHead):
        _make_plain(model, head, ExitStack())
    for module in model.modules():
        if type(module) is ThrudLinear:
            _set_class(module, nn.Linear, ExitStack())


def _make_plain(model: PreTrainedModel, head: QuantizedHead, undo: ExitStack) -> None:
    if not len(head.weight):
        undo.callback(setattr, head, "weight", head.weight)
        head.weight = nn.Parameter(head.decoded())
    _set_class(head, nn.Linear, undo)
    _set_tensors(head, undo, code_bits=None, scale_bits=None, mean_bits=None, rounding_bias=None)
    if resize := vars(model).pop("resize_token_embeddings", None):
        undo.callback(setattr, model, "resize_token_embeddings", resize)


def _resize_token_embeddings(model: PreTrainedModel, *args: Any, **kwargs: Any) -> nn.Embedding:
    """transformers copies the rows of the head's weight, so it needs a plain head meanwhile."""
    head = model.get_output_embeddings()
    if not isinstance(head, QuantizedHead):  # The user has put another in its place.
        return type(model).resize_token_embeddings(model, *args, **kwargs)
    format, mean = head.format, head.mean_state
    with ExitStack() as undo:
        _make_plain(model, head, undo)
        embedding = model.resize_token_embeddings(*args, **kwargs)
        head = model.get_output_embeddings()
        _set_tensors(head, undo, **_buffers(head.weight, format, mean))
        head.format = format
        _make_quantized(model, head, undo)
        undo.pop_all()
    return embedding


def _obstacle(module: nn.Module | None) -> str | None:
    if module is None:
        return "the model has none"
    if type(module) not in (nn.Linear, ThrudLinear):
        return f"it is a {type(module).__name__}, so already quantised or not a plain nn.Linear"
    if "forward" in vars(module):
        return "its forward method is wrapped, as under a device_map"
    return swaps.obstacle(module.weight)


def _align(layer: nn.Module) -> None:
    """On the CPU a parameter is mapped from its file, and older files have it at any offset."""
    for parameter in layer.parameters(recurse=False):
        if parameter.data_ptr() % parameter.element_size():
            parameter.data = parameter.data.clone()


@torch.no_grad()
def _convert(
    model: PreTrainedModel, head: Any, format: str, tokenizer: Any, undo: ExitStack
) -> str | None:
    """Returns the reason if the head is kept."""
    if reason := _obstacle(head):
        return reason
    _align(head)
    sample = _sample(model, head, tokenizer)
    with ExitStack() as trial, evaluating(model):
        corrected = format in swaps.CORRECTED_HEAD_FORMATS
        mean = _mean_state(model, head, sample[_CHECKED_SNIPPETS:]) if corrected else None
        _set_tensors(head, trial, **_buffers(head.weight, format, mean))
        trial.callback(setattr, head, "format", getattr(head, "format", format))
        head.format, head._made_from = format, _stamp(head.weight)
        if reason := swaps.poor_head(format, _measure(model, head, sample[:_CHECKED_SNIPPETS])):
            return reason
        undo.push(trial.pop_all())
    _make_quantized(model, head, undo)
    return None


def _make_quantized(model: PreTrainedModel, head: Any, undo: ExitStack) -> None:
    """For a head that has its buffers."""
    _set_class(head, QuantizedHead, undo)
    head._made_from = _stamp(head.weight)
    undo.callback(vars(model).pop, "resize_token_embeddings")
    vars(model)["resize_token_embeddings"] = functools.partial(_resize_token_embeddings, model)
    if not swaps.is_shared(head, [model]):
        undo.callback(setattr, head, "weight", head.weight)
        head.weight = swaps.placeholder(head.weight)


def _buffers(
    weight: torch.Tensor, format: str, mean: torch.Tensor | None
) -> dict[str, torch.Tensor | None]:
    weight = weight.detach()
    quantized = thrud.quantize_weight(weight, format)
    return {
        "code_bits": quantized.data.view(torch.uint8),
        "scale_bits": quantized.scale.view(torch.int32),
        "mean_bits": None if mean is None else mean.view(torch.int32),
        "rounding_bias": None if mean is None else swaps.rounding_bias(weight, quantized, mean),
    }


def _stamp(weight: torch.Tensor) -> tuple[int, ...]:
    """Changes when the weight is replaced, resized or written to, unless through `.data`."""
    return weight.data_ptr(), len(weight), 0 if weight.is_inference() else weight._version


def _sample(model: PreTrainedModel, head: nn.Module, tokenizer: Any) -> torch.Tensor:
    """Text, since the harm of rounding depends on the few huge channels of real hidden states."""
    tokenizer = local_tokenizer(model) if tokenizer is None else tokenizer
    snippets = calibration_sample(
        vocab_size=len(head.get_parameter("weight")),
        max_positions=SNIPPET_TOKENS,
        encode=None if tokenizer is None else tokenizer.encode,
    )
    return torch.tensor([snippet.token_ids for snippet in snippets], device=input_device(model))


def _mean_state(model: PreTrainedModel, head: nn.Module, sample: torch.Tensor) -> torch.Tensor:
    """Of the head's inputs, but for first tokens, whose states are unlike all others."""
    states = []

    def record(module: nn.Module, inputs: tuple[torch.Tensor]) -> tuple[torch.Tensor]:
        states.append(inputs[0][:, 1:].flatten(0, 1))
        return (inputs[0][:, -1:],)  # No logits are needed.

    with head.register_forward_pre_hook(record):
        model(input_ids=sample, use_cache=False)
    return torch.cat(states).float().mean(dim=0)


def _measure(model: PreTrainedModel, head: nn.Module, sample: torch.Tensor) -> float:
    divergences = []
    for token_ids in sample.split(_SNIPPETS_A_CALL):
        exact = model(input_ids=token_ids, use_cache=False).logits
        with ExitStack() as swapped:
            _set_class(head, QuantizedHead, swapped)
            rounded = model(input_ids=token_ids, use_cache=False).logits
        divergences.append(swaps.mean_kl(exact, rounded))
    return statistics.fmean(divergences)


def _needs_pytorch(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Gradients and autocast are PyTorch's to handle."""
    training = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return training or torch.is_autocast_enabled(x.device.type)


def _detached(bias: torch.Tensor | None) -> torch.Tensor | None:
    return None if bias is None else bias.detach()


def _set_class(module: nn.Module, kind: type[nn.Module], undo: ExitStack) -> None:
    undo.callback(setattr, module, "__class__", type(module))
    module.__class__ = kind


def _set_tensors(module: nn.Module, undo: ExitStack, **tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        undo.callback(module.register_buffer, name, getattr(module, name, None), persistent=False)
        module.register_buffer(name, tensor, persistent=False)


def _warn(message: str) -> None:
    warnings.warn(f"thrud.enable: {message}", stacklevel=4)
