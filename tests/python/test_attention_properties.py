"""Random batches and options against the float64 reference."""

import pytest
import torch
from harness import Batch, ints, relative_error, tree_of
from hypothesis import given
from hypothesis import strategies as st

import thrud

DIMS = [*range(32, 257, 16), 512]
SHAPES = st.fixed_dictionaries(
    {
        "heads": st.sampled_from([(1, 1), (8, 1), (6, 2), (4, 4), (7, 1)]),
        "dim": st.one_of(
            st.sampled_from([64, 128, 256]),
            st.sampled_from([*DIMS, (192, 128)]),
            st.tuples(st.sampled_from(DIMS), st.sampled_from(DIMS)),
        ),
        "page": st.sampled_from([16, 48, 128]),
    }
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "scale": st.sampled_from([0.0, 0.03, 0.25, -0.1]),
        "causal": st.booleans(),
        "window": st.integers(1, 200),
        "softcap": st.sampled_from([2.0, 30.0]),
        "batch_invariant": st.booleans(),
        "max_q_len": st.sampled_from([-1, 0, 1, 5, 2**40]),
    },
)
# A span is drawn as its distance from the request's end and its size, so that it meets the step.
SPANS = st.lists(st.tuples(st.integers(-5, 45), st.integers(0, 120)), max_size=3)
MASKS = st.fixed_dictionaries(
    {},
    optional={
        "window_ahead": st.integers(1, 30),
        "attention_chunk": st.integers(1, 150),
        "spans": SPANS,
        "spans_in_window": st.booleans(),
        "alibi_slopes": st.sampled_from([0.5, 0.01]),
    },
)
# A step may be longer than its sequence, and either may be empty.
REQUESTS = st.lists(
    st.tuples(st.integers(0, 400), st.sampled_from([0, 1, 1, 2, 5, 40])), min_size=1, max_size=4
)


def mask_options(batch, masks):
    """What was drawn from MASKS, as arguments for this batch."""
    options = dict(masks)
    if "spans" in masks:
        table = [
            [(max(length - gap - size, 0), max(length - gap, 0)) for gap, size in masks["spans"]]
            for length in batch.lengths
        ]
        options["spans"] = ints(table, batch.device).view(len(table), len(masks["spans"]), 2)
    if "alibi_slopes" in masks:
        slopes = masks["alibi_slopes"] * torch.rand(batch.q.shape[1])
        options["alibi_slopes"] = slopes.to(batch.device)
    return options


def test_every_head_dim_of_keys_and_of_values(format, device):
    assert list(thrud.head_dims(format)) == DIMS
    for dim in *DIMS, *zip(DIMS, reversed(DIMS), strict=True):
        Batch(format, device, [70, 21], [1, 5], heads=(4, 2), dim=dim).check()


@pytest.mark.parametrize("causal", [True, False])
@given(REQUESTS, SHAPES, OPTIONS, MASKS, st.booleans())
def test_masks_and_value_gains(format, device, causal, requests, shape, options, masks, gain):
    torch.manual_seed(0)
    batch = Batch(format, device, *zip(*requests, strict=True), **shape)
    if gain and thrud.is_packed(format):
        batch.use_value_gain()
    batch.check(**options | mask_options(batch, masks) | {"causal": causal})


@pytest.mark.parametrize(
    ("options", "seen"),
    [
        ({"attention_chunk": 4}, ["4", "45", "456", "4567", "8", "89"]),
        ({"attention_chunk": 4, "causal": False}, ["4567"] * 4 + ["89"] * 2),
        (
            {"window": 3, "window_ahead": 2, "causal": False},
            ["2345", "3456", "4567", "5678", "6789", "789"],
        ),
        ({"window": 2, "spans": [(3, 7)]}, ["3456", "3456", "3456", "67", "78", "89"]),
        (
            {"window": 2, "spans": [(3, 7), (0, 0)], "spans_in_window": True},
            ["3456", "456", "56", "67", "78", "89"],
        ),
    ],
)
def test_the_last_six_of_ten_rows_see_these_positions(device, options, seen):
    """Worked out by hand, so it checks the reference too. Value t is 1 in channel t alone."""
    batch = Batch("bf16", device, [10], [6], heads=(1, 1), dim=32)
    batch.store(k=0, v=torch.eye(10, 32, device=device)[:, None])
    if "spans" in options:
        options = options | {"spans": ints([options["spans"]], device)}
    for out in batch.attend(**options), batch.expected(**options)[0]:
        assert ["".join(map(str, row[0].nonzero()[:, 0].tolist())) for row in out] == seen


