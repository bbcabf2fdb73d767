"""Keeps packed pages from reaching an instance that has another calibration."""

import hashlib
from collections.abc import Iterator
from typing import Any

from vllm.config import VllmConfig
from vllm.logger import init_logger

logger = init_logger("vllm.thrud")


def sharing_connectors(config: VllmConfig) -> list[str]:
    """The configured KV connectors through which pages can leave or outlive this instance."""
    transfer = config.kv_transfer_config
    if transfer is None or transfer.kv_connector is None:
        return []
    return list(_sharing(transfer.kv_connector, transfer.kv_connector_extra_config))


def _sharing(name: str, extra: dict[str, Any]) -> Iterator[str]:
    if name == "MultiConnector":
        for child in extra.get("connectors", []):
            yield from _sharing(child["kv_connector"], child.get("kv_connector_extra_config", {}))
    elif name == "OffloadingConnector":
        if extra.get("spec_name", "CPUOffloadingSpec") != "CPUOffloadingSpec":
            yield f"{name} ({extra['spec_name']})"
    elif name != "SimpleCPUOffloadConnector":
        yield name


def pin_calibration(config: VllmConfig, fingerprint: str) -> None:
    """Makes NIXL peers compare calibrations. Other connectors have no handshake to extend."""
    for name in sharing_connectors(config):
        if name.startswith("Nixl"):
            _extend_nixl_handshake(fingerprint)
        else:
            logger.warning_once(
                "%s cannot tell whether its peers and stored pages use Thrud calibration %s. "
                "Give every instance the same file, and empty the store when the file changes.",
                name,
                fingerprint,
            )


def _extend_nixl_handshake(fingerprint: str) -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.nixl import base_worker, metadata

    def compatibility_hash(*args: Any, **kwargs: Any) -> str:
        stock = metadata.compute_nixl_compatibility_hash(*args, **kwargs)
        return hashlib.sha256(f"{stock} {fingerprint}".encode()).hexdigest()

    base_worker.compute_nixl_compatibility_hash = compatibility_hash
