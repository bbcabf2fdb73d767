"""A small checkpoint as each quantiser would save it, beside its exact values in float32."""

import json
import shutil

import tiny_models
import torch
import transformers
from safetensors.torch import load_file, save_file

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# One scale serves every tensor, since vLLM would round fused layers again to share theirs.
LARGEST_WEIGHT, LARGEST_INPUT = 0.5, 48.0


def by_tensor(weight):
    scale = torch.tensor(LARGEST_WEIGHT / 448)
    codes = (weight / scale).to(E4M3)
    input_scale = torch.tensor(LARGEST_INPUT / 448)
    return {
        "weight": codes,
        "weight_scale": scale,
        "input_scale": input_scale,
    }, codes.float() * scale


def by_row(weight, dtype=E4M3):
    scale = weight.abs().amax(1, keepdim=True) / (448 if dtype == E4M3 else 127)
    scale = scale.bfloat16().float()
    codes = (weight / scale if dtype == E4M3 else (weight / scale).round().clamp(-127, 127)).to(
        dtype
    )
    return {"weight": codes, "weight_scale": scale}, codes.float() * scale


def by_block(weight):
    blocks = weight.unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scale = blocks.abs().amax((1, 3), keepdim=True) / 448
    codes = (blocks / scale).to(E4M3)
    tensors = {"weight": codes.view_as(weight), "weight_scale_inv": scale[:, 0, :, 0].contiguous()}
    return tensors, (codes.float() * scale).view_as(weight)


def nvfp4(weight):
    scale, blocks = torch.tensor(LARGEST_WEIGHT / 448 / 6), weight.unflatten(1, (-1, 16))
    block_scales = (blocks.abs().amax(2) / 6 / scale).to(E4M3)
    steps = block_scales.float()[..., None] * scale
    codes = ((blocks / steps)[..., None] - E2M1).abs().argmin(-1)
    packed = (codes[..., 0::2] + 16 * codes[..., 1::2]).flatten(1).byte()
    tensors = {"weight": packed, "weight_scale": block_scales, "weight_scale_2": scale}
    tensors["input_scale"] = torch.tensor(LARGEST_INPUT / 448 / 6)
    return tensors, (E2M1[codes] * steps).flatten(1)


def nvfp4_with_divisors(weight):
    tensors, values = nvfp4(weight)
    divisors = {"weight_global_scale": "weight_scale_2", "input_global_scale": "input_scale"}
    tensors |= {new: 1 / tensors.pop(old).view(1) for new, old in divisors.items()}
    tensors["weight_packed"] = tensors.pop("weight")
    return tensors, values


def compressed_tensors(format, weights, inputs):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": weights | inputs}
    config = {"quant_method": "compressed-tensors", "format": format, "ignore": ["lm_head"]}
    return config | {"config_groups": {"all": group}}


def eight_bits(kind):
    weights = {"type": kind, "num_bits": 8, "strategy": "channel", "symmetric": True}
    return compressed_tensors(f"{kind}-quantized", weights, {"strategy": "token", "dynamic": True})


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


FOUR_BITS = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
OWN_FP8 = {"quant_method": "fp8", "activation_scheme": "static"}
# Each has its quantiser, its quantization_config, and Thrud's name for the format.
CHECKPOINTS = {
    "own fp8": (by_tensor, OWN_FP8, "fp8"),
    "own fp8 blocks": (
        by_block,
        OWN_FP8 | {"activation_scheme": "dynamic", "weight_block_size": [128, 128]},
        "fp8_blocks",
    ),
    "compressed-tensors fp8": (by_row, eight_bits("float"), "fp8"),
    "compressed-tensors int8": (lambda x: by_row(x, torch.int8), eight_bits("int"), "int8"),
    "compressed-tensors NVFP4": (
        nvfp4_with_divisors,
        compressed_tensors("nvfp4-pack-quantized", FOUR_BITS, {"dynamic": "local"}),
        "nvfp4",
    ),
    "ModelOpt fp8": (by_tensor, modelopt("FP8"), "fp8"),
    "ModelOpt NVFP4": (nvfp4, modelopt("NVFP4") | {"group_size": 16}, "nvfp4"),
}


def save(folder, name, **sizes):
    """Returns the quantised checkpoint's folder, and that of its exact values."""
    quantize, quantization, _ = CHECKPOINTS[name]
    config = transformers.Qwen3Config(**tiny_models.SHAPE | {"hidden_size": 256} | sizes)
    exact = folder / "exact"
    tiny_models.save(exact, config)
    quantized = shutil.copytree(exact, folder / "quantized")
    weights = load_file(exact / "model.safetensors")
    stored = dict(weights)
    for key in [key for key in weights if key.endswith("proj.weight")]:
        tensors, weights[key] = quantize(stored.pop(key).float())
        stored |= {key.replace("weight", part): tensor for part, tensor in tensors.items()}
    save_file(weights, exact / "model.safetensors", {"format": "pt"})
    save_file(stored, quantized / "model.safetensors", {"format": "pt"})
    document = json.loads((exact / "config.json").read_text())
    (quantized / "config.json").write_text(
        json.dumps(document | {"quantization_config": quantization})
    )
    return str(quantized), str(exact)
