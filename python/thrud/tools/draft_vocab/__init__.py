"""Ranks a model's tokens by how often its own replies use them, for `THRUD_DRAFT_VOCAB`."""

from thrud.tools.draft_vocab.build import Report, build
from thrud.tools.draft_vocab.replies import Sampling

__all__ = ["Report", "Sampling", "build"]
