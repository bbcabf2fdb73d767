"""A real model: through `vllm serve` and the openai client, and with outlier key channels."""

import json
import re
import shutil
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engines
import huggingface_hub
import openai
import pytest
import transformers
from safetensors.torch import load_file, save_file
from tiny_models import worst_gap

# Most CPUs emulate bf16 products, ten times slower. The tiny models cover bf16 there.
DTYPE = {} if engines.ON_GPU else {"dtype": "float32"}

QUESTIONS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "Here is a list. " + " ".join(f"Shelf {i} has {i * 5 % 17} jars." for i in range(24)),
]


@pytest.fixture(scope="module")
def smollm2():
    patterns = ["*.json", "*.safetensors", "*.txt"]
    return huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=patterns
    )


@pytest.fixture(scope="module")
def url(smollm2, vllm_serve):
    with vllm_serve(smollm2, **DTYPE) as url:
        yield url


@pytest.fixture
def chat(url, smollm2):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def create(question, max_tokens=engines.NEW_TOKENS, **options):
        return client.chat.completions.create(
            model=smollm2,
            messages=[{"role": "user", "content": question}],
            temperature=0,
            max_tokens=max_tokens,
            **options,
        )

    return create


def metric(url, name):
    with urllib.request.urlopen(f"{url}/metrics") as page:
        return float(re.search(rf"^vllm:{name}{{.*}} (\S+)$", page.read().decode(), re.M)[1])


def test_a_streamed_answer(chat):
    pieces = [chunk.choices[0].delta.content for chunk in chat(QUESTIONS[0], stream=True)]
    assert len(pieces) > 3
    assert "Paris" in "".join(filter(None, pieces))


def test_concurrent_requests_beside_a_cancelled_one_agree_with_transformers(chat, url, smollm2):
    def ask(question):
        answer = chat(question, logprobs=True, extra_body={"return_token_ids": True})
        choice = answer.choices[0]
        logprobs = [step.logprob for step in choice.logprobs.content]
        return engines.Reply(answer.prompt_token_ids, choice.token_ids, logprobs)

    before = metric(url, "generation_tokens_total")
    endless = chat("Count upwards.", 900, stream=True, extra_body={"ignore_eos": True})
    with ThreadPoolExecutor() as pool:
        answers = pool.map(ask, QUESTIONS)
        for _ in range(4):
            next(endless)
        endless.close()
        replies = list(answers)
    while metric(url, "num_requests_running"):
        time.sleep(0.2)
    assert metric(url, "generation_tokens_total") - before < 450, "it was not cancelled"
    replies.append(ask(QUESTIONS[2]))  # On freed pages, and from the prefix cache.
    assert metric(url, "prefix_cache_hits_total") > 0
    assert worst_gap(smollm2, replies) < 0.1


def test_bench_serve_measures_a_running_server(url, tmp_path):
    sizes = "--context", "32,64", "--concurrency", "2", "--output-tokens", "4"
    command = [sys.executable, "-m", "thrud", "bench", "serve", url, *sizes]
    done = subprocess.run([*command, "--json", tmp_path / "r"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads((tmp_path / "r").read_text())["results"]
    assert [(r["context"], r["concurrency"], r["drafts"]) for r in results] == [
        (32, 2, 0),
        (64, 2, 0),
    ]
    for result in results:
        assert result["seconds_to_first_token"] > 0
        assert f"{result['tokens_per_second']:,.1f}" in done.stdout
        # 30 layers of 3 KV heads at 100 bytes, less what whole pages leave over.
        assert result["cache_tokens"] == pytest.approx(2**27 / 9000, rel=0.02)


def test_key_channels_50_times_larger(in_vllm, smollm2, tmp_path):
    folder = Path(shutil.copytree(smollm2, tmp_path / "outliers"))
    weights = load_file(folder / "model.safetensors")
    for name, weight in weights.items():
        if name.endswith(("k_proj.weight", "q_proj.weight")):
            channels = [4, 36, 17, 49, 30, 62]  # Both halves of three RoPE pairs.
            weight.view(-1, 64, weight.shape[1])[:, channels] *= 50 if "k_proj" in name else 1 / 50
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rounds = [[tokenizer.encode(question) for question in QUESTIONS]]

    calibrated, not_calibrated = in_vllm(
        engines.generate_with_and_without_calibration, str(folder), rounds, **DTYPE
    )
    assert worst_gap(folder, calibrated.replies) < 0.1
    assert worst_gap(folder, not_calibrated.replies) > 0.2
