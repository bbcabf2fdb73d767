"""Reads a config folder, a YAML file or a preset into options and variables."""

import difflib
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from thrud._files.mjolnir import names
from thrud._files.mjolnir.folder import CONFIG_FILE, Folder
from thrud._files.reading import reading, user_path
from thrud._files.settings import read_env, read_yaml
from thrud.tools.common import platforms
from thrud.tools.common.vllm.options import map_text, merged, option_name, tidy

DRAFT_VOCAB = "THRUD_DRAFT_VOCAB"

_PRESETS = Path(__file__).with_name("presets.yaml")
_SUFFIXES = ".yaml", ".yml"
_RETIRED_OPTION = "mamba-cache-mode"  # vLLM 0.33 ignores it, and 0.35 refuses it.


@dataclass
class Config:
    name: str
    options: dict[str, Any] = field(default_factory=dict)  # As `vllm serve --config` takes them.
    environment: dict[str, str] = field(default_factory=dict)  # To add to the process's own.
    notes: list[str] = field(default_factory=list)  # For the user.
    places: dict[str, str] = field(default_factory=dict)  # Where an option or variable was set.
    unused_scales: list[str] = field(default_factory=list)
    is_preset: bool = False

    def place(self, name: str) -> str:
        return self.places.get(name, name)


def presets() -> dict[str, str]:
    """Each preset's description."""
    return {name: preset["about"] for name, preset in _presets().items()}


def is_config(target: str) -> bool:
    """Whether the target is a config, not a model. A model's folder may hold a config.yaml."""
    path = user_path(target)
    if os.path.isdir(path):  # noqa: PTH112 (Path's raises for a name that is too long)
        return not any((path / name).exists() for name in ("config.json", "params.json"))
    return path.suffix.lower() in _SUFFIXES or target.casefold() in _presets()


def load(
    target: str | os.PathLike[str],
    *,
    platform: str | None = None,
    environment: Mapping[str, str] = os.environ,
) -> Config:
    """Variables in `environment` win over those of the folder's `.env`."""
    path = user_path(target)
    if not path.is_dir() and (preset := _presets().get(str(target).casefold())):
        config = _from_preset(str(target).casefold(), preset)
        _adopt_variables(config, environment)
        return config
    if path.is_dir() and not (path / CONFIG_FILE).exists():
        raise ValueError(_not_a_config_folder(path))
    # A linked folder's neighbours are beside its target, and a linked file's beside the link.
    home, name = (path, CONFIG_FILE) if path.is_dir() else (path.parent, path.name)
    folder, whole = Folder(Path(os.path.realpath(home))), name == CONFIG_FILE
    config = Config(folder.path.name if whole else path.stem)
    _add_options(config, folder.path / name, folder)
    if os.path.lexists(folder.env_file) and not folder.env_file.is_dir():
        if whole:
            _add_variables(config, folder)
        else:
            config.notes.append(f"ignored {folder.env_file}, which goes with a {CONFIG_FILE}")
    _adopt_variables(config, environment)
    if whole:
        _add_overlay(config, folder, platform, {**environment, **config.environment})
        _find_draft_vocab(config, folder, environment)
        _note_unread_files(config, folder)
        config.unused_scales = list(
            dict.fromkeys([*config.unused_scales, *map(str, folder.scales())])
        )
    if config.options.pop(_RETIRED_OPTION, None) is not None:
        config.notes.append(f"dropped {_RETIRED_OPTION}, which now follows enable-prefix-caching")
    return config


def check_local_model(model: str) -> None:
    """Whether a name is on a hub is left to vLLM, which knows the user's hub and token."""
    is_path = model.startswith(("/", ".", "~")) or (
        model.count("/") > 1 and ":" not in model and not model.endswith(".gguf")
    )
    if is_path and not os.path.exists(user_path(model)):  # noqa: PTH110
        raise ValueError(f"there is no model or config at {model}")


def for_model(model: str, environment: Mapping[str, str]) -> Config:
    check_local_model(model)
    if "/" not in model and not os.path.exists(model):  # noqa: PTH110
        for name in difflib.get_close_matches(model.casefold(), _presets(), n=1, cutoff=0.7):
            raise ValueError(f"there is no preset {model!r}; is it {name}? See --list-presets")
    config = Config(model)
    _adopt_variables(config, environment)
    return config


def _presets() -> dict[str, Any]:
    return dict(read_yaml(_PRESETS).values["presets"])


