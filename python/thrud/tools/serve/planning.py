"""Works out what to run, and refuses what would fail. It writes nothing and needs no network."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from thrud._files.draft_vocab_file import DraftVocabFile
from thrud._files.mjolnir import names
from thrud.integrations.vllm.mjolnir import plugins_without_mjolnir
from thrud.integrations.vllm.settings import BACKEND_NAME, PACKED_DTYPES, STANDARD_DTYPES
from thrud.tools.common import platforms
from thrud.tools.common.vllm.config import DRAFT_VOCAB, Config, for_model, is_config, load, presets
from thrud.tools.common.vllm.options import Flags, lookup

_DEFAULT_DTYPE = "fp6_e2m3"
_OFF = "", "0", "false", "no", "off", "none"


@dataclass(frozen=True)
class Plan:
    command: list[str]
    environment: dict[str, str]  # Added to the process's own.
    unset: list[str]
    options: dict[str, Any]  # The merged YAML. Empty for a bare model.
    options_file: Path | None  # Where the command expects it.
    notes: list[str]
    model: str
    uses_thrud: bool  # Its attention, that is.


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
    if platform is not None:
        platforms.detect(platform)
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

    defaults = _defaults(config.options | given.options)
    chosen = config.options | defaults | given.options
    uses_thrud = _check_attention(config, chosen, given)
    variables = {**environment, **config.environment}
    _check_plugin(config, variables)
    _check_files(config, chosen, given, variables, dry_run)
    if config.unused_scales and chosen.get("kv-cache-dtype") in PACKED_DTYPES:
        instead = (
            "uses THRUD_CALIBRATION" if variables.get("THRUD_CALIBRATION") else "calibrates afresh"
        )
        config.notes.append(
            f"Mjolnir's scales went unused, as Thrud {instead}: {', '.join(config.unused_scales)}"
        )

    command = ["vllm", "serve", *([model] if model else [])]
    options, options_file = {}, None
    if file is None:
        command += [word for name, value in defaults.items() for word in (f"--{name}", value)]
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
    dtypes = {format: name for name, format in reversed(STANDARD_DTYPES.items())}
    dtypes |= {dtype.format: name for name, dtype in PACKED_DTYPES.items()}
    if (dtype := dtypes.get(kv.lower(), kv.lower())) not in dtypes.values():
        raise ValueError(f"--kv is {kv!r}, but must be one of {', '.join(sorted(dtypes))}")
    return ["--kv-cache-dtype", dtype]


def _backend(options: Mapping[str, Any]) -> str | None:
    name = options.get("attention-backend") or lookup(options, "attention-config", "backend")
    return str(name) if name else None


def _defaults(options: Mapping[str, Any]) -> dict[str, str]:
    backend = _backend(options)
    defaults = {} if backend else {"attention-backend": BACKEND_NAME}
    if backend in (None, BACKEND_NAME) and not options.get("kv-cache-dtype"):
        defaults["kv-cache-dtype"] = _DEFAULT_DTYPE
    return defaults


def _place(config: Config, given: Flags, name: str) -> str:
    if name in given.options:
        return f"--{name}"
    return config.places.get(name, name)


def _check_attention(config: Config, options: Mapping[str, Any], given: Flags) -> bool:
    backend, dtype = _backend(options), str(options.get("kv-cache-dtype"))
    if backend == BACKEND_NAME:
        return True
    if dtype in PACKED_DTYPES and str(backend).lower() != "auto":
        place = _place(config, given, "kv-cache-dtype")
        raise ValueError(f"{place}: only Thrud reads {dtype}, but the backend is {backend}")
    if dtype not in PACKED_DTYPES:
        config.notes.append(f"attention runs on the backend {backend}, as asked, not on Thrud")
    return dtype in PACKED_DTYPES


def _check_plugin(config: Config, variables: Mapping[str, str]) -> None:
    if variables.get("THRUD_DISABLE", "").strip().casefold() in ("1", "true", "yes", "on"):
        place = config.places.get("THRUD_DISABLE", "THRUD_DISABLE")
        raise ValueError(f"{place} switches Thrud off: unset it, or run `vllm serve`")
    if (others := plugins_without_mjolnir(variables)) is not None:
        config.environment["VLLM_PLUGINS"] = others
        config.notes.append("Mjolnir is installed too, and VLLM_PLUGINS keeps it from loading")
    elif "thrud" not in (listed := variables.get("VLLM_PLUGINS", "thrud")).split(","):
        config.environment["VLLM_PLUGINS"] = f"{listed},thrud".lstrip(",")


def _check_files(
    config: Config,
    options: Mapping[str, Any],
    given: Flags,
    variables: Mapping[str, str],
    dry_run: bool,
) -> None:
    template = str(options.get("chat-template") or "")
    # vLLM also takes a template's own text, and the name of one that it ships.
    if "/" in template and not set(template) & set("{}\n"):
        _require_file(_place(config, given, "chat-template"), template)
    if calibration := variables.get("THRUD_CALIBRATION", "").strip():
        _require_file(config.places.get("THRUD_CALIBRATION", "THRUD_CALIBRATION"), calibration)

    vocab = variables.get(DRAFT_VOCAB, "").strip()
    drafts = any(name.startswith(("speculative", "spec-")) for name in options if options[name])
    if vocab.casefold() in _OFF or not drafts:
        return
    if config.is_preset and not Path(vocab).expanduser().exists():
        remedy = f"thrud draft-vocab --config {next(iter(presets()))} --out {vocab}"
        missing = f"the preset needs {vocab}: run `{remedy}`, or name a file in {DRAFT_VOCAB}"
        if not dry_run:
            raise ValueError(missing)
        config.notes.append(missing)
        return
    _require_file(config.places.get(DRAFT_VOCAB, DRAFT_VOCAB), vocab)
    DraftVocabFile(Path(vocab).expanduser())


def _require_file(place: str, path: str) -> None:
    if not Path(path).expanduser().is_file():
        raise ValueError(f"{place}: there is no file {path}")


def _options_file(options: Mapping[str, Any], environment: Mapping[str, str]) -> Path:
    """Named by its content, so that starts neither collide nor pile files up."""
    cache = Path(environment.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    digest = hashlib.sha256(to_yaml(options).encode(errors="replace")).hexdigest()[:16]
    return cache / "thrud" / "serve" / f"{digest}.yaml"


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """For printing, since a dry run gets pasted into bug reports."""
    secret = re.compile(r"(^|[_-])(token|key|secret|password)$", re.IGNORECASE)
    return {name: "***" if secret.search(name) else value for name, value in settings.items()}
