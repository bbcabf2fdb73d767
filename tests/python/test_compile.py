"""Every call under torch.compile(fullgraph=True)."""

import pytest
import torch
from harness import Batch, ints
from torch._dynamo.utils import counters
from torch._inductor.utils import run_and_get_code

import thrud


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def layer(cache, q, k, v, slots, table, lengths):
    """Reads and writes in turn, so a compiler that reorders them gets another result."""
    before = thrud.attention(q, cache, table, lengths, return_lse=True, window=30, softcap=20.0)
    after = thrud.attention(q, cache, table, lengths, k=k, v=v, slots=slots, return_lse=True)
    stored = cache.read(slots)
    cache.append(v, k, slots)
    return *thrud.merge(*before, *after), *stored, *cache.read(slots)


def model(layers):
    return [layer(*arguments) for arguments in layers]


def assert_as_eager(compiled, *batches):
    layers = []
    for batch in batches:
        k, v = (batch.random(2, *batch.k.shape[1:]) for _ in "kv")
        slots = batch.slots[-2:].clone()
        layers.append((batch.cache, batch.q, k, v, slots, batch.table, batch.seq_lens))
    results = []
    for function in (model, compiled):
        for batch in batches:
            batch.store()
        results.append((function(layers), [batch.cache.read(batch.slots) for batch in batches]))
    torch.testing.assert_close(*results, atol=0, rtol=0)


def two_layers(kind, device):
    """Two caches of 6 pages, as engines lay them out."""
    if kind == "allocated":
        return [thrud.PagedCache(6, 16, 1, 128, device=device) for _ in range(2)]
    if kind == "one buffer":
        memory = torch.zeros(2, 6, 16 * 196, dtype=torch.uint8, device=device)
        shape = {"page_size": 16, "kv_heads": 1, "head_dim": 128}
        return [thrud.PagedCache.from_buffer(data, format="fp6", **shape) for data in memory]
    memory = torch.zeros(2, 2, 6, 16, 1, 128, dtype=torch.float8_e4m3fn, device=device)
    if kind == "separate":
        memory = [(k.clone(), v.clone()) for k, v in memory]
    elif kind == "interleaved":
        memory = memory.view(6, 2, 2, 16, 1, 128).movedim(0, 2)
    return [thrud.PagedCache.wrap(k, v, k_scale=0.5) for k, v in memory]


@pytest.mark.parametrize("kind", ["allocated", "one buffer", "separate", "stacked", "interleaved"])
def test_inductor_writes_caches_in_place(device, kind):
    batches = [Batch("fp6", device, [40, 33], cache=cache) for cache in two_layers(kind, device)]
    _, (code,) = run_and_get_code(assert_as_eager, torch.compile(model, fullgraph=True), *batches)

    # Arguments that are passed by name take five times as long to dispatch.
    calls = [line for line in code.splitlines() if line.strip().startswith("torch.ops.thrud")]
    assert calls
    assert not [call for call in calls if "=" in call]

    # A copy of the cache would need a buffer of its bytes.
    allocations = [line for line in code.splitlines() if "= empty_strided" in line]
    assert allocations
    assert not [line for line in allocations if "uint8" in line or "float8" in line]


def test_other_batches_and_caches_need_no_new_graph(device):
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_as_eager(compiled, Batch("fp6", device, [40, 33, 70], heads=(8, 2)))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_as_eager(compiled, Batch("fp6", device, [90, 7, 50, 170], heads=(8, 2)))


@pytest.mark.cuda
def test_reduce_overhead_captures_the_cache_where_it_is():
    batch = Batch("fp6", "cuda", [40, 33])
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    counters.clear()
    for _ in range(4):  # Warm-up, capture and replays.
        torch.compiler.cudagraph_mark_step_begin()
        assert_as_eager(compiled, batch)
    assert not counters["inductor"]["cudagraph_skips"]


def test_every_option_reaches_the_kernel(packed_format, device):
    batch = Batch(packed_format, device, [40, 33], [1, 2])
    batch.q.requires_grad_()
    options = {
        "scale": 0.2,
        "causal": ints([1, 0], device),
        "window": 9,
        "softcap": 3.0,
        "sinks": torch.randn(8, device=device),
        "tree_mask": torch.tensor([1, 1, 2], device=device),
        "max_q_len": 2,
        "batch_invariant": True,
    }
    out, workspace = torch.empty_like(batch.q), torch.empty(1 << 24, device=device)
    attend = torch.compile(batch.attend, fullgraph=True, backend="aot_eager")
    assert not attend(out=out, workspace=workspace, **options).requires_grad
    assert torch.equal(out, batch.attend(**options))


@pytest.mark.parametrize("appends", [False, True])
def test_each_mask_and_the_value_gain_reach_the_kernel(device, appends):
    batch = Batch("fp6", device, [40], [8], dim=(192, 128))
    batch.use_value_gain()
    new = {"k": batch.k[-8:], "v": batch.v[-8:]} if appends else {}
    spans = ints([[(20, 38)]], device)
    attend = torch.compile(batch.attend, fullgraph=True, backend="aot_eager")
    for options in (
        {"causal": False, "window_ahead": 2},
        {"attention_chunk": 35},
        {"window": 5, "spans": spans, "spans_in_window": True},
        {"alibi_slopes": torch.rand(8, device=device)},
    ):
        batch.check(attend(**new, **options), **options)


def test_bad_input_is_still_named(device):
    batch = Batch("fp6", device, [40])
    batch.seq_lens = batch.seq_lens.long()
    with pytest.raises(ValueError, match="seq_lens has dtype"):
        torch.compile(batch.attend, fullgraph=True, backend="aot_eager")()
