"""A cache's size, and its file."""

import pytest
import safetensors
import safetensors.torch
import torch
from mutations import assert_survives_damage
from sample_models import FAMILIES, cache_of, passing, random_ids, random_model, transformers
from test_layer_kinds import gemma4

import thrud
from thrud.integrations.transformers import cache_bytes, load_cache, save_cache


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def model():
    return thrud.enable(random_model("llama", num_hidden_layers=1))


@pytest.fixture
def path(model, tmp_path):
    save_cache(model, cache_of(model(random_ids(1, 3))), tmp_path / "prompt.safetensors")
    return tmp_path / "prompt.safetensors"


def check_continues_alike(build, cache, path, device):
    """`build` makes a model afresh, as another process would."""
    ids = random_ids(2, 130, device=device)
    mask = torch.ones_like(ids)
    mask[1, :9] = 0

    def run(model, cache, ends):
        logits = []
        for end in ends:
            new = ids[:, int(cache.get_seq_length()) : end]
            logits.append(model(new, attention_mask=mask[:, :end], **passing(cache)).logits)
        return torch.cat(logits, 1)

    first, second = build(), build()
    cache = cache(first.config)
    run(first, cache, [70, 90, 91])
    save_cache(first, cache, path)
    loaded = load_cache(second, path)
    assert type(loaded) is type(cache)
    ends = [92, 93, 129, 130]
    assert torch.equal(run(second, loaded, ends), run(first, cache, ends))


def dynamic(config):
    return transformers.DynamicCache(config=config)


def static(config):
    return transformers.StaticCache(config, max_cache_len=160)


@pytest.mark.parametrize("cache", [dynamic, static])
@pytest.mark.parametrize("family", [*FAMILIES, "falcon_h1", "gemma3n_text"])
def test_a_saved_cache_continues_bit_for_bit(family, cache, device, tmp_path):
    def build():
        return thrud.enable(random_model(family).to(device, torch.bfloat16))

    check_continues_alike(build, cache, tmp_path / "cache", device)


@pytest.mark.filterwarnings("ignore:thrud.enable")
def test_a_plain_format_beside_stock_layers(tmp_path):
    def build():
        return thrud.enable(gemma4(), "fp8", fallback=True)

    check_continues_alike(build, dynamic, tmp_path / "cache", "cpu")


def test_a_cache_tells_its_size():
    model, ids = random_model("qwen3"), random_ids(3, 32)
    layers, heads, head_dim = 2, 2, 128
    assert cache_bytes(cache_of(model(ids))) == layers * ids.numel() * heads * 2 * head_dim * 4
    assert cache_bytes(cache_of(thrud.enable(model)(ids))) == layers * ids.numel() * heads * 196
    assert cache_bytes(dynamic(model.config)) == 0


def test_another_model_format_or_calibration_is_refused(model, path):
    rope = {"rope_type": "default", "rope_theta": 500.0}
    tuned = random_model("llama", num_hidden_layers=1)
    tuned.model.layers[0].self_attn.v_proj.weight[3, 3] += 0.001
    for other, format, reason in [
        (tuned, "fp6", "another model"),
        (random_model("llama", num_hidden_layers=1, rope_parameters=rope), "fp6", "another model"),
        (random_model("llama", num_hidden_layers=1), "fp8", "holds fp6, but the model uses fp8"),
        (random_model("llama", num_hidden_layers=1, max_position_embeddings=64), "fp6", "calibr"),
    ]:
        with pytest.raises(ValueError, match=f"^{path}: .*{reason}"):
            load_cache(thrud.enable(other, format), path)
    with pytest.raises(ValueError, match="does not use Thrud"):
        load_cache(thrud.disable(model), path)


def test_a_later_version_and_a_changed_byte_are_refused(model, path):
    content = path.read_bytes()
    path.write_bytes(content.replace(b'"version":"2"', b'"version":"3"'))
    with pytest.raises(ValueError, match="has version 3"):
        load_cache(model, path)
    path.write_bytes(content[:-100] + bytes([content[-100] ^ 1]) + content[-99:])
    with pytest.raises(ValueError, match="checksum"):
        load_cache(model, path)


def test_any_damage_gives_one_line(model, path):
    assert_survives_damage(lambda path: load_cache(model, path), path, count=300)


def test_saving_replaces_only_a_prompt_cache(model, path, tmp_path):
    cache = cache_of(model(random_ids(1, 5)))
    save_cache(model, cache, path)
    assert load_cache(model, path).get_seq_length() == 5
    safetensors.torch.save_file({"weight": torch.ones(1)}, weights := tmp_path / "weights")
    with pytest.raises(ValueError, match=r"is not a `thrud\.prompt_cache` file"):
        save_cache(model, cache, weights)
    with pytest.raises(ValueError, match="holds none of Thrud's pages"):
        save_cache(model, dynamic(model.config), path)
