"""Gamma, voxel by voxel, against the challenge's call of pymedphys and against cases worked out by hand."""

import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

from beam3r.evaluation.gamma import GammaCriteria, gamma_passes
from beam3r.geometry.grid import Grid, Image

GRID = Grid((6, 9, 11), (1.1, 1.7, 2.9), (3.0, -4.0, 5.0))
CRITERIA = GammaCriteria(), GammaCriteria(3, 2, local=False), GammaCriteria(2, 3, cutoff_percent=70)


def axes_mm(grid):
    axes = zip(grid.shape_zyx, grid.spacing_xyz_mm[::-1], grid.origin_xyz_mm[::-1], strict=True)
    return tuple(origin + step * np.arange(count) for count, step, origin in axes if count > 1)


def field(grid, shift_mm=0.0):
    x, y, z = np.moveaxis(grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)), -1, 0)
    return 0.7 + 0.3 * np.sin((x + shift_mm) / 3) * np.cos((y - shift_mm) / 7) + 0.1 * np.sin(z / 5)


def assert_as_in(pymedphys, reference, dose, criteria):
    gamma = pymedphys.gamma(
        axes_mm(reference.grid),
        reference.values_zyx.squeeze(),
        axes_mm(dose.grid),
        dose.values_zyx.squeeze(),
        criteria.dose_percent,
        criteria.distance_mm,
        lower_percent_dose_cutoff=criteria.cutoff_percent,
        interp_fraction=10,
        max_gamma=2,
        local_gamma=criteria.local,
        global_normalisation=1.0,
    )
    scored, passed = gamma_passes(reference, dose, 1.0, criteria)
    assert 0.05 < passed[scored].mean() < 0.95
    np.testing.assert_array_equal(scored.squeeze(), ~np.isnan(gamma))
    np.testing.assert_array_equal(passed.squeeze(), gamma <= 1)


@pytest.mark.parametrize("criteria", CRITERIA, ids=str)
@pytest.mark.parametrize("noise", [0, 0.03])
@pytest.mark.parametrize("shape", [(4, 7, 9), (1, 13, 17), (13, 1, 17), (1, 1, 90)], ids=str)
def test_the_same_voxels_pass_as_in_pymedphys(pymedphys, shape, noise, criteria):
    grid = Grid(shape, GRID.spacing_xyz_mm, GRID.origin_xyz_mm)
    dose = 1.03 * field(grid, 1.3 * criteria.distance_mm) + np.random.default_rng(0).normal(0, noise, shape)
    assert_as_in(pymedphys, Image(grid, field(grid)), Image(grid, dose), criteria)


@pytest.mark.parametrize("criteria", CRITERIA, ids=str)
def test_also_on_a_finer_grid_with_other_nodes(pymedphys, criteria):
    fine = Grid((15, 21, 23), (0.7, 0.9, 1.2), (2.2, -4.3, 4.6))
    rough = ndimage.gaussian_filter(np.random.default_rng(1).normal(0, 0.1, fine.shape_zyx), 1)
    dose = Image(fine, 1.12 * field(fine, 1.3 * criteria.distance_mm) + rough)
    assert_as_in(pymedphys, Image(GRID, field(GRID)), dose, criteria)


def test_an_edge_passes_up_to_the_distance_criterion_itself():
    grid = Grid((3, 3, 12), (1.0, 1.0, 1.0))
    reference, dose = (Image(grid, np.where(np.indices(grid.shape_zyx)[2] < edge, 1.0, 0.5)) for edge in (7, 4))
    _, passed = gamma_passes(reference, dose, 1.0, GammaCriteria(1, 2))
    assert (passed == (np.arange(12) != 6)).all()  # column 6 is 3 mm from the last that holds 1 Gy


def test_gamma_needs_neither_pymedphys_nor_pytorch():
    program = """
import sys
sys.modules.update(pymedphys=None, torch=None)
import numpy as np
from beam3r.evaluation.gamma import Grid, GammaCriteria, gamma_pass_percent
print(gamma_pass_percent(np.ones((1, 1, 2)), np.array([[[1, 2]]]), Grid((1, 1, 2), (9, 9, 9)), 1, GammaCriteria()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "50.0"
