"""Children that swap vLLM's own linear layers, with no engine around them."""

import contextlib
import copy
import functools
import itertools
from pathlib import Path
from unittest import mock

import engines
import quantized_models
import torch
from safetensors.torch import load_file
from swapped_layers import DEVICE, building_layers, distance, loaded, outcome
from tiny_models import WIDTH

import thrud

# The kernels that vLLM picks on GPUs. Here they only lay the weights out, which needs no GPU.
KERNELS = {
    "fp8": ["CutlassFP8ScaledMMLinearKernel", "ChannelWiseTorchFP8ScaledMMLinearKernel"],
    "fp8_blocks": ["CutlassFp8BlockScaledMMKernel"],
    "int8": ["CutlassInt8ScaledMMLinearKernel"],
    "nvfp4": [
        "EmulationNvFp4LinearKernel",
        "CutlassNvFp4LinearKernel",
        "FlashInferCutlassNvFp4LinearKernel",
    ],
}
LAYOUTS = [
    (name, kernel)
    for name, (_, _, format) in quantized_models.CHECKPOINTS.items()
    for kernel in KERNELS[format]
]


def to_fp8(x, scale):
    return (x / scale).to(torch.float8_e4m3fn), scale


@contextlib.contextmanager
def only_kernel(name):
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.platforms import current_platform

    kernel = getattr(linear, name)
    with contextlib.ExitStack() as stack:
        for kind in "FP8", "FP8_BLOCK", "INT8", "NVFP4":
            table = getattr(linear, f"_POSSIBLE_{kind}_KERNELS")
            stack.enter_context(mock.patch.dict(table, {current_platform._enum: [kernel]}))
        stack.enter_context(mock.patch.object(kernel, "is_supported", return_value=(True, None)))
        stack.enter_context(mock.patch.object(kernel, "can_implement", return_value=(True, None)))
        if not engines.ON_GPU:
            checker = compressed_tensors.CompressedTensorsConfig, "_check_scheme_supported"
            stack.enter_context(mock.patch.object(*checker, return_value=True))
            stack.enter_context(mock.patch.object(torch.Tensor, "cuda", lambda self: self))
            stack.enter_context(mock.patch("vllm._custom_ops.scaled_fp8_quant", to_fp8))
        yield


def load_model(folder, kernel):
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.model_loader import get_model

    options = engines.SMALL_ENGINE | {"attention_backend": "THRUD", "skip_tokenizer_init": True}
    config = EngineArgs(folder, **options).create_engine_config()
    with (
        only_kernel(kernel),
        set_current_vllm_config(config),
        torch.device("cpu"),
    ):
        return get_model(vllm_config=config), config


def read_layout(checkpoint, kernel):
    """The format that Thrud sees in an MLP, and its worst error against the checkpoint's values."""
    from thrud.integrations.vllm.weights.layouts import weight_of

    quantized, exact = checkpoint
    mlp = load_model(quantized, kernel)[0].model.layers[1].mlp
    saved = load_file(Path(exact, "model.safetensors"), device=DEVICE)
    errors = []
    for layer, names in (mlp.gate_up_proj, ["gate", "up"]), (mlp.down_proj, ["down"]):
        values = torch.cat([saved[f"model.layers.1.mlp.{name}_proj.weight"] for name in names])
        weight, x = weight_of(layer), torch.randn(3, values.shape[1])
        tensors = [weight.data, weight.scale, getattr(weight, "block_scales", weight.data)]
        assert {t.data_ptr() for t in tensors} <= {p.data_ptr() for p in layer.parameters()}
        errors.append(distance(thrud.linear(x, weight), x.double() @ values.double().T))
    return weight.format, max(errors)


def mlp(act=None, **options):
    from vllm.model_executor.models.qwen3_moe import Qwen3MoeMLP

    module = Qwen3MoeMLP(WIDTH, 64, "silu", **options)
    loaded(module.gate_up_proj), loaded(module.down_proj)
    module.act_fn = act or module.act_fn
    return module


def gates():
    from vllm.model_executor.layers import activation
    from vllm.model_executor.layers.linear import ReplicatedLinear

    from thrud.integrations.vllm.weights.gates import is_gated

    modules = {
        "silu": mlp(),
        "gelu": mlp(activation.GeluAndMul()),
        "halves swapped": mlp(activation.MulAndSilu()),
        "clamped": mlp(activation.SiluAndMulWithClamp(10.0)),
        "scaled after": mlp(expert_gate=loaded(ReplicatedLinear(WIDTH, 1))),
    }
    return [name for name, module in modules.items() if is_gated(module, torch.device(DEVICE))]


def swap(model, config=None, times=None, *, timed=True):
    """`times` stands in for the clock: it gives Thrud's time over vLLM's."""
    from vllm.config import get_current_vllm_config

    from thrud.integrations.vllm.weights import linears, race

    def time_both(self, products, rows, clock):
        return times(products[0], rows), 1.0

    with (
        mock.patch.object(race.Race, "_time_both", time_both) if times else contextlib.nullcontext()
    ):
        config = config or get_current_vllm_config()
        return linears.swap([model], config, torch.device(DEVICE), timed=timed)


@contextlib.contextmanager
def watching_thrud():
    from thrud.integrations.vllm.weights import products

    with mock.patch.object(products, "linear", wraps=thrud.linear) as spy:
        yield spy


