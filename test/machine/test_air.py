"""The air before the patient, against Geant4 and published figures."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import beam3r
from beam3r.cli import main
from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine

REFERENCES = Path(__file__).parents[3] / "shared/reference/proton-air"
AIR = replace(challenge_machine("proton"), air_scatter_share=1.0)
VACUUM = replace(AIR, upstream_air=False)


def block(before_mm=0, air_hu=-1024):
    """From y = 0, with this much of the image's own air before it."""
    hu = np.zeros((31, 60 + before_mm, 91), np.int16)
    hu[:, :before_mm] = air_hu
    return Image(Grid(hu.shape, (1.0, 1.0, 3.0), (-45.0, 0.5 - before_mm, -45.0)), hu)


def dose(image, machine, energy_mev=80.0, source_mm=870.0):
    beamlet = beam3r.Beamlet((0, -source_mm, 0), (0, 30, 0), energy_mev, 5.0)
    return sitk.GetArrayFromImage(beam3r.DoseCalculator(image, machine=machine).dose([beamlet]))[:, -60:]


def r80_mm(dose_zyx):
    curve = dose_zyx.sum((0, 2))
    distal = np.arange(curve.argmax(), len(curve))[::-1]
    return np.interp(0.8 * curve.max(), curve[distal], distal + 0.5)


@pytest.mark.parametrize("source_mm", [400, 870, 2000])
def test_air_shortens_the_range_as_its_stopping_power_says(source_mm):
    lost_mm = r80_mm(dose(block(), VACUUM)) - r80_mm(dose(block(), AIR, source_mm=source_mm))
    # NIST's PSTAR at 80 MeV: 7.618 MeV cm2/g in air and 8.625 in water. 0 HU stops 2 % more than water.
    assert lost_mm == pytest.approx(source_mm * 1.205e-3 * 7.618 / 8.625 / 1.02, abs=0.08)


@pytest.mark.parametrize("share", [0, 0.6, 1])
def test_air_widens_the_spot_by_its_share_of_geant4s_variance(share):
    peak_in_air, peak_in_vacuum = (
        (plane := dose(block(), machine)[:, 5]).max() / plane.sum()
        for machine in (replace(AIR, air_scatter_share=share), VACUUM)
    )
    # In Geant4, 870 mm of air lower the central fluence of this spot as 3.9 mm2 would.
    assert peak_in_air / peak_in_vacuum == pytest.approx(25 / (25 + share * 3.9), abs=0.012)


@pytest.mark.parametrize("air_hu", [-1024, -1000])
def test_the_images_own_air_is_part_of_the_path(air_hu):
    tight, loose = dose(block(), AIR), dose(block(200, air_hu), AIR)
    assert r80_mm(loose) == pytest.approx(r80_mm(tight), abs=0.06)
    assert loose[:, 5].max() == pytest.approx(tight[:, 5].max(), rel=0.01)


def test_air_between_two_bodies_counts():
    image = block(400)
    image.values_zyx[:, :4] = 0
    lost_mm = r80_mm(dose(image, VACUUM)) - r80_mm(dose(image, AIR))
    assert lost_mm == pytest.approx(0.9, abs=0.08)


def test_a_given_thickness_takes_the_place_of_the_airs():
    given = [r80_mm(dose(block(), replace(machine, upstream_wet_mm=1.0))) for machine in (AIR, VACUUM)]
    assert given[0] == pytest.approx(given[1], abs=0.03)


def test_a_source_too_far_for_the_air_is_refused():
    with pytest.raises(beam3r.InputError, match=r"entry 0: ray_source: the beam crosses 999\d mm of air"):
        dose(block(), AIR, source_mm=10_000)
    assert dose(block(), VACUUM, source_mm=10_000).any()


def test_air_takes_a_hundredth_of_the_challenges_photons(shipped, in_vacuum, aim):
    image = Image(Grid((20, 30, 20), (2.0, 2.0, 2.0), (-19.0, -129.0, -19.0)), np.zeros((20, 30, 20), np.int16))
    air, vacuum = (
        each["photon"].summed(each["photon"].prepare(image), [aim("photon", 0)], [1]).values_zyx
        for each in (shipped, in_vacuum)
    )
    np.testing.assert_allclose(air, 0.989 * vacuum, atol=1e-3 * vacuum.max())  # 1.87 m at NIST's 0.05 cm2/g


@pytest.mark.skipif(not REFERENCES.is_dir(), reason="needs the Geant4 references in air")
def test_beamlets_match_geant4_in_air(tmp_path):
    (machine := tmp_path / "m.json").write_text('{"base": "doserad2026-proton", "air_scatter_share": 1}')
    with pytest.raises(SystemExit, match="0"):
        main(["evaluate", str(REFERENCES), "--no-gamma", f"--machine={machine}", f"--json={tmp_path / 's.json'}"])
    mean = json.loads((tmp_path / "s.json").read_text())["mean"]
    assert mean["net_rms"] <= 0.006 and mean["tissue_idd"] <= 0.004
