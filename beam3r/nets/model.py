"""A dose model: physics and network together, from one beam to the spline terms of its dose."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from beam3r.errors import InputError
from beam3r.kernels.packing import PHASES, corrected, mirror, pack, unpack
from beam3r.kernels.refine import refined
from beam3r.kernels.transfer import upload
from beam3r.machine import Machine, Nozzle, check_beam
from beam3r.nets.config import ModelConfig
from beam3r.nets.domain import require_honoured, require_trained_range
from beam3r.nets.network import DoseNetwork
from beam3r.physics.photon import PhotonPhysics
from beam3r.physics.proton import ProtonPhysics
from beam3r.physics.published import PublishedPhysics
from beam3r.physics.view import Anatomy, BeamView, Physics, Term
from beam3r.plan.beams import Beam, Beamlet

CORRECTION_UNIT = 0.1  # so that outputs of order one are corrections of the size that is needed


def _physics(config: ModelConfig) -> Physics:
    lattice = config.lattice
    if lattice.nodes is not None:
        return PublishedPhysics(lattice.node_spacing_mm, lattice.nodes)
    if config.particle == "photon":
        return PhotonPhysics(lattice.node_spacing_mm, config.linear)
    return ProtonPhysics(lattice.node_spacing_mm)


class DoseModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.physics = config, _physics(config)
        machine = config.trained_on
        self.network = DoseNetwork(config.network, machine.energy_mev if isinstance(machine, Nozzle) else ())
        self.network_dtype = torch.float32  # lower precisions apply to the network only, never to the physics
        self.corrects = True  # False gives the analytic dose alone
        if config.lattice.nodes is None:
            for parameter in self.network.decoder[-1].parameters():
                nn.init.zeros_(parameter)

    def check_machine(self, machine: Machine) -> None:
        require_honoured(machine, self.config)

    def check(self, beam: Beam, machine: Machine) -> None:
        if beam.particle != self.config.particle:
            raise InputError(f"these are {self.config.particle} weights, and the beam is a {beam.particle} beam")
        check_beam(machine, beam)
        require_trained_range(machine, beam, self.config)
        if isinstance(beam, Beamlet) and self.network.prefix is not None:
            self.network.prefix.key(beam.energy_mev)

    def forward(self, anatomy: Anatomy, beam: Beam, machine: Machine) -> list[Term]:
        """The near term and any coarse ones; none if the beam leaves no dose."""
        return self.terms(self.physics(anatomy, beam, machine))

    def terms(self, view: BeamView | None) -> list[Term]:
        if view is None:
            return []
        return self.terms_from(view, self.outputs(view) if self.needs_network else None)

    @property
    def needs_network(self) -> bool:
        return self.corrects or self.config.lattice.nodes is not None

    def precision(self, device: torch.device) -> AbstractContextManager[object]:
        if self.network_dtype == torch.float32:
            return nullcontext()
        return torch.autocast(device.type, self.network_dtype, cache_enabled=False)  # a CUDA graph allows no cache

    def outputs(self, view: BeamView, mirrored_axes: tuple[int, ...] = ()) -> Tensor:
        """Training shows the network its lattice mirrored along `mirrored_axes`, where the physics is symmetric."""
        # Fitted constants learn from the dose that they give, and not from what the network makes of them.
        packed = mirror(pack(*(each.detach() if self.training else each for each in view.inputs)), mirrored_axes)
        with self.precision(packed.device):
            gains = mirror(self.network(packed, view.energy_mev).float(), mirrored_axes)
        if negated := [view.slopes[axis] for axis in mirrored_axes if axis in view.slopes]:
            signs = np.where(np.isin(np.arange(gains.shape[1]) // PHASES, negated), -1, 1)
            gains = gains * upload(signs, gains.device)[:, None, None]
        return gains

    def terms_from(self, view: BeamView, outputs: Tensor | None) -> list[Term]:
        """The dose that the network's packed outputs stand for; without them, the analytic dose."""
        lattice, dose_gy = view.lattice, view.analytic
        if dose_gy is None:
            assert outputs is not None
            dose_gy = unpack(outputs)[0] * self.config.dose_scale_gy
        elif outputs is not None:
            dose_gy = corrected(outputs, CORRECTION_UNIT, dose_gy, *view.corrections)
        if view.detail:
            lattice, dose_gy = (
                replace(lattice, height_mm=lattice.height_mm.subdivided()),
                refined(dose_gy, *view.detail),
            )
        return [Term(lattice, dose_gy), *view.coarse]
