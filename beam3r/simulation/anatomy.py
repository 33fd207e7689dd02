"""Varied training patients on the challenge's grids: from a few real CTs, and as phantoms."""

import numpy as np
from scipy import ndimage
from scipy.spatial.transform import Rotation

from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image, as_index, as_vector
from beam3r.nets.config import VOXEL_XYZ_MM
from beam3r.physics.tissue import AIR_HU, MAX_HU, fill_slices
from beam3r.plan.beams import Particle
from beam3r.simulation import sketches

LENGTH_MM: dict[Particle, float] = {"photon": 260.0, "proton": 132.0}
MAX_WIDTH_MM = 480.0
SKIN_HU = -500
REDRAWN_GAS_HU = -824  # the challenge's value for abdominal gas
# Each with the width and height of its image, and how far from its middle the stretch may lie along z, in mm.
SKETCHES = (
    (sketches.head, (230, 280), 45),
    (sketches.limbs, (400, 260), 40),
    (sketches.gaps, (MAX_WIDTH_MM, 370), 40),
    (sketches.hips, (430, 290), 40),
)
BLOCK_KINDS = 2
SURROUNDING_HU = 0, 0, -880, -780, -600, 1300
MASKED_SHARE = 0.75  # of the sketches; the others keep their air


def outline(hu_zyx: np.ndarray) -> np.ndarray:
    """The patient without the couch or blankets."""
    solid = ndimage.minimum_filter(hu_zyx > SKIN_HU, (1, 5, 5))
    parts, count = ndimage.label(solid)
    if count == 0:
        raise InputError(f"no body found: nothing of any size is above {SKIN_HU} HU")
    largest = parts == 1 + np.bincount(parts.ravel())[1:].argmax()
    return fill_slices(ndimage.maximum_filter(largest, (1, 5, 5)) & (hu_zyx > SKIN_HU))


def _centred_grid(size_xyz_mm: np.ndarray, particle: Particle) -> Grid:
    spacing = np.array(VOXEL_XYZ_MM[particle])
    count = np.ceil(size_xyz_mm / spacing)
    return Grid(as_index(count[::-1]), as_vector(spacing), as_vector(-(count - 1) / 2 * spacing))


def patient_variant(ct: Image, particle: Particle, rng: np.random.Generator, masked: bool, altered: bool) -> Image:
    """A stretch of the CT. `altered` also mirrors, tilts and scales it, and changes its tissues."""
    inside = np.argwhere(outline(ct.values_zyx)[:, ::4, ::4]) * [1, 4, 4]
    points_mm = ct.grid.to_mm(inside[:, ::-1])
    low_mm, high_mm = points_mm.min(0), points_mm.max(0)
    warp = np.eye(3)
    if altered:
        tilt = Rotation.from_euler("xy", rng.normal(0, 5, 2), degrees=True).as_matrix()
        warp = tilt * rng.uniform(0.88, 1.15, 3) * [rng.choice([-1, 1]), 1, rng.choice([-1, 1])]
    size_mm = (high_mm - low_mm) / np.linalg.norm(warp, axis=0) + ([24, 24, 0] if masked else [70, 130, 0])
    grid = _centred_grid(np.minimum(size_mm, [MAX_WIDTH_MM, MAX_WIDTH_MM, LENGTH_MM[particle]]), particle)
    centre_mm = (low_mm + high_mm) / 2
    centre_mm[2] += rng.uniform(-0.5, 0.5) * max(high_mm[2] - low_mm[2] - LENGTH_MM[particle], 3)

    corners = ct.grid.to_index(centre_mm + grid.to_mm(np.r_[np.zeros((1, 3)), np.eye(3)]) @ warp.T)
    steps = (corners[1:] - corners[0]).T
    source = ct.values_zyx.astype(np.float32)
    if altered:  # scanners differ in sharpness
        source += rng.uniform(0, 0.8) * (source - ndimage.gaussian_filter(source, 0.7))
    hu = ndimage.affine_transform(source, steps[::-1, ::-1], corners[0, ::-1], grid.shape_zyx, order=1, cval=AIR_HU)
    body = outline(hu)
    if altered:
        _alter_tissues(hu, body, grid, rng)
    hu = np.where(body, hu, AIR_HU) if masked else hu.clip(-1000)
    return Image(grid, np.rint(hu).clip(AIR_HU, 3071).astype(np.int16))


