"""flash_attn_with_kvcache, and appending without slots, against float64."""

import itertools
import math
import random

import pytest
import torch
from harness import Batch, input_type, ints, relative_error

import thrud

PAGE, WIDTH, KV_HEADS = 16, 5, 2
WINDOWS = [(-1, -1), (-1, 0), (0, 0), (7, 0), (20, 20), (200, 200), (9, 4), (9, -1), (-1, 3)]


def flash_reference(q, k, v, *, causal, window_size, softmax_scale, softcap, alibi_slopes):
    """One sequence, by FlashAttention's docstring: masks are aligned to the bottom right."""
    k, v = (x.double().cpu().repeat_interleave(q.shape[1] // KV_HEADS, 1) for x in (k, v))
    scores = torch.einsum("nhd,thd->hnt", q.double().cpu(), k) * (
        softmax_scale or q.shape[2] ** -0.5
    )
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    left, right = window_size[0], 0 if causal else window_size[1]
    ahead = torch.arange(len(k)) - (torch.arange(len(q))[:, None] + len(k) - len(q))
    if alibi_slopes is not None:
        scores -= alibi_slopes.double().cpu().view(-1, 1, 1) * ahead.abs()
    hidden = ((ahead < -left) & (left >= 0)) | ((ahead > right) & (right >= 0))
    scores = scores.masked_fill(hidden, -math.inf)
    return torch.einsum("hnt,thd->nhd", scores.softmax(-1).nan_to_num(0), v), scores.logsumexp(-1)


def slots_of(pages, length, page_size):
    positions = torch.arange(length, device=pages.device)
    return pages[positions // page_size].long() * page_size + positions % page_size


def test_a_seeded_grid_of_options(format, device):
    dice, dtype = random.Random(format), input_type(format)
    grid = itertools.product([False, True], WINDOWS, ["none", "same", "other"])
    for causal, window_size, new in grid:
        batch, dim = dice.choice([1, 3]), dice.choice([32, 64, 80, 128, 192, 256])
        v_dim = dice.choice([dim, dim, 128])
        seqlen_q, heads = dice.choice([1, 1, 4, 19]), KV_HEADS * dice.choice([1, 3])
        seqlen_new = {"none": 0, "same": seqlen_q, "other": dice.randint(1, 20)}[new]
        paged = dice.random() < 0.7
        page_size, width = (PAGE, WIDTH) if paged else (PAGE * WIDTH, 1)
        cache, twin = (
            thrud.PagedCache(
                4 * width, page_size, KV_HEADS, dim, v_head_dim=v_dim, format=format, device=device
            )
            for _ in range(2)
        )
        everywhere = torch.arange(4 * PAGE * WIDTH, device=device)
        old = (torch.randn(len(everywhere), KV_HEADS, x).to(device, dtype) for x in (dim, v_dim))
        cache.append(*old, everywhere)
        twin.data.copy_(cache.data)

        table = (torch.randperm(4 * width) if paged else torch.arange(4)).view(4, width)
        table, arguments = table.to(device, torch.int32), {}
        rows = list(range(batch))
        if dice.random() < 0.4:
            rows = dice.sample(range(4), batch)
            arguments["cache_batch_idx"] = ints(rows, device)
        if paged:
            name = dice.choice(["block_table", "page_table"])
            arguments[name] = table if arguments else table[:batch]
        lengths = [dice.choice([0, 2, dice.randint(0, 60)]) for _ in rows]
        arguments["cache_seqlens"] = ints(lengths, device)
        if dice.random() < 0.2:
            lengths, arguments["cache_seqlens"] = [lengths[0]] * batch, lengths[0]
        elif new == "none" and dice.random() < 0.2:
            lengths, arguments["cache_seqlens"] = [PAGE * WIDTH] * batch, None
        q = torch.randn(batch, seqlen_q, heads, dim).to(device, dtype)
        k, v = (torch.randn(batch, seqlen_new, KV_HEADS, x).to(device, dtype) for x in (dim, v_dim))
        if seqlen_new:
            arguments |= {"k": k, "v": v}
        options = {"causal": causal, "window_size": window_size}
        options |= {"softmax_scale": dice.choice([None, 0.2]), "softcap": dice.choice([0.0, 2.0])}
        slopes = torch.rand(heads).to(device)
        options["alibi_slopes"] = dice.choice([None, None, slopes, slopes[None]])

        out, lse = thrud.flash_attn_with_kvcache(
            q, cache, return_softmax_lse=True, **arguments, **options
        )
        for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
            slots = slots_of(table[row], length + seqlen_new, page_size)
            twin.append(k[index], v[index], slots[length:])
            expected, expected_lse = flash_reference(q[index], *twin.read(slots), **options)
            assert relative_error(out[index], expected) <= 0.005, (options, lengths, seqlen_q)
            torch.testing.assert_close(
                lse[index].double().cpu(), expected_lse, atol=0.02, rtol=0.002
            )
        assert torch.equal(cache.data, twin.data)


def test_flashattentions_own_tensors_are_updated_in_place_and_it_compiles(device):
    k_cache, v_cache = torch.zeros(2, 3, 32, KV_HEADS, 64, dtype=torch.bfloat16, device=device)
    cache = thrud.PagedCache.wrap(k_cache, v_cache)
    q, k, v = torch.randn(3, 3, 1, KV_HEADS, 64).to(device, torch.bfloat16)
    call = torch.compile(thrud.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    out = call(q, cache, cache, k, v, cache_seqlens=ints([0, 31, 5], device), window_size=(0, 0))
    assert torch.equal(out, v)
    assert torch.equal(k_cache[[0, 1, 2], [0, 31, 5]], k[:, 0])
    assert k_cache.count_nonzero() == k.count_nonzero()


ONES = torch.ones(2, 1, 1, 64)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        *(
            ({name: ONES}, thrud.UnsupportedError, name)
            for name in ("rotary_cos", "rotary_sin", "cache_leftpad")
        ),
        ({"num_splits": 4}, thrud.UnsupportedError, "num_splits"),
        ({"alibi_slopes": torch.ones(2, 1)}, thrud.UnsupportedError, "for each sequence"),
        ({"window_size": 9}, TypeError, "window_size"),
        ({"causal": None}, TypeError, "causal"),
        ({"k_cache": ONES}, TypeError, r"PagedCache\.wrap"),
        ({"v_cache": ONES}, ValueError, "v_cache"),
        ({"q": ONES[0]}, ValueError, "q has shape"),
        ({"k": ONES, "v": ONES}, ValueError, "need cache_seqlens"),
        ({"k": ONES, "cache_seqlens": 0}, ValueError, "k and v go together"),
        ({"k": ONES, "v": ONES, "cache_seqlens": 16}, ValueError, "the 16 tokens"),
        ({"cache_seqlens": torch.tensor([1, 2])}, ValueError, "cache_seqlens must be"),
        ({"block_table": ints([0], "cpu")[None]}, ValueError, "block_table has shape"),
    ],
)
def test_what_it_cannot_do_is_refused_by_name(arguments, kind, message):
    cache = thrud.PagedCache(2, 16, 1, 64)
    with pytest.raises(kind, match=message):
        thrud.flash_attn_with_kvcache(**{"q": ONES, "k_cache": cache, **arguments})
    assert not cache.data.any()


def ragged_step(format, device):
    """A batch whose step has been wiped from the cache, with two rows that no request owns."""
    batch = Batch(format, device, [40, 7, 0, 33, 1], [18, 0, 0, 1, 1], heads=(4, 2))
    ends = itertools.accumulate(batch.lengths)
    new = torch.cat([torch.arange(end - n, end) for end, n in zip(ends, batch.rows, strict=True)])
    whole = batch.cache.data.clone()
    batch.cache.append(-batch.k[new], -batch.v[new], batch.slots[new])
    batch.q, k, v = (torch.cat([x[:1], x, x[:1]]) for x in (batch.q, batch.k[new], batch.v[new]))
    batch.q_starts += 1
    return batch, k, v, whole


def test_slots_come_from_the_page_table(format, device):
    batch, k, v, whole = ragged_step(format, device)
    batch.check(batch.attend(k=k, v=v))
    assert torch.equal(batch.cache.data, whole)


@pytest.mark.parametrize("page", [-1, 99])
def test_a_page_outside_the_cache_is_never_written(page, device):
    batch = Batch("fp6", device, [20], heads=(2, 2))
    before, batch.table[0, 0] = batch.cache.data.clone(), page
    options = {"k": batch.k[:20], "v": batch.v[:20], "window": 1, "q_starts": None}
    if device == "cpu":
        with pytest.raises(ValueError, match=rf"k\[0\] on page id {page}"):
            batch.attend(**options)
    else:
        batch.attend(**options)
    assert torch.equal(batch.cache.data, before)


@pytest.mark.cuda
def test_a_graph_derives_slots_anew_at_each_replay():
    batch, k, v, whole = ragged_step("fp6", "cuda")
    real = batch.seq_lens.clone()
    batch.seq_lens.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = batch.attend(k=k, v=v)
    batch.seq_lens.copy_(real)
    graph.replay()
    batch.check(out)
    assert torch.equal(batch.cache.data, whole)
