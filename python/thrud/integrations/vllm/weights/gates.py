"""Finds the modules that compute exactly down(silu(gate(x)) * up(x)), with gate and up fused."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from vllm.model_executor.layers.linear import LinearBase

# Far beyond the limits, such as 7 and 10, at which some models clamp the gate.
_PROBED_MAGNITUDE = 60.0


def is_gated(module: Any, device: torch.device) -> bool:
    """Runs the module around stand-ins for its layers, since no name tells what lies between."""
    gate_up, down = getattr(module, "gate_up_proj", None), getattr(module, "down_proj", None)
    if not (isinstance(gate_up, LinearBase) and isinstance(down, LinearBase)):
        return False
    if gate_up.skip_bias_add or down.skip_bias_add or getattr(gate_up, "gather_output", False):
        return False
    generator = torch.Generator(device).manual_seed(0)

    def random(width: int) -> torch.Tensor:
        values = torch.empty(2, width, dtype=gate_up.params_dtype, device=device)
        return values.normal_(generator=generator)

    x, result = random(gate_up.input_size), random(down.output_size)
    both = random(sum(gate_up.output_partition_sizes))
    both[1] *= _PROBED_MAGNITUDE
    try:
        with (
            _answering(gate_up, both) as first_inputs,
            _answering(down, result) as second_inputs,
            torch.compiler.set_stance("force_eager"),  # vLLM would compile the activation.
        ):
            returned = module(x.clone())
        ((first_input,), (second_input,)) = first_inputs, second_inputs
        gate, up = both.float().chunk(2, dim=-1)
        expected = torch.nn.functional.silu(gate) * up
        return (
            torch.equal(first_input, x)
            and torch.equal(returned, result)
            and torch.allclose(second_input.float(), expected, rtol=0.02, atol=1e-3)
        )
    except Exception:  # It takes other arguments, or uses its layers in another way.
        return False


@contextlib.contextmanager
def _answering(layer: Any, answer: torch.Tensor) -> Iterator[list[torch.Tensor]]:
    """Makes a layer return `answer`, and gives the inputs that it is called with."""
    inputs: list[torch.Tensor] = []

    def forward(x: torch.Tensor) -> Any:
        inputs.append(x)
        return (answer.clone(), None) if layer.return_bias else answer.clone()

    with mock.patch.dict(vars(layer), forward=forward, requires_unquantized_input=True):
        yield inputs