def routes():
    """The banner, the row counts at which each layer ran in Thrud, and the worst error."""
    from vllm.model_executor.layers.linear import ReplicatedLinear, UnquantizedLinearMethod

    widths = {"few": 48, "some": 56, "slower": 64, "custom": 72, "marlin": 80, "doubled": 88}
    layers = torch.nn.ModuleDict({k: loaded(ReplicatedLinear(WIDTH, n)) for k, n in widths.items()})
    layers["odd"] = loaded(ReplicatedLinear(20, 64))
    own_method = type("OwnMethod", (UnquantizedLinearMethod,), {})
    layers["custom"].quant_method, layers["marlin"].quant_method = own_method(), own_method()
    layers["marlin"].quant_method.kernel = type("MarlinLinearKernel", (), {})()
    plain_apply = layers["doubled"].quant_method.apply
    layers["doubled"].quant_method.apply = lambda *args, **kwargs: 2 * plain_apply(*args, **kwargs)
    faster = {48: (1, 2, 4), 56: (2, 16, 64), 64: ()}
    line = swap(layers, times=lambda x, rows: 0.5 if rows in faster[x.weight.shape[0]] else 0.99)

    served, errors = {}, []
    for (name, layer), rows in itertools.product(layers.items(), (1, 2, 3, 5, 9, 17, 60, 65)):
        x = torch.randn(rows, layer.input_size)
        with watching_thrud() as spy:
            y = layer(x)[0] / (2 if name == "doubled" else 1)
        if spy.called:
            served.setdefault(name, []).append(rows)
        errors.append(distance(y, x.double() @ layer.weight.double().T + layer.bias.double()))
    return line, served, max(errors)


def gated_calls():
    """For 3 and for 100 rows: the activation of each call to Thrud, and the error."""
    module, found = mlp(), []
    swap(module, timed=False)
    for rows in 3, 100:
        x = torch.randn(1, rows, WIDTH)
        gate, up = (x.double() @ module.gate_up_proj.weight.double().T).chunk(2, dim=-1)
        exact = (torch.nn.functional.silu(gate) * up) @ module.down_proj.weight.double().T
        with watching_thrud() as spy:
            error = distance(module(x), exact)
        found.append(([call.kwargs["activation"] for call in spy.call_args_list], error))
    return found


def remembering():
    """The banners of starts that time for real, remember, find a damaged file, and have no time."""
    from vllm.config import get_current_vllm_config

    from thrud.integrations.vllm.weights import race

    path = race.Race(get_current_vllm_config(), torch.device(DEVICE)).path
    path.unlink(missing_ok=True)
    lines = [swap(mlp()), swap(mlp())]
    path.write_text("{")
    lines.append(swap(mlp()))
    path.unlink()
    with mock.patch.object(race, "MOST_SECONDS", 0):
        return [*lines, swap(mlp())]


def marks():
    """Whether a fused norm would quantise x for the layer, in steps of 1, 100 and 64 tokens."""
    from vllm.model_executor.layers.fusion.quant_activation import get_input_quant_key

    model = torch.nn.Sequential(mlp())
    model[0].gate_up_proj._input_quant_key = "fp8"
    model.forward = lambda positions: get_input_quant_key(model[0].gate_up_proj)
    swap(model, timed=False)
    return [model(positions=torch.zeros(3, tokens)) for tokens in (1, 100, 64)]


def compiled_ranges():
    """The ranges that vLLM is given, and the products left in one trace when compiled for each."""
    from torch._dynamo.backends.common import aot_autograd
    from vllm.compilation.caching import aot_compile_hash_factors
    from vllm.compilation.passes.inductor_pass import pass_context
    from vllm.config import CompilationMode, get_current_vllm_config

    config = copy.deepcopy(get_current_vllm_config())
    compilation, before = config.compilation_config, aot_compile_hash_factors(config)
    compilation.mode, compilation.backend = CompilationMode.VLLM_COMPILE, "inductor"
    module = mlp()
    module.do_not_compile, module.vllm_config = False, config
    with mock.patch("pathlib.Path.exists", return_value=False):  # Nothing is remembered.
        swap(module, config, lambda x, rows: 0.5 if rows <= (48 if x.mlp else 16) else 2)
    found = {}

    def backend(trace, inputs):
        for tokens in compilation.get_compile_ranges():

            def record(graph, inputs, tokens=tokens):
                code = graph.code
                found[tokens.start, tokens.end] = code.count("thrud._linear"), code.count("aten.mm")
                return graph

            with pass_context(tokens):
                compiled = aot_autograd(fw_compiler=record)(copy.deepcopy(trace), inputs)
        return compiled

    x = torch.randn(100, WIDTH)
    torch._dynamo.mark_dynamic(x, 0)
    torch.compile(module, backend=backend, fullgraph=True)(x)
    return found, aot_compile_hash_factors(config) != before


def check_linears(model, folder):
    # 208 is not a multiple of the 32 and 64 to which vLLM pads NVFP4's K and its scales.
    checkpoints = {
        name: quantized_models.save(
            folder / name, name, intermediate_size=384 if format == "fp8_blocks" else 208
        )
        for name, (_, _, format) in quantized_models.CHECKPOINTS.items()
    }
    cases = {
        f.__name__: f for f in (gates, routes, gated_calls, remembering, marks, compiled_ranges)
    }
    for name, kernel in LAYOUTS:
        cases[name, kernel] = functools.partial(read_layout, checkpoints[name], kernel)
    with building_layers(model):
        return {name: outcome(case) for name, case in cases.items()}
