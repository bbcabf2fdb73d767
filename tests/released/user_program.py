"""A program written for Thrud 0.1.0. Each `use_` function raises unless its results are right."""

import random

import torch
import transformers

import thrud
from thrud import serve
from thrud.bench import attention as benchmark
from thrud.integrations import transformers as integration
from thrud.integrations import vllm as plugin

TOKEN_BYTES = {"bf16": 256, "fp16": 256, "fp8": 128, "fp6": 100, "k6v4": 84, "int4": 68}


def numbers(*shape, seed=0):
    """From Python's generator, whose stream never changes, as PyTorch's may."""
    draw = random.Random(f"{seed} {shape}").random
    return torch.tensor([2 * draw() - 1 for _ in range(torch.Size(shape).numel())]).view(shape)


def int32(values):
    return torch.tensor(values, dtype=torch.int32)


def assert_near(actual, expected, tolerance=0.01):
    assert actual.shape == expected.shape
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def small_model():
    sizes = {"vocab_size": 256, "hidden_size": 32, "intermediate_size": 32, "head_dim": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **counts))
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data = numbers(*weight.shape, seed=name) / 8
    return model.eval().requires_grad_(False)


def use_queries():
    assert thrud.__version__ >= "0.1.0"
    assert all(isinstance(name, str) for name in thrud.cuda_architectures())
    assert thrud.check_device(device="cpu").type == "cpu"
    assert issubclass(thrud.UnsupportedError, ValueError)
    assert list(thrud.formats()[:6]) == list(TOKEN_BYTES)
    for format, size in TOKEN_BYTES.items():
        assert thrud.is_packed(format=format) == (format in ("fp6", "k6v4", "int4"))
        assert thrud.supports(format=format, page_size=16, kv_heads=1, head_dim=64)
        assert thrud.page_bytes(format=format, page_size=16, kv_heads=1, head_dim=64) == 16 * size
    assert callable(plugin.register)
    assert callable(plugin.save_calibration)


def use_attention():
    q, (k, v), slots = numbers(2, 2, 64), numbers(2, 16, 1, 64), torch.arange(16)
    sums = thrud.CalibrationSums(kv_heads=1, head_dim=64, device="cpu")
    sums.add(q=q, k=k)
    fitted = thrud.Calibration.fit(q=q, k=k)
    assert sums.tokens == 16
    assert_near(sums.fit().gain, fitted.gain)
    page = {"page_size": 16, "kv_heads": 1, "head_dim": 64, "format": "fp6"}
    cache = thrud.PagedCache(num_pages=1, **page, device="cpu", calibration=None)
    cache.set_calibration(calibration=thrud.Calibration(offset=fitted.offset, gain=fitted.gain))
    cache.append(k=k[:14], v=v[:14], slots=slots[:14])

    shape = {"format": "fp6", "q_heads": 2, "kv_heads": 1, "head_dim": 64, "device": "cpu"}
    assert "fp6" in thrud.kernel_name(**shape, requests=1, q_len=2, batch_invariant=True)
    size = thrud.workspace_size(**shape, max_requests=1, max_tokens=2, batch_invariant=True)
    step = {"q": q, "page_table": int32([[0]]), "seq_lens": int32([16]), "q_starts": int32([0, 2])}
    step |= {"scale": 0.5, "causal": True, "window": 8, "softcap": 3.0, "sinks": torch.zeros(2)}
    step |= {"tree_mask": torch.tensor([0b01, 0b11])}
    buffers = {"out": torch.empty_like(q), "workspace": torch.empty(size, dtype=torch.uint8)}
    appended = {"k": k[14:], "v": v[14:], "slots": slots[14:], "max_q_len": 2}
    out, lse = thrud.attention(
        cache=cache, **step, **appended, **buffers, batch_invariant=True, return_lse=True
    )

    stored_k, stored_v = cache.read(slots=slots)
    assert_near(torch.stack([stored_k, stored_v]), torch.stack([k, v]), 0.04)
    weights = (3 * (0.5 * q[1].double() @ stored_k[8:, 0].double().T / 3).tanh()).exp()
    with_sink = weights.sum(dim=1, keepdim=True) + 1
    assert_near(out[1], weights @ stored_v[8:, 0].double() / with_sink)
    copy = thrud.PagedCache.from_buffer(data=cache.data, **page, calibration=cache.calibration)
    assert copy.nbytes == 1600
    assert_near(out, thrud.reference_attention(cache=copy, **step)[0])
    merged, merged_lse = thrud.merge(out_a=out, lse_a=lse, out_b=3 * out, lse_b=lse)
    assert_near(merged, 2 * out)
    assert_near(merged_lse.exp(), 2 * lse.exp())


