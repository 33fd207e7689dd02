import json
import runpy
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.geometry.grid import Patch


class FakeEngine:
    """A beam's dose is its gantry angle or energy times the image's first voxel, in the grid's second slice."""

    def __init__(self, particle):
        self.particle, self.made_with = particle, {"machine": "fake"}
        self.computed = []
        self.open_generators = 0
        self.before_map = lambda number: None

    def warm_up(self):
        pass

    def check(self, beam):
        if getattr(beam, "energy_mev", 0) > 200:
            raise InputError("energy: too high")

    def check_on(self, patient, located):
        pass

    def prepare(self, image):
        if image.values_zyx.flat[0] < 0:
            raise InputError("voxels: no patient")
        return image

    def maps(self, patient, beams, cutoffs_gy):
        self.open_generators += 1
        try:
            for beam, cutoff_gy in zip(beams, cutoffs_gy, strict=True):
                number = beam.energy_mev if self.particle == "proton" else beam.gantry_deg
                self.before_map(number)
                self.computed.append(number)
                dose = number * float(patient.values_zyx.flat[0])
                yield Patch((1, 0, 0), np.full((1, *patient.grid.shape_zyx[1:]), dose * (dose > cutoff_gy), np.float32))
        finally:
            self.open_generators -= 1


def beam_entry(particle, number, slot, frame, cutoff_gy=0.5):
    output = {"output_info": {"output_file_idx": slot, "idx_in_output": frame, "minimum_cutoff": cutoff_gy}}
    if particle == "proton":
        beamlet = {"energy": number, "beamlet_uuid": "a", **output}
        return {"rays": [{"ray_source": [1000, 0, 0], "ray_target": [0, 0, 0], "beamlets": [beamlet]}]}
    point = {"gantry_angle": number, "mlc_left_int_mm": [0], "mlc_right_int_mm": [5], "cp_uuid": "a", **output}
    return {"SAD": 1000, "iso_center": [0, 0, 0], "num_mlc_leaf_pairs": 1, "control_points": [point]}


@pytest.fixture
def make_input(tmp_path):
    """Takes {image index: [(number, slot, frame), ...]}. Each image has its own grid, and holds `hu` + its index."""
    made = []

    def make(images, particle="proton", modality="ct", hu=1, region="thorax"):
        made.append(root := tmp_path / f"input {len(made)}")
        for index in range(10):
            folder = root / f"images/radiation-dose-calculation-source-{modality}-image-{index + 1}"
            folder.mkdir(parents=True)
            image = sitk.Image(1, 1, sitk.sitkFloat64)
            if index in images:
                image = sitk.GetImageFromArray(np.full((3, 4, 5 + index), hu + index, np.int16))
                image.SetOrigin((index - 0.1, 2, 3))
            sitk.WriteImage(image, folder / "1f0c.mha", useCompression=True)
        entries = [
            {"image_file_idx": index, "anatomical_region": region, "beams": [beam_entry(particle, *m) for m in maps]}
            for index, maps in images.items()
        ]
        (root / f"stacked-{particle}-beam-level-metadata.json").write_text(json.dumps(entries))
        return root

    return make


@pytest.fixture
def engines():
    return {particle: FakeEngine(particle) for particle in ("photon", "proton")}


@pytest.fixture(scope="session")
def validate():
    return runpy.run_path(Path(__file__).parents[1] / "support/validate_output.py")["validate"]
