"""Children that swap vLLM's own layer classes, with no engine around them."""

import contextlib
import functools
import os
import random
import tempfile
import traceback
import warnings
from pathlib import Path
from unittest import mock

import engines
import torch
from tiny_models import VOCABULARY, WIDTH

DEVICE = "cuda" if engines.ON_GPU else "cpu"
KEPT = sorted(random.Random(0).sample(range(VOCABULARY), 77))
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6]


@contextlib.contextmanager
def building_layers(model):
    from vllm import EngineArgs, distributed
    from vllm.config import set_current_vllm_config

    config = EngineArgs(model, **engines.SMALL_ENGINE).create_engine_config()
    torch.manual_seed(0)
    torch.set_default_dtype(torch.bfloat16)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as folder:
        distributed.init_distributed_environment(1, 0, f"file://{folder}/store", 0, "gloo")
        distributed.initialize_model_parallel(backend="gloo")
        with torch.device(DEVICE), torch.no_grad():
            yield


def loaded(layer):
    for parameter in layer.parameters():
        parameter.normal_(std=0.1)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


class Model(torch.nn.Module):
    def __init__(self, head=None, **options):
        from vllm.model_executor.layers.logits_processor import LogitsProcessor
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        super().__init__()
        self.lm_head = head or loaded(ParallelLMHead(VOCABULARY, WIDTH, bias=True))
        self.logits_processor = LogitsProcessor(VOCABULARY, **options)

    def compute_logits(self, hidden):
        return self.logits_processor(self.lm_head, hidden, self.lm_head.bias)


class DirectReader(Model):
    def compute_logits(self, hidden):
        return hidden @ self.lm_head.weight.T


def trim(drafter, tokens=KEPT, speculator=None):
    from thrud.integrations.vllm.weights import drafter as drafters
    from thrud.integrations.vllm.weights.options import DraftVocab

    drafters.trim(drafter, DraftVocab(Path(), tokens, VOCABULARY, False), speculator)
    return drafter


def outcome(function):
    try:
        return function()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def distance(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def trimmed_error(logits, expected):
    assert (~logits.isneginf()).nonzero()[:, 1].tolist() == KEPT * len(logits)
    return distance(logits[:, KEPT], expected[:, KEPT])


def shared_head(**options):
    target, x = Model(**options), torch.randn(5, WIDTH)
    before, head = target.compute_logits(x), target.lm_head
    drafter = trim(Model(head, **options))
    assert target.lm_head is head
    assert torch.equal(target.compute_logits(x), before)
    top = drafter.logits_processor.get_top_tokens(drafter.lm_head, x, drafter.lm_head.bias)
    assert torch.equal(top, drafter.compute_logits(x).argmax(dim=-1))
    return trimmed_error(drafter.compute_logits(x), before.double())


def quantized_head(producer, format):
    """vLLM's real method builds the head. Its kernel is a stand-in that repacks destructively."""
    from vllm.model_executor.layers.quantization import modelopt
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
        compressed_tensors_w4a4_nvfp4 as scheme,
    )
    from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

    from thrud.integrations.vllm.weights import stored_rows

    def repack(layer):
        for name in ("weight", "weight_scale"):
            getattr(layer, name).data.zero_()

    kernel = mock.Mock(process_weights_after_loading=repack)
    kernel.input_quant_key.return_value = None
    if producer == "compressed-tensors":
        weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
        groups = {"head": {"targets": ["lm_head"], "weights": weights}}
        config = compressed_tensors.CompressedTensorsConfig.from_config(
            {"format": "nvfp4-pack-quantized", "config_groups": groups}
        )
        config._check_scheme_supported = lambda *args, **kwargs: True  # It asks for a GPU.
    elif format == "nvfp4":
        config = modelopt.ModelOptNvFp4Config("W4A16_NVFP4", True)
    else:
        config = modelopt.ModelOptFp8Config("FP8_PER_CHANNEL_PER_TOKEN", True, None, [])
    with (
        mock.patch.object(modelopt, "select_linear_kernel", return_value=kernel),
        mock.patch.object(scheme, "init_nvfp4_linear_kernel", return_value=kernel),
        stored_rows.keeping(KEPT),
    ):
        head = ParallelLMHead(VOCABULARY, WIDTH, prefix="lm_head", quant_config=config)
        decoded = _fill_nvfp4(head) if format == "nvfp4" else _fill_fp8(head)
        head.quant_method.process_weights_after_loading(head)
    assert not head.weight_scale.float().any()
    drafter, x = trim(Model(head)), torch.randn(5, WIDTH)
    weight = drafter.lm_head.quant_method.weight
    error = trimmed_error(drafter.compute_logits(x), x.double() @ decoded.T)
    return type(weight).__name__, weight.shape, error


