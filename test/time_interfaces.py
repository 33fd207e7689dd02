"""Time the reference jobs through the command line and the API, and how they scale. `beam3r bench` times the server.

    python test/time_interfaces.py CT PHOTON_PLAN [interfaces] [long] [large]

The long proton plan writes about 40 GB of maps into the temporary folder.
"""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from beam3r.benchmark.jobs import from_ct, write_job
from beam3r.geometry.grid import Grid, Image
from beam3r.io.images import read_ct, write_image
from beam3r.io.plans import write_plan
from beam3r.machine import challenge_machine

API = "import beam3r; calculator = beam3r.DoseCalculator('ct.mha'); "
API_CALLS = {
    "dose": "calculator.dose('plan.json')",
    "maps": "sum(1 for _ in calculator.maps('plan.json', cropped=True))",
}
# A process started from this one would inherit its peak memory, so a small one starts it and reports.
PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True, stdout=s.DEVNULL); "
PEAK += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss // 1024)"


def timed(name, *arguments):
    """Whole processes, so start-up is included."""
    started = time.perf_counter()
    peak_mib = subprocess.check_output([sys.executable, "-S", "-c", PEAK, sys.executable, *arguments], text=True)
    print(f"{name:44} {time.perf_counter() - started:7.2f} s {int(peak_mib):6} MiB", flush=True)
    shutil.rmtree("out", ignore_errors=True)


def dose(name, beams, *options, image="ct.mha"):
    write_plan(Path("plan.json"), beams)
    timed(f"{name}, {len(beams)} maps", "-m", "beam3r", "dose", image, "plan.json", "-o", "out/sum.mha", *options)


def finer(ct):
    """The same patient in ten times the voxels."""
    shape = np.rint(np.multiply(ct.grid.shape_zyx, 10 ** (1 / 3))).astype(int)
    nearest = [
        ((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(shape, ct.grid.shape_zyx, strict=True)
    ]
    spacing_mm = (np.divide(ct.grid.shape_zyx, shape)[::-1] * ct.grid.spacing_xyz_mm).tolist()
    origin_mm = (ct.grid.to_mm([-0.5] * 3) + np.divide(spacing_mm, 2)).tolist()
    return Image(Grid(tuple(shape.tolist()), tuple(spacing_mm), tuple(origin_mm)), ct.values_zyx[np.ix_(*nearest)])


def main(ct_path, photon_plan, parts):
    timed("--help", "-m", "beam3r", "--help")
    for particle in "photon", "proton":
        print(particle)
        workload = from_ct(ct_path, challenge_machine(particle), photon_plan if particle == "photon" else None, Path())
        beams, tenth = workload.beams, workload.resized(len(workload.beams) // 10).beams
        dose("dose", beams[:1])
        if "interfaces" in parts:
            write_job(Path("job"), workload, 1)
            timed(f"run, {len(beams)} maps", "-m", "beam3r", "run", "job", "out")
            dose("dose --per-map", beams, "--per-map", "out/maps")
            dose("dose", beams)
            for name, call in API_CALLS.items():
                timed(f"API {name}, {len(beams)} maps", "-c", API + call)
        if "long" in parts and particle == "proton":
            dose("dose", 10 * beams)
            dose("dose --per-map", 10 * beams, "--per-map", "out/maps")
        if "large" in parts:
            dose("dose", tenth)
            write_image(Path("finer.mha"), finer(read_ct(Path("ct.mha"))))
            dose("dose on ten times the voxels", tenth, image="finer.mha")


if __name__ == "__main__":
    paths = [Path(name).resolve() for name in sys.argv[1:3]]
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(*paths, sys.argv[3:] or ["interfaces", "long", "large"])
