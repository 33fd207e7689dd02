"""The page's numbers, read from its embedded content and held against SimpleITK, pymedphys and geometry."""

import base64
import json
import re
import zlib
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.errors import InputError
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import from_sitk, to_sitk
from beam3r.plan.beams import Beamlet, PlannedBeam
from beam3r.report import Study, layers, write_page


@pytest.fixture
def page(tmp_path, phantom):
    def page(image=phantom.ct, dose=phantom.dose, **more):
        write_page(tmp_path / "page.html", Study(image, dose, **{"gamma": None} | more))
        return json.loads(re.search('application/json">(.*?)</script>', (tmp_path / "page.html").read_text())[1])

    return page


def figures(shown):
    return {figure["name"]: figure["value"] for figure in shown["figures"]}


def decoded(layer):
    """A layer's values, and the LPS point of each."""
    low, high = np.frombuffer(zlib.decompress(base64.b64decode(layer["data"])), np.uint8).reshape(2, -1)
    codes = np.cumsum(low + 256 * high.astype(int)) % 2**16
    index_xyz, affine = np.indices(layer["shape_xyz"][::-1])[::-1].reshape(3, -1), np.array(layer["to_index"])
    return layer["offset"] + layer["step"] * codes, np.linalg.solve(affine[:, :3], index_xyz - affine[:, 3:])


def stored(image, orientation):
    return from_sitk(sitk.DICOMOrient(to_sitk(image), orientation))


@pytest.mark.parametrize("orientations", [("LPS", "LPS"), ("RAI", "SLP")])
def test_histograms_agree_with_simpleitk_however_the_files_are_stored(page, phantom, orientations):
    dose, labels = map(stored, (phantom.dose, phantom.labels), orientations)
    shown = page(dose=dose, labels=labels, names={7: "block"})["structures"]["list"]
    assert [(each["label"], each["name"]) for each in shown] == [(7, "block"), (300, "Label 300")]
    expected = sitk.LabelIntensityStatisticsImageFilter()
    expected.Execute(to_sitk(phantom.labels), to_sitk(phantom.dose))
    for each in shown:
        assert each["volume_cm3"] == pytest.approx(expected.GetPhysicalSize(each["label"]) / 1000)
        for key, getter in ("min", expected.GetMinimum), ("mean", expected.GetMean), ("max", expected.GetMaximum):
            assert each["dose"][f"{key}_gy"] == pytest.approx(getter(each["label"]))


def test_a_ramp_has_a_straight_histogram(page):
    grid = Grid((1, 1, 1001), (0.5, 2.0, 2.0))
    ramp, ones = Image(grid, np.linspace(0, 10, 1001)[None, None]), Image(grid, np.ones(grid.shape_zyx))
    (shown,) = page(ones, ramp, labels=ones)["structures"]["list"]
    assert [shown["dose"][f"d{percent}_gy"] for percent in (98, 95, 50, 2)] == pytest.approx([0.2, 0.5, 5, 9.8])
    levels_gy = shown["dose"]["bin_gy"] * np.arange(len(curve := shown["dose"]["volume_percent"]))
    np.testing.assert_allclose(curve, (100 - 10 * levels_gy).clip(0), atol=0.11)  # one voxel is 0.1 %


def test_a_structure_beyond_the_dose_grid_keeps_its_volume_and_says_so(page, phantom):
    lower_half = Image(phantom.grid.crop((0, 0, 0), (10, 40, 50)), phantom.dose.values_zyx[:10])
    block, slab = page(dose=lower_half, labels=phantom.labels)["structures"]["list"]
    assert (block["dose"]["outside_percent"], slab["dose"]["outside_percent"]) == (100, 50)
    assert slab["volume_cm3"] == pytest.approx(2 * 6 * 4.8)
    assert block["dose"]["mean_gy"] is None
    assert slab["dose"]["mean_gy"] == pytest.approx(phantom.gy_at(-30, 0, -12))


