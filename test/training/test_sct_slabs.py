import numpy as np
import pytest
import torch
from scipy import ndimage

from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import write_image
from beam3r.mr.body import grown
from beam3r.mr.config import lean_preset
from beam3r.simulation.mr_contrast import BONE, find_parts
from beam3r.training.sct_slabs import draw_slab
from beam3r.training.sct_subjects import Subject, load_volumes

GRID = Grid((24, 64, 64), (2.0, 2.0, 2.5))
Z, Y, X = np.indices(GRID.shape_zyx)
RADIUS_MM = 2 * np.hypot(Y - 31.5, X - 31.5)
LIMB_HU = np.select([RADIUS_MM < 12, RADIUS_MM < 44], [1000, 40], -1024)


def pair(folder, hu, signal_radius_mm=44):
    noise = np.random.default_rng(0).uniform(1, 3, hu.shape)
    write_image(folder / "ct.mha", Image(GRID, hu.astype(np.int16)))
    write_image(folder / "mr.mha", Image(GRID, np.float32(noise + 500 * (signal_radius_mm > RADIUS_MM))))
    return load_volumes(Subject("limb", folder / "ct.mha", folder / "mr.mha"), GRID.spacing_xyz_mm)


def test_a_registration_error_moves_bone_by_its_size_and_leaves_the_skin(tmp_path):
    volumes, moves_mm = pair(tmp_path, LIMB_HU), []
    for seed in range(40):
        _, hu = draw_slab(volumes, lean_preset(), (96, 192), np.random.default_rng(seed), 4.0)
        hu = hu[..., :96].numpy()
        assert ((hu < -500) == (hu[0] < -500)).all()
        if (hu > 500).any((1, 2)).all():  # the field of view can end before the bone
            centres_mm = 2 * np.array([ndimage.center_of_mass(each > 500) for each in hu])
            moves_mm.append(centres_mm - centres_mm.mean(0))
    assert np.std(moves_mm) == pytest.approx(4.0, rel=0.15)


def test_skin_that_the_mr_does_not_show_stays_in_the_ct(tmp_path):
    assert np.array_equal(pair(tmp_path, LIMB_HU, signal_radius_mm=41).hu_zyx, LIMB_HU)


def test_slices_through_a_joint_are_drawn_more_often_than_the_shaft(tmp_path):
    volumes = pair(tmp_path, np.where((Z >= 12) & (RADIUS_MM < 25), 300, LIMB_HU))
    slabs = [draw_slab(volumes, lean_preset(), (96, 192), np.random.default_rng(seed))[1] for seed in range(30)]
    assert np.mean([hu[..., :96].max() < 700 for hu in slabs]) > 0.7


def test_a_bone_includes_its_marrow_but_a_ring_of_bone_not_its_organs():
    for inner_mm, filled in (15, True), (40, False):
        hu = np.where((inner_mm < RADIUS_MM) & (inner_mm + 4 > RADIUS_MM), 800, 20)
        bone = find_parts(hu, np.ones(hu.shape, bool), GRID.spacing_xyz_mm) == BONE
        assert np.array_equal(bone, inner_mm + 4 > RADIUS_MM if filled else hu == 800)


@pytest.mark.parametrize("shape", [(3, 9, 11), (2, 1, 7)])
@pytest.mark.parametrize("voxels", [1, 2])
def test_a_mask_grows_as_in_scipy(shape, voxels):
    mask = np.random.default_rng(0).random(shape) < 0.1
    expected = ndimage.binary_dilation(mask, np.ones((1, 3, 3)), voxels)
    assert np.array_equal(grown(torch.from_numpy(mask), voxels), expected)
