"""Works out what to run, and refuses what would fail. It writes nothing and needs no network."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from thrud._files.mjolnir import names
from thrud._files.reading import user_path
from thrud.integrations.vllm.mjolnir import plugins_without_mjolnir
from thrud.integrations.vllm.settings import BACKEND_NAME, DTYPE_OF_FORMAT
from thrud.tools.common import platforms
from thrud.tools.common.vllm.boards import board_defaults
from thrud.tools.common.vllm.config import Config, for_model, is_config, load
from thrud.tools.common.vllm.options import Flags
from thrud.tools.serve import checks
from thrud.tools.serve.model_check import check_layers

_DEFAULT_DTYPE = "fp6_e2m3"
_LINEAR = "THRUD_LINEAR"


@dataclass(frozen=True)
class Plan:
    command: list[str]
    environment: dict[str, str]  # Added to the process's own.
    unset: list[str]
    options: dict[str, Any]  # The merged YAML. Empty for a bare model.
    options_file: Path | None  # Where the command expects it.
    notes: list[str]
    model: str
    uses_thrud: bool  # Whether Thrud is the attention backend.


def plan(
    target: str,
    flags: Sequence[str] = (),
    *,
    kv: str | None = None,
    platform: str | None = None,
    environment: Mapping[str, str] = os.environ,
    dry_run: bool = False,
) -> Plan:
    """`target` is a model, a config folder, a YAML file or a preset. `flags` are vLLM's."""
    if not target.strip() or target.startswith("-"):
        raise ValueError("give a model, a config folder, a YAML file or a preset first")
    given = Flags([*flags, *_dtype_flags(kv)])
    model, file = (None, target) if is_config(target) else (target, given.take("config"))
    if "config" in given.options:
        raise ValueError(f"{target} is a config already, so drop --config")
    if file is None:
        config = for_model(target, environment)
    else:
        config = load(file, platform=platform, environment=environment)
        if "THRUD_CONFIG" not in environment:
            config.environment.setdefault("THRUD_CONFIG", config.name)
    model = given.take("model") or model
    if not model and not config.options.get("model"):
        raise ValueError(f"{target} names no model: add a `model:` line")

    config.places |= {name: f"--{name}" for name in given.options}
    defaults: dict[str, Any] = _attention_defaults(config.options | given.options)
    defaults |= _add_board_defaults(config, given, platform, environment)
    chosen = config.options | defaults | given.options
    uses_thrud = checks.check_attention(config, chosen)
    # A config of the user's own runs as it is written, and so does one of vLLM's backends.
    if (file is None or config.is_preset) and uses_thrud and _LINEAR not in environment:
        config.environment[_LINEAR] = "1"
    variables = {**environment, **config.environment}
    checks.check_settings(config, chosen, variables, dry_run=dry_run)
    _choose_plugins(config, variables)
    check_layers(model or str(config.options["model"]), chosen, given.words)

    command = ["vllm", "serve", *([model] if model else [])]
    options, options_file = {}, None
    if file is None:
        command += [word for name, value in defaults.items() for word in (f"--{name}", f"{value}")]
    else:
        options = config.options | defaults
        options_file = _options_file(options, environment)
        command += ["--config", str(options_file)]
    return Plan(
        command=command + given.words,
        environment=dict(sorted(config.environment.items())),
        unset=sorted(filter(names.is_variable, environment)),
        options=options,
        options_file=options_file,
        notes=config.notes,
        model=model or str(config.options["model"]),
        uses_thrud=uses_thrud,
    )


def to_yaml(options: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(options), sort_keys=False, allow_unicode=True, width=2**16)


def _dtype_flags(kv: str | None) -> list[str]:
    if kv is None:
        return []
    if (dtype := DTYPE_OF_FORMAT.get(kv.lower(), kv.lower())) not in DTYPE_OF_FORMAT.values():
        raise ValueError(f"--kv is {kv!r}, but must be one of {', '.join(sorted(DTYPE_OF_FORMAT))}")
    return ["--kv-cache-dtype", dtype]


def _attention_defaults(options: Mapping[str, Any]) -> dict[str, str]:
    backend = checks.backend(options)
    defaults = {} if backend else {"attention-backend": BACKEND_NAME}
    if backend in (None, BACKEND_NAME) and not options.get("kv-cache-dtype"):
        defaults["kv-cache-dtype"] = _DEFAULT_DTYPE
    return defaults


def _add_board_defaults(
    config: Config, given: Flags, platform: str | None, environment: Mapping[str, str]
) -> dict[str, Any]:
    """Adds the variables and the notes to `config`, and returns the options."""
    variables = {**environment, **config.environment}
    if (found := platforms.detect(platform, variables)) is None:
        return {}
    board, options = found.platform.name, {}
    names = {*config.options, *given.options, *variables}
    for name, value, reason in board_defaults(board, names, preset=config.is_preset):
        if name.isupper():
            config.environment[name] = str(value)
        else:
            options[name] = value
        config.notes.append(f"on {board}, {name} defaults to {value}: {reason}")
    return options


def _choose_plugins(config: Config, variables: Mapping[str, str]) -> None:
    if (others := plugins_without_mjolnir(variables)) is not None:
        config.environment["VLLM_PLUGINS"] = others
        config.notes.append("Mjolnir is installed too, and VLLM_PLUGINS keeps it from loading")
    elif "thrud" not in (listed := variables.get("VLLM_PLUGINS", "thrud")).split(","):
        config.environment["VLLM_PLUGINS"] = f"{listed},thrud".lstrip(",")


def _options_file(options: Mapping[str, Any], environment: Mapping[str, str]) -> Path:
    """Named by its content, so that starts neither collide nor pile files up."""
    cache = user_path(environment.get("XDG_CACHE_HOME") or "~/.cache")
    digest = hashlib.sha256(to_yaml(options).encode(errors="replace")).hexdigest()[:16]
    return cache / "thrud" / "serve" / f"{digest}.yaml"
