"""beam3r sct"""

import time
from itertools import chain
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log
from beam3r.cli.options import Device, Weights


def sct(
    mr: Annotated[
        Path, typer.Argument(metavar="MR", help=".mha, .mhd, .nii, .nii.gz, .nrrd or a folder with a DICOM series.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="CT", help="HU: .mha, .nii, .nii.gz or .nrrd.")],
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="thorax or abdomen, if the weights have a generator for each.")
    ] = None,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Make a synthetic CT on an MR image's grid, with -1024 HU outside the body.

    \b
    Example:
      beam3r sct mr.mha -o ct.mha
    """
    from beam3r.io.files import Staging, naming
    from beam3r.io.image_files import image_files
    from beam3r.io.images import read_scan, reserve_image, write_reserved
    from beam3r.io.made_with import for_log
    from beam3r.weights import bundle_files, require_used

    require_used(weights, ["sct"])
    with Staging(chain(image_files(mr), bundle_files(weights))) as staging:
        path = reserve_image(staging, output)
        scan = read_scan(mr)
        with naming(mr):
            scan.require("MR")

        from beam3r.mr import CtGenerator  # last: bad files are refused without waiting for PyTorch

        generator = CtGenerator.load(weights, device, region)
        started = time.perf_counter()
        with naming(mr):
            ct = generator(scan.image)
        write_reserved(path, ct)
    log.info("%s: synthetic CT in %.2f s; %s", output, time.perf_counter() - started, for_log(ct.made_with))
