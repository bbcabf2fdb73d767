"""`thrud accuracy`, on small saved models."""

import json
import math
import re
import time
from pathlib import Path

import pytest
import torch
from sample_models import VOCAB, cache_of, random_ids
from saved_models import byte_tokenizer, command, load, save

import thrud
from thrud._files.calibration_sample import _PASSAGES
from thrud.cli.progress import showing_progress
from thrud.tools.accuracy import nvfp4, report, verdict, with_transformers, with_vllm
from thrud.tools.accuracy.report import NVFP4, Passage, Request

TEXT = Path(report.__file__).parent / "text"
PACKED = list(filter(thrud.is_packed, thrud.formats()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"))


def measure(folder, tmp_path, *options):
    status, table = command("accuracy", folder, "--json", tmp_path / "out.json", *options)
    assert status == 0
    result = json.loads((tmp_path / "out.json").read_text())
    return {row["name"]: row for row in result["rows"]}, result, table


@torch.no_grad()
def test_the_figures_match_one_whole_call_in_float64(folder, tmp_path):
    options = "--tokens", 300, "--context", 700, "--device", "cpu"
    rows, result, table = measure(folder, tmp_path, *options)
    assert list(rows) == ["unquantised", "bf16", "fp8", "fp8, calibrated", *PACKED, NVFP4]
    sizes = [rows[name]["bytes_per_token"] for name in ("unquantised", "bf16", "fp8", "fp6")]
    assert sizes == [2048, 1024, 512, 400]
    passages = [tuple(passage.values()) for passage in result["passages"]]
    assert passages == [("early", 0, 300, 300), ("late", 724, 300, 300), ("long", 0, 700, 300)]

    ids = torch.tensor([byte_tokenizer().encode((TEXT / "mixed.txt").read_text())])
    for name, start, context, scored in passages:
        inputs = {
            "input_ids": ids[:, :context],
            "position_ids": start + torch.arange(context)[None],
        }
        p, q = (
            model(**inputs).logits[0, -scored:].double().log_softmax(-1)
            for model in (load(folder), thrud.enable(load(folder)))
        )
        kl = (p.exp() * (p - q)).sum(-1)
        following = ids[0, context - scored + 1 : context + 1, None]
        score = rows["fp6"]["scores"][name]
        assert score["mean_kl"] == pytest.approx(kl.mean().item(), rel=0.03)
        assert score["p99_kl"] == pytest.approx(kl.quantile(0.99).item(), rel=0.1)
        agreement = (p.argmax(-1) == q.argmax(-1)).double().mean().item()
        assert score["top1_agreement"] == pytest.approx(agreement, abs=0.01)
        for row, log_p in (("unquantised", p), ("fp6", q)):
            perplexity = math.exp(-log_p.gather(1, following).mean())
            assert rows[row]["scores"][name]["perplexity"] == pytest.approx(perplexity, rel=3e-4)
        assert f"{score['mean_kl']:.5f}" in table

    kl = {name: sum(s["mean_kl"] for s in row["scores"].values()) for name, row in rows.items()}
    assert [each["name"] for each in result["verdicts"]] == [*PACKED, NVFP4]
    for each in result["verdicts"]:
        assert each["low"] < each["kl_ratio"] < each["high"]
        assert each["kl_ratio"] == pytest.approx(kl[each["name"]] / kl["fp8"])
    last = table.splitlines()[-1]
    assert re.fullmatch(r"nvfp4.* less accurate .*interval.* in 56% of its bytes\.", last)


def test_nvfp4_takes_the_nearest_value_of_each_blocks_grid():
    states = torch.randn(50, 4, 16) * torch.logspace(-4, 4, 50)[:, None, None]
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    wanted = states.double().abs().amax(-1, keepdim=True) / 6
    scale = scales[(wanted - scales).abs().argmin(-1, keepdim=True)]
    grid = scale[..., None] * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    nearest = (states.abs()[..., None] - grid).abs().argmin(-1, keepdim=True)
    expected = grid.expand(-1, -1, 16, -1).gather(-1, nearest)[..., 0] * states.sign()
    assert torch.equal(nvfp4.rounded(states.flatten(1)), expected.flatten(1).float())


def test_the_nvfp4_row_rounds_each_key_and_value_once(folder):
    ids = random_ids(1, 8)
    model = nvfp4.simulate(load(folder), ["model.layers.0.self_attn", "model.layers.1.self_attn"])
    exact, simulated = (cache_of(each(ids)).layers[0] for each in (load(folder), model))
    assert torch.equal(simulated.keys, nvfp4.rounded(exact.keys))
    assert torch.equal(simulated.values, nvfp4.rounded(exact.values))


def test_the_interval_holds_the_true_ratio_19_times_in_20():
    difficulty, *noises = torch.randn(3, 400, verdict.STRETCHES).mul(0.5).exp()
    pairs = zip(0.3 * difficulty * noises[0], difficulty * noises[1], strict=True)
    intervals = [verdict.kl_ratio(ours.tolist(), stock.tolist()) for ours, stock in pairs]
    assert 0.91 < sum(low < 0.3 < high for _, low, high in intervals) / 400 < 0.98
    assert "cannot be told from" in str(verdict.Verdict("fp6", 0.9, 0.7, 1.1, 0.8))


def test_a_log_is_told_the_time_left(monkeypatch, capsys):
    with showing_progress() as show:
        for second, done in (0, 0), (100, 0), (110, 0.1), (120, 0.2), (175, 0.75):
            monkeypatch.setattr(time, "monotonic", lambda second=second: second)
            show("fp6", done)
    assert re.findall(r"about (\S+) left", capsys.readouterr().err) == ["0:01:30", "0:00:25"]


def test_calibrated_scales_rescue_fp8_and_the_layer_is_found(tmp_path, device):
    def overflow_layer_1(model):
        model.model.layers[1].self_attn.v_proj.weight *= 2**12
        model.model.layers[1].self_attn.o_proj.weight /= 2**12

    folder = save(tmp_path / "model", edit=overflow_layer_1)
    options = "--kv", "FP6", "--tokens", 64, "--context", 0, "--device", device
    rows, _, _ = measure(folder, tmp_path, *options)
    stock, scaled = (rows[name]["scores"]["early"] for name in ("fp8", "fp8, calibrated"))
    assert stock["mean_kl"] > 20 * scaled["mean_kl"] > 0
    assert stock["layer_errors"]["0"] < 0.1 < 0.5 < stock["layer_errors"]["1"]
    assert scaled["layer_errors"]["1"] < 0.1


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma2", "gpt_oss"])
def test_the_reference_is_the_same_model(family, tmp_path):
    """Hybrid state, windows, soft caps and sinks, over several chunks."""
    options = "--kv", "fp16", "--tokens", 32, "--context", 300, "--device", "cpu"
    rows, _, _ = measure(save(tmp_path / "model", family), tmp_path, *options)
    for name, score in rows["fp16"]["scores"].items():
        assert score["mean_kl"] < 0.02 * rows["fp8"]["scores"][name]["mean_kl"]
        assert rows[NVFP4]["scores"][name]["mean_kl"] > rows["fp8"]["scores"][name]["mean_kl"]


@pytest.mark.parametrize(
    ("family", "channels"), [("mimo_v2_flash", 3 * (192 + 128)), ("gemma3n_text", 4 * 2 * 64)]
)
def test_narrower_values_and_shared_layers_are_counted_as_stored(family, channels, tmp_path):
    options = "--kv", "fp16", "--tokens", 32, "--context", 0, "--device", "cpu"
    rows, _, _ = measure(save(tmp_path / "model", family), tmp_path, *options)
    sizes = [rows[name]["bytes_per_token"] for name in ("unquantised", "fp8", NVFP4)]
    assert sizes == [4 * channels, channels, channels * 9 // 16]
    stock, scaled = (rows[name]["scores"]["early"] for name in ("fp8", "fp8, calibrated"))
    assert 0 < scaled["mean_kl"] < 2 * stock["mean_kl"]


def test_an_fp8_head_gets_rows_of_its_own(folder, tmp_path):
    options = "--kv", "bf16,fp6", "--lm-head", "fp8", "--tokens", 64, "--context", 0
    rows, _, _ = measure(folder, tmp_path, *options, "--device", "cpu")
    kl = {name: row["scores"]["early"]["mean_kl"] for name, row in rows.items()}
    assert kl["bf16 + fp8 head"] > 10 * kl["bf16"]
    assert kl["fp6 + fp8 head"] == pytest.approx(kl["fp6"] + kl["bf16 + fp8 head"], rel=0.2)


def test_an_int8_head_costs_less_than_an_fp8_one(folder, tmp_path):
    kl = {}
    for head in "int8", "fp8":
        options = "--kv", "bf16", "--lm-head", head, "--tokens", 32, "--context", 0
        row = measure(folder, tmp_path, *options)[0][f"bf16 + {head} head"]
        kl[head] = row["scores"]["early"]["mean_kl"]
    assert 0 < kl["int8"] < kl["fp8"] / 2


def test_a_head_that_is_kept_gets_no_rows(tmp_path):
    folder = save(tmp_path / "model", edit=lambda model: model.lm_head.weight.add_(20))
    with pytest.warns(UserWarning, match="lm_head stays"):
        rows, _, table = measure(folder, tmp_path, "--lm-head", "fp8", "--context", 0)
    assert not [name for name in rows if "head" in name]
    assert "no rows for an fp8 head" in table


def test_logits_exist_a_chunk_at_a_time(folder):
    stock, sizes = load(folder), []
    stock.lm_head.register_forward_hook(lambda _, inputs, logits: sizes.append(logits.numel()))
    twin = thrud.enable(with_transformers.twin(stock))
    assert twin.lm_head.weight is stock.lm_head.weight
    with_transformers.compare(stock, {"fp6": twin}, [7] * 1001, [Passage("long", 0, 1000, 900)])
    assert max(sizes) == with_transformers.CHUNK_TOKENS * VOCAB


def test_the_plot_names_every_row(folder, tmp_path):
    pytest.importorskip("matplotlib")
    rows, _, _ = measure(folder, tmp_path, "--tokens", 32, "--plot", tmp_path / "plot.SVG")
    drawing = (tmp_path / "plot.SVG").read_text()
    for label in [*list(rows)[1:], "Accuracy against bytes", "Error by layer (long)"]:
        assert f"<!-- {label} -->" in drawing


def test_a_short_text_is_scored_whole(folder, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps([{"role": "user", "content": "x" * 40}]))
    _, result, _ = measure(folder, tmp_path, "--text", tmp_path / "t.jsonl", "--kv", "fp6")
    assert [p["scored"] for p in result["passages"]] == [len("<user>") + 39] * 2


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--kv", "fp6,fp5"], "'fp5' is not one of"),
        (["--kv", "fp6", "int4"], "formats as --kv fp6,int4"),
        (["--lm-head", "int4"], "but must be fp8"),
        (["--context", "2K"], "2,048 is past the model's 1,024"),
        (["--context", "long"], "such as 3000 or 8K"),
        (["--context", "1K", "--text", "short.txt"], "needs more text than these 20 tokens"),
        (["--text", "tiny.txt"], "has 2 tokens"),
        (["--text", "none.txt"], "none.txt: there is no such file"),
        (["--text", "short.txt", "--json", "short.txt"], "would overwrite"),
        (["--tokens", "3"], "too few"),
        (["--plot", "plot.bmp"], "must end in"),
        (["--json", "no/folder.json"], "not a writable folder"),
        (["--calibration", "short.txt"], "short.txt: it is cut short"),
        (["--engine", "sglang"], "transformers or vllm"),
        (["--", "--dtype", "half"], "need --engine vllm"),
    ],
)
def test_bad_options_are_named(folder, tmp_path, monkeypatch, options, reason):
    monkeypatch.chdir(tmp_path)
    Path("short.txt").write_text("a" * 20)
    Path("tiny.txt").write_text("ab")
    assert reason in command("accuracy", folder, *options)[0]


def test_calibration_never_saw_the_built_in_text():
    text = " ".join(path.read_text() for path in TEXT.glob("*.txt"))
    stretches = (p[i : i + 30] for p in _PASSAGES for i in range(len(p) - 30))
    assert not [stretch for stretch in stretches if stretch in text]


def test_the_built_in_text_fills_8k_even_at_a_token_a_word():
    class Words:
        def encode(self, text, **options):
            return re.findall(r"\w+|\S", text)

    _, passages = Request(context=8192).passages(Words(), positions=8192, usual_context=0)
    assert passages[-1] == Passage("long", 0, 8192, 512)


def test_kl_from_the_likeliest_tokens_is_a_close_lower_bound():
    logits = 4 * torch.randn(20, 1000, dtype=torch.float64)
    p, q = logits.log_softmax(-1), (logits + 0.2 * torch.randn_like(logits)).log_softmax(-1)
    tops = [
        {i: {t: row[t].item() for t in [0, *row.topk(128)[1].tolist()]} for i, row in enumerate(x)}
        for x in (p, q)
    ]
    score = with_vllm.score(*tops, [0] * 21, Passage("early", 0, 20, 20))
    assert 0.98 < score.mean_kl / (p.exp() * (p - q)).sum(-1).mean() <= 1
    assert score.perplexity == pytest.approx(math.exp(-q[:, 0].mean()))
    assert score.top1_agreement == (p.argmax(-1) == q.argmax(-1)).double().mean()
