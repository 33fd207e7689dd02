"""Uniform blocks without a magnetic field: python test/references/no_field.py [GEANT4_PREFIX]

It prints the shipped weights' dose over the stored references. With a prefix it first simulates those again.
"""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from beam3r.engine import DoseEngine
from beam3r.geometry.grid import Grid, Image
from beam3r.machine import challenge_machine
from beam3r.simulation.geant4 import monte_carlo

HERE = Path(__file__).resolve().parent
STORED = HERE / "no_field_gy.json"
square = runpy.run_path(str(HERE / "make_references.py"))["square"]
NOMINAL_MV = 6, 18
HISTORIES_BY_SIDE_MM = {20: 3_000_000, 100: 8_000_000, 300: 12_000_000}
TOTAL_HU, TOTAL_HISTORIES = (-900, -750, 0, 1450), 1_000_000  # densities of 0.1, 0.25, 1 and 2 g/cm3


def linac(nominal_mv):
    """The challenge's spectrum, stretched."""
    machine = challenge_machine("photon")
    return replace(machine, field_z_tesla=0, spectrum_edges_mev=np.multiply(machine.spectrum_edges_mev, nominal_mv / 6))


def block(hu, width, depth):
    """Its surface is 90 cm from the source."""
    shape = width, depth, width
    return Image(Grid(shape, (2.0, 2.0, 2.0), (1.0 - width, -99.0, 1.0 - width)), np.full(shape, hu, np.int16))


def depth_dose_gy(dose_zyx, side_mm):
    """Means over the middle 60 % of the field's sides, and over each 6 cm of depth from 4 cm on."""
    middle = slice(len(dose_zyx) // 2 - round(0.15 * side_mm), len(dose_zyx) // 2 + round(0.15 * side_mm))
    return dose_zyx[middle, 20:, middle].mean((0, 2), dtype=float).reshape(6, -1).mean(1)


def cases():
    """Each one's image, beam, histories and measure, by name."""
    found = {}
    for side_mm, histories in HISTORIES_BY_SIDE_MM.items():
        image = block(0, max(120, side_mm * 7 // 10), 200)
        found[f"{side_mm} mm"] = image, square(side_mm), histories, lambda gy, mm=side_mm: depth_dose_gy(gy, mm)
    for hu in TOTAL_HU:
        found[f"{hu} HU"] = block(hu, 100, 100), square(40), TOTAL_HISTORIES, lambda gy: gy.sum(dtype=float)[None]
    return found


def ratios(nominal_mv, name):
    engine, (image, beam, _, measure) = DoseEngine.load("photon", machine=linac(nominal_mv)), cases()[name]
    found_gy = measure(engine.summed(engine.prepare(image), [beam], [1]).values_zyx)
    return found_gy / json.loads(STORED.read_text())[f"{nominal_mv} MV, {name}"]


def simulate_all(prefix):
    stored, rng = {}, np.random.default_rng(0)
    for nominal_mv in NOMINAL_MV:
        for name, (image, beam, histories, measure) in cases().items():
            with monte_carlo(image, linac(nominal_mv), "condensed", prefix) as simulate:
                stored[f"{nominal_mv} MV, {name}"] = [
                    float(f"{gy:.5g}") for gy in measure(simulate(beam, histories, rng))
                ]
    STORED.write_text(json.dumps(stored) + "\n")


if __name__ == "__main__":
    if sys.argv[1:]:
        simulate_all(Path(sys.argv[1]))
    for nominal_mv in NOMINAL_MV:
        for name in cases():
            print(f"{nominal_mv} MV, {name}:", *(f"{ratio:.3f}" for ratio in ratios(nominal_mv, name)), flush=True)