def _fill_nvfp4(head):
    codes = torch.randint(16, (VOCABULARY, WIDTH))
    blocks = (torch.rand(VOCABULARY, WIDTH // 16) * 400).to(torch.float8_e4m3fn)
    head.weight_scale.data.copy_(blocks)
    packed = codes[:, 0::2] + 16 * codes[:, 1::2]
    if hasattr(head, "weight_packed"):
        head.weight_packed.data.copy_(packed)
        head.weight_global_scale.data.fill_(5000)
    else:
        head.weight.data.copy_(packed)
        head.weight_scale_2.data.fill_(1 / 5000)
    return torch.tensor(E2M1).double()[codes] * blocks.double().repeat_interleave(16, 1) / 5000


def _fill_fp8(head):
    head.weight.data.copy_(torch.randn(VOCABULARY, WIDTH) * 50)
    head.weight_scale.data.uniform_(0.001, 0.01)
    return head.weight.double() * head.weight_scale.double()[:, None]


def other_quantization():
    from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod

    model = Model()
    model.lm_head.quant_method = type("Int4Method", (UnquantizedEmbeddingMethod,), {})()
    return model


def with_attributes(**attributes):
    model = Model()
    for name, value in attributes.items():
        setattr(model, name, value)
    return model


def with_float32_logits():
    model = Model()
    model.logits_processor.head_dtype = torch.float32
    return model


def head_trial(model, format="fp8", *, tied=False, hidden=None):
    """Returns the verdict, the error of the logits, and the rows left in the original."""
    from thrud.integrations.vllm.weights import conversion

    if tied:
        model.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        model.embedding.weight = model.lm_head.weight
    x = torch.randn(40, WIDTH) if hidden is None else hidden
    before = model.compute_logits(x)
    trial = conversion.Trial(model.lm_head, format, [model])
    trial.record()
    model.compute_logits(x)
    verdict = outcome(trial.judge)
    finite = before[0].isfinite()
    error = distance(model.compute_logits(x)[:, finite], before[:, finite].double())
    return verdict, error, len(model.lm_head.weight)


def poor_head_trial(prepare=lambda model: model, format="fp8", **options):
    """As in GPT-2, a huge channel meets a column that is nearly constant."""
    model, x = Model(**options), torch.randn(40, WIDTH)
    model.lm_head.weight[:, :2] = torch.stack(
        [4 + torch.rand(VOCABULARY), x.new_ones(VOCABULARY)], 1
    )
    x[:, :2] = torch.tensor([0, 50])
    return head_trial(prepare(model), format, hidden=x)


def check_layers(model):

    offsets = torch.zeros(100, dtype=torch.int64)
    candidates = type("DFlash2Speculator", (), {})()
    cases = {
        "shared head": shared_head,
        "soft cap": functools.partial(shared_head, soft_cap=30.0, scale=0.3),
        "ModelOpt NVFP4": lambda: quantized_head("ModelOpt", "nvfp4"),
        "compressed-tensors NVFP4": lambda: quantized_head("compressed-tensors", "nvfp4"),
        "ModelOpt fp8": lambda: quantized_head("ModelOpt", "fp8"),
        "no head": lambda: trim(torch.nn.Identity()),
        "direct reader": lambda: trim(DirectReader()),
        "other quantization": lambda: trim(other_quantization()),
        "own vocabulary": lambda: trim(with_attributes(draft_id_to_target_id=offsets)),
        "own kernels": lambda: trim(Model(), speculator=candidates),
        "head_dtype": lambda: trim(with_float32_logits()),
        "fp8": lambda: head_trial(Model()),
        "fp8 tied": lambda: head_trial(Model(), tied=True),
        "fp8 trimmed": lambda: head_trial(trim(Model())),
        "int8": lambda: head_trial(Model(), "int8"),
        "int8 trimmed": lambda: head_trial(trim(Model()), "int8"),
        "int8 with a huge channel": lambda: poor_head_trial(format="int8"),
        "fp8 poor": poor_head_trial,
        "fp8 poor and trimmed": lambda: poor_head_trial(trim),
        "fp8 poor but scaled down": lambda: poor_head_trial(scale=1 / 16),
        "fp8 of a direct reader": lambda: head_trial(DirectReader()),
        "fp8 of a quantised head": lambda: head_trial(other_quantization()),
    }
    with building_layers(model):
        return {name: outcome(case) for name, case in cases.items()}


def configure_each(model, choices):
    """For each pair of variables and options: what is recorded, its hash and the warnings."""
    from vllm import EngineArgs
    from vllm.compilation.caching import aot_compile_hash_factors

    def configure(variables, options):
        with mock.patch.dict(os.environ, variables), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            config = EngineArgs(model, **engines.SMALL_ENGINE | options).create_engine_config()
        key = tuple(aot_compile_hash_factors(config))  # Without the variables, which vLLM ignores.
        return config.additional_config, key, [str(w.message) for w in caught]

    return {name: outcome(functools.partial(configure, *pair)) for name, pair in choices.items()}
