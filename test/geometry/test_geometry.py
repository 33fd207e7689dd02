import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from beam3r.engine.resampler import resample
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Patch
from beam3r.geometry.lattice import Axis, BeamFrame, Lattice
from beam3r.geometry.regrid import Orientation, regridding
from beam3r.physics.view import Anatomy, Term

seeded = settings(derandomize=True, deadline=None, max_examples=25)
seeds = st.integers(0, 2**32 - 1)


def random_grid(rng, direction):
    shape = tuple(rng.integers(5, 12, 3).tolist())
    return Grid(shape, tuple(rng.uniform(0.7, 4, 3)), tuple(rng.uniform(-200, 200, 3)), tuple(direction.ravel()))


def points_mm(grid):
    return grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1))


@seeded
@given(seeds)
def test_indices_and_millimetres_agree_with_simpleitk(seed):
    rng = np.random.default_rng(seed)
    grid, index = random_grid(rng, Rotation.random(random_state=rng).as_matrix()), rng.uniform(-5, 20, 3)
    image = sitk.Image(grid.shape_zyx[::-1], sitk.sitkUInt8)
    image.SetSpacing(grid.spacing_xyz_mm)
    image.SetOrigin(grid.origin_xyz_mm)
    image.SetDirection(grid.direction)
    point_mm = image.TransformContinuousIndexToPhysicalPoint(index.tolist())
    np.testing.assert_allclose(grid.to_mm(index), point_mm, atol=1e-9)
    np.testing.assert_allclose(grid.to_index(point_mm), index, atol=1e-9)


@pytest.mark.parametrize(
    "field, value", [("spacing_xyz_mm", (1, 0, 1)), ("origin_xyz_mm", (0, np.nan, 0)), ("direction", (1,) * 9)]
)
def test_impossible_grids_are_refused_by_name(field, value):
    with pytest.raises(InputError, match=field.split("_")[0]):
        Grid(**{"shape_zyx": (2, 2, 2), "spacing_xyz_mm": (1, 1, 1), field: value})


@seeded
@given(seeds)
def test_turning_an_image_upright_moves_no_voxel_and_is_undone(seed):
    rng = np.random.default_rng(seed)
    stored = random_grid(rng, np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3))
    orientation, values = Orientation(stored), (points_mm(stored) @ [1, 0.1, 0.01]).astype(np.float32)
    upright = orientation.from_stored(values)
    np.testing.assert_array_equal(orientation.grid.axes, np.eye(3))
    np.testing.assert_allclose(upright, points_mm(orientation.grid) @ [1, 0.1, 0.01], atol=1e-4)

    patch = Patch(*orientation.to_stored((1, 0, 2), upright[1:3, :4, 2:]))
    np.testing.assert_array_equal(patch.values_zyx, values[patch.box])


@pytest.mark.parametrize("tilt_deg, tolerance", [(0, 0.004), (17, 0.004)])
@pytest.mark.parametrize("spacing_mm", [(1.1, 0.9, 2.5), (3.0, 2.0, 1.25)])
def test_regridding_keeps_a_blob_in_place_and_brings_it_back(spacing_mm, tilt_deg, tolerance):
    direction = Rotation.from_euler("xz", [tilt_deg, tilt_deg], degrees=True).as_matrix()
    image = Grid(tuple(int(100 / s) for s in spacing_mm[::-1]), spacing_mm, (5, -7, 11), tuple(direction.ravel()))
    centre_mm = image.to_mm(np.divide(image.shape_zyx[::-1], 2.1))

    def blob(grid):
        return torch.tensor(np.exp(-((points_mm(grid) - centre_mm) ** 2).sum(-1) / (2 * 12**2))).float()

    moves = regridding(image, (2.0, 2.0, 2.0))
    on_model = moves.to_model(blob(image))
    centroid_mm = np.tensordot(on_model.numpy(), points_mm(moves.grid), 3) / float(on_model.sum())
    np.testing.assert_allclose(centroid_mm, centre_mm, atol=0.02)
    start, back = moves.to_image((2, 3, 1), blob(moves.grid)[2:, 3:, 1:])
    assert abs(Patch(start, back.numpy()).expand(image) - blob(image).numpy()).max() < tolerance


@seeded
@given(seeds, st.booleans())
def test_a_blob_keeps_its_place_and_mass_from_any_stored_grid_to_the_model_and_back(seed, oblique):
    rng = np.random.default_rng(seed)
    turned = np.eye(3)[rng.permutation(3)] * rng.choice([-1, 1], 3)
    direction = Rotation.random(random_state=rng).as_matrix() @ turned if oblique else turned
    spacing_mm = rng.uniform(1.5, 4, 3)
    shape = tuple((80 / spacing_mm[::-1]).astype(int).tolist())
    stored = Grid(shape, tuple(spacing_mm), tuple(rng.uniform(-200, 200, 3)), tuple(direction.ravel()))
    centre_mm = stored.to_mm(np.divide(shape[::-1], 2)) + rng.uniform(-3, 3, 3)
    values = np.exp(-((points_mm(stored) - centre_mm) ** 2).sum(-1) / (2 * 7**2)).astype(np.float32)

    orientation = Orientation(stored)
    moves = regridding(orientation.grid, (2.0, 2.0, 3.0))
    on_model = moves.to_model(torch.from_numpy(orientation.from_stored(values).copy()))
    start, back = moves.to_image((0, 0, 0), on_model)
    returned = Patch(*orientation.to_stored(start, back.numpy())).expand(stored)
    for weights, grid in (on_model.numpy(), moves.grid), (returned, stored):
        np.testing.assert_allclose(np.tensordot(weights, points_mm(grid), 3) / weights.sum(), centre_mm, atol=0.05)
        assert weights.sum() * np.prod(grid.spacing_xyz_mm) == pytest.approx((2 * np.pi * 7**2) ** 1.5, rel=0.005)


def test_an_axis_too_long_for_its_matrix_is_refused():
    with pytest.raises(InputError, match="1,000,000 voxels along one axis are more than the limit of 16,384"):
        regridding(Grid((10**6, 16, 16), (1.0, 1.0, 0.002)), (2.0, 2.0, 2.0))


@seeded
@given(seeds)
def test_a_point_keeps_its_place_from_patient_to_beam_frame_and_back(seed):
    rng = np.random.default_rng(seed)
    grid = Grid(
        (7, *rng.integers(50, 55, 2).tolist()), (*rng.uniform(0.9, 1.3, 2), 3.0), tuple(rng.uniform(-99, 99, 3))
    )
    centre_mm, angle = grid.to_mm([25.3, 24.6, 3]), rng.uniform(0, 2 * np.pi)
    values = torch.tensor(np.exp(-((points_mm(grid) - centre_mm) ** 2).sum(-1) / 32)).float()
    frame = BeamFrame(tuple(centre_mm + rng.uniform(-3, 3, 3)), (np.cos(angle), np.sin(angle)), rng.choice([-1, 1]))
    lattice = Lattice(frame, Axis.covering(-24, 24, 2), Axis.covering(-24, 24, 1.5), Axis(-2, 1, 12))
    start, back = resample([Term(lattice, Anatomy.of(values, grid).field.on(lattice))], grid)
    weights = Patch(start, back.numpy()).expand(grid)
    np.testing.assert_allclose(np.tensordot(weights, points_mm(grid), 3) / weights.sum(), centre_mm, atol=0.005)
    assert weights.sum() == pytest.approx(float(values.sum()), rel=1e-3)
