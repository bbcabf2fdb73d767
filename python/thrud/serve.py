"""`thrud serve`: from a model, a config or a preset to a `vllm serve` command.

    from thrud import serve

    plan = serve.plan("configs/Qwen/Qwen3.8-27B/NVFP4_MJOLNIR_E2M3", ["--port", "8001"])
    plan.command, plan.environment, plan.options

Nothing here imports torch or vLLM.
"""

from thrud.tools.common.vllm.config import Config, load, presets
from thrud.tools.serve.launch import start
from thrud.tools.serve.planning import Plan, plan

__all__ = ["Config", "Plan", "load", "plan", "presets", "start"]
