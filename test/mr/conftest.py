from pathlib import Path

import numpy as np
import pytest

from beam3r.geometry.grid import Image
from beam3r.io.images import read_image
from beam3r.mr import CtGenerator

CASES = Path(__file__).parents[1] / "cases"


@pytest.fixture(scope="session")
def generator():
    return CtGenerator.load(device="cpu")


@pytest.fixture(scope="session")
def pair():
    """Twelve slices of the simulated sample MR, and the CT that it was made from. Both lungs open onto both ends."""
    mr, ct = (read_image(next(CASES.glob(f"photon-{name}/images/*-image-1/*.mha"))) for name in ("mri", "ct"))
    grid = mr.grid.crop((16, 0, 0), (12, *mr.grid.shape_zyx[1:]))
    first = round(ct.grid.to_index(grid.origin_xyz_mm)[2])
    return Image(grid, mr.values_zyx[16:28].astype(np.float32)), Image(grid, ct.values_zyx[first : first + 12])
