"""Checks that a model exists, without the seconds that importing torch and transformers takes."""

from pathlib import Path

from thrud._files.reading import first_line

_CONFIG = "config.json"


def check_model_exists(name: str) -> None:
    """Raises OSError unless `name` is a model's folder, or a model in the hub or its cache."""
    path = Path(name)
    if path.is_dir():
        if not (path / _CONFIG).is_file():
            raise OSError(f"the folder {name} has no {_CONFIG}, so it holds no model")
    elif path.exists() or name.startswith(("/", ".", "~")):
        raise OSError(f"{name} is not a folder; give a model's folder or its Hugging Face name")
    else:
        _check_hub(name)


def _check_hub(name: str) -> None:
    import huggingface_hub as hub

    try:
        # One request: a download would retry for half a minute when there is no network.
        if not isinstance(hub.try_to_load_from_cache(name, _CONFIG), str):
            hub.get_hf_file_metadata(hub.hf_hub_url(name, _CONFIG))
    except Exception as error:  # The hub's HTTP client has errors of its own.
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            reason = f"Hugging Face has no model of that name that you may read (HTTP {status})"
        else:
            reason = f"it cannot be fetched from Hugging Face: {first_line(error)}"
        raise OSError(f"unknown model {name!r}: it is not a folder, and {reason}") from error