def use_an_engines_memory():
    k, v = numbers(2, 1, 16, 1, 64).to(torch.float8_e4m3fn)
    cache = thrud.PagedCache.wrap(k=k, v=v, k_scale=2.0, v_scale=torch.tensor([4.0]))
    stored_k, stored_v = cache.read(torch.arange(16))
    assert torch.equal(stored_k, 2 * k[0].float())
    assert torch.equal(stored_v, 4 * v[0].float())


def use_linear_layers():
    x, weight, bias, residual = numbers(2, 32), numbers(16, 32), numbers(16), numbers(2, 16)
    terms = {"bias": bias, "residual": residual, "out": torch.empty(2, 16)}
    y = thrud.linear(x=x, weight=weight, **terms, constant=True, row_invariant=True)
    assert_near(y, x @ weight.T + bias + residual)
    second = numbers(4, 8)
    y, z = thrud.linear_overlapped(x=x, weight=weight, second_weight=second, split=8, constant=True)
    assert_near(z, (x @ weight.T)[:, 8:] @ second.T)
    options = {"device": "cpu", "dtype": torch.bfloat16, "residual": False, "constant": False}
    assert thrud.linear_plan(n=16, k=32, rows=2, **options).wins in (False, True)

    quantised = thrud.quantize_weight(weight=weight)
    fp8 = thrud.Fp8Weight(data=quantised.data, scale=quantised.scale)
    assert_near(fp8.dequantize(dtype=torch.float32), weight, 0.04)
    one_and_two = torch.full((16, 16), 0x42, dtype=torch.uint8)
    block_scales = torch.ones(16, 2).to(torch.float8_e4m3fn)
    nvfp4 = thrud.Nvfp4Weight(data=one_and_two, block_scales=block_scales, scale=torch.ones(1))
    assert_near(nvfp4.dequantize(dtype=torch.float32), torch.tensor([1, 2]).repeat(16, 16), 0)
    for each in fp8, nvfp4:
        assert (each.shape, each.device.type) == ((16, 32), "cpu")
        assert each[:4].nbytes < each.nbytes
        assert_near(thrud.linear(x, each), x @ each.dequantize().T)


def use_transformers():
    token_ids = torch.arange(3, 15)[None]
    options = {"format": "fp6", "tokenizer": None, "calibration": None}
    model = thrud.enable(model=small_model(), **options, linear=True, lm_head="fp8")
    outputs = model(token_ids)
    assert_near(outputs.logits, small_model()(token_ids).logits, 0.1)
    assert integration.enable is thrud.enable
    assert isinstance(outputs.past_key_values.layers[0], integration.PagedLayer)
    assert outputs.past_key_values.layers[0].pages.format == "fp6"
    assert model.generate(token_ids, min_new_tokens=2, max_new_tokens=2).shape == (1, 14)


def use_serve():
    assert "qwen3.8-27b-mtp3-fp8head" in serve.presets()
    config = serve.load("qwen3.8-27b-mtp3-fp8head", platform="hopper", environment={})
    assert isinstance(config, serve.Config)
    assert config.environment["THRUD_LM_HEAD"] == "fp8"
    options = {"kv": "k6v4", "platform": "hopper", "environment": {}, "dry_run": True}
    plan = serve.plan(target="some/model", flags=["--port", "8001"], **options)
    assert isinstance(plan, serve.Plan)
    assert (plan.model, plan.uses_thrud) == ("some/model", True)
    assert {"8001", "thrud_k6v4", "THRUD"} < set(plan.command)
    assert callable(serve.start)


def use_the_benchmark():
    options = benchmark.Options(
        heads=[benchmark.Heads(q_heads=2, kv_heads=1, head_dim=64)],
        q_lens=[1],
        batches=[benchmark.Batch.parse("1x32")],
        formats=["fp8"],
        peers=False,
        device="cpu",
    )
    assert "grid" in benchmark.SUITES
    results = benchmark.run(suites=["grid"], options=options)
    assert isinstance(results, benchmark.Results)
    assert {row.kernel for row in results.measurements if row.us} == {"thrud", "plain read"}
