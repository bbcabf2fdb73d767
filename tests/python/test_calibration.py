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
    sums = thrud.CalibrationSums(2, 64, device=device)
    sums.add(q[:30], k[:30])
    sums.add(q=q[30:])
    sums.add(k=k[30:])
    assert sums.tokens == 90
    whole, parts = thrud.Calibration.fit(q, k), sums.fit()
    torch.testing.assert_close((parts.offset, parts.gain), (whole.offset, whole.gain))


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
