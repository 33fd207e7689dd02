"""What a set of weights can honour. Anything else is refused, since it would get the dose of another machine."""

import numpy as np

from beam3r.errors import InputError
from beam3r.machine import Linac, Machine, Nozzle
from beam3r.machine.catalogue import differing_keys
from beam3r.machine.linac import SPECTRUM_KEYS
from beam3r.machine.nozzle import ENERGY_TOLERANCE_MEV
from beam3r.nets.config import ModelConfig, Spectra
from beam3r.physics.spectrum import spectrum_of
from beam3r.plan.beams import Beam, Beamlet, ControlPoint

LARGEST_FIELD_CM2 = 450.0  # unless the model is linear; training goes up to 20 x 20 cm
SPOT_LIMITS_MM = (3.0, 10.0)
SAME_SPECTRUM = 1e-3  # in the share of photons below any energy; rounding in a file stays under it
SAME_SPREAD = 0.01
ADVICE = "make labels with `beam3r simulate --machine`, and train on them"


def require_honoured(machine: Machine, config: ModelConfig) -> None:
    """Without an analytic dose a network has learned its whole machine, and no setting can change."""
    trained_on, analytic = config.trained_on, config.lattice.nodes is None
    if isinstance(machine, Linac) and isinstance(trained_on, Linac):
        _require_photon_transport(machine, trained_on, config.spectra)
    elif isinstance(machine, Nozzle) and isinstance(trained_on, Nozzle):
        _require_proton_transport(machine, trained_on)
    else:
        raise InputError(f"particle: these are {trained_on.particle} weights, and the machine has {machine.particle}s")
    if not analytic and (keys := differing_keys(machine, trained_on)):
        raise _refusal(keys[0], *(f"{getattr(each, keys[0])!r:.40}" for each in (trained_on, machine)))


def require_trained_range(machine: Machine, beam: Beam, config: ModelConfig) -> None:
    """For a beam that the machine can deliver."""
    if isinstance(machine, Linac) and isinstance(beam, ControlPoint):
        if beam.collimator_deg % 360 and config.lattice.nodes is not None:
            raise InputError(f"collimator_angle: the paper preset knows only 0 degrees, got {beam.collimator_deg:g}")
        if not config.linear and (area_cm2 := machine.area_cm2(beam)) > LARGEST_FIELD_CM2:
            raise InputError(
                f"leaf positions: the aperture is {area_cm2:g} cm2; the limit is {LARGEST_FIELD_CM2:g} cm2"
            )
    elif isinstance(machine, Nozzle) and isinstance(beam, Beamlet):
        narrowest, widest = SPOT_LIMITS_MM
        if not narrowest <= (spot_mm := machine.spot_mm(beam)) <= widest:
            raise InputError(f"sigma_spot_mm: expected {narrowest:g} to {widest:g} mm, got {spot_mm:g} mm")


def field_gap_tesla(first: Machine, second: Machine) -> float:
    """Between their magnitudes; a reversed field only mirrors the dose."""
    return round(abs(abs(first.field_z_tesla) - abs(second.field_z_tesla)), 6)


def same_spectrum(first: Linac, second: Linac) -> bool:
    edges_mev = np.union1d(first.spectrum_edges_mev, second.spectrum_edges_mev)
    return bool(abs(first.share_below(edges_mev) - second.share_below(edges_mev)).max() <= SAME_SPECTRUM)


def _refusal(key: str, trained: str, wanted: str) -> InputError:
    return InputError(f"{key}: the weights were trained for {trained}, and cannot give {wanted}; {ADVICE}")


def _require_photon_transport(machine: Linac, trained_on: Linac, spectra: Spectra | None) -> None:
    if field_gap_tesla(machine, trained_on):
        raise _refusal("field_z_tesla", f"{abs(trained_on.field_z_tesla):g} T", f"{machine.field_z_tesla:g} T")
    if spectra:
        if not spectra.cover(spectrum := spectrum_of(machine)):
            means = f"{spectra.lowest_mean_mev:.3g} to {spectra.highest_mean_mev:.3g} MeV"
            trained = f"mean energies of {means} and logarithmic widths up to {spectra.widest:.3g}"
            raise _refusal(", ".join(SPECTRUM_KEYS), trained, f"{spectrum.mean_mev:.3g} MeV and {spectrum.width:.3g}")
    elif not same_spectrum(machine, trained_on):
        trained, wanted = (f"up to {linac.spectrum_edges_mev[-1]:g} MeV" for linac in (trained_on, machine))
        raise _refusal(", ".join(SPECTRUM_KEYS), f"one spectrum {trained}", f"another {wanted}")
    if abs(machine.sad_mm - trained_on.sad_mm) > 0.01:  # the scatter's divergence is fitted
        raise _refusal("sad_mm", f"{trained_on.sad_mm:g} mm", f"{machine.sad_mm:g} mm")
    if machine.jaw_mm > trained_on.jaw_mm:
        raise _refusal("jaw_mm", f"up to {trained_on.jaw_mm:g} mm", f"{machine.jaw_mm:g} mm")


def _require_proton_transport(machine: Nozzle, trained_on: Nozzle) -> None:
    (lowest, highest), (first, last) = ((each.energy_mev[0], each.energy_mev[-1]) for each in (trained_on, machine))
    if first < lowest - ENERGY_TOLERANCE_MEV or last > highest + ENERGY_TOLERANCE_MEV:
        raise _refusal("energy_mev", f"{lowest:g} to {highest:g} MeV", f"{first:g} to {last:g} MeV")
    for energy_mev in np.union1d(machine.energy_mev, np.clip(trained_on.energy_mev, first, last)):
        trained, wanted = trained_on.spread_mev(energy_mev), machine.spread_mev(energy_mev)
        if abs(wanted - trained) > SAME_SPREAD * trained:
            raise _refusal("sigma_energy_mev", f"{trained:.3g} MeV at {energy_mev:g} MeV", f"{wanted:.3g} MeV")
