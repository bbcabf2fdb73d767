"""What Thrud gives a model, from its config alone."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import thrud
from thrud._files.reading import reading
from thrud.integrations.common.layers import AttentionLayer, obstacle
from thrud.tools.common.model_layers import Model, read_model
from thrud.tools.common.vllm.config import is_config, load
from thrud.tools.plan import gpus
from thrud.tools.plan.capacity import Cache
from thrud.tools.plan.states import state_bytes

_DEFAULT_FORMAT = "fp6"
_DEFAULT_CONTEXT = 4096  # For a config that states no length.
_USABLE_SHARE = 0.92  # Of a GPU's memory, as vLLM's --gpu-memory-utilization.
_RESERVE = 3 * gpus.GIB  # For activations and CUDA graphs.
# On an H100, an engine gets through its weights at this share of the rate that it reads the cache.
_WEIGHT_RATE = 0.72
_STEPS = (1, 1024), (1, 32768), (8, 32768), (64, 2048)  # Requests, and the tokens of each.


@dataclass(frozen=True)
class Layers:
    """The layers of one shape, with one GPU's share of their heads."""

    indices: list[int]
    q_heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int | None
    chunk: int | None
    shares_cache: bool
    obstacle: str | None


@dataclass(frozen=True)
class Step:
    requests: int
    context: int
    fits_in_bf16: bool
    speedup: dict[str, float]  # Over a bf16 cache.


@dataclass
class Report:
    model: str
    model_type: str
    served: bool  # Every attention layer is.
    layers: list[Layers]
    state_layers: int
    tensor_parallel: int
    gpu: str | None
    gpu_memory: int
    context: int
    # The rest is for one GPU, and stays empty unless the model is served.
    weight_bytes: int | None = None
    cache_memory: int | None = None
    bytes_per_token: dict[str, int] = field(default_factory=dict)
    tokens: dict[str, int] = field(default_factory=dict)
    decode_estimate: list[Step] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    command: list[str] = field(default_factory=list)


def plan(
    target: str,
    *,
    gpu: str | None = None,
    memory: int | None = None,
    cache_memory: int | None = None,
    context: int | None = None,
    tensor_parallel: int | None = None,
) -> Report:
    """`target` is a model or its config file, or a config or preset of `thrud serve`."""
    options = _serving_options(target)
    with reading(target):
        wanted_context = context or _stated_context(options)
        ranks = tensor_parallel or int(options.get("tensor-parallel-size") or 1)
        usable_share = float(options.get("gpu-memory-utilization") or _USABLE_SHARE)
    model = read_model(str(options.get("model") or target))
    device = gpus.choose(gpu, memory)
    with reading(model.file):
        layers = {index: layer.on_one_of(ranks) for index, layer in model.attention.items()}
        report = _describe(target, model, layers, ranks, device, wanted_context)
        if report.served:
            cache = _cache(report, model, layers, options.get("mamba-ssm-cache-dtype"))
            _add_figures(report, model, cache, device, usable_share, cache_memory)
    if device.assumed and report.served and cache_memory is None:
        report.notes.append("There is no GPU here, so an H100 is assumed. See --gpu and --memory.")
    if options.get("speculative-config") and report.served:
        report.notes.append("The drafter's weights and cache are not counted.")
    _add_command(report, model, stated_context=context, stated_ranks=tensor_parallel)
    return report


def _serving_options(target: str) -> Mapping[str, Any]:
    if not target.strip():
        raise ValueError("give a model's folder, its config.json or its Hugging Face name")
    if not is_config(target):
        return {}
    options = load(target).options
    if not options.get("model"):
        raise ValueError(f"{target} names no model: add a `model:` line")
    return options


def _stated_context(options: Mapping[str, Any]) -> int | None:
    stated = str(options.get("max-model-len") or "auto")
    return None if stated in ("auto", "-1") else gpus.parse_tokens("max-model-len", stated)