def _from_preset(name: str, preset: Mapping[str, Any]) -> Config:
    options = map_text(preset["options"], str)  # A copy, without YAML's aliases.
    note = f"the preset {name} has not been run with these weights"
    return Config(name, options, dict(preset.get("environment", {})), [note], is_preset=True)


def _not_a_config_folder(path: Path) -> str:
    inside = sorted(file.parent.name for file in path.glob(f"*/{CONFIG_FILE}"))
    hint = f"; these folders in it do: {', '.join(inside)}" if inside else ""
    return f"{path} has no {CONFIG_FILE}, nor a model's config.json{hint}"


def _add_options(config: Config, file: Path, folder: Folder) -> None:
    values, places, notes = read_yaml(file)
    config.notes += notes
    for key, value in values.items():
        name = option_name(key)
        config.places[name] = places[key]
        with reading(places[key]):
            if name == "config":
                raise ValueError("vLLM reads no config that another one names")
            option = {name: map_text(tidy(name, value), folder.local)}
        earlier = {name: config.options[name]} if name in config.options else {}
        config.options |= merged(earlier, option)
        if value is None:  # vLLM would take it for the text "None".
            del config.options[name]
            if not earlier:
                config.notes.append(f"{places[key]}: {name} has no value, so it is left unset")


def _add_variables(config: Config, folder: Folder) -> None:
    variables, places, notes = read_env(folder.env_file)
    config.environment = {name: folder.expand(value) for name, value in variables.items()}
    config.places |= places
    config.notes += notes


def _note_unread_files(config: Config, folder: Folder) -> None:
    """A misspelt overlay or `.env` would otherwise do nothing, and say nothing."""
    overlays = {folder.overlay(platform.name) for platform in platforms.known()}
    read = {folder.path / CONFIG_FILE, *overlays}
    read |= {folder.env_file} if folder.env_file.is_file() else set()
    named = repr([config.options, config.environment])
    unread = [
        str(path.relative_to(folder.path))
        for path in folder.entries()
        if path not in read and f"/{path.name}" not in named
    ]
    if unread:
        config.notes.append(
            f"ignored {', '.join(unread)} in {folder.path}: only {CONFIG_FILE}, .env and overlays "
            "such as platforms/thor.yaml are read"
        )


def _add_overlay(
    config: Config, folder: Folder, flag: str | None, environment: Mapping[str, str]
) -> None:
    if not folder.has_overlays():
        return
    found = platforms.detect(flag, environment)
    if found is None:
        config.notes.append("no overlay applies, as no GPU was found; --platform names one")
    elif (file := folder.overlay(found.platform.name)).exists():
        _add_options(config, file, folder)
        config.notes.append(f"applied the overlay {file} (platform from {found.source})")
    else:
        config.notes.append(f"the folder has no overlay for {found.platform.name}")


def _adopt_variables(config: Config, inherited: Mapping[str, str]) -> None:
    own = config.environment
    if overridden := [name for name in own if inherited.get(name, own[name]) != own[name]]:
        config.notes.append(f"the environment overrides the config's {', '.join(overridden)}")
    for name in own.keys() & inherited.keys():
        del own[name]
        config.places.pop(name, None)
    both = {**own, **inherited}
    # Fitting afresh is more accurate than anything that Mjolnir's scales can give.
    config.unused_scales = [path for name in names.SCALES_VARIABLES if (path := both.pop(name, ""))]
    translation = names.translate(both)
    config.environment = {k: v for k, v in own.items() if not names.is_variable(k)}
    config.environment |= translation.values
    for name, origin in translation.origins.items():
        config.places[name] = config.places.get(origin, origin)
    if translation.note:
        config.notes.append(translation.note)


def _find_draft_vocab(config: Config, folder: Folder, inherited: Mapping[str, str]) -> None:
    """The file has had two homes. A size alone asks for it too."""
    found, named = folder.draft_vocab(), config.environment.get(DRAFT_VOCAB)
    if found is None or DRAFT_VOCAB in inherited:
        return
    if named is None:
        wanted = {**config.environment, **inherited}.get(f"{DRAFT_VOCAB}_SIZE", "") not in ("", "0")
    else:
        wanted = Path(named) in folder.draft_vocab_places
    if wanted and not (named and Path(named).is_file()):
        config.environment[DRAFT_VOCAB] = str(found)
    elif named is None:
        config.notes.append(f"{found} is not used, as {DRAFT_VOCAB} does not name it")
