"""Draw the manual's pictures from the sample cases and their Geant4 references: python docs/figures/make_figures.py"""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage

from beam3r.engine import DoseEngine
from beam3r.evaluation.depth_dose import depth_dose
from beam3r.evaluation.map_metrics import tissue_mask
from beam3r.io.plans import read_plan
from beam3r.machine.catalogue import vacuum_machine

HERE = Path(__file__).resolve().parent
TEST = HERE.parents[1] / "test"
sample_ct = runpy.run_path(str(TEST / "references/make_references.py"))["sample_ct"]


def show(axes, ct, z, values, title, **style):
    axes.imshow(ct.values_zyx[z], cmap="gray", vmin=-1000, vmax=500)
    shown = axes.imshow(values, **style)
    rows = np.flatnonzero((ct.values_zyx[z] > -1024).any(1))
    axes.set(title=title, xticks=[], yticks=[], ylim=(rows[-1] + 4, rows[0] - 4))
    return shown


def plans(engines):
    figure, panels = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for axes, (particle, engine) in zip(panels, engines.items(), strict=True):
        ct, beams = sample_ct(particle), [each.beam for each in read_plan(TEST / f"cases/{particle}-plan.json")]
        dose = engine.summed(engine.prepare(ct), beams, [1.0] * len(beams)).values_zyx
        z = dose.sum((1, 2)).argmax()
        percent = 100 * dose[z] / dose[z].max()
        title = f"{len(beams)} {particle} {'control points' if particle == 'photon' else 'beamlets'}"
        shown = show(axes, ct, z, percent, title, cmap="turbo", alpha=0.75 * (percent / 12).clip(0, 1), vmax=100)
    figure.colorbar(shown, label="% of maximum", shrink=0.8)
    figure.savefig(HERE / "dose.jpg", dpi=110)


def comparisons(engines):
    figure, panels = plt.subplots(2, 3, figsize=(12, 6.4), layout="constrained")
    columns = iter(panels.T)
    for particle, engine in engines.items():
        ct, stored = sample_ct(particle), np.load(TEST / f"references/{particle}.npz")
        patient, tissue = engine.prepare(ct), tissue_mask(ct.values_zyx)
        for planned in read_plan(TEST / f"references/{particle}.json"):
            (above, below), reference = next(columns), stored[f"{planned.name}_dose"] * stored["step_gy"] * tissue
            dose = next(engine.maps(patient, [planned.beam])).expand(ct.grid) * tissue
            curves = [depth_dose(values, ct.grid, planned.beam.direction) for values in (reference, dose)]
            lit = np.flatnonzero(curves[0] > 0.02 * curves[0].max())
            depth_mm = (np.arange(len(curves[0])) - lit[0]) * ct.grid.spacing_xyz_mm[0]
            for curve, style, name in zip(curves, ("k.", "r-"), ("Geant4", "BEAM3R"), strict=True):
                above.plot(depth_mm, curve / curves[0].max(), style, label=name, markersize=3, linewidth=1)
            title = "6 MV photons" if particle == "photon" else f"{planned.beam.energy_mev:.0f} MeV protons"
            above.set(title=title, xlabel="depth, mm", xlim=(-10, depth_mm[lit[-1]] + 10))
            z = dose.sum((1, 2)).argmax()
            error = ndimage.gaussian_filter(100 * (dose - reference) / dose.max(), 1)[z]
            shown = show(
                below, ct, z, error, "", cmap="bwr", vmin=-5, vmax=5, alpha=0.9 * (dose[z] > 0.02 * dose.max())
            )
    panels[0, 0].set_ylabel("dose summed across the beam")
    panels[0, 0].legend()
    figure.colorbar(shown, label="BEAM3R - Geant4, % of peak", shrink=0.8)
    figure.savefig(HERE / "accuracy.jpg", dpi=90)


if __name__ == "__main__":
    shipped = {
        particle: DoseEngine.load(particle, machine=vacuum_machine(particle)) for particle in ("photon", "proton")
    }
    plans(shipped)
    comparisons(shipped)
