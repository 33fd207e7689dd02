"""Draw synthetic-ct.jpg from the photon sample cases: python docs/figures/make_synthetic_ct.py"""

from pathlib import Path

import matplotlib.pyplot as plt

from beam3r.io.images import read_image
from beam3r.mr import CtGenerator

CASES, SLICE = Path(__file__).parents[2] / "test/cases", 22

mr, ct = (read_image(next(CASES.glob(f"photon-{name}/images/*-image-1/*.mha"))) for name in ("mri", "ct"))
synthetic_hu = CtGenerator.load()(mr).values_zyx[SLICE]
hu = ct.values_zyx[round(ct.grid.to_index(mr.grid.to_mm([0, 0, SLICE]))[2])]
panels = [
    ("Simulated 0.35 T bSSFP", mr.values_zyx[SLICE], "gray", 0, 64),
    ("Synthetic CT, -1000 to 700 HU", synthetic_hu, "gray", -1000, 700),
    ("CT, with contrast agent", hu, "gray", -1000, 700),
    ("Difference, \N{PLUS-MINUS SIGN}500 HU", synthetic_hu - hu, "RdBu_r", -500, 500),
]
figure, axes = plt.subplots(1, len(panels), figsize=(12, 3), layout="constrained")
for axis, (title, values, colours, low, high) in zip(axes, panels, strict=True):
    axis.imshow(values[10:-10], colours, vmin=low, vmax=high)
    axis.set_title(title)
    axis.set_axis_off()
figure.savefig(Path(__file__).with_name("synthetic-ct.jpg"), dpi=110)
