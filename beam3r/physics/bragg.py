"""A proton beam in water, as tables over water-equivalent thickness (WET)."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.integrate import cumulative_trapezoid
from torch import Tensor, nn
from torch.nn import functional

from beam3r.kernels.transfer import upload
from beam3r.physics.memory import remembered
from beam3r.physics.tissue import PROTON_MEV, WATER_EXCITATION_EV, stopping_number
from beam3r.physics.view import perceptron

STEP_MM = 0.25
BETHE_MEV_PER_MM = 0.0307075 * 0.55508  # K x Z/A for water
NUCLEAR_LOSS_PER_MM = 0.0012  # Bortfeld, Med Phys 24:2024, 1997
SCATTERING_LENGTH_MM = 468.8  # of water; Gottschalk, Med Phys 37:352, 2010
SPREAD_SIGMAS = 4.5
LEAST_CROSSING_MEV = 10.0  # slower protons stop in a metre of air


@cache
def _range_table() -> tuple[np.ndarray, np.ndarray]:
    """Energies in MeV and their ranges in mm, by Bethe's formula."""
    energy_mev = np.linspace(0.5, 260, 2600)
    beta_squared = 1 - 1 / (1 + energy_mev / PROTON_MEV) ** 2
    mm_per_mev = beta_squared / (BETHE_MEV_PER_MM * stopping_number(energy_mev, WATER_EXCITATION_EV))
    return np.r_[0, energy_mev], np.r_[0, 0.009 + cumulative_trapezoid(mm_per_mev, energy_mev, initial=0)]


def range_mm(energy_mev: float) -> float:
    return float(np.interp(energy_mev, *_range_table()))


def energy_mev_at(residual_mm: np.ndarray) -> np.ndarray:
    energies, ranges = _range_table()
    return np.interp(residual_mm, ranges, energies)


def scaled_energy(energy_mev: float) -> float:
    """About -1 to 1 over clinical energies."""
    return (energy_mev - 116) / 85


def momentum_speed_mev[Energy: (float, np.ndarray)](energy_mev: Energy) -> Energy:
    """pv, to which a scattering angle is inversely proportional."""
    return energy_mev * (energy_mev + 2 * PROTON_MEV) / (energy_mev + PROTON_MEV)


def _scattering_power(energy_mev: np.ndarray, initial_mev: float) -> np.ndarray:
    """Gottschalk's differential Moliere formula, in rad2 per mm of water."""
    momentum_speed, initial = momentum_speed_mev(energy_mev), momentum_speed_mev(initial_mev)
    history, size = np.log10(np.maximum(1 - (momentum_speed / initial) ** 2, 3e-3)), np.log10(momentum_speed)
    correction = 0.5244 + 0.1975 * history + 0.2320 * size - 0.0098 * size * history
    return correction * (15 / momentum_speed) ** 2 / SCATTERING_LENGTH_MM


@dataclass(frozen=True, eq=False)
class BraggCurve:
    """Each table has an entry every STEP_MM of WET, and ends where the last proton has stopped."""

    range_mm: float
    width_mm: float  # the standard deviation of the range
    dose_mev_per_mm: Tensor  # from the protons that are still in the core of the beam
    peak_mev_per_mm: Tensor
    by_wet: Tensor  # mean range left in mm, counting stopped protons as zero; and scattering power in rad2 per mm
    inverse_stopping_number: Tensor
    upstream_scattering: Tensor  # of the protons that give the dose here, over that of one with the mean energy


class BraggModel(nn.Module):
    """Bethe's stopping power over the spread of ranges, with smooth fitted corrections."""

    def __init__(self) -> None:
        super().__init__()
        self.spread = perceptron(2, 16, 2)  # of the energy: its mean and width
        self.shape = perceptron(5, 32, 1)

    @remembered
    def forward(self, energy_mev: float, sigma_mev: float) -> BraggCurve:
        def tensor(values: ArrayLike) -> Tensor:
            return upload(values, next(self.parameters()).device)

        mean_mm, mm_per_mev = range_mm(energy_mev), range_mm(energy_mev + 0.5) - range_mm(energy_mev - 0.5)
        total_mev = float(np.hypot(sigma_mev, 0.0233 * mean_mm**0.935 / 1.65 / mm_per_mev))  # with range straggling
        entries = int(range_mm(energy_mev + SPREAD_SIGMAS * total_mev) / STEP_MM) + 8
        shortest = int(range_mm(max(energy_mev - SPREAD_SIGMAS * total_mev, 0)) / STEP_MM)
        wet_mm = STEP_MM * np.arange(entries)
        edges_mev = energy_mev_at(np.r_[wet_mm, entries * STEP_MM] - STEP_MM / 2)

        energy = [scaled_energy(energy_mev), np.log(energy_mev / 80)]
        shift, log_width = self.spread(tensor(energy))
        standard = tensor((edges_mev[shortest:] - energy_mev) / total_mev) - 0.3 * shift
        shares = torch.special.ndtr(standard / torch.exp(0.2 * log_width)).diff()  # of protons, by their range
        # A proton's energy loss, and its range left, by the distance to its end.
        pristine = tensor(np.array([np.diff(edges_mev) / STEP_MM * (1 + NUCLEAR_LOSS_PER_MM * wet_mm), wet_mm]))
        padded = functional.pad(pristine.flip(1), (0, len(shares) - 1))
        by_range = padded.unfold(1, len(shares), 1)
        dose, residual_mm = by_range @ shares.flip(0)
        # The slowest protons scatter most in the air, and give the shallowest dose.
        initial_mev = energy_mev_at(wet_mm[shortest:]).clip(LEAST_CROSSING_MEV)
        scattered = shares.detach() * tensor((momentum_speed_mev(energy_mev) / momentum_speed_mev(initial_mev)) ** 2)
        upstream_scattering = (by_range[0] @ scattered.flip(0) + 1e-9) / (dose.detach() + 1e-9)

        width_mm = total_mev * mm_per_mev
        past_mm = wet_mm - mean_mm
        where = [wet_mm / (mean_mm + 2 * width_mm) * 2 - 1, np.tanh(past_mm / (3 * width_mm)), np.exp(-wet_mm / 10)]
        gain = self.shape(tensor(np.c_[np.tile(energy, (entries, 1)), np.transpose(where)]))[:, 0]
        local_mev = energy_mev_at(np.maximum(-past_mm, 0) + 0.5 * width_mm * np.exp(past_mm.clip(max=0) / width_mm))
        dose = dose * torch.exp(0.3 * gain) / (1 + NUCLEAR_LOSS_PER_MM * mean_mm)
        scattering = tensor(_scattering_power(local_mev, energy_mev) / (1 + np.exp(1.7 * past_mm / width_mm)))
        return BraggCurve(
            mean_mm,
            width_mm,
            dose,
            dose.detach().max(),
            torch.stack([residual_mm.detach(), scattering]),
            tensor(1 / stopping_number(local_mev, WATER_EXCITATION_EV)),
            upstream_scattering,
        )
