"""Which dense kernel is chosen, and what is said of the others. The clock here is made up."""

import pytest
import torch
from test_prefill import PLAIN, attend_plainly

import thrud
from thrud.integrations.common.prefill import LayerShape, choice, choose, parse_mode

SHAPE = LayerShape("fp6", torch.bfloat16, torch.device("cpu"), 2, 1, 64, 16, 0.125)


@pytest.fixture
def speed(monkeypatch):
    """speed[name](rows) is how many times as fast as Thrud's a kernel is."""
    speeds = {}

    def seconds(sample, route, rows):
        return rows, rows / speeds.get(route.kernel.name, lambda rows: 2)(rows)

    monkeypatch.setattr(choice, "_own_and_dense_seconds", seconds)
    return speeds


def raising(*_):
    raise RuntimeError("no kernel image\nand a long story")


def without_mask(shape, sequences, *tensors):
    return attend_plainly(shape, sequences._replace(causal=False), *tensors)


def without_window(shape, *rest):
    return attend_plainly(shape._replace(window=None), *rest)


def with_lse_in_bits(*arguments):
    out, lse = attend_plainly(*arguments)
    return out, lse * 1.4427


def writing_nothing(shape, sequences, q, k, v, out):
    return out, torch.zeros(q.shape[:2])


@pytest.mark.usefixtures("speed")
@pytest.mark.parametrize(
    ("attend", "window", "note"),
    [
        (raising, None, "Odd failed (RuntimeError: no kernel image)"),
        (without_mask, None, "Odd gave a wrong result"),
        (without_window, 4096, "Odd gave a wrong result"),
        (with_lse_in_bits, None, "Odd gave a wrong result"),
        (writing_nothing, None, "Odd gave a wrong result"),
    ],
)
def test_a_kernel_that_fails_or_is_wrong_is_passed_over_and_named(attend, window, note):
    shape, odd = SHAPE._replace(window=window), PLAIN._replace(name="Odd", attend=attend)
    route, reason = choose(shape, [odd, PLAIN], "auto")
    assert route.kernel is PLAIN
    assert reason.startswith(f"plain from 256 tokens, 2.00 times Thrud's speed; {note}")

    route, reason = choose(shape, [odd], "auto")
    assert route is None
    assert reason.startswith(f"Thrud's kernel: {note}")

    with pytest.raises(thrud.UnsupportedError) as refusal:
        choose(shape, [odd], "dense")
    assert f"THRUD_PREFILL is dense, but {note}" in str(refusal.value)


def test_a_slower_kernel_is_used_only_if_forced(speed):
    speed["plain"] = lambda rows: 0.8
    assert choose(SHAPE, [PLAIN], "auto") == (
        None,
        "Thrud's kernel: plain has 0.80 times Thrud's speed",
    )
    assert choose(SHAPE, [PLAIN], "dense").route.kernel is PLAIN


def test_the_fastest_kernel_takes_the_chunks_on_which_it_gains(speed):
    speed["second"] = lambda rows: 3 if rows >= 512 else 0.5
    route, _ = choose(SHAPE, [PLAIN, PLAIN._replace(name="second")], "auto")
    assert (route.kernel.name, route.min_rows) == ("second", 512)
    # It loses 32 on the smallest call, and gains 512 x 2 / 3 on 512 x 768 scores.
    assert route.min_scores == pytest.approx(32 * 768 * 3 / 2, abs=1)


@pytest.mark.parametrize(
    ("q_heads", "window", "max_rows", "largest"),
    [
        (64, None, 16384, 2048),
        (32, None, 16384, 4096),
        (64, 128, 16384, 8192),
        (64, None, 700, 700),
    ],
)
def test_a_gpu_times_a_chunk_that_outlasts_the_host(
    monkeypatch, speed, q_heads, window, max_rows, largest
):
    monkeypatch.setitem(choice._TIMED, "cpu", choice._TIMED["cuda"])
    timed = []
    speed["plain"] = lambda rows: timed.append(rows) or 2
    shape = SHAPE._replace(q_heads=q_heads, window=window)
    # However short its requests are, a step can hold many.
    route, _ = choose(shape, [PLAIN], "auto", max_length=1024, max_rows=max_rows)
    assert (max(timed), route.min_rows) == (largest, 128)


def test_no_kernel_is_tried_where_none_may_be_used():
    odd = [PLAIN._replace(attend=raising)]
    assert choose(SHAPE, odd, "thrud") == (None, "Thrud's kernel, as THRUD_PREFILL asks")
    assert "softcap" in choose(SHAPE._replace(softcap=50.0), odd, "dense").reason
    for mask in {"attention_chunk": 8192}, {"has_alibi": True}:
        route, reason = choose(SHAPE._replace(**mask), [PLAIN], "dense")
        assert route is None
        assert "chunked attention or ALiBi" in reason
    assert "window of at most" in choose(SHAPE._replace(window=400_000), odd, "auto").reason


def test_a_real_trial_leaves_the_random_numbers_alone():
    state = torch.get_rng_state()
    assert "times Thrud's speed" in choose(SHAPE, [PLAIN], "auto").reason
    assert torch.equal(torch.get_rng_state(), state)


def test_the_mode_is_read_in_any_case():
    assert list(map(parse_mode, [None, "", " Dense ", "THRUD"])) == [
        "auto",
        "auto",
        "dense",
        "thrud",
    ]
    with pytest.raises(ValueError, match="THRUD_PREFILL is 'fa3', but must be one of auto, thrud"):
        parse_mode("fa3")
