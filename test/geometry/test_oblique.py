"""Oblique images against upright ones, and against averages over many points in each voxel."""

import itertools

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.utils._python_dispatch import TorchDispatchMode

from beam3r.geometry import oblique
from beam3r.geometry.grid import Grid, Image, Patch, as_index, box_at
from beam3r.geometry.regrid import regridding

SPACINGS_MM = pytest.mark.parametrize(
    ("image_mm", "model_mm"), [((1, 1, 8), (2, 2, 2)), ((1, 1, 2.5), (1, 1, 3)), ((5, 5, 5), (2, 2, 2))]
)
TURNS_DEG = pytest.mark.parametrize("turn_deg", [(0.1, 0.1, 0.1), (5, 0, 0), (0, 0, 30), (44, 0, 0), (25, 35, 20)])


def turned(spacing_mm, turn_deg, size_mm=40):
    """A cube around the origin."""
    axes, count = Rotation.from_euler("xyz", turn_deg, degrees=True).as_matrix(), size_mm // np.array(spacing_mm)
    return Grid.from_axes(as_index(count[::-1]), axes, spacing_mm, axes @ (-(count - 1) / 2 * spacing_mm))


def supersampled(function, grid, step_mm):
    centres_mm = grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1))
    counts = np.ceil(np.divide(grid.spacing_xyz_mm, step_mm))
    offsets = np.array(list(itertools.product(*((np.arange(n) + 0.5) / n - 0.5 for n in counts))))
    return sum(function(centres_mm + grid.axes @ offset) for offset in offsets * grid.spacing_xyz_mm) / len(offsets)


def total(values, grid):
    return float(values.sum()) * np.prod(grid.spacing_xyz_mm)


def on_image(moves, image, values):
    start, found = moves.to_image((0, 0, 0), torch.tensor(values).float())
    return Patch(start, found.numpy()).expand(image)


@SPACINGS_MM
@TURNS_DEG
def test_a_narrow_dose_is_averaged_over_each_oblique_voxel(image_mm, model_mm, turn_deg):
    image = turned(image_mm, turn_deg)
    moves = regridding(image, model_mm)

    def dose(points_mm):  # as narrow as the model's grid can hold
        return np.exp(-(((points_mm - 0.3) / (np.multiply(model_mm, [1.5, 1.3, 1.2]))) ** 2).sum(-1) / 2)

    on_model = supersampled(dose, moves.grid, np.divide(model_mm, 3))
    found, expected = on_image(moves, image, on_model), supersampled(dose, image, min(model_mm) / 3)
    assert abs(found - expected).max() < 0.02 * expected.max()  # upright grids differ by up to 1.3 %
    assert total(found, image) == pytest.approx(total(on_model, moves.grid), rel=1e-4)


