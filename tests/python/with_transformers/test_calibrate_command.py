"""`thrud calibrate`, and calibration files in `thrud.enable`."""

import json
import os
import re
import shutil
import struct

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from sample_models import DATA, cache_of, error, random_ids
from saved_models import command, load, save

import thrud
from thrud._files import identity
from thrud._files.calibration_file import open_file

pytestmark = pytest.mark.filterwarnings("error:.*(made for|could not be checked)")


def add_outliers(model):
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight[3::32] *= 50
        layer.self_attn.q_proj.weight[3::32] /= 50


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("model"), edit=add_outliers)


def calibrate(folder, out, *options):
    assert command("calibrate", folder, "--out", out, "--device", "cpu", *options)[0] == 0
    return out


@pytest.fixture(scope="module")
def file(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("file") / "own.safetensors"
    return calibrate(folder, out, "--text", DATA / "code.txt")


@torch.no_grad()
def run(model):
    return model(random_ids(1, 48, device=model.device))


def in_use(model, layer=1):
    return cache_of(run(model)).layers[layer].pages.calibration


def test_json_describes_the_file(folder, tmp_path):
    status, printed, *_ = command("calibrate", folder, "--out", tmp_path / "new", "--json")
    report = json.loads(printed)
    assert (status, report["layers"]) == (0, ["layers.0", "layers.1"])
    assert report["fingerprint"] == open_file(report["file"]).fingerprint


def test_without_text_it_saves_what_enable_fits(folder, tmp_path, monkeypatch):
    fitted = in_use(thrud.enable(load(folder)))
    monkeypatch.setenv("THRUD_CALIBRATION", str(tmp_path / "new"))  # Not there yet.
    saved = load_file(calibrate(folder, tmp_path / "new"))
    assert torch.equal(saved["layers.1.gain"], fitted.gain)
    assert torch.equal(saved["layers.1.offset"], fitted.offset)


@pytest.mark.parametrize("family", ["llama", "mimo_v2_flash"])
def test_a_file_carries_the_value_gain(family, tmp_path):
    def add_value_outliers(model):
        model.model.layers[1].self_attn.v_proj.weight[3::64] *= 50

    folder = save(tmp_path / "model", family, edit=add_value_outliers)
    fitted, file = thrud.enable(load(folder)), calibrate(folder, tmp_path / "new")
    gain = load_file(file)["layers.1.value_gain"]
    assert gain[:, 3::64].min() >= 16 * gain.median()
    assert torch.equal(in_use(fitted).value_gain, gain)
    assert torch.equal(run(thrud.enable(load(folder), calibration=file)).logits, run(fitted).logits)


def test_own_text_gives_another_calibration_as_good(folder, file):
    exact = run(load(folder)).logits
    own, built_in = thrud.enable(load(folder), calibration=file), thrud.enable(load(folder))
    assert not torch.equal(in_use(own).offset, in_use(built_in).offset)
    assert error(run(own).logits, exact) < 1.5 * error(run(built_in).logits, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_it_loads_by_argument_or_variable_in_any_type(folder, file, monkeypatch, dtype, device):
    gain = load_file(file)["layers.1.gain"]
    model = load(folder, dtype=dtype).to(device)
    assert torch.equal(in_use(thrud.enable(model, calibration=str(file))).gain, gain)
    monkeypatch.setenv("THRUD_CALIBRATION", str(file))
    assert torch.equal(in_use(thrud.enable(model)).gain, gain)
    assert in_use(thrud.enable(model, "fp8")) is None
    with pytest.raises(ValueError, match="fp8 takes no calibration"):
        thrud.enable(model, "fp8", calibration=file)


def test_its_arrays_are_plain_floats_for_c(folder, file):
    data = file.read_bytes()
    (size,) = struct.unpack_from("<Q", data)
    header = json.loads(data[8 : 8 + size])
    metadata = {"format": "thrud.calibration", "version": "2", "model": str(folder), "layers": "2"}
    assert header["__metadata__"] == metadata
    gain = struct.unpack_from("<128f", data, 8 + size + header["layers.1.gain"]["data_offsets"][0])
    assert in_use(thrud.enable(load(folder), calibration=file)).gain.flatten().tolist() == [*gain]


def test_the_checkpoint_and_the_loaded_model_are_the_same_weights(folder):
    on_disk = identity.sketch(identity.checkpoint_weights(folder))
    same = identity.compare(on_disk, identity.sketch(load(folder).model.named_parameters()))
    assert same == {"0.self_attn.k_proj.weight": True, "1.self_attn.k_proj.weight": True}


def test_a_hybrid_keeps_its_layers_numbers(tmp_path):
    saved = load_file(calibrate(save(tmp_path / "model", "qwen3_5_text"), tmp_path / "c"))
    assert [name for name in saved if name.endswith("gain")] == ["layers.1.gain"]


def test_another_name_alone_only_warns(folder, file, tmp_path):
    with pytest.warns(UserWarning, match=f"was made for {re.escape(str(folder))}, not"):
        model = thrud.enable(load(shutil.copytree(folder, tmp_path / "copy")), calibration=file)
    assert torch.equal(in_use(model).gain, load_file(file)["layers.1.gain"])


def assert_refused(model, file, reason):
    before = run(model).logits
    with pytest.raises(ValueError, match=f'^{re.escape(str(file))}: .*{reason}.*"thrud calibrate"'):
        thrud.enable(model, calibration=file)
    assert torch.equal(run(model).logits, before)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"seed": 1}, "other weights: self_attn.k_proj.weight differs in the model's layer 0"),
        ({"num_key_value_heads": 4}, r"layers.0.offset has shape \[2, 64\].* 4 KV heads of 64"),
        ({"head_dim": 128}, "layers.0.offset has shape .* 2 KV heads of 128"),
        ({"num_hidden_layers": 3}, "layers.2.offset is missing"),
        ({"num_hidden_layers": 1}, "made for 2 layers, but the model has 1"),
    ],
)
def test_another_model_is_refused(file, tmp_path, settings, reason):
    assert_refused(load(save(tmp_path, edit=add_outliers, **settings)), file, reason)


