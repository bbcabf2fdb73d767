"""Fitting calibrations, and what they do for a packed cache."""

import copy
import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Batch, relative_error

import thrud


def documented_fit(q, k):
    q, k = q.double().cpu(), k.double().cpu()
    std = k.std(0).clamp_min(1e-6)
    rms = q.unflatten(1, (k.shape[1], -1)).square().mean((0, 2)).sqrt().clamp_min(1e-6)
    product = std * rms
    limit = torch.maximum(product, product.mean(1, keepdim=True) / 4).sqrt()
    middle = (std / rms).sqrt().quantile(0.5, dim=1, keepdim=True)
    return k.mean(0), middle.clamp(std / limit, limit / rms)


def test_fit_follows_the_documented_rule(device):
    sizes = torch.randn(2, 1, 2, 64).exp()
    q = (torch.randn(500, 6, 64) * sizes[0].repeat_interleave(3, 1)).to(device, torch.bfloat16)
    k = (torch.randn(500, 2, 64) * sizes[1] + 3).to(device, torch.bfloat16)
    calibration, (offset, gain) = thrud.Calibration.fit(q, k), documented_fit(q, k)
    torch.testing.assert_close(calibration.offset, offset.float())
    torch.testing.assert_close(calibration.gain, gain.float(), rtol=0.03, atol=0)


def test_running_sums_equal_one_fit(device):
    q, k = torch.randn(90, 4, 64, device=device), torch.randn(90, 2, 64, device=device)
    v = torch.randn(90, 2, 32, device=device)
    v[:30, 0, 5] *= 50
    v[30:, 1, 9] *= 50
    sums = thrud.CalibrationSums(2, 64, v_head_dim=32, device=device)
    sums.add(q[:30], k[:30], v[:30])
    sums.add(q=q[30:])
    sums.add(k=k[30:])
    sums.add(v=v[30:])
    assert sums.tokens == 90
    whole, parts = thrud.Calibration.fit(q, k, v), sums.fit()
    assert whole.value_gain is not None
    torch.testing.assert_close(vars(parts), vars(whole))


@pytest.mark.parametrize("outlier", ["offset", "gain", "dead in the sample"])
def test_outlier_keys_cost_no_accuracy(packed_format, device, outlier):
    batch = Batch(packed_format, device, [512], [64])
    plain = relative_error(batch.attend(), batch.expected(exact=True)[0])
    if outlier == "offset":
        batch.k[..., :8] += torch.tensor([200, -200] * 4, device=device)
    elif outlier == "gain":
        batch.k[..., :4] *= 50
        batch.q[..., :4] /= 50
    sample = batch.k.clone()
    if outlier == "dead in the sample":
        sample[..., 7] = 0
    batch.cache.set_calibration(thrud.Calibration.fit(batch.q, sample))
    batch.store()
    assert relative_error(batch.attend(), batch.expected(exact=True)[0]) < 1.3 * plain
    batch.check()


def test_only_value_channels_that_swamp_their_head_get_a_gain(device):
    k = torch.randn(400, 3, 64, device=device)
    v = k.sign()
    v[:, 0, :4] *= torch.tensor([50, 9, 1.9, 0], device=device)
    v[:, 1, :2] *= 9  # Too little of their head to harm it.
    v[:, 2] = 0
    expected = torch.ones(3, 64)
    expected[0, :2] = torch.tensor([64, 8])
    assert torch.equal(thrud.Calibration.fit(k, k, v).value_gain, expected)
    assert thrud.Calibration.fit(k, k, v[:, [1, 1, 2]]).value_gain is None
    assert thrud.Calibration.fit(k, k).value_gain is None


@pytest.mark.parametrize("dim", [64, 80, (192, 128), 512], ids=str)
def test_outlier_values_cost_no_accuracy(packed_format, device, dim):
    """Each channel's error counts at the size that the channel had before."""
    batch = Batch(packed_format, device, [256], [32], dim=dim)
    sizes = torch.ones(batch.v.shape[2], device=device)

    def error():
        batch.store()
        return relative_error(batch.attend() / sizes, batch.expected(exact=True)[0] / sizes.cpu())

    plain = error()
    sizes[[3, 40]] = 100
    batch.v *= sizes
    assert error() > 2 * plain
    batch.cache.enable_value_gain()
    batch.cache.set_calibration(thrud.Calibration.fit(batch.q, batch.k, batch.v))
    assert error() < 1.2 * plain
    batch.check()


def test_a_used_cache_takes_a_value_gain_only_once_that_is_enabled(device):
    calibration = thrud.Calibration(*torch.rand(3, 1, 128) + 1)
    unused = thrud.PagedCache(1, 16, 1, 128, device=device)
    unused.set_calibration(calibration)
    assert unused.has_value_gain

    cache = Batch("fp6", device, [16]).cache
    with pytest.raises(ValueError, match="call enable_value_gain"):
        cache.set_calibration(calibration)
    assert not cache.has_value_gain
    assert not cache.calibration.offset.any()
    cache.enable_value_gain()
    cache.set_calibration(calibration)
    assert torch.equal(cache.calibration.value_gain, calibration.value_gain)
    cache.set_calibration(None)
    assert cache.has_value_gain
    assert cache.calibration.value_gain is None