def test_a_reference_on_part_of_the_image_is_compared_there(page, phantom):
    front = Image(phantom.grid.crop((0, 0, 0), (20, 25, 50)), phantom.dose.values_zyx[:, :25])  # up to y = 10
    shown = page(reference=front, labels=phantom.labels, target_label=7)
    found = figures(shown)
    assert [found[name] for name in ("Mean error", "Stratified error", "DVH score", "Total dose")] == [0, 0, 0, 100]
    assert all(field["integrated"]["distance_percent"] == 0 for field in shown["fields"])
    assert not decoded(shown["layers"]["difference"])[0].any()
    assert "25,000 points of the reference" in shown["notes"][0]
    assert "dose's volume above 10 %, 33.3 % lies beyond the reference's grid" in shown["notes"][1]
    assert shown["figures"][1]["detail"].endswith("50 % is off its grid")
    block = shown["structures"]["list"][0]
    assert (block["dose"]["outside_percent"], block["reference"]["outside_percent"]) == (0, 50)
    assert block["dose"]["mean_gy"] == pytest.approx(phantom.gy_at(20, 10, 12))
    assert block["shared"]["volume_cm3"] == pytest.approx(block["volume_cm3"] / 2)
    for role in "dose", "reference":
        assert block["shared"][role]["mean_gy"] == pytest.approx(phantom.gy_at(20, 5, 12))


@pytest.mark.parametrize("z_mm", [(-2, -1, 0, 1, 2), (1, 2)])
def test_a_small_target_is_measured_at_its_own_voxels(page, z_mm):
    coarse = Grid((11, 11, 11), (3.0, 3.0, 3.0), (-15.0, -15.0, -15.0))
    dose = Image(coarse, 5 + 3.0 * np.indices(coarse.shape_zyx)[0])  # 20 + z
    fine = Grid((len(z_mm), 5, 5), (1.0, 1.0, 1.0), (-2.0, -2.0, z_mm[0]))
    labels = Image(fine, np.ones(fine.shape_zyx, np.uint8))
    shown = page(Image(coarse, np.zeros(coarse.shape_zyx)), dose, labels=labels, target_label=1)
    assert shown["level_gy"] == pytest.approx((20 + z_mm[0]) / 0.95)


@pytest.mark.parametrize("budget_voxels", [10**6, 3000])
def test_a_layer_holds_the_dose_of_each_place_also_when_thinned(page, phantom, monkeypatch, budget_voxels):
    monkeypatch.setattr(layers, "MAX_SMOOTH_VOXELS", budget_voxels)
    values_gy, (x, y, z) = decoded(page(dose=stored(phantom.dose, "PIR"))["layers"]["dose"])
    assert len(values_gy) <= budget_voxels
    deep = (abs(x) < 34) & (abs(y) < 24) & (abs(z) < 18)
    assert deep.sum() > 100
    np.testing.assert_allclose(values_gy[deep], phantom.gy_at(x, y, z)[deep], atol=3.1 / 4000)


def test_thinning_loses_no_small_structure(monkeypatch, phantom):
    monkeypatch.setattr(layers, "MAX_CATEGORY_VOXELS", 1000)
    codes = np.zeros(phantom.grid.shape_zyx, np.uint16)
    codes[0, 0, 0], codes[7, 13, 21], codes[-1, -1, -1] = 1, 2, 3
    values, points_mm = decoded(layers.category_layer(Image(phantom.grid, codes)))
    assert len(values) <= 1000 and sorted(values[values > 0]) == [1, 2, 3]
    np.testing.assert_allclose(points_mm[:, values == 2].ravel(), (-7, -13, -7.5), atol=4)


def test_the_integrated_depth_dose_is_the_dose_times_the_cross_section(page, phantom, aim):
    (field,) = page(plan=[PlannedBeam("a", aim("photon", 0, (0.0, 5.0, 0.0)))])["fields"]
    curve = field["integrated"]
    y_mm = 5 + curve["first_mm"] + curve["step_mm"] * np.arange(len(curve["dose"]))
    deep = abs(y_mm) < 28
    np.testing.assert_allclose(np.array(curve["dose"])[deep], phantom.gy_at(0, y_mm[deep], 0) * 8 * 4.8, rtol=1e-3)


def test_beamlets_are_grouped_by_direction_and_summed_by_spot(page, aim):
    spots = [(359.8, (-5.0, 0.0, 2.0), 90), (0.2, (5.0, 0.0, -2.0), 90), (0.2, (5.0, 0.0, -2.0), 110)]
    plan = [PlannedBeam("a", aim("proton", *spot), 2) for spot in [(90, (0.0, 0.0, 0.0), 70), *spots]]
    front, side = page(plan=plan)["fields"]
    assert (front["gantry_deg"], side["gantry_deg"]) == pytest.approx((0, 90), abs=0.1)
    assert front["spots"] == [[-5, 2, 2], [5, -2, 4]]
    assert front["caption"].startswith("3 beamlets · 90 to 110 MeV · 6 ")


