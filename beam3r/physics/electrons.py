"""Where the electrons that photons release leave their energy, in mixed tissue and a magnetic field."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from beam3r.kernels.sweep import GROUPS, sweep
from beam3r.kernels.transfer import upload
from beam3r.physics.fitted import by_spectrum
from beam3r.physics.memory import remembered

DEPTH, HEIGHT, SLICE = range(3)
SHORT, LONG, TURNED = range(GROUPS)
E_FOLDS = 5.0  # within a lattice's reach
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
COLUMNS = GROUPS, GROUPS + 1, GROUPS, 1, 1  # of a stream's constants; see `_initial_logs`
TYPICAL_STEPS_MM = 2.0, 1.5, 2.0  # the rates before fitting are per cell of this size


def _initial_logs(stage: Stage, step_mm: float, last: bool) -> Tensor:
    """For each stream: its feeds against what stays; where collisions and turns send energy; and their two rates."""
    feeds = torch.tensor(stage.up + stage.down)
    staying = (1 - feeds.sum(0) * (2 if stage.axis == SLICE else 1)) * (0.2 if last else 1)
    rows = []
    for feed in feeds:
        short = feed.argmax() == SHORT
        collisions = (0.03, 0.02, 0.02, 0.93) if last else (0.3, 0.02, 0.02, 0.66) if short else (0.3, 0.3, 0.03, 0.37)
        turns = (0.5, 0.05, 0.45) if short else (0.05, 0.1, 0.85)
        rates = torch.tensor([3.0 if short else 0.8, 0.03]) * step_mm / TYPICAL_STEPS_MM[stage.axis]
        rows.append(torch.cat([feed / staying, torch.tensor([*collisions, *turns]), rates]).log())
    return torch.stack(rows)


class ElectronTransport(nn.Module):
    """A chain of streams along the axes of one lattice, linear in the energy that it is given.

    A stream loses electrons to collisions, in proportion to density, and to turning, whatever the density. Later
    streams take them up. Every split is a softmax, so fitting only moves energy. Build-up, the wide penumbra in lung
    and electron return in a magnetic field all follow from that.

    With a `reach_mm`, sideways streams turn so often that under 1 % of them gets that far, even in vacuum. The dose
    then does not depend on where the lattice ends, and what is still in flight is left for a coarser one. Without
    one, the last stage absorbs what it is given: all of it if the chain `keeps_all`, or else all that does not turn.
    """

    def __init__(
        self,
        stages: Sequence[Stage],
        steps_mm: Sequence[float],
        terms: int,
        reach_mm: float | None = None,
        keeps_all: bool = True,
    ) -> None:
        super().__init__()
        self.stages, self.steps_mm, self.reach_mm, self.keeps_all = stages, steps_mm, reach_mm, keeps_all
        logs = torch.cat([_initial_logs(stage, steps_mm[stage.axis], stage is stages[-1]) for stage in stages])
        per_hardness = torch.zeros_like(logs)
        per_hardness[:, -2] = -1  # range grows with energy
        self.constants = by_spectrum(logs / LOG_UNIT, terms, per_hardness / LOG_UNIT)

    def forward(self, state: Tensor, density: Tensor, terms: tuple[float, ...], mirrored: bool) -> Tensor:
        """The state is the energy per volume in each group, then the dose. Without a field, streams are `mirrored`."""
        for stage, (keep, streams) in zip(self.stages, self._weights(terms, mirrored), strict=True):
            state = sweep(state, density, keep, streams, stage.axis, len(stage.up))
        return state

    @remembered
    def _weights(self, terms: tuple[float, ...], mirrored: bool) -> list[tuple[Tensor, Tensor]]:
        counts, weights = [len(stage.up + stage.down) for stage in self.stages], []
        constants = LOG_UNIT * upload(terms, self.constants.device) @ self.constants
        for stage, logs in zip(self.stages, constants.view(sum(counts), -1).split(counts), strict=True):
            if stage.axis == SLICE:
                logs = logs.repeat(2, 1)
            elif stage.axis == HEIGHT and mirrored:
                logs = logs.view(2, -1, logs.shape[1]).mean(0).repeat(2, 1)
            absorbs = stage is self.stages[-1] and self.reach_mm is None
            feeds, collisions, turns, collision_rate, turn_rate = logs.split(COLUMNS, dim=1)
            shares = torch.cat([feeds, feeds.new_full((1, GROUPS), -math.inf if absorbs else 0)]).softmax(0)
            collision_rate, turn_rate = collision_rate.exp(), turn_rate.exp()
            if self.reach_mm and stage.axis != DEPTH:
                turn_rate = turn_rate + math.expm1(E_FOLDS * self.steps_mm[stage.axis] / self.reach_mm)
            if absorbs and self.keeps_all:
                turn_rate = 0 * turn_rate
            collided = collision_rate * collisions.softmax(1)
            to_dose = collision_rate if absorbs else collided[:, GROUPS:]
            streams = (
                shares[:-1],
                collided[:, :GROUPS],
                turn_rate * turns.softmax(1),
                to_dose,
                collision_rate,
                turn_rate,
            )
            weights.append((shares[-1], torch.cat(streams, dim=1)))
        return weights