def test_shares_of_heads_join_to_the_whole():
    value_gain = torch.ones(4, 32)
    value_gain[3, 7] = 16
    whole = thrud.Calibration(*torch.rand(2, 4, 64) + 1, value_gain)
    shares = [whole.share(slice(first, first + 2)) for first in (0, 2)]
    assert shares[0].value_gain is None
    torch.testing.assert_close(vars(thrud.Calibration.join(shares)), vars(whole), atol=0, rtol=0)


def test_a_cache_keeps_its_own_copy(device):
    calibration = thrud.Calibration(torch.randn(2, 64), torch.rand(2, 64) + 1)
    with torch.inference_mode():
        cache = thrud.PagedCache(1, 16, 2, 64, device=device, calibration=calibration)
    gain = calibration.gain.clone()
    calibration.gain.zero_()
    assert torch.equal(cache.calibration.gain, gain)
    cache.set_calibration(None)
    assert (cache.calibration.gain == 1).all()
    assert not cache.calibration.offset.any()
    assert thrud.PagedCache(1, 16, 2, 64, format="fp8").calibration is None


@pytest.mark.parametrize(
    ("offset", "gain", "message"),
    [
        (torch.zeros(64), torch.ones(64), r"offset has shape \[64\]"),
        (torch.zeros(2, 64), torch.ones(1, 64), r"gain has shape \[1, 64\]"),
        (torch.zeros(1, 64), torch.zeros(1, 64), "gain must be positive"),
        (torch.zeros(1, 64), -torch.ones(1, 64), "gain must be positive"),
        (torch.full((1, 64), math.nan), torch.ones(1, 64), "offset must be finite"),
        (
            torch.zeros(1, 64),
            torch.full((1, 64), 1e300, dtype=torch.float64),
            "gain must be finite",
        ),
    ],
)
def test_bad_calibrations_are_refused(offset, gain, message):
    with pytest.raises(ValueError, match=message):
        thrud.Calibration(offset, gain)


@pytest.mark.parametrize(
    ("q", "k", "message"),
    [
        (torch.ones(1, 2, 64), torch.ones(1, 2, 64), "at least 2 tokens"),
        (torch.ones(4, 3, 64), torch.ones(4, 2, 64), "not a multiple"),
        (torch.ones(4, 2, 128), torch.ones(4, 2, 64), "q has shape"),
        (torch.ones(4, 2, 64), torch.ones(4, 128), "k has shape"),
        (torch.ones(4, 2, 64), torch.full((4, 2, 64), math.inf), "must be finite"),
    ],
)
def test_bad_samples_are_refused(q, k, message):
    with pytest.raises(ValueError, match=message):
        thrud.Calibration.fit(q, k)


@pytest.mark.parametrize(
    ("value_gain", "message"),
    [
        (torch.ones(64), r"value_gain has shape \[64\]"),
        (torch.ones(1, 64), "value_gain has 1 KV heads, but gain 2"),
        (torch.zeros(2, 64), "value_gain must be positive"),
        (torch.full((2, 64), math.inf), "value_gain must be finite"),
        (torch.full((2, 32), 2.0), r"value_gain has shape \[2, 32\], but the cache"),
    ],
)
def test_bad_value_gains_are_refused(value_gain, message):
    keys = torch.ones(2, 2, 64)
    with pytest.raises(ValueError, match=message):
        thrud.PagedCache(1, 16, 2, 64, calibration=thrud.Calibration(*keys, value_gain))


@pytest.mark.parametrize(
    ("v", "message"),
    [
        (torch.ones(4, 128), r"v has shape \[4, 128\]"),
        (torch.ones(4, 1, 64), r"v has shape \[4, 1, 64\]"),
        (torch.ones(4, 2, 72), "v_head_dim 72"),
        (torch.full((4, 2, 64), math.nan), "must be finite"),
    ],
)
def test_bad_samples_of_values_are_refused(v, message):
    with pytest.raises(ValueError, match=message):
        thrud.Calibration.fit(*torch.randn(2, 4, 2, 64), v)


def test_threads_and_streams_may_share_sums(device):
    sums = thrud.CalibrationSums(1, 64, device=device)
    k = (torch.randn(512, 1, 64) + 3).to(device, torch.bfloat16)
    alone = thrud.Calibration.fit(k, k)

    def add_many(_):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            for _ in range(100):
                sums.add(k, k)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_many, range(4)))
    assert sums.tokens == 204_800
    torch.testing.assert_close(sums.fit().offset, alone.offset)
    assert copy.deepcopy(sums).tokens == 204_800
