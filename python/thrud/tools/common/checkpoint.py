"""Loads the parts of a model, from the hub or a folder, with errors that name the part."""

from typing import Any

import torch
import transformers

from thrud._files.reading import first_line

_SAFE: dict[str, Any] = {"trust_remote_code": False}


def load_config(name: str) -> Any:
    try:
        config = transformers.AutoConfig.from_pretrained(name, **_SAFE)
    except Exception as error:  # Each config class rejects a wrong value in its own way.
        raise OSError(f"cannot load the model {name!r}: {first_line(error)}") from error
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ValueError(f"{name} ({config.model_type}) is not a decoder-only language model")
    return config


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **_SAFE)
    except Exception as error:  # Each tokenizer class reports missing files in its own way.
        raise OSError(f"cannot load the tokenizer of {name}: {first_line(error)}") from error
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
    except Exception as error:  # Sizes that make no model fail anywhere in its constructor.
        raise OSError(f"cannot load the weights of {name}: {first_line(error)}") from error
    try:
        return model.to(device)
    except torch.OutOfMemoryError as error:
        raise MemoryError(f"{name} does not fit on {device}; try --device cpu") from error
