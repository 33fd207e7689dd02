"""Reading an RT Dose: where its frames lie, what it holds, and whose it is."""

import json
import re
import runpy
import tarfile
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom import Dataset

from beam3r.cli import main
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_image, write_image

TEST = Path(__file__).parents[1]
CLINICAL = TEST.parents[1] / "shared/data/clinical"
write_rtdose = runpy.run_path(str(TEST / "support/rtdose_file.py"))["write_rtdose"]
write_series = runpy.run_path(str(TEST / "support/dicom_series.py"))["write_series"]
ORIGIN_MM, SPACING_MM = (-5.0, -6.0, 20.0), (2.0, 3.0, 2.5)
DOSE_GY = np.random.default_rng(0).uniform(1, 2, (4, 5, 6))


def write(path, dose_gy=DOSE_GY, **fields):
    return write_rtdose(path, dose_gy, ORIGIN_MM, SPACING_MM, **fields)


def slices_z_mm(image):
    return image.grid.to_mm(np.arange(image.grid.shape_zyx[0])[:, None] * [0, 0, 1])[:, 2]


@pytest.mark.parametrize(
    ("offsets_mm", "row", "z_mm", "step_mm"),
    [
        ([0, 5, 7.5, 10], 1, [20, 25, 27.5, 30], 2.5),
        ([0, 3, 5.5, 8], 1, [20, 23, 25.5, 28], 0.5),
        ([0, -2, -4, -8], 1, [20, 18, 16, 12], 2),
        ([20, 22, 24, 28], 1, [20, 22, 24, 28], 2),
        ([0, 2, 4, 8], -1, [20, 18, 16, 12], 2),
        ([20, 22, 24, 26], -1, [20, 22, 24, 26], 2),
    ],
    ids=["uneven", "no common gap", "descending", "absolute", "feet first", "feet first and absolute"],
)
def test_each_frame_keeps_its_place_and_dose(tmp_path, offsets_mm, row, z_mm, step_mm):
    fields = {"GridFrameOffsetVector": offsets_mm, "ImageOrientationPatient": [row, 0, 0, 0, 1, 0]}
    dose = read_image(write(tmp_path / "dose.dcm", **fields))
    assert dose.grid.spacing_xyz_mm == (2, 3, step_mm)
    assert sorted(slices_z_mm(dose)[dose.own_slices]) == sorted(z_mm)
    order = np.argsort(z_mm)
    expected_gy = np.interp(slices_z_mm(dose), np.take(z_mm, order), DOSE_GY[order, 1, 2])
    np.testing.assert_allclose(dose.values_zyx[:, 1, 2], expected_gy, rtol=1e-6)


def test_rounded_offsets_are_even(tmp_path):
    dose = read_image(write(tmp_path / "dose.dcm", GridFrameOffsetVector=[0, 1.2, 2.5, 3.8]))
    np.testing.assert_allclose(dose.values_zyx, DOSE_GY, rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "thickness_mm"),
    [({"SliceThickness": 4}, 4), ({"NumberOfFrames": None, "GridFrameOffsetVector": None}, 2)],
)
def test_a_single_frame_is_one_slice(tmp_path, fields, thickness_mm):
    dose = read_image(write(tmp_path / "dose.dcm", DOSE_GY[:1], **fields))
    assert dose.grid == Grid((1, 5, 6), (2, 3, thickness_mm), ORIGIN_MM)
    np.testing.assert_allclose(dose.values_zyx, DOSE_GY[:1], rtol=1e-6)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"DoseType": "ERROR"}, "DoseType: .* 'ERROR', which is the difference"),
        ({"DoseUnits": "RELATIVE"}, "DoseUnits: expected GY"),
        ({"DoseGridScaling": 0}, "DoseGridScaling: expected a positive"),
        ({"GridFrameOffsetVector": [0, 2, 2, 4]}, "GridFrameOffsetVector: two frames"),
        ({"GridFrameOffsetVector": [0, 2, 4]}, "GridFrameOffsetVector: .* expected 4 numbers"),
        ({"GridFrameOffsetVector": [-4, -2, 0, 2]}, "GridFrameOffsetVector: it starts at -4"),
        ({"GridFrameOffsetVector": [0, 0.02, 1, 1e9]}, "GridFrameOffsetVector: even spacing would take"),
        ({"Rows": None, "PixelData": None, "DVHSequence": [Dataset()]}, "PixelData: .* only dose-volume histograms"),
    ],
)
def test_what_is_no_dose_in_gray_on_a_grid_is_refused(tmp_path, fields, cause):
    with pytest.raises(InputError, match=f"dose.dcm: {cause}"):
        read_image(write(tmp_path / "dose.dcm", **fields))


