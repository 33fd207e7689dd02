"""The dose model that a training run starts from, set to the machine of its labels."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

from beam3r.errors import InputError
from beam3r.io.files import naming
from beam3r.machine import Linac, Machine, Nozzle, challenge_machine
from beam3r.machine.linac import SPECTRUM_KEYS
from beam3r.nets import config as configs
from beam3r.nets.bundle import Bundle, choose_bundle
from beam3r.nets.domain import same_spectrum
from beam3r.nets.model import DoseModel
from beam3r.physics.spectrum import spectrum_of
from beam3r.training.labels import Label, estimate_dose_scale_gy
from beam3r.training.recipes import Stage
from beam3r.weights import require_used

SPECTRA_MARGIN = 1.15  # beyond the labels' own spectra


def starting_bundle(
    training: list[Label],
    held_out: list[Label],
    preset: configs.Preset | None,
    start: Path | None,
    nodes: tuple[int, int, int] | None,
    stage: Stage,
) -> Bundle:
    """Labels may be of several machines if one set of weights can honour them all. The bundle brings the commonest."""
    ((machine, _),) = (counts := Counter(label.machine for label in training)).most_common(1)
    if preset:
        config = configs.preset(preset, machine.particle)
        lattice, scale_gy = (
            replace(config.lattice, nodes=nodes or config.lattice.nodes),
            estimate_dose_scale_gy(training),
        )
        config = replace(config, beam_model=machine, trained_on=machine, lattice=lattice, dose_scale_gy=scale_gy)
        bundle = Bundle(DoseModel(_adopting(config, machine, training)), [])
    else:
        require_used(start, [machine.particle])
        path, bundle = choose_bundle(start, list(counts))
        with naming(path):
            # A machine that was edited into the bundle may be meant for labels that record none.
            if any(label.machine_is_assumed for label in training):
                bundle.model.check_machine(bundle.model.config.beam_model)
            if stage in ("network", "far"):  # these leave the transport as it was fitted
                with naming(f"--stage {stage}"):
                    bundle.model.check_machine(machine)
            bundle.model.config = _adopting(bundle.model.config, machine, training)
    for label in (*training, *held_out):
        with naming(label.case.folder):
            bundle.model.check_machine(label.machine)
        with naming(label.case.plan_path, label.planned.name):
            bundle.model.check(label.planned.beam, label.machine)
    return bundle


def _adopting(config: configs.ModelConfig, machine: Machine, labels: list[Label]) -> configs.ModelConfig:
    """Training on other labels wears away what the weights knew before, so they keep only the labels' range."""
    if config.network.energy_prefix == "table" and isinstance(machine, Nozzle):
        assert isinstance(config.trained_on, Nozzle)
        if machine.energy_mev != config.trained_on.energy_mev:
            raise InputError(f"energy_mev: these weights have other energies than {machine.name}; use --preset")
    linacs, spectra = {label.machine for label in labels if isinstance(label.machine, Linac)}, None
    if config.linear and isinstance(machine, Linac) and not all(same_spectrum(machine, each) for each in linacs):
        means_mev, widths = zip(*((each.mean_mev, each.width) for each in map(spectrum_of, linacs)), strict=True)
        spectra = configs.Spectra(
            min(means_mev) / SPECTRA_MARGIN, max(means_mev) * SPECTRA_MARGIN, max(widths) * SPECTRA_MARGIN
        )
        usual = challenge_machine("photon")  # none of the labels' spectra has a better claim
        if spectra.cover(spectrum_of(usual)):
            machine = replace(machine, name=usual.name, **{key: getattr(usual, key) for key in SPECTRUM_KEYS})
    return replace(config, beam_model=machine, trained_on=machine, spectra=spectra)
