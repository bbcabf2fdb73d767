"""The benchmark of compiled decoding. On the CPU, generate() does not compile."""

from unittest import mock

import pytest
import torch
from sample_models import error

from thrud.cli.bench_transformers import transformers
from thrud.tools.bench import transformers as tool
from thrud.tools.bench.engine.plan import QWEN3_8B
from thrud.tools.bench.transformers.contestant import NEW_TOKENS, Contestant

TINY = QWEN3_8B | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64}
TINY |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}


def test_contestants_decode_the_same_reply_from_the_same_cache():
    contestants = [
        Contestant(Contestant.random_model(TINY, torch.device("cpu")), context, cache)
        for context, cache in ((40, "sdpa"), (40, "fp6"), (41, "fp6"))
    ]
    stock, ours, other = (contestant.first_run() for contestant in contestants)
    assert error(ours.logits, stock.logits) < 0.1 < error(other.logits, stock.logits)
    assert ours.cache_bytes / stock.cache_bytes == 196 / 512
    assert len(contestants[1].time_tokens()) == NEW_TOKENS - 1


@pytest.mark.cuda
def test_a_whole_run_replays_one_graph_a_token():
    results = tool.run(TINY, [100], "fp6", torch.device("cuda", 0))
    assert [(each.cache, each.graphs_a_token) for each in results] == [("sdpa", 1), ("fp6", 1)]


def test_the_format_may_be_in_capitals():
    stop = mock.patch("thrud.check_device", side_effect=InterruptedError)
    with stop, pytest.raises(InterruptedError):  # The format is checked before the device.
        transformers(kv="FP6")