@pytest.mark.parametrize("name", ["cube-10x", "proton-ramps"])
def test_planning_systems_files_hold_their_dose_where_the_standard_puts_it(tmp_path, name):
    if not (archive := CLINICAL / f"{name}.tar.xz").is_file():
        pytest.skip("needs the clinical data")
    with tarfile.open(archive) as files:
        files.extractall(tmp_path, filter="data")
    paths = list(tmp_path.rglob("RD*.dcm"))
    assert len(paths) == 3
    for path in paths:
        dose, file = read_image(path), pydicom.dcmread(path)
        frame, row, column = np.unravel_index(file.pixel_array.argmax(), file.pixel_array.shape)
        along_row, along_column = np.reshape(file.ImageOrientationPatient, (2, 3))
        steps_mm = column * file.PixelSpacing[1], row * file.PixelSpacing[0], file.GridFrameOffsetVector[frame]
        point_mm = np.c_[along_row, along_column, np.cross(along_row, along_column)] @ steps_mm
        x, y, z = np.rint(dose.grid.to_index(point_mm + np.array(file.ImagePositionPatient))).astype(int)
        assert dose.values_zyx[z, y, x] == pytest.approx(file.pixel_array.max() * file.DoseGridScaling)
        assert (dose.dose_type, dose.summation_type) == (file.DoseType, file.DoseSummationType)
        assert len(dose.beam_numbers) == (file.DoseSummationType == "BEAM")


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Gives the page's content, or else the line that refused it."""
    monkeypatch.chdir(tmp_path)
    write_series(Path("ct"), np.zeros(DOSE_GY.shape), origin_mm=np.array(ORIGIN_MM), spacing_mm=SPACING_MM)
    grid = Grid(DOSE_GY.shape, SPACING_MM, ORIGIN_MM)
    write_image("ct.mha", Image(grid, np.zeros(grid.shape_zyx)))
    write_image("dose.mha", Image(grid, DOSE_GY))
    write("dose.dcm")

    def report(arguments):
        with pytest.raises(SystemExit) as ended:
            main(["report", *arguments.split(), "--no-gamma", "-o", "page.html"])
        if ended.value.code:
            assert not Path("page.html").exists()
            return ended.value.code
        text = Path("page.html").read_text("utf-8")
        Path("page.html").unlink()
        return json.loads(re.search('application/json">(.*?)</script>', text)[1])

    return report


def total_percent(page):
    return next(figure["value"] for figure in page["figures"] if figure["name"] == "Total dose")


@pytest.mark.parametrize(
    ("fields", "keyword"),
    [
        ({"PatientID": "QA-8"}, "PatientID"),
        ({"PatientID": None, "PatientName": "Doe^Jane"}, "PatientName"),
        ({"FrameOfReferenceUID": "1.2.3.9"}, "FrameOfReferenceUID"),
    ],
)
def test_another_patients_or_frames_dose_is_refused(report, fields, keyword):
    write("other.dcm", **fields)
    write("dose.dcm", PatientName="Phantom")
    assert f"other.dcm: {keyword}: differs from that of ct," in report("ct other.dcm")
    assert f"other.dcm: {keyword}: differs from that of ct," in report("ct dose.mha --reference other.dcm")
    assert f"other.dcm: {keyword}: differs from that of dose.dcm," in report("ct.mha dose.dcm --reference other.dcm")
    write("mask.dcm", np.ones(DOSE_GY.shape), **fields)
    assert f"mask.dcm: {keyword}: differs" in report("ct dose.mha --labels mask.dcm")


def test_blank_identities_and_other_spellings_are_no_other_patient(report):
    write("blank.dcm", PatientID="", FrameOfReferenceUID=None)
    write("spelled.dcm", PatientID="", PatientName="FANTÔME^EAU^^^", SpecificCharacterSet="ISO_IR 192")
    assert total_percent(report("ct blank.dcm --reference spelled.dcm")) == 100


def test_an_effective_dose_compares_with_a_physical_one_only_through_its_rbe(report):
    write("rbe.dcm", 1.1 * DOSE_GY, DoseType="EFFECTIVE")
    for doses in "dose.mha --reference rbe.dcm", "rbe.dcm --reference dose.dcm":
        assert re.search("rbe.dcm: DoseType: it is EFFECTIVE .* --rbe 1.1", report(f"ct {doses}"))
        page = report(f"ct {doses} --rbe 1.1")
        assert total_percent(page) == pytest.approx(100) and "divided by 1.1" in page["notes"][0]
    page = report("ct rbe.dcm --reference rbe.dcm")
    assert page["level_gy"] == pytest.approx(1.1 * DOSE_GY.max()) and "in Gy (RBE)" in page["notes"][0]
    assert "rbe: applies only" in report("ct dose.dcm --rbe 1.1")
    assert "rbe: expected a positive" in report("ct rbe.dcm --rbe 0")


@pytest.mark.parametrize(
    ("summation", "held"),
    [
        ("BEAM", "only beam 2 of a plan"),
        ("FRACTION_SESSION", "a single fraction"),
        ("MULTI_PLAN", "the sum of several plans"),
        ("NEW", "an unknown part of a treatment"),
    ],
)
def test_a_dose_that_is_not_one_plans_says_what_it_is(report, capfd, summation, held):
    plan, group, beam = Dataset(), Dataset(), Dataset()
    plan.ReferencedFractionGroupSequence, group.ReferencedBeamSequence, beam.ReferencedBeamNumber = [group], [beam], 2
    write("part.dcm", DoseSummationType=summation, ReferencedRTPlanSequence=[plan])
    note = f"The reference holds {held} (DoseSummationType {summation})."
    assert report("ct dose.dcm --reference part.dcm")["notes"] == [note]
    assert note in " ".join(capfd.readouterr().out.split())
