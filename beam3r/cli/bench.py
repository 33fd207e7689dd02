"""beam3r bench"""

import json
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.options import Device, MachineName, ParticleName, Weights
from beam3r.errors import InputError


def bench(
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A job's input folder, or a CT to make a job on.")],
    particle: Annotated[ParticleName | None, typer.Option(help="With a CT: which job to make.")] = None,
    plan: Annotated[
        Path | None, typer.Option(metavar="FILE", help="With a CT: a photon plan to take apertures from.")
    ] = None,
    maps: Annotated[int | None, typer.Option(min=2, max=10_000, help="Largest job. [default: 181 or 500]")] = None,
    peer: Annotated[bool, typer.Option(help="Also time PyDoseRT, if it is installed.")] = True,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Also write the figures.")] = None,
    machine: MachineName = None,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Time whole /invoke calls, and fit the challenge's runtime model.

    \b
    Examples:
      beam3r bench test/cases/proton-ct
      beam3r bench ct.mha --particle photon --plan plan.json --json photon.json
    """
    if source.is_dir() == (particle is not None) or (plan and particle is not ParticleName.PHOTON):
        raise InputError(f"{source}: give a job folder alone, or a CT with --particle; --plan is for photons")

    from rich.console import Console

    from beam3r.benchmark.jobs import from_ct, from_job
    from beam3r.benchmark.report import measure, tables
    from beam3r.challenge.metadata import read_job
    from beam3r.io.files import Staging
    from beam3r.io.image_files import image_files
    from beam3r.io.machines import load_machine, machine_file
    from beam3r.machine.catalogue import challenge_machine, require_particle
    from beam3r.weights import bundle_files

    inputs = image_files(source) if particle else read_job(source).files()
    with (
        Staging([*inputs, plan, machine_file(machine), *bundle_files(weights)]) as staging,
        tempfile.TemporaryDirectory() as folder,
    ):
        record_path = staging.add(json_path) if json_path else None
        if particle:
            require_particle(drawn_for := load_machine(machine or challenge_machine(particle.value)), particle.value)
            workload = from_ct(source, drawn_for, plan, Path(folder))
        else:
            workload = from_job(source)
        record = measure(workload, maps, machine, weights, device, peer, Path(folder))
        if record_path:
            record_path.write_text(json.dumps(record, indent=2) + "\n", "utf-8")
    Console().print(*tables(record))
