"""The checks and timings that need a GPU. From the repository's root:

    python test/gpu_check.py [--device cuda] [--maps N]

It needs torch, Triton, NumPy, SciPy and safetensors. Numba adds the CPU twins, and with isal the stack writer.
MONAI adds the synthetic CT. The exit status is 1 if any check fails.
"""

import argparse
import logging
import runpy
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs without installing

from beam3r.devices import choose_device
from beam3r.engine import DoseEngine
from beam3r.errors import InputError
from beam3r.geometry.grid import Grid, Image
from beam3r.kernels.dispatch import TOLERANCE, Operation
from beam3r.kernels.fan import fan_depth
from beam3r.kernels.paths import path_dose
from beam3r.kernels.rays import trace
from beam3r.kernels.release import release
from beam3r.kernels.scan import scanned
from beam3r.kernels.slices import to_slices
from beam3r.kernels.spline import sample
from beam3r.kernels.sweep import sweep
from beam3r.mr import CtGenerator
from beam3r.plan.beam_model import challenge_beam_models
from beam3r.plan.beams import Beamlet, ControlPoint

JOBS = {"photon": (181, (150, 250, 250), (2.0, 2.0, 2.0)), "proton": (500, (110, 450, 450), (1.0, 1.0, 3.0))}
CUTOFF_GY = {"photon": 1e-7, "proton": 1e-6}
COMPARED_MAPS = 4
DOSE_TOLERANCE = (
    2e-3  # relative norm; the network runs in half precision, and rounding can move a proton path by one node
)
HU_TOLERANCE = 2.0  # mean, in the body; cuDNN convolves in TF32
TIMING_S = 0.3


def typical_calls():
    """Each operation with arguments of the sizes that a map has."""
    torch.manual_seed(0)
    lattice = 140, 96, 80
    turned = np.array([[0.8, -0.45, 90.3], [0.6, 0.6, 50.1]])
    yield "spline", sample, (torch.rand(258, 258, 150), turned, lattice, 30)
    yield "spline and gradient", sample, (torch.rand(258, 258, 150).requires_grad_(), turned, lattice, 30)
    yield "fan", fan_depth, (torch.rand(lattice), torch.linspace(0.75, 1, 140), (47.5, 40.2))
    for axis in range(3):
        arguments = torch.rand(4, *lattice), torch.rand(lattice), torch.rand(3), torch.rand(4, 12), axis, 2
        yield f"sweep along {axis}", sweep, arguments
    yield "release", release, (*torch.rand(3, *lattice), torch.rand(4, 3))
    yield "slices", to_slices, (torch.rand(130, 180, 28), torch.rand(150, 28), torch.rand(120, 140, 80), (30, 5, 20))
    stopping, tables = torch.randint(30, (130, 56, 20)) / 16, (torch.rand(56, 20), torch.rand(2, 999), torch.rand(141))
    yield "rays", trace, (stopping, *tables, 2.0, 0.0, 4.0, 32.0)
    yield "scan", scanned, (*scanned.example(16, 64, (768, 96, 1))[:-1], 16)
    shifts = ((0.4 * torch.randn(128, 130, 2)).cumsum(1).round() + torch.tensor([8, 3])).int()
    yield (
        "paths",
        path_dose,
        (8 * torch.rand(130, 56, 20), torch.rand(40, 14), shifts, torch.linspace(0, 9, 1000).sin()),
    )


def moved(arguments, device):
    """Copies, because a twin may overwrite its input."""
    return [
        a.detach().to(device, copy=True).requires_grad_(a.requires_grad) if isinstance(a, torch.Tensor) else a
        for a in arguments
    ]


def value_and_gradients(function, arguments):
    value = function(*arguments)
    inputs = [a for a in arguments if isinstance(a, torch.Tensor) and a.requires_grad]
    return [value.detach(), *(torch.autograd.grad(value, inputs, value.detach()) if inputs else [])]


