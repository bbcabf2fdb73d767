"""Children that look at registration and at the choice of backend, without running a model."""

import inspect
import sys
import time
from unittest import mock

import engines


def load_plugins():
    """What loading the plugin registers, imports and costs."""
    from vllm.config.cache import is_known_kv_cache_dtype
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    started = time.process_time()
    from thrud.integrations.vllm import register

    register()
    register()
    print(f"registering took {time.process_time() - started:.3f} s")
    names = "THRUD" in AttentionBackendEnum.__members__, is_known_kv_cache_dtype("fp6_e2m3")
    return names, sorted(name for name in sys.modules if name.startswith("thrud."))


def start_unselected(model):
    """Stops at the first attention layer, since no stock backend may be able to run here."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention import selector

    stock = inspect.getattr_static(Attention, "__init__"), selector._cached_get_attn_backend
    with mock.patch.object(Attention, "process_weights_after_loading", autospec=True) as loaded:
        loaded.side_effect = InterruptedError
        try:
            engines.start(model)
        except InterruptedError:
            backend = loaded.call_args.args[0].get_attn_backend().get_name()
    untouched = stock == (Attention.__init__, selector._cached_get_attn_backend)
    return backend, untouched, sorted(name for name in sys.modules if name.startswith("thrud."))


def on_old_vllm(model, argv, **options):
    import vllm

    with mock.patch.object(vllm, "__version__", "0.32.1"), mock.patch.object(sys, "argv", argv):
        return engines.configure(model, **options)


def start_without_kernels(model, **options):
    import thrud

    refusal = thrud.UnsupportedError("this build has no code for sm_75")
    with mock.patch.object(thrud, "check_device", side_effect=refusal):
        engines.start(model, **options)


def build_layers(model, **options):
    """For each kind of layer, its backend's name or the error that stops it."""
    import torch
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention, EncoderOnlyAttention
    from vllm.v1.attention.selector import get_attn_backend

    config = EngineArgs(model, **engines.SMALL_ENGINE | options).create_engine_config()
    from thrud.integrations.vllm import selection

    selection.install()
    torch.set_default_dtype(torch.bfloat16)
    by_name = {"attn_backend": config.attention_config.backend.get_class()}  # As MiMo does.
    kinds = {
        "plain": (Attention, {"head_size": 64}),
        "ALiBi": (Attention, {"head_size": 64, "alibi_slopes": [0.5, 0.25]}),
        "d96": (Attention, {"head_size": 96}),
        "d192/128": (Attention, {"head_size": 192, "head_size_v": 128, **by_name}),
        "head size 72": (Attention, {"head_size": 72}),
        "value head size 72": (Attention, {"head_size": 192, "head_size_v": 72, **by_name}),
        "ALiBi that grows with the square root": (
            Attention,
            {"head_size": 64, "alibi_slopes": [0.5, 0.25], "use_alibi_sqrt": True},
        ),
        "encoder attention": (EncoderOnlyAttention, {"head_size": 64}),
    }
    outcomes = {}
    for number, (kind, (layer, shape)) in enumerate([*kinds.items()] * 2):
        common = {"num_heads": 2, "scale": 1.0, "cache_config": config.cache_config}
        try:
            with set_current_vllm_config(config):
                built = layer(prefix=f"layers.{number}", **common, **shape)
            outcomes[kind] = built.get_attn_backend().get_name()
        except ValueError as error:
            outcomes[kind] = str(error)
    # Their layers need kernels that only a GPU has, so the selector is asked as they would ask it.
    for kind, flag in {"multi-head latent attention": "use_mla", "sparse": "use_sparse"}.items():
        try:
            with set_current_vllm_config(config):
                get_attn_backend(
                    128, torch.bfloat16, config.cache_config.cache_dtype, **{flag: True}
                )
        except Exception as error:
            outcomes[kind] = str(error)
    return outcomes


def configure_each(model, choices):
    """Each choice's backends, or the error that refuses it."""
    outcomes = []
    for options in choices:
        try:
            outcomes.append(engines.configure(model, **options))
        except ValueError as error:
            outcomes.append(str(error))
    return outcomes


def show_a_broken_banner():
    from thrud.integrations.vllm import banner

    banner.log(None, lambda: banner.attention_rows(None, [], [], None, None, []))


def heads_by_rank(cases):
    """For each layer: its KV heads in a calibration file, and the first that each rank takes."""
    from vllm.config import ModelConfig

    from thrud.integrations.vllm import calibration

    def shares(model, index, window, own_heads, ranks):
        config = mock.MagicMock(model_config=ModelConfig(model, skip_tokenizer_init=True))
        layer = mock.Mock(is_draft_layer=False, layer_name=f"model.layers.{index}.attn")
        layer.num_kv_heads, layer.sliding_window = own_heads, window
        for rank in range(ranks):
            group = mock.Mock(rank_in_group=rank, world_size=ranks)
            with mock.patch.object(calibration, "get_tp_group", return_value=group):
                yield from calibration.shares_of(config, [mock.Mock(layer=layer)])

    every = [list(shares(*case)) for case in cases]
    return [(ranks[0].total_heads, [share.heads.start for share in ranks]) for ranks in every]


def refit_under_graphs():
    """Whether the cache, and the calibration to be saved, have the value gain of new weights."""
    import torch
    from vllm.config import CUDAGraphMode

    import thrud
    from thrud.integrations.vllm import calibration

    config = mock.Mock(**{"compilation_config.cudagraph_mode": CUDAGraphMode.FULL})
    view, ones = thrud.PagedCache(1, 16, 1, 64, format="fp6"), torch.ones(1, 64)
    cache = mock.Mock(calibration=thrud.Calibration(ones, ones, 4 * ones))
    cache.view.return_value = view
    calibration.put_in_place(config, [cache])
    return view.has_value_gain, cache.calibration.value_gain is not None


def nixl_handshakes(model, fingerprints):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker

    config = EngineArgs(model, **engines.SMALL_ENGINE | engines.FP6).create_engine_config()
    config.kv_transfer_config = KVTransferConfig(kv_connector="NixlConnector", kv_role="kv_both")
    from thrud.integrations.vllm import connectors

    hashes = []
    for fingerprint in fingerprints:
        connectors.pin_calibration(config, fingerprint)
        hashes.append(base_worker.compute_nixl_compatibility_hash(config, "THRUD"))
    return hashes
