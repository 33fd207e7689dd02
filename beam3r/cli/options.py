"""Options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

_WEIGHTS_HELP = "Folder of photon, proton or sct.safetensors, which take the place of the shipped ones."
Weights = Annotated[Path | None, typer.Option("--weights", metavar="DIR", help=_WEIGHTS_HELP)]
PlatformWeights = Annotated[
    Path | None,
    typer.Option("--weights", metavar="DIR", help=f"{_WEIGHTS_HELP} [default: /opt/ml/model, if it has any]"),
]
MachineName = Annotated[
    str | None,
    typer.Option(
        "--machine",
        metavar="NAME|FILE",
        help="One of `beam3r machines`, or a machine file. [default: a case's or a bundle's own, or the challenge's]",
    ),
]
Device = Annotated[
    str | None, typer.Option("--device", metavar="NAME", help="cpu, cuda or cuda:N. [default: a GPU if there is one]")
]
Scheduler = Annotated[
    str | None,
    typer.Option(
        "--scheduler", metavar="ADDRESS", help="Spread the cases over this Dask cluster; needs beam3r[cluster]."
    ),
]
Gamma = Annotated[bool, typer.Option(help="Compute gamma against the reference.")]
GammaPercent = Annotated[float, typer.Option(metavar="PERCENT", help="Dose criterion.")]
GammaMm = Annotated[float, typer.Option(metavar="MM", help="Distance criterion.")]
GammaLocal = Annotated[
    bool, typer.Option("--gamma-local/--gamma-global", help="Relative to each voxel, or to the prescription.")
]
GammaCutoff = Annotated[
    float, typer.Option(metavar="PERCENT", help="Score reference voxels from this share of the prescription up.")
]
Summed = Annotated[bool, typer.Option("--sum/--no-sum", help="Also write each image's summed dose.")]


class ParticleName(StrEnum):
    PHOTON = "photon"
    PROTON = "proton"
