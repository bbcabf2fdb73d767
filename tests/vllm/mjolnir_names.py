"""Children for test_thrud_serve.py."""

import os
import pickle

import engines


def parse_commands(commands):
    """What vLLM's own parser makes of each `vllm serve` command."""
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = [parser.parse_args(command[1:]) for command in commands]
    for options in parsed:
        serve.validate(options)
    return [(x.kv_cache_dtype, x.max_model_len, x.speculative_config) for x in parsed]


def configure(model):
    """The backends that Mjolnir's name gives, and the variables that later processes inherit."""
    drafter = {"method": "draft_model", "model": model, "num_speculative_tokens": 2}
    backends = engines.configure(
        model,
        attention_backend="mjolnir",
        speculative_config=drafter | {"attention_backend": "MJOLNIR"},
    )
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    from thrud.integrations.vllm.backend import StepBuilder

    member = pickle.loads(pickle.dumps(AttentionBackendEnum["MJOLNIR"]))
    variables = {k: v for k, v in os.environ.items() if k.startswith(("THRUD", "MJOLNIR", "THOR"))}
    return [*backends, member.name], variables, StepBuilder.supports_draft_decode_metadata_update


def load_plugins():
    from vllm.plugins import load_general_plugins
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    load_general_plugins()
    return AttentionBackendEnum["MJOLNIR"].get_path()


def register():
    """A plugin that claims Mjolnir's names."""
    import torch
    from vllm.config.cache import register_kv_cache_dtype
    from vllm.v1.attention.backends.registry import register_backend
    from vllm.v1.kv_cache_interface import KVQuantMode

    register_backend("MJOLNIR", "other.Backend")
    methods = {"torch_dtype": lambda _: torch.uint8, "quant_mode": lambda _: KVQuantMode.CUSTOM}
    register_kv_cache_dtype("fp6_e2m3")(type("Handler", (), {"name": "fp6_e2m3", **methods}))
