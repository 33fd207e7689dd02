"""beam3r import-weights"""

from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log
from beam3r.errors import InputError


def import_weights(
    checkpoints: Annotated[
        list[Path], typer.Argument(metavar="CHECKPOINT...", help="Any of the dose files and the sct_*.pth generators.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the bundles.")],
) -> None:
    """Turn the BEAM3R authors' checkpoints into bundles for --weights.

    \b
    Examples:
      beam3r import-weights best_model_proton_thorax_mamba3_energy_bragg.pth -o weights/paper
      beam3r import-weights sct_proton_thorax.pth sct_proton_abdomen.pth -o weights/paper
    """
    from beam3r.io.files import Staging, destination, naming
    from beam3r.mr.bundles import generator_path, save_generator
    from beam3r.mr.published_weights import import_generator, is_generator
    from beam3r.nets.bundle import bundle_path, save_bundle
    from beam3r.nets.published_weights import import_dose_model, read_state

    sources: dict[Path, Path] = {}

    def reserve(checkpoint: Path, path: Path) -> Path:
        if path in sources:
            raise InputError(f"{checkpoint}: holds {path.stem} weights, as {sources[path]} does; give one of them")
        if destination(path).exists():
            raise InputError(f"{path}: importing would overwrite it; remove it, or use another --output")
        sources[path] = checkpoint
        return staging.add(path)

    with Staging() as staging:
        for checkpoint in checkpoints:
            with naming(checkpoint):
                state = read_state(checkpoint)
            if is_generator(state):
                generator = import_generator(checkpoint, state)
                save_generator(reserve(checkpoint, generator_path(output, generator.model.config)), generator)
            else:
                bundle = import_dose_model(checkpoint, state)
                save_bundle(reserve(checkpoint, bundle_path(output, bundle.model.config.particle)), bundle)
    for path, checkpoint in sources.items():
        log.info("%s: imported from %s", path, checkpoint)
