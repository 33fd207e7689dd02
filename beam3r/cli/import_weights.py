"""beam3r import-weights"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log
from beam3r.errors import InputError


def import_weights(
    checkpoints: Annotated[
        list[Path], typer.Argument(metavar="CHECKPOINT...", help="The photon file, the proton file, or both.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the bundles.")],
) -> None:
    """Turn the BEAM3R authors' dose checkpoints into bundles for --weights.

    \b
    Example:
      beam3r import-weights best_model_proton_thorax_mamba3_energy_bragg.pth -o weights/paper
    """
    from beam3r.io.files import Staging
    from beam3r.nets.bundle import bundle_path, save_bundle
    from beam3r.nets.published_weights import import_checkpoint

    sources: dict[Path, Path] = {}
    with Staging() as staging:
        for checkpoint in checkpoints:
            bundle = import_checkpoint(checkpoint)
            particle = bundle.model.config.particle
            if (path := bundle_path(output, particle)) in sources:
                raise InputError(f"{checkpoint}: holds {particle} weights, as {sources[path]} does; give one of them")
            if path.exists():
                raise InputError(f"{path}: importing would overwrite it; remove it, or use another --output")
            sources[path] = checkpoint
            save_bundle(staging.add(path), bundle)
    for path, checkpoint in sources.items():
        log.info("%s: imported from %s", path, checkpoint)
