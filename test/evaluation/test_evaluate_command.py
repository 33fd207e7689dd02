import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r import DoseCalculator
from beam3r.cli.commands import app
from beam3r.cohort import evaluate as cohort
from beam3r.errors import InputError
from beam3r.evaluation.scoring import score_case
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import write_image

GRID = Grid((4, 10, 12), (1.0, 1.0, 3.0))
BOX = np.s_[1:3, 3:7, 2:10]


def block(level):
    dose = np.zeros(GRID.shape_zyx, np.float32)
    dose[BOX] = level
    return dose


def write_maps(folder, levels):
    for index, level in enumerate(levels):
        write_image(folder / f"Dose_B0_R0_L{index}.mha", Image(GRID, block(level)))


def write_case(case, levels, weights):
    write_image(case / "image/ct.mha", Image(GRID, np.zeros(GRID.shape_zyx, np.int16)))
    write_maps(case / "dose", levels)
    beamlets = [{"beamlet_idx": i, "energy": 100, "weight": weight} for i, weight in enumerate(weights)]
    ray = {"ray_idx": 0, "ray_source": [-1000, 5, 4], "ray_target": [0, 5, 4], "beamlets": beamlets}
    (case / f"{case.name}.json").write_text(
        json.dumps({"beams": [{"beam_idx": 0, "gantry_angle": 270, "rays": [ray]}]})
    )


@pytest.fixture(autouse=True)
def two_cases(tmp_path, monkeypatch):
    """In `a` the maps are 10 % high and 30 % low, and their weights cancel that. Its third beam misses."""
    monkeypatch.chdir(tmp_path)
    write_case(Path("cases/a"), [1, 1, 0], [3, 1, 1])
    write_maps(Path("maps/a"), [1.1, 0.7, 0])
    write_case(Path("cases/b"), [2], [1])
    write_maps(Path("maps/b/dose"), [2.2])


def evaluate(arguments):
    app(["evaluate", "--json", "scores.json", "--no-gamma", *arguments.split()], standalone_mode=False)
    return json.loads(Path("scores.json").read_text())


def test_maps_are_averaged_within_a_case_and_then_over_cases(capsys):
    report = evaluate("cases maps --per-map")
    a, b = report["cases"]
    assert [scores["beam_mae"] for scores in a["maps"].values()] == pytest.approx([0.1, 0.3, None], abs=1e-6)
    assert (a["scores"]["beam_mae"], b["scores"]["beam_mae"]) == pytest.approx((0.2, 0.1))
    assert report["mean"]["beam_mae"] == pytest.approx(0.15)
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("0.1500", "Dose_B0_R0_L1", "n/a"))


def test_the_plan_is_the_weighted_sum():
    a, b = evaluate("cases maps")["cases"]
    assert (a["prescription_gy"], b["prescription_gy"]) == (4, 2)
    assert (a["scores"]["plan_mae"], b["scores"]["plan_mae"]) == pytest.approx((0, 0.1), abs=1e-6)
    assert evaluate("cases/b maps/b --prescription 4")["mean"]["plan_mae"] == pytest.approx(0.05)


def test_gamma_criteria_are_options():
    assert evaluate("cases maps --gamma --gamma-mm 0.01")["mean"]["gamma_percent"] == 50
    report = evaluate("cases maps --gamma --gamma-mm 0.01 --gamma-percent 11 --gamma-global")
    assert report["mean"]["gamma_percent"] == 100
    assert report["gamma_criteria"] == {"dose_percent": 11, "distance_mm": 0.01, "local": False, "cutoff_percent": 10}


@pytest.mark.parametrize("path", ["image/labels.mha", "cases/b/image/labels.mha"])
def test_a_label_map_adds_the_dvh_score(path):
    labels = block(1).astype(np.uint8)
    labels[2] *= 6
    write_image("cases/b/image/labels.mha", Image(GRID, labels))
    (b,) = evaluate(f"cases/b maps --labels {path} --target 1 --prescription 2")["cases"]
    assert b["organ_labels"] == [6]
    assert b["scores"]["dvh_score"] == pytest.approx(((10 + 0) / 2 + 10) / 2)


def test_overlapping_masks_on_their_own_grid_are_scored_there(capsys):
    """The target is one thin slice between two of the CT's. The organ holds it, and half of it lies beyond the CT."""
    ramp = np.broadcast_to(np.arange(1.0, 5)[:, None, None], GRID.shape_zyx)  # 1 + z / 3
    write_image("cases/b/dose/Dose_B0_R0_L0.mha", Image(GRID, ramp))
    write_image("maps/b/dose/Dose_B0_R0_L0.mha", Image(GRID, ramp + 0.2))
    for name, slices in ("ptv", 1), ("cord", 14):
        grid = Grid((slices, 2, 2), (1.0, 1.0, 1.0), (3.0, 3.0, 4.0))
        write_image(f"cases/b/masks/{name}.nii.gz", Image(grid, np.ones(grid.shape_zyx, np.uint8)))
    (b,) = evaluate("cases/b maps --labels masks --target PTV")["cases"]
    assert b["prescription_gy"] == pytest.approx((1 + 4 / 3) / 0.95)
    assert (b["organ_labels"], b["uncovered_percent"]) == ([1], {"1": 50})
    assert "50 % of label 1 is beyond the CT" in " ".join(capsys.readouterr().out.split())
    (b,) = evaluate("cases/b maps --labels masks --target 2 --prescription 2")["cases"]
    assert b["scores"]["dvh_score"] == pytest.approx(((10 + 0) / 2 + 10) / 2)


