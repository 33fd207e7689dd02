"""Label sets in the data set's own layout."""

import json
import zlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from beam3r.devices import choose_device
from beam3r.errors import InputError
from beam3r.geometry.grid import IDENTITY, Image
from beam3r.io.cases import PHANTOM, SHARE_KEY, VARIANT_SEPARATOR, CaseFolder, map_path
from beam3r.io.files import Staging, naming, writing
from beam3r.io.image_files import image_files
from beam3r.io.images import FORMATS, read_ct, write_image
from beam3r.io.machines import write_machine
from beam3r.io.plans import read_plan, write_plan
from beam3r.io.schema import load_json
from beam3r.machine import Linac, Machine, challenge_machine, check_beam
from beam3r.machine.catalogue import differing_keys
from beam3r.machine.linac import SPECTRUM_KEYS
from beam3r.physics.tissue import body_mask
from beam3r.plan.beams import ControlPoint, Particle, PlannedBeam, positioned
from beam3r.progress import Progress, silent
from beam3r.simulation.anatomy import patient_variant, phantom
from beam3r.simulation.geant4 import Simulate, Transport, monte_carlo
from beam3r.simulation.ledger import Ledger
from beam3r.simulation.plans import Fields, displaced, draw_beams
from beam3r.simulation.sources import nominal_histories
from beam3r.simulation.spectra import DRAWN, with_drawn_spectrum

CT_SUFFIXES = tuple(FORMATS)
RAW_EVERY = 4  # one variant in this many keeps its couch and its air


@dataclass(frozen=True)
class Simulation:
    geant4: Path
    transport: Transport | Literal["gpu"]
    histories: int  # for each map
    noise: bool  # also write a sample of each map's noise
    seed: int
    machine: Machine | None = None  # by default each case's own, or else the challenge's


@dataclass(frozen=True)
class Drawing:
    machine: Machine
    maps: int  # in each case
    altered: bool
    fields: Fields
    seed: int
    any_linac: bool = False  # a spectrum for each case, and fields that are turned and off the axis


def _generator(seed: int, *names: str) -> np.random.Generator:
    """Each case and map has its own stream, so that a resumed run draws what a whole one would have."""
    return np.random.default_rng([seed, *(zlib.crc32(name.encode()) for name in names)])


def find_cts(paths: Sequence[Path]) -> list[Path]:
    """The files and DICOM series given, and those in the folders given."""
    files = [file for path in paths for file in _cts_at(path)]
    seen: dict[str, Path] = {}
    for file in files:
        if (other := seen.setdefault(case_name(file, 0), file)) != file:
            raise InputError(f"{file}: cases are named after their CT, and {other} has the same name")
    return files


def _cts_at(path: Path) -> list[Path]:
    if path.is_file():
        return [path]
    entries = sorted(path.glob("[!.]*"))
    if not (found := [entry for entry in entries if entry.name.lower().endswith(CT_SUFFIXES)]):
        from beam3r.io.dicom_series import holds_dicom

        found = list(filter(holds_dicom, entries)) or list(filter(holds_dicom, [path.resolve()]))
    if not found:
        raise InputError(f"{path}: no CT here; expected a file, or a folder with DICOM or {', '.join(CT_SUFFIXES)}")
    return found


def case_name(ct_path: Path | None, variant: int) -> str:
    return f"{ct_path.name.split('.')[0] if ct_path else PHANTOM}{VARIANT_SEPARATOR}{variant:03d}"


def draw_case(root: Path, ct_path: Path | None, variant: int, drawing: Drawing) -> Path:
    """Write the image and plan of one variant of a CT, or of a phantom, unless they exist."""
    case = CaseFolder(root / case_name(ct_path, variant))
    if not case.plan_path.exists():
        particle = drawing.machine.particle
        rng = _generator(drawing.seed, case.name, particle)
        if ct_path:
            masked = (variant + zlib.crc32(ct_path.name.encode())) % RAW_EVERY != 0
            Staging(image_files(ct_path)).check(case.ct_path)
            source = read_ct(ct_path)
            with naming(ct_path):
                ct = patient_variant(source, particle, rng, masked, drawing.altered)
        else:
            ct = phantom(particle, rng, variant)
        beams = draw_beams(ct, drawing.machine, drawing.maps, drawing.fields, rng)
        machine = drawing.machine
        if drawing.any_linac and isinstance(machine, Linac):
            beams = [displaced(beam, machine, rng) for beam in beams if isinstance(beam, ControlPoint)]
            machine = with_drawn_spectrum(machine, rng)
        write_image(case.ct_path, ct)
        if not case.machine_path.exists() or case.machine() != machine:  # it may be the user's own file
            write_machine(case.machine_path, machine)
        write_plan(case.plan_path, beams)
    return case.folder


