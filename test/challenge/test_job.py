import numpy as np
import pytest
import SimpleITK as sitk

from beam3r.challenge.job import run_job
from beam3r.challenge.metadata import read_job
from beam3r.errors import InputError
from beam3r.geometry.grid import Image

# Slots are unrelated to images, and frames come out of order.
TWO_IMAGES = {4: [(10, 9, 1), (20, 0, 0), (30, 9, 0)], 1: [(40, 2, 0), (50, 2, 1, 1000)]}


def second_slices(path):
    return sitk.GetArrayFromImage(sitk.ReadImage(path))[..., 1, 0, 0].tolist()


def stack(output, socket):
    return output / f"images/stacked-radiation-dose-map-{socket}/output.mha"


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("particle", ["photon", "proton"])
def test_each_map_lands_in_its_frame_on_its_image(tmp_path, make_input, engines, validate, particle):
    root, output = make_input(TWO_IMAGES, particle), tmp_path / "output"
    run_job(read_job(root), engines[particle], output)
    assert [second_slices(stack(output, socket)) for socket in (1, 3, 10)] == [[100], [80, 0], [150, 50]]
    assert [second_slices(output / f"summed-dose/image-{socket}.mha") for socket in (2, 5)] == [80, 300]
    assert len(validate(root, output)) == 5


@pytest.mark.parametrize("summed", [True, False])
def test_nothing_of_an_earlier_job_remains(tmp_path, make_input, engines, validate, summed):
    run_job(read_job(make_input(TWO_IMAGES)), engines["proton"], tmp_path / "output")
    run_job(read_job(root := make_input({1: [(7, 5, 0)]})), engines["proton"], tmp_path / "output", summed=summed)
    assert validate(root, tmp_path / "output", summed) == [14]


class FakeGenerators:
    """The synthetic CT is three times the MR."""

    def __init__(self):
        self.regions, self.calls = [], 0

    def for_region(self, region):
        self.regions.append(region)
        return self.generate

    def generate(self, mr):
        self.calls += 1
        return Image(mr.grid, 3 * mr.values_zyx)


def test_each_mr_gets_one_synthetic_ct_from_its_regions_generator(tmp_path, make_input, engines, validate):
    root, generators = make_input(TWO_IMAGES, modality="mri", region="abdominal"), FakeGenerators()
    run_job(read_job(root), engines["proton"], tmp_path / "output", generators=generators)
    assert (generators.regions, generators.calls) == (["abdomen", "abdomen"], 2)
    assert sorted(validate(root, tmp_path / "output")) == [0, 150, 240, 300, 450]


def test_every_beam_is_checked_before_any_is_computed(tmp_path, make_input, engines):
    job = read_job(make_input({0: [(10, 0, 0)], 1: [(20, 1, 0), (300, 1, 1)]}))
    with pytest.raises(InputError, match=r"metadata\.json: \[1\]\.beams\[1\]\.rays\[0\]\.beamlets\[0\]: energy: too"):
        run_job(job, engines["proton"], tmp_path / "output")
    assert engines["proton"].computed == []
    assert not (tmp_path / "output").exists()


def test_an_image_that_the_engine_refuses_is_named(tmp_path, make_input, engines):
    with pytest.raises(InputError, match=r"image-1/1f0c\.mha: voxels: no patient"):
        run_job(read_job(make_input({0: [(10, 0, 0)]}, hu=-1000)), engines["proton"], tmp_path / "output")


def test_a_damaged_second_image_leaves_no_output(tmp_path, make_input, engines):
    job = read_job(make_input(TWO_IMAGES))
    job.images[1].path.write_bytes(job.images[1].path.read_bytes()[:-6])
    with pytest.raises(InputError, match=r"image-2/1f0c\.mha: .*truncated"):
        run_job(job, engines["proton"], tmp_path / "output")
    assert not (tmp_path / "output").exists()


def test_an_interrupted_job_stops_the_engine_and_keeps_the_old_output(tmp_path, make_input, engines):
    run_job(read_job(make_input({0: [(10, 0, 0)]})), engines["proton"], output := tmp_path / "output")
    before = contents(output)

    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        run_job(read_job(make_input(TWO_IMAGES)), engines["proton"], output, progress=interrupt)
    assert caught.traceback and engines["proton"].open_generators == 0  # the traceback keeps the generator alive
    assert contents(output) == before


def test_a_killed_job_would_leave_no_image(tmp_path, make_input, engines):
    seen = []
    engines["proton"].before_map = lambda number: seen.append(list((tmp_path / "output").rglob("*.mha")))
    run_job(read_job(make_input(TWO_IMAGES)), engines["proton"], tmp_path / "output")
    assert seen == [[]] * 5


def rewrite(path, change, compressed=True):
    image = sitk.ReadImage(path)
    changed = sitk.GetImageFromArray(change(sitk.GetArrayFromImage(image)), isVector=False)
    changed.CopyInformation(image)
    sitk.WriteImage(changed, path, compressed)


@pytest.mark.parametrize(
    ("damage", "rule"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(path.read_bytes() + b"0"), "CompressedDataSize"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4] + bytes(4)), "incorrect data check"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b"= -0.1", b"= -0.2")), "origin"),
        (lambda path: rewrite(path, np.copy, compressed=False), "not compressed"),
        (lambda path: rewrite(path, lambda values: values / 20), "cutoff"),
        (lambda path: rewrite(path, lambda values: values * np.nan), "NaN"),
        (lambda path: rewrite(path, lambda values: values * 2), "not the sum"),
        (lambda path: path.with_name("other.mha").touch(), "does not belong"),
    ],
)
def test_the_validator_notices_a_broken_stack(tmp_path, make_input, engines, validate, damage, rule):
    run_job(read_job(root := make_input({0: [(10, 0, 0)]})), engines["proton"], tmp_path / "output")
    damage(stack(tmp_path / "output", 1))
    with pytest.raises(Exception, match=rule):
        validate(root, tmp_path / "output")
