"""beam3r dose"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.cli.options import Device, MachineName, Scheduler, Weights
from beam3r.errors import InputError


class Modality(StrEnum):
    CT = "ct"
    MR = "mr"


def dose(
    image: Annotated[
        Path,
        typer.Argument(
            metavar="IMAGE",
            help=".mha, .mhd, .nii, .nii.gz, .nrrd or a folder with a DICOM series. Without PLAN, a folder of cases.",
        ),
    ],
    plan: Annotated[
        Path | None, typer.Argument(metavar="[PLAN]", help="Plan JSON, as in the DoseRAD2026 data set.")
    ] = None,
    *,
    output: Annotated[
        Path,
        typer.Option(
            "--output", "-o", metavar="SUM", help="Summed dose in Gy: .mha, .nii, .nii.gz, .nrrd, or .dcm for RTDOSE."
        ),
    ],
    per_map: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write each control point or beamlet here, unweighted.")
    ] = None,
    influence: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the dose-influence matrix, as SciPy's sparse .npz.")
    ] = None,
    influence_cutoff: Annotated[
        float, typer.Option(metavar="PERCENT", help="Leave out entries up to this share of their map's maximum.")
    ] = 0.0,
    influence_mask: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Leave out the voxels where this image is 0.")
    ] = None,
    modality: Annotated[Modality, typer.Option(help="What IMAGE is: a CT in HU, or an MR image.")] = Modality.CT,
    region: Annotated[str | None, typer.Option(metavar="NAME", help="Regional synthetic-CT model, for MR.")] = None,
    machine: MachineName = None,
    weights: Weights = None,
    device: Device = None,
    scheduler: Scheduler = None,
) -> None:
    """Compute the summed dose of a plan on its image's grid, or of every case of a data set.

    A weight of 1 is 1e7 photons per cm2 of aperture, or 1e6 protons. For a data set (NAME/NAME.json and
    NAME/image/ct.mha or mr.mha), each output is a folder, and a second run skips the finished cases.

    \b
    Examples:
      beam3r dose ct.mha plan.json -o dose.mha
      beam3r dose ct.nii.gz plan.json -o dose.nii.gz --per-map maps --influence matrix.npz
      beam3r dose dicom-folder plan.json -o rtdose.dcm
      beam3r dose mr.mha plan.json -o dose.mha --modality mr
      beam3r dose cases -o doses --scheduler tcp://127.0.0.1:8786
    """
    if plan is None and image.is_file():
        raise InputError(f"{image}: an image needs a PLAN after it; only a folder of cases does not")
    if plan is not None and scheduler is not None:
        raise InputError("--scheduler: applies only to a folder of cases")

    from beam3r.cohort.dose import DoseRequest, dose_jobs
    from beam3r.cohort.runner import require_success, run_cases
    from beam3r.io.machines import load_machine

    if machine is not None:
        load_machine(machine)  # a bad one is reported once, and not for each case
    request = DoseRequest(
        output, per_map, influence, influence_cutoff, influence_mask, modality.value, region, weights, device, machine
    )
    if plan is None:
        require_success(run_cases(dose_jobs(image, request), scheduler, progress))
    else:
        log.info("%s: %s", output, request.run(image, plan, progress))
