"""A setting is computed or refused, and weights come only from where the user says."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
import torch

import beam3r
from beam3r import weights
from beam3r.cli import main
from beam3r.engine import DoseEngine
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine
from beam3r.nets.bundle import find_bundle, load_bundle, save_bundle
from beam3r.nets.config import preset
from beam3r.nets.model import DoseModel
from beam3r.paths import SHIPPED_WEIGHTS

LINAC, NOZZLE = challenge_machine("photon"), challenge_machine("proton")
BLOCK = Image(Grid((20, 24, 24), (2.0, 2.0, 2.0), (-23.0, -23.0, -19.0)), np.zeros((20, 24, 24), np.int16))
TEN_MV = {"spectrum_edges_mev": tuple(np.multiply(LINAC.spectrum_edges_mev, 10 / 6))}


def dose(beams, **options):
    return sitk.GetArrayFromImage(beam3r.DoseCalculator(BLOCK, **options).dose(beams))


def edited_bundle(folder, particle, **settings):
    bundle = load_bundle(find_bundle(None, particle), particle)
    config = bundle.model.config
    bundle.model.config = replace(config, beam_model=replace(config.beam_model, **settings))
    save_bundle(folder / f"{particle}.safetensors", bundle)
    return folder


@pytest.mark.parametrize(
    "settings, key",
    [({"field_z_tesla": 0}, "field_z_tesla"), ({"field_z_tesla": 1.5}, "field_z_tesla"), (TEN_MV, "spectrum_edges")],
)
def test_a_bundle_edited_beyond_its_training_is_refused(tmp_path, aim, settings, key):
    with pytest.raises(InputError, match=rf"photon.safetensors: {key}.*: the weights were trained for"):
        dose([aim("photon", 0)], weights=edited_bundle(tmp_path, "photon", **settings))


@pytest.mark.parametrize(
    "machine, cause",
    [
        (replace(LINAC, field_z_tesla=3), "field_z_tesla"),
        (replace(LINAC, sad_mm=700), "sad_mm"),
        (replace(LINAC, field_z_tesla=0, jaw_mm=300), "jaw_mm"),
        (replace(NOZZLE, energy_mev=tuple(np.add(NOZZLE.energy_mev, 30))), "energy_mev"),
        (replace(NOZZLE, sigma_energy_mev=(0.5,) * 85), "sigma_energy_mev"),
    ],
)
def test_a_machine_beyond_the_training_is_refused(aim, machine, cause):
    with pytest.raises(InputError, match=f"machine {machine.name}: {cause}: the weights were trained for"):
        dose([aim(machine.particle, 0)], machine=machine)


def test_a_machine_of_the_other_particle_is_refused(aim):
    with pytest.raises(InputError, match="doserad2026-proton is a proton machine, and cannot deliver photons"):
        dose([aim("photon", 0)], machine="doserad2026-proton")


@pytest.mark.parametrize("settings", [{"field_z_tesla": -0.35}, {"upstream_air": False}, {"photons_per_cm2": 1e6}])
def test_a_network_without_physics_honours_only_its_own_machine(settings):
    with pytest.raises(InputError, match=f"{next(iter(settings))}: the weights were trained for"):
        DoseEngine(DoseModel(preset("paper", "photon")), torch.device("cpu"), machine=replace(LINAC, **settings))


def test_leaves_output_and_the_spectrums_scale_are_computed(aim):
    point = aim("photon", 20)
    halves = replace(point, left_mm=np.repeat(point.left_mm, 2), right_mm=np.repeat(point.right_mm, 2))
    scaled = tuple(np.multiply(LINAC.spectrum_weights, 100))
    machine = replace(LINAC, leaf_pairs=160, leaf_width_mm=2.5, photons_per_cm2=3e7, spectrum_weights=scaled)
    expected = 3 * dose([point])
    np.testing.assert_allclose(dose([halves], machine=machine), expected, atol=1e-4 * expected.max())


def test_a_given_machine_takes_the_place_of_a_bundles_own(tmp_path, aim):
    folder, beams = edited_bundle(tmp_path, "proton", protons_per_beamlet=2e6), [aim("proton", 0, energy_mev=50)]
    np.testing.assert_allclose(dose(beams, weights=folder), 2 * dose(beams), rtol=1e-4, atol=1e-9)
    np.testing.assert_array_equal(dose(beams, weights=folder, machine=NOZZLE), dose(beams))


def test_only_the_platforms_commands_look_for_an_upload(tmp_path, monkeypatch, aim):
    monkeypatch.setattr(weights, "PLATFORM_WEIGHTS", tmp_path)
    for kind in "proton", "sct":
        (tmp_path / f"{kind}.safetensors").write_text("damaged")
    assert dose([aim("proton", 0)]).any()
    assert weights.find_bundles(None, "sct") == [SHIPPED_WEIGHTS / "sct.safetensors"]
    with pytest.raises(SystemExit, match=r"proton\.safetensors: not a whole"):
        main(["run", str(Path(__file__).parents[1] / "cases/proton-ct"), str(tmp_path / "output")])


@pytest.mark.parametrize("held, other", [("proton", "sct"), ("sct", "proton")])
def test_a_folder_gives_what_it_holds_and_the_rest_is_shipped(tmp_path, aim, held, other):
    shutil.copy(SHIPPED_WEIGHTS / f"{held}.safetensors", tmp_path)
    assert weights.find_bundles(tmp_path, held) == [tmp_path / f"{held}.safetensors"]
    assert weights.find_bundles(tmp_path, other) == [SHIPPED_WEIGHTS / f"{other}.safetensors"]
    with pytest.raises(InputError, match="holds no photon"):
        dose([aim("photon", 0)], weights=tmp_path)


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_a_bad_beam_is_named_before_any_is_computed(particle, aim, monkeypatch):
    monkeypatch.setattr(DoseEngine, "_terms", lambda *_: pytest.fail("a map was computed"))
    good = aim(particle, 0)
    inside = replace(good, isocenter_mm=(0, 1000, 0)) if particle == "photon" else replace(good, source_mm=(0, -5, 0))
    calculator = beam3r.DoseCalculator(BLOCK)
    for compute in calculator.dose, calculator.maps, calculator.influence:
        with pytest.raises(InputError, match=r"^plan: entry 3: .*starts inside the image"):
            compute([good, good, good, inside])


@pytest.mark.parametrize(
    "changes, cause",
    [
        ({"isocenter_mm": (0, 0)}, "isocenter_mm: expected a list of 3 numbers"),
        ({"gantry_deg": "90"}, "gantry_deg: expected a finite number"),
        ({"gantry_deg": np.float32("inf")}, "gantry_deg: expected a finite number"),
        ({"gantry_deg": 10**400}, "gantry_deg: expected a finite number"),
        ({"left_mm": None}, "left_mm: expected a list of numbers"),
        ({"right_mm": [1.0, float("nan")]}, r"right_mm\[1\]: expected a finite number"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_malformed_beam_is_refused_as_it_is_made(aim, changes, cause):
    with pytest.raises(InputError, match=cause):
        replace(aim("photon", 0), **changes)
