"""Two samplings of one analytic field, on grids that differ in spacing, extent and orientation."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation
from scipy.special import erf

from beam3r.errors import InputError
from beam3r.evaluation.comparison import Comparison
from beam3r.evaluation.gamma import GammaCriteria
from beam3r.geometry.grid import Grid, Image
from beam3r.io.identity import Identity, RtDose

FINE = Grid((33, 17, 33), (1.0, 1.0, 1.0), (-16.0, -8.0, -16.0))
COARSE = Grid((9, 5, 9), (4.0, 4.0, 4.0), (-16.0, -8.0, -16.0))
# Index x runs against world z, y along world x, and z against world y.
TURNED = Grid((17, 33, 33), (1.0, 1.0, 1.0), (-16.0, 8.0, 16.0), (0, 1, 0, 0, 0, -1, -1, 0, 0))
ROTATION = Rotation.from_euler("xyz", (20, 30, 40), degrees=True).as_matrix()
OBLIQUE = Grid((40, 40, 40), (2.0, 2.0, 2.0), tuple(ROTATION @ [-39, -39, -39]), tuple(ROTATION.ravel()))


def beam(x, y, z):
    """20 mm square, with a penumbra of 5 mm."""
    return (erf((10 + x) / 4.2) + erf((10 - x) / 4.2)) * (erf((10 + z) / 4.2) + erf((10 - z) / 4.2)) / 4 * (1 - y / 200)


def sampled(field, grid):
    return Image(grid, field(*np.moveaxis(grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)), -1, 0)))


def scores(compared):
    return compared.scores(1.0, np.ones(compared.reference.grid.shape_zyx, bool))


def gamma(compared, *criteria):
    return compared.gamma_passes(1.0, GammaCriteria(*criteria))


@pytest.mark.parametrize(
    ("reference", "dose", "points"),
    [
        (COARSE, FINE, 9 * 5 * 9),
        (COARSE, TURNED, 9 * 5 * 9),
        (COARSE.crop((2, 1, 3), (3, 2, 4)), FINE, 24),
        (COARSE, FINE.crop((0, 0, 0), (20, 17, 33)), 5 * 5 * 9),
        (COARSE.crop((4, 0, 0), (1, 5, 9)), FINE, 45),
        (COARSE, FINE.crop((16, 0, 0), (1, 17, 33)), 45),
        (COARSE.crop((4, 2, 4), (1, 1, 1)), FINE.crop((16, 8, 16), (1, 1, 1)), 1),
    ],
    ids=["coarse", "turned", "small reference", "short dose", "one reference plane", "one dose plane", "one voxel"],
)
def test_one_field_agrees_with_itself_at_the_references_points(reference, dose, points):
    compared = Comparison(sampled(beam, reference), sampled(beam, dose))
    assert compared.points == points
    assert scores(compared) == pytest.approx({"beam_mae": 0, "plan_mae": 0, "total": 1})
    scored, passed = gamma(compared)
    assert scored.any() and np.array_equal(scored, passed)


@pytest.mark.parametrize("grid", [FINE, TURNED, OBLIQUE], ids=["fine", "turned", "oblique"])
@pytest.mark.parametrize(("shift_mm", "passes"), [(1.8, True), (2.4, False)])
def test_gamma_measures_distance_in_the_patient(grid, shift_mm, passes):
    """On a ramp of 5 % a millimetre, gamma at 3 %/2 mm is the shift over hypot(2, 0.6) = 2.09 mm."""
    reference = sampled(lambda x, y, z: 3 + 0.05 * x, COARSE.crop((2, 1, 2), (4, 3, 5)))
    dose = sampled(lambda x, y, z: (3 + 0.05 * (x - shift_mm)).clip(0), grid)
    scored, passed = gamma(Comparison(reference, dose), 3, 2, False)
    assert scored.all() and (passed == passes).all()


def test_gamma_searches_the_dose_between_the_references_points():
    """The match is a ridge 1 mm from each point, which the dose on the reference's grid would not hold."""
    dose = sampled(lambda x, y, z: np.where(x % 2 == 1, 1.0, 0.5), FINE)
    scored, passed = gamma(Comparison(sampled(lambda x, y, z: 1 + 0 * x, COARSE), dose), 3, 2)
    assert scored.all() and passed.all()


def test_what_lies_beyond_the_other_grid_is_counted():
    even = [sampled(lambda x, y, z: 1 + 0 * x, grid) for grid in (COARSE.crop((0, 0, 0), (9, 5, 3)), FINE)]
    short = Image(FINE.crop((0, 0, 0), (9, 17, 33)), even[1].values_zyx[:9])
    # The dose reaches 3 of the reference's 9 slices. The reference's voxels reach 10 of the dose's 33 columns.
    assert Comparison(even[0], short).left_out_percent(1) == pytest.approx({"reference": 600 / 9, "dose": 2300 / 33})
    with pytest.raises(InputError, match="nothing can be compared"):
        Comparison(sampled(beam, COARSE.crop((5, 0, 0), (4, 5, 9))), short)


def test_slices_added_between_uneven_frames_are_not_compared():
    own = np.array([1, 0, 1, 1, 1, 1, 1, 0, 1], bool)
    values = np.where(own[:, None, None], sampled(beam, COARSE).values_zyx, 0.7)
    compared = Comparison(RtDose(COARSE, values, Identity("", "", ""), "", "", (), own), sampled(beam, FINE))
    assert scores(compared) == pytest.approx({"beam_mae": 0, "plan_mae": 0, "total": 1})
    assert np.array_equal(*gamma(compared))
