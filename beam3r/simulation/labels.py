"""Label sets in the data set's own layout: CASE/CASE.json, CASE/image/ct.mha and CASE/dose/*.mha."""

import json
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from beam3r.errors import InputError
from beam3r.geometry.grid import IDENTITY, Image
from beam3r.io.files import naming
from beam3r.io.images import FORMATS, read_ct, write_image
from beam3r.io.plans import read_plan, write_plan
from beam3r.physics.tissue import body_mask
from beam3r.plan.beam_model import challenge_beam_models
from beam3r.plan.beams import ControlPoint, Particle
from beam3r.simulation.anatomy import patient_variant, phantom
from beam3r.simulation.geant4 import Transport, monte_carlo
from beam3r.simulation.plans import Fields, draw_beams
from beam3r.simulation.sources import nominal_histories

VARIANT_SEPARATOR = "--"  # PATIENT--VARIANT, so that a split keeps a patient's variants together
PHANTOM = "phantom"
CT_SUFFIXES = tuple(FORMATS)
RAW_EVERY = 4  # one variant in this many keeps its couch and its air


@dataclass(frozen=True)
class Simulation:
    geant4: Path
    transport: Transport
    histories: int  # for each map
    noise: bool  # also write a sample of each map's noise
    seed: int


@dataclass(frozen=True)
class Drawing:
    particle: Particle
    maps: int  # in each case
    altered: bool
    fields: Fields
    seed: int


def _generator(seed: int, *names: str) -> np.random.Generator:
    """Each case and map has its own stream, so that a resumed run draws what a whole one would have."""
    return np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])


def find_cts(paths: Sequence[Path]) -> list[Path]:
    """The files given and the images in the folders given."""
    files = []
    for path in paths:
        found = sorted(p for p in path.iterdir() if p.name.lower().endswith(CT_SUFFIXES)) if path.is_dir() else [path]
        if not found or not found[0].is_file():
            raise InputError(f"{path}: no CT here; expected a file, or a folder with {', '.join(CT_SUFFIXES)}")
        files += found
    seen: dict[str, Path] = {}
    for file in files:
        if (other := seen.setdefault(case_name(file, 0), file)) != file:
            raise InputError(f"{file}: cases are named after their CT, and {other} has the same name")
    return files


def case_name(ct_path: Path | None, variant: int) -> str:
    return f"{ct_path.name.split('.')[0] if ct_path else PHANTOM}{VARIANT_SEPARATOR}{variant:03d}"


def draw_case(root: Path, ct_path: Path | None, variant: int, drawing: Drawing) -> Path:
    """Write the image and plan of one variant of a CT, or of a phantom, unless they exist."""
    case = root / case_name(ct_path, variant)
    plan_path = case / f"{case.name}.json"
    if not plan_path.exists():
        particle, rng = drawing.particle, _generator(drawing.seed, case.name, drawing.particle)
        if ct_path:
            masked = (variant + zlib.crc32(ct_path.name.encode())) % RAW_EVERY != 0
            source = read_ct(ct_path)
            with naming(ct_path):
                ct = patient_variant(source, particle, rng, masked, drawing.altered)
        else:
            ct = phantom(particle, rng, slabs=variant % 2 == 1)
        (case / "image").mkdir(parents=True, exist_ok=True)
        write_image(case / "image/ct.mha", ct)
        write_plan(plan_path, draw_beams(ct, particle, drawing.maps, drawing.fields, rng))
    return case


def simulate_case(case: Path, simulation: Simulation, progress: Callable[[], object] = lambda: None) -> None:
    """Write the dose of every beam of the case's plan that has none yet."""
    plan_path = case / f"{case.name}.json"
    plan, (photon, proton) = read_plan(plan_path), challenge_beam_models()
    for planned in plan:
        with naming(plan_path, planned.name):
            photon.check(planned.beam) if isinstance(planned.beam, ControlPoint) else proton.check(planned.beam)
    missing = [planned for planned in plan if not (case / "dose" / f"{planned.name}.mha").exists()]
    for _ in range(len(plan) - len(missing)):
        progress()
    if not missing:
        return
    _record(case, simulation, [nominal_histories(planned.beam) for planned in plan], resumed=len(missing) < len(plan))
    ct = read_ct(case / "image/ct.mha")
    if not np.allclose(ct.grid.direction, IDENTITY):
        raise InputError(f"{case / 'image/ct.mha'}: direction: a case must be stored along the LPS axes")
    body = body_mask(ct.values_zyx)

    def write(folder: str, name: str, dose_gy: np.ndarray) -> None:
        (case / folder).mkdir(exist_ok=True)
        write_image(case / folder / f"{name}.mha", Image(ct.grid, dose_gy * body))

    with monte_carlo(ct, plan[0].beam.particle, simulation.transport, simulation.geant4) as simulate:
        for planned in missing:
            rng = _generator(simulation.seed, case.name, planned.name)
            if simulation.noise:
                first, second = (simulate(planned.beam, simulation.histories // 2, rng) for _ in range(2))
                write("noise", planned.name, (first - second) / 2)
                write("dose", planned.name, (first + second) / 2)
            else:
                write("dose", planned.name, simulate(planned.beam, simulation.histories, rng))
            progress()


def _record(case: Path, simulation: Simulation, nominal: Sequence[float], resumed: bool) -> None:
    path = case / "simulation.json"
    record = {
        "transport": simulation.transport,
        "histories_per_map": simulation.histories,
        "share_of_challenge_histories": simulation.histories / max(float(np.mean(nominal)), 1),
    }
    if resumed and path.exists() and json.loads(path.read_bytes()) != record:
        raise InputError(f"{path}: this case was begun with other settings; repeat those, or use another folder")
    path.write_text(json.dumps(record))
