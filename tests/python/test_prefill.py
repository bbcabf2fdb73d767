"""The dense route against float64, with a plain dense kernel and with PyTorch's."""

import itertools
import math

import pytest
import torch
from harness import Batch, input_type, ints, relative_error, visible
from hypothesis import given
from hypothesis import strategies as st

import thrud
from thrud._core.arguments import forced_platform
from thrud.integrations.common.prefill import DenseKernel, LayerShape, Route, torch_kernels
from thrud.integrations.common.prefill.route import limits_for
from thrud.integrations.common.prefill.slabs import GAP_TOKENS, Limits, Prompt, cut_into_slabs

SMALL = Limits(slab_tokens=400, rows=160, merged_rows=48)
BOUND = 0.005  # docs/prefill.md


def attend_plainly(shape, sequences, q, k, v, out):
    """Like a real kernel, it weights the values after a sequence's end by 0."""
    lse = q.new_empty(q.shape[:2], dtype=torch.float32)
    row = key = 0
    for i, (rows, keys) in enumerate(zip(sequences.row_counts, sequences.key_counts, strict=True)):
        if sequences.page_table is None:
            assert (sequences.q_starts[i], sequences.k_starts[i]) == (row, key)
            seen, excess = [x[key : key + keys] for x in (k, v)], v[key + keys :][:GAP_TOKENS]
        else:
            assert (sequences.q_starts[i], sequences.seq_lens[i]) == (row, keys)
            seen, excess = [x[sequences.page_table[i]].flatten(0, 1)[:keys] for x in (k, v)], v[:0]
        own = slice(row, row + rows)
        k_seen, v_seen = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in seen)
        logits = shape.scale * torch.einsum("nhd,thd->hnt", q[own].float(), k_seen)
        if shape.softcap:
            logits = shape.softcap * torch.tanh(logits / shape.softcap)
        if sequences.causal:
            logits.masked_fill_(~visible(rows, keys, True, shape.window, None), -math.inf)
        lse[own] = logits.logsumexp(-1).T
        out[own] = torch.einsum("hnt,thd->nhd", logits.softmax(-1), v_seen) + (0 * excess).sum()
        row, key = row + rows, key + keys
    return out, lse


PLAIN = DenseKernel("plain", attend_plainly, writes_out=True)


def kernel_named(name, device):
    if name == "vllm":
        pytest.importorskip("vllm")
        from thrud.integrations.vllm.flash_attention import flash_kernels, version_for

        return flash_kernels(version_for(torch.cuda.get_device_capability()), "fp6")[0]
    return PLAIN if name == "plain" else torch_kernels(torch.device(device))[0]


@pytest.fixture(
    params=[
        ("cpu", "plain"),
        ("cpu", "torch"),
        pytest.param(("cuda", "torch"), marks=pytest.mark.cuda),
        pytest.param(("cuda", "vllm"), marks=pytest.mark.cuda),
    ],
    ids="-".join,
)
def engine(request):
    device, name = request.param
    return device, kernel_named(name, device)


def shape_of(batch, **options):
    cache, (_, q_heads, dim) = batch.cache, batch.q.shape
    sizes = q_heads, cache.kv_heads, dim, cache.page_size
    options.setdefault("scale", dim**-0.5)
    options["v_head_dim"] = cache.v_head_dim
    return LayerShape(cache.format, batch.dtype, cache.device, *sizes, **options)


def routed(batch, kernel, limits=SMALL, *, sinks=None, pages=None, **options):
    shape = shape_of(batch, has_sinks=sinks is not None, **options)
    route = Route(shape, kernel, limits, min_rows=8)
    plan = route.plan(batch.rows, batch.lengths, batch.table, batch.seq_lens, batch.q_starts)
    out = batch.q.new_full((*batch.q.shape[:2], shape.value_dim), math.nan)
    route.attend(plan, batch.q, batch.cache, out, sinks=sinks, pages=pages)
    return out


def worst_request(batch, out, **options):
    pairs = zip(out.split(batch.rows), batch.expected(**options)[0].split(batch.rows), strict=True)
    return torch.tensor([relative_error(*pair) for pair in pairs]).max().item()


def stale_batch(format, device, lengths, rows, heads=(4, 2), dim=64, **options):
    """Every byte that holds no token is part of a NaN."""
    batch = Batch(format, device, lengths, rows, heads=heads, dim=dim, **options)
    batch.cache.data.fill_(0xFF)
    batch.store()
    return batch


# ---- Expanding -----------------------------------------------------------------------------------


