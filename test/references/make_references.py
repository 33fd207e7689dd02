"""Make the Geant4 references that the accuracy tests read: python test/references/make_references.py GEANT4_PREFIX

Each file holds a few beams on a sample case's CT, the ranges of protons in a block of 0 HU, or photon depth doses
in a cube of 0 HU.
"""

import json
import sys
from pathlib import Path

import numpy as np

from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_ct
from beam3r.io.plans import read_plan, write_plan
from beam3r.machine.catalogue import vacuum_machine
from beam3r.physics.tissue import body_mask
from beam3r.plan.beams import Beamlet, ControlPoint
from beam3r.simulation.geant4 import monte_carlo

HERE = Path(__file__).resolve().parent
HISTORIES = {"photon": 4_000_000, "proton": 30_000}
STEP_GY = {"photon": 5e-7, "proton": 4e-6}  # below the noise; rounding is at random, so without bias
RANGE_ENERGIES_MEV = 31.729, 60.1259, 99.7909, 150.3508, 200.7966
BLOCK = Image(Grid((20, 280, 60), (1.0, 1.0, 3.0), (-29.5, 0.5, -28.5)), np.zeros((20, 280, 60), np.int16))
CUBE = Image(Grid((150, 150, 150), (2.0, 2.0, 2.0), (-149.0, -99.0, -149.0)), np.zeros((150, 150, 150), np.int16))
SQUARES_MM, SQUARE_HISTORIES = (20, 50, 100, 200), 6_000_000  # in each of two runs


def sample_ct(particle):
    return read_ct(next((HERE.parent / f"cases/{particle}-ct/images").glob("*-1/*.mha")))


def draw(particle):
    """Beams through lung, to the sample plan's target."""
    first = read_plan(HERE.parent / f"cases/{particle}-plan.json")[0].beam
    if particle == "photon":
        left, right = np.zeros((2, 80))
        left[37:43], right[37:43] = [-8, -12, -14, -4, -2, -9], [6, 11, 9, 14, 12, 5]
        return [ControlPoint(52.0, first.isocenter_mm, 1000.0, tuple(left), tuple(right))]
    sources_mm = (np.add(first.target_mm, [1000 * np.sin(a), -1000 * np.cos(a), 0]) for a in np.radians([70, 325]))
    return [Beamlet(tuple(mm), first.target_mm, e) for mm, e in zip(sources_mm, (90.5576, 145.4189), strict=True)]


def block_beamlet(energy_mev):
    return Beamlet((0.0, -1000.0, 0.0), (0.0, 0.0, 0.0), energy_mev)


def r80_mm(dose_zyx):
    curve = dose_zyx.sum((0, 2), dtype=float)
    after = curve.argmax() + np.argmax(curve[curve.argmax() :] < 0.8 * curve.max())
    return after + 0.5 - (0.8 * curve.max() - curve[after]) / (curve[after - 1] - curve[after])


def square(side_mm):
    """At 90 cm from the source to the surface."""
    half_mm = side_mm / 2 * (abs(np.arange(-197.5, 200, 5)) < side_mm / 2)
    return ControlPoint(0.0, (0.0, 0.0, 0.0), 1000.0, tuple(-half_mm), tuple(half_mm))


def depth_dose_gy(dose_zyx, side_mm):
    """Means over the middle 60 % of the field's sides, and over each 4 cm of depth from 2 cm on."""
    middle = slice(75 - round(0.15 * side_mm), 75 + round(0.15 * side_mm))
    return dose_zyx[middle, 10:, middle].mean((0, 2), dtype=float).reshape(7, -1).mean(1)


def main(prefix):
    with monte_carlo(CUBE, vacuum_machine("photon"), "geant4", prefix) as simulate:

        def run(side_mm, seed):
            dose_gy = simulate(square(side_mm), SQUARE_HISTORIES, np.random.default_rng([side_mm, seed]))
            return [float(f"{gy:.5g}") for gy in depth_dose_gy(dose_gy, side_mm)]

        (HERE / "depth_dose_gy.json").write_text(json.dumps({s: [run(s, 0), run(s, 1)] for s in SQUARES_MM}) + "\n")
    rng = np.random.default_rng(0)
    with monte_carlo(BLOCK, vacuum_machine("proton"), "geant4", prefix) as simulate:
        ranges_mm = {e: round(r80_mm(simulate(block_beamlet(e), 20_000, rng)), 2) for e in RANGE_ENERGIES_MEV}
    (HERE / "r80_mm.json").write_text(json.dumps(ranges_mm) + "\n")
    for particle, histories in HISTORIES.items():
        ct, stored = sample_ct(particle), {"step_gy": STEP_GY[particle]}
        write_plan(HERE / f"{particle}.json", draw(particle))
        with monte_carlo(ct, vacuum_machine(particle), "geant4", prefix) as simulate:
            for planned in read_plan(HERE / f"{particle}.json"):
                first, second = (simulate(planned.beam, histories // 2, rng) * body_mask(ct.values_zyx) for _ in "ab")
                for part, dose_gy in ("dose", (first + second) / 2), ("noise", (first - second) / 2):
                    steps = np.floor(dose_gy / STEP_GY[particle] + rng.random(dose_gy.shape))
                    stored[f"{planned.name}_{part}"] = steps.clip(-32768, 32767).astype(np.int16)
        np.savez_compressed(HERE / f"{particle}.npz", **stored)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
