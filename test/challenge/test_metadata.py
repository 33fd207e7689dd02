import json
import shutil
from pathlib import Path

import pytest

from beam3r.challenge.metadata import read_job
from beam3r.errors import InputError
from beam3r.io.plans import read_plan

CASES = Path(__file__).parents[1] / "cases"
FIRST_SOCKET = "images/radiation-dose-calculation-source-ct-image-1"


@pytest.mark.parametrize("modality", ["ct", "mri"])
@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_a_sample_job_holds_the_beams_of_its_plan(particle, modality):
    job = read_job(CASES / f"{particle}-{modality}")
    assert job.task == f"{particle}-{modality}"
    plan = read_plan(CASES / f"{particle}-plan.json")
    assert [request.beam for request in job.images[0].maps] == [planned.beam for planned in plan]


def test_the_file_order_is_kept_across_interleaved_stacks(make_input):
    job = read_job(make_input({0: [(1, 5, 0), (2, 3, 0), (3, 5, 1), (4, 3, 1)]}))
    assert [request.beam.energy_mev for request in job.images[0].maps] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ({0: [(1, 0, 0), (2, 0, 0)]}, "beams[1].rays[0].beamlets[0].output_info: idx_in_output 0 of output_file_idx 0"),
        ({0: [(1, 0, 0), (2, 0, 2)]}, "idx_in_output is 2, but no map has 1 in output_file_idx 0"),
        ({0: [(1, 4, 1)]}, "idx_in_output is 1, but no map has 0 in output_file_idx 4"),
        ({0: [(1, 0, 0)], 3: [(2, 0, 1)]}, "output_file_idx 0 gets maps of both image_file_idx 0 and 3"),
        ({0: [(1, 10, 0)]}, "output_info.output_file_idx: expected less than 10, got 10"),
        ({0: [(1, 0, -1)]}, "output_info.idx_in_output: expected greater than or equal to 0"),
        ({0: [(1, 0, 0, -1e-6)]}, "output_info.minimum_cutoff: expected greater than or equal to 0"),
        ({10: [(1, 0, 0)]}, "[0].image_file_idx: expected less than 10"),
        ({}, "no control points or beamlets"),
    ],
)
def test_bad_metadata_is_refused_by_field(make_input, images, message):
    with pytest.raises(InputError, match=r"^.*stacked-proton-beam-level-metadata\.json: .*$") as caught:
        read_job(make_input(images))
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("named", "region"),
    [("thoracic", "thorax"), ("Thorax", "thorax"), ("abdominal", "abdomen"), ("head", None), (None, None)],
)
def test_an_mr_job_is_detected_with_its_region(make_input, named, region):
    job = read_job(make_input({0: [(1, 0, 0)]}, modality="mri", region=named))
    assert (job.task, job.images[0].modality, job.images[0].region) == ("proton-mri", "mri", region)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "no such input folder"),
        (lambda root: (root / "stacked-proton-beam-level-metadata.json").unlink(), "found neither"),
        (lambda root: (root / "stacked-photon-beam-level-metadata.json").touch(), "found both"),
        (lambda root: shutil.rmtree(root / FIRST_SOCKET), "image-1: no such folder"),
        (lambda root: (root / FIRST_SOCKET / "1f0c.mha").unlink(), "expected one image, found 0"),
        (lambda root: (root / FIRST_SOCKET / "second.mha").touch(), "expected one image, found 2"),
    ],
)
def test_a_bad_layout_is_refused(make_input, damage, message):
    damage(root := make_input({0: [(1, 0, 0)]}))
    with pytest.raises(InputError, match=message):
        read_job(root)


def test_hidden_files_and_unused_sockets_do_not_matter(make_input):
    root = make_input({0: [(1, 0, 0)], 1: []})
    (root / FIRST_SOCKET / "._1f0c.mha").touch()
    shutil.rmtree(root / FIRST_SOCKET.replace("-1", "-2"))
    assert [image.path.name for image in read_job(root).images] == ["1f0c.mha"]


@pytest.mark.parametrize("depth", range(4))
def test_the_platform_may_add_keys_unless_they_plainly_change_the_dose(make_input, depth):
    expected = read_job(root := make_input({0: [(1, 0, 0)]}))
    (entry,) = images = json.loads(expected.metadata_path.read_text())
    for name in ["beams", "rays", "beamlets"][:depth]:
        (entry,) = entry[name]

    def read_with(**keys):
        entry.update(keys)
        expected.metadata_path.write_text(json.dumps(images))
        return read_job(root)

    assert read_with(site="Munich", couch_angle=0) == expected
    with pytest.raises(InputError, match="'range_shifter' is 40, but this accessory is not modelled"):
        read_with(range_shifter=40)