def test_weights_changed_in_memory_are_refused(folder, file):
    model = load(folder)
    model.model.layers[1].self_attn.k_proj.weight.data[3] /= 2
    assert_refused(model, file, "other weights.* layer 1")


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 0.0, -1.0])
def test_a_bad_gain_is_refused(folder, file, tmp_path, value):
    tensors = load_file(file)
    tensors["layers.1.gain"][1, 5] = value
    with safe_open(file, "pt") as opened:
        save_file(tensors, tmp_path / "bad", opened.metadata())
    assert_refused(load(folder), tmp_path / "bad", "layers.1: .*(NaN|positive)")


def test_an_interrupted_run_leaves_the_old_file(folder, file, tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    out = shutil.copy(file, tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        assert command("calibrate", folder, "--out", out)[0] != 0
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [file.read_bytes()]
    calibrate(folder, out)
    assert [path.read_bytes() != file.read_bytes() for path in tmp_path.iterdir()] == [True]


def test_bad_options_are_named(folder, tmp_path):
    out, dull = tmp_path / "out", tmp_path / "dull.txt"
    dull.write_text("hello " * 1000)
    for arguments, reason in [
        ([folder, "--out", out, "--text", dull], "5 distinct tokens"),
        ([folder, "--out", folder / "model.safetensors"], "is not a `thrud.calibration` file"),
        ([folder, "--out", tmp_path], "not a regular file"),
        ([folder, "--out", out, "--config", dull], "either a model or --config"),
        (["--out", out, "--config", dull], "dull.txt:1: expected options"),
    ]:
        assert reason in command("calibrate", *arguments)[0]
    assert not out.exists()


def test_mjolnirs_scales_tame_outliers(folder, tmp_path):
    stock = run(load(folder))
    errors = {}
    for version, axes in ((1, (0, 2, 3)), (2, (0, 2))):
        amax = {
            f"model.layers.{index}.self_attn.attn": {"k": layer.keys.abs().amax(axes).tolist()}
            for index, layer in enumerate(cache_of(stock).layers)
        }
        scales = {"format": f"mjolnir.kv_scales/{version}", "model": str(folder), "amax": amax}
        (tmp_path / "e2m3.json").write_text(json.dumps(scales))
        with pytest.warns(UserWarning, match="Calibrating afresh is more accurate"):
            model = thrud.enable(load(folder), calibration=tmp_path / "e2m3.json")
        errors[version] = error(run(model).logits, stock.logits)
    assert errors[2] < 0.1
    assert errors[2] < errors[1] / 3
