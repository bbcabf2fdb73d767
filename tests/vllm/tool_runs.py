"""Thrud's commands, and its loading of calibration files, for a child process: see `in_vllm`."""

import sys
from unittest import mock

import engines


def command(*arguments):
    """Returns the error, or 0."""
    from thrud.cli import main

    sys.argv = ["thrud", *map(str, arguments)]
    try:
        main()
    except SystemExit as stop:
        return stop.code


def load_on_rank(model, file, *, rank, ranks):
    """The gains that a rank's layer 1 takes from a file, without starting an engine."""
    from vllm import EngineArgs

    from thrud._files.calibration_file import open_file

    config = EngineArgs(model, **engines.SMALL_ENGINE | engines.FP6).create_engine_config()
    from thrud.integrations.vllm import calibration

    name = "model.layers.1.self_attn.attn"
    layer = mock.Mock(is_draft_layer=False, layer_name=name, num_kv_heads=1, head_size=128)
    cache, group = mock.Mock(layer=layer), mock.Mock(rank_in_group=rank, world_size=ranks)
    with mock.patch.object(calibration, "get_tp_group", return_value=group):
        calibration.load(config, [cache], open_file(file))
    return cache.calibration.gain.tolist()
