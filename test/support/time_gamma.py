"""Time gamma on a drawn plan with 1 % of noise: python test/support/time_gamma.py"""

import time

import numpy as np
from scipy import ndimage

from beam3r.evaluation.gamma import GammaCriteria, gamma_passes
from beam3r.geometry.grid import Grid, Image

GRID = Grid((110, 250, 250), (1.0, 1.0, 3.0))


def drawn_plan():
    """Three crossing fields of 10 cm, with 1 Gy where they meet."""
    z, y, x = np.ix_(*((np.arange(n) - n / 2) * mm for n, mm in zip(GRID.shape_zyx, (3, 1, 1), strict=True)))
    fields = sum(
        (abs(x * np.cos(angle) + y * np.sin(angle)) < 50) * np.exp((x * np.sin(angle) - y * np.cos(angle)) / 250)
        for angle in np.radians([0, 120, 240])
    )
    return ndimage.gaussian_filter(fields * (abs(z) < 50) / 3, (1, 3, 3))


if __name__ == "__main__":
    plan = drawn_plan()
    reference = Image(GRID, plan * np.random.default_rng(0).normal(1, 0.01, plan.shape))
    gamma_passes(reference, reference, 1.0, GammaCriteria())  # compiles
    for criteria in GammaCriteria(), GammaCriteria(3, 2, local=False):
        for scale in 1.0, 1.05:
            started = time.process_time()
            scored, passed = gamma_passes(reference, Image(GRID, scale * plan), 1.0, criteria)
            seconds = time.process_time() - started
            print(f"{criteria}, dose x {scale}: {passed[scored].mean():.1%} of {scored.sum():,} pass, {seconds:.1f} s")