def _alter_tissues(hu: np.ndarray, body: np.ndarray, grid: Grid, rng: np.random.Generator) -> None:
    lung_shift, soft_shift, bone_gain = rng.uniform(-60, 70), rng.uniform(-25, 60), rng.uniform(0.85, 1.4)
    shifted = np.interp(hu, [-1000, -850, -300, -100, 40, 3071], [0, lung_shift, 0, 0, soft_shift, 0])
    hu += body * (shifted + (bone_gain - 1) * (hu - 100).clip(0) + rng.normal(0, rng.uniform(0, 15), hu.shape))
    candidates = np.argwhere((body & (hu > -200))[:, ::4, ::4]) * [1, 4, 4]
    pockets = [(rng.choice([REDRAWN_GAS_HU, -1000]), 25.0) for _ in range(rng.choice([0, 4, 12]))]
    implants = [(3071, 8.0)] * rng.choice([0, 0, 4])
    for value_hu, largest_mm in pockets + implants:
        radii = rng.uniform(0.2, 1, 3) * largest_mm / grid.spacing_xyz_mm[::-1]
        centre = candidates[rng.choice(len(candidates))]
        offsets = np.ix_(*(np.arange(n) - c for n, c in zip(hu.shape, centre, strict=True)))
        hu[body & (sum((offset / radius) ** 2 for offset, radius in zip(offsets, radii, strict=True)) < 1)] = value_hu


def phantom(particle: Particle, rng: np.random.Generator, variant: int) -> Image:
    """In turn: a uniform block, one with plates, a head, limbs, a chest among air gaps, and hips with metal."""
    kind = variant % (BLOCK_KINDS + len(SKETCHES))
    if kind < BLOCK_KINDS:
        return _block(particle, rng, slabs=kind == 1)
    draw, size_xy_mm, shift_mm = SKETCHES[kind - BLOCK_KINDS]
    grid = _centred_grid(np.array([*size_xy_mm, LENGTH_MM[particle]]), particle)
    canvas = sketches.Canvas(grid, rng.uniform(-shift_mm, shift_mm), rng)
    draw(canvas, rng)
    body = fill_slices(canvas.hu > sketches.GAS_HU + 10)
    hu = (canvas.hu + body * rng.normal(0, rng.uniform(0, 15), grid.shape_zyx)).clip(sketches.GAS_HU, MAX_HU)
    masked = draw is not sketches.gaps and rng.random() < MASKED_SHARE
    return Image(grid, np.rint(np.where(body, hu, AIR_HU) if masked else hu).astype(np.int16))


def _block(particle: Particle, rng: np.random.Generator, slabs: bool) -> Image:
    """A block of 0 HU that fills its grid; with `slabs`, also of lung or bone, and crossed by plates."""
    grid = _centred_grid(np.array([*rng.uniform(260, 340, 2), LENGTH_MM[particle]]), particle)
    hu = np.full(grid.shape_zyx, rng.choice(SURROUNDING_HU) if slabs else 0, np.int16)
    for _ in range(8 if slabs else 0):
        thickness_mm = rng.permutation([rng.uniform(6, 60), rng.uniform(80, 300), rng.uniform(80, 300)])
        halves = thickness_mm / grid.spacing_xyz_mm[::-1] / 2
        centres = rng.uniform(0.15, 0.85, 3) * hu.shape
        box = tuple(slice(max(int(c - h), 0), int(c + h) + 1) for c, h in zip(centres, halves, strict=True))
        hu[box] = rng.choice([-1000, -850, -740, -500, -100, 300, 800, 1400])
    return Image(grid, hu)
