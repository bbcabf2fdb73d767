"""Prompts on the dense route, against the same model on transformers' plain attention."""

import logging
from unittest import mock

import pytest
import torch
from sample_models import error, passing, random_ids, random_model, transformers

import thrud
from thrud.integrations.common.prefill import DenseKernel, Route
from thrud.integrations.transformers import prefill


@pytest.fixture(autouse=True)
def _fresh_choices():
    prefill._route.cache_clear()
    with torch.no_grad():
        yield
    prefill._route.cache_clear()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("format", "tolerance"), [("fp16", 0.01), ("fp6", 0.3)])
def test_padded_prompts_in_chunks_match_the_stock_model(
    monkeypatch, device, format, tolerance, static
):
    monkeypatch.setenv("THRUD_PREFILL", "dense")
    stock = random_model("llama").to(device)
    model = thrud.enable(random_model("llama").to(device), format)
    monkeypatch.delattr(prefill, "choose")  # No prompt waits for it.
    ids = random_ids(3, 131, device=device)
    mask = (torch.arange(131) >= torch.tensor([[0], [60], [9]])).to(device)
    places = (mask.cumsum(1) - 1).clamp(min=0)
    cache = transformers.StaticCache(model.config, 160) if static else transformers.DynamicCache()

    logits = []
    with mock.patch.object(Route, "attend", autospec=True, side_effect=Route.attend) as attend:
        for begin, end in (0, 70), (70, 130), (130, 131):
            step = {"attention_mask": mask[:, :end], "position_ids": places[:, begin:end]}
            logits.append(model(ids[:, begin:end], **passing(cache), **step).logits)
    assert attend.call_count == 2 * model.config.num_hidden_layers
    expected = stock(ids, attention_mask=mask, position_ids=places).logits
    assert error(torch.cat(logits, 1)[mask], expected[mask]) < tolerance


def test_a_kernel_that_fails_is_named_and_stops_only_a_forced_route(monkeypatch, caplog):
    kernel = DenseKernel("Odd", mock.Mock(side_effect=RuntimeError("no")))
    monkeypatch.setattr(prefill, "torch_kernels", lambda device: [kernel])
    with caplog.at_level(logging.INFO, "thrud"):
        model = thrud.enable(random_model("llama"), "fp16")
    assert caplog.text.count("prompts run on Thrud's kernel: Odd failed (RuntimeError: no)") == 1
    assert model(random_ids(1, 300)).logits.isfinite().all()

    monkeypatch.setenv("THRUD_PREFILL", "dense")
    with pytest.raises(thrud.UnsupportedError, match="THRUD_PREFILL is dense, but Odd failed"):
        thrud.enable(random_model("llama"), "fp16")
