"""The public reader of calibration files."""

import shutil
from pathlib import Path

import pytest
import torch
from mutations import assert_survives_damage

import thrud
from thrud._files import calibration_file
from thrud._files.identity import Identity

RELEASED = Path(__file__).parents[1] / "released/stored/calibration.safetensors"


def test_each_layer_and_the_drafters_come_back_in_order(tmp_path):
    keys = "layers.11", "layers.3", "draft.layers.0"
    saved = {key: thrud.Calibration(torch.randn(2, 64), torch.rand(2, 64) + 1) for key in keys}
    calibration_file.write(tmp_path / "file", saved, model=Identity("m", 12, {}))
    layers = thrud.load_calibration(str(tmp_path / "file"))
    assert list(layers) == [3, 11]
    (drafters,) = thrud.load_calibration(tmp_path / "file", drafter=True).values()
    for key, loaded in zip(keys, (layers[11], layers[3], drafters), strict=True):
        assert torch.equal(loaded.offset, saved[key].offset)
        assert torch.equal(loaded.gain, saved[key].gain)


def test_a_missing_drafter_and_any_damage_give_one_line(tmp_path):
    path = Path(shutil.copy(RELEASED, tmp_path))
    with pytest.raises(ValueError, match=r"no draft\.layers"):
        thrud.load_calibration(path, drafter=True)
    assert_survives_damage(thrud.load_calibration, path)
