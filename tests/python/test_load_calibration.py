"""The public reader of calibration files."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mutations import assert_survives_damage

import thrud
from thrud._files import calibration_file
from thrud._files.identity import Identity

RELEASED = Path(__file__).parents[1] / "released/stored/calibration.safetensors"


def test_each_layer_and_the_drafters_come_back_in_order(tmp_path):
    keys = "layers.11", "layers.3", "draft.layers.0"
    saved = {key: thrud.Calibration(torch.randn(2, 64), torch.rand(2, 64) + 1) for key in keys}
    saved["layers.3"] = thrud.Calibration(*torch.rand(2, 4, 192) + 1, torch.rand(4, 128) + 1)
    calibration_file.write(tmp_path / "file", saved, model=Identity("m", 12, {}))
    layers = thrud.load_calibration(str(tmp_path / "file"))
    assert list(layers) == [3, 11]
    (drafters,) = thrud.load_calibration(tmp_path / "file", drafter=True).values()
    for key, loaded in zip(keys, (layers[11], layers[3], drafters), strict=True):
        torch.testing.assert_close(vars(loaded), vars(saved[key]), atol=0, rtol=0)
    with safetensors.safe_open(tmp_path / "file", "pt") as file:
        assert file.metadata()["version"] == "2"


def test_a_released_file_of_version_1_loads_with_a_value_gain_of_1():
    with safetensors.safe_open(RELEASED, "pt") as file:
        assert file.metadata()["version"] == "1"
        gain = file.get_tensor("layers.1.gain")
    layers = thrud.load_calibration(RELEASED)
    assert torch.equal(layers[1].gain, gain)
    assert [layer.value_gain for layer in layers.values()] == [None, None]
    assert not thrud.PagedCache(1, 16, *gain.shape, calibration=layers[1]).has_value_gain


def saved_with(folder, value_gain, version="2"):
    tensors = {"offset": torch.zeros(2, 64), "gain": torch.ones(2, 64), "value_gain": value_gain}
    safetensors.torch.save_file(
        {f"layers.0.{name}": tensor for name, tensor in tensors.items()},
        folder / "file",
        {"format": "thrud.calibration", "version": version, "model": "m", "layers": "1"},
    )
    return folder / "file"


@pytest.mark.parametrize(
    ("value_gain", "version", "message"),
    [
        (torch.ones(2, 64), "3", "version 3, and this release reads versions 1 and 2"),
        (torch.ones(3, 64), "2", r"layers.0.value_gain has shape \[3, 64\]"),
        (torch.ones(2, 32), "2", r"layers.0.value_gain has shape \[2, 32\]"),
        (torch.zeros(2, 64), "2", "layers.0.*value_gain must be positive"),
        (torch.full((2, 64), torch.nan), "2", "layers.0.*value_gain must be finite"),
    ],
)
def test_a_newer_version_or_a_bad_value_gain_is_refused(tmp_path, value_gain, version, message):
    path = saved_with(tmp_path, value_gain, version)
    with pytest.raises(ValueError, match=message):
        calibration_file.open_file(path).layer("layers.0", kv_heads=2, head_dim=64)


def test_any_damage_to_a_file_with_a_value_gain_gives_one_line(tmp_path):
    assert_survives_damage(thrud.load_calibration, saved_with(tmp_path, torch.rand(2, 32) + 1))


def test_a_missing_drafter_and_any_damage_give_one_line(tmp_path):
    path = Path(shutil.copy(RELEASED, tmp_path))
    with pytest.raises(ValueError, match=r"no draft\.layers"):
        thrud.load_calibration(path, drafter=True)
    assert_survives_damage(thrud.load_calibration, path)
