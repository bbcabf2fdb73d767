"""Small inputs on which paged attention has gone wrong elsewhere."""

import math

import pytest
import torch
from harness import Batch, ints, relative_error, tree_of

import thrud


def assert_rows(out, values, tolerance=0.01):
    """Every element of row i is values[i]."""
    expected = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1).expand(out.shape)
    torch.testing.assert_close(out.float().cpu(), expected, rtol=tolerance, atol=0)


def counting(device, length, rows):
    """With q = 0 and token t's value t, a row's output is the mean position that it sees."""
    batch = Batch("bf16", device, [length], [rows])
    batch.q.zero_()
    batch.store(v=torch.arange(length, device=device).view(-1, 1, 1))
    return batch


def workspace_for(batch, **changes):
    tokens, q_heads, head_dim = batch.q.shape
    shape = {"q_heads": q_heads, "kv_heads": batch.cache.kv_heads, "head_dim": head_dim}
    limits = {"max_requests": len(batch.lengths), "max_tokens": tokens}
    return thrud.workspace_size(
        format=batch.cache.format, device=batch.device, **(shape | limits | changes)
    )


def test_stale_bytes_have_no_effect(format, device):
    batch = Batch(format, device, [1, 17, 65])
    clean = batch.attend()
    batch.cache.data.fill_(0xFF)
    batch.store()
    workspace = torch.full((workspace_for(batch),), 0xFF, dtype=torch.uint8, device=device)
    assert torch.equal(batch.attend(workspace=workspace), clean)


@pytest.mark.parametrize("lengths", [[17, 5, 33, 0], [0, 0, 0, 0]])
def test_padding_gives_zero(format, device, lengths):
    batch = Batch(format, device, lengths, [1, 0, 1, 1])
    batch.q = torch.cat([batch.q, batch.random(2, 8, 128)])  # Rows that nobody owns.
    out, lse = batch.attend(out=torch.full_like(batch.q, math.nan), return_lse=True)
    assert not out[2:].any()
    batch.check(out, lse)


def test_no_requests(device):
    batch = Batch("fp6", device, [5])
    out = thrud.attention(batch.q[:0], batch.cache, batch.table[:0], batch.seq_lens[:0])
    assert out.shape == (0, 8, 128)


def test_offsets_past_32_bits(device):
    memory = torch.empty(4097, 1 << 20, dtype=torch.uint8, device=device)  # Mostly never touched.
    cache = thrud.PagedCache.from_buffer(
        memory, page_size=16, kv_heads=1, head_dim=128, format="fp6"
    )
    table = ints([0, 2048, 4096], device).view(3, 1)
    v = torch.tensor([1, 2, 3]).view(3, 1, 1).repeat(1, 1, 128).to(device, torch.bfloat16)
    slots = table[:, 0].long() * 16
    out = thrud.attention(v, cache, table, ints([1] * 3, device), k=v, v=v, slots=slots)
    assert_rows(out, [1, 2, 3], 0.04)


