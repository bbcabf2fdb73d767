"""Allocating, wrapping, writing and reading caches."""

import copy

import pytest
import torch
from harness import STORED_TYPES, Batch, ints, relative_error

import thrud

PAGES, PAGE, HEADS, DIM = 6, 32, 2, 64
# The relative errors of normal keys and values.
PACKED_ERRORS = {"fp6": (0.026, 0.026), "k6v4": (0.026, 0.105), "int4": (0.105, 0.105)}
# One scale serves a whole row, and among 512 channels the largest is larger.
WIDEST_ERRORS = {"fp6": (0.028, 0.028), "k6v4": (0.028, 0.11), "int4": (0.11, 0.11)}
SIZES = {"2": 2, "p": PAGES, "t": PAGE, "h": HEADS, "d": DIM}


def engine_cache(layout, dtype, device):
    """K and V views of memory whose axes are in the order `layout`; 2 is the K or V axis."""
    if "2" not in layout:
        return [engine_cache("2" + layout, dtype, device)[0] for _ in "kv"]
    memory = torch.zeros([SIZES[axis] for axis in layout], dtype=dtype, device=device)
    return memory.permute([layout.index(axis) for axis in "2pthd"]).unbind()


@pytest.mark.parametrize(
    ("format", "size"),
    [("bf16", 512), ("fp16", 512), ("fp8", 256), ("fp6", 196), ("k6v4", 164), ("int4", 132)],
)
def test_bytes_a_token(format, size):
    cache = thrud.PagedCache(5, 48, 3, 128, format=format)
    assert cache.data.dtype == torch.uint8
    assert cache.data.shape == (5, thrud.page_bytes(format, 48, 3, 128))
    assert cache.nbytes == cache.data.untyped_storage().nbytes() == 5 * 48 * 3 * size


@pytest.mark.parametrize("dim", [128, 80, (192, 128), 512], ids=str)
def test_read_gives_back_what_was_appended(format, device, dim):
    batch = Batch(format, device, [70, 9], heads=(2, 2), dim=dim)
    limits = WIDEST_ERRORS if dim == 512 else PACKED_ERRORS
    for side, given in enumerate((batch.k, batch.v)):
        read = batch.cache.read(batch.slots)[side]
        assert read.dtype == torch.float32
        if format in PACKED_ERRORS:
            assert relative_error(read, given) < limits[format][side]
        else:
            assert torch.equal(read, given.to(STORED_TYPES[format]).float())


def test_slot_minus_one_is_skipped(format, device):
    batch = Batch(format, device, [16])
    before, skipped = batch.cache.data.clone(), torch.full_like(batch.slots, -1)
    batch.cache.append(-batch.k, -batch.v, skipped)
    assert torch.equal(batch.cache.data, before)
    assert not any(side.any() for side in batch.cache.read(skipped))


@pytest.mark.parametrize("format", STORED_TYPES)
@pytest.mark.parametrize(
    "layout",
    ["pthd", "phtd", "2pthd", "2phtd", "p2thd", "p2htd", "pth2d", "pht2d", "pt2hd", "h2ptd"],
)
def test_wrap_uses_the_engines_memory(format, device, layout):
    k, v = engine_cache(layout, STORED_TYPES[format], device)
    cache = thrud.PagedCache.wrap(k, v)
    assert (cache.format, cache.num_pages, cache.page_size) == (format, PAGES, PAGE)
    batch = Batch(
        format, device, [96, 41], [1, 3], heads=(6, HEADS), dim=DIM, page=PAGE, cache=cache
    )
    for side, given in ((k, batch.k), (v, batch.v)):
        assert torch.equal(side.float().flatten(0, 1)[batch.slots], given.to(side.dtype).float())
    batch.check()


@pytest.mark.parametrize("format", STORED_TYPES)
def test_wrap_takes_keys_and_narrower_values_that_share_rows(format, device):
    memory = torch.zeros(3, 16, 2, 192 + 128, dtype=STORED_TYPES[format], device=device)
    cache = thrud.PagedCache.wrap(*memory.split([192, 128], dim=-1))
    batch = Batch(format, device, [48], [3], heads=(4, 2), dim=(192, 128), cache=cache)
    given = torch.cat([batch.k, batch.v], dim=-1).to(memory.dtype)
    assert torch.equal(memory.float().flatten(0, 1)[batch.slots], given.float())
    batch.check()


