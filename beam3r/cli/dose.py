"""beam3r dose"""

import time
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.cli.options import Device, Weights
from beam3r.errors import InputError


class Modality(StrEnum):
    CT = "ct"
    MR = "mr"


def dose(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="CT in HU: .mha, .mhd, .nii, .nii.gz or .nrrd.")],
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="Plan JSON, as in the DoseRAD2026 data set.")],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="SUM", help="Summed dose in Gy: .mha, .nii, .nii.gz or .nrrd.")
    ],
    per_map: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write each control point or beamlet here, unweighted.")
    ] = None,
    modality: Annotated[Modality, typer.Option(help="What IMAGE is. MR is not supported yet.")] = Modality.CT,
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Compute the summed dose of a plan on its image's grid.

    A weight of 1 is 1e7 photons per cm2 of aperture, or 1e6 protons.

    \b
    Examples:
      beam3r dose ct.mha plan.json -o dose.mha
      beam3r dose ct.nii.gz plan.json -o dose.nii.gz --per-map maps
    """
    if modality is Modality.MR:
        raise InputError(f"{image}: --modality mr: MR input is not supported yet; give a CT or a synthetic CT")
    for source in image, plan:
        if output.exists() and source.exists() and output.samefile(source):
            raise InputError(f"{output}: --output would overwrite an input")

    from beam3r.io.doses import write_maps_and_sum
    from beam3r.io.files import Staging, naming
    from beam3r.io.images import read_ct, reserve_image, write_reserved
    from beam3r.io.plans import read_plan_by_location

    located = read_plan_by_location(plan)
    beams = [planned.beam for planned in located.values()]
    beam_weights = [planned.weight for planned in located.values()]
    with Staging() as staging:
        sum_path = reserve_image(staging, output)
        ct = read_ct(image)

        from beam3r.engine import DoseEngine  # last: bad files are refused without waiting for PyTorch

        engine = DoseEngine.load(beams[0].particle, weights, device)
        for location, planned in located.items():
            with naming(plan, location):
                engine.check(planned.beam)
        started = time.perf_counter()
        with naming(image):
            patient = engine.prepare(ct)
        with progress(len(beams)) as advance:
            if per_map is None:
                total = engine.summed(patient, beams, beam_weights, advance)
            else:
                paths = [staging.add(per_map / f"{planned.name}.mha") for planned in located.values()]
                total = write_maps_and_sum(engine.maps(patient, beams), ct.grid, paths, beam_weights, advance)
        write_reserved(sum_path, total)

    peak_gy, seconds = float(total.values_zyx.max()), time.perf_counter() - started
    log.info("%s: %d %s maps in %.2f s, maximum %.4g Gy", output, len(beams), engine.particle, seconds, peak_gy)
    if peak_gy == 0:
        log.warning("The dose is zero everywhere. Check the weights, and that the beams meet the image in LPS mm.")
