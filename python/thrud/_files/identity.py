"""What tells one model from another, whichever engine holds it and in whatever float type.

A hash would change with every cast. So each tensor that shapes a layer's keys is folded into a
few sums, its sketch, and two sketches differ by about as much as their tensors do.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
from torch import Tensor

# A prime, so that each sum draws on every row and column.
_SUMS = 61
# Rounding to bf16 moves a sketch by about 0.2%.
_TOLERANCE = 0.01
# Engines and checkpoints put different prefixes before the layer's number, but agree after it.
_KEY_WEIGHT = re.compile(
    r"(?<![^.])(\d+)\.\w+\.(k_proj|k_norm|q_norm|c_attn|qkv_proj|query_key_value)\.\w+$"
)


class Identity(NamedTuple):
    name: str
    layers: int  # Decoder layers of every kind.
    sketches: Mapping[str, Tensor]  # By the weight's name. Empty if the weights are out of reach.


def sketch(weights: Iterable[tuple[str, Tensor]]) -> dict[str, Tensor]:
    """Leaves out quantised tensors, whose numbers mean nothing alone, but not their scales."""
    sketches = {}
    for name, weight in weights:
        plain = weight.is_floating_point() and weight.element_size() > 1 and not weight.is_meta
        if plain and _KEY_WEIGHT.search(name):
            flat = weight.detach().flatten()
            padded = torch.nn.functional.pad(flat, (0, -len(flat) % _SUMS))
            sketches[name] = padded.view(-1, _SUMS).sum(dim=0, dtype=torch.float32).cpu()
    return sketches


def checkpoint_weights(folder: Path) -> Iterator[tuple[str, Tensor]]:
    """The tensors that `sketch` wants, whole: an engine's own may be fused and sharded."""
    for path in sorted(folder.glob("*.safetensors")):
        with safetensors.safe_open(path, framework="pt") as file:
            for name in filter(_KEY_WEIGHT.search, file.keys()):
                if not name.startswith(("weights.", "draft.weights.")):  # A calibration file's.
                    yield name, file.get_tensor(name)


def compare(ours: Mapping[str, Tensor], theirs: Mapping[str, Tensor]) -> dict[str, bool]:
    """Whether each weight that both sides have is the same, by its name from the layer's number."""
    left, right = _by_layer(ours), _by_layer(theirs)
    return {
        name: any(_close(a, b) for a in left[name] for b in right[name])
        for name in sorted(left.keys() & right.keys(), key=lambda n: (int(n.split(".")[0]), n))
    }


def _by_layer(sketches: Mapping[str, Tensor]) -> dict[str, list[Tensor]]:
    """A vision tower or an MTP head may number its layers as the decoder does."""
    groups = defaultdict(list)
    for name, sums in sketches.items():
        if match := _KEY_WEIGHT.search(name):
            groups[match[0]].append(sums)
    return groups


def _close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a.float() - b).norm() <= _TOLERANCE * b.float().norm())
