"""Which patient position counts, when the series, the plan or both state one."""

import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

from beam3r import DoseCalculator, InputError, load_image, save_image

write_series = runpy.run_path(Path(__file__).parents[1] / "support/dicom_series.py")["write_series"]


@pytest.fixture
def series(tmp_path):
    def write(position):
        hu = np.pad(np.zeros((12, 14, 14), int), [(0, 0), (1, 1), (1, 1)], constant_values=-1024)
        grid = {"origin_mm": np.array([-30, -30, -22]), "spacing_mm": (4, 4, 4)}
        write_series(tmp_path / "ct", hu, **grid, PatientPosition=position)
        return tmp_path / "ct"

    return write


@pytest.fixture
def point(aim):
    """Open on the gantry's side of the isocentre."""
    return aim("photon", 0, pairs=[42])


def is_towards_the_head(dose):
    return sitk.GetArrayFromImage(dose).sum((1, 2)).argmax() >= 6


@pytest.mark.parametrize(
    ("scanned", "planned", "head_first", "stated"),
    [
        ("HFS", None, True, None),
        ("", None, True, None),
        ("FFS", None, False, "FFS"),
        ("", "FFP", False, "FFP"),
        ("HFDL", "HFDL", True, "HFDL"),
        ("HFS", "FFS", False, "FFS, scanned HFS"),
        ("FFS", "HFS", True, "HFS, scanned FFS"),
    ],
)
def test_the_plan_counts_before_the_series_and_the_output_says_so(
    series, point, tmp_path, scanned, planned, head_first, stated
):
    written = DoseCalculator(series(scanned)).write([replace(point, patient_position=planned)], tmp_path / "dose.mha")
    assert is_towards_the_head(sitk.ReadImage(tmp_path / "dose.mha")) == head_first
    assert written.made_with.get("position") == stated
    assert (f"position {stated};" in str(written)) == (stated is not None)


def test_a_plan_cannot_roll_the_scanned_patient_over(series, point):
    with pytest.raises(InputError, match=r"entry 0: patient_position: the plan has HFP, .*PatientPosition is HFS"):
        DoseCalculator(series("HFS")).dose([replace(point, patient_position="HFP")])


@pytest.mark.parametrize("name", ["ct.mha", "ct.nii.gz", "ct.nrrd"])
def test_the_position_survives_loading_and_saving(series, point, tmp_path, name):
    save_image(load_image(series("FFS")), tmp_path / name)
    assert not is_towards_the_head(DoseCalculator(tmp_path / name).dose([point]))


def test_the_position_is_read_from_itks_own_metadata(series, point):
    image = load_image(series(""))
    image.SetMetaData("0018|5100", "FFS ")
    assert not is_towards_the_head(DoseCalculator(image).dose([point]))
