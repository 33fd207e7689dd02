"""The generator's figures: python test/mr/measure.py [--weights DIR] [--pairs PAIR...] [--cts CT...]

A pair is a folder with mr.mha, ct.mha and mask.mha. For a CT, an MR is simulated by support/bssfp.py on each of the
challenge's grids, and dose on its synthetic CT is compared with dose on the CT.
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
from scipy import ndimage

from beam3r.engine import DoseEngine
from beam3r.evaluation.map_metrics import beam_mae
from beam3r.geometry.grid import Image
from beam3r.io.images import read_ct, read_image
from beam3r.mr import CtGenerator
from beam3r.physics.tissue import AIR_HU, body_mask, fill_slices, tissues
from beam3r.simulation.anatomy import patient_variant
from beam3r.simulation.plans import draw_beams

simulate = runpy.run_path(Path(__file__).parents[1] / "support/bssfp.py")["simulate"]
BEAMS = {"photon": 12, "proton": 60}
BULK_LIMITS_HU, BULK_HU = (-400, 200), (-800, 0, 400)  # lung or gas, soft tissue, bone
STEP_MM = 0.5


def score_pair(generator, folder):
    hu, mask = (read_image(folder / f"{name}.mha").values_zyx for name in ("ct", "mask"))
    scored = ndimage.binary_erosion(fill_slices(hu > -400) & (mask > 0), np.ones((1, 3, 3)), 2)
    predicted = generator(read_image(folder / "mr.mha")).values_zyx
    error, water = np.abs(predicted[scored] - hu[scored].astype(float)).mean(), np.abs(hu[scored]).mean()
    print(f"{folder.name}: MAE {error:.1f} HU; all water {water:.1f} HU; ratio {error / water:.2f}")


def paths_mm(ct, beamlets):
    """Water-equivalent, at 150 MeV, along each beamlet's axis up to its target."""
    table, found = tissues(), []
    for beamlet in beamlets:
        source, target = np.array(beamlet.source_mm), np.array(beamlet.target_mm)
        points = target + np.arange(0, 600, STEP_MM)[:, None] * (source - target) / np.linalg.norm(source - target)
        hu = ndimage.map_coordinates(ct.values_zyx, ct.grid.to_index(points).T[::-1], order=0, cval=AIR_HU)
        density = table.density_g_cm3(hu)
        found.append(STEP_MM * (density * table.mass_stopping_ratio(150)[table.composition(density)]).sum())
    return np.array(found)


def score_dose(generator, engine, path):
    rng = np.random.default_rng(0)
    ct = patient_variant(read_ct(path), engine.particle, rng, masked=True, altered=False)
    beams, body = draw_beams(ct, engine.machine, BEAMS[engine.particle], "mixed", rng), body_mask(ct.values_zyx)
    candidates = {"synthetic CT": generator(Image(ct.grid, simulate(ct.values_zyx, ct.grid.spacing_xyz_mm)))}
    for name, hu in (
        ("all water", 0),
        ("three bulk densities", np.take(BULK_HU, np.digitize(ct.values_zyx, BULK_LIMITS_HU))),
    ):
        candidates[name] = Image(ct.grid, np.where(body, hu, AIR_HU).astype(np.int16))
    references = list(engine.maps(engine.prepare(ct), beams))
    for name, image in candidates.items():
        pairs = zip(references, engine.maps(engine.prepare(image), beams), strict=True)
        errors = [beam_mae(truth.values_zyx, patch.expand(ct.grid)[truth.box]) for truth, patch in pairs]
        hu_error = np.abs(image.values_zyx[body] - ct.values_zyx[body]).mean()
        line = f"{path.stem}, {engine.particle}, {name}: beam MAE {np.mean(errors):.4f}; MAE {hu_error:.0f} HU"
        if engine.particle == "proton":
            error_mm = paths_mm(image, beams) - paths_mm(ct, beams)
            line += f"; path error {np.abs(error_mm).mean():.1f} mm, bias {error_mm.mean():+.1f} mm"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path)
    for option in "--pairs", "--cts":
        parser.add_argument(option, type=Path, nargs="+", default=[])
    options = parser.parse_args()
    generator = CtGenerator.load(options.weights)
    for folder in options.pairs:
        score_pair(generator, folder)
    for particle in BEAMS if options.cts else ():
        for path in options.cts:
            score_dose(generator, DoseEngine.load(particle), path)
