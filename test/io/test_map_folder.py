import shutil
from pathlib import Path

import pytest
import SimpleITK as sitk

from beam3r import DoseCalculator, InputError, PlannedBeam


@pytest.fixture
def write(tmp_path, monkeypatch, aim):
    """Writes a map for each letter, and gives what the folder then holds."""
    monkeypatch.chdir(tmp_path)
    calculator = DoseCalculator(sitk.Image(8, 8, 4, sitk.sitkInt16))

    def write(names, output="sum.mha", energy_mev=40.0):
        plan = [PlannedBeam(name, aim("proton", 0, energy_mev=energy_mev)) for name in names]
        calculator.write(plan, output, per_map="maps")
        return "".join(sorted(path.stem for path in Path("maps").iterdir()))

    assert write("abc") == "abc"
    return write


@pytest.mark.parametrize(
    ("names", "output", "left"),
    [("a", "sum.mha", "a"), ("x", "sum.mha", "x"), ("ax", "other.mha", "ax"), ("x", "other.mha", "abcx")],
)
def test_an_earlier_runs_maps_go_once_any_part_of_it_is_replaced(write, names, output, left):
    assert write(names, output) == left


def test_the_users_files_stay(write):
    shutil.copy("maps/b.mha", "maps/d.mha")
    sitk.WriteImage(sitk.ReadImage("maps/c.mha"), "maps/c.mha", useCompression=True)
    Path("maps/e.mha").write_text("mine")
    Path("maps/f.mha").mkdir()
    assert write("a") == "acdef"


def test_a_failed_run_removes_nothing(write):
    with pytest.raises(InputError, match="energy"):
        write("a", energy_mev=900.0)
    assert len(list(Path("maps").iterdir())) == 3
