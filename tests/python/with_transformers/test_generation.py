"""generate() through Thrud. The stock model scores each reply, so near ties cannot fail a test."""

import pytest
import torch
from sample_models import (
    FAMILIES,
    GPT2,
    cache_of,
    error,
    hub_model,
    passing,
    random_ids,
    random_model,
    transformers,
)

import thrud
from thrud.integrations.transformers import PagedLayer

every_family = pytest.mark.parametrize("family", FAMILIES)


def generate(model, ids, mask=None, *, tokens=24, **options):
    outputs = model.generate(
        ids,
        attention_mask=torch.ones_like(ids) if mask is None else mask,
        max_new_tokens=tokens,
        return_dict_in_generate=True,
        output_logits=True,
        **options,
    )
    assert isinstance(cache_of(outputs).layers[1], PagedLayer)
    return outputs


@torch.no_grad()
def reply_error(stock, outputs):
    """The error of the reply's logits, against the stock model reading each row unpadded."""
    logits = torch.stack(outputs.logits, 1)
    tokens = logits.shape[1]
    errors = []
    for row, sequence in enumerate(outputs.sequences):
        prompt, reply = sequence[:-tokens], sequence[-tokens:-1]
        expected = stock(torch.cat([prompt[prompt != 0], reply])[None]).logits[0, -tokens:]
        errors.append(error(logits[row], expected))
    return max(errors)


def left_padded(device):
    ids = random_ids(3, 35, device=device)
    ids[1, :17] = ids[2, :34] = 0
    return ids, (ids != 0).long()


@every_family
@pytest.mark.parametrize("options", [{}, {"do_sample": True, "num_return_sequences": 2}], ids=str)
def test_left_padded_batches(family, options, device):
    model = thrud.enable(random_model(family).to(device), "fp16")
    outputs = generate(model, *left_padded(device), **options)
    assert reply_error(random_model(family).to(device), outputs) < 0.01


@every_family
def test_a_bf16_model_generates_on_fp6(family, device):
    model = thrud.enable(random_model(family).to(device, torch.bfloat16))
    outputs = generate(model, *left_padded(device))
    assert cache_of(outputs).layers[-1].pages.format == "fp6"
    assert reply_error(random_model(family).to(device), outputs) < 0.3


@every_family
def test_beams_get_the_scores_that_the_stock_model_gives_them(family, device):
    ids, mask = left_padded(device)
    model = thrud.enable(random_model(family).to(device), "fp16")
    outputs = generate(model, ids, mask, num_beams=3, output_scores=True, length_penalty=0.0)
    assert any(len(set(beams.tolist())) > 1 for beams in outputs.beam_indices)
    stock = random_model(family).to(device)
    for sequence, real, score in zip(
        outputs.sequences, mask.sum(1), outputs.sequences_scores, strict=True
    ):
        with torch.no_grad():
            logits = stock(sequence[None, 35 - real : -1]).logits[0, -24:]
        expected = logits.log_softmax(-1).gather(1, sequence[-24:, None]).sum()
        assert score.item() == pytest.approx(expected.item(), abs=0.05)


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("drafter", ["twin", "stranger", "lookup"])
def test_assisted_decoding(family, drafter, device):
    model = thrud.enable(random_model(family).to(device), "fp16")
    if drafter == "lookup":
        options = {"prompt_lookup_num_tokens": 4}
    else:
        assistant = thrud.enable(random_model(family, seed=int(drafter == "stranger")).to(device))
        assistant.generation_config.assistant_confidence_threshold = 0
        assistant.generation_config.num_assistant_tokens = 6
        options = {"assistant_model": assistant}
    outputs = generate(model, random_ids(1, 25, device=device).repeat(1, 2), **options)
    assert reply_error(random_model(family).to(device), outputs) < 0.01


@every_family
def test_a_cache_carries_across_chat_turns(family, device):
    model = thrud.enable(random_model(family).to(device), "fp16")
    cache = transformers.DynamicCache(config=model.config)
    history = random_ids(1, 0, device=device)
    for turn in range(3):
        history = torch.cat([history, random_ids(1, 13, seed=turn, device=device)], 1)
        outputs = generate(model, history, tokens=8, suppress_tokens=[0], **passing(cache))
        history = outputs.sequences
        assert cache.layers[-1].get_seq_length() == history.shape[1] - 1
        assert reply_error(random_model(family).to(device), outputs) < 0.01


def test_gpt2_continues_a_left_padded_batch():
    model, tokenizer = hub_model(GPT2)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    prompts = ["Monday, Tuesday, Wednesday,", "one, two, three, four, five, six, seven,"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    outputs = generate(thrud.enable(model), batch.input_ids, batch.attention_mask, tokens=3)
    assert tokenizer.batch_decode(outputs.sequences[:, -3:]) == [
        " Thursday, Friday",
        " eight, nine",
    ]
