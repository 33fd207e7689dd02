"""Print the shipped weights' figures on the stored references: python test/references/score_references.py [WEIGHTS]"""

import json
import runpy
import sys
from pathlib import Path

import numpy as np

from beam3r.engine import DoseEngine
from beam3r.evaluation.gamma import GammaCriteria, gamma_pass_percent
from beam3r.evaluation.map_metrics import tissue_mask
from beam3r.io.plans import read_plan
from beam3r.machine.catalogue import vacuum_machine
from beam3r.physics.tissue import body_mask

HERE = Path(__file__).resolve().parent
MAKER = runpy.run_path(str(HERE / "make_references.py"))
STEPS = runpy.run_path(str(HERE / "make_plans.py"))["STEPS"]
GLOBAL, LOCAL = GammaCriteria(2.0, 2.0, local=False), GammaCriteria()


def depth_dose_ratios(engine):
    """For each square: our dose over Geant4's, and the RMS noise of those ratios."""
    cube, stored = MAKER["CUBE"], json.loads((HERE / "depth_dose_gy.json").read_text())
    patches = engine.maps(engine.prepare(cube), [MAKER["square"](int(side_mm)) for side_mm in stored])
    for (side_mm, runs_gy), patch in zip(stored.items(), patches, strict=True):
        geant4_gy = np.mean(runs_gy, axis=0)
        noise = np.sqrt(np.mean((runs_gy[0] / geant4_gy - 1) ** 2))
        yield int(side_mm), MAKER["depth_dose_gy"](patch.expand(cube.grid), int(side_mm)) / geant4_gy, noise


def plan_scores(engine, criteria):
    """Gamma is relative to the reference's mean dose in the target, and scores air too."""
    ct, stored = MAKER["sample_ct"](engine.particle), np.load(HERE / f"{engine.particle}_plan.npz")
    plan, reference_gy = read_plan(HERE / f"{engine.particle}_plan.json"), stored["dose"] * stored["step_gy"]
    dose_gy = engine.summed(engine.prepare(ct), [p.beam for p in plan], [p.weight for p in plan]).values_zyx
    target_gy = STEPS * stored["step_gy"]
    scores = {str(each): gamma_pass_percent(reference_gy, dose_gy, ct.grid, target_gy, each) for each in criteria}
    air = body_mask(ct.values_zyx) & ~tissue_mask(ct.values_zyx) & (dose_gy > 0.1 * target_gy)
    scores["noise in the target, %"] = 100 * float(stored["noise"])
    return scores | (
        {f"dose in {air.sum()} air voxels": dose_gy[air].sum() / reference_gy[air].sum()} if air.any() else {}
    )


if __name__ == "__main__":
    weights = Path(sys.argv[1]) if sys.argv[1:] else None
    engines = [
        DoseEngine.load(particle, weights, machine=vacuum_machine(particle)) for particle in ("photon", "proton")
    ]
    for side_mm, ratios, noise in depth_dose_ratios(engines[0]):
        print(f"{side_mm} mm square:", *(f"{ratio:.3f}" for ratio in ratios), f"noise {noise:.3f}")
    for engine in engines:
        for name, score in plan_scores(engine, (GLOBAL, LOCAL)).items():
            print(f"{engine.particle} plan, {name}: {score:.2f}")
