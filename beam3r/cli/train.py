"""beam3r train"""

from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from beam3r.cli.console import log, progress
from beam3r.errors import InputError


class PresetName(StrEnum):
    LEAN = "lean"
    PAPER = "paper"


class StageName(StrEnum):
    BASE = "base"
    NETWORK = "network"
    FULL = "full"


def train(
    labels: Annotated[list[Path], typer.Argument(metavar="LABELS...", help="Folders of cases of one particle.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the bundle, checkpoint and logs.")],
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")],
    preset: Annotated[PresetName | None, typer.Option(help="Start from scratch with this preset.")] = None,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Start from this folder's bundle. [default: shipped]")
    ] = None,
    stage: Annotated[
        StageName, typer.Option(help="base: lean's physics, or paper's first stage. network: lean's network only.")
    ] = StageName.FULL,
    batch: Annotated[int | None, typer.Option(min=1, help="Maps a step. [default: lean 1 a process, paper 4]")] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="[default: the preset's for the stage]")] = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cases to choose the weights on, in place of a share of LABELS.")
    ] = None,
    validation_share: Annotated[float, typer.Option(min=0, max=0.9, help="Share of the patients to hold out.")] = 0.15,
    nodes: Annotated[
        tuple[int, int, int] | None, typer.Option(help="With --preset paper: a smaller cuboid, in fine nodes.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the weights, the split and the order.")] = 0,
) -> None:
    """Train dose weights on Monte Carlo labels. Run it again to resume.

    \b
    Examples:
      beam3r train labels/proton -o runs/tuned --steps 2000
      beam3r train labels/proton -o runs/physics --preset lean --stage base --steps 2000
      accelerate launch -m beam3r train photon/training -o runs/paper --preset paper --stage base --steps 900000
    """
    if preset and start:
        raise InputError("--preset starts from scratch and --from from a bundle; give one of them")
    if nodes and (preset is not PresetName.PAPER or min(nodes) < 16 or nodes[0] % 2 or nodes[1] % 16 or nodes[2] % 8):
        raise InputError("--nodes: needs --preset paper, and multiples of 2, 16 and 8 that are at least 16")
    if not (find_spec("accelerate") and find_spec("tensorboard")):
        raise InputError("training needs the train extra: pip install '.[train]'")

    import torch
    from accelerate import Accelerator

    from beam3r.io.files import naming
    from beam3r.nets import config as configs
    from beam3r.nets.bundle import Bundle, bundle_path, find_bundle, load_bundle
    from beam3r.nets.model import DoseModel
    from beam3r.training.labels import estimate_dose_scale_gy, find_labels, split_by_patient
    from beam3r.training.recipes import Recipe, default_learning_rate
    from beam3r.training.trainer import CHECKPOINT, Trainer

    training, held_out = split_by_patient(find_labels(labels), 0 if validation else validation_share, seed)
    particle = training[0].planned.beam.particle
    if validation:
        held_out = find_labels([validation])
    if bundle_path(output, particle).exists() and not (output / CHECKPOINT).exists():
        raise InputError(f"{bundle_path(output, particle)}: training would overwrite it; use another --output")
    if preset:
        config = replace(configs.preset(preset.value, particle), dose_scale_gy=estimate_dose_scale_gy(training))
        torch.manual_seed(seed)
        bundle = Bundle(
            DoseModel(replace(config, lattice=replace(config.lattice, nodes=nodes)) if nodes else config), []
        )
    else:
        bundle = load_bundle(find_bundle(start, particle), particle)
    for label in (*training, *held_out):
        with naming(label.case.plan_path, label.planned.name):
            bundle.model.check(label.planned.beam)

    torch.set_flush_denormal(True)
    accelerator = Accelerator(log_with="tensorboard", project_dir=str(output))
    config = bundle.model.config
    batch = batch or (4 if config.preset == "paper" else accelerator.num_processes)
    rate = default_learning_rate(config, stage.value) if learning_rate is None else learning_rate
    trainer = Trainer(bundle, Recipe(stage.value, steps, batch, rate, seed), training, held_out, output, accelerator)
    if accelerator.is_main_process:
        log.info("%s %s: %d training and %d validation maps", config.preset, particle, len(training), len(held_out))
        with progress(steps - trainer.step, "steps") as advance:
            trainer.run(advance)
        log.info("%s: trained", bundle_path(output, particle))
    else:
        trainer.run()
