"""Imported once by the process that the children are forked from. It loads no plugin."""

import vllm.entrypoints.llm
import vllm.v1.worker.cpu_worker  # noqa: F401
