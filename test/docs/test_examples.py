"""Runs the demo, and then the manual's commands and programs on its files, as a reader would."""

import re
import runpy
import shlex
import shutil
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk

import beam3r
from beam3r.cli import main
from beam3r.io.plans import write_plan

ROOT = Path(__file__).parents[2]
NEED_A_SERVER = "beam3r serve", "--scheduler"  # test/cli and test/cohort start those


def values(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))


def command(line):
    with pytest.raises(SystemExit) as caught:
        main(shlex.split(line, comments=True)[1:])
    return caught.value.code


def follow(page):
    """Run a page's `beam3r` commands and its Python in order, and return the names that the Python left."""
    names, count = {}, 0
    for language, text in re.findall(r"^```(sh|python)\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S):
        if language == "python":
            exec(compile(text, page, "exec"), names)
            count += 1
        for line in text.splitlines() if language == "sh" else ():
            if line.startswith("beam3r ") and not any(words in line for words in NEED_A_SERVER):
                assert command(line) == 0, line
                count += 1
    assert count > 2
    return names


@pytest.fixture(scope="module")
def home(tmp_path_factory, aim):
    """A folder with the reader's own files, in which the quick start has been followed."""
    with chdir(folder := tmp_path_factory.mktemp("reader")):
        z, y, x = np.mgrid[-12:12, -32:32, -32:32] * 2.0
        radius_mm = np.hypot(x, y)
        hu = np.where(radius_mm < 50, 0, -1000)
        mr = np.select([radius_mm < 42, radius_mm < 50], [300, 700], 10) + np.random.default_rng(0).normal(
            0, 5, z.shape
        )
        geometry = {"origin_mm": (-64, -64, -24), "spacing_mm": (2, 2, 2)}
        runpy.run_path(str(ROOT / "test/support/dicom_series.py"))["write_series"](Path("ct-series"), hu, **geometry)
        ct = beam3r.load_image("ct-series")
        for name, array in {"mr.mha": abs(mr), "labels.mha": (np.hypot(radius_mm, z) < 8).astype("u1")}.items():
            (image := sitk.GetImageFromArray(array)).CopyInformation(ct)
            sitk.WriteImage(image, name)
        write_plan("plan.json", [aim("photon", 0)])

        beam3r.save_image(ct, "cases/1THB016/image/ct.mha")
        shutil.copy("labels.mha", "cases/1THB016/image")
        shutil.copy("plan.json", "cases/1THB016/1THB016.json")
        for maps in "cases/1THB016/dose", "maps/1THB016":
            beam3r.DoseCalculator(ct).write("plan.json", "sum.mha", per_map=maps)
        Path("test").symlink_to(ROOT / "test")
        follow("quick-start.md")
    return folder


@pytest.fixture(autouse=True)
def at_home(home, monkeypatch):
    monkeypatch.chdir(home)


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_the_demo_treats_its_target_and_spares_the_cord(particle):
    dose, labels = values(f"demo/{particle}-dose.mha"), values("demo/labels.mha")
    np.testing.assert_allclose(np.percentile(dose[labels == 1], [5, 95]), 2, rtol=0.07)
    assert dose[labels == 3].max() < {"photon": 1, "proton": 0.02}[particle]
    assert "Spinal cord" in Path(f"demo/{particle}-report.html").read_text()


def test_the_demos_plan_gives_the_demos_dose():
    dose = beam3r.DoseCalculator("demo/phantom.mha").dose("demo/photon-plan.json")
    np.testing.assert_allclose(sitk.GetArrayFromImage(dose), values("demo/photon-dose.mha"), atol=2e-4)


def test_the_demo_overwrites_nothing():
    Path("mine").mkdir()
    (plan := Path("mine/proton-plan.json")).write_text("mine")
    assert "proton-plan.json: exists already" in command("beam3r demo mine")
    assert list(plan.parent.iterdir()) == [plan] and plan.read_text() == "mine"


def test_the_api_page_optimises_the_spots_and_the_leaves():
    names = follow("api.md")
    assert 1.85 < names["d95_gy"] < names["d5_gy"] < 2.15
    assert names["losses"][-1] < 0.6 * names["losses"][0]
    assert names["dose_gy"].detach()[names["inside"]].quantile(0.05) > 1.8


def test_the_machines_page():
    assert follow("machines.md")["made_with"]["field"] == "0 T"
    assert (
        "share 1"
        in beam3r.DoseCalculator("ct-series", weights="my-weights").made_with("demo/proton-plan.json")["machine"]
    )


def test_the_command_line_page():
    follow("command-line.md")
    assert values("doses/1THB016.mha").max() > 0


def test_the_evaluation_page():
    assert follow("evaluation.md")["scores"]["beam_mae"] == pytest.approx(0, abs=1e-6)


def test_an_mr_gives_the_dose_of_its_synthetic_ct_alone_and_in_a_data_set():
    shutil.copy("mr.mha", "cases/1THB016/image")
    calculator = beam3r.DoseCalculator(sitk.ReadImage("mr.mha"), modality="mr")
    expected = sitk.GetArrayFromImage(beam3r.DoseCalculator(calculator.ct()).dose("plan.json"))
    assert expected.max() > 0
    assert command("beam3r dose mr.mha plan.json -o alone.mha --modality mr --region thorax") == 0
    assert command("beam3r dose cases -o from-mr --modality mr") == 0
    for path in "alone.mha", "from-mr/1THB016.mha":
        np.testing.assert_allclose(values(path), expected, atol=1e-4 * expected.max())


def test_neither_modality_passes_for_the_other():
    assert "an MR image" in command("beam3r dose mr.mha plan.json -o no.mha")
    assert "not an MR image" in command("beam3r dose demo/phantom.mha plan.json -o no.mha --modality mr")
    assert not Path("no.mha").exists()