def expand(batch, spans, rows, dtype=None):
    cache = batch.cache
    k, v = (x.new_full((rows, *x.shape[1:]), 7, dtype=dtype) for x in (batch.k, batch.v))
    cache.expand(batch.table, ints(spans, batch.device), k, v)
    return k, v


@pytest.mark.parametrize("dim", [64, 128, 256, 80, (192, 128), 512], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_expanding_gives_what_is_read_less_the_offset(device, format, dim, dtype):
    batch = stale_batch(format, device, [70, 101], [1, 1], heads=(5, 5), dim=dim, page=48)
    offset = 0
    if thrud.is_packed(format):
        offset = 8 * torch.randn(batch.k.shape[1:], device=device)
        batch.cache.set_calibration(thrud.Calibration(offset, torch.rand_like(offset) + 0.5))
        batch.store(k=batch.k + offset)
    spans = [(1, 37, 2, 64), (0, 0, 66, 0), (0, 0, 66, 70), (1, 100, 139, 1)]
    slots = torch.full((143,), -1, device=device)
    for request, position, row, tokens in spans:
        slots[row : row + tokens] = batch.slots_of(request, position + tokens)[position:]
    k, v = batch.cache.read(slots)
    k[slots >= 0] -= offset
    rounding = torch.finfo(dtype).eps / 2
    for platform in [None, "portable"] if device == "cpu" else [None]:
        with forced_platform(platform):
            expanded = expand(batch, spans, 143, dtype)
        for got, right in zip(expanded, (k, v), strict=True):
            torch.testing.assert_close(got.float(), right, rtol=rounding, atol=1e-5)


@pytest.mark.parametrize(
    ("span", "page", "cause"),
    [
        ((2, 0, 1, 2), 0, "request 2"),
        ((-1, 0, 1, 2), 0, "request -1"),
        ((0, 32, 1, 2), 0, "position 32"),
        ((0, -2, 1, 2), 0, "position -2"),
        ((0, 2**31 - 1, 1, 2), 0, "position 2147483647"),
        ((0, 0, 1, 2), 4, "page id 4"),
        ((0, 0, 1, 2), -1, "page id -1"),
    ],
)
def test_a_bad_index_is_an_error_or_nan(device, span, page, cause):
    batch = Batch("fp6", device, [32, 32], dim=64)
    batch.table[0, 0] = page
    if device == "cpu":
        with pytest.raises(ValueError, match=cause):
            expand(batch, [span], 4)
    else:
        for rows in expand(batch, [span], 4):
            assert rows[1:3].isnan().all()
            assert not rows[::3].any()


def test_bad_spans_and_tensors_are_refused():
    batch = Batch("fp6", "cpu", [32], dim=64)
    for spans in [(0, 0, 2, 2), (0, 0, 3, 1)], [(0, 0, 3, 2)], [(0, 0, 0, -1)]:
        with pytest.raises(ValueError, match="must lie between"):
            expand(batch, spans, 4)
    with pytest.raises(ValueError, match=r"spans has shape \[1, 3\]"):
        expand(batch, [(0, 0, 0)], 4)
    spans, k = ints([(0, 0, 0, 1)], "cpu"), torch.empty(4, 1, 68).bfloat16()[..., :64]
    with pytest.raises(ValueError, match="multiples of 16 bytes"):
        batch.cache.expand(batch.table, spans, k, k.contiguous())
    with pytest.raises(ValueError, match="v has dtype float32"):
        batch.cache.expand(batch.table, spans, k.contiguous(), torch.empty(4, 1, 64))


# ---- Slabs ---------------------------------------------------------------------------------------


@given(
    st.lists(st.tuples(st.integers(1, 500), st.integers(0, 900)), min_size=1, max_size=5),
    st.sampled_from([(None, False), (None, True), (1, False), (77, False), (200, False)]),
)
def test_slabs_show_each_row_each_of_its_keys_once(requests, options):
    window, square_mask = options
    starts = list(itertools.accumulate((rows for rows, _ in requests), initial=0))
    prompts = [Prompt(i, starts[i], rows, rows + past) for i, (rows, past) in enumerate(requests)]
    seen = [[] for _ in range(starts[-1])]
    for slab in cut_into_slabs(prompts, SMALL, window, square_mask):
        assert sum(slab.key_counts) <= SMALL.slab_tokens
        assert sum(slab.row_counts) <= (SMALL.rows if slab.causal else SMALL.merged_rows)
        row = slab.first_row
        for rows, (request, begin, _, tokens) in zip(slab.row_counts[::2], slab.spans, strict=True):
            assert not (square_mask and slab.causal) or rows == tokens
            for i in range(rows):
                end = begin + tokens - (rows - 1 - i if slab.causal else 0)
                first = max(begin, end - window) if window else begin
                seen[row + i].insert(0, (request, first, end))
            row += rows
    for prompt in prompts:
        for i in range(prompt.rows):
            end = prompt.length - prompt.rows + i + 1
            covered = max(0, end - window) if window else 0
            for part in sorted(seen[prompt.first_row + i]):
                assert part[:2] == (prompt.request, covered)
                covered = part[2]
            assert covered == end


# ---- Results -------------------------------------------------------------------------------------


def test_prompts_beside_decoding_on_stale_pages(engine, format):
    device, kernel = engine
    lengths, rows = [300, 20, 33, 0, 9, 130, 900, 5], [1, 20, 17, 0, 3, 130, 100, 2]
    batch = stale_batch(format, device, lengths, rows)
    assert worst_request(batch, routed(batch, kernel)) <= BOUND


@pytest.mark.parametrize("length", [399, 400, 401, 800, 801])
@pytest.mark.parametrize("rows", [48, 49, 161])
def test_slab_edges(engine, length, rows):
    device, kernel = engine
    batch = stale_batch("fp6", device, [length], [rows])
    assert worst_request(batch, routed(batch, kernel)) <= BOUND


@pytest.mark.parametrize("dim", [128, 256])
@pytest.mark.parametrize("sinks", [False, True])
def test_keys_with_large_offsets(engine, packed_format, dim, sinks):
    device, kernel = engine
    batch = stale_batch(packed_format, device, [60, 700], [60, 70], dim=dim)
    offset = 300 * torch.randn(2, dim, device=device)
    batch.cache.set_calibration(thrud.Calibration(offset, torch.ones_like(offset)))
    batch.store(k=batch.k + offset)
    options = {}
    if sinks:  # Only a query nearly at right angles to the offset shares its weight with a sink.
        unit = torch.nn.functional.normalize(offset, dim=1).repeat_interleave(2, dim=0)
        batch.q -= ((batch.q * unit).sum(-1, keepdim=True) * unit * 0.99).to(batch.dtype)
        options["sinks"] = 5 + torch.randn(4, device=device)
    assert worst_request(batch, routed(batch, kernel, **options), **options) <= BOUND


@pytest.mark.parametrize("dim", [64, 96])
def test_values_with_a_gain(engine, packed_format, dim):
    device, kernel = engine
    batch = stale_batch(packed_format, device, [30, 500], [1, 70], dim=dim)
    batch.use_value_gain()
    assert worst_request(batch, routed(batch, kernel)) <= BOUND


@pytest.mark.parametrize("dim", [(192, 128), (64, 256)], ids=str)
def test_values_of_another_width(format, dim):
    batch = stale_batch(format, "cpu", [30, 500], [1, 70], dim=dim)
    options = {"sinks": torch.randn(4)}
    assert worst_request(batch, routed(batch, PLAIN, **options), **options) <= BOUND


@pytest.mark.parametrize("mask", [{"attention_chunk": 16}, {"has_alibi": True}])
def test_no_route_is_made_for_a_mask_that_it_would_drop(mask):
    with pytest.raises(thrud.UnsupportedError, match="chunked attention or ALiBi"):
        routed(stale_batch("fp6", "cpu", [40], [40]), PLAIN, **mask)


@pytest.mark.parametrize(("spread", "bound"), [(4, 0.008), (30, 0.025)])
def test_wide_logits_cost_what_rounding_keys_to_bf16_does(engine, spread, bound):
    device, kernel = engine
    batch = stale_batch("fp6", device, [900], [200], dim=128)
    scale = spread / 128**0.5
    assert worst_request(batch, routed(batch, kernel, scale=scale), scale=scale) <= bound


@pytest.mark.parametrize(("slabs", "bound"), [(4, BOUND), (32, 0.008)])
def test_each_merge_rounds_once(engine, slabs, bound):
    device, kernel = engine
    batch = stale_batch("fp6", device, [64 * slabs], [64])
    assert worst_request(batch, routed(batch, kernel, Limits(64, 64, 64))) <= bound


@pytest.mark.parametrize("window", [1, 50, 200])
def test_a_window_never_reads_the_pages_that_left_it(engine, window):
    device, kernel = engine
    if kernel.square_mask:
        pytest.skip("it has no window")
    batch = stale_batch("fp6", device, [4, 30, 1000], [1, 30, 450])
    expected, _ = batch.expected(window=window)
    batch.table[2, : (1000 - 450 - window + 1) // 16] = -1
    assert relative_error(routed(batch, kernel, window=window), expected) <= BOUND


def test_a_nan_stays_inside_its_request(engine):
    device, kernel = engine
    batch = stale_batch("fp6", device, [20, 21, 22], [20, 21, 22])
    limits = Limits(1000, 1000, 1000)
    clean = routed(batch, kernel, limits)
    batch.k[20:41] = batch.v[20:41] = math.nan
    batch.store()
    first, second, third = routed(batch, kernel, limits).split(batch.rows)
    assert torch.equal(torch.cat([first, third]), torch.cat([clean[:20], clean[41:]]))
    assert not second.isfinite().any()


def test_rows_of_padding_become_zero():
    batch = stale_batch("fp6", "cpu", [40], [20])
    batch.q = batch.random(23, 4, 64)
    assert not routed(batch, PLAIN)[20:].any()


def test_a_kernel_that_reads_pages_gets_them_as_they_are(monkeypatch):
    pages = torch.full((2, 4 * 20, 16, 2, 64), math.nan, dtype=input_type("bf16")).unbind()
    cache = thrud.PagedCache.wrap(*pages)
    batch = Batch("bf16", "cpu", [9, 320, 50, 7], [1, 30, 50, 2], heads=(4, 2), dim=64, cache=cache)
    monkeypatch.delattr(thrud.PagedCache, "expand")
    options = {"window": 100, "softcap": 2.0, "sinks": torch.randn(4)}
    out = routed(batch, PLAIN._replace(reads_pages=True), pages=pages, **options)
    assert worst_request(batch, out, **options) <= BOUND


def test_short_steps_are_left_to_thrud():
    batch = Batch("fp6", "cpu", [100, 100], [7, 20], dim=64)
    step = batch.rows, batch.lengths, batch.table, batch.seq_lens, batch.q_starts
    assert Route(shape_of(batch), PLAIN, SMALL, min_rows=21).plan(*step) is None
    assert Route(shape_of(batch), PLAIN, SMALL, min_rows=20, min_scores=1801).plan(*step) is None
    assert Route(shape_of(batch), PLAIN, SMALL, min_rows=20, min_scores=1800).plan(*step)


# ---- Memory --------------------------------------------------------------------------------------


@given(
    st.sampled_from([1, 4, 8, 64]),
    st.sampled_from([1, 6, 16]),
    st.sampled_from([64, 128, 256, 512]),
    st.sampled_from([None, 32, 512]),
    st.sampled_from([torch.bfloat16, torch.float32]),
)
def test_no_shape_or_context_plans_for_over_256_mib(kv_heads, group, dim, v_dim, dtype):
    shape = LayerShape("fp6", dtype, torch.device("cpu"), kv_heads * group, kv_heads, dim, 16, 1.0)
    shape = shape._replace(v_head_dim=v_dim)
    assert Route(shape, PLAIN, limits_for(shape, PLAIN, 2**31), 8).most_bytes <= 256 << 20


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["torch", "vllm"])
@pytest.mark.parametrize(("heads", "dim"), [((32, 8), 128), ((24, 4), 256), ((64, 8), 64)])
def test_a_long_context_takes_no_more_memory_than_is_declared(name, heads, dim):
    kernel = kernel_named(name, "cuda")
    pages = 200_000 // 64
    cache = thrud.PagedCache(pages, 64, heads[1], dim, device="cuda")
    for slots in torch.arange(pages * 64, device="cuda").split(1 << 15):
        new = torch.randn(2, len(slots), heads[1], dim, device="cuda", dtype=torch.bfloat16)
        cache.append(*new, slots)
    q = torch.randn(20_000, heads[0], dim, device="cuda", dtype=torch.bfloat16)
    step = ints([range(pages)], "cuda"), ints([200_000], "cuda")
    sinks, out = torch.full(heads[:1], 12.0, device="cuda"), torch.empty_like(q)
    shape = LayerShape("fp6", q.dtype, q.device, *heads, dim, 64, dim**-0.5, has_sinks=True)
    route = Route(shape, kernel, limits_for(shape, kernel, 2**31), 8)

    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    route.attend(route.plan([len(q)], [200_000], *step, None), q, cache, out, sinks=sinks)
    assert torch.cuda.max_memory_allocated() - before <= route.most_bytes <= 256 << 20
    assert relative_error(out, thrud.attention(q, cache, *step, sinks=sinks)) <= 0.008
