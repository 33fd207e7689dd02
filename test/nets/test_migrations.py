"""Bundles that earlier releases wrote. The stored dose is what that release gave with the bundle."""

from pathlib import Path

import numpy as np
import torch

from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.nets.bundle import load_bundle, save_bundle

VERSION_1 = Path(__file__).parent / "data/version_1"


def test_a_version_1_photon_bundle_gives_the_dose_that_it_gave_and_can_be_saved_again(tmp_path, aim):
    stored = np.load(VERSION_1 / "dose.npz")
    ct = Image(Grid((12, 20, 24), (4.0, 4.0, 4.0), (-46.0, -38.0, -22.0)), stored["hu"])
    bundle = load_bundle(VERSION_1 / "photon.safetensors", "photon")
    assert bundle.provenance == [{"steps": 1}]
    save_bundle(tmp_path / "photon.safetensors", bundle)
    for engine in DoseEngine(bundle.model, torch.device("cpu")), DoseEngine.load("photon", tmp_path, "cpu"):
        dose_gy = engine.summed(engine.prepare(ct), [aim("photon", 25.0)], [1.0]).values_zyx
        np.testing.assert_allclose(dose_gy, stored["dose_gy"], atol=1e-4 * stored["dose_gy"].max())
