"""Prints the tables of docs/accuracy.md: `measure_accuracy.py smollm2|outliers|values|gpt2|8k`."""

import sys
from dataclasses import replace

import torch
from sample_models import DATA, GPT2, SMOLLM2, hub_model, transformers
from test_accuracy import TOKENS, add_outliers, add_value_outliers, stock_fp8_attention

import thrud
from thrud.integrations.transformers.attention import STORAGE
from thrud.tools.accuracy import scaled_fp8
from thrud.tools.accuracy.report import Passage, Request
from thrud.tools.accuracy.with_transformers import compare, twin

TEXTS = ("prose", "code", "chat", "maths")
LONG_CONTEXT = 8192
E2M3_LARGEST = 7.5


def round_to_e2m3(x):
    x = x.clamp(-E2M3_LARGEST, E2M3_LARGEST)
    step = x.abs().clamp(min=1).log2().floor().exp2() / 8
    return (x / step).round() * step


def static_attention(peaks):
    """e2m3 with a fixed scale for each channel of K and V, in plain PyTorch."""

    def attention(module, query, key, value, *args, **options):
        scales = peaks[module.layer_idx][:, :, None].clamp(min=1e-6) / E2M3_LARGEST
        key, value = (round_to_e2m3(x / s) * s for x, s in zip((key, value), scales, strict=True))
        return transformers.AttentionInterface()["sdpa"](
            module, query, key, value, *args, **options
        )

    return attention


def simulated(stock, name, attention):
    transformers.AttentionInterface.register(name, attention)
    transformers.AttentionMaskInterface.register(name, transformers.masking_utils.sdpa_mask)
    model = twin(stock)
    model.config._attn_implementation = name
    return model


def contestants(stock, tokenizer, *, with_rivals):
    models = {"stock fp8": simulated(stock, "stock_fp8", stock_fp8_attention)}
    for format in filter(thrud.is_packed, thrud.formats()):
        models[format] = thrud.enable(twin(stock), format, tokenizer=tokenizer)
    if not with_rivals:
        return models
    peaks = scaled_fp8.sample_peaks(stock, tokenizer)
    models["fp8, calibrated"] = thrud.enable(twin(stock), "fp8")
    scaled_fp8.set_scales(models["fp8, calibrated"], peaks)
    models["static, all positions"] = simulated(stock, "static", static_attention(peaks))
    if stock.config.max_position_embeddings > 1024:
        near = twin(stock)
        near.config.max_position_embeddings = 1024
        attention = static_attention(scaled_fp8.sample_peaks(near, tokenizer))
        models["static, first 1K"] = simulated(stock, "static_near", attention)
    return models


def storages(model):
    return {module: vars(module)[STORAGE] for module in model.modules() if STORAGE in vars(module)}


def heads_with_a_value_gain(model):
    gains = [storage.calibration.value_gain for storage in storages(model).values()]
    return sum(int((gain != 1).any(dim=1).sum()) for gain in gains if gain is not None)


def without_value_gain(model):
    model = twin(model)
    for module, storage in storages(model).items():
        keys = thrud.Calibration(storage.calibration.offset, storage.calibration.gain)
        setattr(module, STORAGE, replace(storage, calibration=keys))
    return model


def readings(case, tokenizer):
    """Each text's tokens, with the passages of it to score."""
    if case == "8k":
        request = Request(tokens=1024, context=LONG_CONTEXT)
        token_ids, passages = request.passages(
            tokenizer, positions=LONG_CONTEXT, usual_context=LONG_CONTEXT
        )
        return [(token_ids, passages[-1:])]
    late = 1024 - TOKENS if case == "gpt2" else 90_000
    passages = [Passage("early", 0, TOKENS, TOKENS), Passage("late", late, TOKENS, TOKENS)]
    return [(tokenizer.encode((DATA / f"{text}.txt").read_text()), passages) for text in TEXTS]


def main(case):
    if case == "gpt2":
        stock, tokenizer = hub_model(GPT2)
    elif case == "8k":
        stock, tokenizer = hub_model(SMOLLM2)
    else:
        stock, tokenizer = hub_model(SMOLLM2, max_position_embeddings=131072)
    if case == "outliers":
        add_outliers(stock)
    if case == "values":
        add_value_outliers(stock)
    models = contestants(stock, tokenizer, with_rivals=case in ("smollm2", "gpt2"))
    print("heads with a value gain:", gained := heads_with_a_value_gain(models["fp6"]))
    for format in filter(thrud.is_packed, thrud.formats()) if gained else ():
        models[f"{format}, no value gain"] = without_value_gain(models[format])
    scores = [compare(stock, models, *reading) for reading in readings(case, tokenizer)]
    kl = {
        name: torch.tensor([[score.mean_kl for score in text[name].values()] for text in scores])
        for name in models
    }
    fp8 = kl["stock fp8"]
    print("cache | mean KL of each passage | sum over fp8's | the same for each text")
    for name, own in kl.items():
        passages = " ".join(f"{x:.4f}" for x in own.mean(dim=0))
        texts = " ".join(f"{x:.2f}" for x in own.sum(dim=1) / fp8.sum(dim=1))
        print(f"{name:22} | {passages} | {own.sum() / fp8.sum():.3f} | {texts}")


if __name__ == "__main__":
    main(*sys.argv[1:])
