"""beam3r train"""

from dataclasses import replace
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from beam3r.cli.console import log, progress
from beam3r.errors import InputError

if TYPE_CHECKING:
    from beam3r.mr.bundles import GeneratorBundle
    from beam3r.training.sct_subjects import Subject


class PresetName(StrEnum):
    LEAN = "lean"
    PAPER = "paper"


class StageName(StrEnum):
    BASE = "base"
    NETWORK = "network"
    FAR = "far"
    FULL = "full"


def train(
    labels: Annotated[
        list[Path],
        typer.Argument(
            metavar="DATA...", help="Folders of cases of one particle; with --sct, of MR and CT pairs or CTs."
        ),
    ],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="For the bundle, checkpoint and logs.")],
    steps: Annotated[int, typer.Option(min=1, help="Optimiser steps.")],
    preset: Annotated[PresetName | None, typer.Option(help="Start from scratch with this preset.")] = None,
    start: Annotated[
        Path | None, typer.Option("--from", metavar="DIR", help="Start from this folder's bundle. [default: shipped]")
    ] = None,
    machine: Annotated[
        str | None, typer.Option(metavar="NAME|FILE", help="Of labels that record none. [default: the challenge's]")
    ] = None,
    stage: Annotated[
        StageName,
        typer.Option(
            help="base: lean's physics, or paper's first stage. network: lean's network only. far: its photon scatter."
        ),
    ] = StageName.FULL,
    batch: Annotated[
        int | None, typer.Option(min=1, help="Maps a step, or with --sct samples. [default: 1 a process; paper dose 4]")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(min=0, help="[default: the preset's for the stage]")] = None,
    validation: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Cases to choose the weights on, in place of a share of DATA.")
    ] = None,
    validation_share: Annotated[float, typer.Option(min=0, max=0.9, help="Share of the patients to hold out.")] = 0.15,
    nodes: Annotated[
        tuple[int, int, int] | None, typer.Option(help="With --preset paper: a smaller cuboid, in fine nodes.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Seed of the weights, the split and the order.")] = 0,
    sct: Annotated[bool, typer.Option("--sct", help="Train the synthetic-CT generator, not dose weights.")] = False,
    region: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --sct: for the thorax or abdomen alone.")
    ] = None,
    window: Annotated[
        tuple[int, int, int] | None, typer.Option(help="With --sct --preset paper: a smaller window, along z, y and x.")
    ] = None,
    features: Annotated[
        int | None, typer.Option(help="With --sct --preset paper: a smaller feature size. [default: 48]")
    ] = None,
) -> None:
    """Train dose weights on Monte Carlo labels, or a synthetic-CT generator. Run it again to resume.

    \b
    Examples:
      beam3r train labels/proton -o runs/tuned --steps 2000
      beam3r train labels/proton -o runs/physics --preset lean --stage base --steps 2000
      beam3r train pairs --sct -o runs/site --steps 2000
      accelerate launch -m beam3r train photon/training -o runs/paper --preset paper --stage base --steps 900000
    """
    if preset and start:
        raise InputError("--preset starts from scratch and --from from a bundle; give one of them")
    if nodes and (preset is not PresetName.PAPER or min(nodes) < 16 or nodes[0] % 2 or nodes[1] % 16 or nodes[2] % 8):
        raise InputError("--nodes: needs --preset paper, and multiples of 2, 16 and 8 that are at least 16")
    if sct and (machine or nodes or stage is not StageName.FULL):
        raise InputError("--machine, --nodes and --stage are for dose weights, and --sct trains a generator")
    if region and not sct:
        raise InputError("--region: needs --sct; dose weights serve every region")
    if (window or features is not None) and not (sct and preset is PresetName.PAPER):
        raise InputError("--window and --features: need --sct and --preset paper")
    if window and (min(window) < 32 or max(window) < 64 or any(count % 32 for count in window)):
        raise InputError("--window: needs multiples of 32, one of them at least 64")
    if features is not None and (features < 12 or features % 12):
        raise InputError("--features: needs a multiple of 12")
    if not (find_spec("accelerate") and find_spec("tensorboard")):
        raise InputError("training needs the train extra: pip install '.[train]'")

    # Optimisers import this. Imported after the processes have joined, it keeps their threads alive, to abort at exit.
    import torch._dynamo
    from accelerate import Accelerator

    from beam3r.io.files import Staging
    from beam3r.io.machines import load_machine
    from beam3r.regions import region_named
    from beam3r.training import dose_task, recipes, sct_task
    from beam3r.training.labels import find_labels, split_by_patient
    from beam3r.training.sct_subjects import find_subjects
    from beam3r.training.starting import starting_bundle
    from beam3r.training.task import Task
    from beam3r.training.trainer import Trainer
    from beam3r.weights import bundle_files

    chosen = None if machine is None else load_machine(machine)

    def find(folders: list[Path]) -> list[Any]:
        return find_subjects(folders, region_named(region)) if sct else find_labels(folders, chosen)

    split: Any = split_by_patient(find(labels), 0 if validation else validation_share, seed)
    training, held_out = split[0], find([validation]) if validation else split[1]
    torch.set_flush_denormal(True)
    torch.manual_seed(seed)
    # Unless it is told that they are on the CPU, a launcher's processes each run alone, and write over each other.
    accelerator = Accelerator(cpu=not torch.cuda.is_available(), log_with="tensorboard", project_dir=str(output))

    def recipe_with(default_batch: int, default_rate: float) -> recipes.Recipe:
        rate = default_rate if learning_rate is None else learning_rate
        return recipes.Recipe(stage.value, steps, batch or default_batch, rate, seed)

    task: Task
    if sct:
        generator = _starting_generator(training, preset, start, region_named(region), window, features)
        recipe = recipe_with(accelerator.num_processes, sct_task.default_learning_rate(generator))
        task = sct_task.task_for(generator, recipe, training, held_out, accelerator.device)
        summary = f"{generator.model.config.preset} generator: %d training and %d validation patients"
    else:
        bundle = starting_bundle(training, held_out, preset.value if preset else None, start, nodes, stage.value)
        config = bundle.model.config
        maps = 4 if config.preset == "paper" else accelerator.num_processes
        recipe = recipe_with(maps, recipes.default_learning_rate(config, stage.value))
        task = dose_task.DoseTask(bundle, recipe, training, held_out, accelerator.device)
        summary = f"{config.preset} {config.particle}: %d training and %d validation maps"
    Staging([] if preset else bundle_files(start)).check(task.path(output))
    trainer = Trainer(task, recipe, output, accelerator)
    if accelerator.is_main_process:
        log.info(summary, len(training), len(held_out))
        with progress(steps - trainer.step, "steps") as advance:
            trainer.run(advance)
        log.info("%s: trained", task.path(output))
    else:
        trainer.run()


def _starting_generator(
    training: "list[Subject]",
    preset: PresetName | None,
    start: Path | None,
    region: str | None,
    window: tuple[int, int, int] | None,
    features: int | None,
) -> "GeneratorBundle":
    from beam3r.mr.bundles import GeneratorBundle, find_generators, load_generator
    from beam3r.mr.config import lean_preset, paper_preset
    from beam3r.mr.networks import build_model
    from beam3r.training.sct_subjects import hu_statistics, voxel_size_mm
    from beam3r.weights import require_used

    if preset is PresetName.LEAN:
        return GeneratorBundle(build_model(lean_preset(region)), [])
    voxel_xyz_mm = voxel_size_mm(training[0])
    if preset is PresetName.PAPER:
        config = paper_preset(region, voxel_xyz_mm, *hu_statistics(training, voxel_xyz_mm))
        config = replace(config, window_zyx=window or config.window_zyx)
        return GeneratorBundle(build_model(replace(config, features=(features,)) if features else config), [])
    require_used(start, ["sct"])
    bundles = map(load_generator, find_generators(start, region))
    bundle = min(bundles, key=lambda each: each.model.config.mismatch(voxel_xyz_mm))
    bundle.model.config = replace(bundle.model.config, region=region)
    return bundle