@SPACINGS_MM
@TURNS_DEG
def test_oblique_tissue_is_averaged_over_each_of_the_models_voxels(image_mm, model_mm, turn_deg):
    image = turned(image_mm, turn_deg)
    moves = regridding(image, model_mm)
    tissue = np.random.default_rng(0).integers(0, 2, image.shape_zyx).astype("f4")  # nothing but edges

    def nearest(points_mm):
        return tissue[tuple(np.moveaxis(np.rint(image.to_index(points_mm)).astype(int), -1, 0)[::-1])]

    found, start = moves.to_model(torch.tensor(tissue)).numpy(), as_index(np.array(moves.grid.shape_zyx) // 2 - 3)
    expected = supersampled(nearest, moves.grid.crop(start, (6, 6, 6)), np.divide(model_mm, 10))
    assert (found[box_at(start, (6, 6, 6))] - expected).std() < 0.1
    assert total(found, moves.grid) == pytest.approx(total(tissue, image), rel=1e-5)
    assert found.min() >= 0 and found.max() <= 1 + 1e-6


@SPACINGS_MM
@pytest.mark.parametrize("deg", [0.03, 0.1])
def test_a_small_tilt_changes_little_and_moves_none_of_the_models_voxels(image_mm, model_mm, deg):
    image, tilted = turned(image_mm, (0, 0, 0)), turned(image_mm, (deg, -deg, deg))
    upright, moves = regridding(image, model_mm), regridding(tilted, model_mm)
    start = moves.grid.to_index(upright.grid.origin_xyz_mm)[::-1]
    np.testing.assert_allclose(start, np.rint(start), atol=1e-9)
    box, rng = box_at(as_index(np.rint(start)), upright.grid.shape_zyx), np.random.default_rng(0)
    # No point moves further than this along an axis, and a random voxel differs from the next by 0.41 (RMS).
    limit = 0.41 * 40 * np.radians(deg) / min(model_mm)
    tissue = torch.tensor(rng.random(image.shape_zyx)).float()
    assert (moves.to_model(tissue)[box] - upright.to_model(tissue)).std() < limit
    dose = rng.random(moves.grid.shape_zyx)
    assert (on_image(moves, tilted, dose) - on_image(upright, image, dose[box]))[1:-1, 2:-2, 2:-2].std() < limit


def test_tiles_leave_no_seams(monkeypatch):
    image = turned((2, 2, 5), (25, 35, 20))
    tissue, found = torch.rand(image.shape_zyx, generator=torch.Generator().manual_seed(0)), []
    for cells in 1000, 12:
        monkeypatch.setattr(oblique, "TILE_CELLS", cells)
        moves = regridding(image, (2, 2, 2))
        found.append(moves.to_image((3, 4, 5), moves.to_model(tissue)[3:-6, 4:-5, 5:-4])[1])
    torch.testing.assert_close(*found, atol=1e-5, rtol=0)


def test_gradients_reach_the_models_dose():
    moves, generator = regridding(turned((1, 1, 8), (10, 20, 5)), (2, 2, 2)), torch.Generator().manual_seed(0)
    dose = torch.rand(4, 5, 6, dtype=torch.float64, generator=generator, requires_grad=True)
    assert torch.autograd.gradcheck(lambda dose: moves.to_image((9, 9, 9), dose)[1], dose, fast_mode=True)


def test_work_follows_the_box_and_never_waits_for_the_device():
    class Work(TorchDispatchMode):
        values = 0

        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            self.values += result.numel()
            return result

    work = []
    for size_mm in 200, 2000:
        moves = regridding(turned((1, 1, 4), (10, 20, 5), size_mm), (2, 2, 2))
        with Work() as counted:
            moves.to_image(as_index(np.array(moves.grid.shape_zyx) // 2), torch.empty(8, 8, 8, device="meta"))
        work.append(counted.values)
    assert work[1] < 1.3 * work[0]


def dose_in_water(engine, beam, grid):
    (patch,) = engine.maps(engine.prepare(Image(grid, np.zeros(grid.shape_zyx, np.int16))), [beam])
    return patch.expand(grid)


@pytest.mark.parametrize("z_mm", [-2.5, 1.5])
def test_a_slight_tilt_of_thick_slices_keeps_a_narrow_fields_dose(shipped, aim, z_mm):
    beam = aim("photon", 0, (0.0, 0.0, z_mm), tips_mm=(-2.5, 2.5), pairs=[40])
    upright, *tilted = (
        dose_in_water(shipped["photon"], beam, turned((2, 2, 8), (deg, 0, 0), 96)) for deg in (0, 0.02, 0.5)
    )
    assert abs(tilted[0] - upright).max() < 0.01 * upright.max()
    assert [dose.sum() for dose in tilted] == pytest.approx([upright.sum()] * 2, rel=0.005)


def test_a_slight_turn_keeps_a_bragg_peak(shipped, aim):
    upright, tilted = (
        dose_in_water(shipped["proton"], aim("proton", 0, energy_mev=70.0), turned((1, 1, 2.5), (0, 0, deg), 130))
        for deg in (0, 0.01)
    )
    assert tilted.max() == pytest.approx(upright.max(), rel=0.002)
    assert abs(tilted - upright).max() < 0.005 * upright.max()
