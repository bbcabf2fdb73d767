"""CUDA graphs, streams and threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Batch, ints

import thrud


def captured(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.cuda
def test_a_graph_replays_with_other_lengths_and_rows(format):
    batch = Batch(format, "cuda", [4097, 4097, 4097], [2, 2, 2])
    batch.seq_lens.fill_(1)
    graph, (out, lse) = captured(lambda: batch.attend(max_q_len=2, return_lse=True))
    for lengths, starts in (
        ([4097, 2, 300], [0, 2, 4, 6]),
        ([1, 1, 1], [0, 1, 2, 3]),
        ([900, 0, 4097], [0, 5, 5, 6]),
    ):
        batch.seq_lens.copy_(ints(lengths, "cuda"))
        batch.q_starts.copy_(ints(starts, "cuda"))
        graph.replay()
        batch.check(out, lse)
        assert torch.equal(out, batch.attend(max_q_len=2))


@pytest.mark.cuda
def test_a_graph_of_every_call_sees_a_new_calibration(packed_format):
    batch = Batch(packed_format, "cuda", [200], [4])

    def step():
        batch.store()
        part = batch.attend(k=batch.k[-4:], v=batch.v[-4:], slots=batch.slots[-4:], return_lse=True)
        return *thrud.merge(*part, *part), *batch.cache.read(batch.slots)

    graph, replayed = captured(step)
    batch.k[..., :8] += 100
    batch.cache.set_calibration(thrud.Calibration.fit(batch.q, batch.k))
    graph.replay()
    batch.check(replayed[0])
    torch.testing.assert_close(replayed, step(), atol=0, rtol=0)


@pytest.mark.cuda
def test_a_graph_sees_new_spans_slopes_and_value_gains(packed_format):
    batch = Batch(packed_format, "cuda", [900, 70], [8, 8], dim=96)
    batch.cache.enable_value_gain()
    spans, slopes = ints([[(0, 0)]] * 2, "cuda"), torch.zeros(8, device="cuda")
    options = {"window": 50, "spans": spans, "alibi_slopes": slopes}
    graph, out = captured(lambda: batch.attend(**options))
    spans.copy_(ints([[(700, 898)], [(64, 70)]], "cuda"))
    slopes.uniform_(0, 0.1)
    batch.use_value_gain()
    graph.replay()
    batch.check(out, **options)


@pytest.mark.cuda
def test_calls_wait_for_the_current_stream(format):
    batch = Batch(format, "cuda", [3000, 500])
    expected, lengths, newest = batch.attend(), batch.seq_lens.clone(), batch.slots[-1:]
    k, v = torch.zeros_like(batch.k[-1:]), torch.zeros_like(batch.v[-1:])
    batch.cache.append(k, v, newest)
    batch.seq_lens.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        for late, value in ((batch.seq_lens, lengths), (k, batch.k[-1:]), (v, batch.v[-1:])):
            late.copy_(value)
        out = batch.attend(k=k, v=v, slots=newest)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.cuda
def test_replays_beside_a_busy_stream():
    batch = Batch("fp6", "cuda", [3000, 500], [1, 4])
    expected = batch.attend()
    graph, out = captured(batch.attend)
    busy, matrix = torch.cuda.Stream(), batch.random(4 << 20)
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    for _ in range(1000):
        with torch.cuda.stream(busy):
            matrix.sin_()
        out.zero_()
        graph.replay()
        wrong += (out != expected).sum()
    torch.cuda.synchronize()
    assert wrong == 0


def test_threads_share_nothing(device):
    batches = [Batch("fp6", device, [100 + 50 * n], [n + 1]) for n in range(4)]

    def repeat(batch):
        outs = [batch.attend() for _ in range(50)]
        with pytest.raises(ValueError, match=f"q has {len(batch.q)} tokens"):
            thrud.attention(
                batch.q, batch.cache, batch.table.repeat(7, 1), batch.seq_lens.repeat(7)
            )
        return outs

    with ThreadPoolExecutor(len(batches)) as pool:
        results = list(pool.map(repeat, batches))
    for batch, outs in zip(batches, results, strict=True):
        batch.check(outs[0])
        assert all(torch.equal(out, outs[0]) for out in outs)
