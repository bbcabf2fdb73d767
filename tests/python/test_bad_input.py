"""Bad input gets an error that names it, and leaves the cache as it was."""

import math

import pytest
import torch
from harness import Batch

import thrud


def step_of(batch):
    """The arguments of a valid call that would change the cache."""
    names = "q", "cache", "page_table", "seq_lens", "k", "v", "slots"
    values = batch.q, batch.cache, batch.table, batch.seq_lens
    return dict(zip(names, (*values, -batch.k[:2], -batch.v[:2], batch.slots[:2]), strict=True))


def assert_refused(batch, error, message, **changes):
    before = batch.cache.data.clone()
    with pytest.raises(error, match=message):
        thrud.attention(**(step_of(batch) | changes))
    assert torch.equal(batch.cache.data, before)


# The argument, how it is spoilt (from itself, or from q if the call lacks it), and the message.
SPOILT = [
    ("q", lambda q: q[0], r"q has shape \[8, 128\]"),
    ("q", lambda q: q[..., :64], "head_dim 64"),
    ("q", lambda q: q[:, :7], "q_heads 7 is not a multiple of kv_heads 2"),
    ("q", lambda q: q[:1], "cannot share equally"),
    ("q", lambda q: q.double(), "q has dtype torch.float64"),
    ("q", lambda q: q.to("meta"), "q is on device meta"),
    ("q", lambda q: q.repeat(1, 1, 2)[..., ::2], "q's last axis must be contiguous"),
    ("page_table", lambda table: table.long(), "page_table has dtype torch.int64"),
    ("page_table", lambda table: table[0], "page_table has shape"),
    ("page_table", lambda table: table.to("meta"), "page_table is on device meta"),
    ("seq_lens", lambda lengths: lengths.long(), "seq_lens has dtype torch.int64"),
    ("seq_lens", lambda lengths: lengths[:1], r"seq_lens has shape \[1\]"),
    ("k", lambda k: k[:, :1], r"k has shape \[2, 1, 128\]"),
    ("k", lambda k: None, "k and v go together"),
    ("v", lambda v: v[:1], r"v has shape \[1, 2, 128\]"),
    ("v", lambda v: v.to(torch.int16), "v has dtype torch.int16"),
    ("slots", lambda slots: slots.int(), "slots has dtype torch.int32"),
    ("slots", lambda slots: slots[:1], r"slots has shape \[1\]"),
    ("q_starts", lambda q: q.new_zeros(2, dtype=torch.int32), r"q_starts has shape \[2\]"),
    ("causal", lambda q: q.new_ones(3, dtype=torch.bool), r"causal has shape \[3\]"),
    ("sinks", lambda q: q.new_zeros(8), "sinks has dtype torch.bfloat16"),
    ("sinks", lambda q: q.new_zeros(2, dtype=torch.float32), r"sinks has shape \[2\]"),
    ("tree_mask", lambda q: q.new_ones(1, dtype=torch.int64), r"tree_mask has shape \[1\]"),
    ("out", lambda q: q[:1].clone(), r"out has shape \[1, 8, 128\]"),
    ("out", lambda q: q, "out must not be the same memory as q"),
    ("out", lambda q: q[:1].clone().expand_as(q), "out is an expanded tensor"),
    ("workspace", lambda q: q.new_empty(8), "workspace has 16 bytes"),
    ("workspace", lambda q: q.new_empty(1 << 25)[1:], "workspace must be aligned to 16"),
    ("workspace", lambda q: q.new_empty(64)[::2], "workspace must be contiguous"),
    ("window", lambda q: 0, "window is 0"),
    ("window", lambda q: -1, "window is -1"),
    ("window_ahead", lambda q: 0, "window_ahead is 0"),
    ("attention_chunk", lambda q: -4, "attention_chunk is -4"),
    ("spans", lambda q: q.new_zeros(2, 1, 2, dtype=torch.int64), "spans has dtype torch.int64"),
    ("spans", lambda q: q.new_zeros(2, 2, dtype=torch.int32), r"spans has shape \[2, 2\]"),
    ("spans", lambda q: q.new_zeros(1, 3, 2, dtype=torch.int32), r"spans has shape \[1, 3, 2\]"),
    ("spans", lambda q: q.new_zeros(2, 1025, 2, dtype=torch.int32), "max_spans is 1025"),
    ("alibi_slopes", lambda q: q.new_zeros(8), "alibi_slopes has dtype torch.bfloat16"),
    ("alibi_slopes", lambda q: q.new_zeros(2).float(), r"alibi_slopes has shape \[2\]"),
    ("softcap", lambda q: -1.0, "softcap is -1"),
    ("scale", lambda q: math.nan, "scale is nan"),
    ("scale", lambda q: 1e39, "scale is inf"),
]


