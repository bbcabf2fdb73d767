"""Imported once by the process that the children are forked from. It loads no plugin.

A start of a tiny model is mostly fixed costs, so this takes away those that decide nothing.
"""

import gc

import compressed_tensors  # noqa: F401
import vllm.entrypoints.common.cli_args
import vllm.entrypoints.llm
import vllm.model_executor.models.qwen3
import vllm.v1.worker.cpu_worker
from vllm.model_executor.models import registry

# vLLM looks at each new architecture in a fresh interpreter, to keep CUDA from starting.
registry._run_in_subprocess = lambda function: function()

# The CPU platform would spawn each rank, and import vLLM again. `vllm_serve` covers spawning.
vllm.envs.VLLM_WORKER_MULTIPROC_METHOD = "fork"

# vLLM collects garbage nine times a run, and each would walk every imported module.
gc.freeze()
gc.unfreeze = lambda: None
