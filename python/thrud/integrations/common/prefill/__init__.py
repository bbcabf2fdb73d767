"""The dense route: long chunks of prompts go to an engine's own 16-bit kernel. docs/prefill.md"""

from thrud.integrations.common.prefill.choice import FEWEST_ROWS, Choice, Mode, choose, parse_mode
from thrud.integrations.common.prefill.kernel import DenseKernel, LayerShape, Sequences
from thrud.integrations.common.prefill.route import Plan, Route
from thrud.integrations.common.prefill.with_torch import torch_kernels

__all__ = [
    "FEWEST_ROWS",
    "Choice",
    "DenseKernel",
    "LayerShape",
    "Mode",
    "Plan",
    "Route",
    "Sequences",
    "choose",
    "parse_mode",
    "torch_kernels",
]