@given(REQUESTS, SHAPES, OPTIONS, st.booleans(), st.booleans())
def test_ragged_batches(format, device, requests, shape, options, sinks, flags):
    torch.manual_seed(0)
    batch = Batch(format, device, *zip(*requests, strict=True), **shape)
    if sinks:
        options["sinks"] = torch.randn(shape["heads"][0]).to(device)
    if flags:
        options["causal"] = (torch.rand(len(requests)) < 0.5).to(device)
    batch.check(**options)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=64), st.integers(0, 150), SHAPES, OPTIONS)
def test_trees(format, device, picks, context, shape, options):
    torch.manual_seed(0)
    masks = tree_of([pick % node if node else None for node, pick in enumerate(picks)])
    signed = [mask - (mask >> 63 << 64) for mask in masks]
    batch = Batch(format, device, [context + len(masks)], [len(masks)], **shape)
    batch.check(tree_mask=torch.tensor(signed, device=device), **options)


@given(REQUESTS, SHAPES, OPTIONS, MASKS, st.booleans())
def test_the_packaged_reference_agrees(
    packed_format, device, requests, shape, options, masks, gain
):
    torch.manual_seed(0)
    options = {name: options[name] for name in options.keys() - {"batch_invariant", "max_q_len"}}
    batch = Batch(packed_format, device, *zip(*requests, strict=True), **shape)
    options |= mask_options(batch, masks)
    if gain:
        batch.use_value_gain()
    out, lse = thrud.reference_attention(
        batch.q, batch.cache, batch.table, batch.seq_lens, q_starts=batch.q_starts, **options
    )
    expected_out, expected_lse = batch.expected(**options)
    assert out.dtype == lse.dtype == torch.float64
    assert relative_error(out, expected_out) < 1e-5
    torch.testing.assert_close(lse, expected_lse, atol=1e-5, rtol=1e-5)


@given(st.integers(1, 6), st.integers(0, 6), SHAPES)
def test_merging_two_parts_gives_the_whole(packed_format, device, first_pages, last_pages, shape):
    torch.manual_seed(0)
    first, last = first_pages * shape["page"], last_pages * shape["page"]
    batch = Batch(packed_format, device, [first + last], [3], **shape)
    parts = [
        thrud.attention(
            batch.q, batch.cache, table, ints([length], device), causal=False, return_lse=True
        )
        for table, length in ((batch.table, first), (batch.table[:, first_pages:], last))
    ]
    batch.check(*thrud.merge(*parts[0], *parts[1]), causal=False)


@given(st.lists(st.integers(4, 100), min_size=1, max_size=4), st.integers(1, 4), SHAPES)
def test_a_fused_append_equals_two_calls(format, device, lengths, rows, shape):
    torch.manual_seed(0)
    batch = Batch(format, device, lengths, [rows] * len(lengths), **shape)
    step = [
        torch.cat([x[-rows:] for x in y.split(lengths)]) for y in (batch.k, batch.v, batch.slots)
    ]
    k, v, slots = step
    apart, stored = batch.attend(q_starts=None), batch.cache.data.clone()
    batch.cache.append(-k, -v, slots)
    assert torch.equal(batch.attend(q_starts=None, k=k, v=v, slots=slots), apart)
    assert torch.equal(batch.cache.data, stored)
