"""A model's real length: how many positions it can use, once RoPE's scaling is counted."""

from collections.abc import Mapping
from typing import Any

from thrud._files.reading import reading

_LENGTH_KEYS = "max_position_embeddings", "n_positions", "max_seq_len", "seq_length"


def model_positions(config: Any) -> int | None:
    """Takes a transformers config, or a parsed `config.json`. None if it states no length.

    Model cards switch scaling on by adding a factor, and some also raise the stated length while
    others leave it. So the result is the larger of that length and the factor times the original.
    """
    settings = config if isinstance(config, Mapping) else config.to_dict()
    with reading(settings.get("_name_or_path") or "the model's config"):
        return _positions(settings.get("text_config") or settings)


def _positions(settings: Mapping[str, Any]) -> int | None:
    stated = next((settings[key] for key in _LENGTH_KEYS if settings.get(key)), None)
    if stated is None or stated < 0:  # Some models say -1 for no limit.
        return None
    if "gemma3" in settings.get("model_type", ""):  # It states the scaled length, and no original.
        return int(stated)
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    by_layer_type = [each for each in rope.values() if isinstance(each, Mapping)]
    original = settings.get("original_max_position_embeddings") or stated
    return int(max(stated, *(_reach(each, original) for each in by_layer_type or [rope])))


def _reach(rope: Mapping[str, Any], original: int) -> float:
    # Llama 3's factor shapes its frequencies, and promises no length.
    if rope.get("rope_type", rope.get("type")) in (None, "default", "llama3"):
        return 0
    trained = rope.get("original_max_position_embeddings") or original
    return float(trained) * float(rope.get("factor") or 1)
