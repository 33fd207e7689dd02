"""Every output names the machine, field, weights and device that made it."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from scipy import sparse

import beam3r
from beam3r.cli import main
from beam3r.io.plans import write_plan
from beam3r.machine import challenge_machine

write_series = runpy.run_path(str(Path(__file__).parents[1] / "support/dicom_series.py"))["write_series"]


def command(line):
    with pytest.raises(SystemExit, match="0"):
        main(line.split())


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch, aim):
    monkeypatch.chdir(tmp_path)
    write_series(Path("ct"), np.zeros((8, 12, 12)), origin_mm=(-22, -22, -14), spacing_mm=(4, 4, 4))
    write_plan("plan.json", [aim("photon", 0)])
    Path("reversed.json").write_text('{"base": "doserad2026-photon", "field_z_tesla": -0.35}')


@pytest.mark.parametrize("name", ["dose.mha", "dose.nii", "dose.nii.gz", "dose.nrrd", "dose.dcm"])
def test_the_log_the_file_and_its_report_say_it(name, capfd):
    command(f"dose ct plan.json -o {name} --machine reversed.json")
    assert re.search(
        r"machine reversed: .*0.35 T along -z, in air; weights lean photon \w{12}; device cpu", capfd.readouterr().out
    )
    image = beam3r.load_image(name)
    assert image.GetMetaData("BEAM3R_Machine").startswith("reversed: 6 MV photons")
    assert (image.GetMetaData("BEAM3R_Field"), image.GetMetaData("BEAM3R_Device")) == ("0.35 T along -z", "cpu")
    command(f"report ct {name} -o page.html")
    for key in "Machine", "Field", "Weights", "Device":
        assert image.GetMetaData(f"BEAM3R_{key}") in Path("page.html").read_text("utf-8")


def test_other_programs_read_it():
    calculator = beam3r.DoseCalculator("ct")
    dose = calculator.dose("plan.json")
    for name in "dose.mha", "dose.nrrd", "dose.nii.gz":
        beam3r.save_image(dose, name)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(name)), sitk.GetArrayFromImage(dose))
    calculator.write("plan.json", "dose.dcm", per_map="maps", influence="matrix.npz")
    for name in "dose.mha", "dose.nrrd", "maps/Dose_B0_CP000.mha":
        assert sitk.ReadImage(name).GetMetaData("BEAM3R_Field") == "0.35 T along +z"
    assert sitk.ReadImage("dose.nii.gz").GetMetaData("descrip").startswith("doserad2026-photon; 0.35 T along +z; lean")
    assert "BEAM3R_Field=0.35 T along +z" in pydicom.dcmread("dose.dcm").ImageComments
    assert "BEAM3R_Field=0.35 T along +z" in str(np.load("matrix.npz")["made_with"])
    assert sparse.load_npz("matrix.npz").shape == (8 * 12 * 12, 1)
    assert next(calculator.maps("plan.json")).GetMetaData("BEAM3R_Weights") == dose.GetMetaData("BEAM3R_Weights")


def test_a_changed_machine_does_not_pass_for_the_shipped_one():
    machine = replace(challenge_machine("photon"), upstream_air=False)
    stated = beam3r.DoseCalculator("ct", machine=machine).made_with("plan.json")["machine"]
    assert stated.startswith("doserad2026-photon (changed): ") and stated.endswith("in vacuum")


def test_a_name_stays_text():
    machine = replace(challenge_machine("photon"), name="ElementDataFile = \\ é")
    beam3r.DoseCalculator("ct", machine=machine).write("plan.json", "dose.mha")
    assert sitk.ReadImage("dose.mha").GetMetaData("BEAM3R_Machine").startswith("ElementDataFile = ? ?: ")


def test_a_jobs_stacks_and_log_say_it(capfd):
    command(f"run {Path(__file__).parents[1] / 'cases/proton-mri'} output")
    assert re.search("machine doserad2026-proton: .*; generator lean sct .*; device cpu", capfd.readouterr().out)
    for path in "images/stacked-radiation-dose-map-1/output.mha", "summed-dose/image-1.mha":
        (reader := sitk.ImageFileReader()).SetFileName(f"output/{path}")
        reader.ReadImageInformation()
        assert "in air with scatter share 0.6" in reader.GetMetaData("BEAM3R_Machine")
