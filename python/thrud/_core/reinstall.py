"""The command that builds this copy of Thrud again, from where pip got it."""

import json
import shlex
import shutil
import sys
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import unquote, urlsplit

_UNKNOWN_SOURCE = "PATH/TO/THRUD/SOURCE"


def reinstall_command(architecture: str | None) -> str:
    """Without an architecture, the build looks for the machine's GPU."""
    setting = f"THRUD_CUDA_ARCHS={architecture} " if architecture else ""
    pip, target = [sys.executable, "-m", "pip"], []
    if find_spec("pip") is None and shutil.which("uv"):  # uv's environments have no pip.
        pip, target = ["uv", "pip"], ["--python", sys.executable]
    flags = "--force-reinstall", "--no-deps", "--no-cache-dir"
    return setting + shlex.join([*pip, "install", *flags, *target, *_source()])


def _source() -> list[str]:
    # Thrud is on no package index, so its name alone would install nothing, or something else.
    try:
        origin = json.loads(metadata.distribution("thrud").read_text("direct_url.json") or "")
        url = origin["url"]
    except (metadata.PackageNotFoundError, ValueError, KeyError):
        return [_UNKNOWN_SOURCE]
    parts = urlsplit(url)
    if vcs := origin.get("vcs_info"):
        return [f"{vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if parts.path.endswith(".whl"):  # Already compiled.
        return [_UNKNOWN_SOURCE]
    place = unquote(parts.path) if parts.scheme == "file" else url
    return ["--editable", place] if origin.get("dir_info", {}).get("editable") else [place]
