import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

CASES = Path(__file__).parents[1] / "cases"
CT = CASES / "photon-ct/images/radiation-dose-calculation-source-ct-image-1/ct.mha"


def short_plan(folder, particle, **changes):
    """The first two maps of a sample plan, with weights 2 and 0.5, and `changes` made to the second."""
    beam = json.loads((CASES / f"{particle}-plan.json").read_text())["beams"][0]
    if particle == "proton":
        del beam["rays"][1:]
    maps = beam["control_points"] if particle == "photon" else beam["rays"][0]["beamlets"]
    maps[:] = maps[0] | {"weight": 2}, maps[1] | {"weight": 0.5} | changes
    (folder / "plan.json").write_text(json.dumps({"beams": [beam]}))
    return folder / "plan.json"


def values(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


@pytest.mark.parametrize(
    ("particle", "names"),
    [("photon", ["Dose_B0_CP000.mha", "Dose_B0_CP001.mha"]), ("proton", ["Dose_B0_R0_L0.mha", "Dose_B0_R0_L1.mha"])],
)
def test_the_sum_is_the_weighted_maps_with_or_without_writing_them(beam3r, tmp_path, capfd, particle, names):
    plan, maps = short_plan(tmp_path, particle), tmp_path / "côté gauche"
    assert beam3r("dose", CT, plan, "-o", tmp_path / "with.mha", "--per-map", maps) == 0
    assert beam3r("dose", CT, plan, "-o", tmp_path / "without.nrrd") == 0
    assert capfd.readouterr().err == ""
    assert sorted(path.name for path in maps.iterdir()) == names

    expected = 2 * values(maps / names[0]) + 0.5 * values(maps / names[1])
    assert expected.max() > 0
    for name in "with.mha", "without.nrrd":
        assert np.abs(values(tmp_path / name) - expected).max() < 1e-4 * expected.max()  # float32 order of summation
        assert sitk.ReadImage(tmp_path / name).IsSameImageGeometryAs(sitk.ReadImage(CT))


def test_a_plan_without_dose_says_so(beam3r, tmp_path, capfd):
    plan = short_plan(tmp_path, "proton", weight=0)
    plan.write_text(plan.read_text().replace('"weight": 2', '"weight": 0'))
    assert beam3r("dose", CT, plan, "-o", tmp_path / "dose.mha") == 0
    assert "zero everywhere" in capfd.readouterr().out
    assert not values(tmp_path / "dose.mha").any()


def test_a_beam_outside_the_model_is_located_and_the_old_dose_kept(beam3r, tmp_path):
    plan, output = short_plan(tmp_path, "proton", energy=250), tmp_path / "dose.mha"
    output.write_text("old")
    line = beam3r("dose", CT, plan, "-o", output, "--per-map", tmp_path / "maps")
    assert line.startswith(f"error: {plan}: beams[0].rays[0].beamlets[1]: energy")
    assert set(tmp_path.iterdir()) == {plan, output}
    assert output.read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ct.mha plan.json -o dose.mha --region thorax", "region: applies only"),
        ("ct.mha plan.json -o dose.dcm", "dose.dcm: an RTDOSE takes its frame of reference from a DICOM series"),
        ("ct.mha plan.json -o dose.mha --influence plan.json", "plan.json: the name of an influence matrix"),
        ("ct.mha plan.json -o dose.mha --influence-cutoff 1", "applies only to the influence matrix"),
        ("ct.mha plan.json -o ./ct.mha", "would overwrite an input"),
        ("ct.mha plan.json -o dose.txt", "dose.txt: unknown image format"),
        ("ct.mha plan.json -o plan.json/dose.mha", "plan.json/dose.mha: Not a directory"),
        ("ct.mha plan.json -o dose.mha --per-map plan.json", "Not a directory"),
        ("ct.mha plan.json -o maps/Dose_B0_R0_L1.mha --per-map maps", "two outputs"),
        ("other.mha plan.json -o new/dose.mha", "other.mha: no such file"),
        ("plan.json ct.mha -o dose.mha", "plan.json: unknown image format"),
        ("ct.mha plan.json -o dose.mha --weights .", "proton.safetensors"),
        ("ct.mha plan.json -o dose.mha --device abacus", "abacus"),
    ],
)
def test_bad_arguments_are_refused_and_write_nothing(beam3r, tmp_path, monkeypatch, arguments, cause):
    inputs = {short_plan(tmp_path, "proton"), Path(shutil.copy(CT, tmp_path))}
    monkeypatch.chdir(tmp_path)
    assert cause in beam3r("dose", *arguments.split())
    assert set(tmp_path.iterdir()) == inputs