@pytest.mark.parametrize(("name", "spoil", "message"), SPOILT, ids=[row[2] for row in SPOILT])
def test_attention_names_the_bad_argument(device, name, spoil, message):
    batch = Batch("fp6", device, [20, 30], heads=(8, 2))
    assert_refused(batch, ValueError, message, **{name: spoil(step_of(batch).get(name, batch.q))})


@pytest.mark.parametrize(
    "name",
    [
        "q",
        "cache",
        "page_table",
        "seq_lens",
        "k",
        "out",
        "window",
        "window_ahead",
        "attention_chunk",
        "spans",
        "alibi_slopes",
    ],
)
def test_wrong_types(name):
    assert_refused(Batch("fp6", "cpu", [20, 30]), TypeError, f"{name} must be a", **{name: [1]})


def test_a_tree_goes_with_no_other_mask_but_a_window(device):
    batch, tree = Batch("fp6", device, [20, 30]), torch.tensor([1, 1], device=device)
    for name, value in {
        "window_ahead": 3,
        "attention_chunk": 8,
        "spans": torch.zeros(2, 1, 2, dtype=torch.int32, device=device),
        "alibi_slopes": torch.ones(8, device=device),
    }.items():
        message = f"tree_mask does not go with .*{name}"
        assert_refused(batch, thrud.UnsupportedError, message, tree_mask=tree, **{name: value})


def test_values_and_outputs_of_the_keys_width_are_refused(device):
    batch = Batch("fp6", device, [20, 30], dim=(192, 128))
    assert_refused(batch, ValueError, r"v has shape \[2, 1, 192\]", v=batch.k[:2])
    assert_refused(batch, ValueError, r"out has shape \[2, 8, 192\]", out=batch.q.clone())


@pytest.mark.parametrize("fault", ["length", "page id"])
def test_requests_outside_the_cache(device, fault):
    batch = Batch("fp6", device, [20, 30])
    clean = batch.attend()
    if fault == "length":
        batch.seq_lens[0] = 33
    else:
        batch.table[0, 1] = batch.cache.num_pages
    if device == "cpu":
        assert_refused(batch, ValueError, r"seq_lens\[0\] is 33|page id 4")
    else:
        out = batch.attend()
        assert out[0].isnan().all()
        torch.testing.assert_close(out[1], clean[1], atol=0.01, rtol=0.01)


@pytest.mark.parametrize("slot", [-2, 64, 2**40])
def test_slots_outside_the_cache(device, slot):
    batch = Batch("fp6", device, [20, 30])
    slots, before = torch.tensor([slot, slot], device=device), batch.cache.data.clone()
    if device == "cpu":
        assert_refused(batch, ValueError, rf"slots\[0\] is {slot}", slots=slots)
    else:
        batch.cache.append(batch.k[:2], batch.v[:2], slots)
        assert torch.equal(batch.cache.data, before)


