"""Finds a model by hub name or folder. The small files come first, so that mistakes fail early."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError

_SAFE: dict[str, Any] = {"trust_remote_code": False}


def load_config(name: str) -> Any:
    if Path(name).is_dir():
        if not (Path(name) / "config.json").is_file():
            raise OSError(f"the folder {name} has no config.json, so it holds no model")
    elif Path(name).exists() or name.startswith(("/", ".", "~")):
        raise OSError(f"{name} is not a folder; give a model's folder or its Hugging Face name")
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_SAFE)
    except (OSError, ValueError) as error:
        raise OSError(f"cannot load the model {name!r}: {_first_line(error)}") from error
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} ({config.model_type}) is not a decoder-only language model")
    return config


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_SAFE)
    except Exception as error:  # Each tokenizer class reports missing files in its own way.
        raise OSError(f"cannot load the tokenizer of {name}: {_first_line(error)}") from error
    # With no files to read, transformers may build a tokenizer that has only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise OSError(f"{name} has no tokenizer files")
    return tokenizer


def load_model(name: str, device: torch.device) -> Any:
    # Many CPUs have no 16-bit arithmetic, and are several times slower when they emulate it.
    dtype = torch.float32 if device.type == "cpu" else "auto"
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, use_safetensors=True, **_SAFE
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise OSError(f"cannot load the weights of {name}: {_first_line(error)}") from error
    return model.to(device)


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
