"""`thrud draft-vocab`, on a small saved model."""

import json
from collections import Counter
from unittest import mock

import pytest
import torch
from sample_models import VOCAB, random_model, transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from thrud._files.draft_vocab_file import DraftVocabFile
from thrud.cli import build_app
from thrud.tools.draft_vocab.prompts import read_prompts

PROMPTS = ["w5 w17 w200 w31 w32", "w9", "w40 w41"]
SPECIAL = [250, 251]
NEW_TOKENS = 12


def greedy_reply(model, prompt):
    token_ids = torch.tensor([[int(word[1:]) for word in f"{prompt} w3".split()]])
    return model.generate(token_ids, max_new_tokens=NEW_TOKENS)[0, token_ids.shape[1] :].tolist()


@pytest.fixture(scope="module")
def model():
    """It stops early in its first reply."""
    model = random_model("llama", max_position_embeddings=256)
    model.generation_config.eos_token_id = greedy_reply(model, PROMPTS[0])[4]
    return model


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens([f"w{i}" for i in SPECIAL])
    template = "{{ messages[-1].content }}{% if add_generation_prompt %} w3{% endif %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
    tokenizer.save_pretrained(path)
    model.save_pretrained(path)
    return path


def run(*arguments):
    words = ["draft-vocab", "--max-new-tokens", NEW_TOKENS, *arguments]
    return CliRunner().invoke(build_app(), list(map(str, words)), catch_exceptions=False).stdout


def chat(prompt):
    turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": "w77"}]
    return json.dumps({"messages": turns})


@pytest.mark.parametrize("line", [str, chat], ids=["plain", "chats"])
def test_the_ranking_is_that_of_the_models_own_replies(model, folder, tmp_path, line):
    prompts, out = tmp_path / "prompts", tmp_path / "vocab.json"
    prompts.write_text("\r\n".join(map(line, [*PROMPTS, PROMPTS[1]])), encoding="utf-8-sig")
    options = "--prompts", prompts, "--out", out, "--temperature", 0, "--replies", 1, "--json"
    report = json.loads(run(folder, "--device", "cpu", *options))

    counts = Counter(token for prompt in PROMPTS for token in greedy_reply(model, prompt))
    assert report["generated_tokens"] == counts.total() < len(PROMPTS) * NEW_TOKENS
    ranking = DraftVocabFile(out).ranking
    assert sorted(ranking) == list(range(VOCAB))
    assert ranking[:2] == SPECIAL
    found = [counts[token] for token in ranking[2:]]
    assert found == sorted(found, reverse=True)


def test_the_built_in_prompts_and_the_seed(folder, tmp_path):
    files = [tmp_path / name for name in "abc"]
    for seed, file in zip((0, 0, 1), files, strict=True):
        output = run(folder, "--out", file, "--seed", seed, "--max-new-tokens", 3)
    assert f"replies to {len(read_prompts(None))} prompts" in output
    assert "held-out coverage" in output
    assert "32,768" in output
    assert files[0].read_bytes() == files[1].read_bytes() != files[2].read_bytes()


def test_mistakes_are_named_and_the_old_file_is_kept(folder, tmp_path):
    out, one, long = (tmp_path / name for name in ("vocab.json", "one", "long"))
    out.write_text(old := '{"format": "thrud.draft_vocab"}')
    one.write_text("w5\nw5\n")
    long.write_text("w5\n" + "w6 " * 300)
    for arguments, message in [
        ([], "give either a model"),
        ([folder, "--config", one], "give either a model"),
        ([folder, "--prompts", one], "needs two different prompts"),
        ([folder, "--prompts", long], "prompt 2 is too long: the model has only 256"),
        ([folder, "--prompts", out], "would overwrite"),
        ([folder, "--out", folder / "model.safetensors"], "is not a `thrud.draft_vocab` file"),
        ([folder, "--out", tmp_path / "no/file"], "not a writable folder"),
        ([tmp_path / "none"], "is not a folder"),
    ]:
        with pytest.raises((ValueError, OSError), match=message):
            run("--out", out, *arguments)
    with (
        mock.patch.object(transformers.LlamaForCausalLM, "generate", side_effect=MemoryError),
        pytest.raises(MemoryError),
    ):
        run(folder, "--out", out)
    assert out.read_text() == old
