"""beam3r run"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import progress
from beam3r.cli.options import Device, Summed, Weights
from beam3r.paths import bundle_files


def run(
    input_dir: Annotated[Path, typer.Argument(metavar="INPUT", help="A job's input folder, laid out like /input.")],
    output_dir: Annotated[Path, typer.Argument(metavar="OUTPUT", help="Where the ten stacks go, as in /output.")],
    summed: Summed = True,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Run one DoseRAD2026 job. The task is detected from the input.

    \b
    Example:
      beam3r run test/cases/proton-ct output
    """
    from beam3r.challenge.job import run_job
    from beam3r.challenge.metadata import read_job

    job = read_job(input_dir)

    from beam3r.engine import DoseEngine  # last: a bad job is refused without waiting for PyTorch

    engine = DoseEngine.load(job.particle, weights, device)
    generators = None
    if job.has_mr:
        from beam3r.mr import RegionalGenerators

        generators = RegionalGenerators(weights, device)
    with progress(job.map_count) as advance:
        run_job(
            job,
            engine,
            output_dir,
            generators=generators,
            summed=summed,
            other_inputs=bundle_files(weights),
            progress=advance,
        )
