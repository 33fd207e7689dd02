"""A dose model: physics and network together, from one beam to the spline terms of its dose."""

import torch
from torch import nn

from beam3r.errors import InputError
from beam3r.geometry.lattice import pack, unpack
from beam3r.nets.config import ModelConfig
from beam3r.nets.network import DoseNetwork
from beam3r.physics.photon import PhotonPhysics
from beam3r.physics.proton import ProtonPhysics
from beam3r.physics.published import PublishedPhysics
from beam3r.physics.view import Anatomy, Physics, Term
from beam3r.plan.beam_model import PhotonBeamModel, ProtonBeamModel
from beam3r.plan.beams import Beam, Beamlet

CORRECTION_UNIT = 0.1  # so that outputs of order one are corrections of the size that is needed


def _physics(config: ModelConfig) -> Physics:
    machine, lattice = config.beam_model, config.lattice
    if lattice.nodes is not None:
        return PublishedPhysics(machine, lattice.node_spacing_mm, lattice.nodes)
    if isinstance(machine, PhotonBeamModel):
        return PhotonPhysics(machine, lattice.node_spacing_mm)
    return ProtonPhysics(machine, lattice.node_spacing_mm)


class DoseModel(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config, self.physics = config, _physics(config)
        machine = config.beam_model
        self.network = DoseNetwork(config.network, machine.energy_mev if isinstance(machine, ProtonBeamModel) else ())
        self.network_dtype = torch.float32  # lower precisions apply to the network only, never to the physics
        self.corrects = True  # False gives the analytic dose alone
        if config.lattice.nodes is None:
            for parameter in self.network.decoder[-1].parameters():
                nn.init.zeros_(parameter)

    def check(self, beam: Beam) -> None:
        if beam.particle != self.config.particle:
            raise InputError(f"these are {self.config.particle} weights, and the beam is a {beam.particle} beam")
        self.config.beam_model.check(beam)  # type: ignore[arg-type]
        if isinstance(beam, Beamlet) and self.network.prefix is not None:
            self.network.prefix.key(beam.energy_mev)

    def forward(self, anatomy: Anatomy, beam: Beam, mirrored_axes: tuple[int, ...] = ()) -> list[Term]:
        """The near term and perhaps a far one; none if the beam leaves no dose.

        Training shows the network its lattice mirrored along `mirrored_axes`, where the physics is symmetric.
        """
        view = self.physics(anatomy, beam)
        if view is None:
            return []
        dose_gy = view.analytic
        if self.corrects or dose_gy is None:
            inputs = [
                channel.detach().flip(mirrored_axes) if mirrored_axes else channel.detach() for channel in view.inputs
            ]
            with torch.autocast(anatomy.device.type, self.network_dtype, enabled=self.network_dtype != torch.float32):
                outputs = unpack(self.network(pack(inputs), view.energy_mev)).float()
            if mirrored_axes:
                outputs = outputs.flip([1 + axis for axis in mirrored_axes])
            if dose_gy is None:
                dose_gy = outputs[0] * self.config.dose_scale_gy
            else:
                for gain, correction in zip(outputs, view.corrections, strict=True):
                    dose_gy = torch.addcmul(dose_gy, gain, correction, value=CORRECTION_UNIT)
        return [Term(view.lattice, dose_gy), *([view.far] if view.far else [])]
