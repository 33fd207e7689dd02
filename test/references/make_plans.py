"""Make a three-field plan to a 3 cm target around a lung nodule, and its Geant4 dose:

python test/references/make_plans.py GEANT4_PREFIX photon|proton
"""

import runpy
import sys
from pathlib import Path

import numpy as np
from scipy import ndimage, optimize

from beam3r.engine import DoseEngine
from beam3r.io.plans import write_plan
from beam3r.machine import challenge_machine
from beam3r.machine.catalogue import vacuum_machine
from beam3r.physics.bragg import range_mm
from beam3r.physics.tissue import body_mask, tissues
from beam3r.plan.beams import Beamlet, ControlPoint
from beam3r.simulation.geant4 import monte_carlo

HERE = Path(__file__).resolve().parent
sample_ct = runpy.run_path(str(HERE / "make_references.py"))["sample_ct"]
CENTRE_MM = np.array([57.0, 86.0, -117.0])  # a nodule in the left lung
RADIUS_MM, SPOT_SPACING_MM = 15.0, 6.0
GANTRY_DEG = 80.0, 140.0, 200.0
HISTORIES = {"photon": (160_000_000,), "proton": (1_000_000,) * 5}  # the dose is stored after each round
STEPS, LOWEST = 500, 0.05  # of the target's dose: it is stored in this many steps, and as zero below this share


def target(grid):
    index_xyz = np.moveaxis(np.indices(grid.shape_zyx), 0, -1)[..., ::-1]
    return np.linalg.norm(grid.to_mm(index_xyz) - CENTRE_MM, axis=-1) <= RADIUS_MM


def photon_plan():
    """Round apertures of equal weight, a little wider than the target."""
    half_mm = np.sqrt(((RADIUS_MM + 1) ** 2 - np.arange(-197.5, 200, 5) ** 2).clip(0)).round()
    centre_mm, tips_mm = tuple(CENTRE_MM.tolist()), (tuple((-half_mm).tolist()), tuple(half_mm.tolist()))
    return [(ControlPoint(angle, centre_mm, 1000.0, *tips_mm), 1.0) for angle in GANTRY_DEG]


def spots(ct, gantry_deg):
    """Beamlets that stop in the target, by the density along their ray."""
    angle, depth_mm = np.radians(gantry_deg), np.arange(-300, RADIUS_MM + 1)
    along, across = np.array([[-np.sin(angle), np.cos(angle), 0], [np.cos(angle), np.sin(angle), 0]])
    for side_mm, z_mm in SPOT_SPACING_MM * (np.indices((6, 6)).reshape(2, -1).T - 2.5):
        if np.hypot(side_mm, z_mm) < RADIUS_MM + 3:
            aim_mm = CENTRE_MM + side_mm * across + [0, 0, z_mm]
            index_zyx = ct.grid.to_index(aim_mm + depth_mm[:, None] * along).T[::-1]
            hu = ndimage.map_coordinates(ct.values_zyx, index_zyx, order=1, cval=-1024)
            wet_mm = tissues().density_g_cm3(hu).cumsum()[abs(depth_mm) <= RADIUS_MM]
            ends = tuple((aim_mm - 1000 * along).round(4).tolist()), tuple(aim_mm.round(4).tolist())
            for energy_mev in challenge_machine("proton").energy_mev:
                if wet_mm[0] - 2 < range_mm(energy_mev) < wet_mm[-1] + 5:
                    yield Beamlet(*ends, energy_mev)


def proton_plan(ct):
    """Each field alone gives the target as even a dose as it can."""
    engine, inside, plan = DoseEngine.load("proton", machine=vacuum_machine("proton")), target(ct.grid), []
    patient = engine.prepare(ct)
    for beamlets in (list(spots(ct, angle)) for angle in GANTRY_DEG):
        influence = np.array([patch.expand(ct.grid)[inside] for patch in engine.maps(patient, beamlets)], float).T
        wanted = np.r_[np.ones(len(influence)), np.zeros(len(beamlets))]
        weights, _ = optimize.nnls(np.r_[influence / influence.max(), 0.5 * np.eye(len(beamlets))], wanted)
        plan += zip(beamlets, (weights / influence.max() / 1000).round(3).tolist(), strict=True)
    return [(beamlet, weight) for beamlet, weight in plan if weight > 0]


def main(prefix, particle):
    ct, rng = sample_ct(particle), np.random.default_rng(0)
    plan = photon_plan() if particle == "photon" else proton_plan(ct)
    write_plan(HERE / f"{particle}_plan.json", *zip(*plan, strict=True))
    halves_gy, total_weight = np.zeros((2, *ct.grid.shape_zyx), np.float32), sum(weight for _, weight in plan)
    with monte_carlo(ct, vacuum_machine(particle), "geant4", prefix) as simulate:
        for rounds, histories in enumerate(HISTORIES[particle], 1):
            for half_gy in halves_gy:
                half_gy += sum(w * simulate(beam, int(w * histories / 2 / total_weight) + 1, rng) for beam, w in plan)
            store(HERE / f"{particle}_plan.npz", ct, *halves_gy / rounds)
            print(f"round {rounds}: noise {np.load(HERE / f'{particle}_plan.npz')['noise']:.2%}", flush=True)


def store(path, ct, first_gy, second_gy):
    dose_gy, inside = (first_gy + second_gy) / 2 * body_mask(ct.values_zyx), target(ct.grid)
    target_gy = dose_gy[inside].mean()
    np.savez_compressed(
        path,
        dose=np.rint(STEPS * dose_gy / target_gy * (dose_gy > LOWEST * target_gy)).clip(0, 65535).astype(np.uint16),
        step_gy=target_gy / STEPS,
        noise=np.sqrt(np.mean(((first_gy - second_gy)[inside] / 2) ** 2)) / target_gy,
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
