"""beam3r serve"""

from pathlib import Path
from typing import Annotated, get_args

import typer

from beam3r.cli.options import Device, PlatformWeights, Summed
from beam3r.errors import InputError


def serve(
    input_dir: Annotated[Path, typer.Option("--input", metavar="DIR", help="Read by each call.")] = Path("/input"),
    output_dir: Annotated[Path, typer.Option("--output", metavar="DIR", help="Written by each.")] = Path("/output"),
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 4743,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", envvar="BEAM3R_HOST", help="The API has no authentication.")
    ] = "127.0.0.1",
    summed: Summed = True,
    machine: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME|FILE", help="Once for each particle. [default: a bundle's own, or the challenge's]"),
    ] = None,
    weights: PlatformWeights = None,
    device: Device = None,
) -> None:
    """Serve Grand Challenge's invoke API. Each POST /invoke does what `run` does.

    \b
    Example:
      beam3r serve --input test/cases/photon-ct --output output
      curl -X POST http://127.0.0.1:4743/invoke
    """
    from beam3r.challenge.server import bind, serve_jobs
    from beam3r.engine import DoseEngine
    from beam3r.io.machines import load_machine
    from beam3r.mr import RegionalGenerators
    from beam3r.plan.beams import Particle
    from beam3r.weights import platform_upload

    machines = {each.particle: each for each in map(load_machine, machine or [])}
    if len(machines) < len(machine or []):
        raise InputError("--machine: give at most one for each particle")
    weights = weights or platform_upload()
    with bind(host, port) as listener:
        engines = [
            DoseEngine.load(particle, weights, device, machines.get(particle)) for particle in get_args(Particle)
        ]
        serve_jobs(
            listener, engines, input_dir, output_dir, generators=RegionalGenerators(weights, device), summed=summed
        )
