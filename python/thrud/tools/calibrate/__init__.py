"""Makes a calibration file for a model, through transformers or through vLLM."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from thrud._files.calibration_sample import SNIPPETS
from thrud.integrations.vllm import save_calibration
from thrud.integrations.vllm.settings import CALIBRATION_FILE, OWN_TOKENS, PACKED_DTYPES
from thrud.tools.common import texts
from thrud.tools.common.tokens import encode_excerpts
from thrud.tools.common.vllm import engine as vllm_engine
from thrud.tools.common.vllm.setups import Launch

_RUN_TOKENS = 32
_MOST_RUNS = 128
_FEWEST_DISTINCT_TOKENS = 32


def with_transformers(
    name: str,
    out: Path,
    *,
    documents: Sequence[texts.Document] | None = None,
    device: str | None = None,
) -> None:
    """`name` is a hub name or a folder. Without `documents`, the built-in sample is used."""
    from thrud._files import calibration_file
    from thrud.integrations.transformers.calibration import identify
    from thrud.integrations.transformers.model import fit_layers
    from thrud.tools.common.checkpoint import load_config, load_model, load_tokenizer
    from thrud.tools.common.devices import choose_device

    place = choose_device(device)
    load_config(name)
    try:
        tokenizer = load_tokenizer(name)
    except OSError:
        if documents:
            raise
        tokenizer = None  # As in `thrud.enable`, the sample is then random ids.
    own_tokens = _cut(documents, tokenizer) if documents else None
    model = load_model(name, place)
    layers = fit_layers(model, tokenizer, own_tokens)
    calibration_file.write(out, layers, model=identify(model))


def with_vllm(
    launch: Launch, out: Path, *, documents: Sequence[texts.Document] | None = None
) -> None:
    """Covers the set-up's drafter too. One calibration serves every packed format."""
    arguments = vllm_engine.engine_arguments(
        vllm_engine.on_thrud(launch, next(iter(PACKED_DTYPES)))
    )
    from vllm.tokenizers import cached_tokenizer_from_config

    arguments.enforce_eager = True  # Nothing is served, so graphs would only cost time.
    # The set-up may well name the file that is being made.
    arguments.additional_config = arguments.additional_config | {CALIBRATION_FILE: ""}
    if documents:
        tokenizer = cached_tokenizer_from_config(arguments.create_model_config())
        arguments.additional_config[OWN_TOKENS] = _cut(documents, tokenizer)
    with vllm_engine.running(arguments) as llm:
        save_calibration(llm, out)


def describe(path: Path) -> dict[str, Any]:
    """What a calibration file holds."""
    from thrud._files.calibration_file import CalibrationFile

    file = CalibrationFile(path)
    return {"file": str(path), "fingerprint": file.fingerprint, "layers": file.layer_keys}


def _cut(documents: Sequence[texts.Document], tokenizer: Any) -> list[list[int]]:
    """Equal runs from all over the text. Each begins as the model's prompts do."""
    prefix = [i for i in tokenizer.encode("")[:1] if i == tokenizer.bos_token_id]
    token_ids = encode_excerpts(documents, tokenizer)
    if (distinct := len(set(token_ids))) < _FEWEST_DISTINCT_TOKENS:
        raise ValueError(
            f"the text has {distinct} distinct tokens, and a calibration needs "
            f"{_FEWEST_DISTINCT_TOKENS}; give more text, or none for the built-in sample"
        )
    length = _RUN_TOKENS - len(prefix)
    count = max(SNIPPETS, min(_MOST_RUNS, len(token_ids) // length))
    firsts = (index * (len(token_ids) - length) // (count - 1) for index in range(count))
    return [[*prefix, *token_ids[first : first + length]] for first in firsts]
