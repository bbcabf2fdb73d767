"""Answers to Mjolnir's names under plain vLLM, and keeps the two plugins apart."""

import functools
import logging
import os
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from thrud._files.mjolnir import names

GENERAL_PLUGINS = "vllm.general_plugins"

# vLLM loads these only if VLLM_PLUGINS names them, so naming them would switch them on.
_OPT_IN_GROUP, _OPT_IN_PLUGIN = "vllm.endpoint_plugins", "lora_hf_hub_resolver"


@functools.cache
def adopt_variables() -> None:
    """Replaces Mjolnir's variables with Thrud's, so that vLLM's other processes see only those."""
    translation = names.translate(os.environ)
    for name in list(filter(names.is_variable, os.environ)):
        del os.environ[name]
    os.environ.update(translation.values)
    if translation.note:
        logging.getLogger("vllm.thrud").warning("Thrud %s.", translation.note)


def alias_backend(member: Any) -> None:
    """An enum alias: the name then gives Thrud's own member, wherever vLLM looks it up."""
    type(member)._member_map_[names.BACKEND_NAME] = member


@functools.cache
def refuse_to_mix() -> None:
    """Both would register fp6_e2m3, with different bytes, and both would replace the lm_head."""
    if (others := plugins_without_mjolnir(os.environ)) is not None:
        raise SystemExit(
            "Thrud and Mjolnir are both installed, and cannot share a vLLM. Start it with "
            f"`thrud serve`, or set VLLM_PLUGINS={others} or run `pip uninstall mjolnir-kernel`. "
            "To use Mjolnir instead, set THRUD_DISABLE=1."
        )


def plugins_without_mjolnir(environment: Mapping[str, str]) -> str | None:
    """A VLLM_PLUGINS that loads all else as before. None if Mjolnir would not load anyway."""
    general = metadata.entry_points(group=GENERAL_PLUGINS)
    theirs = {entry.name for entry in general if _is_mjolnirs(entry)}
    if not theirs:
        return None
    if "VLLM_PLUGINS" in environment:
        loaded = environment["VLLM_PLUGINS"].split(",")
    else:
        installed = metadata.entry_points()
        groups = (g for g in installed.groups if g.startswith("vllm.") and g != _OPT_IN_GROUP)
        found = {entry.name for group in groups for entry in installed.select(group=group)}
        loaded = sorted(found - {_OPT_IN_PLUGIN})
    if theirs.isdisjoint(loaded):
        return None
    return ",".join(dict.fromkeys(name for name in [*loaded, "thrud"] if name not in theirs))


def _is_mjolnirs(entry: metadata.EntryPoint) -> bool:
    return "mjolnir" in f"{entry.name} {entry.module.partition('.')[0]}".casefold()
