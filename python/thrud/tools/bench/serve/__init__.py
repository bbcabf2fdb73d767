"""Compares vLLM set-ups end to end: models, configuration files and running servers."""

from thrud.tools.bench.serve.compare import Result, compare

__all__ = ["Result", "compare"]