@pytest.mark.cuda
def test_what_only_the_gpu_refuses():
    batch = Batch("bf16", "cuda", [20, 30])
    assert_refused(batch, ValueError, "q .*float32", q=batch.q.float())
    assert_refused(batch, ValueError, "k .*fp16", k=batch.k[:2].half())
    assert_refused(batch, ValueError, "seq_lens is on device cpu", seq_lens=batch.seq_lens.cpu())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"head_dim": 72}, thrud.UnsupportedError, "head_dim 72 .*16 from 32 to 256, or 512"),
        ({"head_dim": 16}, thrud.UnsupportedError, "head_dim 16 "),
        ({"v_head_dim": 272}, thrud.UnsupportedError, "v_head_dim 272 "),
        ({"v_head_dim": -64}, thrud.UnsupportedError, "v_head_dim -64 "),
        ({"v_head_dim": 64.0}, TypeError, "v_head_dim must be an integer"),
        ({"head_dim": 2**32 + 64}, ValueError, "head_dim .* does not fit"),
        ({"page_size": 24}, ValueError, "page_size 24"),
        ({"page_size": 16.0}, TypeError, "page_size must be an integer"),
        ({"kv_heads": 0}, ValueError, "kv_heads is 0"),
        ({"num_pages": 0}, ValueError, "num_pages is 0"),
        ({"format": "fp7"}, thrud.UnsupportedError, "'fp7' .*bf16, fp16, fp8, fp6"),
        ({"device": "meta"}, thrud.UnsupportedError, "device meta"),
        ({"kv_heads": 2}, ValueError, r"calibration has shape \[1, 64\]"),
        ({"format": "fp8"}, ValueError, "fp8 takes no calibration"),
        ({"calibration": "auto"}, TypeError, "must be a Calibration"),
    ],
)
def test_bad_caches(changes, error, message):
    calibration = thrud.Calibration(torch.zeros(1, 64), torch.ones(1, 64))
    good = {"num_pages": 1, "page_size": 16, "kv_heads": 1, "head_dim": 64}
    with pytest.raises(error, match=message):
        thrud.PagedCache(**(good | {"calibration": calibration} | changes))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:, :1584], "has 1584 bytes, but needs 1600"),
        (lambda data: data[:, 8:1608], "aligned to 16"),
        (lambda data: data.as_strided((2, 1600), (1608, 1)), "aligned to 16"),
        (lambda data: data[:, ::2], "each page of data must be contiguous"),
        (lambda data: data[:1].expand(2, -1), "overlap"),
        (lambda data: data.flatten()[:2000], "whole pages of 1600 bytes"),
        (lambda data: data[:0], "no pages"),
    ],
)
def test_bad_buffers(spoil, message):
    data = spoil(torch.zeros(2, 3200, dtype=torch.uint8))
    with pytest.raises(ValueError, match=message):
        thrud.PagedCache.from_buffer(data, page_size=16, kv_heads=1, head_dim=64, format="fp6")


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("k", lambda k: k[0], "k has shape"),
        ("k", lambda k: k.view(torch.uint8), "k has dtype torch.uint8"),
        ("v", lambda v: v[:1], "v has shape"),
        ("v", lambda v: v.bfloat16(), "v has dtype"),
        ("v", lambda v: v[:1].expand_as(v), "v_page_stride is 0 bytes"),
        ("v", lambda v: v.new_empty(2, 16, 2, 128)[..., ::2], "v's last axis"),
        ("k", lambda k: k.new_empty(2, 16, 2, 80)[..., 8:72], "k must be aligned to 16"),
        ("k", lambda k: k.new_empty(2, 16, 2, 72)[..., :64], "k_head_stride .* aligned to 16"),
        ("k_scale", lambda k: 0.0, "k_scale is 0.0"),
        ("k_scale", lambda k: torch.ones(3), r"k_scale has shape \[3\]"),
        ("v_scale", lambda k: torch.ones(1).half(), "v_scale has dtype"),
        ("v_scale", lambda k: torch.ones(1, device="meta"), "v_scale is on device meta"),
        ("v_scale", lambda k: torch.ones(4)[::2], "v_scale must be contiguous"),
    ],
)
def test_bad_wraps(name, spoil, message):
    k, v = torch.zeros(2, 2, 16, 2, 64, dtype=torch.float8_e4m3fn)
    with pytest.raises(ValueError, match=message):
        thrud.PagedCache.wrap(**({"k": k, "v": v} | {name: spoil(k)}))


def test_bad_merges(device):
    out, lse = Batch("fp6", device, [20, 30]).attend(return_lse=True)
    with pytest.raises(ValueError, match="out_b has shape"):
        thrud.merge(out, lse, out[:1], lse)
    with pytest.raises(ValueError, match="lse_b has shape"):
        thrud.merge(out, lse, out, lse.T)
    with pytest.raises(ValueError, match="lse_a has dtype"):
        thrud.merge(out, lse.double(), out, lse)
