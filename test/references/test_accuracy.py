"""The shipped weights against Geant4, on beams and a patient that they were not trained on."""

import json
import runpy
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch

from beam3r.engine import DoseEngine
from beam3r.evaluation.map_metrics import score_map, tissue_mask
from beam3r.io.plans import read_plan

HERE = Path(__file__).parent
MAKER = runpy.run_path(str(HERE / "make_references.py"))
SCORER = runpy.run_path(str(HERE / "score_references.py"))
NO_FIELD = runpy.run_path(str(HERE / "no_field.py"))
# net_rms, tissue_idd and the error of the total: a little above the shipped weights' scores on these beams.
LIMITS = {"photon": (0.007, 0.007, 0.01), "proton": (0.0085, 0.007, 0.01)}


def mean_scores(engine, particle):
    ct, stored, rows = MAKER["sample_ct"](particle), np.load(HERE / f"{particle}.npz"), []
    plan = read_plan(HERE / f"{particle}.json")
    for planned, patch in zip(plan, engine.maps(engine.prepare(ct), [each.beam for each in plan]), strict=True):
        dose_gy, noise_gy = (stored[f"{planned.name}_{part}"] * stored["step_gy"] for part in ("dose", "noise"))
        scores = score_map(dose_gy, patch.expand(ct.grid), ct.grid, planned.beam, tissue_mask(ct.values_zyx), noise_gy)
        rows.append([scores["net_rms"], scores["tissue_idd"], abs(scores["total"] - 1)])
    return np.mean(rows, axis=0)


@pytest.mark.parametrize("particle", LIMITS)
def test_dose_through_lung_matches_geant4_and_the_network_helps(in_vacuum, particle):
    scores = mean_scores(in_vacuum[particle], particle)
    np.testing.assert_array_less(scores, LIMITS[particle])

    analytic = deepcopy(in_vacuum[particle].model)
    analytic.corrects = False
    assert (
        scores[0]
        < mean_scores(DoseEngine(analytic, torch.device("cpu"), machine=in_vacuum[particle].machine), particle)[0]
    )


@pytest.mark.parametrize("energy_mev, geant4_mm", json.loads((HERE / "r80_mm.json").read_text()).items())
def test_proton_range_is_geant4s_within_half_a_millimetre(in_vacuum, energy_mev, geant4_mm):
    engine, block = in_vacuum["proton"], MAKER["BLOCK"]
    (patch,) = engine.maps(engine.prepare(block), [MAKER["block_beamlet"](float(energy_mev))])
    assert MAKER["r80_mm"](patch.expand(block.grid)) == pytest.approx(geant4_mm, abs=0.5)


def test_photon_depth_dose_is_geant4s_within_a_per_cent_up_to_20_cm_fields(in_vacuum):
    ratios = [ratios for _, ratios, _ in SCORER["depth_dose_ratios"](in_vacuum["photon"])]
    np.testing.assert_allclose(ratios, 1, atol=0.01)


@pytest.mark.parametrize("particle", LIMITS)
def test_a_three_field_plan_passes_gamma_against_geant4(in_vacuum, particle):
    scores = SCORER["plan_scores"](in_vacuum[particle], [SCORER["GLOBAL"]])
    assert scores["noise in the target, %"] <= 1.5
    assert scores[str(SCORER["GLOBAL"])] >= 99


@pytest.mark.parametrize("nominal_mv", NO_FIELD["NOMINAL_MV"])
@pytest.mark.parametrize("side", ["20 mm", "100 mm", pytest.param("300 mm", marks=pytest.mark.slow)])
def test_depth_dose_without_a_field_follows_monte_carlo_down_to_40_cm(nominal_mv, side):
    """The limit is a little above the shipped weights' error, which is largest at the far end."""
    np.testing.assert_allclose(NO_FIELD["ratios"](nominal_mv, side), 1, atol=0.025)
