"""Attention over a real model's q, k and v, which have outlier channels and a sink token."""

import pytest
import torch
from sample_models import DATA

import thrud

load_file = pytest.importorskip("safetensors.torch").load_file

pytestmark = pytest.mark.parametrize("layer", [0, 20])


def recorded(layer):
    tensors = load_file(DATA / "smollm2_qkv.safetensors")
    return [tensors[f"{layer}.{name}"] for name in "qkv"]


def prefill_then_decode(layer, format, device):
    """The float32 output for every token, the last eight of them decoded one at a time."""
    dtype = torch.float16 if format == "fp16" else torch.bfloat16
    q, k, v = (tensor.to(device, dtype) for tensor in recorded(layer))
    calibration = thrud.Calibration.fit(q, k) if thrud.is_packed(format) else None
    cache = thrud.PagedCache(5, 16, 3, 64, format=format, device=device, calibration=calibration)
    table = torch.tensor([[3, 0, 4, 2, 1]], dtype=torch.int32, device=device)
    slots = (table.long().T * 16 + torch.arange(16, device=device)).flatten()
    out = torch.empty(q.shape, device=device)
    for start, end in [(0, 72), *((token, token + 1) for token in range(72, 80))]:
        step = slice(start, end)
        length = torch.tensor([end], dtype=torch.int32, device=device)
        thrud.attention(
            q[step], cache, table, length, k=k[step], v=v[step], slots=slots[step], out=out[step]
        )
    return out.cpu(), [states.cpu() for states in cache.read(slots)]


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def test_matches_float64_attention_over_the_stored_tokens(layer, format, device):
    out, stored = prefill_then_decode(layer, format, device)
    q, k, v = (states.double().transpose(0, 1) for states in (recorded(layer)[0], *stored))
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, is_causal=True, enable_gqa=True
    )
    assert relative_error(out, expected.transpose(0, 1)) < 0.005


@pytest.mark.cuda
def test_cuda_gives_the_cpu_result(layer, format):
    on_cpu, _ = prefill_then_decode(layer, format, "cpu")
    on_cuda, _ = prefill_then_decode(layer, format, "cuda")
    assert relative_error(on_cuda, on_cpu) < 0.005
