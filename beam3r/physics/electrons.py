"""Where the electrons that photons release leave their energy, in mixed tissue and a magnetic field."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from beam3r.kernels.sweep import GROUPS, sweep
from beam3r.physics.memory import remembered

DEPTH, HEIGHT, SLICE = range(3)
SHORT, LONG, TURNED = range(GROUPS)
LOG_UNIT = 8.0  # the constants are logarithms, and must move further than network weights do in as many steps


@dataclass(frozen=True)
class Stage:
    """Streams up and down one axis. Before fitting, each takes this share of each group: short, long, turned."""

    axis: int
    up: tuple[tuple[float, float, float], ...]
    down: tuple[tuple[float, float, float], ...] = ()  # along z, the mirror image of `up`


STAGES = (
    Stage(DEPTH, ((0.6, 0.05, 0.02), (0.05, 0.75, 0.05), (0.02, 0.05, 0.8))),
    Stage(HEIGHT, ((0.2, 0.02, 0.05), (0.02, 0.25, 0.7)), ((0.2, 0.02, 0.02), (0.02, 0.2, 0.05))),
    Stage(SLICE, ((0.25, 0.03, 0.03), (0.02, 0.2, 0.15))),
    Stage(DEPTH, ((0.2, 0.02, 0.02), (0.02, 0.35, 0.1)), ((0.15, 0.02, 0.05), (0.02, 0.1, 0.6))),
    Stage(HEIGHT, ((0.2, 0.02, 0.02), (0.02, 0.3, 0.1)), ((0.2, 0.02, 0.05), (0.02, 0.3, 0.5))),
    Stage(SLICE, ((0.3, 0.1, 0.1), (0.03, 0.3, 0.3))),
)


def _initial_logs(stage: Stage) -> Tensor:
    """For each stream: its feeds against what stays; where collisions and turns send energy; and their rates."""
    feeds = torch.tensor(stage.up + stage.down)
    staying = 1 - feeds.sum(0) * (2 if stage.axis == SLICE else 1)
    rows = []
    for feed in feeds:
        short = feed.argmax() == SHORT
        collisions = (0.3, 0.02, 0.02, 0.66) if short else (0.3, 0.3, 0.03, 0.37)
        turns = (0.5, 0.05, 0.45) if short else (0.05, 0.1, 0.85)
        rates = 3.0 if short else 0.8, 0.01 if stage.axis == SLICE else 0.15
        rows.append(torch.cat([feed / staying, torch.tensor([*collisions, *turns, *rates])]).log())
    return torch.stack(rows)


class ElectronTransport(nn.Module):
    """A chain of streams along the lattice's axes, linear in fluence.

    A stream loses electrons to collisions, in proportion to density, and to the magnetic field, which turns them
    whatever the density. Later streams take them up. Every split is a softmax, so energy is conserved and fitting
    only moves it. Build-up, the wide penumbra in lung and electron return at interfaces all follow from that.
    """

    def __init__(self) -> None:
        super().__init__()
        # One vector, so that an optimiser can see how the constants trade against each other.
        self.constants = nn.Parameter(torch.cat([_initial_logs(stage) for stage in STAGES]).flatten() / LOG_UNIT)

    def forward(self, state: Tensor, density: Tensor) -> Tensor:
        """Dose, from the energy per volume that is released into each group and the dose that is left on the spot."""
        for stage, (keep, streams) in zip(STAGES, self._weights(), strict=True):
            state = sweep(state, density, keep, streams, stage.axis, len(stage.up))
        return state[GROUPS]

    @remembered
    def _weights(self) -> list[tuple[Tensor, Tensor]]:
        counts, weights = [len(stage.up + stage.down) for stage in STAGES], []
        for stage, logs in zip(STAGES, (LOG_UNIT * self.constants).view(sum(counts), -1).split(counts), strict=True):
            last = stage is STAGES[-1]
            logs = logs.repeat(2, 1) if stage.axis == SLICE else logs
            feeds, collisions, turns, rates = logs.split([GROUPS, GROUPS + 1, GROUPS, 2], dim=1)
            shares = torch.cat([feeds, feeds.new_full((1, GROUPS), -math.inf if last else 0)]).softmax(0)
            collision_rate, turn_rate = rates.exp().chunk(2, dim=1)
            collided = collision_rate * collisions.softmax(1)
            to_dose = collision_rate if last else collided[:, GROUPS:]
            streams = [
                shares[:-1],
                collided[:, :GROUPS],
                turn_rate * turns.softmax(1),
                to_dose,
                collision_rate,
                turn_rate,
            ]
            weights.append((shares[-1], torch.cat(streams, dim=1)))
        return weights
