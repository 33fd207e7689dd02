"""No command or function replaces a file that it reads."""

import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import beam3r as api
from beam3r.io.plans import write_plan
from beam3r.paths import SHIPPED_WEIGHTS

TEST = Path(__file__).parents[1]
write_series = runpy.run_path(str(TEST / "support/dicom_series.py"))["write_series"]

JOB_IMAGE = "job/images/radiation-dose-calculation-source-ct-image-1/ct.mha"
MAP = "Dose_B0_R0_L0.mha"


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch, aim):
    monkeypatch.chdir(tmp_path)
    for folder in "weights", "cases/a/image", "cases/a/dose", "cases/b/image", "predicted/a", "masks":
        Path(folder).mkdir(parents=True)
    water = sitk.Image(8, 8, 4, sitk.sitkInt16)
    names = (
        "ct.mha",
        "ct.mhd",
        "detached.nhdr",
        "mask.nii",
        "masks/body.nii",
        "dose.mha",
        "reference.mha",
        f"predicted/a/{MAP}",
    )
    for name in *names, "cases/a/image/ct.mha", "cases/b/image/ct.mha", f"cases/a/dose/{MAP}":
        sitk.WriteImage(water + (name != "ct.mha"), name)
    Path("detached.nhdr").rename("detached.nrrd")
    for name in "plan.json", "cases/a/a.json", "cases/b/b.json":
        write_plan(name, [aim("proton", 0)])
    Path("names.json").write_text('{"1": "body"}')
    Path("machine.json").write_text('{"base": "doserad2026-proton"}')
    shutil.copy(SHIPPED_WEIGHTS / "proton.safetensors", "weights")
    shutil.copytree(TEST / "cases/proton-ct", "job")
    slices = write_series(Path("series"), np.zeros((4, 8, 8)), origin_mm=np.zeros(3), spacing_mm=(1, 1, 1))
    slices[0].rename("series/slice.dcm")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(
    ("arguments", "link", "source"),
    [
        ("dose ct.mha plan.json -o results/../ct.mha", None, None),
        ("dose series plan.json -o results/../series/slice.dcm", None, None),
        ("dose ct.mha plan.json -o new/../mask.nii --influence m.npz --influence-mask mask.nii", None, None),
        ("dose ct.mhd plan.json -o out.mha", "out.mha", "ct.raw"),
        ("dose detached.nrrd plan.json -o out.mha", "out.mha", "detached.raw"),
        ("dose series plan.json -o out.mha", "out.mha", "series/slice.dcm"),
        ("dose ct.mha plan.json -o out.mha --influence m.npz", "m.npz", "plan.json"),
        ("dose ct.mha plan.json -o out.mha --per-map maps", f"maps/{MAP}", "ct.mha"),
        ("dose ct.mha plan.json -o out.mha --weights weights", "out.mha", "weights/proton.safetensors"),
        ("dose cases -o out", "out/a.mha", "cases/b/image/ct.mha"),
        ("sct dose.mha -o new/../dose.mha", None, None),
        ("sct series -o out.mha", "out.mha", "series/slice.dcm"),
        ("report ct.mha dose.mha -o page.html --reference reference.mha", "page.html", "reference.mha"),
        ("report ct.mha dose.mha -o page.html --labels mask.nii --names names.json", "page.html", "names.json"),
        ("evaluate cases/a --json new/../cases/a/a.json", None, None),
        ("evaluate cases/a --json cases/a/image/ct.mha", None, None),
        (f"evaluate cases/a --json cases/a/dose/{MAP}", None, None),
        (f"evaluate cases predicted --json predicted/a/{MAP}", None, None),
        ("evaluate cases/a --labels ct.mhd --target 1 --json ct.raw", None, None),
        ("evaluate cases/a --weights weights --json weights/proton.safetensors", None, None),
        ("bench ct.mha --particle photon --plan plan.json --json plan.json", None, None),
        ("bench job --json job/stacked-proton-beam-level-metadata.json", None, None),
        ("run job out", "out/summed-dose/image-1.mha", JOB_IMAGE),
        ("run job out --machine machine.json", "out/summed-dose/image-1.mha", "machine.json"),
        ("dose ct.mha plan.json -o out.mha --machine machine.json", "out.mha", "machine.json"),
        ("evaluate cases/a --machine machine.json --json machine.json", None, None),
        ("bench job --machine machine.json --json machine.json", None, None),
        ("report ct.mha dose.mha -o page.html --plan plan.json --machine machine.json", "page.html", "machine.json"),
        ("report ct.mha dose.mha -o page.html --labels masks", "page.html", "masks/body.nii"),
        ("dose ct.mha plan.json -o masks/body.nii --influence m.npz --influence-mask masks", None, None),
        ("train cases/a --from weights -o new/../weights --steps 1 --validation-share 0", None, None),
    ],
)
def test_a_command_refuses_to_replace_its_input(beam3r, arguments, link, source):
    if link:
        Path(link).parent.mkdir(parents=True, exist_ok=True)
        Path(link).symlink_to(Path(source).absolute())
    before = contents()
    assert "would overwrite an input" in beam3r(*arguments.split())
    assert contents() == before


def test_the_demo_keeps_a_users_file_behind_a_new_folder(beam3r):
    Path("labels.mha").write_text("mine")
    assert "exists already" in beam3r("demo", "new/..")


def test_the_api_knows_its_inputs_from_another_working_folder(monkeypatch):
    before, calculator = contents(), api.DoseCalculator("ct.mha")
    with pytest.raises(api.InputError, match="would overwrite an input"):
        api.save_image(api.load_image("series"), "new/../series/slice.dcm", series="series")
    with monkeypatch.context() as patch, pytest.raises(api.InputError, match="would overwrite an input"):
        patch.chdir("cases")
        calculator.write("../plan.json", "../ct.mha")
    assert contents() == before


def test_a_dose_beside_the_slices_can_be_written_again():
    for gy in 1, 2:
        api.save_image(api.load_image("series") + gy, "series/dose.dcm", series="series")
    assert sitk.GetArrayFromImage(api.load_image("series/dose.dcm")) == pytest.approx(2)
