"""Checks Thrud's own settings, so that a slip shows before a model has loaded for minutes."""

import difflib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from thrud.integrations.vllm.settings import OFF, ON


class _Values(NamedTuple):
    pattern: str
    described: str
    stops_vllm: bool = True


def _one_of(*named: str, also: tuple[str, ...] = (), stops_vllm: bool = True) -> _Values:
    described = f"{', '.join(named[:-1])} or {named[-1]}"
    return _Values("|".join([*named, *also, ""]), described, stops_vllm)


_SWITCH = _one_of("1", "0", also=(*ON, *OFF), stops_vllm=False)
# None: a path or a name, which is checked where it is used.
VARIABLES: dict[str, _Values | None] = {
    "THRUD_ARCH": None,
    "THRUD_BANNER": _SWITCH,
    "THRUD_CALIBRATION": None,
    "THRUD_CONFIG": None,
    "THRUD_DEPENDENT_LAUNCH": _one_of("1", "0"),
    "THRUD_DISABLE": _SWITCH,
    "THRUD_DRAFT_VOCAB": None,
    "THRUD_DRAFT_VOCAB_SIZE": _Values(r"\d{1,9}k?|none|", "a number of tokens, such as 32K"),
    # vLLM has more backends, for special models, and only it can list them.
    "THRUD_FALLBACK": _one_of(
        "FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "CPU_ATTN", stops_vllm=False
    ),
    "THRUD_FUSED_DRAFT": _SWITCH,
    "THRUD_LIBRARY": None,
    "THRUD_LINEAR": _one_of("1", "always", "0", also=(*ON, *OFF)),
    "THRUD_LINEAR_TABLE": None,
    "THRUD_LM_HEAD": _one_of("int8", "fp8", "0", also=OFF),
    "THRUD_PREFILL": _one_of("auto", "thrud", "dense"),
}
_FOR_BUILDS_AND_TESTS = "THRUD_CUDA_", "THRUD_GOOGLETEST", "THRUD_TEST_"


def check_variables(variables: Mapping[str, str], places: Mapping[str, str]) -> Iterator[str]:
    """Raises for a value that would stop vLLM, and yields a note for one that it would ignore."""
    for name, value in variables.items():
        if not name.upper().startswith("THRUD_") or name.startswith(_FOR_BUILDS_AND_TESTS):
            continue
        where = f"{places[name]}: " if places.get(name, name) != name else ""
        if name not in VARIABLES:
            close = difflib.get_close_matches(name.upper()[:40], VARIABLES, n=1, cutoff=0.8)
            hint = f"; is it {close[0]}?" if close else ""
            yield f"{where}Thrud has no setting {name:.60}{hint}"
        elif (values := VARIABLES[name]) and not re.fullmatch(values.pattern, value.strip(), re.I):
            if values.stops_vllm:
                raise ValueError(f"{where}{name} is {value!r:.60}, but must be {values.described}")
            yield f"{where}{name} is {value!r:.60}, where {values.described} is expected"