def now(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def milliseconds(function, arguments, device):
    arguments, calls, started = moved(arguments, device), 0, now(device)
    while time.perf_counter() - started < TIMING_S:
        value_and_gradients(function, arguments)
        calls += 1
    return 1e3 * (now(device) - started) / calls


def verdict(name, difference, tolerance, note=""):
    passed = bool(difference < tolerance)
    print(f"{'ok  ' if passed else 'FAIL'} {name:22} differs by {difference:.1e}  {note}", flush=True)
    return passed


def check_kernel(name, operation, arguments, device):
    """It calls the twin directly, because the dispatcher would hide a failure by falling back."""
    if device.type not in operation.twins:
        print(f"skip {name}: no twin on {device.type}")
        return True
    try:
        twin = operation.twin(device.type)
        found, wanted = (value_and_gradients(f, moved(arguments, device)) for f in (twin, operation.plain))
        differences = [float((a - b).norm() / b.norm()) for a, b in zip(found, wanted, strict=True)]
        difference = np.max([*differences, operation.difference(twin, device)])
        twin_ms, plain_ms = (milliseconds(f, arguments, device) for f in (twin, operation.plain))
    except Exception as error:
        print(f"FAIL {name}: {type(error).__name__}: {error}")
        return False
    return verdict(name, difference, TOLERANCE, f"twin {twin_ms:8.3f} ms, definition {plain_ms:8.3f} ms")


def thorax(shape_zyx, spacing_xyz_mm):
    """An elliptic body with two lungs, a tumour, a spine and ribs, centred on the origin."""
    grid = Grid(shape_zyx, spacing_xyz_mm, tuple(((1 - np.array(shape_zyx[::-1])) / 2 * spacing_xyz_mm).tolist()))
    z, y, x = np.ix_(*((np.arange(n) - (n - 1) / 2) * s for n, s in zip(shape_zyx, spacing_xyz_mm[::-1], strict=True)))
    radius, hu = np.hypot(x / 175, y / 120), np.full(shape_zyx, -1024, np.int16)
    for region, value in [
        (radius < 1, 30),
        ((abs(radius - 0.87) < 0.04) & (z % 30 < 12), 500),
        (np.hypot((abs(x) - 75) / 60, y / 80) < np.sqrt((1 - (z / 130) ** 2).clip(0)), -780),
        (np.hypot(x, y - 75) < 20, 400),
        (np.hypot(x - 60, y) < np.sqrt((20**2 - z**2).clip(0)), 40),
    ]:
        np.copyto(hu, value, where=region)
    return Image(grid, hu)


def beams_of(particle, count):
    """An arc of ragged apertures around the tumour, or three fields of spots."""
    rng, energies_mev = np.random.default_rng(0), challenge_beam_models()[1].energy_mev
    for index in range(count):
        if particle == "photon":
            left, right = np.pad(rng.uniform(5, 50, (2, 22)).round() * [[-1], [1]], [(0, 0), (29, 29)]).tolist()
            yield ControlPoint(2.0 * index - 180, (60.0, 0.0, 0.0), 1000.0, tuple(left), tuple(right))
        else:
            angle, target = np.radians(20 + 70 * (index % 3)), rng.uniform(-25, 25, 3) + np.array([60, 0, 0])
            source = target + 1000 * np.array([np.sin(angle), -np.cos(angle), 0])
            yield Beamlet(tuple(source.tolist()), tuple(target.tolist()), float(rng.choice(energies_mev)))


def check_dose(engine, ct, beams):
    chosen = beams[:: -(-len(beams) // COMPARED_MAPS)]
    reference = DoseEngine.load(engine.particle, device="cpu")
    differences = []
    for pair in zip(*(e.maps(e.prepare(ct), chosen) for e in (engine, reference)), strict=True):
        found, wanted = (patch.expand(ct.grid) for patch in pair)
        differences.append(np.linalg.norm(found - wanted) / np.linalg.norm(wanted))
    return verdict(
        f"{engine.particle} dose", np.max(differences), DOSE_TOLERANCE, f"from the CPU's, in {len(chosen)} maps"
    )


def time_job(engine, ct, beams):
    def job(name, consume):
        started = now(engine.device)
        patient = engine.prepare(ct)
        prepared = now(engine.device)
        for patch in engine.maps(patient, beams, [CUTOFF_GY[engine.particle]] * len(beams)):
            consume(patch)
        ended = now(engine.device)
        print(
            f"time {engine.particle}, {name}: {ended - started:.2f} s, which is {prepared - started:.2f} s to prepare"
            f" and {1e3 * (ended - prepared) / len(beams):.1f} ms for each of {len(beams)} maps",
            flush=True,
        )

    job("engine, first job", lambda patch: None)  # allocates the pinned memory
    if not (find_spec("isal") and find_spec("numba")):
        print("skip the stack writer: it needs isal and numba")
        return
    from beam3r.io.doses import StackWriter
    from beam3r.io.runs import Runs

    with tempfile.TemporaryDirectory() as folder, StackWriter(Path(folder, "stack.mha"), ct.grid, len(beams)) as writer:
        job("engine and writer, second job", lambda patch: writer.append(Runs.of(patch, ct.grid)))


def check_generator(particle, ct, device):
    simulate = runpy.run_path(Path(__file__).parent / "support/bssfp.py")["simulate"]
    mr = Image(ct.grid, simulate(ct.values_zyx, ct.grid.spacing_xyz_mm))
    generator = CtGenerator.load(device=str(device))
    generator.warm_up()
    for image in "first", "second":
        started = now(device)
        found = generator(mr).values_zyx
        print(f"time synthetic CT on the {particle} grid, {image} image: {now(device) - started:.2f} s", flush=True)
    difference = np.abs(found - CtGenerator.load(device="cpu")(mr).values_zyx)[ct.values_zyx > -1024].mean()
    return verdict(f"{particle} synthetic CT", difference, HU_TOLERANCE, "HU from the CPU's")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="cpu, cuda or cuda:N (default: cuda)")
    parser.add_argument("--maps", type=int, help="maps in each job (default: 181 control points and 500 beamlets)")
    options = parser.parse_args()
    if options.maps is not None and options.maps < 1:
        parser.error(f"--maps: expected at least 1, got {options.maps}")
    try:
        device = choose_device(options.device)
    except InputError as error:
        parser.error(str(error))
    logging.basicConfig(stream=sys.stdout, format="log  %(message)s")
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{hardware}, {torch.get_num_threads()} CPU threads, torch {torch.__version__}")
    if not find_spec("numba"):
        print("skip the CPU twins: without numba the CPU runs the definitions")
        modules = [module for name, module in sys.modules.items() if name.startswith("beam3r.kernels.")]
        for operation in (x for module in modules for x in vars(module).values() if isinstance(x, Operation)):
            operation.twins = {kind: name for kind, name in operation.twins.items() if kind != "cpu"}

    passed = [check_kernel(*call, device) for call in typical_calls()]
    for particle, (count, *geometry) in JOBS.items():
        engine = DoseEngine.load(particle, device=options.device)
        ct, beams = thorax(*geometry), list(beams_of(particle, options.maps or count))
        started = now(device)
        engine.warm_up()
        print(f"time {particle}, warm-up: {now(device) - started:.1f} s")
        if device.type == "cuda":
            passed.append(bool(engine.canvas.graphs))
            print(f"{'ok  ' if passed[-1] else 'FAIL'} {len(engine.canvas.graphs)} CUDA graphs")
        time_job(engine, ct, beams)
        passed.append(check_dose(engine, ct, beams))
        if find_spec("monai"):
            passed.append(check_generator(particle, ct, device))
        else:
            print("skip the synthetic CT: it needs MONAI")
    if device.type == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated(device) / 2**20:.0f} MiB")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
