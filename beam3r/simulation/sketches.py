"""Drawn body parts that the training CTs lack: heads, limbs, air gaps and metal. Sizes are in mm, along LPS."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from beam3r.geometry.grid import Grid
from beam3r.physics.tissue import MAX_HU

GAS_HU, FAT_HU, FLUID_HU, BRAIN_HU, MUSCLE_HU = -1000, -100, 8, 35, 50
METAL_HU = 3071, MAX_HU  # where a scanner saturates, and the calibration's densest
ENDLESS = 1e4
SIDES = -1, 1
COARSE = 4  # voxels between the samples that find a shape's box


class Canvas:
    """Air on a grid, seen through a random tilt, scale and ripple, so that no edge follows the voxels."""

    def __init__(self, grid: Grid, centre_z_mm: float, rng: np.random.Generator) -> None:
        self.hu = np.full(grid.shape_zyx, GAS_HU, np.float32)
        self.edge_mm = rng.uniform(1, 2) * grid.spacing_xyz_mm[0]
        self.margin_mm = 1.5 * COARSE * float(np.linalg.norm(grid.spacing_xyz_mm))
        tilt = Rotation.from_euler("xyz", rng.normal(0, 4, 3), degrees=True).as_matrix() * rng.uniform(0.92, 1.12, 3)
        points_mm = grid.to_mm(np.moveaxis(np.indices(grid.shape_zyx)[::-1], 0, -1)).astype(np.float32)
        ripple_mm = 2.5 * np.sin(points_mm @ rng.normal(0, 0.03, (3, 3)).astype(np.float32) + rng.uniform(0, 7))
        self.points_mm = points_mm @ tilt.astype(np.float32) + ripple_mm + np.array([0, 0, centre_z_mm], np.float32)

    def paint(
        self, hu: float, radii_mm: ArrayLike, centre_mm: ArrayLike, to_mm: ArrayLike | None = None, inside: bool = True
    ) -> None:
        """An ellipsoid, drawn along as far as `to_mm`. With `inside`, it leaves air as it is."""
        radii, start = np.broadcast_to(radii_mm, 3).astype(np.float32), np.asarray(centre_mm, np.float32)
        stroke = (np.asarray(start if to_mm is None else to_mm, np.float32) - start) / radii

        def depth_mm(points_mm: np.ndarray) -> np.ndarray:
            scaled = (points_mm - start) / radii
            scaled -= (scaled @ stroke / (stroke @ stroke + 1e-12)).clip(0, 1)[..., None] * stroke
            reach = np.linalg.norm(scaled, axis=-1) + 1e-6
            return (1 - reach) * reach / (np.linalg.norm(scaled / radii, axis=-1) + 1e-6 / radii.min())

        near = COARSE * np.argwhere(depth_mm(self.points_mm[::COARSE, ::COARSE, ::COARSE]) > -self.margin_mm)
        if len(near):
            box = tuple(slice(low, high + COARSE) for low, high in zip(near.min(0), near.max(0), strict=True))
            cover = (0.5 + depth_mm(self.points_mm[box]) / self.edge_mm).clip(0, 1)
            self.hu[box] += cover * (hu - self.hu[box]) * (self.hu[box] > GAS_HU / 2 if inside else 1)

    def shell(
        self,
        hu: tuple[float, float],
        wall_mm: float,
        radii_mm: ArrayLike,
        centre_mm: ArrayLike,
        to_mm: ArrayLike | None = None,
        inside: bool = True,
    ) -> None:
        """A wall and what it holds: cortex and marrow, or fat and muscle."""
        self.paint(hu[0], radii_mm, centre_mm, to_mm, inside)
        self.paint(hu[1], np.maximum(np.subtract(radii_mm, wall_mm), 1), centre_mm, to_mm, inside)


def head(canvas: Canvas, rng: np.random.Generator) -> None:
    """Skull, brain, eyes, sinuses, airway, jaws with filled teeth, and the neck."""
    cortex_hu, spongy_hu, vault = rng.uniform(1100, 1800), rng.uniform(300, 800), np.array([74.0, 95.0, 72.0])
    canvas.shell((FAT_HU, MUSCLE_HU), rng.uniform(2, 9), (56, 58, 30), (0, 18, -20), (0, 28, -400), inside=False)
    canvas.shell((FAT_HU, MUSCLE_HU), rng.uniform(2, 7), (62, 58, 45), (0, -38, 15), (0, -40, -52), inside=False)
    canvas.paint(MUSCLE_HU, (11, 14, 12), (0, -90, 15), (0, -104, -16), inside=False)
    canvas.paint(0, vault + rng.uniform(3, 8), (0, 0, 48), inside=False)
    canvas.shell((cortex_hu, spongy_hu), 2.2, vault, (0, 0, 48))
    canvas.shell((cortex_hu, BRAIN_HU), 1.8, vault - rng.uniform(3, 7), (0, 0, 48))
    for z_mm in range(-34, -260, -18):
        canvas.shell((0.7 * cortex_hu, 0.6 * spongy_hu), 2, (20, 20, 8), (0, 26, z_mm))
    canvas.paint(BRAIN_HU, (9, 7, 9), (0, 32, 0), (0, 32, -400))
    fillings = rng.choice([0, 0.15, 0.5])
    for side in SIDES:
        canvas.paint(FLUID_HU, (6, 28, 9), (11 * side, 0, 58))
        canvas.shell((cortex_hu, rng.uniform(-700, 200)), 3, (10, 11, 11), (56 * side, 14, -2), (28 * side, 0, -2))
        canvas.shell((cortex_hu, FAT_HU), 2, (20, 24, 19), (31 * side, -66, 16))
        canvas.paint(FLUID_HU, 12, (31 * side, -76, 16))
        canvas.shell((cortex_hu, spongy_hu), 2.5, (5, 13, 12), (46 * side, -22, -14), (42 * side, -28, -62))
        canvas.shell((cortex_hu, spongy_hu), 2.5, (7, 8, 12), (42 * side, -28, -66), (9 * side, -78, -74))
        canvas.paint(spongy_hu, (8, 9, 8), (28 * side, -42, -35), (7 * side, -82, -35))
        for angle in np.linspace(0.12, 1.6, 7):
            for root_mm, crown_mm in (-36, -48), (-68, -56):
                x_mm, y_mm = 29 * side * np.sin(angle), -40 - 46 * np.cos(angle)
                canvas.paint(rng.uniform(1600, 2600), 4, (x_mm, y_mm, root_mm), (x_mm, y_mm, crown_mm))
                if rng.random() < fillings:
                    canvas.paint(int(rng.choice(METAL_HU)), rng.uniform(2.5, 5), (x_mm, y_mm, crown_mm))
        sinus_hu = int(rng.choice([GAS_HU, GAS_HU, GAS_HU, FLUID_HU]))
        canvas.shell((spongy_hu, sinus_hu), 1.5, rng.uniform(12, 18, 3), (27 * side, -62, -16))
        canvas.paint(GAS_HU, rng.uniform(0.6, 1.2) * np.array([12, 5, 10]), (12 * side, -85, 40))
        canvas.paint(GAS_HU, (3.5, 8, 14), (6 * side, -90, -10), (6 * side, -30, -12))
        canvas.paint(GAS_HU, 3.5, (48 * side, 0, 0), (90 * side, 0, 0))
    canvas.shell((cortex_hu, GAS_HU), 1.5, rng.uniform(9, 15, 3), (0, -28, 4))
    canvas.paint(GAS_HU, (rng.uniform(8, 15), rng.uniform(5, 10), 9), (0, -14, -22), (0, -8, -400))


def limbs(canvas: Canvas, rng: np.random.Generator) -> None:
    """One limb or two, from a forearm to a thigh, each with a joint and perhaps an implant."""
    radius_mm = rng.uniform(30, 80)
    apart_mm = radius_mm + rng.uniform(0, 22)
    for x_mm in [0.0] if rng.random() < 0.3 else [-apart_mm, apart_mm]:
        joint = np.array([x_mm, rng.uniform(-15, 15), rng.uniform(-90, 90)])
        ends = [joint + np.array([rng.uniform(-15, 15), rng.uniform(-60, 60), 400 * side]) for side in SIDES]
        radii_mm, fat_mm = radius_mm * rng.uniform(0.75, 1, (2, 3)), radius_mm * rng.uniform(0.05, 0.3)
        for hu, less_mm in (FAT_HU, 0), (MUSCLE_HU, fat_mm):
            for radii, end in zip(radii_mm, ends, strict=True):
                canvas.paint(hu, radii - less_mm, joint, end, inside=False)
        for side, end in zip(SIDES, ends, strict=True):
            bone_mm, cortex_hu = 4 + radius_mm * rng.uniform(0.11, 0.16), rng.uniform(1100, 1900)
            near = joint + np.array([0, 0, side * (1.3 * bone_mm + 2)])
            beside = np.array([0.45 * radius_mm * rng.choice(SIDES), 0, 0])
            canvas.shell((cortex_hu, rng.uniform(-100, 60)), bone_mm * rng.uniform(0.3, 0.5), bone_mm, near, end)
            canvas.shell((700, rng.uniform(120, 400)), 1.5, bone_mm * np.array([2.1, 1.8, 1.3]), near)
            if side < 0:
                canvas.shell((cortex_hu, 0), 3, bone_mm / 2, near + beside, end + beside)
            _implant(canvas, near, end, bone_mm, rng)


def _implant(
    canvas: Canvas, start_mm: np.ndarray, end_mm: np.ndarray, bone_mm: float, rng: np.random.Generator
) -> None:
    """A nail, a screwed plate, or nothing."""
    kind, metal_hu = rng.choice(["nail", "plate", "none"]), int(rng.choice(METAL_HU))
    if kind == "nail":
        canvas.paint(metal_hu, bone_mm / 2, start_mm, end_mm)
    elif kind == "plate":
        across = np.array([0, bone_mm + 2, 0])
        screws = np.linspace(start_mm, end_mm, 20)[1:7]
        canvas.paint(metal_hu, (7, 2.5, 5), screws[0] + across, screws[-1] + across)
        for screw in screws:
            canvas.paint(metal_hu, 2, screw + across, screw - across)


def gaps(canvas: Canvas, rng: np.random.Generator) -> None:
    """A chest between its arms, under a bolus that does not quite touch it, and above a couch."""
    half = np.array([rng.uniform(100, 140), rng.uniform(75, 105), ENDLESS])
    gap_mm, bolus_mm = rng.uniform(2, 25), rng.uniform(4, 20)
    canvas.shell(
        (rng.uniform(-80, 200), GAS_HU), bolus_mm, half + gap_mm / 2 + bolus_mm, (0, -gap_mm / 2, 0), inside=False
    )
    canvas.paint(GAS_HU, (ENDLESS, 200, ENDLESS), (0, 200 - half[1] * rng.uniform(0.1, 0.6), 0), inside=False)
    couch_mm = rng.uniform(12, 25)
    couch_hu, couch_y_mm = (rng.uniform(0, 600), rng.uniform(-960, -850)), half[1] + couch_mm + rng.uniform(0, 20)
    canvas.shell(couch_hu, rng.uniform(2, 4), (ENDLESS, couch_mm, ENDLESS), (0, couch_y_mm, 0), inside=False)
    fat_mm = rng.uniform(3, 14)
    canvas.shell((FAT_HU, MUSCLE_HU), fat_mm, half, (0, 0, 0), inside=False)
    for z_mm in range(-200, 200, 26):
        canvas.paint(rng.uniform(400, 900), [*(half[:2] - fat_mm - 3), 3], (0, 0, z_mm), (0, 0, z_mm + 8))
    canvas.paint(MUSCLE_HU, half - fat_mm - 11, (0, 0, 0))  # leaves ribs of those discs
    for side in SIDES:
        canvas.paint(rng.uniform(-880, -650), half * [0.32, 0.6, 0] + [0, 0, 130], (0.42 * side * half[0], 0, 20))
        arm_mm = rng.uniform(25, 42)
        shoulder, wrist = (
            (side * (half[0] + arm_mm + rng.uniform(2, 35)), rng.uniform(0, 40), z_mm) for z_mm in (250, -250)
        )
        canvas.shell((FAT_HU, MUSCLE_HU), 5, arm_mm, shoulder, wrist, inside=False)
        canvas.shell((1400, 0), 4, 10, shoulder, wrist)
    canvas.shell((700, 200), 2, (17, 15, ENDLESS), (0, 0.55 * half[1], 0))


def hips(canvas: Canvas, rng: np.random.Generator) -> None:
    """A pelvis with one or two prostheses, spinal rods, markers and rectal gas."""
    half = rng.uniform(150, 185), rng.uniform(95, 120), ENDLESS
    canvas.shell((FAT_HU, MUSCLE_HU), rng.uniform(8, 30), half, (0, 0, 0), inside=False)
    canvas.paint(FLUID_HU, rng.uniform(22, 42, 3), (0, -25, 25))
    canvas.paint(int(rng.choice([GAS_HU, -300, 0])), rng.uniform(7, 18), (0, 35, -50), (0, 42, 40))
    bone_hu, metal_hu = (rng.uniform(800, 1400), rng.uniform(120, 350)), int(rng.choice(METAL_HU))
    canvas.shell(bone_hu, 2, (24, 17, 15), (0, 72, 40), (0, 45, 300))
    for side, replaced in zip(SIDES, rng.permutation([True, rng.random() < 0.5]), strict=True):
        ball, neck, knee = np.array([[85, 0, 0], [118, 8, -40], [100, 0, -400]]) * [side, 1, 1]
        canvas.shell(bone_hu, 2.5, (9, 42, 32), (68 * side, 5, 15), (100 * side, 15, 90))
        canvas.shell(bone_hu, 2, 10, (65 * side, -22, 0), (10 * side, -58, -25))
        canvas.shell(bone_hu, 5, 17, neck, knee)
        canvas.shell(bone_hu, 2, 15, ball, neck)
        canvas.shell(bone_hu, 2, 26, ball)
        if replaced:
            canvas.shell((metal_hu, -60), 4, 27, ball)  # the cup and its plastic liner
            canvas.paint(metal_hu, rng.uniform(14, 20), ball)
            canvas.paint(metal_hu, 7, ball, neck)
            canvas.paint(metal_hu, rng.uniform(6, 10), neck, (2 * neck + knee) / 3)
        canvas.paint(metal_hu, 3, (20 * side, 84, 55), (20 * side, 66, 300))
        for z_mm in 60, 92, 124:
            canvas.paint(metal_hu, 3, (20 * side, 82, z_mm), (8 * side, 55, z_mm))
    for _ in range(3):
        canvas.paint(metal_hu, (1.5, 1.5, 3), rng.normal((0, 0, -25), 10))