def _describe(
    target: str,
    model: Model,
    layers: Mapping[int, AttentionLayer],
    ranks: int,
    device: gpus.Gpu,
    context: int | None,
) -> Report:
    from thrud.integrations.common.config_layers import STATE_KINDS

    alike = defaultdict(list)
    for index, layer in layers.items():
        alike[layer].append(index)
    rows = [
        Layers(
            *(indices, x.q_heads, x.kv_heads, x.head_dim, x.value_dim or x.head_dim),
            *(x.window, x.chunk, x.shares_cache, obstacle(x, _DEFAULT_FORMAT)),
        )
        for x, indices in alike.items()
    ]
    report = Report(
        model=target,
        model_type=model.config.model_type,
        served=bool(rows) and not any(row.obstacle for row in rows),
        layers=rows,
        state_layers=sum(kind in STATE_KINDS for kind in model.kinds),
        tensor_parallel=ranks,
        gpu=device.name,
        gpu_memory=device.memory,
        context=context or model.positions or _DEFAULT_CONTEXT,
    )
    if model.positions and report.context > model.positions:
        report.context = model.positions
        report.notes.append(
            f"The model has {model.positions:,} positions, which limit the context."
        )
    return report


def _cache(
    report: Report, model: Model, layers: Mapping[int, AttentionLayer], state_dtype: str | None
) -> Cache:
    def bounded(layer: AttentionLayer) -> AttentionLayer:
        """Some configs state a window that no context can fill."""
        unbounded = layer.window and model.positions and layer.window >= model.positions
        return replace(layer, window=None) if unbounded else layer

    own = [bounded(layer) for layer in layers.values() if not layer.shares_cache]
    if not report.state_layers:
        return Cache(own, 0, 0)
    size = state_bytes(model.config, gpus=report.tensor_parallel, dtype=state_dtype)
    if size is None:
        report.notes.append("The recurrent states are of an unknown kind, and are not counted.")
    return Cache(own, report.state_layers if size else 0, size or 0)


def _add_figures(
    report: Report,
    model: Model,
    cache: Cache,
    device: gpus.Gpu,
    usable_share: float,
    cache_memory: int | None,
) -> None:
    from thrud.tools.plan.weights import count

    weights, ranks = count(model.config), report.tensor_parallel
    report.weight_bytes = round(weights.stored / ranks)
    spare = int(device.memory * usable_share) - report.weight_bytes - _RESERVE
    report.cache_memory = memory = cache_memory or max(spare, 0)

    def tokens(format: str, context: int) -> int:
        step = device.step_tokens
        return cache.tokens_that_fit(format, memory=memory, context=context, step_tokens=step)

    def step_cost(format: str, requests: int, context: int) -> float:
        of_weights = weights.bytes_read(requests) / ranks / _WEIGHT_RATE
        return of_weights + requests * cache.bytes_read(format, context)

    growing = [layer for layer in cache.layers if not (layer.window or layer.chunk)]
    for format in thrud.formats():
        report.bytes_per_token[format] = sum(layer.token_bytes(format) for layer in growing)
        report.tokens[format] = tokens(format, report.context)
    if any(x.token_bytes(_DEFAULT_FORMAT) >= x.token_bytes("fp8") for x in cache.layers):
        report.notes.append("fp6 pads some of these heads so much that fp8 is smaller for them.")
    steps = [(requests, min(length, report.context)) for requests, length in _STEPS]
    for requests, context in sorted({*steps, (1, report.context)}):
        plain = step_cost("bf16", requests, context)
        speedup = {x: round(plain / step_cost(x, requests, context), 3) for x in thrud.formats()}
        fits = tokens("bf16", context) >= requests * context
        report.decode_estimate.append(Step(requests, context, fits, speedup))


def _add_command(
    report: Report, model: Model, *, stated_context: int | None, stated_ranks: int | None
) -> None:
    """Leaves it empty if Thrud has nothing to run."""
    if all(row.obstacle for row in report.layers):
        return
    if report.cache_memory == 0:
        report.notes.append("The weights leave no room for a cache. Use more GPUs, with --tp.")
        return
    is_file = model.file.name.casefold() == report.model.rpartition("/")[2].casefold()
    report.command = ["thrud", "serve", str(model.file.parent) if is_file else report.model]
    flags = ["--tensor-parallel-size", str(stated_ranks)] if (stated_ranks or 1) > 1 else []
    if not report.served:
        report.command += ["--kv", "fp8"]
        report.notes.append("With an fp8 or 16-bit cache, the other layers go to a stock backend.")
    elif report.tokens[_DEFAULT_FORMAT] < report.context:
        flags += ["--max-model-len", "auto"]
        report.notes.append("The whole context does not fit, so the command has vLLM shorten it.")
    elif stated_context:
        flags += ["--max-model-len", str(report.context)]
    report.command += ["--", *flags] if flags else []
