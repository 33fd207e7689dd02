"""beam3r simulate"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.cli.options import MachineName, ParticleName, Scheduler
from beam3r.errors import InputError


class TransportName(StrEnum):
    GEANT4 = "geant4"
    CONDENSED = "condensed"
    GPU = "gpu"


class FieldsName(StrEnum):
    SMALL = "small"
    MIXED = "mixed"
    LARGE = "large"
    WIDEST = "widest"


def simulate(
    labels: Annotated[Path, typer.Argument(metavar="LABELS", help="Folder of cases, made or added to.")],
    cts: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[CT]...", help="CT files or DICOM series, or folders of them, to draw from."),
    ] = None,
    *,
    geant4: Annotated[Path, typer.Option(metavar="DIR", help="Prefix of a Geant4 installation.")],
    histories: Annotated[float, typer.Option(min=2, max=1e9, help="Primaries for each map.")],
    particle: Annotated[ParticleName | None, typer.Option(help="Particle of the cases to draw.")] = None,
    machine: MachineName = None,
    transport: Annotated[TransportName, typer.Option(help="What moves charged particles.")] = TransportName.GEANT4,
    variants: Annotated[int, typer.Option(min=1, help="Cases for each CT.")] = 1,
    phantoms: Annotated[int, typer.Option(min=0, help="Blocks, heads, limbs, air gaps and metal.")] = 0,
    maps: Annotated[int, typer.Option(min=1, help="Beams in each case.")] = 10,
    alter: Annotated[bool, typer.Option(help="Warp each CT and vary its tissues, as training wants.")] = True,
    fields: Annotated[
        FieldsName, typer.Option(help="Apertures: small, up to 5 cm; large, 10 to 20; widest, 20 to 40; or mixed.")
    ] = FieldsName.MIXED,
    any_linac: Annotated[
        bool, typer.Option("--any-linac", help="Draw a spectrum for each case, and turn and shift its fields.")
    ] = False,
    noise: Annotated[bool, typer.Option(help="Also write noise/, as a reference wants.")] = False,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the cases and of the transport.")] = 0,
    scheduler: Scheduler = None,
) -> None:
    """Make Monte Carlo labels in the data set's layout. Run it again to resume.

    Without CTs or phantoms, it simulates the plans of the cases that LABELS already holds.

    \b
    Examples:
      beam3r simulate labels cts --geant4 g4 --particle proton --histories 1e5 --variants 4 --phantoms 2
      beam3r simulate my-cases --geant4 g4 --histories 2e7 --noise --scheduler tcp://127.0.0.1:8786
    """
    from beam3r.cohort.runner import require_success, run_cases
    from beam3r.cohort.simulate import drawing_jobs, simulation_jobs
    from beam3r.io.machines import load_machine
    from beam3r.machine.catalogue import challenge_machine, require_particle
    from beam3r.simulation.geant4 import build_driver
    from beam3r.simulation.gpu.tables import tables
    from beam3r.simulation.labels import Drawing, Simulation, find_cts

    chosen = None if machine is None else load_machine(machine)
    if chosen and particle:
        require_particle(chosen, particle.value)
    simulation = Simulation(geant4.resolve(), transport.value, int(histories), noise, seed, chosen)
    drawn_for = chosen or (challenge_machine(particle.value) if particle else None)
    files = find_cts(cts or [])
    if any_linac and not ((files or phantoms) and drawn_for and drawn_for.particle == "photon"):
        raise InputError("--any-linac: applies only to photon cases that are drawn")
    (tables if transport is TransportName.GPU else build_driver)(simulation.geant4)
    if not files and not phantoms:
        jobs = simulation_jobs(labels, simulation)
    elif drawn_for is None:
        raise InputError("--particle: say whether to draw photon or proton cases, or give --machine")
    else:
        drawing = Drawing(drawn_for, maps, alter, fields.value, seed, any_linac)
        jobs = drawing_jobs(labels, files, variants, phantoms, drawing, simulation)
    require_success(run_cases(jobs, scheduler, progress))
    log.info("%s: every map is simulated", labels)
