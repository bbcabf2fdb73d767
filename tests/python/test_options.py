"""Every option gives the right result or is refused by name, up to the limits of its type."""

import numpy as np
import pytest
import torch
from harness import Batch

import thrud

FLOAT32 = torch.finfo(torch.float32)
SHAPE = {"format": "fp6", "q_heads": 1, "kv_heads": 1, "head_dim": 64, "device": "cpu"}
NOT_FLAGS = [None, [False], "false", 2, 0.5]
NOT_INTEGERS = [True, 2.0, "2", [2]]
NOT_NUMBERS = [True, "", "1", [], 1j]


def attend(**options):
    return Batch("bf16", "cpu", [20], [2]).attend(**options)


def linear(**options):
    return thrud.linear(torch.ones(1, 8), torch.ones(8, 8), **options)


def overlapped(split=0, **options):
    return thrud.linear_overlapped(*torch.ones(3, 8, 8), split=split, **options)


def plan(n=8, k=8, rows=1, **options):
    return thrud.linear_plan(n, k, rows=rows, device="cpu", **options)


def workspace(max_requests=1, max_tokens=1, **options):
    return thrud.workspace_size(max_requests=max_requests, max_tokens=max_tokens, **SHAPE | options)


def name_kernel(**options):
    return thrud.kernel_name(**SHAPE | options)


def wrap(**options):
    k, v = torch.zeros(2, 1, 16, 1, 64, dtype=torch.float8_e4m3fn)
    return thrud.PagedCache.wrap(k, v, **options)


@pytest.mark.parametrize(
    ("call", "names", "values"),
    [
        (attend, "causal batch_invariant return_lse", NOT_FLAGS),
        (attend, "window max_q_len window_ahead attention_chunk", NOT_INTEGERS),
        (attend, "scale softcap", NOT_NUMBERS),
        (linear, "constant row_invariant", NOT_FLAGS),
        (overlapped, "constant", NOT_FLAGS),
        (overlapped, "split", NOT_INTEGERS),
        (plan, "residual constant", NOT_FLAGS),
        (plan, "n k rows", NOT_INTEGERS),
        (workspace, "batch_invariant", NOT_FLAGS),
        (workspace, "q_heads kv_heads head_dim v_head_dim", NOT_INTEGERS),
        (name_kernel, "batch_invariant", NOT_FLAGS),
        (name_kernel, "requests q_len", NOT_INTEGERS),
        (wrap, "k_scale v_scale", NOT_NUMBERS),
    ],
)
def test_a_value_of_another_type_is_refused(call, names, values):
    call()
    for name in names.split():
        for value in values:
            with pytest.raises(TypeError, match=f"^{name} must be"):
                call(**{name: value})


def test_numpys_scalars_and_0_serve_as_pythons():
    batch = Batch("bf16", "cpu", [20], [4])
    expected = batch.attend(causal=False, window=3, scale=0.5)
    for causal in 0, np.False_:
        result = batch.attend(causal=causal, window=np.int64(3), scale=np.float32(0.5))
        assert torch.equal(result, expected)


@pytest.mark.parametrize("format", ["bf16", "fp6"])
def test_extreme_values_are_right(format, device):
    batch = Batch(format, device, [40, 70], [2, 3])
    for scale in 0, 1e-45, FLOAT32.tiny, -1:
        batch.check(scale=scale)
    for softcap in 0, 1e-30, 1e30:
        batch.check(softcap=softcap)
    for window in 2**30, 2**31 - 1, 2**62:
        batch.check(window=window, causal=False)
    for max_q_len in -(2**70), 2**31 - 1, 2**70:
        batch.check(max_q_len=max_q_len)
    for sink in -torch.inf, -1e30, 1e30:
        batch.check(sinks=torch.full((8,), sink, device=device))
    batch.q *= 1e-30
    batch.check(scale=1e29)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("scale", [FLOAT32.max, -FLOAT32.max, torch.inf, 10**400, torch.ones(2)]),
        ("softcap", [FLOAT32.max, FLOAT32.tiny, 1e-60, torch.nan, 10**400]),
    ],
)
def test_values_past_the_limits_are_refused(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"^{name} "):
            attend(**{name: value})


def test_more_non_causal_rows_than_keys_all_see_them(format, device):
    batch = Batch(format, device, [16], [40])
    batch.store(v=1)
    assert (batch.attend(causal=False).float() - 1).abs().max() < 0.07
    batch.check(causal=False)
