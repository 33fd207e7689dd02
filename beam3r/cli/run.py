"""beam3r run"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import progress
from beam3r.cli.options import Device, MachineName, PlatformWeights, Summed
from beam3r.weights import bundle_files


def run(
    input_dir: Annotated[Path, typer.Argument(metavar="INPUT", help="A job's input folder, laid out like /input.")],
    output_dir: Annotated[Path, typer.Argument(metavar="OUTPUT", help="Where the ten stacks go, as in /output.")],
    summed: Summed = True,
    machine: MachineName = None,
    weights: PlatformWeights = None,
    device: Device = None,
) -> None:
    """Run one DoseRAD2026 job. The task is detected from the input.

    \b
    Example:
      beam3r run test/cases/proton-ct output
    """
    from beam3r.challenge.job import run_job
    from beam3r.challenge.metadata import read_job
    from beam3r.io.machines import load_machine, machine_file
    from beam3r.weights import platform_upload, require_used

    job, chosen = read_job(input_dir), None if machine is None else load_machine(machine)
    require_used(weights, [job.particle, "sct"] if job.has_mr else [job.particle])
    weights = weights or platform_upload()

    from beam3r.engine import DoseEngine  # last: a bad job is refused without waiting for PyTorch

    engine = DoseEngine.load(job.particle, weights, device, chosen)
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
            other_inputs=[machine_file(machine), *bundle_files(weights)],
            progress=advance,
        )
