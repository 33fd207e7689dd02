"""beam3r serve"""

from pathlib import Path
from typing import Annotated, get_args

import typer

from beam3r.cli.options import Device, Summed, Weights


def serve(
    input_dir: Annotated[Path, typer.Option("--input", metavar="DIR", help="Read by each call.")] = Path("/input"),
    output_dir: Annotated[Path, typer.Option("--output", metavar="DIR", help="Written by each.")] = Path("/output"),
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65535, help="0 picks a free port.")] = 4743,
    host: Annotated[
        str, typer.Option(metavar="ADDRESS", envvar="BEAM3R_HOST", help="The API has no authentication.")
    ] = "127.0.0.1",
    summed: Summed = True,
    weights: Weights = None,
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
    from beam3r.mr import RegionalGenerators
    from beam3r.plan.beams import Particle

    with bind(host, port) as listener:
        engines = [DoseEngine.load(particle, weights, device) for particle in get_args(Particle)]
        serve_jobs(
            listener, engines, input_dir, output_dir, generators=RegionalGenerators(weights, device), summed=summed
        )
