"""Bundles that earlier releases wrote. The stored dose is what that release gave with the bundle."""

from pathlib import Path

import numpy as np
import pytest
import torch

from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.nets.bundle import load_bundle, save_bundle

VERSION_1, VERSION_2 = (Path(__file__).parent / f"data/version_{number}" for number in (1, 2))


def test_a_version_1_photon_bundle_gives_the_dose_that_it_gave_and_can_be_saved_again(tmp_path, aim):
    stored = np.load(VERSION_1 / "dose.npz")
    ct = Image(Grid((12, 20, 24), (4.0, 4.0, 4.0), (-46.0, -38.0, -22.0)), stored["hu"])
    bundle = load_bundle(VERSION_1 / "photon.safetensors", "photon")
    assert bundle.provenance == [{"steps": 1}]
    save_bundle(tmp_path / "photon.safetensors", bundle)
    for engine in DoseEngine(bundle.model, torch.device("cpu")), DoseEngine.load("photon", tmp_path, "cpu"):
        dose_gy = engine.summed(engine.prepare(ct), [aim("photon", 25.0)], [1.0]).values_zyx
        np.testing.assert_allclose(dose_gy, stored["dose_gy"], atol=1e-4 * stored["dose_gy"].max())


@pytest.mark.parametrize("particle, edit", [("photon", "0.35 T along -z"), ("proton", "1 mm WET upstream")])
def test_a_tuned_and_edited_version_2_bundle_brings_its_machine_and_its_dose(tmp_path, aim, particle, edit):
    ct = Image(Grid((12, 20, 24), (4.0, 4.0, 4.0), (-46.0, -38.0, -22.0)), np.load(VERSION_1 / "dose.npz")["hu"])
    expected_gy = np.load(VERSION_2 / "dose.npz")[particle]
    save_bundle(tmp_path / f"{particle}.safetensors", load_bundle(VERSION_2 / f"{particle}.safetensors", particle))
    for engine in (DoseEngine.load(particle, folder, "cpu") for folder in (VERSION_2, tmp_path)):
        assert edit in engine.made_with["machine"] and "in vacuum" in engine.made_with["machine"]
        dose_gy = engine.summed(engine.prepare(ct), [aim(particle, 25.0)], [1.0]).values_zyx
        np.testing.assert_allclose(dose_gy, expected_gy, atol=1e-4 * expected_gy.max())