def test_wrap_ignores_the_strides_of_single_axes(device):
    k = torch.zeros(1024, dtype=torch.bfloat16, device=device).as_strided(
        (1, 16, 1, 64), (3, 64, 7, 1)
    )
    Batch("bf16", device, [16], dim=64, cache=thrud.PagedCache.wrap(k, k.clone())).check()


def test_fp8_scales_are_read_at_each_call(device):
    k, v = torch.zeros(2, 1, 16, 2, 128)
    k[0, 1, :, 0], v[0, 1, :, 0] = 4, 2
    k, v = (side.to(device, torch.float8_e4m3fn) for side in (k, v))
    v_scale = torch.tensor([0.5, 1], device=device)
    cache = thrud.PagedCache.wrap(k, v, k_scale=0.25, v_scale=v_scale)
    q = torch.ones(1, 2, 128, dtype=torch.bfloat16, device=device)

    def attend():
        out = thrud.attention(q, cache, ints([0], device)[None], ints([2], device), scale=1)
        return out[0, :, 0].tolist()

    assert attend() == pytest.approx([0.7311, 1.4621], rel=0.005)
    v_scale[0] = 2
    assert attend() == pytest.approx([2.9242, 1.4621], rel=0.005)


def test_an_expanded_scale_is_one_scale(device):
    k, v = engine_cache("2pthd", torch.float8_e4m3fn, device)
    scale = torch.tensor([100.0, 1.0], device=device)[:1].expand(HEADS)
    cache = thrud.PagedCache.wrap(k, v, v_scale=scale)
    rows = torch.full((1, HEADS, DIM), 800, dtype=torch.bfloat16, device=device)
    cache.append(rows, rows, torch.tensor([0], device=device))
    assert v[0, 0].float().unique().tolist() == [8]


@pytest.mark.parametrize("view", ["flat", "typed", "permuted", "one layer of two"])
def test_from_buffer_takes_an_engines_views(packed_format, device, view):
    size = thrud.page_bytes(packed_format, 16, 2, 64)
    memory = torch.zeros(3, 2, size, dtype=torch.uint8, device=device)
    layer = memory[:, 1] if view == "one layer of two" else memory.view(6, size)[:3]
    data = {
        "flat": layer.flatten(),
        "typed": layer.view(torch.bfloat16),
        "permuted": layer.unflatten(1, (2, 16, -1)).transpose(1, 2),
    }.get(view, layer)
    cache = thrud.PagedCache.from_buffer(
        data, page_size=16, kv_heads=2, head_dim=64, format=packed_format
    )
    Batch(packed_format, device, [48], heads=(2, 2), dim=64, cache=cache).check()
    assert torch.equal(cache.data, layer)
    assert memory.count_nonzero() == layer.count_nonzero() > 0


def test_a_deep_copy_has_its_own_memory(format, device):
    batch = Batch(format, device, [40])
    before, twin = batch.attend(), copy.deepcopy(batch.cache)
    batch.store(v=0)
    batch.cache.set_calibration(None)
    batch.cache = twin
    assert torch.equal(batch.attend(), before)


def test_a_cache_follows_its_storage_into_shared_memory():
    batch = Batch("fp6", "cpu", [40])
    batch.cache.data.share_memory_()
    batch.cache.data.zero_()
    assert not batch.attend().any()
    batch.store()
    assert batch.cache.data.any()


def test_torch_defaults_do_not_matter():
    batch = Batch("fp6", "cpu", [40])
    expected = batch.attend()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            cache = thrud.PagedCache(3, 16, 1, 128)
            cache.set_calibration(thrud.Calibration.fit(batch.q, batch.k))
            cache.set_calibration(None)
            cache.append(batch.k, batch.v, batch.slots)
            out = thrud.attention(batch.q, cache, batch.table, batch.seq_lens)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(out, expected)
