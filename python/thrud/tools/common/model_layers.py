"""Reads a model's config, and from it the layers. No weights are read, and no code is run."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thrud._files.reading import read_json, reading, user_path
from thrud.integrations.common.layers import AttentionLayer
from thrud.integrations.common.positions import model_positions
from thrud.tools.common.locate import check_model_exists

_CONFIG = "config.json"
_LARGEST_FILE = 16 * 2**20
# transformers builds a list or a module for each of these before it checks anything.
_COUNT = re.compile(r"(^n_layer|^depth|_layers|_experts)$")
_LARGEST_COUNT = 4096


@dataclass(frozen=True)
class Model:
    file: Path
    config: Any  # transformers'.
    kinds: list[str]  # Of each layer of the text decoder, in transformers' words.
    attention: dict[int, AttentionLayer]  # By the layer's index.
    positions: int | None  # The longest context, if the config states one.


def read_model(name: str) -> Model:
    """`name` is a model's folder, its config file, or its name on Hugging Face."""
    file = config_at_hand(name) or _download_config(name)
    with reading(file):
        config = _parse(read_json(file, limit=_LARGEST_FILE))
        from thrud.integrations.common.config_layers import attention_layers, layer_kinds

        kinds, layers = layer_kinds(config), attention_layers(config)
        positions = model_positions(config)
        sizes = [(x.q_heads, x.kv_heads, x.head_dim, x.window or 1) for x in layers.values()]
        if not kinds or min(map(min, [*sizes, [positions or 1]])) < 1:
            raise ValueError("its layers, heads and lengths must each number at least 1")
        return Model(file, config, kinds, layers, positions)


def config_at_hand(name: str, revision: str | None = None) -> Path | None:
    """The config file, if it is on this machine."""
    path = user_path(name)
    if path.is_file() or path.suffix.casefold() == ".json":
        return path
    if path.is_dir():
        return path / _CONFIG
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        return None
    import huggingface_hub as hub

    found = hub.try_to_load_from_cache(name, _CONFIG, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _download_config(name: str) -> Path:
    import huggingface_hub as hub

    check_model_exists(name)
    return Path(hub.hf_hub_download(name, _CONFIG))


def _parse(document: Any) -> Any:
    kind = document.get("model_type") if isinstance(document, dict) else None
    if not isinstance(kind, str):
        raise ValueError("it has no model_type, so it is not a model's config")
    _check_counts(document)
    import transformers
    from transformers.models.auto import modeling_auto

    if kind not in transformers.CONFIG_MAPPING:
        raise ValueError(f"transformers {transformers.__version__} knows no model type {kind!r}")
    kind_class = transformers.CONFIG_MAPPING[kind]
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        config = kind_class.from_dict(kind_class._decode_special_floats(document))
    except Exception as error:  # Its checks raise classes of their own.
        raise ValueError(str(error)) from error
    finally:
        transformers.logging.set_verbosity(verbosity)
    generating = {
        *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    }
    if not generating & {kind, config.get_text_config(decoder=True).model_type}:
        raise ValueError(f"{kind} is not a decoder-only language model")
    return config


def _check_counts(settings: dict[str, Any]) -> None:
    for key, value in settings.items():
        if isinstance(value, dict):
            _check_counts(value)
        elif _COUNT.search(key) and isinstance(value, int) and value > _LARGEST_COUNT:
            raise ValueError(f"{key} is {value}, and the limit is {_LARGEST_COUNT}")
