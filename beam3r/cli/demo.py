"""beam3r demo"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.cli.options import Device, Weights


def demo(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where the files go. Nothing is overwritten.")],
    weights: Weights = None,
    device: Device = None,
) -> None:
    """Write a phantom, a photon and a proton plan, their doses and their reports. Nothing is downloaded.

    \b
    Example:
      beam3r demo demo
    """
    from beam3r.demo.study import write_demo

    for path in write_demo(folder, weights, device, progress):
        log.info("%s", path)
    log.info("Open either report in a browser.")