@pytest.mark.parametrize("heads", [(40, 8), (24, 4), (28, 4), (12, 1), (64, 1), (8, 8)])
def test_each_query_head_reads_its_own_kv_head(device, heads):
    batch = Batch("fp8", device, [40], heads=heads)
    batch.store(v=torch.arange(1, heads[1] + 1, device=device).view(1, -1, 1))
    group = heads[0] // heads[1]
    assert_rows(batch.attend().transpose(0, 1), [head // group + 1 for head in range(heads[0])])


@pytest.mark.parametrize(
    ("tokens", "strides"),
    [(4, (6144, 128, 1)), (1, (4097, 128, 1)), (4, (128, 512, 1)), (4, (4227, 131, 1))],
)
def test_strided_q_and_out_give_the_same_bits(format, device, tokens, strides):
    batch = Batch(format, device, [70], [tokens], heads=(32, 8))
    packed = batch.attend()
    memory = torch.full((2, 32768), math.nan, dtype=batch.dtype, device=device)
    q, out = (half[1:].as_strided(batch.q.shape, strides) for half in memory)
    batch.q = q.copy_(batch.q)
    assert batch.attend(out=out) is out
    assert torch.equal(out, packed)
    assert memory[1].isfinite().sum() == out.numel()


def test_expanded_and_strided_inputs_are_read_as_torch_means_them(packed_format, device):
    batch = Batch(packed_format, device, [40, 40, 40], heads=(4, 2))
    batch.cache.append(
        batch.k[:1].expand_as(batch.k), batch.v[:, :1].expand_as(batch.v), batch.slots
    )
    k, v = batch.cache.read(batch.slots)
    assert torch.equal(k[0], k[-1])
    assert torch.equal(v[:, 0], v[:, 1])

    batch.store()
    batch.q = batch.q[:1, :1].expand_as(batch.q)
    batch.table = batch.table[1:2].expand(3, -1)
    batch.seq_lens = ints([40, -1, 9, -1, 33, -1], device)[::2]
    batch.check(sinks=torch.ones(1, device=device).expand(4))


@pytest.mark.parametrize("layout", ["wide", "transposed"])
def test_page_tables_with_other_strides(device, layout):
    batch = Batch("fp6", device, [40, 33])
    packed, table = batch.attend(), batch.table
    batch.table = table.repeat(1, 2)[:, :3] if layout == "wide" else table.T.contiguous().T
    assert torch.equal(batch.attend(), packed)


@pytest.mark.parametrize("page", [16, 48, 480, 1056])
def test_page_sizes_with_a_padded_stride(format, device, page):
    length = 2 * page + 65
    size = thrud.page_bytes(format, page, 1, 256)
    memory = torch.zeros(-(-length // page), size + 48, dtype=torch.uint8, device=device)
    cache = thrud.PagedCache.from_buffer(
        memory, page_size=page, kv_heads=1, head_dim=256, format=format
    )
    Batch(format, device, [length], dim=256, page=page, cache=cache).check()
    assert not memory[:, size:].any()


def test_trees(device):
    batch = counting(device, 5, 4)
    tree = torch.tensor(tree_of([None, 0, 0, 1]), device=device)
    assert_rows(batch.attend(tree_mask=tree), [0.5, 1, 4 / 3, 1.75])
    assert_rows(batch.attend(), [0.5, 1, 1.5, 2])
    assert_rows(batch.attend(causal=False), [2] * 4)
    assert_rows(batch.attend(causal=ints([0], device)), [2] * 4)


@pytest.mark.parametrize(
    ("length", "window", "mean"),
    [(6, 4, 3.5), (6, 1, 5), (20, 3, 18), (20, 4, 17.5), (20, 5, 17), (6, 2**40, 2.5)],
)
def test_window_edges(device, length, window, mean):
    assert_rows(counting(device, length, 1).attend(window=window), [mean])


def test_a_scale_of_zero_is_not_the_default(device):
    batch = counting(device, 6, 1)
    batch.q.normal_()
    assert_rows(batch.attend(scale=0), [2.5])
    assert_rows(batch.attend(scale=0, k=batch.k, v=batch.v, slots=batch.slots), [2.5])


@pytest.mark.parametrize(("format", "values"), [("fp6", [600, 1e-4, 0]), ("fp8", [448, 0, 0])])
def test_value_range(format, device, values):
    batch = Batch(format, device, [1, 1, 1])
    batch.store(v=torch.tensor([600, 1e-4, 0], device=device).view(3, 1, 1))
    assert_rows(batch.attend(), values, 0.04)


@pytest.mark.parametrize("format", ["k6v4", "int4"])
def test_value_range_in_four_bits(format, device):
    """A row with one channel is flat once rotated, so four bits hold it."""
    batch = Batch(format, device, [1, 1, 1])
    batch.v.zero_()
    batch.v[..., 5] = torch.tensor([[600], [1e-4], [0]], device=device)
    batch.store()
    assert_rows(batch.attend()[..., 5:6], [600, 1e-4, 0])


def test_very_negative_logits(device):
    batch = Batch("bf16", device, [2])
    batch.q.fill_(64)
    batch.store(k=-64, v=1)
    out, lse = batch.attend(return_lse=True)
    assert_rows(out, [1])
    assert_rows(lse[..., None], [-46340.26], 1e-5)


def test_a_sink_counts_once(format, device):
    batch = Batch(format, device, [4096])
    batch.q.zero_()
    batch.store(v=1)
    stored = batch.cache.read(batch.slots[:1])[1].mean().item()
    assert_rows(batch.attend(sinks=torch.full((8,), math.log(4096), device=device)), [stored / 2])


def test_lse_and_merge(device):
    few, many = Batch("bf16", device, [2]), Batch("bf16", device, [8])
    for batch, value in ((few, 0), (many, 1)):
        batch.q.zero_()
        batch.store(v=value)
    out, lse = many.attend(return_lse=True)
    assert_rows(lse[..., None], [2.0794], 1e-3)
    out, lse = thrud.merge(*few.attend(return_lse=True), out, lse)
    assert_rows(out, [0.8])
    assert_rows(lse[..., None], [math.log(10)], 1e-3)


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_the_workspace_asked_for_is_enough_and_needed(packed_format, device, batch_invariant):
    batch = Batch(packed_format, device, [600] * 8, [3] * 8, heads=(64, 8))
    size = workspace_for(batch, batch_invariant=batch_invariant)
    memory = torch.full((size + 512,), 0xA5, dtype=torch.uint8, device=device)
    batch.check(batch.attend(workspace=memory[256:-256], batch_invariant=batch_invariant))
    assert (torch.cat([memory[:256], memory[-256:]]) == 0xA5).all()
    with pytest.raises(ValueError, match=f"workspace has {size - 1} bytes .* needs {size}"):
        batch.attend(workspace=memory[256:-257], batch_invariant=batch_invariant)


def test_the_workspace_of_a_full_batch_is_small(format, device):
    shape = {"q_heads": 24, "kv_heads": 4, "head_dim": 256}
    size = thrud.workspace_size(
        format=format, device=device, max_requests=256, max_tokens=2048, **shape
    )
    assert size <= 64 << 20


def test_batch_invariance(format, device):
    lengths = [5000, *torch.randint(1, 300, (15,)).tolist(), 5000]
    batch = Batch(format, device, lengths, [1, *torch.randint(0, 9, (15,)).tolist(), 1])
    batch.q[-1], batch.table[-1] = batch.q[0], batch.table[0]
    out = batch.attend(batch_invariant=True)
    alone = thrud.attention(
        batch.q[:1], batch.cache, batch.table[:1], batch.seq_lens[:1], batch_invariant=True
    )
    assert torch.equal(out[:1], alone)
    assert torch.equal(out[-1:], alone)


def test_a_nan_stays_in_its_request(format, device):
    batch = Batch(format, device, [100, 100])
    clean = batch.attend()
    batch.q[0, 0, 0] = batch.k[3] = batch.v[5] = math.nan
    batch.store()
    assert torch.equal(batch.attend()[1], clean[1])


def test_float32_on_the_cpu(format):
    batch = Batch(format, "cpu", [50], [2])
    batch.q = torch.randn(batch.q.shape)
    assert batch.attend().dtype == torch.float32
    batch.check()


@pytest.mark.cuda
def test_each_device_attends_over_the_others_pages(format):
    for writer, reader in (("cpu", "cuda"), ("cuda", "cpu")):
        batch = Batch(format, writer, [300, 77], [1, 4], heads=(8, 2))
        cache = thrud.PagedCache.from_buffer(
            batch.cache.data.to(reader), page_size=16, kv_heads=2, head_dim=128, format=format
        )
        q, table, lengths, starts = (
            x.to(reader) for x in (batch.q, batch.table, batch.seq_lens, batch.q_starts)
        )
        batch.check(thrud.attention(q, cache, table, lengths, q_starts=starts))


@pytest.mark.cuda
def test_no_call_makes_a_copy_of_the_cache():
    batch = Batch("fp6", "cuda", [1 << 15], heads=(32, 8))
    size = workspace_for(batch)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = batch.attend()
    assert torch.cuda.max_memory_allocated() - before <= size + (2 << 20)
    assert relative_error(out, batch.expected()[0]) <= 0.005
