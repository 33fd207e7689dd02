import json
import subprocess
import sys

import pytest

from beam3r.cli import main
from beam3r.errors import InputError
from beam3r.io.images import write_image
from beam3r.io.plans import write_plan
from beam3r.report.structures import read_names


@pytest.fixture
def folder(tmp_path, phantom, aim, monkeypatch):
    (folder := tmp_path / "Doe, Jane").mkdir()
    monkeypatch.chdir(folder)
    for name, image in ("ct.mha", phantom.ct), ("dose.nrrd", phantom.dose), ("labels.nii.gz", phantom.labels):
        write_image(name, image)
    write_plan("plan.json", [aim("photon", 0)])
    (folder / "names.json").write_text('{"7": "moelle \\u00e9pini\\u00e8re"}')
    return folder


def test_a_page_needs_no_heavy_library_and_names_no_folder(folder):
    files = "ct.mha dose.nrrd --plan plan.json --labels labels.nii.gz --names names.json --reference dose.nrrd"
    arguments = [word if word.startswith("-") else folder / word for word in files.split()]
    command = [sys.executable, "-X", "importtime", "-m", "beam3r", "report", *arguments, "--no-gamma", "-o", "a.html"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert not imported & {"torch", "matplotlib"}
    page = (folder / "a.html").read_text()
    assert json.dumps("moelle épinière") in page and "labels.nii.gz" in page and "Jane" not in page


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("ct.mha dose.nrrd -o ct.mha", "ct.mha: a report's name must end in .html"),
        ("dose.nrrd ct.mha -o old.html", "ct.mha: voxels: values run from -1000 to 0, but a dose is not negative"),
        ("ct.mha dose.nrrd -o old.html --labels dose.nrrd", "dose.nrrd: voxels: a label map holds whole numbers"),
        ("ct.mha dose.nrrd -o old.html --names names.json", "names.json: --names needs a label map"),
        ("ct.mha dose.nrrd -o old.html --labels labels.nii.gz --target 2", "no structure has the label 2"),
        ("ct.mha dose.nrrd -o old.html --plan names.json", "names.json: beams: expected"),
        ("ct.mha dose.nrrd -o old.html --prescription 0", "prescription: expected a positive dose in Gy"),
        ("ct.mha dose.nrrd -o new/page.html --reference mc.mha", "mc.mha: no such file"),
    ],
)
def test_bad_arguments_are_refused_and_change_no_file(folder, arguments, cause):
    (folder / "old.html").write_text("old")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(SystemExit, match=cause):
        main(["report", *arguments.split()])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text", ['{"1": "rate é", "by": "x"}', '{"other": {"1": "foie"},\r\n "case.2": {"1": "rate é"}}']
)
def test_names_are_read_flat_or_under_the_label_maps_name(tmp_path, text, encoding):
    (tmp_path / "names.json").write_text(text, encoding)
    assert read_names(tmp_path / "names.json", tmp_path / "case.2.nii.gz") == {1: "rate é"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"a": {"1": "liver"}, "b": {"1": "heart"}}', "case: missing; the file has names for 'a', 'b'"),
        ('{"liver": 1}', "expected names by label"),
        ('{"1": null}', "1: expected a valid string"),
        ('["liver"]', "expected names by label"),
        ('{"1": "liver", "1": "heart"}', "two values"),
    ],
)
def test_unclear_names_are_refused(tmp_path, text, cause):
    (tmp_path / "names.json").write_text(text)
    with pytest.raises(InputError, match=f"names.json: .*{cause}"):
        read_names(tmp_path / "names.json", tmp_path / "case.mha")
