"""How each preset is optimised, and which of its parts a stage trains."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.optim import Optimizer, lr_scheduler

from beam3r.errors import InputError
from beam3r.nets.config import ModelConfig
from beam3r.nets.model import DoseModel
from beam3r.training.soap import Soap

Stage = Literal["base", "network", "far", "full"]

GATE_RATE_FACTOR = 50  # the published trainer's, for the two gates of the reverse direction
PATIENCE_EPOCHS = {"photon": 10, "proton": 15}
PHYSICS_RATE_FACTOR = 0.3  # while the network trains too
WARM_UP_STEPS = 40
WEIGHT_DECAY = 0.02


@dataclass(frozen=True)
class Recipe:
    """`base` is the first stage: lean's physics alone, or paper without its reverse direction and Bragg head.

    `network` leaves lean's physics as it is, and `far` fits only its photon scatter. `full` trains everything.
    """

    stage: Stage
    steps: int
    batch: int  # maps a step, over all processes
    learning_rate: float
    seed: int


def default_learning_rate(config: ModelConfig, stage: Stage) -> float:
    if config.preset == "lean":
        return 6e-3 if stage == "base" else 3e-3
    return 2.5e-4 if (config.particle, stage) == ("photon", "base") else 1e-4


def select_parameters(model: DoseModel, stage: Stage) -> dict[str, nn.Parameter]:
    """Freeze what the stage does not train, and return the rest."""
    lean = model.config.preset == "lean"
    if not lean and stage in ("network", "far"):
        raise InputError("--stage: the paper preset has no fitted physics; its stages are base and full")
    if stage == "far" and model.config.particle != "photon":
        raise InputError("--stage: far fits the scatter of photons, and these are proton labels")
    frozen: tuple[str, ...] = ()
    if stage == "base":  # the parts that paper adds later start at zero, so freezing them leaves them out
        frozen = ("network.",) if lean else (".inward.", ".gate", ".bragg_head.")
    elif stage == "network":
        frozen = ("physics.",)
    model.corrects = not (lean and stage == "base")
    for name, parameter in model.named_parameters():
        parameter.requires_grad = parameter.numel() > 0 and not any(part in name for part in frozen)
        parameter.requires_grad &= stage != "far" or name.startswith("physics.scatter.")
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def optimiser_and_schedule(
    config: ModelConfig, parameters: dict[str, nn.Parameter], recipe: Recipe
) -> tuple[Optimizer, lr_scheduler.LRScheduler]:
    rate = recipe.learning_rate
    if config.preset == "paper":
        groups = [
            {"params": [p], "lr": rate * (GATE_RATE_FACTOR if name.endswith(".gate") else 1)}
            for name, p in parameters.items()
        ]
        adam = torch.optim.Adam(groups, rate)
        return adam, lr_scheduler.ReduceLROnPlateau(adam, factor=0.5, patience=PATIENCE_EPOCHS[config.particle] - 1)

    physics_rate = rate * (PHYSICS_RATE_FACTOR if recipe.stage == "full" else 1)
    soap = Soap(
        (
            {"params": [p], "lr": physics_rate}
            if name.startswith("physics.")
            else {"params": [p], "weight_decay": WEIGHT_DECAY if name.endswith("weight") and p.ndim > 1 else 0.0}
            for name, p in parameters.items()
        ),
        rate,
    )

    def share(step: int) -> float:  # label noise is averaged out as the rate falls to zero
        return min((step + 1) / WARM_UP_STEPS, 1, 1.25 * (1 - step / recipe.steps))

    return soap, lr_scheduler.LambdaLR(soap, share)


def symmetric_axes(config: ModelConfig) -> tuple[int, ...]:
    """Lattice axes that may be mirrored. A magnetic field makes photon dose asymmetric along height."""
    if config.preset == "paper":
        return ()
    return (2,) if config.trained_on.field_z_tesla else (1, 2)