def test_the_view_follows_position_couch_and_collimator(page, aim):
    point = aim("photon", 90, tips_mm=(6, 18), pairs=[41])
    turned = replace(point, collimator_deg=90, couch_deg=90, patient_position="FFP")
    straight, field = page(plan=[PlannedBeam("a", point), PlannedBeam("b", turned)])["fields"]
    assert (straight["sides"], straight["setup"]) == ("APSI", [])
    assert (field["sides"], field["setup"]) == ("PALR", ["Collimator 90°", "Couch 90°", "FFP"])
    assert field["axes"][0] == [0, 0, -1] and "integrated" in field
    assert field["probe_uv_mm"] == pytest.approx([-7.5, 12])  # a quarter turn anticlockwise from 12, 7.5


def test_a_diverging_vertex_field_is_one_view(page):
    targets_mm = [(x, y, 0) for x in range(-30, 31, 10) for y in range(-30, 31, 10)]
    rays = [Beamlet((0, 0, 1000), target_mm, 90) for target_mm in targets_mm] + [Beamlet((1000, 0, 0), (0, 0, 0), 90)]
    fields = page(plan=[PlannedBeam("a", ray) for ray in rays])["fields"]
    assert {len(field["spots"]): field["axes"][0] for field in fields} == {49: [0, 0, -1], 1: [-1, 0, 0]}


def test_a_reference_on_another_grid_is_scored_in_place(page, phantom):
    reference = stored(Image(phantom.grid, phantom.dose.values_zyx / 1.02), "SLP")
    shown = page(reference=reference, labels=phantom.labels, target_label=7)
    water_gy = phantom.dose.values_zyx[phantom.water]
    assert figures(shown)["Total dose"] == pytest.approx(102)
    assert figures(shown)["Mean error"] == pytest.approx(2 * water_gy.mean() / water_gy.max(), rel=1e-4)
    assert shown["level_gy"] == pytest.approx(np.percentile(phantom.dose.values_zyx[phantom.block], 5) / 1.02 / 0.95)
    assert figures(shown)["DVH score"] > 0


def test_gamma_marks_the_voxels_that_pymedphys_fails(page, phantom, pymedphys):
    reference_gy, low = phantom.dose.values_zyx, phantom.water & (phantom.x < -36)
    dose_gy = (reference_gy * (1 + 0.1 * phantom.block - 0.1 * low)).astype(np.float32)
    shown = page(dose=Image(phantom.grid, dose_gy), reference=phantom.dose, gamma=GammaCriteria(2, 1, local=False))
    axes = phantom.z[:, 0, 0], phantom.y[0, :, 0], phantom.x[0, 0]
    gamma = pymedphys.gamma(axes, reference_gy.astype(float), axes, dose_gy.astype(float), 2, 1, 10, max_gamma=1.1)
    assert 80 < figures(shown)["Gamma pass rate"] == pytest.approx(100 * np.mean(gamma[phantom.water] <= 1))
    codes, (x, _, _) = decoded(shown["layers"]["gamma"])
    assert np.count_nonzero(codes > 1) == np.count_nonzero(gamma > 1)
    assert x[codes == 2].max() < -36 and x[codes == 3].min() > 10


@pytest.mark.parametrize(
    ("role", "change", "cause"),
    [
        ("dose", lambda values: values - 1000, "dose: voxels: values run from -1000"),
        ("reference", lambda values: values * np.nan, "reference: voxels: the image holds NaN"),
        ("labels", lambda values: values, "labels: voxels: a label map holds whole numbers"),
        ("labels", lambda values: values * 0, "has no structure"),
        ("labels", lambda values: np.arange(values.size).reshape(values.shape), "limit of 1,000 structures"),
    ],
)
def test_unusable_voxels_are_refused_and_leave_no_page(page, phantom, tmp_path, role, change, cause):
    with pytest.raises(InputError, match=cause):
        page(**{role: Image(phantom.grid, change(phantom.dose.values_zyx))})
    assert not any(tmp_path.iterdir())


def test_a_dose_of_another_place_and_a_plan_of_another_machine_are_refused(page, phantom, aim):
    with pytest.raises(InputError, match="dose: origin: it lies outside the image, at z = 98"):
        page(dose=Image(replace(phantom.grid, origin_xyz_mm=(0, 0, 100)), phantom.dose.values_zyx))
    with pytest.raises(InputError, match=r"plan: arc: mlc_left_int_mm: .* 80 leaf pairs, got 60"):
        page(plan=[PlannedBeam("arc", replace(aim("photon", 0), left_mm=(0.0,) * 60))])
