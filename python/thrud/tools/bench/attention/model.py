"""The shapes to time for a model, from its config alone."""

from collections.abc import Sequence

from thrud.integrations.common.layers import obstacle
from thrud.tools.bench.attention.cases import Heads
from thrud.tools.common.model_layers import read_model


def model_layers(
    name: str, formats: Sequence[str], gpus: int = 1
) -> tuple[list[tuple[Heads, int | None]], list[str]]:
    """One GPU's heads and window for each kind of served layer, and what stops any others."""
    served, obstacles = [], []
    for whole in dict.fromkeys(read_model(name).attention.values()):
        layer = whole.on_one_of(gpus)
        if reasons := [reason for format in formats if (reason := obstacle(layer, format))]:
            obstacles.append(reasons[0])
        else:
            v_head_dim = None if layer.value_dim == layer.head_dim else layer.value_dim
            heads = Heads(layer.q_heads, layer.kv_heads, layer.head_dim, v_head_dim)
            # Chunked attention reads at most what a window of the same size does.
            served.append((heads, layer.window or layer.chunk))
    if not served:
        cause = f"Thrud cannot serve {obstacles[0]}" if obstacles else "it has no attention"
        raise ValueError(f"{name} has no layer to time: {cause}")
    return served, list(dict.fromkeys(obstacles))
