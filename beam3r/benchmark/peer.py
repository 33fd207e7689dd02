"""PyDoseRT (Umea University, MIT licence), the fastest peer on a CPU, at its fastest settings."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib import resources

import numpy as np
import pydosert
import torch
from pydosert.physics import IonKernelTable

from beam3r.geometry.frames import gantry_deg_of
from beam3r.geometry.grid import Image
from beam3r.machine import challenge_machine
from beam3r.physics.tissue import AIR_HU, tissues
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

Compute = Callable[[], object]


@torch.no_grad()
def seconds_per_map(ct: Image, beams: list[Beam]) -> float:
    """The median wall time of its dose computation alone: no set-up, reading or writing."""
    seconds = []
    for compute in _photons(ct, beams) if beams[0].particle == "photon" else _protons(ct, beams):
        started = time.perf_counter()
        compute()
        seconds.append(time.perf_counter() - started)
    return float(np.median(seconds))


def _per_volume(ct: Image, per_gram: np.ndarray) -> torch.Tensor:
    density = tissues().density_g_cm3(ct.values_zyx)
    return torch.tensor(density * per_gram[tissues().composition(density)], dtype=torch.float32)


def _photons(ct: Image, beams: list[Beam]) -> Iterator[Compute]:
    density = _per_volume(ct, tissues().electrons_relative)
    machine = pydosert.MachineConfig(number_of_leaf_pairs=80, tpr_20_10=0.64, mean_photon_energy_MeV=1.32)
    for point in beams:
        assert isinstance(point, ControlPoint)
        isocentre = tuple(np.subtract(point.isocenter_mm, ct.grid.origin_xyz_mm)[::-1])
        sequence = pydosert.BeamSequence.create(
            [point.gantry_deg], 80, (400, 400), isocentre, device="cpu", requires_grad=False
        )
        sequence.leaf_positions[0] = torch.tensor(np.c_[point.left_mm, np.maximum(point.left_mm, point.right_mm)])
        sequence.jaw_positions[0] = torch.tensor([-200.0, 200.0])
        engine = pydosert.DoseEngine(
            machine_config=machine,
            kernel_size=51,
            dose_grid_spacing=ct.grid.spacing_xyz_mm[::-1],
            dose_grid_shape=density.shape,
            beam_template=sequence,
            device="cpu",
            conv_backend="fft",
        )
        yield partial(engine.compute_dose, sequence, density_image=density[None])


def _protons(ct: Image, beams: list[Beam]) -> Iterator[Compute]:
    stopping, body = _per_volume(ct, tissues().mass_stopping_ratio(100)), torch.tensor(ct.values_zyx > AIR_HU)
    preset = resources.files("pydosert.data") / "machine_presets/protons_doserad.npz"
    table = IonKernelTable.load(preset, device="cpu", dtype=torch.float32)
    energies_mev = np.array([float(energy) for energy in table.available_energies])
    field = min(26, stopping.shape[0]), min(74, stopping.shape[2])  # in voxels; it refuses more than the grid has
    engine = pydosert.IonDoseEngine(
        pydosert.IonMachineConfig(), table, ct.grid.spacing_xyz_mm[::-1], stopping.shape, field
    )
    for beamlet in beams:
        assert isinstance(beamlet, Beamlet)
        batch = pydosert.IonBeamletBatch.create(
            gantry_angle_deg=[gantry_deg_of(beamlet.direction)],
            position_mm=[[0.0, 0.0]],
            weight=[1e6],
            energy_mev=[float(energies_mev[abs(energies_mev - beamlet.energy_mev).argmin()])],
            sigma_mm=[challenge_machine("proton").spot_mm(beamlet)],
            sad_mm=1e4,
            iso_center_mm=np.subtract(beamlet.target_mm, ct.grid.origin_xyz_mm)[::-1].tolist(),
        )
        yield partial(engine.compute_dose, batch, stopping, body, return_per_beamlet=True)