def simulate_case(folder: Path, simulation: Simulation, progress: Progress = silent) -> int:
    """Write the dose of every beam of the case's plan that has none or a stale one, and return how many those were."""
    case = CaseFolder(folder)
    name, plan_path = case.name, case.plan_path
    plan = read_plan(plan_path)
    machine = _machine(case, plan[0].beam.particle, simulation.machine)
    for planned in plan:
        with naming(plan_path, planned.name):
            check_beam(machine, planned.beam)
    ct = read_ct(case.ct_path)
    ledger = Ledger(case, ct, machine, plan)
    if not (missing := [planned for planned in plan if not ledger.is_finished(planned)]):
        return 0
    if not np.allclose(ct.grid.direction, IDENTITY):
        raise InputError(f"{case.ct_path}: direction: a case must be stored along the LPS axes")
    with naming(plan_path):
        missing = [replace(planned, beam=positioned(planned.beam, ct.patient_position)) for planned in missing]
    nominal = [nominal_histories(planned.beam, machine) for planned in plan]
    _record(case, simulation, machine, nominal, resumed=len(missing) < len(plan))
    ledger.begin(missing)
    body = body_mask(ct.values_zyx)

    def write(maps: Path, planned: PlannedBeam, dose_gy: np.ndarray) -> None:
        write_image(map_path(maps, planned), Image(ct.grid, dose_gy * body))

    with (
        _transport(ct, machine, simulation) as simulate,
        progress(len(missing)) as advance,
    ):
        for planned in missing:
            rng = _generator(simulation.seed, name, planned.name)
            if simulation.noise:
                first, second = (simulate(planned.beam, simulation.histories // 2, rng) for _ in range(2))
                write(case.noise_folder, planned, (first - second) / 2)
                write(case.dose_folder, planned, (first + second) / 2)
            else:
                write(case.dose_folder, planned, simulate(planned.beam, simulation.histories, rng))
                map_path(case.noise_folder, planned).unlink(missing_ok=True)  # it was an earlier map's
            ledger.finish(planned)
            advance()
    return len(missing)


def _transport(ct: Image, machine: Machine, simulation: Simulation) -> AbstractContextManager[Simulate]:
    if simulation.transport != "gpu":
        return monte_carlo(ct, machine, simulation.transport, simulation.geant4)
    if not isinstance(machine, Linac):
        raise InputError("--transport: gpu moves only photons; use condensed for protons")
    device = choose_device("cuda")

    from beam3r.simulation.gpu.transport import GpuTransport  # needs Triton

    return nullcontext(GpuTransport(ct, machine, simulation.geant4, device))


def _machine(case: CaseFolder, particle: Particle, given: Machine | None) -> Machine:
    own = case.machine()
    ignored = SPECTRUM_KEYS if own and own.name == DRAWN else ()
    if own and given and (keys := [key for key in differing_keys(given, own) if key not in ignored]):
        raise InputError(f"{case.folder}: {keys[0]}: this case is for another machine; use another folder")
    return own or given or challenge_machine(particle)


def _record(
    case: CaseFolder, simulation: Simulation, machine: Machine, nominal: Sequence[float], resumed: bool
) -> None:
    path = case.record_path
    settings = {"transport": simulation.transport, "histories_per_map": simulation.histories}
    record = settings | {SHARE_KEY: simulation.histories / max(float(np.mean(nominal)), 1)}  # follows the plan
    with naming(path):
        begun = load_json(path) if resumed and path.exists() else settings
        if not isinstance(begun, dict) or {key: begun.get(key) for key in settings} != settings:
            raise InputError("this case was begun with other settings; repeat those, or use another folder")
    if not case.machine_path.exists():  # first: a record without it stands for vacuum
        write_machine(case.machine_path, machine)
    with Staging() as staging, writing(path):
        staging.add(path).write_text(json.dumps(record), "utf-8")
