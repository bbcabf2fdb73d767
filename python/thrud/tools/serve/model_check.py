"""Stops before vLLM spends minutes on a model whose layers cannot use a packed cache."""

from collections.abc import Mapping, Sequence
from typing import Any

from thrud.integrations.common.layers import obstacle
from thrud.integrations.vllm.settings import PACKED_DTYPES
from thrud.tools.common.model_layers import config_at_hand, read_model
from thrud.tools.common.vllm.options import option_name

# With these, the layers that get the packed cache may not be those of the config at hand.
_OVERRIDES = {"hf-overrides", "hf-config-path", "config-format", "kv-cache-dtype-skip-layers"}


def check_layers(model: str, options: Mapping[str, Any], flags: Sequence[str]) -> None:
    """A config that is elsewhere, or that only vLLM can read, is left for the plugin to judge."""
    dtype = PACKED_DTYPES.get(str(options.get("kv-cache-dtype")))
    named = [name for name, value in options.items() if value]
    named += [option_name(word.partition("=")[0]) for word in flags if word.startswith("-")]
    given = {name.partition(".")[0] for name in named}
    if dtype is None or given & _OVERRIDES:
        return
    try:
        file = config_at_hand(model, options.get("revision"))
        layers = read_model(str(file)).attention if file else {}
    except (ValueError, OSError, ImportError):
        return
    for index, layer in layers.items():
        remedy = "use --kv fp8, which sends such layers to a stock backend"
        if reason := obstacle(layer, dtype.format):
            raise ValueError(
                f"{model}: Thrud cannot serve {reason} (layer {index}), and only it reads "
                f"{dtype.name}; {remedy}. `thrud plan` lists the layers"
            )