def test_noise_adds_the_corrected_error():
    for folder, level in ("cases/b/dose", 2), ("maps/b/dose", 2.2), ("cases/b/noise", 0.12):
        write_image(f"{folder}/Dose_B0_R0_L0.mha", Image(GRID, np.full(GRID.shape_zyx, level)))
    Path("cases/b/simulation.json").write_text('{"share_of_challenge_histories": 0.25}')
    report = evaluate("cases maps")
    a, b = (case["scores"] for case in report["cases"])
    assert "net_rms" not in a
    assert (b["tissue_mae"], b["noise_floor"], b["net_rms"]) == pytest.approx((0.1, 0.06, 0.08))
    assert b["projected_mae"] == pytest.approx((0.08**2 + 0.06**2 / 4) ** 0.5)
    assert report["mean"]["net_rms"] == b["net_rms"]


def test_partial_leaves_out_beams_without_a_reference():
    Path("cases/a/dose/Dose_B0_R0_L0.mha").unlink()
    assert evaluate("cases/a maps/a --partial")["mean"]["beam_mae"] == pytest.approx(0.3)


def test_without_predictions_the_engine_computes_them():
    dose = DoseCalculator("cases/b/image/ct.mha").dose("cases/b/b.json")
    write_image("cases/b/dose/Dose_B0_R0_L0.mha", Image(GRID, sitk.GetArrayFromImage(dose) * 1.25))
    assert evaluate("cases/b --device cpu")["mean"]["total"] == pytest.approx(0.8)
    with pytest.raises(InputError, match=r"bundles: no such folder of weights"):
        evaluate("cases/b --weights bundles")


def test_a_ray_that_the_engine_accepts_is_scored():
    plan = Path("cases/b/b.json")
    plan.write_text(plan.read_text().replace("[0, 5, 4]", "[0, 5, 4.009]"))
    assert evaluate("cases/b maps/b")["mean"]["beam_mae"] == pytest.approx(0.1)
    assert evaluate("cases/b --device cpu")["mean"]["idd"] > 0


def test_a_second_run_scores_only_what_has_changed(monkeypatch):
    first, scored = evaluate("cases maps"), []
    monkeypatch.setattr(cohort, "score_case", lambda case, *rest: scored.append(case.name) or score_case(case, *rest))
    assert evaluate("cases maps") == first
    write_maps(Path("maps/b/dose"), [2.4])
    assert evaluate("cases maps")["mean"]["beam_mae"] == pytest.approx(0.2)
    assert scored == ["b"]
    assert evaluate("cases maps --prescription 8")["cases"][0]["prescription_gy"] == 8
    assert scored == ["b", "a", "b"]


def assert_one_case_fails(arguments, message):
    with pytest.raises(InputError, match=f"1 of 2 cases failed; .*{message}"):
        evaluate(arguments)
    report = json.loads(Path("scores.json").read_text())
    ((failed, cause),), (scored,) = report["failed"].items(), report["cases"]
    assert {failed, scored["name"]} == {"a", "b"} and message in cause
    assert report["mean"]["beam_mae"] == pytest.approx({"a": 0.2, "b": 0.1}[scored["name"]])


def assert_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        evaluate(arguments)
    assert sorted(path.name for path in Path().iterdir()) == ["cases", "maps"]


@pytest.mark.parametrize(
    "path", ["cases/a/a.json", "cases/b/image/ct.mha", "cases/a/dose/Dose_B0_R0_L1.mha", "maps/a/Dose_B0_R0_L2.mha"]
)
def test_a_missing_file_is_refused_by_name(path):
    Path(path).unlink()
    assert_one_case_fails("cases maps", f"{path}: no such file")


def test_incomplete_noise_is_refused_by_name():
    shutil.copytree("cases/b/dose", "cases/a/noise")
    assert_one_case_fails("cases maps", "cases/a/noise/Dose_B0_R0_L1.mha: no such file, and 1 more")


def test_a_bad_simulation_record_is_refused_by_name():
    Path("cases/b/simulation.json").write_text('{"share_of_challenge_histories": "all"}')
    assert_one_case_fails("cases maps", "simulation.json: share_of_challenge_histories")


@pytest.mark.parametrize(
    ("field", "change"),
    [
        ("size", {"shape_zyx": (4, 10, 11)}),
        ("spacing", {"spacing_xyz_mm": (1.0, 1.0, 2.0)}),
        ("origin", {"origin_xyz_mm": (0.5, 0.0, 0.0)}),
        ("direction", {"direction": (-1, 0, 0, 0, -1, 0, 0, 0, 1)}),
    ],
)
def test_a_map_on_another_grid_is_refused_by_name(field, change):
    grid = replace(GRID, **change)
    write_image("maps/b/dose/Dose_B0_R0_L0.mha", Image(grid, np.ones(grid.shape_zyx, np.float32)))
    assert_one_case_fails("cases maps", f"maps/b/dose/Dose_B0_R0_L0.mha: {field}")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nowhere maps", "nowhere: no such folder"),
        ("cases nowhere", "nowhere: no such folder"),
        ("maps/a maps", "expected a case"),
        ("cases maps --prescription 0", "prescription"),
        ("cases maps --gamma --gamma-mm -1", "distance_mm"),
        ("cases maps --target 1", "--labels"),
        ("cases maps --labels none.mha --target 1", "cases/a/none.mha: no such file"),
        ("cases maps --device cpu", "--device"),
        ("cases maps --json cases/b/b.json", "overwrite"),
    ],
)
def test_bad_options_are_refused(arguments, message):
    assert_refused(arguments, message)
